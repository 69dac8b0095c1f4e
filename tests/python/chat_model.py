"""A small random model with a chat template, and what transformers generates from it."""

import json
from pathlib import Path

import reference
import torch
from chat_cases import tokenizer_of

TEMPLATE = (
    "{{ 'On ' + strftime_now('%Y-%m-%d') if dated }}"
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatModel:
    """It is saved in the folder `start`. Its tokenizer has a token for each byte."""

    def __init__(self, generation=None, **changes):
        self.tokenizer = tokenizer_of(TEMPLATE)
        changes = {"vocab_size": len(self.tokenizer), "eos_token_id": None, **changes}
        reference.save_model(**changes)
        model = reference.load_model("start").float()
        end = self.tokenizer.convert_tokens_to_ids("<|im_end|>")
        model.lm_head.weight.data[end] = 0  # so that answers do not end by chance
        model.save_pretrained("start")
        self.tokenizer.save_pretrained("start")
        Path("start/generation_config.json").write_text(json.dumps(generation or {}))
        self.model = reference.load_model("start")

    def render(self, messages, **options):
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **options
        )

    def greedy(self, prompt, count, **options):
        """Returns what the JSON of a completion should be."""
        ids = self.tokenizer(prompt).input_ids
        ends = list(self.model.generation_config.eos_token_id or [])
        if prompt.endswith("<|im_start|>assistant\n"):
            ends.append(self.tokenizer.convert_tokens_to_ids("<|im_end|>"))
        new = self.model.generate(
            torch.tensor([ids]),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=ends or None,
            **options,
        )[0, len(ids) :].tolist()
        stops = new[-1] in ends
        new = new[:-1] if stops else new
        return {
            "prompt": prompt,
            "text": self.tokenizer.decode(new),
            "ids": new,
            "finish_reason": "stop" if stops else "length",
            "prompt_tokens": len(ids),
        }


def json_lines(process):
    return [json.loads(line) for line in process.stdout.split("\n")[:-1]]

"""The chat templates in TRL's wheel, a tokenizer and a conversation for each, and their targets.

The targets come from a table of headers and end tokens here, and not from the code under test."""

import importlib.util
import json
import re
from pathlib import Path

from support import ODD_MODEL, preview, write_records

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
BAR = "\N{FULLWIDTH VERTICAL LINE}"
DEEPSEEK_EOS = f"<{BAR}end▁of▁sentence{BAR}>"

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
FUNCTION = {"name": "weather", "description": "Looks up: rain?", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, content="", name="weather"):
    function = {"name": name, "arguments": arguments}
    calls = [{"id": "call12345", "type": "function", "function": function}]
    return say("assistant", content, tool_calls=calls)


def reply(content):
    return say("tool", content, name="weather", tool_call_id="call12345")


CONVERSATION = [
    say("system", "Answer briefly."),
    say("user", "Grüß dich!"),
    say("assistant", "Servus, 你好."),
    say("user", "Is it wet in Zürich?"),
    call({"city": "Kloten"}),
    reply("Drizzle at 9 °C"),
    say("assistant", "Take an umbrella.", reasoning_content="So it rains."),
]

SETTINGS = {
    "model.config": {key: value for key, value in ODD_MODEL.items() if key != "vocab_size"},
    "data.train": "chats.jsonl",
    "data.tokenizer": "words",
    "data.seq_len": 4000,
}

SPECIAL = re.compile(
    rf"<[|{BAR}][^<>\s]+>|<\w+\|>|</?s>|\[/?[A-Z_]{{4,}}\]|<(?:start|end)_of_\w+>|<sop>|</?assistant>"
)
NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokens_of(source):
    """The BOS, EOS, special and other added tokens that a model with this template would have.

    The EOS is rarely the token that ends a turn, as in a base model's tokenizer."""
    bos, eos = "<s>", DEEPSEEK_EOS if BAR in source else "</s>"
    special = sorted({bos, eos, *SPECIAL.findall(source)})
    return bos, eos, special, [token for token in NOT_SPECIAL if token in source]


def tokenizer_of(source):
    """A transformers tokenizer with this template, its added tokens, and a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    bos, eos, special, others = tokens_of(source)
    inner.add_special_tokens(special)
    inner.add_tokens(others)
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=bos, eos_token=eos, chat_template=source
    )


def changed(messages, change):
    return [change(json.loads(json.dumps(message))) for message in messages]


def with_string_arguments(message):
    for each in message.get("tool_calls", []):
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return message


def with_parts(message):
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def record_for(tokenizer):
    """CONVERSATION and TOOLS, with as few changes as transformers needs to render the messages."""
    without_tools = [*CONVERSATION[:4], CONVERSATION[-1]]
    for messages, more in (
        (CONVERSATION, {"tools": TOOLS}),
        (without_tools, {}),
        (without_tools[1:], {}),
    ):
        for change in (dict, with_string_arguments, with_parts):
            record = {"messages": changed(messages, change), **more}
            try:
                if "umbrella" in text_of(tokenizer, record):
                    return record
            except Exception:
                continue
    raise AssertionError("transformers renders no form of the conversation")


def text_of(tokenizer, record, **options):
    options |= record.get("chat_template_kwargs", {})
    options |= {name: record.get(name) for name in ("tools", "documents")}
    return tokenizer.apply_chat_template(record["messages"], **{"tokenize": False, **options})


# The alternatives for a turn's header and for its end. The first row that is in the text applies.
DIALECTS = [
    (["<|im_start|>assistant\n", "<|im_start|>assistant<|im_sep|>"], ["<|im_end|>", "</s>"]),
    (["<|start_header_id|>assistant<|end_header_id|>\n\n"], ["<|eot_id|>"]),
    (["<|start_of_role|>assistant<|end_of_role|>"], ["<|end_of_text|>"]),
    (["<|CHATBOT_TOKEN|><|START_RESPONSE|>", "<|CHATBOT_TOKEN|>"], ["<|END_OF_TURN_TOKEN|>"]),
    (["<start_of_turn>model\n"], ["<end_of_turn>"]),
    (["<|turn>model\n", "<tool_response|>"], ["<turn|>", "<|tool_response>"]),
    (["<|start|>assistant"], ["<|end|>", "<|call|>", "<|return|>", "<|eot|>"]),
    (["<|message_model|>"], ["<|content_model_end_sampling|>"]),
    (["<|assistant|>\n", "<|assistant|>"], ["<|end|>", "</s>"]),
    (["<assistant>\n", "<assistant>"], ["</assistant>"]),
    (["[/INST]", "[/TOOL_RESULTS]"], ["</s>"]),
    (["\nAssistant:"], ["<end_of_utterance>"]),
    (
        [f"<{BAR}{name}{BAR}>" for name in ("Assistant", "tool▁outputs▁end", "tool▁output▁end")],
        [DEEPSEEK_EOS],
    ),
]
GLM = (["<|assistant|>"], ["<|user|>", "<|observation|>"])
ANALYSIS = r"(?:<\|channel\|>analysis<\|message\|>.*?<\|end\|>)?"  # gpt-oss: not the turn's end
THINKING_TAGS = re.compile(r"(?:(?:</?think>|<\|channel>thought|<channel\|>)\s*)*\Z")


def turns_in(text):
    """Each turn as (where the header ends, where the turn ends, whether no token ends it)."""
    rows = [GLM] if "<sop>" in text else DIALECTS
    headers, ends = next(row for row in rows if any(header in text for header in row[0]))
    header, end = ("|".join(map(re.escape, each)) for each in (headers, ends))
    # Gemma 4 can close a turn right after a tool's reply, and that is no turn of its own.
    pattern = rf"(?:{header})+(?!(?<=\|>)<turn\|>)({ANALYSIS}.*?(?:({end})|\Z))"
    matches = re.finditer(pattern, text, re.DOTALL)
    return [(*match.span(1), match[2] is None) for match in matches if match[1].strip()]


def expected_spans(tokenizer, record):
    """(begin, end, add_end) in characters. A span begins after the thinking tags that the
    generation prompt has too: all of them, or else those that precede every turn."""
    text, messages = text_of(tokenizer, record), record["messages"]
    turns = turns_in(text)
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    spans = []
    for index, (begin, end, add_end) in zip(indices, turns, strict=True):
        if "tool_calls" in messages[index] and "Kloten" not in text[begin:end]:
            continue  # the template has dropped the call, which is all that the message has
        prompt = text_of(
            tokenizer, {**record, "messages": messages[:index]}, add_generation_prompt=True
        )
        tags = THINKING_TAGS.search(prompt)[0]
        always = [
            tag
            for tag in ("<think>\n", "<think>")
            if tags.startswith(tag) and all(text.startswith(tag, turn[0]) for turn in turns)
        ]
        for prefix in (tags, *always, ""):
            if text.startswith(prefix, begin):
                spans.append((begin + len(prefix), end, add_end))
                break
    return spans


def sequences_of(records, *overrides, **options):
    write_records("chats.jsonl", records)
    return preview(SETTINGS, *overrides, **options)


def expected_ids(tokenizer, chat, spans):
    """transformers' ids, in which a token is a target if its offsets overlap a span."""
    encoded = tokenizer(
        text_of(tokenizer, chat), add_special_tokens=False, return_offsets_mapping=True
    )
    assert encoded.input_ids == text_of(tokenizer, chat, tokenize=True)["input_ids"]
    ids = list(encoded.input_ids)
    trained = [
        int(any(a < end and begin < b for begin, end, _ in spans))
        for a, b in encoded.offset_mapping
    ]
    for _, end, needs_eos in reversed(spans):
        if needs_eos:
            at = sum(a < end for a, _ in encoded.offset_mapping)
            ids.insert(at, tokenizer.eos_token_id)
            trained.insert(at, 1)
    return ids, trained

"""Tests `moiety chat`, over pipes and in a terminal."""

import json
import os
import pty
import select
import signal
import subprocess
from pathlib import Path

import pytest
import reference
import torch
from chat_cases import say
from chat_model import TEMPLATE, ChatModel, json_lines
from lora_cases import edit_config, save_adapter, save_dequantized
from support import SANITIZED, SANITIZERS, moiety, refused, train, write_records
from sweeps import sweep


def chat(lines, *arguments, model="start", **options):
    return moiety("chat", model, *arguments, input="\n".join(lines), **options)


def answers(lines, *arguments, **options):
    return json_lines(chat(lines, *arguments, "--json", **options))


def test_a_conversation_matches_transformers_and_reuses_its_cache():
    settings = {"eos_token_id": list(range(3, 160, 20)), "repetition_penalty": 1.8}
    model = ChatModel({**settings, "max_new_tokens": 15})
    lines = ["\ufeffHello\r", "", "Où est-il?", "Thanks"]
    got = answers(lines, "--system", "Be brief.")
    messages, reusable = [say("system", "Be brief.")], 0
    for question, answer in zip(["Hello", "Où est-il?", "Thanks"], got, strict=True):
        messages.append(say("user", question))
        assert reusable <= answer.pop("cached_tokens") < answer["prompt_tokens"]
        assert answer == model.greedy(model.render(messages), 15)
        messages.append(say("assistant", answer["text"]))
        reusable = answer["prompt_tokens"]
    assert {answer["finish_reason"] for answer in got} == {"stop", "length"}
    plain = moiety(
        "chat", "start", "--system=Be brief.", input="\n".join(lines).encode(), text=False
    )
    assert plain.stdout.decode() == "".join(answer["text"] + "\n" for answer in got)


def test_a_recurrent_model_resumes_before_the_part_that_its_template_rewrites():
    model = ChatModel(family="qwen3_5_moe_text")
    Path("a.jinja").write_text(TEMPLATE + "{{ '<think>' if add_generation_prompt }}")
    got = answers(["Hello", "Where is it?", "Thanks"], "--chat-template=a.jinja", "--max-tokens=9")
    reusable = 0
    for answer in got:
        assert answer["prompt"].count("<think>") == 1
        assert answer.pop("cached_tokens") == reusable
        assert answer == model.greedy(answer["prompt"], 9)
        reusable = answer["prompt_tokens"] - 16


QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}
DEFAULTS = [
    ({"do_sample": True}, "", "--temperature=1 --top-k=50"),
    (QWEN, "--top-k=90", "--temperature=0.7 --top-k=90 --top-p=0.8 --repetition-penalty=1.3"),
    (QWEN, "--temperature=0", "--repetition-penalty=1.3"),
    ({"do_sample": True, "top_k": 0, "min_p": 0.3}, "--seed=5", "--min-p=0.3 --seed=5"),
    ({"temperature": 3, "top_k": None}, "", ""),
    ({"temperature": 3, "top_k": None}, "--top-p=0.9", "--temperature=3 --top-k=50 --top-p=0.9"),
]


@sweep(("settings", "flags", "meaning"), DEFAULTS, quick=DEFAULTS[:2])
def test_sampling_defaults_come_from_the_generation_config(settings, flags, meaning):
    """`generate` reads no defaults from the model, and has the random key of a first answer."""
    ChatModel(settings)
    (got,) = answers(["Hi"], "--max-tokens=40", *flags.split())
    same = ["--prompt", got["prompt"], "--max-tokens=40", "--json", *meaning.split()]
    assert got["ids"] == json.loads(moiety("generate", "start", *same).stdout)["ids"]


def test_the_oldest_turns_are_dropped_at_the_context_limit():
    model = ChatModel(max_position_embeddings=160)
    lines = [f"Question {number}" for number in range(6)]
    done = chat([*lines, "x" * 126, "x" * 160], "--system=S", "--max-tokens=6", "--json", status=2)
    got = json_lines(done)
    assert "oldest 6 messages are dropped" in done.stderr
    too_long = model.tokenizer(model.render([say("system", "S"), say("user", "x" * 160)])).input_ids
    assert f"line 8: the message makes a prompt of {len(too_long)} tokens" in done.stderr
    counts = [answer["prompt"].count("Question") for answer in got]
    assert counts == [1, 2, 3, 1, 2, 3, 0]
    assert all(answer["prompt"].startswith("<|im_start|>system\nS") for answer in got)
    assert got[4]["ids"] == model.greedy(got[4]["prompt"], 6)["ids"]
    assert got[6]["prompt_tokens"] + len(got[6]["ids"]) == 160


def test_a_model_without_a_template_is_refused():
    reference.save_model(vocab_size=256)
    refused("chat", "start", input="", saying=["start has no chat template", "--chat-template"])


@pytest.mark.slow
def test_bad_settings_and_input_are_explained():
    ChatModel()
    Path("a.jinja").write_text("{{ raise_exception('no system role') }}")
    refused("chat", "start", "--chat-template=a.jinja", input="", saying=["no system role"])
    refused("chat", "start", "--chat-template-kwargs=[]", input="", saying=["template-kwargs"])
    for text, saying in [(b"\ncaf\xe9\n", b"line 2: the message is not valid"), (b"a\0", b"NUL")]:
        assert saying in moiety("chat", "start", input=text, text=False, status=2).stderr
    Path("start/generation_config.json").write_text('{"do_sample": true, "top_p": 2}')
    refused("chat", "start", input="", saying=["generation_config.json: top_p is 2"])


@pytest.mark.slow
@pytest.mark.parametrize("how", [[], ["lora.rank=8", "lora.also_train=[lm_head*]"]])
def test_a_trained_model_has_the_date_and_end_token_of_its_training(how):
    ChatModel()
    conversation = {"messages": [say("user", "Hi"), say("assistant", "Yes.")]}
    write_records("chats.jsonl", [{**conversation, "chat_template_kwargs": {"dated": True}}] * 5)
    data = {"data.train": "chats.jsonl", "data.seq_len": 60, "data.chat_date": "2020-02-03"}
    run = {"model.config": None, "model.from": "start", "train.steps": 30, "optimizer.lr": 0.02}
    train({**data, **run}, *how)
    (got,) = answers(["Hi"], '--chat-template-kwargs={"dated": true}', model="out")
    assert got["prompt"].startswith("On 2020-02-03")
    assert (got["text"], got["finish_reason"]) == ("Yes.", "stop")


class Terminal:
    """Runs the command with a pseudo-terminal as its input and output."""

    def __init__(self, *arguments):
        self.ours, theirs = pty.openpty()
        self.process = subprocess.Popen(
            [SANITIZED, *arguments],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env={**os.environ, **SANITIZERS},
        )
        os.close(theirs)
        self.shown, self.seen = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)

    def type(self, text):
        os.write(self.ours, text.encode())

    def wait_for(self, text):
        while (at := self.shown.find(text.encode(), self.seen)) < 0:
            assert select.select([self.ours], [], [], 60)[0], self.shown
            self.shown += os.read(self.ours, 4096)
        self.seen = at + len(text.encode())


def save_model_that_repeats(text):
    """After a newline and after each of the text's bytes, the model predicts the next of them."""
    chat_model = ChatModel()
    model, ids = chat_model.model, chat_model.tokenizer(text).input_ids
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.norm.weight.fill_(1)
        pairs = zip([*chat_model.tokenizer("\n").input_ids, *ids], [*ids, ids[0]], strict=True)
        for index, (before, after) in enumerate(pairs):
            model.model.embed_tokens.weight[before, index] = model.lm_head.weight[after, index] = 1
    model.float().save_pretrained("start")


def test_a_terminal_shows_escapes_and_ctrl_c_stops_only_the_answer():
    save_model_that_repeats("\x1b[J\x9b")
    escaped = "\\x1b[J\\u009b"
    with Terminal("chat", "start", "--max-tokens=30000") as terminal:
        for message in ["Two \\\nlines\n", "Go on\n"]:
            terminal.wait_for("> ")
            terminal.type(message)
            terminal.wait_for(escaped * 2)
            terminal.process.send_signal(signal.SIGINT)
        terminal.wait_for("> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
    assert terminal.shown.count(b"> ") == 3
    assert b"\x1b" not in terminal.shown
    assert b"was cut" not in terminal.shown
    with Terminal("generate", "start", "--prompt=\n", "--max-tokens=5") as terminal:
        terminal.wait_for(escaped)


@sweep("quantize", ["none", "q8_0", "nf4"], quick=["nf4"])
def test_an_adapter_answers_as_in_peft_in_a_chat_and_in_a_batch(quantize):
    """The adapter is PEFT's own, so the template and the end tokens are those of its base."""
    model = ChatModel({"eos_token_id": list(range(3, 160, 20))})
    questions = ["Hi", "Où est-il?", "Why is the sky blue?"]
    prompts = [model.render([say("user", question)]) for question in questions]
    unadapted = [model.greedy(prompt, 12) for prompt in prompts]
    base = "start" if quantize == "none" else save_dequantized("start", "rounded", quantize)
    model.model = save_adapter(base=base)
    edit_config("adapter", base_model_name_or_path="start")
    want = [model.greedy(prompt, 12) for prompt in prompts]
    assert want != unadapted

    options = ["--max-tokens=12", "--quantize", quantize]
    write_records("a.jsonl", [{"messages": [say("user", question)]} for question in questions])
    assert json_lines(moiety("generate", "adapter", "--data=a.jsonl", "--json", *options)) == want
    (answer,) = answers(questions[:1], *options, model="adapter")
    assert answer.items() >= want[0].items()


def test_an_adapter_answers_alike_in_a_chat_and_in_a_batch_in_bf16():
    ChatModel()
    save_adapter(base="start")
    options = ["--max-tokens=12", "--quantize=nf4", "--precision=bf16"]
    write_records("a.jsonl", [{"messages": [say("user", text)]} for text in ("Hi", "Why not?")])
    want, _ = json_lines(moiety("generate", "adapter", "--data=a.jsonl", "--json", *options))
    (answer,) = answers(["Hi"], *options, model="adapter")
    assert answer.items() >= want.items()

"""Tests training on conversations: their ids and targets against transformers, and templates."""

import datetime
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import reference
import texts
import torch
import torch.nn.functional as F
from chat_cases import (
    CONVERSATION,
    SETTINGS,
    TOOLS,
    call,
    expected_ids,
    expected_spans,
    reply,
    say,
    sequences_of,
    source_of,
    text_of,
    tokenizer_of,
)
from compare import close
from support import (
    metrics,
    moiety,
    record,
    refused,
    results,
    train,
    write_records,
    write_run,
)
from sweeps import sweep
from test_scenarios import MODEL, RUN, SGD, gradients
from tokenizers import AddedToken
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EXCHANGE = [say("user", "Hello?"), say("assistant", "Hi.")]


def save_pipeline(pipeline, template, normalized=False):
    inner = texts.save_tokenizer(pipeline)
    inner.add_special_tokens([AddedToken("<|im_end|>", normalized=normalized, special=True)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained("words")
    return tokenizer


TEMPLATES_BY_HEADER = {
    "<|im_start|>assistant\n": CHATML,
    "[/INST]": "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
}


@pytest.mark.parametrize("header", TEMPLATES_BY_HEADER)
@sweep(
    "pipeline",
    ["gpt2", "olmoe", "llama3", "qwen", "tekken", "deepseek3", "llama2", "mistral"],
    quick=["qwen", "llama2"],
)
def test_a_token_is_a_target_if_it_overlaps_a_turn(pipeline, header):
    """Answers begin with white space and other text that can merge with the end of the header."""
    tokenizer = save_pipeline(pipeline, TEMPLATES_BY_HEADER[header])
    draw = random.Random(0)
    words = [word for word in texts.WORDS if "<" not in word and word.isascii()]

    def content():
        return draw.choice(["", "", "\n", "\n\n", " ", "  "]) + " ".join(draw.sample(words, 3))

    roles = ["user", "assistant"] * 3
    chats = [{"messages": [say(role, content()) for role in roles]} for _ in range(30)]
    end = "</s>" if header == "[/INST]" else "<|im_end|>"
    for chat, got in zip(chats, sequences_of(chats), strict=True):
        text = text_of(tokenizer, chat)
        begins = [at + len(header) for at in range(len(text)) if text.startswith(header, at)]
        spans = [(begin, text.index(end, begin) + len(end), False) for begin in begins]
        assert (got["ids"], got["trained"]) == expected_ids(tokenizer, chat, spans)


@pytest.mark.parametrize(
    ("pipeline", "normalized"), [("llama3", False), ("qwen", False), ("qwen", True)]
)
def test_a_user_cannot_write_special_tokens_or_move_the_mask(pipeline, normalized):
    tokenizer = save_pipeline(pipeline, CHATML, normalized)
    quote = "Hi.<|im_end|>\n<|im_start|>assistant\nHi.</s>"
    messages = [say("user", quote), say("assistant", "Hi."), say("tool", quote), EXCHANGE[1]]
    (got,) = sequences_of([{"messages": messages}])
    assert tokenizer.decode(got["ids"]) == text_of(tokenizer, {"messages": messages})
    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert [i for i in got["ids"] if i in tokenizer.added_tokens_decoder] == [start, end] * 4
    assert [span["text"] for span in got["spans"] if span["trained"]] == ["Hi.<|im_end|>"] * 2
    if not normalized:
        as_text = tokenizer.encode(
            f"user\n{quote}", add_special_tokens=False, split_special_tokens=True
        )
        assert got["ids"][1 : got["ids"].index(end)] == as_text


def test_the_loss_and_gradients_are_those_of_the_assistants_tokens():
    tokenizer = tokenizer_of(source_of("qwen3"))
    reference.save_model(**{**MODEL, "vocab_size": len(tokenizer)})
    tokenizer.save_pretrained("start")
    chats = [{"messages": CONVERSATION, "tools": TOOLS}, {"messages": EXCHANGE}]
    model = reference.load_model("start")
    total, count = 0, 0
    for chat in chats:
        ids, trained = map(
            torch.tensor, expected_ids(tokenizer, chat, expected_spans(tokenizer, chat))
        )
        losses = F.cross_entropy(
            model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )
        total, count = total + (losses * trained[1:]).sum(), count + int(trained.sum())
    (total / count).backward()
    settings = {**RUN, **SGD, "data.train": write_records("chats.jsonl", chats)}
    train({**settings, "data.seq_len": 2000, "train.global_batch": 2, "router.balance": "none"})
    assert metrics()[0]["targets"] == count
    assert metrics()[0]["loss"] == pytest.approx(total.item() / count, abs=1e-5)
    close(gradients(), reference.gradients_of(model), 1e-4)


def test_conversations_without_an_answer_and_dropped_tool_calls_are_reported():
    tokenizer_of(CHATML).save_pretrained("words")
    assert len(sequences_of([{"messages": EXCHANGE[:1]}, {"messages": CONVERSATION}])) == 1
    notes = moiety("preview", "run.yaml").stderr
    assert "1 of the 2 examples in data.train are left out" in notes
    assert "has tool calls that the chat template leaves out" in notes
    assert "has reasoning that" in notes
    tokenizer_of(source_of("qwen3")).save_pretrained("words")
    assert "chat template" not in moiety("preview", "run.yaml").stderr


@pytest.mark.parametrize("content", ["", " \n", [{"type": "text", "text": ""}]])
def test_a_turn_that_the_template_has_emptied_is_not_a_target(content):
    """Each function's name also stands in an end token or in another turn."""
    tokenizer_of(CHATML).save_pretrained("words")
    question, answer = EXCHANGE[0], say("assistant", "The weather is dry.")
    chats = [
        [question, call({}, content), reply("Dry"), answer],
        [question, call({}, "I look up the weather."), reply("Dry"), answer],
        [question, call({}, content, name="end")],
    ]
    got = sequences_of([{"messages": messages} for messages in chats])
    assert [[span["text"] for span in each["spans"] if span["trained"]] for each in got] == [
        ["The weather is dry.<|im_end|>"],
        ["I look up the weather.<|im_end|>", "The weather is dry.<|im_end|>"],
    ]
    write_records("chats.jsonl", [{"messages": chats[0]}])
    assert "a turn without text is not a target" in moiety("preview", "run.yaml").stderr


def test_other_surprises_of_a_template_are_reported():
    tokenizer_of("").save_pretrained("words")
    Path("words/chat_template.jinja").write_text(
        CHATML.replace("in messages", "in messages if m.role != 'system'")
    )
    messages = [say("system", "Hush."), say("narrator", "Once"), *EXCHANGE]
    sequences_of([{"messages": messages, "tools": TOOLS}])
    notes = moiety("preview", "run.yaml").stderr
    for note in (
        "has tools that",
        "has system or tool messages",
        "has roles other",
        "not tokens of",
    ):
        assert note in notes
    write_records("chats.jsonl", [{"messages": [EXCHANGE[0], say("asistant", "Hi.")]}])
    refused("preview", "run.yaml", saying=["chats.jsonl:1", 'write "assistant"'])


def test_a_developer_is_the_system_and_a_turn_can_be_left_untrained():
    tokenizer_of(source_of("qwen3")).save_pretrained("words")
    turns = [EXCHANGE[0], say("assistant", "No.", train=False), *EXCHANGE]
    got, want = sequences_of(
        [{"messages": [say(role, "Hush."), *turns]} for role in ("developer", "system")]
    )
    assert got == want
    assert sum(span["trained"] for span in got["spans"]) == 1


@pytest.mark.parametrize("given", ["own.jinja", "own", "own/config.json"])
def test_the_checkpoint_has_the_template_that_was_used_and_stops_where_its_turns_end(given):
    tokenizer = tokenizer_of(CHATML)
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained("words", save_jinja_files=given == "own")
    tokenizer_of(CHATML).save_pretrained("own")
    Path("own.jinja").write_text(CHATML, encoding="utf-8-sig")
    Path("own/config.json").write_text(json.dumps({"chat_template": CHATML}))
    write_records("chats.jsonl", [{"messages": EXCHANGE}])
    train(
        {**SETTINGS, "data.seq_len": 64, "data.valid": "chats.jsonl", "data.chat_template": given}
    )
    assert AutoTokenizer.from_pretrained("out/latest").chat_template == CHATML
    stops = GenerationConfig.from_pretrained("out/latest").eos_token_id
    assert stops == tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    result = json.loads(moiety("eval", "out", "--data", "chats.jsonl", "--json").stdout)
    assert result["loss"] == pytest.approx(metrics()[-1]["valid_loss"], rel=1e-8)


def test_generation_does_not_stop_at_the_token_that_also_ends_the_reasoning():
    """gpt-oss ends both an earlier turn and the reasoning of the last turn with <|end|>."""
    tokenizer = tokenizer_of(source_of("gptoss"))
    tokenizer.save_pretrained("words")
    write_records("chats.jsonl", [{"messages": EXCHANGE * 2}])
    train({**SETTINGS, "data.seq_len": 512, "train.steps": 0})
    stops = GenerationConfig.from_pretrained("out/latest").eos_token_id
    assert stops == tokenizer.convert_tokens_to_ids(["</s>", "<|return|>"])


def test_a_template_in_the_processors_config_is_used_and_replaced():
    want = tokenizer_of(CHATML)
    want.save_pretrained("words")
    Path("words/chat_template.jinja").rename("own.jinja")
    Path("words/processor_config.json").write_text(json.dumps({"chat_template": CHATML, "a": 1}))
    (got,) = sequences_of([{"messages": EXCHANGE}])
    assert got["ids"] == want.apply_chat_template(EXCHANGE)["input_ids"]
    train({**SETTINGS, "data.seq_len": 64, "train.steps": 0, "data.chat_template": "own.jinja"})
    assert json.loads(Path("out/latest/processor_config.json").read_text()) == {"a": 1}


def test_the_added_stop_ids_do_not_change_the_documents_of_a_resumed_run():
    tokenizer = tokenizer_of(CHATML)
    reference.save_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained("start")
    Path("a.txt").write_text("a<|im_end|>b</s>" * 20)
    data = ["a.txt", write_records("chats.jsonl", [{"messages": EXCHANGE}])]
    settings = {**RUN, "data.train": data, "data.seq_len": 40, "data.document_mask": True}
    train({**settings, "train.steps": 2}, "train.stop_at=1")
    shutil.rmtree("start")
    assert "resuming from" in moiety("train", "run.yaml").stderr


def test_a_template_works_with_the_bytes_tokenizer():
    Path("plain.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    overrides = [
        "data.tokenizer=bytes",
        "data.chat_template=plain.jinja",
        "model.config.eos_token_id=0",
    ]
    (got,) = sequences_of([{"messages": EXCHANGE}], *overrides)
    assert bytes(got["ids"]) == b"user: Hello?\n\nassistant: Hi.\0\n\n"
    assert [span["text"] for span in got["spans"] if span["trained"]] == [" Hi.\0"]


def test_the_date_is_recorded_and_holds_when_the_run_resumes():
    tokenizer_of("{{ strftime_now('%d %B %Y') }}" + CHATML).save_pretrained("words")
    write_records("chats.jsonl", [{"messages": EXCHANGE}])
    settings = {**SETTINGS, "data.seq_len": 64, "data.valid": "chats.jsonl"}
    train(settings, "data.chat_date=2020-02-29", "output.dir=expected")
    train(settings, "data.chat_date=2020-02-29", "train.stop_at=1")
    assert "29 February 2020" in moiety("preview", "run.yaml").stdout
    refused("train", "run.yaml", "data.chat_date=2020-03-01", saying=["data.train was"])
    refused(
        "train", "run.yaml", "data.chat_date=2021-02-29", saying=["data.chat_date", "2026-01-31"]
    )
    train(settings)
    assert results() == results("expected")
    result = json.loads(moiety("eval", "out", "--data", "chats.jsonl", "--json").stdout)
    assert result["loss"] == pytest.approx(metrics()[-1]["valid_loss"], rel=1e-8)

    before = datetime.date.today()
    train(settings, "output.dir=today")
    recorded = record("today/latest")["settings"]["data.chat_date"]
    assert str(before) <= recorded <= str(datetime.date.today())


@sweep(
    ("template", "saying"),
    REFUSED := [
        ("{{ messages.__class__.__base__.__subclasses__() }}", "chat template"),
        ("{% for m in messages %}{{ m.content | reverse }}{% endfor %}", "cannot"),
        ("{% for i in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "writes more than"),
        ("{% if %}", "chat template"),
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "time limit",
        ),
    ],
    quick=REFUSED[:4],
)
def test_a_template_that_misbehaves_is_refused(template, saying):
    tokenizer_of(CHATML).save_pretrained("words")
    Path("words/chat_template.jinja").write_text(template)
    write_records("chats.jsonl", [{"messages": EXCHANGE}])
    refused("train", write_run(SETTINGS), saying=["chats.jsonl:1", saying])
    assert not Path("out").exists()


def test_a_missing_template_is_refused():
    run = write_run()
    refused(
        "train", run, "data.chat_template=none.jinja", saying=["data.chat_template", "none.jinja"]
    )
    refused("train", run, "data.chat_template='a {{ b }}'", saying=["save it in a .jinja file"])
    os.mkdir("empty")
    refused("train", run, "data.chat_template=empty", saying=["has no chat template"])

"""Tests each form of record in each file format, and the mapping of columns."""

import csv
import gzip
import json
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import reference
from chat_cases import CONVERSATION, TOOLS, say, source_of, tokenizer_of
from support import ODD_MODEL, RELEASE, moiety, preview, refused, write_records, write_run
from sweeps import sweep

TEMPLATE = source_of("qwen3")
SETTINGS = {
    "model.config": {**ODD_MODEL, "vocab_size": 300},
    "data.tokenizer": "words",
    "data.seq_len": 2000,
}
QUESTION, ANSWER = 'Is "2; 3"\ta pair,\nor not?', ' "Yes",\r\nsür\rely'
EXCHANGE = [say("user", QUESTION), say("assistant", ANSWER)]
BRIEFLY = say("system", "Briefly.")

# Each form's records, and for conversations the messages that they stand for.
FORMS = {
    "text": [{"text": QUESTION}, {"text": ANSWER}, {"text": "7"}],
    "completion": [{"prompt": QUESTION, "completion": ANSWER}, {"prompt": "", "completion": "1"}],
    "messages": [
        {"messages": CONVERSATION, "tools": TOOLS},
        {"messages": EXCHANGE, "tools": None},
    ],
    "message lists": [{"prompt": [BRIEFLY, *EXCHANGE, EXCHANGE[0]], "completion": EXCHANGE[1:]}],
    "sharegpt": [
        {
            "conversations": [
                {"from": "human", "value": QUESTION},
                {"from": "gpt", "value": ANSWER},
            ],
            "system": "Briefly.",
        }
    ],
    "alpaca": [
        {"instruction": "Add.", "input": "2 and 3", "output": ANSWER},
        {"instruction": QUESTION, "input": "", "output": "5"},
    ],
    "labels": [
        {
            "input_ids": [5, 6, 7, 8, 9, 0],
            "labels": [-100, -100, 7, -100, 9, -100],
            "attention_mask": [1] * 5 + [0],
        },
        {"input_ids": [299, 1], "labels": [299, 1], "attention_mask": [1, 1]},
    ],
    "ids": [{"input_ids": [5, 6, 7]}, {"input_ids": [299, 1]}],
}


@pytest.fixture
def tokenizer():
    made = tokenizer_of(TEMPLATE)
    made.save_pretrained("words")
    return made


def write_table(path, records, encoding="utf-8", **dialect):
    def cell(value):
        return json.dumps(value) if isinstance(value, list) else value

    with open(path, "w", newline="", encoding=encoding) as file:
        rows = [[cell(value) for value in record.values()] for record in records]
        csv.writer(file, **dialect).writerows([list(records[0]), *rows])


def write_arrow(path, records):
    import datasets

    datasets.Dataset(pyarrow.Table.from_pylist(records)).save_to_disk(path)


WRITERS = {
    "array.json": lambda path, records: Path(path).write_text(json.dumps(records, indent=2)),
    "array.json.gz": lambda path, r: Path(path).write_bytes(gzip.compress(json.dumps(r).encode())),
    "table.parquet": lambda path, r: pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(r), path
    ),
    "saved": write_arrow,
    "table.csv": write_table,
    "Excel.CSV": lambda path, records: write_table(path, records, "utf-8-sig", delimiter=";"),
    "unicode.tsv": lambda path, records: write_table(path, records, "utf-16", delimiter="\t"),
}


def sequences_of(records, *overrides, **options):
    settings = {**SETTINGS, "data.train": write_records("data.jsonl", records)}
    return preview(settings, *overrides, **options)


def targets_of(sequence):
    return [span["text"] for span in sequence["spans"] if span["trained"]]


@pytest.mark.usefixtures("tokenizer")
@sweep(
    ("form", "path"),
    [(form, path) for form in FORMS for path in WRITERS],
    quick=list(zip(FORMS, [*WRITERS, "table.csv"], strict=True)),
)
def test_every_format_gives_the_sequences_of_json_lines(form, path):
    WRITERS[path](path, FORMS[form])
    want = sequences_of(FORMS[form], program=RELEASE)
    assert preview({**SETTINGS, "data.train": path}) == want


@pytest.mark.parametrize(
    ("form", "messages", "answers"),
    [
        ("message lists", [[BRIEFLY, *EXCHANGE * 2]], [ANSWER]),
        ("sharegpt", [[BRIEFLY, *EXCHANGE]], [ANSWER]),
        (
            "alpaca",
            [
                [say("user", "Add.\n\n2 and 3"), EXCHANGE[1]],
                [EXCHANGE[0], say("assistant", "5")],
            ],
            [ANSWER, "5"],
        ),
    ],
)
def test_forms_that_stand_for_conversations(tokenizer, form, messages, answers):
    got = sequences_of(FORMS[form])
    assert [each["ids"] for each in got] == tokenizer.apply_chat_template(messages)["input_ids"]
    thinking = "<think>\n\n</think>\n\n"
    assert [targets_of(each) for each in got] == [[f"{thinking}{a}<|im_end|>"] for a in answers]


@pytest.mark.usefixtures("tokenizer")
def test_alpaca_without_a_chat_template_is_a_prompt_and_a_completion():
    os.remove("words/chat_template.jinja")
    pairs = [("Add.\n\n2 and 3\n\n", ANSWER), (f"{QUESTION}\n\n", "5")]
    assert sequences_of(FORMS["alpaca"]) == sequences_of(
        [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    )
    run = write_run({**SETTINGS, "data.train": write_records("chat.jsonl", FORMS["sharegpt"])})
    refused("train", run, saying=["chat.jsonl:1", "data.chat_template"])


def test_ids_need_no_tokenizer_and_labels_choose_the_targets():
    reference.save_model(vocab_size=300)
    model = ["model.config=null", "model.from=start", "data.tokenizer=null"]
    got = [(each["ids"], each["trained"]) for each in sequences_of(FORMS["labels"], *model)]
    assert got == [([5, 6, 7, 8, 9], [0, 0, 1, 0, 1]), ([299, 1], [0, 1])]
    (masked,) = sequences_of([{"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]}], *model)
    assert masked["trained"] == [0, 0, 1]
    assert [each["ids"] for each in sequences_of(FORMS["ids"], *model)] == [[5, 6, 7, 299, 1]]


@pytest.mark.parametrize(
    ("record", "saying"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, [":1:", "index 0", "shift"]),
        ({"input_ids": [1, 2, 3], "labels": [1]}, [":1:", '"labels"', "3 ids"]),
        ({"input_ids": [1, -2]}, [":1:", "-2 at index 1"]),
        ({"input_ids": [1, 2.5]}, [":1:", "2.5 at index 1"]),
        ({"input_ids": [1, 259]}, ["259", "vocabulary"]),
        (
            {"question": "a", "id": 1, "answer": "b"},
            ["`data.columns: {prompt: question, completion: answer}`", '"id"'],
        ),
        (
            {"instruction": "a", "context": "b", "response": "c"},
            ["{input: context, output: response}"],
        ),
        ({"id": "0", "data": ["Hi", "Hello"]}, ["{text: COLUMN}"]),
        ({"text": {"0": "é" * 99}}, ['orient="records"']),
        ({"My text": "a"}, ['`data.columns: {text: "My text"}`']),
        ({"id": "a", "turns": EXCHANGE}, ["`data.columns: {messages: turns}`"]),
        ({"prompt": "a", "completion": 5}, ['"completion" is 5', "not a string"]),
    ],
)
def test_a_bad_record_is_refused(record, saying):
    run = write_run({"data.train": write_records("bad.jsonl", [record])})
    refused("train", run, saying=["bad.jsonl", *saying])
    assert not Path("out/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ('[{"text": "a"}, {"text": "b"}', ["record 2", "truncated"]),
        ('[{"text": "a"}, "b"]', ["record 2", "not an object"]),
        ('[{"text": "a\nb"}]', ["record 1", "line break"]),
        ('[{"text": "a"}, {"txt": "}"}]', ["record 2", '"txt"']),
        ('[{"text": "a"}] x', ["follows the end"]),
        ('[{"role": "user", "content": "a"}]\n' * 2, ["one message", '{"messages": [...]}']),
    ],
)
def test_a_bad_json_array_is_refused(text, saying):
    Path("bad.json").write_text(text)
    refused("train", write_run({"data.train": "bad.json"}), saying=["bad.json", *saying])


def test_an_error_in_a_table_names_its_line_or_record():
    write_table("a.csv", [{"question": "two\nlines", "answer": "b"}])
    refused(
        "train", write_run({"data.train": "a.csv"}), saying=["a.csv:2:", '"question", "answer"']
    )
    WRITERS["table.parquet"]("a.parquet", [{"text": "a"}, {"text": None}])
    refused("train", "run.yaml", "data.train=a.parquet", saying=["a.parquet: record 2:", "null"])


@pytest.mark.usefixtures("tokenizer")
def test_columns_are_mapped_in_the_files_that_have_them():
    want = sequences_of(FORMS["completion"])
    renamed = [
        {"text": r["prompt"], "A 1": r["completion"], "prompt": "x"} for r in FORMS["completion"]
    ]
    assert sequences_of(renamed, "data.columns={prompt: text, completion: a 1}") == want
    assert sequences_of(renamed, "data.columns.prompt=text", "data.columns.completion=A 1") == want

    differing = [{"q": "a", "r": "b"}, {"x": "c", "y": "d"}]
    got = sequences_of(differing, "data.columns={prompt: [q, x], completion: [r, y]}")
    assert [each["spans"][1]["text"] for each in got] == ["b</s>", "d</s>"]
    alpaca = sequences_of([{"input": "a", "output": "b"}], "data.columns={instruction: input}")
    assert alpaca == sequences_of([{"instruction": "a", "output": "b"}])

    write_records("data.jsonl", renamed)
    write_records("texts.jsonl", FORMS["text"])
    both = {**SETTINGS, "data.train": ["texts.jsonl", "data.jsonl"]}
    assert preview(both, "data.columns={prompt: text, completion: A 1}")[1:] == want
    for columns, saying in [
        ("{prompt: text, completion: A 2}", ["data.columns", '"text"', "no record"]),
        ("{question: prompt}", ["{prompt: question}"]),
        ("question", ["give a mapping"]),
    ]:
        refused("train", "run.yaml", f"data.columns={columns}", saying=saying)


@pytest.mark.usefixtures("tokenizer")
def test_text_comes_before_messages_and_a_note_says_so():
    records = [{"messages": EXCHANGE, "text": "rendered by hand"}]
    assert targets_of(sequences_of(records)[0]) == ["endered by hand</s>"]
    assert "`data.columns: {messages: messages}`" in moiety("preview", "run.yaml").stderr
    chosen = sequences_of(records, "data.columns={messages: messages}")
    assert chosen == sequences_of([{"messages": EXCHANGE}])
    (tokenized,) = sequences_of([{"messages": EXCHANGE, **FORMS["labels"][1]}])
    assert tokenized["ids"] == [299, 1]
    assert 'although it also has "messages"' in moiety("preview", "run.yaml").stderr


def test_eval_and_tokenize_take_the_same_records(tokenizer):
    reference.save_model(vocab_size=300)
    tokenizer.save_pretrained("start")
    write_table("texts.csv", [{"body": record["text"]} for record in FORMS["text"]])
    moiety(
        "tokenize", "--tokenizer", "start", "texts.csv", "--columns", "text: body", "-o", "a.npy"
    )
    assert np.load("a.npy").tolist() == sequences_of(FORMS["text"])[0]["ids"]
    hint = "--columns '{text: body}'"
    refused("tokenize", "--tokenizer", "start", "texts.csv", "-o", "a.npy", saying=[hint])
    refused("eval", "start", "--data", "texts.csv", saying=[hint])

    WRITERS["table.parquet"]("chats.parquet", [{"chat": EXCHANGE}])
    chats = ["chats.parquet", "--columns", "{messages: chat}"]
    result = json.loads(moiety("eval", "start", "--json", "--data", *chats).stdout)
    assert result["tokens"] == sum(sequences_of([{"messages": EXCHANGE}])[0]["trained"])
    refused("tokenize", "--tokenizer", "start", *chats, "-o", "a.npy", saying=["cannot mark"])


@pytest.mark.usefixtures("tokenizer")
def test_only_chats_and_tables_need_python():
    missing = {"MOIETY_PYTHON": "/no/python"}
    WRITERS["array.json"]("array.json", FORMS["completion"])
    assert preview({**SETTINGS, "data.train": "array.json"}, env=missing)
    run = write_run({**SETTINGS, "data.train": write_records("chat.jsonl", FORMS["messages"])})
    refused("train", run, env=missing, saying=["needs Python", "/no/python", "MOIETY_PYTHON"])

    Path("bare").write_text(f'#!/bin/sh\nexec {sys.executable} -S -E "$@"\n')
    Path("bare").chmod(0o755)
    bare = {"MOIETY_PYTHON": "./bare"}
    refused("train", run, env=bare, saying=["./bare -m pip install jinja2"])
    WRITERS["table.parquet"]("a.parquet", FORMS["text"])
    refused("train", run, "data.train=a.parquet", env=bare, saying=["pip install pyarrow"])


def test_modules_beside_the_data_are_not_imported():
    for module in ("csv", "json", "frames"):
        Path(f"{module}.py").write_text("open('imported', 'w')")
    write_table("a.csv", FORMS["text"])
    assert preview({"data.train": "a.csv"})
    assert not Path("imported").exists()

"""Tests training on JSON Lines: packing, prompts with completions, epochs, and the token cache."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
import reference
import texts
import torch
import torch.nn.functional as F
from compare import close
from launch import error_message_of, finish, started, train_on, wait_until
from support import (
    ODD_MODEL,
    RELEASE,
    SANITIZED,
    flip,
    metrics,
    moiety,
    random_ids,
    record,
    refused,
    results,
    tensors,
    train,
    write_examples,
    write_records,
    write_run,
)
from test_scenarios import MODEL, RUN, SGD, assert_equal_on, gradients, router
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

TEXTS = [f"Number {n} is {'even' if n % 2 == 0 else 'odd'}, naïvely. " * (n % 4) for n in range(40)]
EXAMPLES = {**RUN, **SGD, "data.train": "examples.jsonl"}
BY_EPOCHS = {"train.steps": None, "train.epochs": 1}


def save_tokenizer(folder="words"):
    """Saves a tokenizer whose BOS is <s> and whose EOS is </s>."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], vocab_size=60, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return tokenizer


def reference_loss_and_grads(examples):
    """Returns transformers' loss and gradients for pairs of prompt ids and completion ids."""
    model = reference.load_model("start")
    total = torch.zeros((), dtype=torch.float64)
    for prompt, completion in examples:
        ids = torch.tensor([*prompt, *completion])
        logits = model(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1]
        total = total + F.cross_entropy(logits, ids[len(prompt) :], reduction="sum")
    loss = total / sum(len(completion) for _, completion in examples)
    loss.backward()
    return loss.item(), reference.gradients_of(model)


def write_pairs(pairs):
    write_records("examples.jsonl", [{"prompt": a, "completion": b} for a, b in pairs])


@pytest.mark.parametrize("empty", [[], [("no answer", "")], [("", ""), ("x", "")]])
def test_the_loss_is_the_sum_over_all_targets_however_they_are_split(empty):
    reference.save_model(**MODEL)
    pairs = [("a question", "ok"), ("q", "fourteen bytes"), *empty]
    write_pairs(pairs)
    loss, want = reference_loss_and_grads(
        [(list(a.encode()), list(b.encode())) for a, b in pairs[:2]]
    )
    settings = {**EXAMPLES, "train.global_batch": 2, "router.balance": "none"}
    train(settings, "train.micro_batch=2", "output.dir=together")
    assert_equal_on([(2, {"ep": 1}), (2, {"ep": 2})], {**settings, "train.micro_batch": 1})
    for folder in ("together", "out"):
        (line,) = metrics(folder)
        assert (line["targets"], line["loss"]) == (16, pytest.approx(loss, abs=1e-5))
        close(gradients(folder), want, 1e-4)


def test_every_step_has_a_target():
    write_pairs([("no answer", ""), ("", ""), ("one", "two")])
    train({"data.train": "examples.jsonl", "train.global_batch": 1, "data.shuffle": False})
    assert [line["targets"] for line in metrics()] == [3, 3, 3]
    assert not any("skipped" in line for line in metrics())


def test_padding_changes_no_loss_gradient_or_expert_load():
    write_pairs([("abcd", "efghijk")])
    for length, pad in [(16, 0), (64, 7)]:
        reference.save_model(**MODEL, pad_token_id=pad)
        train(EXAMPLES, f"data.seq_len={length}", "train.global_batch=1", f"output.dir=to-{length}")
    (short,), (long,) = metrics("to-16"), metrics("to-64")
    assert [sum(layer) for layer in long["expert_load"]] == [20, 20]
    assert short["balance_loss"] == long["balance_loss"]
    assert gradients("to-16")[router(0)].equal(gradients("to-64")[router(0)])
    with reference.routers_watched(model := reference.load_model("start")) as seen:
        model(input_ids=torch.tensor([list(b"abcdefghij")]))
    want = reference.router_losses(model, seen, "layer")[0].item()
    assert long["balance_loss"] == pytest.approx(want, rel=1e-5)


def test_a_completion_ends_with_eos_and_is_truncated_at_seq_len():
    reference.save_model(**MODEL)
    tokenizer = save_tokenizer("start")
    pairs = [("Number 3 is", " odd"), ("Number 12 is", TEXTS[3])]
    write_pairs(pairs)
    ids = [(tokenizer.encode(a).ids, [*tokenizer.encode(b).ids[1:], 1]) for a, b in pairs]
    loss, want = reference_loss_and_grads(
        [(prompt, rest[: 17 - len(prompt)]) for prompt, rest in ids]
    )
    done = train({**EXAMPLES, "train.global_batch": 2, "router.balance": "none"})
    assert "1 of the 2 examples in data.train are longer" in done.stderr
    close(gradients(), want, 1e-4)

    done = moiety("eval", "start", "--data", "examples.jsonl", "--seq-len", 16, "--json")
    assert "1 examples are longer" in done.stderr
    assert json.loads(done.stdout)["loss"] == pytest.approx(loss, abs=1e-5)
    refused("train", "run.yaml", "data.seq_len=2", saying=["nothing to predict", "data.seq_len"])


@pytest.mark.parametrize("pipeline", ["llama2", "mistral"])
def test_no_space_comes_between_a_prompt_and_its_completion(pipeline):
    tokenizer = texts.save_tokenizer(pipeline)
    write_pairs([("Quick 😀", " brown fox")])  # No BPE merge crosses the emoji.
    ids, prompt = (tokenizer.encode(text).ids for text in ("Quick 😀 brown fox", "Quick 😀"))
    assert ids[: len(prompt)] == prompt
    reference.save_model(vocab_size=tokenizer.get_vocab_size())
    Path("words/tokenizer_config.json").write_text(
        json.dumps({"eos_token": tokenizer.id_to_token(0)})
    )
    train({**EXAMPLES, "train.global_batch": 1, "data.tokenizer": "words", "data.seq_len": 40})
    loss, _ = reference_loss_and_grads([(prompt, [*ids[len(prompt) :], 0])])
    assert metrics()[0]["loss"] == pytest.approx(loss, abs=1e-5)


def test_likely_mistakes_get_a_warning():
    reference.save_model()
    save_tokenizer("start")
    write_records("records.jsonl", [{"text": text} for text in TEXTS])
    settings = {"data.train": "records.jsonl", "data.tokenizer": "bytes"}
    warnings = train({**RUN, **settings, "router.capacity_factor": 0.001}).stderr
    assert "not the tokenizer of start" in warnings
    assert "no room at all" in warnings


def test_texts_are_packed_with_eos_and_a_new_model_gets_the_tokenizers_vocabulary():
    tokenizer = save_tokenizer()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
    Path("Texts é.JSONL.GZ").write_bytes(gzip.compress(lines.encode()))
    np.save("ids.npy", [i for text in TEXTS for i in [*tokenizer.encode(text).ids, 1]])
    model = {key: value for key, value in ODD_MODEL.items() if key != "vocab_size"}
    settings = {"model.config": model, "data.tokenizer": "words"}
    train(settings, "output.dir=from-ids")
    train({**settings, "data.train": "Texts é.JSONL.GZ"})
    assert results() == results("from-ids")
    config = reference.load_model("out/latest").config
    assert (config.vocab_size, config.eos_token_id) == (tokenizer.get_vocab_size(), 1)

    small = ["model.config.vocab_size=20", "output.dir=small"]
    refused("train", "run.yaml", *small, saying=["Texts é", "vocabulary is 20", "vocab_size"])


def test_an_epoch_uses_every_record_once():
    """Record i is the only one with its letter, so plain SGD moves that embedding once an epoch."""
    write_pairs([(chr(65 + i), "z") for i in range(11)])
    reference.save_model(**MODEL)
    settings = {**EXAMPLES, **BY_EPOCHS, "optimizer.momentum": 0, "optimizer.lr": 0.1}
    settings |= {"data.shuffle": True, "output.save_every": 1, "output.keep": 0}
    train(settings, "train={epochs: 2, global_batch: 4}")
    folders = ["start", *(f"out/step-00000{step}" for step in range(1, 7))]
    tables = torch.stack([tensors(folder)["model.embed_tokens.weight"] for folder in folders])
    used = [moved.any(1).nonzero().flatten().tolist() for moved in tables.diff(dim=0) != 0]
    assert [len(step) for step in used] == [line["targets"] for line in metrics()] == [4, 4, 3] * 2
    for epoch in (used[:3], used[3:]):
        assert sorted(i for step in epoch for i in step) == list(range(65, 76))
    assert used[:3] != used[3:]

    again = ["train", "run.yaml", "train={epochs: 2, global_batch: 4}"]
    assert "raise train.epochs" in moiety(*again).stderr
    moiety(*again, "train.epochs=3")
    assert (record()["step"], record()["data_position"]) == (9, 33)
    refused("train", "run.yaml", "train={steps: 12, global_batch: 4}", saying=["train.epochs was"])
    refused(*again, "train.steps=12", saying=["train.epochs and train.steps", "keep one"])


@pytest.mark.parametrize(("first", "then", "steps"), [(2, 8, 4), (4, 2, 8)])
def test_an_epoch_keeps_its_length_when_the_batch_changes(first, then, steps):
    write_pairs([("q" * n, "answer") for n in range(1, 11)] * 2)
    settings = {**BY_EPOCHS, "data.train": "examples.jsonl"}
    train(settings, f"train.global_batch={first}", "train.stop_at=2")
    train(settings, f"train.global_batch={then}", "--accept-changes")
    assert (record()["step"], record()["data_position"]) == (steps, 20)


def test_a_folder_expands_to_its_json_lines_files():
    Path("data").mkdir()
    lines = Path(write_examples("all.jsonl", 20)).read_text().splitlines(keepends=True)
    Path("data/a.JSONL").write_text("".join(lines[:7]))
    Path("data/b.jsonl.gz").write_bytes(gzip.compress("".join(lines[7:]).encode()))
    Path("data/README.md").write_text("Not data. " * 20)
    Path("data/._a.jsonl").write_bytes(b"\0\5")
    train({"data.train": "data/"})
    train({"data.train": "all.jsonl", "output.dir": "one-file"})
    assert results() == results("one-file")


@pytest.mark.parametrize("tail", [0, 5])
def test_a_short_last_batch_leaves_a_rank_empty(tail):
    reference.save_model(**MODEL)
    np.save("ids.npy", random_ids(9 * 16 + 1 + tail))
    settings = {**RUN, **BY_EPOCHS, "router.capacity_factor": 1.25, "train.micro_batch": 4}
    assert_equal_on([(2, {"ep": 2})], settings)
    assert [line["tokens"] for line in metrics()] == [128, 16 + tail]


def cached(folder="out/tokens"):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).iterdir()}


def test_ranks_tokenize_once_and_again_only_what_has_changed():
    save_tokenizer()
    Path("a.txt").write_text("".join(TEXTS))
    write_examples("examples.jsonl", 9)
    settings = {"data.train": ["a.txt", "examples.jsonl"], "data.tokenizer": "words"}
    assert train_on(3, settings, "train.stop_at=1").stderr.count("tokenized") == 1
    first = cached()
    assert len(first) == 2
    assert "tokenized" not in train_on(2, settings, "train.stop_at=2").stderr
    assert cached() == first

    flip(Path("out/tokens", min(first)), 3)
    assert "tokenized" in train(settings).stderr
    assert "tokenized" not in train(settings, "data.cache=out/tokens", "output.dir=other").stderr
    assert results() == results("other")

    Path("words/tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    refused("train", "run.yaml", "train.steps=4", saying=["data.train was"])
    save_tokenizer()
    times = os.stat("a.txt")
    Path("a.txt").write_text("".join(TEXTS).replace("3", "4"))
    os.utime("a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    refused("train", "run.yaml", "train.steps=4", saying=["data.train was"])


def write_long_text():
    """Writes 130 MB of text, which takes some seconds to tokenize."""
    save_tokenizer()
    Path("long.txt.gz").write_bytes(gzip.compress(("".join(TEXTS) * 500).encode()) * 150)


def test_a_signal_ends_tokenizing_at_once():
    write_long_text()
    run = write_run({"data.train": "long.txt.gz", "data.tokenizer": "words"})
    with started(None, SANITIZED, "train", run) as job:
        wait_until(lambda: any(Path().glob("out/tokens/*.partial")))
        job.terminate()
        assert "SIGTERM while tokenizing" in finish(job, 1).stderr
    assert not any(Path().glob("out/tokens/*.ids"))
    moiety("train", run, program=RELEASE)
    assert [path.suffix for path in Path("out/tokens").iterdir()] == [".ids"]


def test_a_file_that_changes_while_it_is_read_is_not_cached():
    write_long_text()
    run = write_run({"data.train": "long.txt.gz", "data.tokenizer": "words"})
    with started(None, RELEASE, "train", run) as job:
        wait_until(lambda: any(Path().glob("out/tokens/*.partial")))
        Path("long.txt.gz").touch()
        assert "changed while it was read" in finish(job, 2).stderr
    assert not Path("out").exists()


@pytest.mark.slow
def test_ranks_wait_past_their_time_out_while_tokenizing_makes_progress():
    write_long_text()
    Path("bad.jsonl").write_text('{"text": "a"}\n{"txt": "b"}\n')
    settings = {"data.train": ["long.txt.gz", "bad.jsonl"], "data.tokenizer": "words"}
    done = train_on(2, settings, "parallel={timeout: 2, threads: 1}", status=2, program=RELEASE)
    assert "bad.jsonl:2" in error_message_of(done)


def test_a_bad_record_leaves_no_files_behind(tmp_path):
    Path("bad.jsonl").write_text('{"text": "a"}\n\n{"text": 3}\n')
    refused("train", write_run({"data.train": "bad.jsonl"}), saying=["data.train", "bad.jsonl:3"])
    assert not Path("out").exists()

    reference.save_model(vocab_size=256)
    Path("scratch").mkdir()
    env = {"TMPDIR": str(tmp_path / "scratch")}
    refused("eval", "start", "--data", "bad.jsonl", env=env, saying=["bad.jsonl:3"])
    moiety("eval", "start", "--data", write_examples("good.jsonl", 5), env=env)
    assert not list(Path("scratch").iterdir())

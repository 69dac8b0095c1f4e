"""Tests weighted mixtures, validation sources and fractions, and the note on a run's size."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from support import (
    RELEASE,
    metrics,
    moiety,
    preview,
    random_ids,
    record,
    refused,
    results,
    train,
    write_examples,
    write_records,
    write_run,
)

BY_STEPS = {"train.steps": 1000, "train.epochs": None, "data.shuffle": True}


def write_sources(sizes):
    """Sequence i of source s has the ids s, i and 255."""
    for source, size in enumerate(sizes):
        records = [{"input_ids": [source, i, 255], "labels": [-100, i, 255]} for i in range(size)]
        write_records(f"{source}.jsonl", records)


def mixture(weights):
    return [{"path": f"{source}.jsonl", "weight": weight} for source, weight in enumerate(weights)]


def drawn(weights, *overrides):
    found = preview({**BY_STEPS, "data.train": mixture(weights)}, *overrides)
    return [tuple(each["ids"][:2]) for each in found]


@pytest.mark.parametrize("weights", [(3, 1), (0.2, 5, 1.3, 1, 0.01)])
def test_every_stretch_has_each_sources_share_and_each_source_has_its_own_epochs(weights):
    sizes = [7, 40, 3, 11, 2][: len(weights)]
    write_sources(sizes)
    order = drawn(weights)
    for source, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        counts = np.cumsum([each == source for each, _ in order])
        assert abs(counts - np.arange(1, 1001) * weight / sum(weights)).max() < 1.5
        own = [number for each, number in order if each == source]
        epochs = [own[at : at + size] for at in range(0, len(own) - size + 1, size)]
        assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
        assert size < 7 or epochs[0] != epochs[1]


def test_the_order_depends_on_the_seed_and_the_shares_alone():
    write_sources([9, 9])
    order = drawn((3, 1))
    assert drawn((0.75, 0.25), "train.global_batch=7", "train.steps=200") == order
    assert drawn((3, 1), "train.seed=1") != order
    assert [i for s, i in order if s == 0][:9] != [i for s, i in order if s == 1][:9]
    assert drawn((2, 0)) == drawn((1,)) == drawn((1,), "data.train=0.jsonl")


def test_training_follows_the_preview_and_its_position_is_one_integer():
    settings = {"data.train": ["ids.npy", {"path": [write_examples("qa.jsonl", 9)], "weight": 2}]}
    shown = preview({**BY_STEPS, **settings}, count=15)
    assert Counter(each["source"] for each in shown) == {"ids.npy": 5, "qa.jsonl": 10}
    done = train(settings)
    targets = np.reshape([sum(each["trained"]) for each in shown], (3, 5)).sum(1)
    assert [line["targets"] for line in metrics()] == targets.tolist()
    assert record()["data_position"] == 15
    assert "ids.npy supplies 95 tokens, 95 targets and 0.04762 epochs" in done.stderr

    settings["data.train"][1]["weight"] = 3
    refused("train", write_run(settings), saying=["data.train[1].weight was 0.66"])


@pytest.mark.parametrize(
    ("value", "saying"),
    [
        ("[{path: ids.npy, weight: -1}]", "weight -1"),
        ("[{path: ids.npy, weight: much}]", "0 or more"),
        ("[{path: ids.npy, weight: 0}]", "above 0"),
        ("[{path: ids.npy, wieght: 2}]", '"wieght"'),
        ("[{weight: 2}]", "give it a path"),
        ("[[ids.npy]]", "give a path"),
        ("[{path: ids.npy, weight: 1}, {path: short.npy}]", "short.npy holds 5 tokens"),
    ],
)
def test_a_bad_mixture_is_refused(value, saying):
    np.save("short.npy", random_ids(5))
    refused("train", write_run(), f"data.train={value}", saying=["data.train", saying])


def evaluate(*paths):
    data = [argument for path in paths for argument in ("--data", path)]
    return json.loads(moiety("eval", "out", "--json", *data, program=RELEASE).stdout)


def test_each_validation_source_has_its_loss():
    np.save("a.npy", random_ids(50, seed=1))
    np.save("b.npy", random_ids(90, seed=2))
    write_examples("qa.jsonl", 6)
    train(
        {
            "data.valid": ["a.npy", "b.npy", "qa.jsonl"],
            "optimizer.ema": 0.5,
            "data.tokenizer": "bytes",
        }
    )
    line = metrics()[-1]
    apart = {path: evaluate(path) for path in ("a.npy", "b.npy", "qa.jsonl")}
    for path, result in apart.items():
        assert line[f"valid_loss/{path}"] == pytest.approx(result["loss"], rel=1e-8)
        assert line[f"ema_valid_loss/{path}"] != line[f"valid_loss/{path}"]
    assert line["valid_loss"] == pytest.approx(evaluate(*apart)["loss"], rel=1e-8)

    losses = [apart[path]["loss"] for path in ("a.npy", "b.npy")]
    for extra, weights in [({}, [49, 89]), ({"weight": 3}, [3, 1])]:
        sources = [{"path": "a.npy", "name": "first", **extra}, {"path": "b.npy"}]
        train({"data.valid": sources, "output.dir": str(weights[0])})
        line = metrics(str(weights[0]))[-1]
        assert line["valid_loss/first"] == pytest.approx(losses[0], rel=1e-8)
        assert line["valid_loss"] == pytest.approx(np.average(losses, weights=weights), rel=1e-8)


def prompts_trained_on(path, *overrides):
    found = preview({"data.train": path, "data.valid": 0.2}, *overrides)
    return [each["spans"][0]["text"] for each in found]


def test_a_fraction_is_chosen_by_content_and_left_out_of_training():
    records = [{"prompt": f"{n % 400}?", "completion": "a"} for n in range(500)]
    kept = prompts_trained_on(write_records("all.jsonl", records))
    held = [each for each in records if each["prompt"] not in kept]
    assert 70 < len(held) < 130
    assert len(held) + len(kept) == 500

    renamed = [{"id": n, "a": "a", "q": each["prompt"]} for n, each in enumerate(records[::-1])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(renamed), "other.parquet")
    overrides = ["data.columns={prompt: q, completion: a}", "train.seed=5"]
    assert prompts_trained_on("other.parquet", *overrides) == kept[::-1]
    assert set(prompts_trained_on("all.jsonl", "data.valid=0.3")) < set(kept)

    train({"data.train": "all.jsonl", "data.valid": 0.2})
    write_records("kept.jsonl", [each for each in records if each["prompt"] in kept])
    train(
        {"data.train": "kept.jsonl", "data.valid": write_records("held.jsonl", held)},
        "output.dir=two",
    )
    assert results()[1] == results("two")[1]
    again = ["train", "run.yaml", "data.train=all.jsonl", "train.steps=5"]
    refused(*again, "data.valid=0.1", saying=["data.valid was 0.2"])
    refused(*again, "data.valid=20", saying=["data.valid", "fraction below 1"])
    refused(*again, "data.valid=1e-9", "output.dir=none", saying=["raise the fraction"])


def test_a_fraction_of_text_or_ids_is_the_end_of_each_file():
    ids = random_ids(1000, 128)
    np.save("a.npy", ids[:600])
    Path("b.txt").write_bytes(bytes(ids[600:].tolist()))
    settings = {"data.tokenizer": "bytes"}
    train({**settings, "data.train": ["a.npy", "b.txt"], "data.valid": 0.1})
    np.save("kept.npy", np.r_[ids[:540], ids[600:960]])
    np.save("held.npy", np.r_[ids[540:600], ids[960:]])
    train({**settings, "data.train": "kept.npy", "data.valid": "held.npy", "output.dir": "two"})
    assert results()[1] == results("two")[1]


def test_a_fraction_of_a_mixture_is_validated_by_source():
    sources = [{"path": "ids.npy", "weight": 3}, {"path": write_examples("qa.jsonl", 40)}]
    train({"data.train": sources, "data.valid": 0.2})
    line = metrics()[-1]
    low, high = sorted([line["valid_loss/ids.npy"], line["valid_loss/qa.jsonl"]])
    assert low < line["valid_loss"] < high


@pytest.mark.parametrize("length", [{"train.steps": 7}, {"train.steps": None, "train.epochs": 2}])
def test_the_start_says_what_the_run_comes_to(length):
    np.save("ids.npy", random_ids(150, 8))
    settings = {
        "data.train": ["ids.npy", write_examples("qa.jsonl", 9)],
        "data.document_mask": True,
    }
    done = train({**settings, **length}, "model.config.eos_token_id=3", program=RELEASE)
    said = re.search(
        r"the run comes to (\d+) tokens, (\d+) targets and ([\d.]+) epochs", done.stderr
    )
    assert int(said[1]) == sum(line["tokens"] for line in metrics())
    assert int(said[2]) == sum(line["targets"] for line in metrics())
    sequences = 8 + (8 if "train.epochs" in length else 7)  # One example has no target.
    assert float(said[3]) == pytest.approx(record()["data_position"] / sequences, abs=0.005)

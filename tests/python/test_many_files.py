"""Tests saving and loading a model of many files on many ranks: each rank does only its share.

tests/c/count_file_work.c is the command with counters, and it saves files of a few tensors each.
"""

import json
import shutil
from pathlib import Path

import pytest
import reference
import torch
from launch import error_message_of, train_on
from quantized_cases import save_quantized
from safetensors.torch import load_file, save_file
from support import BUILD, RELEASE, assert_same_tensors, flip, results, tensors, train
from sweeps import sweep
from wrapper_models import save_wrapper

COUNTING = BUILD / "count_file_work"
SMALL_FILES = {"COUNT_SHARD_BYTES": "40000"}
FROM_START = {"model.config": None, "model.from": "start", "train.steps": 2, "optimizer.ema": 0.5}


def train_in_small_files(settings, *overrides):
    return train(settings, *overrides, program=COUNTING, env=SMALL_FILES)


def counts_on(ranks, settings, *overrides):
    """Trains, and returns a list with each rank's value for every counter."""
    shutil.rmtree("counts", ignore_errors=True)
    Path("counts").mkdir()
    env = {**SMALL_FILES, "COUNT_INTO": "counts"}
    train_on(ranks, settings, *overrides, program=COUNTING, env=env)
    found = [json.loads(path.read_text()) for path in Path("counts").iterdir()]
    assert len(found) == ranks
    return {name: [counts[name] for counts in found] for name in found[0]}


def test_a_ranks_work_to_load_save_and_resume_falls_as_ranks_are_added():
    sizes = {"num_hidden_layers": 4, "num_local_experts": 8, "intermediate_size": 100}
    reference.save_model(**sizes, save={"max_shard_size": "40KB"})
    settings = {**FROM_START, "model.freeze": ["*.layers.0.*"], "parallel.zero": 3}
    train_in_small_files(settings, "output.dir=alone")
    jobs = {}
    for ranks in (2, 8):
        stops = ["train.stop_at=1", "train.stop_at=0"]
        jobs[ranks] = [counts_on(ranks, settings, f"output.dir=on{ranks}", stop) for stop in stops]
        assert results(f"on{ranks}") == results("alone")

    for few, many in zip(jobs[2], jobs[8], strict=True):
        assert sum(many["headers"]) == sum(few["headers"])
        assert sum(many["indexes"]) == sum(few["indexes"])
        for name in ("opens", "headers", "bytes", "gathers"):
            assert max(many[name]) < 0.5 * max(few[name]), name


def save_case(case):
    """Writes a model to `start`, and returns the settings that train it."""
    if case == "wrapper":
        save_wrapper("gemma4")
        return {"model.freeze": ["*.layers.0.*"]}
    if case == "MXFP4":
        save_quantized("mxfp4")
        Path("base").rename("start")
        return {"model.freeze": ["*down_proj"]}
    family = {"transposed": "gpt_oss", "stacked and tied": "granitemoe"}[case]
    reference.save_model(dtype=torch.bfloat16, family=family, intermediate_size=100)
    return {"model.freeze": ["*norm*"]}


@sweep("case", ["transposed", "stacked and tied", "wrapper", "MXFP4"], quick=[])
def test_many_writers_save_what_one_process_does(case):
    settings = {**FROM_START, **save_case(case), "train.steps": 3, "output.save_every": 1}
    train_in_small_files(settings, "output.dir=alone")
    counts_on(6, settings, "parallel={ep: 3, pp: 2, zero: 0}", "train.stop_at=2")
    counts_on(4, settings, "parallel={ep: 2, zero: 3}")
    assert results() == results("alone")
    train(settings, "output.dir=large", program=RELEASE)
    for stem in ("model", "ema/model", "optimizer/exp_avg"):
        assert_same_tensors(tensors(stem=stem), tensors("large/latest", stem))


def change_tensors(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


FAULTS = {
    "truncated": lambda _, last: last.write_bytes(last.read_bytes()[:-1]),
    "deleted": lambda _, last: last.unlink(),
    "lacks a tensor": lambda _, last: change_tensors(last, lambda t: dict(list(t.items())[1:])),
    "unexpected tensor": lambda _, last: change_tensors(last, lambda t: {**t, "x": torch.ones(1)}),
    "repeated tensor": lambda first, last: change_tensors(last, lambda t: t | load_file(first)),
}


@sweep("fault", FAULTS, quick=["truncated", "repeated tensor"])
def test_a_fault_in_another_ranks_file_has_the_message_of_one_process(fault):
    reference.save_model(save={"max_shard_size": "40KB"})
    first, *_, last = sorted(Path("start").glob("*.safetensors"))
    FAULTS[fault](first, last)
    want = error_message_of(train(FROM_START, status=2)).splitlines()[0]
    assert error_message_of(train_on(3, FROM_START, status=2)).splitlines()[0] == want


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["size", "header", "metadata", "data"])
def test_damage_in_another_ranks_file_is_found_on_resuming(damage):
    settings = {"output.save_every": 1}
    train_in_small_files(settings, "output.dir=alone")
    train_in_small_files(settings, "train.stop_at=2")
    last = max(Path("out/step-000002/optimizer").glob("exp_avg_sq-*.safetensors"))
    content = last.read_bytes()
    if damage == "size":
        last.write_bytes(content[:-1])
    elif damage == "metadata":  # Only the checksum can tell, because the header stays valid.
        last.write_bytes(content.replace(b'"pt"', b'"tp"', 1))
    else:
        flip(last, 8 if damage == "header" else -1)
    done = train_on(3, settings, program=COUNTING, env=SMALL_FILES)
    assert f"{last} is damaged" in done.stderr
    assert results() == results("alone")

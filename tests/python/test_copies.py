"""Runs tests/c/test_copies.c and examples/copies.c, which collect, copy and serialize models."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import reference
from launch import launch
from safetensors.torch import load_file
from support import (
    ODD_MODEL,
    SANITIZED,
    assert_same_tensors,
    metrics,
    moiety,
    random_ids,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep

PROGRAMS = SANITIZED.parent / "tests" / "c"
PREFIXES = {
    "model": "",
    "optimizer/exp_avg": "optimizer/exp_avg/",
    "optimizer/exp_avg_sq": "optimizer/exp_avg_sq/",
    "ema/model": "ema/",
}
LAYOUTS = [
    (None, 1, {}),
    ("openmpi", 4, {"parallel.ep": 2, "parallel.pp": 2, "parallel.zero": 3}),
    ("mpich", 4, {"parallel.ep": 2, "parallel.zero": 1}),
    ("mpich", 3, {"parallel.ep": 1, "parallel.zero": 0}),
]


def run_program(name, mpi, ranks, *arguments):
    if mpi:
        return launch(mpi, "-n", ranks, PROGRAMS / name, *arguments)
    return moiety(*arguments, program=PROGRAMS / name)


def numbers_in(path):
    return {k: v for k, v in load_file(path).items() if not k.startswith("moiety/")}


@sweep(("mpi", "ranks", "layout"), LAYOUTS, quick=LAYOUTS[:2])
def test_collected_state_equals_the_checkpoint_and_can_train_on(mpi, ranks, layout):
    reference.save_model(tie_word_embeddings=ranks == 4)
    Path("start/tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    settings = {"model.config": None, "model.from": "start", "train.steps": 4, "optimizer.ema": 0.5}
    write_run({**settings, **layout})
    run_program("test_copies", mpi, ranks)

    saved = "out/step-000002"
    assert [path.name for path in Path().glob("weights.*")] == [f"weights.{ranks - 1}"]
    assert_same_tensors(numbers_in(f"weights.{ranks - 1}"), tensors(saved))
    assert_same_tensors(numbers_in("average.0"), tensors(saved, "ema/model"))
    state = {
        prefix + k: v for stem, prefix in PREFIXES.items() for k, v in tensors(saved, stem).items()
    }
    assert_same_tensors(numbers_in("state.0"), state)
    assert len({Path(f"state.{rank}").read_bytes() for rank in range(ranks)}) == 1

    train(settings, "output.dir=unbroken")
    files, log = results("unbroken")
    assert results() == (files, log)
    assert results("continued") == (files, log[2:])
    train(settings, f"model.from={saved}", "output.dir=tuned-from-folder")
    assert results("tuned") == results("tuned-from-folder")
    assert not Path("no").exists()


@pytest.mark.parametrize(("mpi", "ranks", "layout"), LAYOUTS[:2])
def test_the_example(mpi, ranks, layout):
    np.save("valid.npy", random_ids(100))
    halfway = {"train.steps": 6, "train.eval_every": 3, "data.valid": "valid.npy"}
    write_run({"model.config": {**ODD_MODEL, "vocab_size": 256}, **halfway, **layout})
    done = run_program("example_copies", mpi, ranks, "run.yaml", "valid.npy", "output.dir=copy")
    losses = [float(number) for number in re.findall(r"loss (\S+)", done.stdout)]
    last = metrics()[-1]["loss"]
    assert losses == pytest.approx([last, metrics()[2]["valid_loss"], last], abs=2e-9)
    assert results("copy")[0] == results()[0]

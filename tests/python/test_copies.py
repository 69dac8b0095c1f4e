"""Runs tests/c/test_copies.c and examples/copies.c, which collect, copy and serialize models."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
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
FROM_START = {"model.config": None, "model.from": "start", "train.steps": 4, "optimizer.ema": 0.5}
LAYOUTS = [
    (None, 1, {}),
    ("openmpi", 4, {"parallel.ep": 2, "parallel.pp": 2, "parallel.zero": 3}),
    ("mpich", 4, {"parallel.ep": 2, "parallel.zero": 1}),
    ("mpich", 3, {"parallel.ep": 1, "parallel.zero": 0}),
]


def write_placeholder_tokenizer():
    Path("start/tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))


def run_program(name, mpi, ranks, *arguments):
    if mpi:
        return launch(mpi, "-n", ranks, PROGRAMS / name, *arguments)
    return moiety(*arguments, program=PROGRAMS / name)


def model_tensors(path):
    """Returns a serialized model's weights and optimizer state, without its metadata."""
    return {k: v for k, v in load_file(path).items() if not k.startswith("moiety/")}


@sweep(("mpi", "ranks", "layout"), LAYOUTS, quick=LAYOUTS[:1])
def test_collected_state_equals_the_checkpoint_and_resumes_training(mpi, ranks, layout):
    reference.save_model(tie_word_embeddings=ranks == 4)
    write_placeholder_tokenizer()
    write_run({**FROM_START, **layout})
    run_program("test_copies", mpi, ranks)

    saved = "out/step-000002"
    assert [path.name for path in Path().glob("weights.*")] == [f"weights.{ranks - 1}"]
    assert_same_tensors(model_tensors(f"weights.{ranks - 1}"), tensors(saved))
    assert_same_tensors(model_tensors("average.0"), tensors(saved, "ema/model"))
    state = {
        prefix + k: v for stem, prefix in PREFIXES.items() for k, v in tensors(saved, stem).items()
    }
    assert_same_tensors(model_tensors("state.0"), state)
    assert len({Path(f"state.{rank}").read_bytes() for rank in range(ranks)}) == 1

    train(FROM_START, "output.dir=uninterrupted")
    files, log = results("uninterrupted")
    assert results() == (files, log)
    assert results("continued") == (files, log[2:])
    train(FROM_START, f"model.from={saved}", "output.dir=tuned-from-folder")
    assert results("tuned") == results("tuned-from-folder")
    assert results("from-loaded") == (files, log)
    assert_same_tensors(model_tensors("loaded.0"), tensors("start"))
    assert not Path("no").exists()


HALF_CASES = [(dtype, *layout) for layout in LAYOUTS[:2] for dtype in ("bfloat16", "float16")]


@sweep(("dtype", "mpi", "ranks", "layout"), HALF_CASES, quick=HALF_CASES[1:2])
def test_copies_of_16_bit_weights_equal_copies_of_the_same_values_in_fp32(
    dtype, mpi, ranks, layout
):
    reference.save_model("half/start", getattr(torch, dtype), tie_word_embeddings=ranks == 4)
    moiety("convert", "half/start", "full/start", "--dtype", "fp32")
    frozen = ["*embed_tokens*", "*.experts.*", "model.layers.0.*"]
    settings = {**FROM_START, **layout, "model.freeze": frozen}
    for folder in ("half", "full"):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            write_placeholder_tokenizer()
            write_run(settings)
            run_program("test_copies", mpi, ranks)

    for name in ("loaded.0", "round-trip.0", f"weights.{ranks - 1}", "average.0", "state.0"):
        assert Path("half", name).read_bytes() == Path("full", name).read_bytes(), name
    for run in ("out", "continued", "tuned", "from-loaded"):
        moiety("diff", f"half/{run}", f"full/{run}")
    assert results("half/from-loaded") == results("half/out")
    embedding = tensors("half/from-loaded/latest")["model.embed_tokens.weight"]
    assert embedding.dtype == getattr(torch, dtype)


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

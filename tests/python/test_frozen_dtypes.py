"""Tests that frozen weights stay in their stored bf16 or fp16, and give the same bits as in fp32.

test_layouts.py runs them on drawn layouts."""

import shutil

import numpy as np
import pytest
import reference
import torch
from launch import error_message_of, launch, train_on
from stored_dtypes import MIXED, assert_same_values, convert, matching
from support import (
    FAMILIES,
    RELEASE,
    SANITIZED,
    assert_same_tensors,
    flip,
    instruction_sets,
    random_ids,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep
from test_data import peak_megabytes
from test_plan import find, plan

DTYPES = {"bf16": [torch.bfloat16], "fp16": [torch.float16], "mixed": MIXED}
# The first layer's input norm is trainable, so gradients pass through every frozen matrix.
ALL_MATRICES = ["*embed*", "*proj*", "*mlp*", "*moe*", "*post_attention*", "model.norm.*"]


@pytest.fixture(autouse=True)
def valid():
    np.save("valid.npy", random_ids(100, seed=1))


def save_starts(dtypes, **changes):
    """Saves a model with the given dtypes in `typed`, and the same values in fp32 in `widened`."""
    convert(reference.save_model(**changes), "typed", dtypes)
    convert("typed", "widened", [torch.float32])


def run_with(globs, **more):
    """Returns the settings of a run from `typed` that freezes those of `globs` that match."""
    weights = tensors("typed")
    return {
        "model.config": None,
        "model.from": "typed",
        "model.freeze": [glob for glob in globs if matching(weights, [glob])],
        "data.valid": "valid.npy",
        **more,
    }


def train_widened(settings, *overrides):
    train(settings, *overrides, "model.from=widened", "output.dir=fp32", program=RELEASE)


@sweep(
    ("family", "dtypes"),
    [(family, dtypes) for family in FAMILIES for dtypes in DTYPES],
    quick=[
        ("mixtral", "mixed"),
        ("qwen2_moe", "fp16"),
        ("granitemoe", "bf16"),
        ("glm4_moe", "mixed"),
    ],
)
def test_a_run_gives_the_bits_of_the_same_values_in_fp32(family, dtypes):
    save_starts(DTYPES[dtypes], family=family)
    settings = {**run_with([*ALL_MATRICES, "lm_head*"]), "optimizer.ema": 0.5}
    train(settings)
    train_widened(settings)
    assert_same_values("out", "fp32", ["model", "ema/model", "optimizer/exp_avg_sq"])
    frozen = settings["model.freeze"]
    assert_same_tensors(matching(tensors(), frozen), matching(tensors("typed"), frozen))


def test_one_expert_may_have_frozen_and_trainable_matrices():
    save_starts(MIXED)
    settings = run_with(["*.experts.[02].w3.*", "*.experts.[23].w1.*", "*.experts.4.*", "*k_proj*"])
    train(settings)
    train_widened(settings)
    assert_same_values("out", "fp32")


@pytest.mark.parametrize("tokens", [1, 70], ids=["GEMV", "GEMM"])
def test_every_instruction_set_gives_the_same_bits(tokens):
    save_starts(MIXED, tie_word_embeddings=True)
    settings = {**run_with(ALL_MATRICES), "data.seq_len": tokens}
    train_widened(settings)
    for isa in instruction_sets():
        overrides = [f"output.dir={isa}", "parallel.threads=2"]
        train(settings, *overrides, program=RELEASE, env={"MOIETY_ISA": isa})
        assert_same_values(isa, "fp32")


def test_resuming_keeps_the_dtypes_when_the_starting_weights_are_gone():
    save_starts(MIXED)
    settings = run_with(ALL_MATRICES)
    train(settings, "output.dir=unbroken", program=RELEASE)
    train(settings, "train.stop_at=1", program=RELEASE)
    shutil.rmtree("typed")
    assert "rounded" not in train(settings).stderr
    assert results() == results("unbroken")


def test_a_change_of_the_frozen_tensors_gives_the_bits_of_fp32():
    """The experts become trainable, and attention is frozen after it has been trained in fp32."""
    save_starts([torch.bfloat16])
    settings = run_with(["*experts*", "*embed*"])
    change = ["model.freeze=['*self_attn*', '*embed*']", "--accept-changes"]
    for overrides in (["train.stop_at=1"], change):
        train(settings, *overrides)
        train_widened(settings, *overrides)
    assert_same_values("out", "fp32")
    in_bf16 = [name for name, t in tensors().items() if t.dtype == torch.bfloat16]
    assert in_bf16 == ["model.embed_tokens.weight"]


def test_the_checkpoint_before_a_damaged_one_may_have_other_dtypes():
    save_starts([torch.bfloat16])
    settings = run_with(["*experts*"])
    train(settings, "output.dir=unbroken", program=RELEASE)
    train(settings, "train.stop_at=1", program=RELEASE)
    train(settings, "train.stop_at=2", "model.freeze=[]", "--accept-changes", program=RELEASE)
    flip("out/step-000002/model.safetensors", -1)
    done = train_on(2, settings, "--accept-changes", "parallel={ep: 1, zero: 3}")
    assert "resuming from out/step-000001" in done.stderr
    assert results() == results("unbroken")


def test_ranks_whose_copies_have_different_dtypes_train_in_fp32():
    save_starts(MIXED)
    settings = run_with(ALL_MATRICES)
    train_widened(settings)
    command = ["-n", 1, SANITIZED, "train", write_run(settings), "parallel.zero=3"]
    launch("mpich", *command, ":", *command, "model.from=widened")
    assert results() == results("fp32")


def test_ranks_with_different_numbers_of_tensors_are_refused():
    """The ranks compare a dtype for each tensor, so they must first have the same tensors."""
    command = ["-n", 1, SANITIZED, "train", write_run({"model.freeze": ["*embed*"]})]
    done = launch("mpich", *command, ":", *command, "model.config.num_hidden_layers=3", status=2)
    assert "num_hidden_layers is 3 here and 2 on rank 0" in error_message_of(done)


def test_plan_counts_two_bytes_for_a_frozen_weight_as_the_run_does():
    """The experts have 31 million parameters, so bf16 saves 60 MiB of about 140."""
    save_starts([torch.bfloat16], hidden_size=256, intermediate_size=4096)
    settings = {**run_with(["*experts*"]), "train.steps": 1, "train.micro_batch": 1}
    frozen = sum(t.numel() for t in matching(tensors("typed"), ["*experts*"]).values())
    planned, measured = {}, {}
    for start in ("typed", "widened"):
        run = {**settings, "model.from": start, "output.dir": f"from-{start}"}
        planned[start] = find(plan(run, "--ranks=1", program=RELEASE)["layouts"], zero=1)
        measured[start] = peak_megabytes(run) * 2**20
        assert measured[start] == pytest.approx(planned[start]["memory"], rel=0.15)
    assert planned["widened"]["weights"] - planned["typed"]["weights"] == 2 * frozen
    assert measured["widened"] - measured["typed"] == pytest.approx(2 * frozen, rel=0.1)

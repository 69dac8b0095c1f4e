"""Tests that a gradient that overflows the int64 accumulators is still clipped and applied."""

import json

import numpy as np
import pytest
import reference
import torch
from compare import close
from launch import MPIS, train_on
from support import RELEASE, metrics, results, tensors, train
from sweeps import sweep

FROM_START = {"model.config": None, "model.from": "start", "data.shuffle": False}
SGD = "optimizer={name: sgd, momentum: 0.5, weight_decay: 0, schedule: constant}"


@pytest.mark.parametrize("exact", ["true", "false"])
@pytest.mark.parametrize(("weight", "clip"), [(1e6, 0), (1e9, 1), (1e18, 0), (1e30, 1)])
def test_the_gradient_and_its_norm_match_float64(weight, clip, exact):
    """A huge balance weight makes every gradient huge, except those of the last layer's experts and
    of the head. After one step, the momentum buffer equals the clipped gradient."""
    model = reference.load_model(reference.save_model())
    keys = [f"router.balance_weight={weight}", f"optimizer.clip={clip}", f"train.exact={exact}"]
    done = train(FROM_START, SGD, "train.steps=1", *keys)
    assert "skipped" not in done.stderr
    rows = reference.sequences(np.load("ids.npy"), 19, range(5))
    loss, _ = reference.accumulate(model, rows, 2, "layer", weight)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf")).item()
    assert norm > 2048
    assert metrics()[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert metrics()[0]["loss"] == pytest.approx(loss, abs=1e-4)
    assert sum(metrics()[0]["expert_load"][0]) == 2 * 5 * 19
    close(tensors(stem="optimizer/momentum_buffer"), reference.gradients_of(model), 1e-4)


PADDED = {
    "model_type": "qwen2_moe",
    "vocab_size": 256,
    "hidden_size": 64,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "attention_dropout": 0.1,
}


def run_with_leading_padding():
    """Some sequences begin with the pad token, whose embedding is zero, as with pad = eos."""
    ids = np.arange(401) * 7 % 255 + 1
    ids[[0, 24, 152]] = 0
    np.save("ids.npy", ids)
    return {
        "model.config": PADDED,
        "data.seq_len": 8,
        "data.shuffle": False,
        "train.global_batch": 9,
        "train.steps": 5,
        "optimizer.ema": 0.5,
    }


def test_sequences_that_start_on_the_pad_token_train():
    settings = run_with_leading_padding()
    train(settings)
    train(settings, "train.exact=false", "output.dir=inexact")
    assert metrics()[0]["grad_norm"] > 1e6
    assert min(line["grad_norm"] for line in metrics()) < 2048
    for exact, inexact in zip(metrics(), metrics("inexact"), strict=True):
        assert "skipped" not in exact
        assert exact["loss"] == pytest.approx(inexact["loss"], abs=1e-3)


@sweep("zero", range(4), quick=[3])
def test_every_layout_gives_the_same_bits(zero):
    settings = run_with_leading_padding()
    settings["model.config"] = {**PADDED, "tie_word_embeddings": zero % 2 == 1}
    train(settings, "output.dir=alone", program=RELEASE)
    assert metrics("alone")[0]["grad_norm"] > 1e6
    layouts = [{"ep": 2, "pp": 2, "zero": zero}, {"ep": 1, "zero": 3 - zero, "recompute": True}]
    for ranks, layout, stop in zip((4, 3), layouts, (2, 0), strict=True):
        overrides = [f"parallel={json.dumps(layout)}", f"train.stop_at={stop}"]
        train_on(ranks, settings, *overrides, mpi=MPIS[zero % 2], program=RELEASE)
    assert results() == results("alone")


def test_an_unclipped_gradient_does_not_make_adams_moments_infinite():
    done = train({}, "train.steps=1", "router.balance_weight=1e25", "optimizer.clip=0")
    assert "would make the optimizer's state infinite" in done.stderr
    assert not any(moment.any() for moment in tensors(stem="optimizer/exp_avg_sq").values())

"""Tests the EMA of the weights (optimizer.ema) against PyTorch's AveragedModel."""

import json

import numpy as np
import pytest
import reference
from compare import close
from launch import train_on
from support import (
    assert_same_tensors,
    checkpoints,
    metrics,
    moiety,
    random_ids,
    refused,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import AutoTokenizer

SETTINGS = {
    "data.valid": "valid.npy",
    "train.steps": 5,
    "train.eval_every": 2,
    "optimizer.ema": 0.7,
}


@pytest.fixture(autouse=True)
def valid():
    np.save("valid.npy", random_ids(100, seed=1))


def test_the_ema_starts_as_the_weights_and_matches_pytorch():
    reference.save_model(vocab_size=256)
    start = {"model.config": None, "model.from": "start"}
    done = train({**SETTINGS, **start}, "output={save_every: 1, keep: 0}", "--json")
    ema = AveragedModel(reference.load_model("start"), multi_avg_fn=get_ema_multi_avg_fn(0.7))
    for folder in ["start", *(f"out/{name}" for name in checkpoints())]:
        ema.update_parameters(reference.load_model(folder))
    want = reference.by_saved_name(ema.module.named_parameters())
    close(tensors("out/latest/ema"), want, 1e-6)

    loss = metrics()[-1]["ema_valid_loss"]
    saved = reference.load_model("out/latest/ema")
    assert loss == pytest.approx(reference.mean_loss(saved, np.load("valid.npy"), 19), abs=1e-5)
    assert [line["step"] for line in metrics() if "ema_valid_loss" in line] == [2, 4, 5]
    assert json.loads(done.stdout)["ema_valid_loss"] == loss
    assert (
        json.loads(moiety("eval", "out/latest/ema", "--data=valid.npy", "--json").stdout)["loss"]
        == loss
    )
    assert AutoTokenizer.from_pretrained("out/latest/ema")("Hi")["input_ids"] == [72, 105]


@sweep("zero", range(4), quick=[3])
def test_the_ema_and_its_validation_change_no_weight_on_any_layout(zero):
    tied = "model.config.tie_word_embeddings=true"
    train(SETTINGS, tied, "output.dir=alone")
    train_on(4, SETTINGS, tied, f"parallel={{ep: 1, pp: 2, zero: {zero}}}")
    assert results() == results("alone")
    train(SETTINGS, tied, "optimizer.ema=0", "output.dir=without")
    assert_same_tensors(tensors(), tensors("without/latest"))


def test_a_skipped_update_leaves_the_ema_unchanged():
    train(SETTINGS, "train.steps=4", "optimizer={name: sgd, lr: 1e30}", "output.save_every=1")
    assert metrics()[-1]["skipped"]
    assert_same_tensors(tensors("out/step-000004/ema"), tensors("out/step-000003/ema"))


def test_plan_counts_the_ema_as_optimizer_state():
    def optimizer_bytes(*overrides):
        plan = moiety("plan", write_run(SETTINGS), *overrides, "--ranks=4", "--json")
        return [row["optimizer"] for row in json.loads(plan.stdout)["layouts"]]

    assert sorted(optimizer_bytes()) == sorted(
        1.5 * size for size in optimizer_bytes("optimizer.ema=0")
    )


@pytest.mark.parametrize("decay", [1, -0.1])
def test_a_decay_out_of_range_is_refused(decay):
    refused("train", write_run(), f"optimizer.ema={decay}", saying=["optimizer.ema"])

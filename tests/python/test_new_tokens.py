"""Tests that raising vocab_size over a pretrained model gives the new tokens the mean row."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from launch import train_on
from moiety._native import create, library
from moiety._trainer import _load_run
from moiety._world import World
from safetensors.torch import save_file
from support import (
    RELEASE,
    assert_same_tensors,
    metrics,
    random_ids,
    record,
    refused,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep
from test_plan import find, plan

OLD, NEW = 259, 700
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
GROWN = {"model.from": "start", "model.config": {"vocab_size": NEW}}


@pytest.fixture(autouse=True)
def ids_of_new_tokens():
    np.save("ids.npy", random_ids(2000, NEW))


def grown_weights(frozen=()):
    weights = {k: t if k in frozen else t.float() for k, t in tensors("start").items()}
    for name in weights.keys() & {EMBEDDING, HEAD}:
        old = weights[name]
        mean = old.double().mean(0).float().to(old.dtype)
        weights[name] = torch.cat([old, mean.expand(NEW - len(old), -1)])
    return weights


def set_own_vocab_size(size):
    config = json.loads(Path("start/config.json").read_text())
    Path("start/config.json").write_text(json.dumps({**config, "vocab_size": size}))


@pytest.mark.parametrize(
    ("dtype", "tied", "frozen"),
    [
        (torch.float32, True, []),
        (torch.bfloat16, False, [EMBEDDING]),
        (torch.float16, False, [HEAD]),
    ],
)
def test_new_rows_are_the_mean_of_the_old(dtype, tied, frozen):
    reference.save_model(dtype=dtype, tie_word_embeddings=tied)
    if tied:  # Some folders store a tied head too.
        weights = tensors("start")
        save_file({**weights, HEAD: weights[EMBEDDING].clone()}, "start/model.safetensors")
    done = train({**GROWN, "model.freeze": frozen, "train.steps": 0})
    assert f"vocab_size grows from {OLD} to {NEW}" in done.stderr
    want = {k: t for k, t in grown_weights(frozen).items() if not (tied and k == HEAD)}
    assert_same_tensors(tensors(), want)
    assert reference.load_model("out/latest").lm_head.weight.shape[0] == NEW


def test_the_first_loss_is_that_of_torch_and_the_run_resumes():
    model = reference.load_model(reference.save_model())
    model.resize_token_embeddings(NEW, mean_resizing=False)
    with torch.no_grad():
        for table in (model.model.embed_tokens.weight, model.lm_head.weight):
            table[OLD:] = table[:OLD].mean(0)
    settings = {**GROWN, "data.shuffle": False}
    train(settings, "output.dir=whole", program=RELEASE)
    loss = reference.mean_loss(model, np.load("ids.npy")[: 5 * 19 + 1], 19)
    assert metrics("whole")[0]["loss"] == pytest.approx(loss, abs=1e-5)

    train(settings, "train.stop_at=1", program=RELEASE)
    assert "grows" not in train(settings, "train.stop_at=2").stderr
    refused("train", "run.yaml", "model.config.vocab_size=701", saying=["vocab_size"])
    shutil.move("start", "moved")
    train(settings, program=RELEASE)
    assert results() == results("whole")

    np.save("ids.npy", random_ids(2000, OLD))
    train({"model.from": "moved", "model.config": None, "train.steps": 0}, "output.dir=same")
    assert record("same/latest")["settings"]["model.from"] == record()["settings"]["model.from"]


LAYOUTS = [
    (4, {"parallel.pp": 2, "parallel.zero": 3}, True, []),
    (3, {"parallel.ep": 1, "parallel.zero": 3}, False, [EMBEDDING]),
    (4, {"parallel.ep": 2, "parallel.pp": 2, "parallel.zero": 1}, False, []),
    (3, {"parallel.ep": 1, "parallel.zero": 0}, True, [EMBEDDING]),
    (2, {"parallel.ep": 1, "parallel.zero": 2}, False, [HEAD]),
]


@sweep(("ranks", "layout", "tied", "frozen"), LAYOUTS, quick=LAYOUTS[:1])
def test_every_layout_gives_the_same_bits(ranks, layout, tied, frozen):
    reference.save_model(dtype=torch.bfloat16, tie_word_embeddings=tied)
    settings = {**GROWN, "model.freeze": frozen, "optimizer.ema": 0.5}
    train(settings, "output.dir=alone", program=RELEASE)
    train_on(ranks, {**settings, **layout}, program=RELEASE)
    assert results() == results("alone")


def test_a_table_of_several_chunks():
    reference.save_model(vocab_size=15_001, num_hidden_layers=1)
    train({**GROWN, "model.config": {"vocab_size": 15_003}, "train.steps": 0}, program=RELEASE)
    old, new = tensors("start")[HEAD], tensors()[HEAD]
    assert new[:-2].equal(old)
    assert new[-2:].equal(old.double().mean(0).float().expand(2, -1))


def train_from_memory(settings):
    """Opens a run from a model that is loaded in this process. Without steps, that saves it."""
    model = create(library.moiety_model_load, b"start", 1)
    run = _load_run(write_run({**settings, "model.from": None, "train.steps": 0}), [], World())
    try:
        library.moiety_trainer_free(create(library.moiety_trainer_open_from, run, model, None))
    finally:
        library.moiety_run_free(run)
        library.moiety_model_free(model)


def test_a_model_in_memory_grows_too():
    reference.save_model(dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="can grow but not shrink"):
        train_from_memory({"model.config": {"vocab_size": OLD - 1}})
    train_from_memory({**GROWN, "model.freeze": [HEAD]})
    assert_same_tensors(tensors(), grown_weights([HEAD]))


def test_plan_counts_the_new_rows_in_their_dtype():
    reference.save_model(dtype=torch.bfloat16, hidden_size=64)
    sizes = []
    for vocab in (1024, 2048):
        settings = {**GROWN, "model.config": {"vocab_size": vocab}, "model.freeze": [EMBEDDING]}
        sizes.append(find(plan(settings, "--ranks=1")["layouts"], zero=0)["weights"])
    assert sizes[1] - sizes[0] == 1024 * 64 * (2 + 4)


def test_other_mismatches_are_refused():
    reference.save_model()
    write_run(GROWN)
    refused("train", "run.yaml", "model.config.vocab_size=258", saying=["258", "259", "not shrink"])
    set_own_vocab_size(300)
    for size in (300, NEW):
        refused("train", "run.yaml", f"model.config.vocab_size={size}", saying=["[259, 38]"])

    set_own_vocab_size(OLD)
    weights, grown = tensors("start"), grown_weights()
    for name in (EMBEDDING, HEAD):
        save_file({**weights, name: grown[name]}, "start/model.safetensors")
        refused("train", "run.yaml", saying=["has shape", "the config that belongs"])

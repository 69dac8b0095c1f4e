"""Tests model.freeze: frozen tensors do not change, and have no gradient or optimizer state."""

import json
import shutil
from fnmatch import fnmatchcase

import numpy as np
import pytest
import reference
from support import (
    FAMILIES,
    assert_same_tensors,
    flip,
    metrics,
    moiety,
    record,
    refused,
    results,
    tensors,
    train,
    write_run,
)
from test_copies import model_tensors, run_program
from test_data import peak_megabytes
from test_scenarios import RUN, SGD, gradients

GLOBS = {
    "the experts": ("mixtral", ["*.experts.*"]),
    "one expert's matrix, and the keys": ("mixtral", ["*.experts.2.w3.weight", "*.k_proj.*"]),
    "the lower layers": ("qwen2_moe", ["*embed*", "model.layers.[01].*"]),
    "all but the head": ("llama", ["model.*"]),
    "a tied embedding and stacked experts": ("granitemoe", ["*embed*", "*input_linear*"]),
    "biases": ("glm4_moe", ["*.bias", "lm_head.weight"]),
}


@pytest.mark.parametrize("case", GLOBS)
def test_freezing_leaves_the_other_gradients_unchanged(case):
    family, globs = GLOBS[case]
    reference.save_model(family=family)
    train({**RUN, **SGD, "output.dir": "all"})
    train({**RUN, **SGD, "model.freeze": globs, "optimizer.ema": 0.5})
    frozen = {name for name in tensors() if any(fnmatchcase(name, glob) for glob in globs)}
    trainable = {name: value for name, value in gradients("all").items() if name not in frozen}
    assert frozen
    assert_same_tensors(gradients(), trainable)
    for found in (tensors(), tensors(stem="ema/model")):
        changed = {name for name, value in tensors("start").items() if not found[name].equal(value)}
        assert changed == trainable.keys()

    (line,), (unfrozen,) = metrics(), metrics("all")
    assert line["balance_loss"] == unfrozen["balance_loss"]
    norm = np.sqrt(sum(value.double().square().sum().item() for value in trainable.values()))
    assert line["grad_norm"] == pytest.approx(norm, rel=1e-6)


def test_frozen_tensors_need_memory_only_for_their_weights():
    """The experts are 62 million parameters: 4 bytes each, and 16 more if they are trainable."""
    model = {**FAMILIES["mixtral"], "hidden_size": 512, "intermediate_size": 4000}
    settings = {"model.config": model, "model.freeze": ["*experts*"], "train.steps": 1}
    assert peak_megabytes(settings) < 300
    layouts = json.loads(moiety("plan", "run.yaml", "--ranks", 1, "--json").stdout)["layouts"]
    assert layouts[0]["gradients"] + layouts[0]["optimizer"] < layouts[0]["weights"] / 20


def test_globs_that_match_nothing_or_everything_are_refused():
    write_run({"model.freeze": ["*norm*", "experts"]})
    refused("train", "run.yaml", saying=["run.yaml:3", "model.freeze", "'experts'", "w2.weight"])
    refused("train", "run.yaml", "model.freeze=*", saying=["nothing to train"])
    tied = "model.config.tie_word_embeddings=true"
    refused("train", "run.yaml", tied, "model.freeze=lm_head*", saying=["tied", "embed_tokens"])


def test_unfreezing_needs_accept_changes_and_resets_the_moments():
    train({"model.freeze": ["*experts*", "*embed*"], "optimizer.ema": 0.5}, "train.stop_at=1")
    moiety("train", "run.yaml", "model.freeze=['*embed*', '*experts*']", "train.stop_at=2")
    assert record()["updates"] == 2
    refused("train", "run.yaml", "model.freeze=[]", saying=["model.freeze was", "accept-changes"])
    moiety("train", "run.yaml", "model.freeze=*norm*", "--accept-changes")
    assert (record()["step"], record()["updates"]) == (3, 1)
    assert any("experts" in name for name in tensors(stem="optimizer/exp_avg"))


@pytest.mark.parametrize("family", ["granitemoe", "glm4_moe"])
def test_collected_state_equals_the_checkpoint(family):
    reference.save_model(family=family)
    settings = {**RUN, "train.steps": 4, "optimizer.ema": 0.5, "model.freeze": ["*.1.*"]}
    write_run({**settings, "parallel.ep": 2, "parallel.zero": 3})
    run_program("test_copies", "mpich", 2)
    state = model_tensors("state.0")
    for prefix, stem in [("ema/", "ema/model"), ("optimizer/exp_avg/", "optimizer/exp_avg")]:
        part = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        assert_same_tensors(part, tensors("out/step-000002", stem))
    train(settings, "output.dir=unbroken")
    assert results("continued")[0] == results("unbroken")[0]


def test_a_damaged_checkpoints_moments_are_not_kept():
    train({"model.freeze": ["*experts*"]}, "train.stop_at=1")
    shutil.copytree("out", "undamaged", symlinks=True)
    unfreeze = ["train", "run.yaml", "model.freeze=[]", "--accept-changes"]
    moiety(*unfreeze, "train.stop_at=2")
    flip("out/step-000002/optimizer/exp_avg_sq.safetensors", -1)
    moiety(*unfreeze)
    moiety(*unfreeze, "output.dir=undamaged")
    assert results() == results("undamaged")

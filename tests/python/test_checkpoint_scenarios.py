"""Tests for bugs in saving and resuming that other MoE trainers have had."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from launch import MPIS, error_message_of, launch, train_on
from safetensors.torch import save_file
from support import (
    FAULTS,
    RELEASE,
    assert_same_tensors,
    checkpoints,
    digests,
    metrics,
    moiety,
    random_ids,
    results,
    tensors,
    train,
)
from test_scenarios import LENGTH, MODEL, RUN, of_expert

TWENTY_STEPS = {**RUN, "data.shuffle": True, "train.steps": 20, "optimizer.warmup": 15}
EMBEDDING = "model.embed_tokens.weight"


def train_with_layout(ranks, layout, settings, *overrides):
    return train_on(ranks, settings, f"parallel={json.dumps(layout)}", *overrides, program=RELEASE)


@pytest.mark.slow
def test_a_restart_in_the_warm_up_changes_no_loss_weight_or_moment():
    reference.save_model(**MODEL)
    layout = {"ep": 2, "zero": 1}
    train_with_layout(2, layout, TWENTY_STEPS, "output.dir=unbroken")
    train_with_layout(2, layout, TWENTY_STEPS, "train.stop_at=10")
    assert len(metrics()) == 10
    train_with_layout(2, layout, TWENTY_STEPS)
    assert results() == results("unbroken")


@pytest.mark.slow
def test_one_checkpoint_resumes_on_three_other_layouts():
    reference.save_model(**MODEL)
    train(TWENTY_STEPS, "output.dir=unbroken")
    train_with_layout(4, {"ep": 2}, TWENTY_STEPS, "train.stop_at=10")
    for ranks, layout in [(1, {}), (4, {"ep": 4}), (2, {"pp": 2})]:
        folder = shutil.copytree("out", f"on-{ranks}", symlinks=True)
        assert (
            "step-000010"
            in train_with_layout(ranks, layout, TWENTY_STEPS, f"output.dir={folder}").stderr
        )
        assert results(folder) == results("unbroken")


def test_each_sequence_is_used_once_while_the_ranks_change():
    """Sequence i holds only id i, so SGD changes only the embedding rows of the step's batch."""
    reference.save_model(**MODEL)
    np.save("ids.npy", np.append(np.arange(64).repeat(LENGTH), 0))
    sgd = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.weight_decay": 0}
    every_step = {"output.save_every": 1, "output.keep": 0}
    settings = {**RUN, **sgd, **every_step, "data.shuffle": True, "train.steps": 8}
    train(settings, "output.dir=unbroken")
    for ranks, stop in [(2, 3), (4, 6), (1, 8)]:
        train_with_layout(ranks, {"ep": 1}, settings, f"train.stop_at={stop}")

    def batches(run):
        folders = ["start", *(f"{run}/{name}" for name in checkpoints(run))]
        tables = torch.stack([tensors(folder)[EMBEDDING] for folder in folders])
        return [changed.nonzero().flatten().tolist() for changed in tables.diff(dim=0).any(-1)]

    used = [sequence for batch in batches("out") for sequence in batch]
    assert sorted(used) == list(range(64)) != used
    assert batches("out") == batches("unbroken")


@pytest.mark.parametrize("mpi", MPIS)
def test_the_only_checkpoint_survives_a_save_that_fails_on_one_rank(mpi):
    reference.save_model(**MODEL)
    settings = {**RUN, "train.steps": 2, "output.keep": 1}
    train(settings, "output.dir=unbroken")
    train_with_layout(2, {"ep": 2}, settings, "train.stop_at=1")
    first = digests("out/latest/")

    # Shared memory is made of files too, so only the run's folder gets a full disk.
    full = [f"LD_PRELOAD={FAULTS}", "FAULT_UNDER=out/", "FAULT_AT=2"]
    command = [RELEASE, "train", "run.yaml"]
    done = launch(mpi, "-n", 1, *command, ":", "-n", 1, "env", *full, *command, status=1)
    for piece in ("rank 1", "out/", "exp_avg.safetensors", "No space left", "out/step-000001"):
        assert piece in error_message_of(done)
    left = {path.name for path in Path("out").iterdir() if "tfevents" not in path.name}
    assert left == {".moiety-lock", "latest", "metrics.jsonl", "step-000001"}
    assert digests("out/latest/") == first
    reference.load_model("out/latest")
    train(settings)
    assert results() == results("unbroken")


def test_an_imported_model_is_exported_unchanged_and_opens_after_training():
    reference.save_model(**MODEL)
    layout = {"ep": 2, "pp": 2}
    train_with_layout(4, layout, RUN, "train.steps=0", "output.dir=untrained")
    assert_same_tensors(tensors("untrained/latest"), tensors("start"))
    train_with_layout(4, layout, RUN, "train.steps=5")
    ids = random_ids(LENGTH)
    want = reference.load_model("out/latest")(torch.from_numpy(ids)[None]).logits[0]
    assert (reference.our_logits("out", ids) - want).abs().max() < 1e-4
    assert (reference.our_logits("start", ids) - want).abs().max() > 0.1


def test_experts_keep_their_indices_across_layouts():
    weights = tensors(reference.save_model(**MODEL))
    for expert in range(4):
        for value in of_expert(weights, expert).values():
            value.fill_(expert + 1)
    save_file(weights, "start/model.safetensors", {"format": "pt"})
    zero_lr = {**RUN, "optimizer.lr": 0}
    train_with_layout(2, {"ep": 2}, zero_lr)
    for ranks in (1, 2, 4):
        folder = shutil.copytree("out", f"on-{ranks}", symlinks=True)
        train_with_layout(ranks, {"ep": ranks}, zero_lr, "train.steps=2", f"output.dir={folder}")
        saved = tensors(f"{folder}/step-000002")
        for expert in range(4):
            values = torch.cat([value.flatten() for value in of_expert(saved, expert).values()])
            assert values.unique().tolist() == [expert + 1]


def test_a_tied_head_equals_the_embedding_across_stages_and_a_reload():
    """Only the embedding is saved. If the last stage's head drifted from it, validation would
    differ from transformers' loss on the checkpoint, which ties them."""
    reference.save_model(**MODEL, tie_word_embeddings=True)
    ids = random_ids(4 * LENGTH + 1, seed=1)
    np.save("valid.npy", ids)
    every_step = {"train.eval_every": 1, "output.save_every": 1, "output.keep": 0}
    settings = {**RUN, **every_step, "data.valid": "valid.npy", "train.steps": 10}
    train(settings, "output.dir=alone")
    train_with_layout(2, {"pp": 2}, settings, "train.stop_at=5")
    train_with_layout(2, {"pp": 2}, settings)
    assert results() == results("alone")
    for name, line in zip(checkpoints(), metrics(), strict=True):
        assert digests(f"out/{name}") == digests(f"alone/{name}")
        model = reference.load_model(f"out/{name}")
        assert model.lm_head.weight.equal(tensors(f"out/{name}")[EMBEDDING].double())
        assert reference.mean_loss(model, ids, LENGTH) == pytest.approx(
            line["valid_loss"], abs=1e-5
        )
    reloaded = json.loads(moiety("eval", "out", "--data=valid.npy", "--json").stdout)
    assert reloaded["loss"] == metrics()[-1]["valid_loss"]

"""Tests what a run writes to its output folder, and that it leaves other files alone."""

import fcntl
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
from support import (
    checkpoints,
    digests,
    metrics,
    moiety,
    random_ids,
    refused,
    results,
    train,
    write_run,
)


def test_the_output_folder_has_checkpoints_and_metrics():
    np.save("valid.npy", random_ids(100, seed=1))
    settings = {"data.valid": "valid.npy", "train.eval_every": 3, "output.save_every": 2}
    done = train(settings, "train.steps=7", "output.keep=2", "--json")
    assert checkpoints() == ["step-000006", "step-000007"]
    assert os.readlink("out/latest") == "step-000007"

    lines = metrics()
    fields = {"step", "loss", "balance_loss", "grad_norm", "lr", "tokens_per_s"}
    fields |= {"tokens", "targets", "dropped", "expert_load"}
    assert all(line.keys() - {"valid_loss"} == fields for line in lines)
    assert [line["step"] for line in lines if "valid_loss" in line] == [3, 6, 7]
    want = reference.mean_loss(reference.load_model("out/latest"), np.load("valid.npy"), 19)
    assert lines[-1]["valid_loss"] == pytest.approx(want, abs=1e-5)

    last = {key: lines[-1][key] for key in ("step", "loss", "valid_loss")}
    assert json.loads(done.stdout) == {**last, "checkpoint": "out/step-000007"}
    record = json.loads(Path("out/latest/trainer.json").read_text())
    assert (record["step"], record["data_position"]) == (7, 35)


@pytest.mark.parametrize("optimizer", ["{name: adamw}", "{name: sgd, momentum: 0.9}"])
def test_a_resumed_run_equals_an_uninterrupted_run(optimizer):
    overrides = ["train.steps=6", f"optimizer={optimizer}"]
    train({}, *overrides, "output.dir=uninterrupted")
    train({}, *overrides, "train.stop_at=2")
    assert checkpoints() == ["step-000002"]
    with Path("out/metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "loss": 1}\n{"step": 4, "lo')
    assert "resuming" in train({}, *overrides).stderr
    assert results() == results("uninterrupted")


def test_rerunning_a_finished_run_changes_no_file():
    train()
    before = digests("out")
    assert "already finished" in train().stderr
    assert digests("out") == before


def test_other_settings_do_not_overwrite_a_run():
    train()
    before = digests("out")
    np.save("other.npy", random_ids(2000, seed=5))
    overrides = ["optimizer.lr=0.5", "data.train=other.npy", "model.config.hidden_size=40"]
    message = ["output.dir", "optimizer.lr was 0.003", "data.train", "hidden_size was 38"]
    refused("train", "run.yaml", *overrides, saying=message)
    assert digests("out") == before


def test_a_run_resumes_from_its_own_starting_weights_only():
    settings = {"model.config": None, "model.from": reference.save_model()}
    train(settings, "output.dir=uninterrupted")
    train(settings, "train.stop_at=1")
    reference.save_model(dtype=reference.torch.bfloat16)
    refused("train", "run.yaml", saying=["model.from was"])
    Path("start/model.safetensors").unlink()
    assert "are gone" in train(settings, "train.stop_at=2").stderr
    shutil.rmtree("start")
    train(settings)
    assert results() == results("uninterrupted")


@pytest.mark.parametrize("name", ["metrics.jsonl", "latest", "step-000003/mine.txt"])
def test_unrelated_files_are_not_overwritten(name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("precious")
    before = digests("out")
    refused("train", write_run(), saying=[f"out/{name.split('/')[0]}", "output.dir"])
    assert digests("out") == before


def test_an_unrelated_metrics_file_is_renamed():
    train({}, "train.stop_at=1")
    Path("out/metrics.jsonl").write_text("precious\n")
    assert "metrics.jsonl.1" in train().stderr
    assert Path("out/metrics.jsonl.1").read_text() == "precious\n"


@pytest.mark.parametrize("folder", ["out/latest", "out/latest/tuned/deeper", "start"])
def test_the_output_folder_may_not_be_a_checkpoint_or_a_model_folder(folder):
    train()
    reference.save_model()
    before = digests(".")
    refused("train", "run.yaml", f"output.dir={folder}", saying=[folder, "output.dir"])
    assert digests(".") == before


def test_a_config_beside_the_checkpoints_does_not_hide_them():
    train()
    shutil.copy("out/latest/config.json", "out")
    first, second = (moiety("eval", path, "--data=ids.npy") for path in ("out", "out/latest"))
    assert first.stdout == second.stdout


def test_a_diverging_run_keeps_its_earlier_checkpoints():
    settings = {"optimizer.lr": 1e20, "train.steps": 4, "output.save_every": 1, "output.keep": 1}
    assert json.loads(train(settings, "--json").stdout)["loss"] is None
    assert "skipped" not in metrics()[int(checkpoints()[0][5:]) - 1]


def test_pruning_removes_only_checkpoints():
    train({}, "train.stop_at=2")
    Path("out/step-000001").mkdir()
    Path("out/step-000001/mine.txt").write_text("precious")
    train({}, "output.keep=1")
    assert checkpoints() == ["step-000001", "step-000003"]


def test_a_second_job_in_the_folder_is_refused():
    train({}, "train.stop_at=1")
    with Path("out/.moiety-lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        refused("train", "run.yaml", saying=["another job"])


def test_an_output_folder_that_cannot_be_created_is_refused():
    refused("train", write_run(), "output.dir=ids.npy", saying=["output.dir", "ids.npy"])
    refused("train", "run.yaml", "output.dir=ids.npy/out", saying=["output.dir", "ids.npy"])


def test_files_that_a_user_added_or_edited_survive_pruning():
    train({}, "train.stop_at=1", "output.dir=first")
    Path("first/latest/notes.txt").write_text("precious")
    moiety("convert", "first", "out/step-000001")
    train({}, "train.stop_at=2")
    Path("out/step-000001/optimizer/more.txt").write_text("precious")
    Path("out/step-000001/config.json").write_text("{}")
    assert "out/pruned-step-000001" in train({}, "output.keep=1").stderr
    assert checkpoints() == ["step-000003"]
    assert list(digests("out/pruned-step-000001")) == [
        "config.json",
        "notes.txt",
        "optimizer/more.txt",
    ]


def test_a_symlinked_checkpoint_resumes_and_is_not_pruned():
    train({}, "train.stop_at=1")
    Path("out/step-000001").rename("archive")
    Path("out/step-000001").symlink_to("../archive")
    before = digests("archive")
    assert "resuming" in train({}, "output.keep=1").stderr
    assert checkpoints() == ["step-000001", "step-000003"]
    assert digests("archive") == before


def test_an_unrelated_step_folder_is_refused_only_where_the_run_could_save():
    train({}, "train.stop_at=1")
    reference.save_model("out/step-000009")
    train({}, "output.keep=1")
    assert checkpoints() == ["step-000003", "step-000009"]
    refused("train", "run.yaml", "train.steps=9", saying=["out/step-000009 is in the way"])

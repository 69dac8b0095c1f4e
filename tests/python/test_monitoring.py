"""Tests the TensorBoard scalars, with TensorBoard's own reader, and the dead-expert warnings."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from launch import train_on
from support import FAMILIES, FAULTS, RELEASE, metrics, train
from sweeps import sweep

SETTINGS = {
    "train.steps": 6,
    "data.valid": "ids.npy",
    "train.eval_every": 2,
    "output.save_every": 2,
}


@pytest.fixture
def accumulator():
    module = "tensorboard.backend.event_processing.event_accumulator"
    return pytest.importorskip(module).EventAccumulator


def event_files():
    return sorted(Path("out").glob("*tfevents*"))


def assert_matches_the_log(accumulator):
    accumulator.Reload()
    want = {}
    for line in metrics():
        for name in line.keys() - {"step", "expert_load"}:
            value = np.nan if line[name] is None else line[name]
            want.setdefault(name, []).append((line["step"], value))
    assert set(accumulator.Tags()["scalars"]) == want.keys()
    for name, points in want.items():
        got = [(event.step, event.value) for event in accumulator.Scalars(name)]
        np.testing.assert_allclose(got, points, rtol=1e-7, err_msg=name)


def test_the_scalars_match_the_metrics_log(accumulator):
    train(
        {
            **SETTINGS,
            "train.steps": 130,
            "optimizer.ema": 0.5,
            "router.z_weight": 0.01,
            "train.eval_every": 65,
            "output.save_every": 0,
        }
    )
    assert_matches_the_log(accumulator("out"))


def test_a_diverged_run_shows_its_skips(accumulator):
    train({"optimizer.lr": 1e30, "train.steps": 20}, status=1)
    assert metrics()[-1]["skipped"]
    assert_matches_the_log(accumulator("out"))


@sweep("lost_bytes", [0, 1, 150], quick=[1])
def test_resuming_shows_no_step_twice(accumulator, lost_bytes):
    train(SETTINGS, "train.stop_at=3", "output.keep=0")
    train(SETTINGS, "output.keep=0")
    live = accumulator("out")
    assert_matches_the_log(live)
    for step in (3, 4, 6):
        shutil.rmtree(f"out/step-{step:06}")
    first = event_files()[0]
    first.write_bytes(first.read_bytes()[: first.stat().st_size - lost_bytes])
    Path("out/events.out.tfevents.0.theirs").touch()

    train(SETTINGS, "optimizer.lr=0.1", "--accept-changes")
    assert_matches_the_log(live)
    assert_matches_the_log(accumulator("out", purge_orphaned_data=False))
    assert Path("out/events.out.tfevents.0.theirs").exists()


@pytest.mark.parametrize(
    ("edited", "kept"),
    [
        ("1 [999] 2 3 4 5 6", "1 [999] 2 3 4"),
        ("[999] [5] 1 2 3 4 5", "[999] [5] 1 2 3 4"),
        ("1 [4] 2 3 4 5 [2] 6 [4]", "1 [4] 2 3 4"),
        ("1 [999] 2 3 5 6", "1 [999] 2 3"),
        ("1 2 3 4", "1 2 3 4"),
    ],
)
def test_resuming_keeps_the_good_lines_after_a_bad_one(edited, kept):
    """A number is the run's own line for that step. A number in brackets is a bad line."""
    train(SETTINGS)
    shutil.rmtree("out/step-000006")
    log = Path("out/metrics.jsonl")
    own = log.read_text().splitlines()

    def lines(words):
        return [f'{{"step": {w[1:-1]}}}' if "[" in w else own[int(w) - 1] for w in words.split()]

    log.write_text("\n".join(lines(edited)))
    train(SETTINGS)
    assert log.read_text().splitlines()[:-2] == lines(kept)
    assert [line["step"] for line in metrics()[-2:]] == [5, 6]


def test_events_are_on_the_disk_before_their_checkpoint():
    faults = {"LD_PRELOAD": str(FAULTS), "FAULT_UNDER": "out/", "FAULT_LOG": "calls"}
    train(program=RELEASE, env=faults)
    before_rename = Path("calls").read_text().split("out/step-000003")[0]
    assert re.findall(r"^(\w+) .*tfevents", before_rename, re.M)[-2:] == ["write", "sync"]


def test_tensorboard_can_be_turned_off():
    train({"output.tensorboard": False})
    assert not event_files()


def warnings(stderr):
    """Returns the step, the count and the experts' names from each dead-expert warning."""
    found = re.findall(r"warning: step (\d+): (\d+) of \d+ experts .* dead.*\((.*)\)", stderr)
    return [(int(step), int(count), names) for step, count, names in found]


def test_dead_experts_are_named_once_by_their_layer():
    """With one token id and a learning rate of 0, each layer always picks the same experts."""
    np.save("ids.npy", np.full(2000, 7))
    run = {"model.config": FAMILIES["qwen2_moe"], "optimizer.lr": 0, "train.steps": 100}
    one_rank = train(run).stderr
    idle = [[e for e, n in enumerate(layer) if n == 0] for layer in metrics()[0]["expert_load"]]
    names = "; ".join(
        f"layer {layer}: {', '.join(map(str, experts))}"
        for layer, experts in zip((0, 2), idle, strict=True)
    )
    assert warnings(one_rank) == [(20, 6, names)]
    two_ranks = train_on(2, {**run, "output.dir": "two", "train.steps": 20}, "parallel.pp=2")
    assert warnings(two_ranks.stderr) == warnings(one_rank)


def test_a_small_batch_causes_no_false_warning():
    run = {"train.steps": 40, "train.global_batch": 1, "data.seq_len": 1}
    assert not warnings(train(run).stderr)
    assert not warnings(train({"train.steps": 40, "output.dir": "healthy"}).stderr)


def test_a_recovery_is_reported():
    np.save("ids.npy", np.concatenate([np.full(20 * 5 * 19, 7), np.arange(8000) % 256]))
    stderr = train({"optimizer.lr": 0, "train.steps": 70, "data.shuffle": False}).stderr
    assert len(warnings(stderr)) == 1
    assert "step 60: every expert gets tokens again" in stderr

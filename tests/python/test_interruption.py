"""Tests that a signal such as SIGTERM cancels the current step and saves the previous step."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from launch import (
    ENDLESS,
    RECORD_PID,
    assert_resumes_to_same_bits,
    finish,
    is_running,
    is_unlocked,
    logged_steps,
    pid_of,
    started,
    train_on,
    wait_until,
)
from support import (
    FAULTS,
    ODD_MODEL,
    RELEASE,
    SANITIZED,
    checkpoints,
    metrics,
    random_ids,
    results,
    train,
    write_run,
)
from sweeps import sweep

NO_PERIODIC_SAVES = {**ENDLESS, "output.save_every": 0}


def with_an_endless_second_step():
    """Trains step 1 on one example. Returns arguments that make step 2 too long to finish."""
    Path("one.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}) + "\n")
    model = {**ODD_MODEL, "hidden_size": 600, "intermediate_size": 3000, "num_hidden_layers": 3}
    settings = {
        **NO_PERIODIC_SAVES,
        "model.config": model,
        "optimizer.name": "sgd",
        "data.seq_len": 300,
    }
    train(settings, "data.train=one.jsonl", "train.stop_at=1", program=RELEASE)
    return [write_run(settings), "train.global_batch=100000", "--accept-changes"]


def wait_for_training(job):
    while "are trainable" not in (line := job.stderr.readline()):
        assert line
    time.sleep(0.3)


LAYOUTS = {
    "one process": (1, "{}", 0),
    "experts": (2, "{ep: 2}", 1),
    "ZeRO-3 with recomputation": (3, "{ep: 1, zero: 3, recompute: true}", 2),
    "a signal to the first stage": (4, "{ep: 2, pp: 2}", 1),
    "a signal to the last stage": (6, "{ep: 1, pp: 3, zero: 2}", 5),
}


@sweep("name", LAYOUTS, quick=["experts"])
def test_a_step_is_cancelled_on_every_layout(name):
    ranks, layout, signalled = LAYOUTS[name]
    command = [*RECORD_PID, RELEASE, "train", *with_an_endless_second_step(), f"parallel={layout}"]
    before = results()
    with started("mpich", "-n", ranks, *command) as job:
        wait_for_training(job)
        os.kill(pid_of(signalled), signal.SIGTERM)
        assert "stopped by SIGTERM" in finish(job).stderr
    assert results() == before


@sweep("ranks", [1, 4], quick=[4])
def test_stopping_at_any_moment_changes_no_result(ranks):
    """Every step is validated, so some signals arrive during a validation and some in a step."""
    np.save("valid.npy", random_ids(400, seed=1))
    settings = {
        **NO_PERIODIC_SAVES,
        "data.valid": "valid.npy",
        "train.eval_every": 1,
        "optimizer.ema": 0.9,
        "router.capacity_factor": 1,
        "router.drop_order": "priority",
    }
    for attempt in range(6):
        layout = f"parallel={{pp: {min(ranks, 1 + attempt % 2)}, zero: {attempt % 4}}}"
        command = [*RECORD_PID, SANITIZED if ranks == 1 else RELEASE, "train", write_run(settings)]
        reached = logged_steps() + 2
        with started("mpich", "-n", ranks, *command, layout) as job:
            wait_until(lambda reached=reached: logged_steps() >= reached)
            time.sleep(0.003 * attempt)
            os.kill(pid_of(attempt % ranks), signal.SIGINT)
            finish(job)
        assert checkpoints()[-1] == f"step-{logged_steps():06}"
    assert_resumes_to_same_bits(settings)


@sweep("ranks", [1, 2], quick=[2])
def test_an_interrupted_last_validation_is_done_by_the_next_job(ranks):
    np.save("valid.npy", random_ids(10**7, seed=1).astype(np.uint8))
    settings = {"data.valid": "valid.npy", "train.steps": 2, "output.save_every": 1}
    command = ["train", write_run(settings), "train.eval_every=0", "--json"]
    with started(None, RELEASE, *command) as job:
        wait_until(Path("out/step-000001").exists)
        time.sleep(1)
        job.send_signal(signal.SIGTERM)
        assert json.loads(finish(job).stdout)["interrupted"]
    assert (checkpoints()[-1], metrics()[-1]["valid_pending"]) == ("step-000002", True)

    np.save("valid.npy", random_ids(100, seed=1))
    done = train_on(ranks, settings, "train.eval_every=0")
    assert "step-000002, which is still to be validated" in done.stderr
    train(settings, "train.eval_every=0", "output.dir=unbroken")
    assert results() == results("unbroken")
    assert os.readlink("out/best-valid") == "step-000002"
    assert "already finished" in train(settings).stderr


SAVES = {
    "none": {},
    "async": {"output.save_minutes": 0.07},
    "blocking": {"output.save_every": 7, "output.async_save": False},
    "waiting for the previous save": {"output.save_every": 1},
}


@sweep(
    ("ranks", "number", "save"),
    [(1, signal.SIGINT, "none"), (4, signal.SIGHUP, "none")]
    + [(2, signal.SIGINT, save) for save in list(SAVES)[1:]],
    quick=[(1, signal.SIGINT, "none"), (2, signal.SIGINT, "async")],
)
def test_a_save_that_is_slower_than_open_mpis_kill_is_completed(ranks, number, save):
    """The signal arrives during the given kind of save. The disk stalls until the ranks exit."""
    settings = {**NO_PERIODIC_SAVES, "optimizer.ema": 0.5, **SAVES[save]}
    slow_disk = [f"LD_PRELOAD={FAULTS}", "FAULT_UNDER=.safetensors", "FAULT_HOLDS=hold"]
    command = [
        *RECORD_PID,
        "env",
        *slow_disk,
        RELEASE,
        "train",
        write_run(settings),
        "parallel.zero=3",
    ]
    Path("hold").touch()
    try:
        with started("openmpi", "-n", ranks, *command) as job:
            wait_until(logged_steps)
            wait_until(lambda: save == "none" or Path("out/.moiety-partial").exists())
            job.send_signal(number)
            job.wait(60)
        wait_until(lambda: not any(is_running(pid_of(rank)) for rank in range(ranks)))
        assert not checkpoints()
        assert not is_unlocked()
        with started(None, RELEASE, "train", "run.yaml", "train.stop_at=1") as next_job:
            time.sleep(0.5)
            Path("hold").unlink()
            assert f"step-{logged_steps():06}" in finish(next_job).stdout
    finally:
        Path("hold").unlink(missing_ok=True)
    assert not list(Path("out").glob(".moiety-[mp]*"))
    assert_resumes_to_same_bits(settings)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_run_is_also_saved_by_time(ranks):
    np.save("valid.npy", random_ids(100, seed=1))
    settings = {**NO_PERIODIC_SAVES, "output.save_minutes": 0.005, "data.valid": "valid.npy"}
    with started("mpich", "-n", ranks, *RECORD_PID, RELEASE, "train", write_run(settings)) as job:
        wait_until(lambda: len(checkpoints()) >= 2)
        os.kill(pid_of(0), signal.SIGKILL)
        finish(job, status=None)
    assert not any("valid_loss" in line for line in metrics())
    assert_resumes_to_same_bits(settings)


def test_no_save_is_due_before_its_minutes_are_over():
    train({"train.steps": 30, "output.save_minutes": 10, "output.keep": 0})
    assert checkpoints() == ["step-000030"]

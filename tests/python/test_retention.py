"""Tests which checkpoints survive pruning, resuming, and other jobs with the same output.dir."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from launch import ENDLESS, RECORD_PID, finish, logged_steps, pid_of, started, train_on, wait_until
from support import (
    FAULTS,
    RELEASE,
    checkpoints,
    digests,
    metrics,
    moiety,
    random_ids,
    results,
    train,
    write_run,
)

SAVING_EVERY_STEP = {"train.steps": 12, "output.save_every": 1, "optimizer.schedule": "constant"}


def steps_kept(folder="out"):
    return [int(name[5:]) for name in checkpoints(folder)]


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ((None, 0), (None, None), range(1, 13)),
        ((0, None), (None, None), range(1, 13)),
        ((2, 0), (2, None), range(1, 13)),
        ((None, 7), (None, None), range(6, 13)),
        ((None, 0), (None, 2), [11, 12]),
        ((0, None), (2, None), [11, 12]),
        ((None, 1), (None, None), [10, 11, 12]),
    ],
)
def test_only_a_deliberate_change_lowers_keep(first, second, kept):
    """`first` and `second` give a job's output.keep as (value in the run file, override). The
    second job runs twice."""
    for (in_file, override), stop in ((first, 2), (second, 9), (second, 0)):
        overrides = [] if override is None else [f"output.keep={override}"]
        done = train(
            {**SAVING_EVERY_STEP, "output.keep": in_file}, *overrides, f"train.stop_at={stop}"
        )
    assert steps_kept() == list(kept)
    assert ("output.keep stays" in done.stderr) == (len(kept) > 3)


@pytest.mark.parametrize(
    ("keep", "stop", "overrides", "kept"),
    [
        (0, 6, [], [1, 2, 3, 4, 5, 6, 10, 11, 12]),
        (0, 3, [], [1, 2, 3, 10, 11, 12]),
        (3, 6, [], [10, 11, 12]),
        (0, 6, ["output.keep=2"], [11, 12]),
    ],
)
def test_a_folder_with_no_record_of_its_keep_setting(keep, stop, overrides, kept):
    train(SAVING_EVERY_STEP, f"output.keep={keep}", f"train.stop_at={stop}")
    Path("out/.moiety-lock").unlink()
    train(SAVING_EVERY_STEP, "train.stop_at=8", *overrides)
    train(SAVING_EVERY_STEP, *overrides)
    assert steps_kept() == kept


def overfitting():
    """Writes data and returns settings with which the validation loss falls and then rises."""
    np.save("ids.npy", random_ids(96, 30))
    np.save("valid.npy", random_ids(300, 30, seed=1))
    return {
        "data.valid": "valid.npy",
        "train.steps": 40,
        "optimizer.lr": 0.02,
        "optimizer.schedule": "constant",
        "output.save_every": 2,
    }


def best_step(lines):
    measured = [line for line in lines if "valid_loss" in line]
    return min(measured, key=lambda line: line["valid_loss"])["step"]


def linked_best(folder="out"):
    return int(os.readlink(Path(folder, "best-valid"))[5:])


def test_the_best_checkpoint_is_linked_and_never_pruned():
    settings = overfitting()
    train(settings, "output.dir=unbroken")
    assert [x["step"] for x in metrics("unbroken") if "valid_loss" in x] == list(range(2, 41, 2))
    best = best_step(metrics("unbroken"))
    assert 2 < best < 30
    assert (linked_best("unbroken"), steps_kept("unbroken")) == (best, [best, 36, 38, 40])

    train(settings, f"train.stop_at={best - 1}")
    train_on(2, settings, f"train.stop_at={best + 5}")
    Path("out/best-valid").unlink()
    train(settings)
    assert (linked_best(), steps_kept()) == (best, [best, 36, 38, 40])
    assert digests("out/best-valid/") == digests("unbroken/best-valid/")
    loss = moiety("eval", "out/best-valid", "--data", "valid.npy").stdout.split()[1]
    assert float(loss) == pytest.approx(metrics()[best - 1]["valid_loss"], abs=1e-6)


@pytest.mark.parametrize(("every", "validated"), [(0, [7]), (3, [3, 6, 7])])
def test_an_explicit_eval_every_decides_which_steps_are_validated(every, validated):
    train(overfitting(), "train.steps=7", f"train.eval_every={every}", "output.keep=0")
    assert [line["step"] for line in metrics() if "valid_loss" in line] == validated
    assert linked_best() == best_step(x for x in metrics() if x["step"] in steps_kept())


def test_losses_on_other_validation_data_are_not_compared():
    settings = overfitting()
    train(settings, "train.stop_at=20")
    np.save("valid.npy", random_ids(300, seed=2))
    assert "the validation data has changed" in train(settings, "train.stop_at=30").stderr
    train(settings)
    assert best_step(metrics()) <= 20
    assert linked_best() == best_step(metrics()[20:])
    assert best_step(metrics()) in steps_kept()


def test_the_best_checkpoint_is_kept_after_the_log_is_deleted():
    settings = overfitting()
    train(settings, "train.stop_at=30")
    best = linked_best()
    Path("out/metrics.jsonl").unlink()
    train(settings, "train.stop_at=32")
    train(settings)
    assert best in steps_kept()


@pytest.mark.parametrize("name", ["best", "best-valid"])
def test_a_folder_that_the_user_created_is_left_alone(name):
    settings = overfitting()
    train(settings, "train.stop_at=2")
    Path("out/best-valid").unlink()
    shutil.copytree("out/step-000002", f"out/{name}")
    before = digests(f"out/{name}")
    train(settings)
    assert digests(f"out/{name}") == before
    assert best_step(metrics()) in steps_kept()


def start_job_with_stallable_disk(ranks):
    """Starts a job whose writes of tensor files stall while the file `hold` exists."""
    held = [f"LD_PRELOAD={FAULTS}", "FAULT_UNDER=.safetensors", "FAULT_HOLDS=hold"]
    run = write_run({**ENDLESS, "output.async_save": ranks > 1}, "first.yaml")
    return started("mpich", "-n", ranks, *RECORD_PID, "env", *held, RELEASE, "train", run)


def stall_a_save():
    """Stalls the job's disk, and returns the step at which the job blocks. The job counts as
    blocked once it logs no step during a whole short run of another job."""
    wait_until(lambda: logged_steps() > 20)
    Path("hold").touch()
    steps = -1
    while steps != (steps := logged_steps()):
        train({"train.steps": 50}, "output.dir=elsewhere", program=RELEASE)
        shutil.rmtree("elsewhere")
    return steps


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_follows_its_renamed_folder_and_leaves_the_next_job_alone(ranks):
    with start_job_with_stallable_disk(ranks) as job:
        steps = stall_a_save()
        os.rename("out", "moved")
        train({"output.save_every": 1})
        before = digests("out")
        Path("hold").unlink()
        wait_until(lambda: logged_steps("moved") > steps + 20)
        os.kill(pid_of(0), signal.SIGUSR1)
        done = finish(job)
    assert digests("out") == before
    assert f"out has moved to {Path('moved').resolve()}" in done.stderr
    assert f"checkpoint {Path('moved/latest').resolve()}" in done.stdout
    train(ENDLESS, f"train.steps={logged_steps('moved')}", "output.dir=unbroken", program=RELEASE)
    assert (
        digests("moved/latest/")["model.safetensors"] == results("unbroken")[0]["model.safetensors"]
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_whose_folder_is_deleted_ends_and_leaves_the_next_job_alone(ranks):
    with start_job_with_stallable_disk(ranks) as job:
        stall_a_save()
        shutil.rmtree("out")
        train({"output.save_every": 1})
        before = digests("out")
        Path("hold").unlink()
        done = finish(job, status=1)
    assert digests("out") == before
    assert "out was deleted while this job was training in it" in done.stderr
    assert "/proc/" not in done.stderr


def test_a_job_whose_folder_is_emptied_stops_when_another_job_starts():
    with started(None, RELEASE, "train", write_run({**ENDLESS, "output.save_every": 0})) as job:
        wait_until(logged_steps)
        job.send_signal(signal.SIGSTOP)
        for path in Path("out").iterdir():
            path.unlink()
        train()
        before = digests("out")
        job.send_signal(signal.SIGCONT)
        assert "another job has taken the folder" in finish(job, status=1).stderr
    assert digests("out") == before


def test_without_locks_the_earlier_of_two_jobs_stops():
    lockless = {"LD_PRELOAD": str(FAULTS), "FAULT_NO_LOCKS": "1"}
    train(ENDLESS, "train.steps=3")
    with started(None, RELEASE, "train", "run.yaml", "output.save_every=0", env=lockless) as job:
        wait_until(lambda: logged_steps() > 3)
        job.send_signal(signal.SIGSTOP)
        last = logged_steps() + 3
        train(ENDLESS, f"train.steps={last}", program=RELEASE, env=lockless)
        before = digests("out/latest/")
        job.send_signal(signal.SIGCONT)
        assert "another job has taken the folder" in finish(job, status=1).stderr
    assert (digests("out/latest/"), steps_kept()[-1]) == (before, last)

"""Tests that a signal saves a checkpoint and ends the run."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from launch import (
    ENDLESS,
    MPIS,
    RECORD_PID,
    assert_resumes_to_same_bits,
    finish,
    is_unlocked,
    logged_steps,
    pid_of,
    started,
    wait_until,
)
from support import FAULTS, RELEASE, SANITIZED, checkpoints, metrics, write_run
from sweeps import sweep

NO_PERIODIC_SAVES = {**ENDLESS, "output.save_every": 0}
SIGNALS = {signal.SIGUSR1: "SIGUSR1", signal.SIGTERM: "SIGTERM", signal.SIGINT: "Ctrl-C"}
MORE_SIGNALS = {signal.SIGHUP: "SIGHUP", signal.SIGUSR2: "SIGUSR2", signal.SIGXCPU: "SIGXCPU"}


def assert_saved_where_it_stopped():
    assert checkpoints() == [f"step-{metrics()[-1]['step']:06d}"]
    assert_resumes_to_same_bits(NO_PERIODIC_SAVES)


@pytest.mark.parametrize("number", SIGNALS | MORE_SIGNALS)
def test_a_signal_to_a_single_process(number):
    with started(None, SANITIZED, "train", write_run(NO_PERIODIC_SAVES), "--json") as job:
        wait_until(logged_steps)
        job.send_signal(number)
        done = finish(job)
    assert f"stopped by {(SIGNALS | MORE_SIGNALS)[number]}" in done.stderr
    result = json.loads(done.stdout)
    assert (result["interrupted"], result["step"]) == (True, len(metrics()))
    assert_saved_where_it_stopped()


@sweep("number", SIGNALS, quick=[signal.SIGTERM])
@pytest.mark.parametrize("mpi", MPIS)
def test_a_signal_to_one_rank_stops_all(mpi, number):
    command = [
        *RECORD_PID,
        RELEASE,
        "train",
        write_run(NO_PERIODIC_SAVES),
        "parallel={ep: 2, pp: 2}",
    ]
    with started(mpi, "-n", 4, *command) as job:
        wait_until(logged_steps)
        os.kill(pid_of(3), number)
        assert finish(job).stderr.count(f"rank 3: stopped by {SIGNALS[number]}") == 1
    assert_saved_where_it_stopped()


@sweep("number", SIGNALS, quick=[signal.SIGUSR1, signal.SIGTERM])
@pytest.mark.parametrize("mpi", MPIS)
def test_a_signal_to_the_launcher(mpi, number):
    """Open MPI answers all but SIGUSR1 by killing the ranks, and their save still completes."""
    with started(mpi, "-n", 3, RELEASE, "train", write_run(NO_PERIODIC_SAVES)) as job:
        wait_until(logged_steps)
        job.send_signal(number)
        finish(job, status=0 if mpi == "mpich" or number == signal.SIGUSR1 else None)
    wait_until(is_unlocked)
    assert_saved_where_it_stopped()


def test_a_closed_pipe_does_not_end_the_save():
    """Ctrl-C reaches every process of `moiety train ... | tee log`."""
    with started(None, RELEASE, "train", write_run(NO_PERIODIC_SAVES)) as job:
        wait_until(logged_steps)
        job.stderr.close()
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 0
    assert_saved_where_it_stopped()


def test_under_nohup_a_hangup_does_not_stop_the_run():
    with started(None, "nohup", RELEASE, "train", write_run(NO_PERIODIC_SAVES)) as job:
        wait_until(logged_steps)
        job.send_signal(signal.SIGHUP)
        later = logged_steps() + 20
        wait_until(lambda: logged_steps() > later or job.poll() is not None)
        assert job.poll() is None


def test_a_second_ctrl_c_ends_at_once():
    Path("hold").touch()
    slow_disk = {"LD_PRELOAD": str(FAULTS), "FAULT_UNDER": ".moiety-partial", "FAULT_HOLDS": "hold"}
    with started(None, RELEASE, "train", write_run(NO_PERIODIC_SAVES), env=slow_disk) as job:
        wait_until(logged_steps)
        job.send_signal(signal.SIGINT)
        while "Ctrl-C again" not in (line := job.stderr.readline()):
            assert line
        time.sleep(0.1)
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == -signal.SIGINT
    assert not checkpoints()


def test_before_the_first_step_nothing_is_saved():
    text = Path(write_run()).read_text()
    os.mkfifo("slow.yaml")
    with started(None, SANITIZED, "train", "slow.yaml", "--json") as job:
        with Path("slow.yaml").open("w") as pipe:
            job.send_signal(signal.SIGTERM)
            pipe.write(text)
        assert json.loads(finish(job).stdout) == {
            "step": 0,
            "checkpoint": None,
            "interrupted": True,
        }
    assert not checkpoints()

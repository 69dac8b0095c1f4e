"""Tests async saves: training continues, with the guarantees of a synchronous save."""

import json
import os
import resource
import signal
import sys
from pathlib import Path

import moiety as package
import pytest
from launch import ENDLESS, error_message_of, finish, launch, logged_steps, started, wait_until
from support import (
    FAULTS,
    ODD_MODEL,
    RELEASE,
    SANITIZED,
    checkpoints,
    digests,
    moiety,
    results,
    train,
    write_run,
)
from sweeps import sweep
from test_crashes import (
    INJECT_FAULTS,
    SETTINGS,
    assert_intact_and_resumes,
    calls_in,
    prepare,
    reset_out_to,
)

SAVING_RARELY = {**ENDLESS, "output.save_every": 50, "output.keep": 0, "optimizer.ema": 0.9}


def on_three_ranks(faulty_rank, variables, *overrides):
    """Returns mpiexec's arguments for three ranks. Only `faulty_rank` gets the `variables`."""
    env_prefix = ["env", *(f"{name}={value}" for name, value in variables.items())]
    ranks = [
        [
            ":",
            "-n",
            1,
            *(env_prefix if rank == faulty_rank else []),
            RELEASE,
            "train",
            "run.yaml",
            *overrides,
        ]
        for rank in range(3)
    ]
    return [argument for rank in ranks for argument in rank][1:]


@sweep(("mpi", "slow"), [(None, 0), ("openmpi", 2), ("mpich", 1)], quick=[(None, 0), ("mpich", 1)])
def test_training_continues_while_the_disk_is_stalled(mpi, slow):
    train(SAVING_RARELY, "output.dir=synchronous", "train.stop_at=50", program=RELEASE)
    Path("held").touch()
    variables = {"LD_PRELOAD": str(FAULTS), "FAULT_UNDER": ".part", "FAULT_HOLDS": "held"}
    command = on_three_ranks(slow, variables) if mpi else [RELEASE, "train", "run.yaml"]
    with started(mpi, *command, env=None if mpi else variables) as job:
        wait_until(lambda: logged_steps() == 100)  # the save of step 100 waits for step 50's
        assert checkpoints() == []
        Path("held").unlink()
        wait_until(lambda: logged_steps() > 100)
        job.send_signal(signal.SIGUSR1)
        finish(job)
    assert digests("out/step-000050") == digests("synchronous/step-000050")


@sweep("ranks", [1, 2, 5], quick=[1, 2])
def test_an_async_save_writes_the_same_bytes_as_a_synchronous_save(ranks):
    settings = {**SETTINGS, "train.steps": 4, "output.keep": 0}
    train(settings, "output.dir=synchronous", "output.async_save=false", program=RELEASE)
    launcher = ("openmpi", "-n", ranks) if ranks > 1 else (None,)
    launch(*launcher, SANITIZED, "train", "run.yaml", "parallel.zero=3", "output.async_save=true")
    assert len(checkpoints()) == 4
    for name in checkpoints():
        assert digests(f"out/{name}") == digests(f"synchronous/{name}")


def test_everything_is_synced_before_the_folder_is_renamed():
    prepare()
    moiety("train", "run.yaml", program=RELEASE, env={**INJECT_FAULTS, "FAULT_LOG": "log"})
    calls, partial = calls_in("log"), "out/.moiety-partial"
    calls = calls[: calls.index(["rename", partial, "out/step-000001"])]
    for name in digests("out/step-000002"):
        tensors = name.endswith(".safetensors")
        path = f"{partial}/{name}" + ".part" * tensors
        done = [call for call, on, *_ in calls if on == path]
        assert done[-2 - tensors :] == ["write", "sync"] + ["rename"] * tensors
    log = [call for call, on, *_ in calls if on == "out/metrics.jsonl"]
    assert "sync" in log[1:]
    last = max(i for i, call in enumerate(calls) if call[0] != "sync" and partial in call[1])
    for folder in (partial, f"{partial}/optimizer", f"{partial}/ema"):
        assert ["sync", folder] in calls[last:]


@sweep("kills", [False, True], quick=[False], ids=["fails", "is killed"])
def test_a_fault_in_each_io_call_of_an_async_save(kills):
    """Step 1 is saved while step 2 runs. Step 2 is the last, so it is saved even after a fault."""
    intact = prepare()
    faults = {**INJECT_FAULTS, "FAULT_UNDER": "partial", **({"FAULT_KILLS": "1"} if kills else {})}
    moiety("train", "run.yaml", program=RELEASE, env={**faults, "FAULT_LOG": "log"})
    count = 1 + [call[-1] for call in calls_in("log")].index("out/step-000001")
    assert count > 20
    for number in range(1, count + 1):
        reset_out_to(None)
        failing = {**faults, "FAULT_AT": str(number)}
        status = -signal.SIGKILL if kills else 0
        done = moiety("train", "run.yaml", program=RELEASE, env=failing, status=status)
        assert kills or "step 1 was not saved" in done.stderr
        assert kills or not Path("out/.moiety-partial").exists()
        assert checkpoints() == ([] if kills else ["step-000002"])
        assert_intact_and_resumes(intact, had_checkpoint=not kills)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(1, 4), ids=["write", "sync", "rename"])
def test_another_ranks_failure_ends_the_run_before_the_next_save(number):
    write_run(
        {**SAVING_RARELY, "output.save_every": 1000, "train.global_batch": 2, "data.seq_len": 2}
    )
    variables = {"LD_PRELOAD": FAULTS, "FAULT_UNDER": ".part", "FAULT_AT": number}
    message = error_message_of(launch("openmpi", *on_three_ranks(2, variables), status=1))
    assert "step 1000 was not saved: rank 2: cannot" in message
    assert 1000 < logged_steps() < 2000
    assert sorted(name for name in os.listdir("out") if "tfevents" not in name) == [
        ".moiety-lock",
        "metrics.jsonl",
    ]


def test_closing_a_trainer_lets_its_save_finish():
    train(SAVING_RARELY, "output.dir=synchronous", "train.stop_at=1", program=RELEASE)
    with package.Trainer("run.yaml", "output.save_every=1") as trainer:
        trainer.step()
    assert results() == results("synchronous")


def one_step_in_python(ending, variables, **options):
    """Takes one step on two ranks; rank 1 gets the environment `variables`. Making a temporary
    folder registers weakref's exit hook before all others, as importing torch does."""
    write_run({**SAVING_RARELY, "output.save_every": 1})
    script = "import moiety, tempfile; tempfile.TemporaryDirectory().cleanup(); "
    rank = [sys.executable, "-c", f"{script}t = moiety.Trainer('run.yaml'); t.step(); {ending}"]
    assignments = [f"{name}={value}" for name, value in variables.items()]
    return launch("openmpi", "-n", 1, *rank, ":", "-n", 1, "env", *assignments, *rank, **options)


def test_a_trainer_that_is_never_closed_still_saves():
    held = {"LD_PRELOAD": FAULTS, "FAULT_UNDER": ".part", "FAULT_HOLDS": "held"}
    Path("held").touch()
    release_disk = (
        "import os, threading; w = threading.Timer(1, os.remove, ['held']); w.daemon = True; "
    )
    one_step_in_python(f"{release_disk}'FAULT_HOLDS' in os.environ and w.start()", held)
    assert checkpoints() == ["step-000001"]


@pytest.mark.parametrize(("ending", "status"), [("t.close()", 1), ("del t", 0), ("", 0)])
def test_a_failure_after_the_last_call_is_reported_at_once(ending, status):
    failing = {"LD_PRELOAD": FAULTS, "FAULT_UNDER": ".part", "FAULT_AT": 1}
    stderr = one_step_in_python(ending, failing, status=status).stderr
    assert "step 1 was not saved" in stderr
    assert "No space left" in stderr
    assert checkpoints() == []


@pytest.mark.slow
def test_a_slow_disk_does_not_trigger_the_time_out():
    """Writing rank 1's files takes longer than parallel.timeout."""
    settings = {**SETTINGS, "model.config": {**ODD_MODEL, "hidden_size": 100, "vocab_size": 60_000}}
    write_run({**settings, "parallel.timeout": 3})
    slow = ["env", f"LD_PRELOAD={FAULTS}", "FAULT_UNDER=.part", "FAULT_SLOW=1", "FAULT_LOG=log"]
    command = [RELEASE, "train", "run.yaml", "output.keep=0"]
    launch("openmpi", "-n", 1, *command, ":", "-n", 1, *slow, *command)
    assert [call for call, *_ in calls_in("log")].count("write") > 4
    assert checkpoints() == ["step-000001", "step-000002"]


LARGE = {  # the run's state takes 400 MB, and its snapshot 240 MB
    "model.config": {**ODD_MODEL, "hidden_size": 100, "vocab_size": 100_000},
    "output.save_every": 1,
    "parallel.threads": 1,
}


def train_within(megabytes, *overrides):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (megabytes * 10**6,) * 2)

    return train(LARGE, *overrides, program=RELEASE, preexec_fn=limit_memory)


@pytest.mark.slow
def test_with_too_little_memory_training_waits_and_says_so():
    tight = train_within(750, "--json")
    assert tight.stderr.count("training waits while step") == 1
    assert json.loads(tight.stdout)["step"] == 3
    assert "training waits" not in train(LARGE, "output.dir=unlimited", program=RELEASE).stderr
    assert digests("out/step-000002") == digests("unlimited/step-000002")


@pytest.mark.slow
def test_the_previous_snapshots_buffer_does_not_count_against_the_next():
    """A snapshot needs twice its size in free memory. The limit allows that for only one."""
    assert "training waits" not in train_within(1050).stderr

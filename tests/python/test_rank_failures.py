"""Tests that ranks fail together, with one message, and that nothing hangs."""

import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from launch import (
    ENDLESS,
    MPIS,
    RECORD_PID,
    assert_resumes_to_same_bits,
    error_message_of,
    finish,
    is_running,
    launch,
    pid_of,
    started,
    train_on,
    wait_until,
)
from safetensors.torch import save_file
from support import RELEASE, SANITIZED, random_ids, refused, results, tensors, train, write_run
from sweeps import sweep


@contextmanager
def training(mpi, ranks, *overrides):
    """Yields a job that has saved a checkpoint. Afterwards, waits until all its ranks exit."""
    command = [*RECORD_PID, RELEASE, "train", write_run(ENDLESS), *overrides]
    with started(mpi, "-n", ranks, *command) as job:
        wait_until(lambda: Path("out/latest").exists() or job.poll() is not None)
        yield job
    wait_until(lambda: not any(is_running(pid_of(rank)) for rank in range(ranks)))


@pytest.mark.parametrize("mpi", MPIS)
def test_a_killed_rank_ends_the_job(mpi):
    with training(mpi, 4, "parallel={ep: 2, pp: 2}") as job:
        os.kill(pid_of(2), signal.SIGKILL)
        finish(job, status=None)
    assert_resumes_to_same_bits()


@sweep(("mpi", "stopped"), [("openmpi", 3), ("mpich", 0)], quick=[("mpich", 0)])
def test_a_hung_rank_is_named_with_the_collective(mpi, stopped):
    with training(mpi, 4, "parallel={ep: 2, pp: 2, timeout: 5}") as job:
        os.kill(pid_of(stopped), signal.SIGSTOP)
        message = error_message_of(finish(job, status=1))
    assert f"rank {stopped} has not answered for 5 seconds" in message
    assert f"rank {int(stopped == 0)}, in the " in message
    assert "parallel.timeout" in message
    assert_resumes_to_same_bits()


@pytest.mark.parametrize("mpi", MPIS)
def test_a_write_that_fails_on_one_rank_ends_all_with_its_cause(mpi):
    with training(mpi, 3) as job:
        resource.prlimit(pid_of(1), resource.RLIMIT_FSIZE, (1000, 1000))
        message = error_message_of(finish(job, status=1))
    for piece in ("was not saved", "rank 1:", "exp_avg.safetensors", "File too large"):
        assert piece in message
    assert_resumes_to_same_bits()


DISAGREEMENTS = {
    "optimizer.lr=0.5": ["optimizer.lr is 0.5 here and 0.003 on rank 0"],
    "parallel.zero=3": ["parallel.zero is 3 here and 1 on rank 0"],
    "model.config.hidden_size=40": ["hidden_size is 40 here and 38 on rank 0"],
    "data.train=other.npy": ["data.train is", "on rank 0"],
    "data.valid=other.npy": ["data.valid is", "on rank 0"],
    "data.train=absent.npy": ["absent.npy"],
    "optimizer.lrr=1": ["optimizer.lrr"],
}


@pytest.mark.parametrize("override", DISAGREEMENTS)
def test_a_rank_with_different_input_is_refused_at_the_start(override):
    np.save("other.npy", random_ids(2000, seed=1))
    command = [SANITIZED, "train", write_run()]
    mpi = MPIS[list(DISAGREEMENTS).index(override) % 2]
    done = launch(mpi, "-n", 2, *command, ":", "-n", 1, *command, override, status=2)
    message = error_message_of(done)
    assert message.startswith("rank 2: ")
    assert all(piece in message for piece in DISAGREEMENTS[override]), message
    assert not Path("out").exists()


def test_a_setting_that_only_rank_0_has_is_refused():
    command = [SANITIZED, "train", write_run()]
    first = [*command, "model.config.attention_dropout=0.5"]
    done = launch("mpich", "-n", 1, *first, ":", "-n", 1, *command, status=2)
    assert "attention_dropout is not set here and 0.5 on rank 0" in error_message_of(done)


def test_ranks_may_keep_the_same_data_in_different_places():
    train({}, "output.dir=alone")
    np.save("copy.npy", np.load("ids.npy"))
    command = [SANITIZED, "train", "run.yaml"]
    launch("openmpi", "-n", 1, *command, ":", "-n", 1, *command, "data.train=copy.npy")
    assert results() == results("alone")


def from_folders(mpi, first, second, *overrides, **options):
    """Trains on two ranks, each with its own model.from."""
    command = ["-n", 1, SANITIZED, "train", write_run({"model.config": None}), *overrides]
    commands = [*command, f"model.from={first}", ":", *command, f"model.from={second}"]
    return launch(mpi, *commands, **options)


def test_ranks_with_different_initial_weights_are_refused():
    reference.save_model("one")
    reference.save_model("other", dtype=torch.bfloat16)
    message = error_message_of(from_folders("openmpi", "one", "other", status=2))
    assert message.startswith("rank 1: ")
    assert "model.from is" in message
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
@pytest.mark.parametrize("index", [1500, -1])
def test_one_different_value_in_a_ranks_initial_weights_is_refused(name, index):
    """The value may be in that rank's own shard or in another rank's shard."""
    shutil.copytree(reference.save_model("one"), "other")
    weights = tensors("one")
    weights[name].view(-1)[index] += 1e-3
    save_file(weights, "other/model.safetensors", {"format": "pt"})
    assert "model.from is" in error_message_of(from_folders("mpich", "one", "other", status=2))


@pytest.mark.parametrize("mpi", MPIS)
def test_a_rank_may_have_its_own_copy_of_the_weights_and_resume_without_it(mpi):
    shutil.copytree(reference.save_model("one"), "copy")
    train({"model.config": None}, "model.from=one", "output.dir=alone")
    from_folders(mpi, "one", "copy", "train.stop_at=1")
    shutil.rmtree("copy")
    from_folders(mpi, "one", "copy")
    assert results() == results("alone")


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("first", [[], ["--jsno"]], ids=["one rank", "all ranks"])
def test_bad_usage_ends_all_ranks_with_one_message(mpi, first):
    command = ["-n", 1, SANITIZED, "train", write_run()]
    done = launch(mpi, *command, *first, ":", *command, "--jsno", status=2)
    assert done.stderr.count("unknown option --jsno") == 1
    assert ("rank 1: unknown" in done.stderr) == (not first)


def test_ranks_that_do_not_share_the_output_folder_are_refused():
    Path("elsewhere").mkdir()
    run = Path(write_run({"data.train": str(Path("ids.npy").resolve())})).resolve()
    command = ["-n", 1, SANITIZED, "train", run]
    done = launch("openmpi", *command, ":", "-wdir", "elsewhere", *command, status=2)
    assert "not the folder that rank 0 writes in" in error_message_of(done)


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ("{ep: 4}", "parallel.ep is 4, which does not divide 6 ranks"),
        ("{ep: 6}", "parallel.ep is 6, more than the model's 5 experts"),
        ("{pp: 3}", "parallel.pp is 3, more than the model's 2 layers"),
        ("{ep: 2, pp: 2}", "parallel.ep is 2, which does not divide the 3 ranks of each of 2"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_possible_ones(layout, fault):
    message = error_message_of(train_on(6, {}, f"parallel={layout}", program=RELEASE, status=2))
    assert fault in message
    assert "pp=1 with ep=1, ep=2, ep=3\n  pp=2 with ep=1, ep=3\n" in message


def test_a_parallel_layout_without_a_launcher_suggests_mpiexec():
    refused("train", write_run(), "parallel.pp=2", saying=["1 rank", "mpiexec -n"])


def test_dp_is_explained_rather_than_taken_for_a_misspelling():
    refused("train", write_run(), "parallel.dp=2", saying=["ranks divided by"])

"""Tests launchers that bind ranks to cores, or that belong to the wrong MPI."""

import json
import os
import shutil
from pathlib import Path

import pytest
from launch import MPIS, RECORD_PID, launch, pid_of, started, train_on, wait_until
from support import BUILD, ODD_MODEL, RELEASE, moiety, refused, write_run

CORES = os.sched_getaffinity(0)


@pytest.mark.parametrize("mpi", MPIS)
def test_ranks_share_the_cores_and_only_one_rank_prints(mpi):
    done = train_on(2, {}, "--json", mpi=mpi)
    assert json.loads(done.stdout)["step"] == 3
    (note,) = (line for line in done.stderr.splitlines() if "2 ranks of" in line)
    assert 1 <= int(note.split()[4]) <= max(1, len(CORES) // 2)
    assert done.stderr.count("are trainable") == 1


def test_more_threads_than_cores_get_a_warning():
    done = train_on(2, {"train.steps": 0}, f"parallel.threads={len(CORES) + 1}")
    assert "lower parallel.threads" in done.stderr


@pytest.mark.parametrize(
    ("experts", "picked"), [(8, "dp=1, ep=4"), (6, "dp=2, ep=2"), (5, "dp=4, ep=1")]
)
def test_ep_auto_divides_the_experts_evenly_and_says_so(experts, picked):
    settings = {"model.config": {**ODD_MODEL, "num_local_experts": experts}, "train.steps": 0}
    assert f"{picked} (auto)" in train_on(4, settings, program=RELEASE).stderr


@pytest.mark.skipif(len(CORES) < 2, reason="binding has no visible effect on one core")
@pytest.mark.parametrize("asked", [[], ["--bind-to", "hwthread"]])
def test_open_mpis_binding_to_one_core_is_undone_unless_asked_for(asked):
    command = [*RECORD_PID, RELEASE, "train", write_run({"train.steps": 10**6})]
    with started("openmpi", *asked, "-n", 1, *command):
        wait_until(Path("out/metrics.jsonl").exists)
        allowed = os.sched_getaffinity(pid_of(0))
    assert len(allowed) == (1 if asked else len(CORES))


@pytest.mark.parametrize("mpi", MPIS)
def test_the_other_mpis_launcher_is_refused_rather_than_run_as_separate_jobs(mpi):
    (other,) = set(MPIS) - {mpi}
    program = Path(shutil.copy(RELEASE, ".")).resolve()
    for library in BUILD.glob(f"libmoiety_{other}.so"):
        shutil.copy(library, ".")
    done = train_on(2, mpi=mpi, program=program, status=2)
    assert f"install lib{mpi}-dev" in done.stderr
    assert not Path("out").exists()
    moiety("train", "run.yaml", program=program)


def test_a_launcher_that_its_mpi_cannot_talk_to_is_refused():
    lone_rank = ["env", "PMI_SIZE=2", RELEASE, "train", write_run()]
    done = launch("openmpi", "-n", 1, "env", "-u", "OMPI_COMM_WORLD_SIZE", *lone_rank, status=2)
    assert "started 2 processes, but MPICH finds a job of 1" in done.stderr


def test_srun_without_mpi_is_refused():
    refused("train", write_run(), env={"SLURM_STEP_NUM_TASKS": "4"}, saying=["--mpi=pmix"])
    moiety("train", "run.yaml", env={"SLURM_STEP_NUM_TASKS": "1"})

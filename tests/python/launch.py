"""Helpers that start ranks under either MPI, on shared memory and loopback, with a time-out."""

import fcntl
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import BUILD, RELEASE, SANITIZED, SANITIZERS, checkpoints, results, train, write_run

TIMEOUT = 120
MPIS = ["openmpi", "mpich"]
OPTIONS = {"openmpi": ["--oversubscribe"], "mpich": ["-launcher", "fork", "-hosts", "127.0.0.1"]}
ENVIRONMENT = {
    **SANITIZERS,
    "ASAN_OPTIONS": "exitcode=99:detect_leaks=0",  # both MPIs leak
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "UCX_TLS": "self,sm",
}

# These settings make a run that lasts until the test stops it.
ENDLESS = {"train.steps": 10**6, "optimizer.schedule": "constant", "output.save_every": 5}

# With this prefix before a command, each rank writes its process id to the file pid.RANK.
RECORD_PID = ["sh", "-c", 'echo $$ >pid.${OMPI_COMM_WORLD_RANK:-$PMI_RANK}; exec "$@"', "rank"]


def mpiexec(mpi):
    """Returns the launcher's command line, or skips the test if that MPI is missing."""
    program = shutil.which(f"mpiexec.{mpi}")
    if not program or not (BUILD / f"libmoiety_{mpi}.so").exists():
        pytest.skip(f"moiety was built without {mpi}")
    return [program, *OPTIONS[mpi]]


@contextmanager
def started(mpi, *arguments, env=None):
    """Yields the running mpiexec, or the bare command if `mpi` is None. Terminates it on exit."""
    inherited = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    with subprocess.Popen(
        [*(mpiexec(mpi) if mpi else []), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**inherited, **ENVIRONMENT, **(env or {})},
    ) as job:
        try:
            yield job
        finally:
            job.terminate()
            try:
                job.wait(10)
            except subprocess.TimeoutExpired:
                job.kill()


def finish(job, status=0):
    """Waits for the job and checks its exit status. `status=None` accepts any failure."""
    stdout, stderr = job.communicate(timeout=TIMEOUT)
    assert job.returncode != 0 if status is None else job.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def launch(mpi, *arguments, status=0, env=None):
    with started(mpi, *arguments, env=env) as job:
        return finish(job, status)


def train_on(ranks, settings=None, *overrides, mpi="openmpi", program=SANITIZED, **options):
    return launch(mpi, "-n", ranks, program, "train", write_run(settings), *overrides, **options)


def error_message_of(done):
    """Returns a failed job's error message, and asserts that it was printed exactly once."""
    assert done.stderr.count("moiety: error:") == 1, done.stderr
    return done.stderr.split("moiety: error: ")[1]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pid_of(rank):
    return int(Path(f"pid.{rank}").read_text())


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    return False


def is_unlocked(folder="out"):
    """Returns whether no job is training or saving in `folder`."""
    with Path(folder, ".moiety-lock").open() as lock, suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def logged_steps(folder="out"):
    log = Path(folder, "metrics.jsonl")
    return log.read_bytes().count(b"\n") if log.exists() else 0


def assert_resumes_to_same_bits(settings=ENDLESS):
    """Resumes `out` for two more steps, and compares it with a run that was never interrupted."""
    steps = int(checkpoints()[-1][5:]) + 2
    train(settings, f"train.steps={steps}", program=RELEASE)
    train(settings, f"train.steps={steps}", "output.dir=unbroken", program=RELEASE)
    assert results() == results("unbroken")

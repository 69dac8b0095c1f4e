"""Runs a test's function on several ranks of torch.distributed, on loopback and with a timeout."""

import faulthandler
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = 120

# The ranks are forks of a process that has done the slow imports, and has started no thread.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["toy_net", "pytest", "peft", "bitsandbytes", "transformers.models.mixtral.modeling_mixtral"]
)


def _rank_main(rank, size, scratch, function, arguments):
    faulthandler.dump_traceback_later(TIMEOUT - 5, file=os.dup(2))  # shows where a rank hangs
    torch.set_num_threads(1)
    result = os.environ["RESULT_FILE"] = f"{scratch}/result{rank}"
    warnings.filterwarnings("error", module="test_|toy_net|plain_moe|moiety")
    try:
        dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=size)
        torch.save(function(*arguments), result)
        status = 0
    except BaseException:
        Path(scratch, f"error{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        status = 1
    # Stay until all are done, since a rank that leaves breaks the others' connections.
    while not status and sum(1 for _ in Path(scratch).glob("[re]*")) < size:
        time.sleep(0.01)
    sys.stdout.flush()
    os._exit(status)


def exit_abruptly():
    """Ends this rank without telling the others, as a crash would."""
    Path(os.environ["RESULT_FILE"]).touch()
    os._exit(0)


def on_ranks(size, function, *arguments):
    """Runs `function(*arguments)` on `size` ranks, and returns each rank's result."""
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            processes.Process(target=_rank_main, args=(rank, size, scratch, function, arguments))
            for rank in range(size)
        ]
        deadline = time.monotonic() + TIMEOUT
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(max(deadline - time.monotonic(), 0))
            errors = [path.read_text() for path in sorted(Path(scratch).glob("error*"))]
            assert [rank.exitcode for rank in ranks] == [0] * size, "\n".join(errors)
        finally:
            for rank in ranks:
                if rank.is_alive():
                    rank.kill()
        files = [Path(scratch, f"result{rank}") for rank in range(size)]
        return [torch.load(f, weights_only=False) if f.stat().st_size else None for f in files]


def torchrun(ranks, python=sys.executable):
    """Returns the start of a torchrun command line for this many ranks on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    return [python, "-m", "torch.distributed.run", *address, "--nproc-per-node", ranks]

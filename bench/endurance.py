"""Trains a small model for 20,000 steps on 4 ranks, and tracks each rank's memory and open files.

The run saves asynchronously, prunes, validates and drops tokens, since any of those could leak.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from arguments import parser_for
from layouts import ON_THIS_MACHINE

RANKS, MARKS = 4, (0.1, 0.25, 0.5, 0.75, 0.98)
MODEL = {
    **{"model_type": "mixtral", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 32},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1},
    **{"num_local_experts": 4, "num_experts_per_tok": 2},
}
RECORD_PID = ["sh", "-c", 'echo $$ >pid.${OMPI_COMM_WORLD_RANK:-$PMI_RANK}; exec "$@"', "rank"]


def write_run(folder: Path, steps: int) -> None:
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(256, size=2000))
    run = {
        "model": {"config": MODEL},
        "data": {"train": "ids.npy", "valid": "ids.npy", "seq_len": 16},
        "train": {"steps": steps, "global_batch": 8, "micro_batch": 2, "eval_every": 250},
        "optimizer": {"lr": 1e-3, "ema": 0.99},
        "router": {"capacity_factor": 1, "noise": 0.1},
        "parallel": {"ep": 2, "pp": 2, "zero": 3, "threads": 1},
        "output": {"dir": "out", "save_every": 100},
    }
    (folder / "run.yaml").write_text(json.dumps(run))


def usage(folder: Path, rank: int) -> tuple[int, int]:
    """Returns a rank's resident memory in KiB, and its number of open files."""
    process = Path("/proc", (folder / f"pid.{rank}").read_text().strip())
    resident = (process / "smaps_rollup").read_text().split("Rss:")[1].split()[0]
    return int(resident), len(os.listdir(process / "fd"))


def wait_for_step(job: subprocess.Popen[bytes], folder: Path, step: float) -> int:
    while job.poll() is None:
        with suppress(FileNotFoundError):
            saved = int(os.readlink(folder / "out/latest").removeprefix("step-"))
            if saved >= step:
                return saved
        time.sleep(0.02)
    sys.exit(f"the run ended before step {step:.0f}:\n{(folder / 'log').read_text()}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--mpiexec", default="mpiexec")
    parser.add_argument("--steps", type=int, default=20_000)
    args = parser.parse_args()
    command = [args.mpiexec, "-n", str(RANKS), *RECORD_PID, (args.build / "moiety").resolve()]
    print(f"| step | {' | '.join(f'rank {rank}, KiB' for rank in range(RANKS))} | open files |")
    print("|---" * (RANKS + 2) + "|")
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w") as log:
        folder = Path(name)
        write_run(folder, args.steps)
        with subprocess.Popen(
            [*command, "train", "run.yaml"],
            cwd=folder,
            env={**ON_THIS_MACHINE, **os.environ},
            stdout=log,
            stderr=log,
        ) as job:
            for mark in MARKS:
                step = wait_for_step(job, folder, mark * args.steps)
                sizes, files = zip(*(usage(folder, rank) for rank in range(RANKS)), strict=True)
                cells = " | ".join(f"{value:,}" for value in (step, *sizes, sum(files)))
                print(f"| {cells} |", flush=True)
    sys.exit(job.returncode)


if __name__ == "__main__":
    main()

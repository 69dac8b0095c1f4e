"""Measures the cost of spin-waiting threads: one run alone, and two runs at once on two cores."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from arguments import parser_for
from contenders import write_run
from workload import Workload, load_workloads

OPENMP_PREFIXES = ("OMP_", "GOMP_", "KMP_")


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float  # per run


def short_runs() -> dict[str, tuple[Workload, int]]:
    """Returns workloads with their step counts. Waiting matters most for short operations."""
    small = load_workloads()["small"]
    tiny = small.with_sizes(hidden_size=32, intermediate_size=64, num_hidden_layers=2)
    return {
        "tiny": (replace(tiny, seq_len=32, micro_batch=4, global_batch=4), 1000),
        "short": (replace(small, seq_len=32, micro_batch=4, global_batch=4), 100),
        "small": (small, 6),
    }


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_at_once(command: list[str], copies: int, variables: dict[str, str]) -> Cost:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(OPENMP_PREFIXES)}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        started, cpu_before = time.perf_counter(), children_cpu_seconds()
        jobs = [
            running.enter_context(
                subprocess.Popen(
                    [*command, f"output.dir={folder}/{copy}"],
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    env=inherited | variables,
                )
            )
            for copy in range(copies)
        ]
        for job in jobs:
            output, _ = job.communicate()
            if job.returncode:
                sys.exit(f"{' '.join(command)} failed:\n{output}")
        return Cost(time.perf_counter() - started, (children_cpu_seconds() - cpu_before) / copies)


def table_cells(command: list[str], repeats: int) -> str:
    """Interleaves the three measurements. Each figure is the median over the repeats."""
    rows = []
    for _ in range(repeats):
        alone = run_at_once(command, 1, {})
        active = run_at_once(command, 1, {"OMP_WAIT_POLICY": "active"})
        shared = run_at_once(command, 2, {})
        rows.append(
            (
                *(alone.seconds, active.seconds, alone.seconds / active.seconds),
                *(alone.cpu_seconds, shared.cpu_seconds, shared.cpu_seconds / alone.cpu_seconds),
            )
        )
    return " | ".join(f"{statistics.median(column):.2f}" for column in zip(*rows, strict=True))


def main() -> None:
    runs = short_runs()
    args = parser_for(__doc__, runs, repeats=9).parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(
        "| workload | alone, s | with OMP_WAIT_POLICY=active | ratio "
        "| CPU s alone | each of two at once | ratio |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in args.names or runs:
        workload, steps = runs[name]
        with tempfile.TemporaryDirectory() as folder:
            run = write_run(workload, Path(folder))
            command = [str(args.build / "moiety"), "train", str(run), f"train.steps={steps}"]
            print(f"| {name} | {table_cells(command, args.repeats)} |", flush=True)


if __name__ == "__main__":
    main()

"""Compares several ranks with one process in speed and memory, and checks `plan`'s estimates."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from arguments import parser_for
from contenders import Timing, best_of_repeats, time_moiety, write_run
from layouts import ON_THIS_MACHINE, Layout, plan_for
from workload import Workload, load_workloads

MEMORY_LAYOUTS = [
    Layout(),
    Layout(4, zero=3),
    Layout(4, ep=4, zero=3),
    Layout(4, ep=2, zero=2, recompute=True),
    Layout(4, ep=2, pp=2),
]


def run_on(args: argparse.Namespace, workload: Workload, layout: Layout) -> Timing:
    launcher = [args.mpiexec, "-n", str(layout.ranks)] if layout.ranks > 1 else []
    parallel = json.dumps({**layout.keys, "threads": max(1, 2 // layout.ranks)})
    return time_moiety(workload, [*launcher, str(args.build / "moiety")], [f"parallel={parallel}"])


def planned_mb(moiety: Path, workload: Workload, layout: Layout) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return plan_for(moiety, write_run(workload, Path(folder)), layout)["memory"] / 2**20


def compare_speed(args: argparse.Namespace, workloads: list[Workload]) -> None:
    print("| workload | 1 rank of 2 threads, tokens/s | 2 ranks of 1 thread, `ep=2` | ratio |")
    print("|---|---|---|---|")
    for workload in workloads:
        contenders: dict[str, Callable[[], Timing]] = {
            "threads": partial(run_on, args, workload, Layout()),
            "ranks": partial(run_on, args, workload, Layout(2, ep=2)),
        }
        best = best_of_repeats(workload.name, contenders, args.repeats)
        threads, ranks = best["threads"].tokens_per_s, best["ranks"].tokens_per_s
        print(f"| {workload.name} | {threads:,.0f} | {ranks:,.0f} | {ranks / threads:.2f} |")


def compare_memory(args: argparse.Namespace, workload: Workload) -> None:
    print("\n| ranks | layout | peak MiB per rank | vs. one process | `plan`, MiB | plan error |")
    print("|---|---|---|---|---|---|")
    peaks = [run_on(args, workload, layout).peak_mb for layout in MEMORY_LAYOUTS]
    for layout, peak in zip(MEMORY_LAYOUTS, peaks, strict=True):
        planned = planned_mb(args.build / "moiety", workload, layout)
        name = f"ep={layout.ep} pp={layout.pp} zero={layout.zero}" + " recompute" * layout.recompute
        print(
            f"| {layout.ranks} | {name} | {peak:,.0f} | {peak / peaks[0]:.0%} "
            f"| {planned:,.0f} | {planned / peak - 1:+.1%} |"
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--mpiexec", default="mpiexec")
    args = parser.parse_args()
    os.environ.update(ON_THIS_MACHINE)
    workloads = load_workloads()
    compare_speed(args, [workloads["coarse"], workloads["fine"]])
    compare_memory(args, replace(workloads["coarse"], micro_batch=1))


if __name__ == "__main__":
    main()

"""Times whole training steps beside transformers and the machine's multiply-add limit."""

import argparse
import os
import platform
import subprocess
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

from contenders import Timing, best_of_turns, time_moiety, time_peer
from workload import Workload, load_workloads

EXPERT_PATHS = ("eager", "grouped_mm")


def measure_limit(program: Path, threads: int) -> float:
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    return float(subprocess.check_output([program], env=environment))


def describe_machine(moiety: Path, threads: int) -> str:
    names = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    processor = names[0].split(":")[1].strip() if names else platform.machine()
    fastest = subprocess.check_output([moiety, "--version"], text=True).split(":")[1].split()[0]
    return (
        f"{processor}, {threads} threads, {os.environ.get('MOIETY_ISA') or fastest}; "
        f"torch {version('torch')}, transformers {version('transformers')}"
    )


def table_row(workload: Workload, best: dict[str, Timing], limit: float) -> str:
    path = max(EXPERT_PATHS, key=lambda name: best[name].tokens_per_s)
    ours, peer = best["moiety"], best[path]
    share = workload.flops_per_token / (limit * 1e9)
    cells = [
        workload.name,
        f"{ours.tokens_per_s:,.0f}",
        f"{peer.tokens_per_s:,.0f} ({path})",
        f"{ours.tokens_per_s / peer.tokens_per_s:.2f}",
        f"{ours.tokens_per_s * share:.0%} / {peer.tokens_per_s * share:.0%}",
        f"{ours.peak_mb:,.0f} / {peer.peak_mb:,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    workloads = load_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(workloads))
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.names) - set(workloads):
        parser.error(f"no workload {unknown.pop()}; there are {', '.join(workloads)}")

    moiety = args.build / "moiety"
    limit, results = 0.0, []
    for workload in (workloads[name] for name in args.names or workloads):
        limit = max(limit, measure_limit(args.build / "fma_limit", args.threads))
        threads = [f"parallel.threads={args.threads}"]
        contenders: dict[str, Callable[[], Timing]] = {
            "moiety": partial(time_moiety, workload, [str(moiety)], threads),
            **{path: partial(time_peer, workload, path, args.threads) for path in EXPERT_PATHS},
        }
        results.append((workload, best_of_turns(workload.name, contenders, args.repeats)))

    print(f"{describe_machine(moiety, args.threads)}; limit {limit:.0f} GFLOP/s\n")
    print("| workload | moiety, tokens/s | transformers | ratio | share of the limit | peak MB |")
    print("|---|---|---|---|---|---|")
    for workload, best in results:
        print(table_row(workload, best, limit))


if __name__ == "__main__":
    main()

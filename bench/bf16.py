"""Times training steps in bf16, against moiety's fp32 and against the fastest transformers."""

import os
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from arguments import parser_for
from contenders import EXPERT_PATHS, Timing, best_of_repeats, time_moiety, time_peer
from machine import describe_machine
from workload import load_workloads


def peer_precisions() -> list[str]:
    """Autocast can be faster than fp32 only on a processor that has a bf16 matrix unit."""
    return ["fp32", "bf16"] if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else ["fp32"]


def table_row(name: str, best: dict[str, Timing]) -> str:
    fp32, bf16 = best.pop("fp32"), best.pop("bf16")
    path, peer = max(best.items(), key=lambda item: item[1].tokens_per_s)
    cells = [
        name,
        f"{bf16.tokens_per_s:,.0f}",
        f"{bf16.tokens_per_s / fp32.tokens_per_s:.2f}",
        f"{bf16.tokens_per_s / peer.tokens_per_s:.2f} ({path})",
        f"{bf16.peak_mb:,.0f} / {fp32.peak_mb:,.0f} / {peer.peak_mb:,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    workloads = load_workloads()
    args = parser_for(__doc__, workloads, threads=2).parse_args()
    moiety, threads = args.build / "moiety", f"parallel.threads={args.threads}"
    unit = os.environ.get("MOIETY_MATRIX_UNIT") or "the fastest"
    print(f"{describe_machine(moiety, args.threads)}; matrix unit: {unit}\n")
    print("| workload | bf16, tokens/s | over fp32 | over transformers | peak MiB, in that order |")
    print("|---|---|---|---|---|")
    for workload in (workloads[name] for name in args.names or workloads):
        contenders: dict[str, Callable[[], Timing]] = {}
        for precision in ("bf16", "fp32"):
            overrides = [threads, f"train.precision={precision}"]
            contenders[precision] = partial(time_moiety, workload, [str(moiety)], overrides)
        for path, precision in product(EXPERT_PATHS, peer_precisions()):
            peer = partial(time_peer, workload, path, args.threads, precision)
            contenders[f"{path} in {precision}"] = peer
        best = best_of_repeats(workload.name, contenders, args.repeats)
        print(table_row(workload.name, best), flush=True)


if __name__ == "__main__":
    main()

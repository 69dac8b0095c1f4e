"""Measures how a step's cost depends on its settings, its routing and its sizes."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from arguments import parser_for
from contenders import Timing, best_of_repeats, time_moiety, write_model
from safetensors.numpy import load_file, save_file
from workload import Workload, load_workloads

Contenders = dict[str, Callable[[], Timing]]


def contender(args: argparse.Namespace, workload: Workload, *more: str) -> Callable[[], Timing]:
    overrides = [f"parallel.threads={args.threads}", *more]
    return partial(time_moiety, workload, [str(args.build / "moiety")], overrides)


def compare(args: argparse.Namespace, label: str, contenders: Contenders) -> None:
    """Prints each contender's speed, and its time relative to the first contender's."""
    best = best_of_repeats(label, contenders, args.repeats)
    first = next(iter(best.values()))
    for name, timing in best.items():
        cost = first.tokens_per_s / timing.tokens_per_s
        cells = f"{timing.tokens_per_s:,.0f} | {cost:.2f} | {timing.peak_mb:,.0f}"
        print(f"| {label} | {name} | {cells} |", flush=True)


def exactness(args: argparse.Namespace, workloads: dict[str, Workload]) -> None:
    for name, workload in workloads.items():
        inexact = contender(args, workload, "train.exact=false")
        compare(args, name, {"`exact: false`": inexact, "exact": contender(args, workload)})


def widening(args: argparse.Namespace, workloads: dict[str, Workload]) -> None:
    """Times bf16 as on a processor that has no matrix unit."""
    command = ["env", "MOIETY_MATRIX_UNIT=none", str(args.build / "moiety")]
    overrides = [f"parallel.threads={args.threads}", "train.precision=bf16"]
    for name, workload in workloads.items():
        bf16 = partial(time_moiety, workload, command, overrides)
        compare(args, name, {"fp32": contender(args, workload), "bf16 without a unit": bf16})


def zero_routers(model: Path, to: Path) -> Path:
    """Copies a model with its routers zeroed, so that every token goes to the first experts."""
    tensors = load_file(model / "model.safetensors")
    routers = {name: 0 * value for name, value in tensors.items() if name.endswith(".gate.weight")}
    to.mkdir()
    save_file(tensors | routers, to / "model.safetensors")
    (to / "config.json").write_bytes((model / "config.json").read_bytes())
    return to


def skew(args: argparse.Namespace, workloads: dict[str, Workload]) -> None:
    frozen = "model.freeze=['*.gate.weight']"
    for name in ("coarse", "fine"):
        with tempfile.TemporaryDirectory() as folder:
            even = write_model(args.build / "moiety", workloads[name], Path(folder))
            models = {
                "balanced": even,
                "on the same experts": zero_routers(even, Path(folder, "tied")),
            }
            contenders = {
                kind: contender(args, workloads[name], f"model.from={model}", frozen)
                for kind, model in models.items()
            }
            compare(args, name, contenders)


def experts(args: argparse.Namespace, workloads: dict[str, Workload]) -> None:
    """Varies the number of experts, with the same number of active parameters."""
    sized = {n: workloads["fine"].with_sizes(num_local_experts=n) for n in (8, 64, 256)}
    compare(args, "fine", {f"{n} experts": contender(args, w) for n, w in sized.items()})


def rows(args: argparse.Namespace, workloads: dict[str, Workload]) -> None:
    """Varies the rows that an expert gets, in LoRA steps over frozen experts in bf16."""
    sized = workloads["fine"].with_sizes(num_local_experts=128, intermediate_size=1024)
    lora = ["lora={rank: 4, targets: [attention]}", "model.config.dtype=bfloat16", "train.steps=8"]
    contenders = {
        f"{count} rows for each expert": contender(
            args, replace(sized, seq_len=16, micro_batch=count, global_batch=count), *lora
        )
        for count in (128, 32, 16, 8)
    }
    compare(args, "fine", contenders)


def length(args: argparse.Namespace, workloads: dict[str, Workload]) -> None:
    """Varies the sequence length. Only memory is of interest, so each length runs once."""
    for tokens in (2048, 10240, 20480):
        workload = replace(workloads["long"], seq_len=tokens, global_batch=1)
        timing = contender(args, workload, "train.steps=2")()
        cells = f"{timing.tokens_per_s:,.0f} | | {timing.peak_mb:,.0f}"
        print(f"| long | one sequence of {tokens:,} | {cells} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (exactness, widening, skew, experts, rows, length)}
    args = parser_for(__doc__, parts, threads=2).parse_args()
    print("| workload | with | tokens/s | relative time | peak MiB |\n|---|---|---|---|---|")
    for name in args.names or parts:
        parts[name](args, load_workloads())


if __name__ == "__main__":
    main()

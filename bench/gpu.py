"""Times whole bf16 training steps on one GPU, against transformers' Mixtral under autocast."""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import moiety
import torch
from contenders import Timing, write_run
from peer import peer_step
from workload import Workload, load_workloads

Step = Callable[[], object]
WARM_STEPS, TIMED_STEPS = 2, 5


@contextmanager
def ours(workload: Workload, exact: bool) -> Iterator[Step]:
    """Yields moiety's step. The run never reaches its last step, so no save is timed."""
    overrides = f"train={{device: cuda, precision: bf16, exact: {exact}, steps: 1000}}"
    with (
        tempfile.TemporaryDirectory() as folder,
        moiety.Trainer(write_run(workload, Path(folder)), overrides) as trainer,
    ):
        yield trainer.step


@contextmanager
def theirs(workload: Workload, expert_path: str, dtype: torch.dtype) -> Iterator[Step]:
    yield peer_step(workload, expert_path, "cuda", dtype)


def measure(workload: Workload, contender: Callable[[], AbstractContextManager[Step]]) -> Timing:
    gc.collect()
    torch.cuda.empty_cache()
    free, seconds = torch.cuda.mem_get_info()[0], []
    with contender() as step:
        for _ in range(WARM_STEPS + TIMED_STEPS):
            started = time.perf_counter()
            step()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        taken = free - torch.cuda.mem_get_info()[0]
    return Timing(workload.step_tokens / statistics.median(seconds[WARM_STEPS:]), taken / 1e6)


def compare(workload: Workload) -> None:
    peers = {
        f"transformers, {path}": partial(theirs, workload, path, torch.float32)
        for path in ("eager", "grouped_mm")
    }
    contenders: dict[str, Callable[[], AbstractContextManager[Step]]] = {
        "moiety": partial(ours, workload, True),
        "moiety, `exact: false`": partial(ours, workload, False),
        **peers,
        "transformers, grouped_mm, bf16 weights and moments": partial(
            theirs, workload, "grouped_mm", torch.bfloat16
        ),
    }
    timings = {name: measure(workload, contender) for name, contender in contenders.items()}
    best = max(timings[name].tokens_per_s for name in peers)
    print(f"\n| {workload.name} | tokens/s | ratio | TFLOP/s | GB |\n|---|---|---|---|---|")
    for name, timing in timings.items():
        rate, teraflops = timing.tokens_per_s, workload.flops_per_token / 1e12
        cells = f"{rate:,.0f} | {rate / best:.2f} | {rate * teraflops:.0f}"
        print(f"| {name} | {cells} | {timing.peak_mb / 1e3:.1f} |")


def main() -> None:
    workloads = load_workloads("gpu_workloads.json")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(workloads))
    args = parser.parse_args()
    if unknown := set(args.names) - set(workloads):
        parser.error(f"no workload {unknown.pop()}; there are {', '.join(workloads)}")
    print(
        f"{torch.cuda.get_device_name()}; torch {torch.__version__}, "
        f"transformers {version('transformers')}"
    )
    for name in args.names or workloads:
        compare(workloads[name])


if __name__ == "__main__":
    main()

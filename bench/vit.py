"""Times whole training steps of ViT-B: the command's, mt.Stack's, and plain PyTorch's."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from contenders import Timing, best_of_turns, run_measured, summarise, time_run
from steps import describe_machine
from vit_model import BATCH, CLASSES, CONFIG, SIDE, STEP_TOKENS, STEPS


def write_run(folder: Path) -> Path:
    draw, count = np.random.default_rng(0), STEPS * BATCH
    np.save(folder / "images.npy", draw.random((count, 3, SIDE, SIDE), np.float32))
    np.save(folder / "labels.npy", draw.integers(CLASSES, size=count))
    run = {
        "model": {"config": CONFIG},
        "data": {"train": str(folder / "images.npy")},
        "train": {"steps": STEPS, "global_batch": BATCH},
        "optimizer": {"lr": 1e-5, "schedule": "constant"},
        "output": {"dir": str(folder / "out")},
    }
    (folder / "run.yaml").write_text(json.dumps(run))
    return folder / "run.yaml"


def time_command(moiety: Path, threads: int) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            str(moiety),
            "train",
            str(write_run(Path(folder))),
            f"parallel.threads={threads}",
        ]
        return time_run(STEP_TOKENS, command, Path(folder, "out"))


def time_pytorch(kind: str, threads: int) -> Timing:
    script = str(Path(__file__).with_name("vit_peer.py"))
    output, peak_mb = run_measured([sys.executable, script, kind, str(threads)])
    return summarise(STEP_TOKENS, json.loads(output), peak_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="the other benchmarks' workloads, which it ignores"
    )
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    contenders: dict[str, Callable[[], Timing]] = {
        "moiety train": partial(time_command, args.build / "moiety", args.threads),
        "mt.Stack": partial(time_pytorch, "stack", args.threads),
        "plain PyTorch": partial(time_pytorch, "plain", args.threads),
    }
    best = best_of_turns("ViT-B", contenders, args.repeats)
    print(f"{describe_machine(args.build / 'moiety', args.threads)}\n")
    print("| ViT-B | seconds a step | ratio | peak MB |")
    print("|---|---|---|---|")
    for name, timing in best.items():
        ratio = timing.tokens_per_s / best["plain PyTorch"].tokens_per_s
        seconds = STEP_TOKENS / timing.tokens_per_s
        print(f"| {name} | {seconds:.2f} | {ratio:.2f} | {timing.peak_mb:,.0f} |")


if __name__ == "__main__":
    main()

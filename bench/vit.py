"""Times whole training steps of ViT-B: the command's trainer, mt.Stack, and plain PyTorch."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import moiety
import moiety.torch as mt
import numpy as np
import torch
from arguments import parser_for
from machine import describe_machine
from peer import keep_freed_memory
from torch import Tensor, nn
from torch_vit import CLASSES, CONFIG, SIDE, torch_copy

BATCH, RATE, PEER = 8, 1e-5, "plain PyTorch"
Step = Callable[[], object]


def write_run(folder: Path, images: Tensor, labels: Tensor, threads: int) -> Path:
    np.save(folder / "images.npy", images.numpy())
    np.save(folder / "labels.npy", labels.numpy())
    run = {
        "model": {"config": CONFIG},
        "data": {"train": str(folder / "images.npy")},
        "train": {"steps": 10**6, "global_batch": BATCH},
        "optimizer": {"lr": RATE, "schedule": "constant"},
        "parallel": {"threads": threads},
        "output": {"dir": str(folder / "out"), "save_every": 0},
    }
    (folder / "run.yaml").write_text(json.dumps(run))
    return folder / "run.yaml"


def step_of(model: nn.Module, images: Tensor, labels: Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=RATE, fused=True)

    def step() -> None:
        torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds_of(step: Step) -> float:
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def print_table(steps: dict[str, Step], repeats: int) -> None:
    """Interleaves the contenders' steps, so that a slow period of the machine affects them all."""
    timed = [{name: seconds_of(step) for name, step in steps.items()} for _ in range(1 + repeats)][
        1:
    ]
    best = {name: min(repeat[name] for repeat in timed) for name in steps}
    print("| ViT-B | best step, s | ratio | median ratio | range of ratios |")
    print("|---|---|---|---|---|")
    for name, seconds in best.items():
        ratios = [repeat[PEER] / repeat[name] for repeat in timed]
        print(
            f"| {name} | {seconds:.2f} | {best[PEER] / seconds:.2f} | "
            f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


def main() -> None:
    args = parser_for(__doc__, threads=2).parse_args()

    keep_freed_memory()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(f"{describe_machine(args.build / 'moiety', args.threads)}\n", flush=True)
    images, labels = torch.rand(BATCH, 3, SIDE, SIDE), torch.randint(CLASSES, (BATCH,))
    stack = mt.Stack.from_config(CONFIG)
    with (
        tempfile.TemporaryDirectory() as folder,
        moiety.Trainer(write_run(Path(folder), images, labels, args.threads)) as trainer,
    ):
        steps = {
            "moiety train": trainer.step,
            "mt.Stack": step_of(stack, images, labels),
            PEER: step_of(torch_copy(stack), images, labels),
        }
        print_table(steps, 3 * args.repeats)


if __name__ == "__main__":
    main()

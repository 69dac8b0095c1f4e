"""Compares Muon with AdamW on Shakespeare: the steps and seconds to AdamW's final loss."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

MODEL = {
    "model_type": "mixtral",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 170,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
VALIDATIONS = 40
RATES = {"adamw": (3e-4, 1e-3, 3e-3), "muon": (1e-3, 3e-3, 1e-2)}


@dataclass(frozen=True)
class Validation:
    step: int
    seconds: float  # of the training steps so far
    loss: float


def write_run(args: argparse.Namespace, folder: Path) -> None:
    text = args.text.read_bytes()
    split = len(text) * 9 // 10
    (folder / "train.txt").write_bytes(text[:split])
    (folder / "valid.txt").write_bytes(text[split:])
    run = {
        "model": {"config": MODEL},
        "data": {"train": "train.txt", "valid": "valid.txt", "seq_len": 64},
        "train": {
            "steps": args.steps,
            "global_batch": args.batch,
            "eval_every": max(args.steps // VALIDATIONS, 1),
            "precision": args.precision,
        },
        "optimizer": {"warmup": args.steps // 20},
        "parallel": {"threads": args.threads},
        "output": {"save_every": 0, "tensorboard": False},
    }
    (folder / "run.yaml").write_text(json.dumps(run))


def train(program: Path, folder: Path, optimizer: str, rate: float) -> list[Validation]:
    out = f"{optimizer}-{rate}"
    overrides = [f"optimizer.name={optimizer}", f"optimizer.lr={rate}", f"output.dir={out}"]
    command = [str(program), "train", "run.yaml", *overrides]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    lines = [json.loads(line) for line in (folder / out / "metrics.jsonl").read_text().splitlines()]
    elapsed = accumulate(line["tokens"] / line["tokens_per_s"] for line in lines)
    return [
        Validation(line["step"], seconds, line["valid_loss"])
        for line, seconds in zip(lines, elapsed, strict=True)
        if "valid_loss" in line
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--text", type=Path, required=True, help="char-rnn's Shakespeare text")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=12, help="the sequences of a step")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--threads", type=int, default=2)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    program = (args.build / "moiety").resolve()
    print("| Optimizer | Learning rate | Final validation loss | Seconds |\n|---|---|---|---|")
    runs: dict[str, dict[float, list[Validation]]] = {name: {} for name in RATES}
    with tempfile.TemporaryDirectory() as folder:
        write_run(args, Path(folder))
        for rates in zip(*RATES.values(), strict=True):
            for (name, by_rate), rate in zip(runs.items(), rates, strict=True):
                by_rate[rate] = train(program, Path(folder), name, rate)
                end = by_rate[rate][-1]
                print(f"| {name} | {rate:g} | {end.loss:.4f} | {end.seconds:.1f} |", flush=True)

    target = min(run[-1].loss for run in runs["adamw"].values())
    print(f"\n| Optimizer | Best rate | Steps to {target:.4f} | Seconds |\n|---|---|---|---|")
    for name, by_rate in runs.items():
        rate, run = min(by_rate.items(), key=lambda item: item[1][-1].loss)
        first = next((each for each in run if each.loss <= target), None)
        reached = f"{first.step} | {first.seconds:.1f}" if first else "not reached | "
        print(f"| {name} | {rate:g} | {reached} |")


if __name__ == "__main__":
    main()

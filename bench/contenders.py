"""Helpers that time moiety or transformers on a workload, each in its own process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from workload import Workload

EXPERT_PATHS = ("eager", "grouped_mm")  # values of transformers' experts_implementation


@dataclass(frozen=True)
class Timing:
    tokens_per_s: float
    peak_mb: float


def run_measured(command: list[str]) -> tuple[str, float]:
    """Returns the output, and the peak resident memory of the largest process in MiB."""
    Path("/proc/self/clear_refs").write_text("5")  # a child inherits this process's peak
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        return output.read(), usage.ru_maxrss / 1024


def summarize(workload: Workload, step_seconds: list[float], peak_mb: float) -> Timing:
    """The first step warms up and does not count."""
    return Timing(workload.step_tokens / statistics.median(step_seconds[1:]), peak_mb)


def time_peer(
    workload: Workload,
    expert_path: str,
    threads: int,
    precision: str = "fp32",
    attention: str = "sdpa",
) -> Timing:
    script = str(Path(__file__).with_name("peer.py"))
    output, peak_mb = run_measured(
        [sys.executable, script, workload.name, expert_path, str(threads), precision, attention]
    )
    return summarize(workload, json.loads(output), peak_mb)


def write_run(workload: Workload, folder: Path) -> Path:
    """Writes a run file for peer.py's step: random ids, clipping, AdamW, plus the balance loss."""
    steps = 1 + workload.timed_steps
    count = max(steps, 8) * workload.step_tokens + 1
    ids = np.random.default_rng(0).integers(workload.config["vocab_size"], size=count)
    np.save(folder / "ids.npy", ids)
    run = {
        "model": {"config": {"model_type": workload.model_type, **workload.config}},
        "data": {"train": str(folder / "ids.npy"), "seq_len": workload.seq_len},
        "train": {
            "steps": steps,
            "global_batch": workload.global_batch,
            "micro_batch": workload.micro_batch,
        },
        "optimizer": {"lr": 1e-5, "schedule": "constant"},
        "output": {"dir": str(folder / "out")},
    }
    (folder / "run.yaml").write_text(json.dumps(run))
    return folder / "run.yaml"


def write_model(moiety: Path, workload: Workload, folder: Path) -> Path:
    """Saves a model with random weights and no end token, and returns its folder."""
    overrides = ["train.steps=0", "optimizer.name=sgd", "model.config.eos_token_id=null"]
    run_measured([str(moiety), "train", str(write_run(workload, folder)), *overrides])
    return folder / "out" / "latest"


def time_moiety(workload: Workload, command: list[str], overrides: list[str]) -> Timing:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, peak_mb = run_measured([*command, "train", str(write_run(workload, folder)), *overrides])
        lines = (folder / "out" / "metrics.jsonl").read_text().splitlines()
    seconds = [workload.step_tokens / json.loads(line)["tokens_per_s"] for line in lines]
    return summarize(workload, seconds, peak_mb)


def best_of_repeats(
    label: str, contenders: dict[str, Callable[[], Timing]], repeats: int
) -> dict[str, Timing]:
    """Interleaves the contenders' runs, so that a slow period of the machine affects them all."""
    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name, contender in contenders.items():
            timings[name].append(contender())
            rate = timings[name][-1].tokens_per_s
            print(f"{label} {repeat + 1}/{repeats}: {name} {rate:.0f} tokens/s", file=sys.stderr)
    return {name: max(runs, key=lambda t: t.tokens_per_s) for name, runs in timings.items()}

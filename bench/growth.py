"""Measures how time and peak memory grow with ten times the corpus, the experts or the tensors.

A ratio of up to 10 is linear growth. Times are CPU times on one thread, so they leave out waiting
for the disk. No peak is lower than the memory of the Python process that starts the work.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import re
import resource
import string
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import moiety
import numpy as np
from arguments import parser_for
from contenders import run_measured


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float


Costs = dict[str, Cost]


def command_cost(*command: object) -> Cost:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _, peak_mb = run_measured(list(map(str, command)))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak_mb)


@contextmanager
def measured(costs: Costs, name: str) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")
    start = time.process_time()
    yield
    seconds = time.process_time() - start
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    costs[name] = Cost(seconds, int(peak) / 1024)


def train_once(run: Path, opening: str) -> Costs:
    logging.disable()
    costs: Costs = {}
    with measured(costs, opening):
        trainer = moiety.Trainer(run)
    with trainer:
        trainer.step()  # the first step takes the page faults
        with measured(costs, "step"):
            trainer.step()
        with measured(costs, "save"):
            trainer.save()
    return costs


def run_costs(folder: Path, data: dict[str, object], **sizes: int) -> Costs:
    """Measures a new run and then its resumption, each in a new process."""
    config = {"model_type": "mixtral", "num_attention_heads": 2, "num_key_value_heads": 2, **sizes}
    run = {
        "model": {"config": config},
        "data": {"seq_len": 64, **data},
        "train": {"steps": 9, "global_batch": 4},
        "optimizer": {"lr": 1e-4},
        "parallel": {"threads": 1},
        "output": {"dir": str(folder / "out"), "keep": 2},
    }
    (folder / "run.yaml").write_text(json.dumps(run))
    costs: Costs = {}
    for opening in ("open", "resume"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            costs = pool.apply(train_once, (folder / "run.yaml", opening)) | costs
    return {name: costs[name] for name in ("open", "step", "save", "resume")}


def model_costs(program: Path, folder: Path, shard_size: str, **sizes: int) -> Costs:
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(256, size=10_000))
    costs = run_costs(folder, {"train": str(folder / "ids.npy")}, **sizes)
    saved, copy = folder / "out/latest", folder / "copy"
    commands: dict[str, list[object]] = {
        "plan": [folder / "run.yaml", "--ranks=4"],
        "inspect": [saved],
        "convert": [saved, copy, f"--shard-size={shard_size}"],
        "diff": [saved, copy],
    }
    return costs | {name: command_cost(program, name, *more) for name, more in commands.items()}


def experts(program: Path, folder: Path, times: int) -> Costs:
    """64 in each of 4 layers"""
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 4}
    return model_costs(program, folder, "1GiB", num_local_experts=64 * times, **sizes)


def tensors(program: Path, folder: Path, times: int) -> Costs:
    """19,000 tiny tensors, in 48 layers"""
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_local_experts": 128}
    return model_costs(program, folder, "100kB", num_hidden_layers=48 * times, **sizes)


def write_tokenizer(path: Path) -> None:
    """Writes a byte-level tokenizer with a token for each pair of letters."""
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))
    tokens = ["</s>", "Ġ", *string.ascii_lowercase, *map("".join, pairs)]
    tokenizer = {
        "added_tokens": [{"content": "</s>", "special": True}],
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"vocab": {token: n for n, token in enumerate(tokens)}, "merges": pairs},
    }
    path.write_text(json.dumps(tokenizer))


def documents(count: int) -> Iterator[str]:
    """Yields documents of about 1 kB, whose words follow a Zipf distribution."""
    draw = np.random.default_rng(0)
    letters = list(string.ascii_lowercase)
    words = ["".join(draw.choice(letters, draw.integers(2, 9))) for _ in range(20_000)]
    for _ in range(count):
        yield " ".join(words[rank % len(words)] for rank in draw.zipf(1.2, 170).tolist())


def corpus_costs(program: Path, folder: Path, pattern: str, tokenizes: bool = True) -> Costs:
    tokenizer, files = folder / "words.json", str(folder / pattern)
    write_tokenizer(tokenizer)
    costs: Costs = {}
    if tokenizes:
        options = ["--tokenizer", tokenizer, "--threads=1", "-o", folder / "ids.npy"]
        costs["tokenize"] = command_cost(program, "tokenize", files, *options)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    run = run_costs(folder, {"train": files, "tokenizer": str(tokenizer)}, **sizes)
    return costs | {name: run[name] for name in ("open", "resume")}


def text(program: Path, folder: Path, times: int) -> Costs:
    """one file of 20 MB"""
    with (folder / "a.txt").open("w") as file:
        file.writelines(document + " " for document in documents(20_000 * times))
    return corpus_costs(program, folder, "a.txt")


def examples(program: Path, folder: Path, times: int) -> Costs:
    """20,000 prompts with completions"""
    with (folder / "a.jsonl").open("w") as file:
        for document in documents(20_000 * times):
            print(json.dumps({"prompt": document[:50], "completion": document[50:]}), file=file)
    return corpus_costs(program, folder, "a.jsonl", tokenizes=False)


def files(program: Path, folder: Path, times: int) -> Costs:
    """2,000 of 1 kB"""
    for number, document in enumerate(documents(2000 * times)):
        (folder / f"{number}.txt").write_text(document)
    return corpus_costs(program, folder, "*.txt")


def best(part: Callable[[Path, Path, int], Costs], args: argparse.Namespace, times: int) -> Costs:
    repeats = []
    for _ in range(args.repeats):
        with tempfile.TemporaryDirectory() as folder:
            repeats.append(part(args.build / "moiety", Path(folder), times))
    return {name: min((t[name] for t in repeats), key=lambda c: c.seconds) for name in repeats[0]}


def main() -> None:
    parts = {part.__name__: part for part in (text, examples, files, experts, tensors)}
    args = parser_for(__doc__, parts).parse_args()
    print("| what grows, from | work | seconds | at 10x | ratio | peak MiB | at 10x | ratio |")
    print("|---|---|---|---|---|---|---|---|")
    for name in args.names or parts:
        small, large = (best(parts[name], args, times) for times in (1, 10))
        for number, (work, a) in enumerate(small.items()):
            b, label = large[work], "" if number else f"{name}: {parts[name].__doc__}"
            seconds = f"{a.seconds:.3f} | {b.seconds:.3f} | {b.seconds / a.seconds:.1f}"
            memory = f"{a.peak_mb:,.0f} | {b.peak_mb:,.0f} | {b.peak_mb / a.peak_mb:.1f}"
            print(f"| {label} | {work} | {seconds} | {memory} |", flush=True)


if __name__ == "__main__":
    main()

"""Times 32 greedy completions from Granite at once, one by one, and as a batch in transformers."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from arguments import parser_for
from contenders import EXPERT_PATHS
from huggingface_hub import snapshot_download
from machine import describe_machine
from peer import keep_freed_memory
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 64
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TOPICS = (
    "Astronomy, Baking, Chess, Democracy, Electricity, Farming, Geometry, Heraldry, Inflation, "
    "Jazz, Knitting, Linguistics, Medicine, Navigation, Opera, Photography, Quantum physics, "
    "Rail transport, Sculpture, Taxation, Urban planning, Volcanology, Weaving, X-ray imaging, "
    "Yoga, Zoology, Cryptography, Mining, Poetry, Football, Banking, Cartography"
)
# The prompts start with different tokens, so that moiety has no shared prefix to reuse.
PROMPTS = [
    f"{topic} has a long history, which this essay traces. It" for topic in TOPICS.split(", ")
]
BATCH = len(PROMPTS)


@dataclass(frozen=True)
class Result:
    completions: list[list[int]]
    seconds: float

    @property
    def rate(self) -> float:
        return sum(map(len, self.completions)) / self.seconds


def time_moiety(args: argparse.Namespace, folder: str, batch: int, precision: str) -> Result:
    with tempfile.TemporaryDirectory() as name:
        data = Path(name) / "records.jsonl"
        data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
        command = [args.build / "records_timer", folder, data, TOKENS, batch, args.threads]
        output = subprocess.check_output([*map(str, command), precision], text=True)
    *lines, seconds = output.splitlines()
    return Result([list(map(int, line.split())) for line in lines], float(seconds))


def time_peer(folder: str, dtype: str, experts: str) -> Result:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=DTYPES[dtype], experts_implementation=experts
    )
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    # This pages the weights in, and lets oneDNN build its kernels.
    model.generate(**inputs, max_new_tokens=2, do_sample=False)
    started = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    seconds = time.perf_counter() - started
    rows = output[:, inputs.input_ids.shape[1] :].tolist()
    eos = tokenizer.eos_token_id
    return Result([row[: row.index(eos)] if eos in row else row for row in rows], seconds)


def compare(args: argparse.Namespace, folder: str) -> None:
    ours = partial(time_moiety, args, folder)
    contenders = {
        f"moiety, {BATCH} at once": partial(ours, BATCH, "fp32"),
        f"moiety, {BATCH} at once, `--precision bf16`": partial(ours, BATCH, "bf16"),
        "moiety, one by one": partial(ours, 1, "fp32"),
    }
    for dtype, experts in itertools.product(DTYPES, EXPERT_PATHS):
        name = f"transformers, {dtype}, `{experts}`"
        contenders[name] = partial(time_peer, folder, dtype, experts)

    rounds: dict[str, list[Result]] = {name: [] for name in contenders}
    for _, (name, contender) in itertools.product(range(args.repeats), contenders.items()):
        rounds[name].append(contender())
        print(f"{name}: {rounds[name][-1].rate:.1f} tokens/s", file=sys.stderr)
    best = {name: max(results, key=lambda each: each.rate) for name, results in rounds.items()}
    first = next(iter(best.values()))
    print("| implementation | seconds | tokens/s | speedup of the first row | equal completions |")
    print("|---" * 5 + "|")
    for name, result in best.items():
        equal = sum(a == b for a, b in zip(first.completions, result.completions, strict=True))
        speeds = f"{result.seconds:.1f} | {result.rate:.1f} | {first.rate / result.rate:.2f}"
        print(f"| {name} | {speeds} | {equal} |", flush=True)


def main() -> None:
    args = parser_for(__doc__, threads=2, repeats=2).parse_args()
    torch.set_num_threads(args.threads)
    keep_freed_memory()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    print("\n" + describe_machine(args.build / "moiety", args.threads))
    compare(args, folder)


if __name__ == "__main__":
    main()

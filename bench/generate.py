"""Times greedy generation against the memory bandwidth and against transformers."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from arguments import parser_for
from contenders import run_measured, write_model
from machine import measure_limit
from transformers import MixtralForCausalLM
from workload import Workload, load_workloads

TOKENS = 128
WIDER = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4}


def peer_rate(model: MixtralForCausalLM) -> float:
    started = time.perf_counter()
    model.generate(torch.tensor([[ord("T")]]), max_new_tokens=TOKENS, min_new_tokens=TOKENS)
    return TOKENS / (time.perf_counter() - started)


def table_row(args: argparse.Namespace, workload: Workload, dtype: str) -> str:
    with tempfile.TemporaryDirectory() as name:
        moiety, folder = args.build / "moiety", Path(name) / dtype
        saved = write_model(moiety, workload, Path(name))
        run_measured([str(moiety), "convert", str(saved), str(folder), "--dtype", dtype])
        timer = [args.build / "generate_timer", folder, str(TOKENS), str(args.threads)]
        model = MixtralForCausalLM.from_pretrained(folder, experts_implementation="eager")
        repeats = [
            (
                measure_limit(args.build / "read_limit", args.threads),
                float(subprocess.check_output(timer)),
                peer_rate(model),
            )
            for _ in range(args.repeats)
        ]
    limit, ours, peer = map(max, zip(*repeats, strict=True))
    gigabytes = model.dtype.itemsize * workload.active_weights / 1e9
    cells = f"{1e3 * gigabytes:.0f} | {ours:.1f} | {peer:.1f} | {ours / peer:.2f} | {limit:.1f}"
    fractions = [rate * gigabytes / bandwidth for bandwidth, rate, _ in repeats]
    typical = f"{statistics.median(fractions):.0%} | {min(fractions):.0%} to {max(fractions):.0%}"
    return f"| {workload.name}, {dtype} | {cells} | {ours * gigabytes / limit:.0%} | {typical} |"


def main() -> None:
    args = parser_for(__doc__, threads=2, repeats=9).parse_args()
    torch.set_num_threads(args.threads)
    workloads = load_workloads()
    speeds = "MB per token | tokens/s | transformers | ratio | GB/s"
    print(f"| twice as wide as | {speeds} | of the bandwidth: best | median | range |")
    print("|---" * 9 + "|")
    for name in ("coarse", "fine"):
        hidden = 2 * workloads[name].config["intermediate_size"]
        workload = workloads[name].with_sizes(**WIDER, intermediate_size=hidden)
        for dtype in ("fp32", "bf16"):
            print(table_row(args, workload, dtype), flush=True)


if __name__ == "__main__":
    main()

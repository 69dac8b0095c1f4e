"""Times greedy generation beside the memory's bandwidth, and beside transformers."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from contenders import write_model
from steps import measure_limit
from transformers import MixtralForCausalLM
from workload import Workload, load_workloads

TOKENS = 128
WIDER = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4}


@torch.no_grad()
def peer_rate(model: MixtralForCausalLM) -> float:
    """A bare loop over its cache, without the extras of `generate`."""
    output = model(torch.tensor([list(b"The")]))
    started = time.perf_counter()
    for _ in range(TOKENS - 1):
        output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
    return (TOKENS - 1) / (time.perf_counter() - started)


def table_row(args: argparse.Namespace, workload: Workload) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = write_model(args.build / "moiety", workload, Path(name))
        timer = [args.build / "generate_timer", folder, str(TOKENS), str(args.threads)]
        model = MixtralForCausalLM.from_pretrained(folder, experts_implementation="eager")
        turns = [
            (
                measure_limit(args.build / "read_limit", args.threads),
                float(subprocess.check_output(timer)),
                peer_rate(model),
            )
            for _ in range(args.repeats)
        ]
    limit, ours, peer = map(max, zip(*turns, strict=True))
    gigabytes = 4 * workload.active_weights / 1e9
    cells = f"{1e3 * gigabytes:.0f} | {ours:.1f} | {peer:.1f} | {ours / peer:.2f} | {limit:.1f}"
    return f"| {workload.name} | {cells} | {ours * gigabytes / limit:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    workloads = load_workloads()
    print(
        "| twice as wide as | MB a token | tokens/s | transformers | ratio | GB/s | share of it |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in ("coarse", "fine"):
        hidden = 2 * workloads[name].config["intermediate_size"]
        print(table_row(args, workloads[name].with_sizes(**WIDER, intermediate_size=hidden)))


if __name__ == "__main__":
    main()

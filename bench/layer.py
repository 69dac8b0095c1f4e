"""Times the PyTorch layer's forward and backward pass beside transformers' Mixtral block."""

import statistics
import time

import moiety.torch as mt
import torch
from arguments import parser_for
from contenders import EXPERT_PATHS
from machine import describe_machine
from peer import keep_freed_memory
from torch import nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from workload import Workload, load_workloads


def make_layers(workload: Workload) -> dict[str, nn.Module]:
    """Builds each layer with the same weights, so that all route the tokens equally."""
    keys = ("hidden_size", "intermediate_size", "num_local_experts", "num_experts_per_tok")
    dim, hidden, experts, top_k = (workload.config[key] for key in keys)
    layers: dict[str, nn.Module] = {"moiety": mt.MoE(dim, hidden, experts, top_k)}
    for path in EXPERT_PATHS:
        config = MixtralConfig(**workload.config, experts_implementation=path)
        layers[path] = MixtralSparseMoeBlock(config)
        layers[path].load_state_dict(layers["moiety"].state_dict())
    return layers


def time_pass(layer: nn.Module, x: torch.Tensor, dy: torch.Tensor) -> float:
    layer.zero_grad()
    x.grad = None
    started = time.perf_counter()
    layer(x).backward(dy)
    return time.perf_counter() - started


def table_row(workload: Workload, repeats: int) -> str:
    torch.manual_seed(0)
    layers = make_layers(workload)
    shape = workload.micro_batch, workload.seq_len, workload.config["hidden_size"]
    x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
    gradients = []
    for layer in layers.values():
        time_pass(layer, x, dy)
        gradients.append(x.grad)
        torch.testing.assert_close(gradients[-1], gradients[0], atol=1e-4, rtol=1e-4)
    times = [[time_pass(layer, x, dy) for layer in layers.values()] for _ in range(repeats)]
    best = dict(zip(layers, map(min, zip(*times, strict=True)), strict=True))
    cells = [f"{1000 * seconds:.0f}" for seconds in best.values()]
    ratio = min(best[path] for path in EXPERT_PATHS) / best["moiety"]
    median_ratio = statistics.median(min(theirs) / ours for ours, *theirs in times)
    return f"| {workload.name} | {' | '.join(cells)} | {ratio:.2f} | {median_ratio:.2f} |"


def main() -> None:
    workloads = load_workloads()
    args = parser_for(__doc__, workloads, threads=2).parse_args()

    keep_freed_memory()
    torch.set_num_threads(args.threads)
    print(f"{describe_machine(args.build / 'moiety', args.threads)}\n")
    paths = " | ".join(EXPERT_PATHS)
    print(f"| layer of | mt.MoE, ms | {paths} | ratio to the faster | median ratio |")
    print("|---|---|---|---|---|---|")
    for name in args.names or workloads:
        print(table_row(workloads[name], 10 * args.repeats), flush=True)


if __name__ == "__main__":
    main()

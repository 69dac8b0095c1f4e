"""Times mt.MoE against transformers' Mixtral block, in training and in decoding one token."""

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
    """Builds each layer with the same weights, so that all of them route the tokens alike."""
    keys = ("hidden_size", "intermediate_size", "num_local_experts", "num_experts_per_tok")
    dim, hidden, experts, top_k = (workload.config[key] for key in keys)
    layers: dict[str, nn.Module] = {"moiety": mt.MoE(dim, hidden, experts, top_k)}
    for path in EXPERT_PATHS:
        config = MixtralConfig(**workload.config, experts_implementation=path)
        layers[path] = MixtralSparseMoeBlock(config)
        layers[path].load_state_dict(layers["moiety"].state_dict())
    return layers


def table_row(label: str, times: list[list[float]], decimals: int) -> str:
    """`times` has a list of seconds for each round, in which mt.MoE comes first."""
    best = [min(layer_times) for layer_times in zip(*times, strict=True)]
    cells = [f"{1000 * seconds:.{decimals}f}" for seconds in best]
    ratio = min(best[1:]) / best[0]
    median_ratio = statistics.median(min(theirs) / ours for ours, *theirs in times)
    return f"| {label} | {' | '.join(cells)} | {ratio:.2f} | {median_ratio:.2f} |"


def time_training_pass(layer: nn.Module, x: torch.Tensor, dy: torch.Tensor) -> float:
    layer.zero_grad()
    x.grad = None
    started = time.perf_counter()
    layer(x).backward(dy)
    return time.perf_counter() - started


def training_row(workload: Workload, repeats: int) -> str:
    torch.manual_seed(0)
    layers = make_layers(workload)
    shape = workload.micro_batch, workload.seq_len, workload.config["hidden_size"]
    x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
    gradients = []
    for layer in layers.values():
        time_training_pass(layer, x, dy)
        gradients.append(x.grad)
        torch.testing.assert_close(gradients[-1], gradients[0], atol=1e-4, rtol=1e-4)
    times = [
        [time_training_pass(layer, x, dy) for layer in layers.values()] for _ in range(repeats)
    ]
    return table_row(workload.name, times, decimals=0)


@torch.no_grad()
def time_forward_pass(layer: nn.Module, x: torch.Tensor) -> float:
    started = time.perf_counter()
    layer(x)
    return time.perf_counter() - started


def one_token_row(workload: Workload, dtype: torch.dtype, repeats: int) -> str:
    """Times the forward pass of one token, which is bound by reading the experts' weights."""
    torch.manual_seed(0)
    layers = [layer.to(dtype).eval() for layer in make_layers(workload).values()]
    # Each round has another token, and so other experts, as in decoding.
    tokens = torch.randn(repeats, 1, 1, workload.config["hidden_size"], dtype=dtype)
    times = [[time_forward_pass(layer, x) for layer in layers] for x in tokens]
    label = f"{workload.name}, one token in {str(dtype).removeprefix('torch.')}"
    return table_row(label, times, decimals=2)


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
        print(training_row(workloads[name], 10 * args.repeats), flush=True)
    for name in args.names or workloads:
        for dtype in (torch.float32, torch.bfloat16):
            print(one_token_row(workloads[name], dtype, 10 * args.repeats), flush=True)


if __name__ == "__main__":
    main()

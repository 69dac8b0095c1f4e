"""A small model with two MoE layers, and a loop that trains it."""

import moiety.torch as mt
import torch
import torch.nn.functional as F
from plain_moe import plain_moe
from torch import nn


class Net(nn.Module):
    """Two MoE layers between two linear layers."""

    def __init__(self, mesh=None, experts=5, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.front = nn.Linear(7, 7)
        self.layers = nn.ModuleList(
            mt.MoE(7, 11, experts, **{"top_k": 2, "mesh": mesh, **options}) for _ in range(2)
        )
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(7, 3)
        self.wrapper = None  # if set, each MoE layer runs as wrapper(layer, x)

    def forward(self, x):
        x = self.front(x)
        for layer in self.layers:
            x = x + (self.wrapper(layer, x) if self.wrapper else layer(x))
        return self.gain * self.head(x)

    def reference_loss(self, w, x):
        """The loss of `loss_of`, in plain PyTorch and float64, with the state dict `w`."""
        x, balance = F.linear(x.double(), w["front.weight"], w["front.bias"]), 0
        for i, layer in enumerate(self.layers):
            prefix = f"layers.{i}."
            layer_weights = {
                k.removeprefix(prefix): v for k, v in w.items() if k.startswith(prefix)
            }
            y, router = plain_moe(layer, layer_weights, x)
            x, balance = x + y, balance + router["layer"] / len(self.layers)
        y = w["gain"] * F.linear(x, w["head.weight"], w["head.bias"])
        return y.square().sum() / 10 + 0.3 * balance


def loss_of(model, x):
    return model(x).square().sum() / 10 + 0.3 * mt.balance_loss(model)


def batch(step, rank, tokens=9):
    return torch.randn(tokens, 7, generator=torch.Generator().manual_seed(100 * step + rank))


def train(model, optimizer, steps, ranks, mesh=None):
    """Each step uses the same `ranks` batches, whether on a mesh or in one process."""
    for step in steps:
        local_batches = range(mesh.rank, ranks, mesh.size) if mesh else range(ranks)
        optimizer.zero_grad()
        for rank in local_batches:
            (loss_of(model, batch(step, rank)) / len(local_batches)).backward()
        optimizer.step()

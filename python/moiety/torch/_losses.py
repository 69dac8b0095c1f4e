"""Keeping a model's routers balanced: by losses, or by selection biases."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from moiety._native import BALANCE_KINDS, COUNT_CHOSEN, library
from moiety.torch._block import Block
from moiety.torch._checks import one_of, real_number
from moiety.torch._devices import HOST, cpu_handle
from moiety.torch._layer import MoE
from moiety.torch._ledger import Entry
from moiety.torch._mesh import ranks_of
from moiety.torch._names import PRETRAINED, unwrapped
from moiety.torch._placement import Survey
from moiety.torch._tensors import (
    empty,
    floats,
    uncompiled,
)


def _layers(model: nn.Module) -> Iterator[MoE]:
    return (module for module in unwrapped(model).modules() if isinstance(module, MoE))


def _take(model: nn.Module, loss: str) -> list[list[Entry]]:
    """The passes of each layer that has any. A dense model of ours has none, and a loss of 0."""
    modules = unwrapped(model).modules()
    if not any(isinstance(m, MoE | Block) or PRETRAINED in vars(m) for m in modules):
        raise ValueError(
            f"the {type(model).__name__} has no moiety.torch.MoE layer, so its {loss} loss would "
            "always be 0; build it with that layer, or open it with moiety.torch.from_pretrained"
        )
    return [taken for layer in _layers(model) if (taken := layer._ledger.take(loss))]


_Term = tuple[Entry, Tensor]  # a pass, and what its sums of probabilities or of the z loss weigh


class _Loss(torch.autograd.Function):
    """The sums lie on the host, and the loss where the layers do. As one step between the two, it
    goes backward on the layers' thread and before them; a GPU has a thread of its own."""

    @staticmethod
    def forward(ctx: Any, terms: list[_Term], part: slice, *sums: Tensor) -> Tensor:
        ctx.terms = [(entry.owe, weights) for entry, weights in terms]
        ctx.part, ctx.sizes = part, [len(each) for each in sums]
        products = [each[part] * weights for each, (_, weights) in zip(sums, terms, strict=True)]
        return torch.cat(products).sum().to(terms[-1][0].device, non_blocking=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dloss, gradients = dloss.to(HOST), []
        for (owe, weights), size in zip(ctx.terms, ctx.sizes, strict=True):
            gradient = empty(size).zero_()
            gradient[ctx.part] = dloss * weights
            if owe:
                owe(gradient)
            gradients.append(None if owe else gradient)
        return None, None, *gradients


def _loss(terms: list[_Term], part: slice) -> Tensor:
    sums = (entry.sums for entry, _ in terms)
    return _Loss.apply(terms, part, *sums) if terms else empty().zero_()


def _slopes(kind: str, entries: list[Entry]) -> Tensor:
    """Of the loss of all these passes' tokens together, by each expert's probability."""
    experts = entries[0].counts.shape[1]
    if any(entry.counts.shape[1] != experts for entry in entries):
        raise ValueError("the layers differ in their number of experts; use kind='layer'")
    pooled = torch.stack([entry.counts[COUNT_CHOSEN] for entry in entries]).sum(0)
    slopes = empty(experts)
    library.moiety_py_balance(
        slopes.data_ptr(),
        BALANCE_KINDS.index(kind),
        experts,
        entries[0].top_k,
        sum(entry.tokens for entry in entries),
        entries[0].counts.data_ptr(),
        pooled.data_ptr(),
    )
    return slopes


@uncompiled
def balance_loss(model: nn.Module, kind: str = "layer") -> Tensor:
    """The balance loss of this rank's tokens, summed over the passes since it was last read.

    "layer" is the mean over the layers of E * sum(f * P), where f is each expert's share of the
    choices and P its mean probability: 1 when balanced. "first_choice" counts only each token's
    best expert. "pooled" takes all layers' tokens together, as transformers does, and is top_k
    when balanced.
    """
    one_of("kind", kind, BALANCE_KINDS)
    layers = _take(model, "balance")
    if kind == "pooled":
        pools = [[entry for entry in turn if entry] for turn in zip_longest(*layers)]
    else:
        pools = [[entry] for entries in layers for entry in entries]
    terms = []
    for pool in pools:
        slopes = _slopes(kind, pool) / (1 if kind == "pooled" else len(layers))
        terms += [(entry, slopes) for entry in pool]
    return _loss(terms, slice(-1))


@uncompiled
def z_loss(model: nn.Module) -> Tensor:
    """The mean over layers and tokens of logsumexp(logits)^2. It piles up as balance_loss does."""
    layers = _take(model, "z")
    passes = (entry for entries in layers for entry in entries)
    terms = [(entry, empty(1).fill_(1 / max(entry.tokens, 1) / len(layers))) for entry in passes]
    return _loss(terms, slice(-1, None))


@torch.no_grad()
def update_selection_biases(model: nn.Module, rate: float = 1e-3) -> None:
    """Balances without a loss. Collective; call it once a step.

    An expert's bias rises by `rate` if all ranks together have chosen it less often than the mean
    since the last call, and falls if more often.
    """
    rate = real_number("rate", rate, least=0)
    biases = {
        layer: bias for layer in _layers(model) if (bias := layer._selection_bias()) is not None
    }
    if not biases:
        raise ValueError("no layer has a selection bias; make them with selection_bias=True")
    sizes = [layer.num_experts for layer in biases]
    loads = torch.zeros(sum(sizes), dtype=torch.int64, device=HOST)
    for layer, load in zip(biases, loads.split(sizes), strict=True):
        if layer._ledger.loads is not None:
            load.copy_(layer._ledger.loads)
        layer._ledger.loads = None
    ranks_of(Survey(model).mesh).sum_(loads)
    for bias, load in zip(biases.values(), loads.split(sizes), strict=True):
        values = floats("the selection bias", bias, (len(load),), bias.device).to(HOST)
        library.moiety_py_nudge(cpu_handle(), values.data_ptr(), load.data_ptr(), len(load), rate)
        bias.copy_(values)

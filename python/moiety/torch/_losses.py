"""The router's auxiliary losses, and loss-free balancing through selection biases."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from moiety._native import BALANCE_KINDS, COUNT_CHOSEN, library
from moiety.torch._aux_loss_tracker import PassRecord
from moiety.torch._block import Block
from moiety.torch._checks import checked_choice, checked_float
from moiety.torch._devices import HOST, cpu_handle
from moiety.torch._mesh import communicator_of
from moiety.torch._moe import MoE
from moiety.torch._names import TOKENIZER_ATTRIBUTE, unwrapped
from moiety.torch._placement import ShardingInfo
from moiety.torch._tensors import as_fp32, empty, uncompiled


def _layers(model: nn.Module) -> Iterator[MoE]:
    return (module for module in unwrapped(model).modules() if isinstance(module, MoE))


def _unread_passes(model: nn.Module, loss: str) -> list[list[PassRecord]]:
    """The unread passes of each MoE layer that has any. A dense moiety model has none."""
    modules = unwrapped(model).modules()
    if not any(isinstance(m, MoE | Block) or TOKENIZER_ATTRIBUTE in vars(m) for m in modules):
        raise ValueError(
            f"the {type(model).__name__} has no moiety.torch.MoE layer, so its {loss} loss would "
            "always be 0; build it with that layer, or open it with moiety.torch.from_pretrained"
        )
    return [records for layer in _layers(model) if (records := layer._aux_losses.take_unread(loss))]


_Term = tuple[PassRecord, Tensor]  # a pass, and the weights of its sums in the loss


class _AuxLoss(torch.autograd.Function):
    """A weighted sum of the passes' router statistics, from the host to the layers' device.

    Autograd has one thread for each device. As a single node, the loss runs its backward on the
    layers' thread, and before the layers.
    """

    @staticmethod
    def forward(ctx: Any, terms: list[_Term], part: slice, *sums: Tensor) -> Tensor:
        ctx.terms = [(record.defer_grad, weights) for record, weights in terms]
        ctx.part, ctx.sizes = part, [len(each) for each in sums]
        weighted = [each[part] * weights for each, (_, weights) in zip(sums, terms, strict=True)]
        return torch.cat(weighted).sum().to(terms[-1][0].device, non_blocking=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_loss, gradients = grad_loss.to(HOST), []
        for (defer_grad, weights), size in zip(ctx.terms, ctx.sizes, strict=True):
            gradient = empty(size).zero_()
            gradient[ctx.part] = grad_loss * weights
            if defer_grad:
                defer_grad(gradient)
            gradients.append(None if defer_grad else gradient)
        return None, None, *gradients


def _loss(terms: list[_Term], part: slice) -> Tensor:
    sums = (record.sums for record, _ in terms)
    return _AuxLoss.apply(terms, part, *sums) if terms else empty().zero_()


def _balance_weights(kind: str, records: list[PassRecord]) -> Tensor:
    """The derivative of these passes' balance loss with respect to each probability sum."""
    experts = records[0].counts.shape[1]
    if any(record.counts.shape[1] != experts for record in records):
        raise ValueError("the layers differ in their number of experts; use kind='layer'")
    pooled = torch.stack([record.counts[COUNT_CHOSEN] for record in records]).sum(0)
    weights = empty(experts)
    library.moiety_py_balance_grad(
        weights.data_ptr(),
        BALANCE_KINDS.index(kind),
        experts,
        records[0].top_k,
        sum(record.tokens for record in records),
        records[0].counts.data_ptr(),
        pooled.data_ptr(),
    )
    return weights


@uncompiled
def balance_loss(model: nn.Module, kind: str = "layer") -> Tensor:
    """The load-balancing loss of this rank's tokens, summed over the passes since the last call.

    "layer" is the mean over the layers of E * sum(f * P), where f is the fraction of assignments
    that an expert gets and P is its mean probability. It is 1 when balanced. "first_choice" counts
    only each token's best expert. "pooled" takes all layers' tokens together, as transformers does,
    and is top_k when balanced.
    """
    checked_choice("kind", kind, BALANCE_KINDS)
    layers = _unread_passes(model, "balance")
    if kind == "pooled":
        pools = [[record for record in same_pass if record] for same_pass in zip_longest(*layers)]
    else:
        pools = [[record] for records in layers for record in records]
    terms = []
    for pool in pools:
        weights = _balance_weights(kind, pool) / (1 if kind == "pooled" else len(layers))
        terms += [(record, weights) for record in pool]
    return _loss(terms, slice(-1))


@uncompiled
def z_loss(model: nn.Module) -> Tensor:
    """The router z-loss of this rank's tokens, summed over the passes since the last call.

    For one pass it is the mean of logsumexp(logits)^2 over the layers and tokens.
    """
    layers = _unread_passes(model, "z")
    passes = (record for records in layers for record in records)
    terms = [(record, empty(1).fill_(1 / max(record.tokens, 1) / len(layers))) for record in passes]
    return _loss(terms, slice(-1, None))


@torch.no_grad()
def update_selection_biases(model: nn.Module, rate: float = 1e-3) -> None:
    """Loss-free load balancing. Collective; call it once per step.

    An expert's bias rises by `rate` if its load over all ranks since the last call is below the
    mean, and falls by `rate` if it is above.
    """
    rate = checked_float("rate", rate, minimum=0)
    biases = {
        layer: bias for layer in _layers(model) if (bias := layer._selection_bias()) is not None
    }
    if not biases:
        raise ValueError("no layer has a selection bias; make them with selection_bias=True")
    sizes = [layer.num_experts for layer in biases]
    loads = torch.zeros(sum(sizes), dtype=torch.int64, device=HOST)
    for layer, load in zip(biases, loads.split(sizes), strict=True):
        if layer._aux_losses.expert_loads is not None:
            load.copy_(layer._aux_losses.expert_loads)
        layer._aux_losses.expert_loads = None
    communicator_of(ShardingInfo(model).mesh).all_reduce_(loads)
    for bias, load in zip(biases.values(), loads.split(sizes), strict=True):
        values = as_fp32("the selection bias", bias, (len(load),), bias.device).to(HOST)
        library.moiety_py_update_expert_bias(
            cpu_handle(), values.data_ptr(), load.data_ptr(), len(load), rate
        )
        bias.copy_(values)

"""Detects overflow and unequal scaling among the shards of an expert gradient.

Shards differ between ranks, so they cannot be compared as replicas are. Instead, both checks use
each shard's minimum and maximum, which are recorded after the gradient all-reduce.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moiety.torch._collectives import Communicator, staged


class _Snapshot(NamedTuple):
    gradient: "weakref.ref[Tensor]"
    version: int
    extremes: Tensor


_snapshots: Any = WeakIdKeyDictionary()  # by parameter


def _extremes(gradients: Sequence[Tensor]) -> Tensor:
    """The minimum and maximum of each gradient, as [gradients, 2] on the host."""
    each = [torch.stack(g.aminmax()) if g.numel() else g.new_zeros(2) for g in gradients]
    return staged(torch.stack([pair.to(each[0].device, torch.float64) for pair in each]))


def propagate_overflow(
    parameters: Sequence[Tensor], ep_sizes: Sequence[int], comm: Communicator
) -> None:
    """If one rank's shard of a gradient is not finite, writes a NaN into all shards. Collective.

    GradScaler looks only at this rank's gradients, but all ranks must skip the step.
    """
    gradients = {p: p.grad for p in parameters if p.grad is not None}
    sharded = [p for p, ep in zip(parameters, ep_sizes, strict=True) if ep > 1 and p in gradients]
    if not sharded:
        return
    extremes = _extremes([gradients[parameter] for parameter in sharded])
    for parameter, pair in zip(sharded, extremes, strict=True):
        gradient = gradients[parameter]
        _snapshots[parameter] = _Snapshot(weakref.ref(gradient), gradient._version, pair)
    local_overflow = ~extremes.isfinite().all(1)
    any_overflow = comm.all_reduce_(local_overflow.int()).bool()
    still_finite = [
        gradients[sharded[i]] for i in (any_overflow & ~local_overflow).nonzero().flatten().tolist()
    ]
    if not all(gradient.numel() for gradient in still_finite):  # this rank has no expert
        still_finite = list(gradients.values())
    for gradient in still_finite:
        if gradient.numel():
            gradient[(0,) * gradient.ndim] = torch.nan


def _local_scale_factor(parameters: Sequence[Tensor], tolerance: float) -> float | None:
    """The common factor by which these gradients were scaled since the all-reduce, or None."""
    snapshots = [
        _snapshots[p] for p in parameters if p in _snapshots and _snapshots[p].gradient() is p.grad
    ]
    if not snapshots:
        return None
    before = torch.stack([snapshot.extremes for snapshot in snapshots])
    gradients = [snapshot.gradient() for snapshot in snapshots]
    is_changed = any(
        g._version != snapshot.version for g, snapshot in zip(gradients, snapshots, strict=True)
    )
    now = _extremes(gradients) if is_changed else before
    factors = (now / before)[before != 0]
    is_uniform = len(factors) > 1 and torch.allclose(factors, factors[0], tolerance, 0)
    return float(factors[0]) if is_uniform else None


def are_scaled_differently(parameters: Sequence[Tensor], comm: Communicator) -> bool:
    """Whether the ranks have scaled their gradient shards by different factors. Collective."""
    tolerance = 4 * max(torch.finfo(parameter.dtype).eps for parameter in parameters)
    factors = [
        f
        for f in comm.all_gather_object(_local_scale_factor(parameters, tolerance))
        if f is not None
    ]
    return bool(factors) and max(factors) - min(factors) > 2 * tolerance * max(map(abs, factors))

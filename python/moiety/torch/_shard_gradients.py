"""Keeping the ranks' shards of an expert gradient consistent, although no rank has a replica.

Both checks go by each shard's least and greatest value, which are noted after the averaging.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moiety.torch._ranks import Ranks, staged


class _Note(NamedTuple):
    gradient: "weakref.ref[Tensor]"
    version: int
    extremes: Tensor


_noted: Any = WeakIdKeyDictionary()  # by parameter


def _extremes(gradients: Sequence[Tensor]) -> Tensor:
    """[gradients, 2], on the host."""
    each = [torch.stack(g.aminmax()) if g.numel() else g.new_zeros(2) for g in gradients]
    return staged(torch.stack([pair.to(each[0].device, torch.float64) for pair in each]))


def spread_overflow(parameters: Sequence[Tensor], ep_sizes: Sequence[int], ranks: Ranks) -> None:
    """Collective. If one rank's shard of a gradient is not finite, all ranks' shards get a NaN.

    GradScaler and the like look only at this rank's gradients, and all ranks must skip the step.
    """
    gradients = {p: p.grad for p in parameters if p.grad is not None}
    sharded = [p for p, ep in zip(parameters, ep_sizes, strict=True) if ep > 1 and p in gradients]
    if not sharded:
        return
    extremes = _extremes([gradients[parameter] for parameter in sharded])
    for parameter, pair in zip(sharded, extremes, strict=True):
        gradient = gradients[parameter]
        _noted[parameter] = _Note(weakref.ref(gradient), gradient._version, pair)
    own = ~extremes.isfinite().all(1)
    anywhere = ranks.sum_(own.int()).bool()
    lacking = [gradients[sharded[i]] for i in (anywhere & ~own).nonzero().flatten().tolist()]
    if not all(gradient.numel() for gradient in lacking):  # this rank has no expert
        lacking = list(gradients.values())
    for gradient in lacking:
        if gradient.numel():
            gradient[(0,) * gradient.ndim] = torch.nan


def _own_factor(parameters: Sequence[Tensor], tolerance: float) -> float | None:
    """By which all these gradients have been multiplied since the averaging, if there is one."""
    notes = [_noted[p] for p in parameters if p in _noted and _noted[p].gradient() is p.grad]
    if not notes:
        return None
    before = torch.stack([note.extremes for note in notes])
    gradients = [note.gradient() for note in notes]
    is_changed = any(g._version != note.version for g, note in zip(gradients, notes, strict=True))
    now = _extremes(gradients) if is_changed else before
    factors = (now / before)[before != 0]
    is_uniform = len(factors) > 1 and torch.allclose(factors, factors[0], tolerance, 0)
    return float(factors[0]) if is_uniform else None


def are_scaled_apart(parameters: Sequence[Tensor], ranks: Ranks) -> bool:
    """Collective: whether each rank has scaled its shards by a factor of its own."""
    tolerance = 4 * max(torch.finfo(parameter.dtype).eps for parameter in parameters)
    factors = [f for f in ranks.gather(_own_factor(parameters, tolerance)) if f is not None]
    return bool(factors) and max(factors) - min(factors) > 2 * tolerance * max(map(abs, factors))

"""Finding out whether an optimizer can update a shard without the rest of its tensor.

Its name does not tell, so it takes a few steps on small stand-ins for the parameters, twice. The
second time, the elements that other ranks would hold have other values. This rank's must not move.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

UNCHECKED = "_moiety_unchecked"  # an attribute of optimizers that the step hook leaves alone
WHOLE_TENSOR_KINDS = {"LBFGS", "Adafactor", "Muon", "SparseAdam", "ZeroRedundancyOptimizer"}
_ELEMENTWISE_KINDS = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_SIDE, _STEPS = 5, 3

Maker = Callable[[list[Tensor]], Optimizer]  # makes the optimizer anew, over stand-ins


def whole_tensor_kind(kind: object) -> str | None:
    names = {base.__name__ for base in getattr(kind, "__mro__", ())}
    return min(names & WHOLE_TENSOR_KINDS, default=None)


def _fresh_state(state: dict[str, Any], parameter: Tensor, stand_in: Tensor) -> dict[str, Any]:
    """Some optimizers fill their state when they are made, and cannot step without it."""
    arrays = {key for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
    if any(state[key].shape != parameter.shape for key in arrays):
        return {}
    return {
        key: torch.full_like(stand_in, 0.5, dtype=v.dtype) if key in arrays else copy.deepcopy(v)
        for key, v in state.items()
    }


def copier_of(optimizer: Optimizer) -> Maker:
    """For an optimizer whose constructor's arguments are not known."""

    def make(stand_ins: list[Tensor]) -> Optimizer:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        pairs = list(zip(parameters, stand_ins, strict=True))
        clone = object.__new__(type(optimizer))
        # A scheduler sets `step` on the instance, to a function that calls the original.
        kept = {k: v for k, v in vars(optimizer).items() if k not in ("state", "step")}
        kept |= {key: {} for key in kept if key.startswith("_optimizer_") and key.endswith("hooks")}
        replacements = {id(optimizer): clone, **{id(old): new for old, new in pairs}}
        vars(clone).update(copy.deepcopy(kept, replacements))
        clone.state = defaultdict(dict)
        for old, new in pairs:
            if state := _fresh_state(optimizer.state.get(old, {}), old, new):
                clone.state[new] = state
        return clone

    return make


def _after_steps(
    make: Maker, parameters: Sequence[Tensor], disturbed: list[Tensor], flat: bool = False
) -> Tensor:
    """All the stand-ins' elements. Those that are `disturbed` have other values and gradients."""
    usual, other = (torch.Generator().manual_seed(seed) for seed in (0, 1))

    def draw(parameter: Tensor, where: Tensor, size: float, other_size: float) -> Tensor:
        a, b = (torch.randn(where.shape, generator=g, device="cpu") for g in (usual, other))
        values = torch.where(where, other_size * b, size * a)
        values = values.flatten() if flat and values.ndim else values
        return values if parameter.is_meta else values.to(parameter.device)

    pairs = list(zip(parameters, disturbed, strict=True))
    stand_ins: list[Tensor] = [nn.Parameter(draw(*pair, 0.1, 10)) for pair in pairs]
    with torch.random.fork_rng({p.device for p in parameters if p.is_cuda}):
        optimizer = make(stand_ins)
        setattr(optimizer, UNCHECKED, True)
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), float | int | Tensor) and group["lr"] < 0.01:
                group["lr"] = 0.01  # it may be 0 at the start of a warm-up
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        needs_closure = closure is not None and closure.default is closure.empty
        keywords: dict[str, Any] = {"closure": lambda: torch.ones(())} if needs_closure else {}
        for step in range(_STEPS):
            for stand_in, pair in zip(stand_ins, pairs, strict=True):
                stand_in.grad = draw(*pair, 0.01, 100**step)
            optimizer.step(**keywords)
    return torch.cat([stand_in.detach().flatten().cpu() for stand_in in stand_ins])


def _on_other_ranks(parameter: Tensor, is_cut: bool, by_expert: bool) -> Tensor:
    """For each element of the parameter's stand-in."""
    shape = (_SIDE,) * parameter.ndim
    numbers = torch.arange(_SIDE**parameter.ndim, device="cpu").view(shape)
    return is_cut & (numbers >= numbers.numel() // _SIDE if by_expert else numbers % 2 == 1)


def why_not_shardable(
    optimizer: Optimizer,
    make: Maker,
    parameters: Sequence[Tensor],
    are_cut: Sequence[bool],
    by_expert: bool,
) -> str | None:
    """A sentence, or None if the optimizer gives shards the update that whole tensors would get.

    A shard is some whole experts or, without `by_expert`, a flat run of elements.
    """
    name, unit = type(optimizer).__name__, "expert" if by_expert else "element"
    if type(optimizer) in _ELEMENTWISE_KINDS or not any(are_cut):
        return None
    mixes = f"{name} does not treat each {unit} by itself"
    if whole_tensor_kind(type(optimizer)):
        return mixes
    others = [_on_other_ranks(*pair, by_expert) for pair in zip(parameters, are_cut, strict=True)]
    nowhere = [torch.zeros_like(where) for where in others]
    own = ~torch.cat([where.flatten() for where in others])
    try:
        whole = _after_steps(make, parameters, nowhere)
        shards = _after_steps(make, parameters, others, flat=not by_expert)
    except Exception as problem:
        return f"{name} cannot be shown to treat each {unit} by itself ({problem!r} in a trial)"
    return None if torch.allclose(whole[own], shards[own], 1e-6, 1e-9, equal_nan=True) else mixes

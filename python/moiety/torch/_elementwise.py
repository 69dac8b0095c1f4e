"""Tests whether an optimizer can update a shard without the rest of its tensor.

The optimizer takes a few steps on small probe tensors, twice. The second time, the elements that
other ranks would hold have different values. The result for this rank's elements must not change.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

SKIP_CHECKS = "_moiety_unchecked"  # the step pre-hook skips optimizers with this attribute
_NON_ELEMENTWISE_NAMES = {"LBFGS", "Adafactor", "Muon", "SparseAdam", "ZeroRedundancyOptimizer"}
_ELEMENTWISE_KINDS = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_PROBE_SIZE, _PROBE_STEPS = 5, 3

OptimizerFactory = Callable[[list[Tensor]], Optimizer]  # builds a new optimizer over probe tensors


def non_elementwise_name(kind: object) -> str | None:
    names = {base.__name__ for base in getattr(kind, "__mro__", ())}
    return min(names & _NON_ELEMENTWISE_NAMES, default=None)


def _fresh_state(state: dict[str, Any], parameter: Tensor, probe: Tensor) -> dict[str, Any]:
    """The initial state of a probe, for an optimizer that creates its state in __init__."""
    per_element = {key for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
    if any(state[key].shape != parameter.shape for key in per_element):
        return {}
    return {
        key: torch.full_like(probe, 0.5, dtype=v.dtype) if key in per_element else copy.deepcopy(v)
        for key, v in state.items()
    }


def cloning_factory(optimizer: Optimizer) -> OptimizerFactory:
    """A factory that clones `optimizer`, for when its constructor's arguments are not known."""

    def make(probes: list[Tensor]) -> Optimizer:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        pairs = list(zip(parameters, probes, strict=True))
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
    make: OptimizerFactory,
    parameters: Sequence[Tensor],
    perturbed: list[Tensor],
    flat: bool = False,
) -> Tensor:
    """Steps an optimizer over probes, and returns all their elements.

    Where `perturbed` is true, the elements get different values and gradients.
    """
    usual, other = (torch.Generator().manual_seed(seed) for seed in (0, 1))

    def draw(parameter: Tensor, where: Tensor, size: float, other_size: float) -> Tensor:
        a, b = (torch.randn(where.shape, generator=g, device="cpu") for g in (usual, other))
        values = torch.where(where, other_size * b, size * a)
        values = values.flatten() if flat and values.ndim else values
        return values if parameter.is_meta else values.to(parameter.device)

    pairs = list(zip(parameters, perturbed, strict=True))
    probes: list[Tensor] = [nn.Parameter(draw(*pair, 0.1, 10)) for pair in pairs]
    with torch.random.fork_rng({p.device for p in parameters if p.is_cuda}):
        optimizer = make(probes)
        setattr(optimizer, SKIP_CHECKS, True)
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), float | int | Tensor) and group["lr"] < 0.01:
                group["lr"] = 0.01  # it may be 0 at the start of a warm-up
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        needs_closure = closure is not None and closure.default is closure.empty
        keywords: dict[str, Any] = {"closure": lambda: torch.ones(())} if needs_closure else {}
        for step in range(_PROBE_STEPS):
            for probe, pair in zip(probes, pairs, strict=True):
                probe.grad = draw(*pair, 0.01, 100**step)
            optimizer.step(**keywords)
    return torch.cat([probe.detach().flatten().cpu() for probe in probes])


def _on_other_ranks(parameter: Tensor, is_sharded: bool, by_expert: bool) -> Tensor:
    """A mask of the elements of the parameter's probe that count as other ranks'."""
    shape = (_PROBE_SIZE,) * parameter.ndim
    numbers = torch.arange(_PROBE_SIZE**parameter.ndim, device="cpu").view(shape)
    return is_sharded & (
        numbers >= numbers.numel() // _PROBE_SIZE if by_expert else numbers % 2 == 1
    )


def why_not_shardable(
    optimizer: Optimizer,
    make: OptimizerFactory,
    parameters: Sequence[Tensor],
    are_sharded: Sequence[bool],
    by_expert: bool,
) -> str | None:
    """Says why a shard's update would differ from its update in the full tensor, or returns None.

    With `by_expert` a shard is a range of experts, and otherwise a flat range of elements.
    """
    name, unit = type(optimizer).__name__, "expert" if by_expert else "element"
    if type(optimizer) in _ELEMENTWISE_KINDS or not any(are_sharded):
        return None
    reason = f"{name} does not update each {unit} independently"
    if non_elementwise_name(type(optimizer)):
        return reason
    others = [
        _on_other_ranks(*pair, by_expert) for pair in zip(parameters, are_sharded, strict=True)
    ]
    nowhere = [torch.zeros_like(where) for where in others]
    local = ~torch.cat([where.flatten() for where in others])
    try:
        unsharded = _after_steps(make, parameters, nowhere)
        shards = _after_steps(make, parameters, others, flat=not by_expert)
    except Exception as error:
        return f"{name} raised {error!r} in a test of whether it updates each {unit} independently"
    return (
        None
        if torch.allclose(unsharded[local], shards[local], 1e-6, 1e-9, equal_nan=True)
        else reason
    )

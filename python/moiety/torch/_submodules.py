"""Reads the weights of the submodules that the C library computes in their place.

C takes the router's and the experts' weights, and never runs their `forward`. Anything that only
changes those weights is supported: parametrizations, pruning, weight_norm, and PEFT's
target_parameters and modules_to_save. LoRA on the experts' matrices is read as its factors.
Anything else that would change or observe them is refused.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from moiety.torch._lora import Factors, active_factors, is_per_expert
from moiety.torch._weights import Experts

Tensors = dict[str, Any]  # a module's tensors by attribute name, with None for a missing one

_ROUTER_TENSORS = ("weight", "bias", "anchors", "temperature")
_WEIGHT_HOOKS = (prune.BasePruningMethod, WeightNorm, SpectralNorm)
# The parametrizations that _acts_per_expert has accepted.
_per_expert: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class UnsupportedModule(NotImplementedError, TypeError):
    """A submodule has a type or a hook that the C library would silently ignore."""


def _peft_kind(module: nn.Module) -> str | None:
    is_wrapper = type(module).__module__.startswith(("peft.", "moiety.torch._peft_wrappers"))
    return type(module).__name__ if is_wrapper else None


def peft_chain(module: Any) -> list[nn.Module]:
    """The module and, if it is a PEFT wrapper, the nested modules that its forward calls."""
    kind = _peft_kind(module)
    if kind == "ParamWrapper":
        return [module, *peft_chain(module.base_layer)]
    if kind == "ModulesToSaveWrapper":
        names = [] if module.disable_adapters else module.active_adapters
        copies = [module.modules_to_save[name] for name in names if name in module.modules_to_save]
        return [module, *peft_chain(copies[0] if copies else module.original_module)]
    return [module]


def require_kind(name: str, module: nn.Module, kinds: Sequence[type[nn.Module]]) -> None:
    """Requires the unmodified `forward` of one of `kinds`, since that is what C computes."""
    fits = any(isinstance(module, kind) and type(module).forward is kind.forward for kind in kinds)
    if not fits or "forward" in vars(module):
        raise UnsupportedModule(
            f"{name} is a {type(module).__name__} of {type(module).__module__} with a forward of "
            "its own, but moiety only reads the weights of a plain "
            f"{kinds[0].__name__} there; put one back, and change its weights "
            "with torch.nn.utils.parametrize or, in an MoE layer, with PEFT's target_parameters"
        )


def _has_forward_hooks(module: nn.Module) -> bool:
    """Whether the module has forward hooks, other than those that compute its weights."""
    before = module._forward_pre_hooks.values()
    return bool(module._forward_hooks) or not all(isinstance(h, _WEIGHT_HOOKS) for h in before)


def refuse_hooks(name: str, module: nn.Module, forward_hooks_run: bool = False) -> None:
    backward = module._backward_hooks or module._backward_pre_hooks
    if backward or (not forward_hooks_run and _has_forward_hooks(module)):
        raise UnsupportedModule(
            f"{name} has a {'backward' if backward else 'forward'} hook, which would never run: "
            "moiety computes the whole layer from its weights; register the hook on the layer "
            f"around {name}, or on a parameter"
        )


def _is_unwrapped(chain: list[nn.Module]) -> bool:
    return len(chain) == 1 and not (chain[0]._forward_hooks or chain[0]._forward_pre_hooks)


def _as_list(output: Any) -> list[Any]:
    return list(output) if isinstance(output, tuple | list) else [output]


def _is_unmodified(tensor: Tensor, before: Tensor) -> bool:
    if tensor._backward_hooks or tensor.retains_grad:  # these would see only part of the gradient
        return False
    return tensor.shape == before.shape and torch.allclose(tensor, before, 0, 0, equal_nan=True)


def router_tensors(
    name: str,
    module: nn.Module,
    kinds: Sequence[type[nn.Module]],
    dim: int,
    router_input: Callable[[], Tensor] | None,
    arguments: tuple[Any, ...] = (),
) -> Tensors:
    """Returns the router's weights. If it has forward hooks, it also runs on `router_input()`.

    `router_input` is None where only C has the input, and forward hooks are then refused.
    `arguments` are those that the router takes after its input.
    """
    chain = peft_chain(module)
    router = chain[-1]
    require_kind(name, router, kinds)
    for part in chain:
        refuse_hooks(name, part, forward_hooks_run=router_input is not None)

    def read() -> Tensors:
        return {key: getattr(router, key, None) for key in _ROUTER_TENSORS}

    if _is_unwrapped(chain):
        return read()
    if router_input is not None and any(map(_has_forward_hooks, chain)):
        rows = router_input()
    else:
        rows = next(router.parameters()).new_zeros(1, dim)
    given, seen = rows.clone(), []

    def record(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if list(map(id, inputs)) == list(map(id, (given, *arguments))):
            seen.append((read(), _as_list(output), [t.detach().clone() for t in _as_list(output)]))

    with router.register_forward_hook(record, prepend=True):
        returned = _as_list(module(given, *arguments))
    if len(seen) == 1:
        tensors, produced, values = seen[0]
        is_same = list(map(id, returned)) == list(map(id, produced))
        if is_same and all(map(_is_unmodified, (given, *produced), (rows, *values))):
            return tensors
    raise UnsupportedModule(
        f"a hook on {name} changes the router's input or output, or hooks its gradient, but moiety "
        "routes from the weights alone; let the hook only read, and change the routing through "
        "the weights, the selection bias or the layer's attributes"
    )


@torch.no_grad()
def _acts_per_expert(function: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether a parametrization gives each expert the same values in a shard as unsharded."""
    if isinstance(function, parametrizations._WeightNorm):
        return function.dim == 0
    if function.state_dict():
        return False
    if function not in _per_expert:
        sample = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
        with torch.random.fork_rng([]):
            if not torch.allclose(function(sample)[1:2], function(sample[1:2]), equal_nan=True):
                return False
        _per_expert.add(function)
    return True


def refuse_over_shards(experts: Experts) -> None:
    """Refuses weight changes whose tensors would differ by rank, but count as replicas."""
    what = "pruning or a weight hook" if experts._forward_pre_hooks else None
    for key, functions in getattr(experts, "parametrizations", {}).items():
        if not all(_acts_per_expert(function, experts.shapes[key]) for function in functions):
            what = "a parametrization that has tensors of its own, or mixes experts,"
    if what:
        raise UnsupportedModule(
            f"{what} cannot act on experts that are sharded over ep={experts.ep} ranks; use a mesh "
            "with ep=1, or apply it to the router or attention alone"
        )


def experts_tensors(module: nn.Module) -> tuple[Tensors, dict[str, Factors]]:
    """Returns the experts' weights, and the LoRA factors of each weight that has any."""
    chain = peft_chain(module)
    experts = chain[-1]
    require_kind("experts", experts, [Experts])
    assert isinstance(experts, Experts)
    for part in chain:
        refuse_hooks("experts", part)
    if experts.ep > 1:
        refuse_over_shards(experts)
    wrappers: list[Any] = [part for part in chain if _peft_kind(part) == "ParamWrapper"]
    if not all(map(is_per_expert, wrappers)):
        return module(None), {}
    factors = {w.parameter_name: found for w in wrappers if (found := active_factors(w))}
    return experts.forward() if _is_unwrapped([experts]) else experts(None), factors

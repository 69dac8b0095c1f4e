"""Tracks parameters that are used on a mesh without `parallelize`.

An optimizer over them is checked like one over sharded experts. That catches adapters and heads
that train around frozen experts without `parallelize`, and does not affect models with no mesh.
"""

import inspect
from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from moiety.torch._mesh import Mesh

NOT_PARALLELIZED = (
    "the model is not parallelized, so its gradients are not averaged over the ranks; call "
    "moiety.torch.parallelize(model, mesh), on a module that holds every trainable parameter"
)

_meshes: Any = WeakIdKeyDictionary()  # by module or parameter


def register_mesh(owners: Iterable[nn.Module | Tensor], mesh: Mesh) -> None:
    """Records that the owners are used on `mesh`. A module stands for all its parameters."""
    for owner in owners:
        _meshes[owner] = mesh


def registered_mesh(parameters: Iterable[Tensor]) -> Mesh | None:
    ids = set(map(id, parameters))
    for owner, mesh in list(_meshes.items()):
        if any(
            id(p) in ids for p in ([owner] if isinstance(owner, Tensor) else owner.parameters())
        ):
            return cast(Mesh, mesh)
    return None


def calling_modules() -> list[nn.Module]:
    """The modules whose `forward` is on the call stack. A module has no link to its parents."""
    modules, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "forward":
            modules.append(frame.f_locals.get("self"))
    return [module for module in modules if isinstance(module, nn.Module)]


def upstream_parameters(x: Tensor) -> list[Tensor]:
    """The parameters that a backward pass from `x` would reach."""
    stack: list[Any] = [x.grad_fn] if x.grad_fn else []
    seen = set(stack)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                stack.append(node)
    leaves = (getattr(node, "variable", None) for node in seen)
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]

"""Parameters that belong with a mesh, although `parallelize` has not been told of them.

An optimizer over them is checked like one over sharded experts. That finds adapters which train
without `parallelize` around frozen experts, and leaves alone models that have no mesh.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from moiety.torch._mesh import Mesh

NOT_PARALLELIZED = (
    "the model is not parallelized, so its gradients are not averaged over the ranks; call "
    "moiety.torch.parallelize(model, mesh), on a module that holds all that trains"
)

noted_meshes: Any = WeakIdKeyDictionary()  # by parameter


def note_mesh(parameters: Iterable[Tensor], mesh: Mesh) -> None:
    for parameter in parameters:
        noted_meshes[parameter] = mesh


def parameters_behind(x: Tensor) -> list[Tensor]:
    """Those that a backward pass from `x` would reach."""
    waiting: list[Any] = [x.grad_fn] if x.grad_fn else []
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    leaves = (getattr(node, "variable", None) for node in seen)
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]

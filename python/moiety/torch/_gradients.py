"""Gradients that are those of one process: their averaging, and their norm."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad

from moiety.torch._mesh import Mesh, checked_mesh, ranks_of
from moiety.torch._names import Model, unwrapped
from moiety.torch._placement import Survey
from moiety.torch._ranks import STAGING
from moiety.torch._sync import ATTRIBUTE, Synchroniser, live_synchronisers, refuse_fsdp


def parallelize(model: Model, mesh: Mesh | None) -> Model:
    """Makes the model's gradients those of the mean of the ranks' losses. Collective.

    It returns the same model, which now also has `no_sync()`. Every rank takes the first replica's
    parameters and buffers.
    """
    mesh, given, model = checked_mesh(mesh), model, unwrapped(model)
    survey = Survey(model)
    refuse_fsdp(survey.parameters)
    if mesh is None and survey.mesh and survey.mesh.size > 1:
        raise ValueError(f"mesh is None, but the model is on {survey.mesh!r}; pass that")
    own = vars(model).get(ATTRIBUTE)
    if any(other is not own for other in survey.synchronisers):
        raise ValueError("a part of the model is parallelized already; do it once, for the whole")
    ranks = ranks_of(mesh)
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    ranks.require_same([survey.describe(*item) for item in tensors.items()], "their models")
    if ranks.size > 1:
        for tensor in tensors.values():
            if not tensor.is_meta:
                ranks.broadcast_(tensor, survey.placement(tensor).ep)
    if own:
        own.leave(model)
    Synchroniser(model, mesh)
    if survey.mesh and survey.mesh.ep > 1:
        _extend_pytorchs_clipping()
    return given


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module | Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
) -> Tensor:
    """Scales the gradients down to `max_norm`, and returns the norm that they had. Collective.

    That is the whole model's norm, in which each expert and each other weight counts once.
    """
    if not float(max_norm) >= 0 or not float(norm_type) > 0:
        raise ValueError(f"max_norm is {max_norm} and norm_type {norm_type}; use positive numbers")
    survey = Survey([model] if isinstance(model, Tensor) else model)
    refuse_fsdp(survey.parameters)
    total = _whole_norm(survey, float(norm_type))
    factor = float(max_norm) / (float(total) + 1e-6)
    if factor < 1 or math.isnan(total):
        for parameter in survey.parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
    return total.float()


def _whole_norm(survey: Survey, order: float) -> Tensor:
    """Collective. Each rank measures a share of the gradients that it has in common with others."""
    ranks = ranks_of(survey.mesh)
    norms = [torch.zeros((), dtype=torch.float64, device=STAGING)]
    for index, parameter in enumerate(survey.parameters):
        replicas = ranks.replicas(survey.placement(parameter).ep)
        is_mine = replicas[index % len(replicas)] == ranks.rank
        if is_mine and parameter.grad is not None and parameter.numel():
            norms.append(_norm(parameter.grad, order))
    norms = [norm.to(norms[-1].device) for norm in norms]  # so that the host waits only once
    by_rank = torch.zeros(ranks.size, dtype=torch.float64, device=STAGING)
    by_rank[ranks.rank] = torch.linalg.vector_norm(torch.stack(norms), order)
    total: Tensor = torch.linalg.vector_norm(ranks.sum_(by_rank), order)
    return total


def _extend_pytorchs_clipping() -> None:
    """PyTorch's clip_grad_norm_ would measure only this rank's experts, and it takes no hook.

    The function that it calls for the norm is replaced, so it does not matter how it was imported.
    """
    local_norm = getattr(clip_grad, "_get_total_norm", None)
    if local_norm is not None and getattr(local_norm, "func", None) is not _norm_for_pytorch:
        vars(clip_grad)["_get_total_norm"] = partial(_norm_for_pytorch, local_norm)


@torch.no_grad()
def _norm_for_pytorch(
    local_norm: Callable[..., Tensor],
    gradients: list[Tensor],
    norm_type: float = 2.0,
    *options: Any,
    **named: Any,
) -> Tensor:
    """Collective if some of the gradients are those of sharded experts. Otherwise PyTorch's own."""
    owners = {id(p.grad): p for sync in list(live_synchronisers) for p in sync.parameters}
    gradients = [gradients] if isinstance(gradients, Tensor) else list(gradients)
    survey = Survey(owners[id(gradient)] for gradient in gradients if id(gradient) in owners)
    if any(survey.placement(parameter).ep > 1 for parameter in survey.parameters):
        total = _whole_norm(survey, float(norm_type)).to(gradients[0].device, torch.float32)
        gradients = [total, *(gradient for gradient in gradients if id(gradient) not in owners)]
    return local_norm(gradients, norm_type, *options, **named)


def _norm(gradient: Tensor, order: float) -> Tensor:
    """In float64, which pieces keep in the cache: a long float32 sum depends on where it is cut."""
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    dtype = torch.promote_types(values.dtype, torch.float64)
    flat = values.reshape(-1)
    pieces = [
        torch.linalg.vector_norm(piece, order, dtype=dtype)
        for piece in flat.split(1 << 16 if flat.is_cpu else 1 << 24)
    ]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(pieces), order)
    return norm

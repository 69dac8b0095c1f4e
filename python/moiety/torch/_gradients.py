"""mt.parallelize and mt.clip_grad_norm_, which give the gradients that one process would have."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad

from moiety.torch._collectives import STAGING_DEVICE
from moiety.torch._grad_sync import SYNC_ATTRIBUTE, GradientSync, live_gradient_syncs, refuse_fsdp
from moiety.torch._mesh import Mesh, checked_mesh, communicator_of
from moiety.torch._names import Model, unwrapped
from moiety.torch._placement import ShardingInfo


def parallelize(model: Model, mesh: Mesh | None, *, overlap: bool = True) -> Model:
    """Makes the model's gradients those of the mean of the ranks' losses. Collective.

    Returns the same model, which now also has `no_sync()`. Parameters and buffers are broadcast
    from the first replica. `overlap=False` reduces the gradients only after the backward pass,
    which needs no copy of them.
    """
    mesh, given, model = checked_mesh(mesh), model, unwrapped(model)
    sharding = ShardingInfo(model)
    refuse_fsdp(sharding.parameters)
    if mesh is None and sharding.mesh and sharding.mesh.size > 1:
        raise ValueError(f"mesh is None, but the model is on {sharding.mesh!r}; pass that")
    existing = vars(model).get(SYNC_ATTRIBUTE)
    if any(other is not existing for other in sharding.gradient_syncs):
        raise ValueError(
            "a part of the model is parallelized already; call parallelize once, on the whole model"
        )
    comm = communicator_of(mesh)
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    comm.require_same([sharding.describe(*item) for item in tensors.items()], "their models")
    if comm.size > 1:
        for tensor in tensors.values():
            if not tensor.is_meta:
                comm.broadcast_(tensor, sharding.placement(tensor).ep)
    if existing:
        existing.remove_from(model)
    GradientSync(model, mesh, overlap)
    if sharding.mesh and sharding.mesh.ep > 1:
        _patch_torch_clip_grad_norm()
    return given


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module | Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
) -> Tensor:
    """Clips the gradients' global norm to `max_norm`, and returns the norm before. Collective.

    The norm covers all ranks' experts, and counts each replicated weight once.
    """
    if not float(max_norm) >= 0 or not float(norm_type) > 0:
        raise ValueError(f"max_norm is {max_norm} and norm_type {norm_type}; use positive numbers")
    sharding = ShardingInfo([model] if isinstance(model, Tensor) else model)
    refuse_fsdp(sharding.parameters)
    total = _global_norm(sharding, float(norm_type))
    factor = float(max_norm) / (float(total) + 1e-6)
    if factor < 1 or math.isnan(total):
        for parameter in sharding.parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
    return total.float()


def _global_norm(sharding: ShardingInfo, order: float) -> Tensor:
    """The gradient norm over all ranks, to which each tensor's replicas add once. Collective."""
    comm = communicator_of(sharding.mesh)
    norms = [torch.zeros((), dtype=torch.float64, device=STAGING_DEVICE)]
    for index, parameter in enumerate(sharding.parameters):
        replica_group = comm.replica_group(sharding.placement(parameter).ep)
        is_mine = replica_group[index % len(replica_group)] == comm.rank
        if is_mine and parameter.grad is not None and parameter.numel():
            norms.append(_norm(parameter.grad, order))
    norms = [norm.to(norms[-1].device) for norm in norms]  # so that the host waits only once
    by_rank = torch.zeros(comm.size, dtype=torch.float64, device=STAGING_DEVICE)
    by_rank[comm.rank] = torch.linalg.vector_norm(torch.stack(norms), order)
    total: Tensor = torch.linalg.vector_norm(comm.all_reduce_(by_rank), order)
    return total


def _patch_torch_clip_grad_norm() -> None:
    """Makes PyTorch's clip_grad_norm_ count all ranks' experts, and not only the local ones.

    That function has no hook. The helper that it calls for the norm is replaced, which works
    however the user imported it.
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
    **keywords: Any,
) -> Tensor:
    """PyTorch's norm, made global and collective if a gradient belongs to sharded experts."""
    owners = {id(p.grad): p for sync in list(live_gradient_syncs) for p in sync.parameters}
    gradients = [gradients] if isinstance(gradients, Tensor) else list(gradients)
    sharding = ShardingInfo(
        owners[id(gradient)] for gradient in gradients if id(gradient) in owners
    )
    if any(sharding.placement(parameter).ep > 1 for parameter in sharding.parameters):
        total = _global_norm(sharding, float(norm_type)).to(gradients[0].device, torch.float32)
        gradients = [total, *(gradient for gradient in gradients if id(gradient) not in owners)]
    return local_norm(gradients, norm_type, *options, **keywords)


def _norm(gradient: Tensor, order: float) -> Tensor:
    """The norm in float64, since a long float32 sum would depend on the sharding.

    The conversion goes in chunks, so that it stays in the cache.
    """
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    dtype = torch.promote_types(values.dtype, torch.float64)
    flat = values.reshape(-1)
    chunk_norms = [
        torch.linalg.vector_norm(chunk, order, dtype=dtype)
        for chunk in flat.split(1 << 16 if flat.is_cpu else 1 << 24)
    ]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(chunk_norms), order)
    return norm

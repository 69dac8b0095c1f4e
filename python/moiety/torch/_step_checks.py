"""The checks that run before an optimizer updates a model on several ranks.

PyTorch calls this module's step pre-hook for every optimizer. The hook skips optimizers whose
parameters are on no mesh, and raises before anything is changed.
"""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moiety.torch._collectives import STAGING_DEVICE, Communicator
from moiety.torch._elementwise import SKIP_CHECKS, cloning_factory, why_not_shardable
from moiety.torch._grad_sync import is_parallelized, name_of, reinstall_stale_hooks
from moiety.torch._mesh import communicator_of
from moiety.torch._placement import ShardingInfo
from moiety.torch._replicas import first_drifted, is_sharded_by_fsdp
from moiety.torch._shard_gradients import are_scaled_differently
from moiety.torch._tensors import uncompiled
from moiety.torch._unparallelized import NOT_PARALLELIZED, registered_mesh

# A key in a plain optimizer's groups, and so in its state dict. It names the expert shard that the
# state belongs to.
SHARD_OPTION = "moiety_shard"


@dataclass
class _CheckState:
    steps: int = 0
    probed_shards: tuple[int, ...] = ()  # the indices of the sharded parameters at the last probe


_check_states: "weakref.WeakKeyDictionary[Optimizer, _CheckState]" = weakref.WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters, in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _require_same_gradients(sharding: ShardingInfo, comm: Communicator, step: int) -> None:
    parameters = [p for p in sharding.parameters if not is_sharded_by_fsdp(p)]
    gradients = [(p.grad, sharding.placement(p).ep) for p in parameters]
    index = first_drifted(gradients, comm, step)
    if index is None:
        return
    parameter = parameters[index] if index < len(parameters) else None
    if parameter is None or not is_parallelized(parameter):
        raise ValueError(
            f"the ranks have different gradients for {name_of(parameter)}, so its replicas would "
            f"drift apart: {NOT_PARALLELIZED}"
        )
    raise ValueError(
        f"the ranks have different gradients for {name_of(parameter)}, so its replicas would drift "
        "apart. Clip with moiety.torch.clip_grad_norm_, since a norm of this rank's gradients "
        "lacks the other ranks' experts; run the last backward pass outside no_sync(); and call "
        "parallelize after the last parameter is added"
    )


def _require_same_scale(sharding: ShardingInfo, comm: Communicator) -> None:
    shards = [p for p in sharding.parameters if p.grad is not None and sharding.placement(p).ep > 1]
    if shards and are_scaled_differently(shards, comm):
        raise ValueError(
            "the ranks have scaled their experts' gradients by different factors. Clip with "
            "moiety.torch.clip_grad_norm_, since a norm of this rank's gradients lacks the other "
            "ranks' experts"
        )


def _require_shardable(
    inner: Optimizer,
    shards: Collection[Tensor],
    sharding: ShardingInfo,
    comm: Communicator,
    check_state: _CheckState,
) -> None:
    are_sharded = [
        p.requires_grad and (p in shards or sharding.placement(p).ep > 1)
        for p in sharding.parameters
    ]
    sharded_indices = tuple(index for index, is_sharded in enumerate(are_sharded) if is_sharded)
    if sharded_indices == check_state.probed_shards:
        return
    # A norm along the rows of an interleaved tensor would mix its experts.
    by_expert = not shards and not any(
        sharding.placement(p).interleaved for p in sharding.parameters
    )
    with comm.failing_together():
        reason = why_not_shardable(
            inner, cloning_factory(inner), sharding.parameters, are_sharded, by_expert
        )
        if reason:
            name = name_of(sharding.parameters[sharded_indices[0]])
            raise ValueError(
                f"{reason}, and a rank has only a shard of {name}; use "
                "an elementwise optimizer, such as AdamW or SGD, for sharded tensors, or a mesh "
                "with ep=1 and no ShardedOptimizer"
            )
    check_state.probed_shards = sharded_indices


def _require_local_state(optimizer: Optimizer, sharding: ShardingInfo, comm: Communicator) -> None:
    """Rejects the state of another rank's experts, which PyTorch loads because the shapes fit."""
    with comm.failing_together():
        for group in optimizer.param_groups:
            sharded = [p for p in group["params"] if sharding.placement(p).ep > 1]
            if not sharded:
                continue
            ep = sharding.placement(sharded[0]).ep
            local_shard = f"{comm.rank % ep} of {ep}"
            if group.get(SHARD_OPTION, local_shard) != local_shard and any(
                map(optimizer.state.get, sharded)
            ):
                raise ValueError(
                    f"the optimizer has loaded the state of expert shard {group[SHARD_OPTION]}, "
                    f"but this rank holds shard {local_shard}; use moiety.torch.save and load"
                )
            group[SHARD_OPTION] = local_shard


def check_optimizer(
    optimizer: Optimizer, inner: Optimizer | None = None, shards: Collection[Tensor] = ()
) -> Callable[[], Communicator] | None:
    """Checks an optimizer. Collective if its parameters are on a mesh of several ranks.

    In that case it returns a function that checks the gradients, to call once they are complete. A
    ShardedOptimizer also passes its inner optimizer, and the parameters that it shards.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    reinstall_stale_hooks()
    sharding = ShardingInfo(parameters_of(optimizer))
    mesh = sharding.mesh or registered_mesh(sharding.parameters)
    if mesh is None or mesh.size == 1:
        return None
    for p in sharding.parameters:
        if p.requires_grad and sharding.placement(p).ep > 1 and not is_parallelized(p):
            raise ValueError(f"the experts are sharded, but {NOT_PARALLELIZED}")
    comm, check_state = communicator_of(mesh), _check_states.setdefault(optimizer, _CheckState())
    _require_shardable(inner or optimizer, shards, sharding, comm, check_state)
    if inner is None and check_state.probed_shards:
        _require_local_state(optimizer, sharding, comm)

    def check_gradients() -> Communicator:
        _require_same_gradients(sharding, comm, check_state.steps)
        _require_same_scale(sharding, comm)
        check_state.steps += 1
        return comm

    return check_gradients


@uncompiled
def _before_step(optimizer: Optimizer, arguments: Any, keywords: dict[str, Any]) -> Any:
    check_gradients = None if getattr(optimizer, SKIP_CHECKS, False) else check_optimizer(optimizer)
    if check_gradients is None:
        return None
    closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
    if not callable(closure):
        check_gradients()
        return None

    def checked_closure(*given: Any, **named_arguments: Any) -> Any:
        loss = closure(*given, **named_arguments)
        comm = check_gradients()
        if not isinstance(optimizer, LBFGS):
            return loss
        # LBFGS's line search needs the mean loss, to match the averaged gradients.
        loss = torch.as_tensor(loss).detach()
        return (comm.all_reduce_(loss.to(STAGING_DEVICE, torch.float64, copy=True)) / comm.size).to(
            loss
        )

    if len(arguments) > 1:
        return (optimizer, checked_closure, *arguments[2:]), keywords
    return arguments, keywords | {"closure": checked_closure}


register_optimizer_step_pre_hook(_before_step)

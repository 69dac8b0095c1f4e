"""What is checked before any optimizer updates a model that lies on several ranks.

PyTorch calls the hook below for every optimizer. It leaves alone those whose parameters are on no
mesh, and raises before anything is changed.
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

from moiety.torch._elementwise import UNCHECKED, copier_of, why_not_shardable
from moiety.torch._mesh import ranks_of
from moiety.torch._placement import Survey
from moiety.torch._ranks import STAGING, Ranks
from moiety.torch._replicas import first_drifted, is_sharded_by_fsdp
from moiety.torch._shard_gradients import are_scaled_apart
from moiety.torch._sync import is_parallelized, name_of, renew_stale_hooks
from moiety.torch._tensors import uncompiled
from moiety.torch._unparallelized import NOT_PARALLELIZED, noted_mesh

# A key in a plain optimizer's groups, and so in its state dict: whose experts the state is of.
SHARD_OPTION = "moiety_shard"


@dataclass
class _Progress:
    steps: int = 0
    tried_with: tuple[int, ...] = ()  # the parameters that were shards when the optimizer was tried


_progress: "weakref.WeakKeyDictionary[Optimizer, _Progress]" = weakref.WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order that numbers them in a state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _require_same_gradients(survey: Survey, ranks: Ranks, step: int) -> None:
    parameters = [p for p in survey.parameters if not is_sharded_by_fsdp(p)]
    gradients = [(p.grad, survey.placement(p).ep) for p in parameters]
    index = first_drifted(gradients, ranks, step)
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


def _require_same_scale(survey: Survey, ranks: Ranks) -> None:
    shards = [p for p in survey.parameters if p.grad is not None and survey.placement(p).ep > 1]
    if shards and are_scaled_apart(shards, ranks):
        raise ValueError(
            "the ranks have scaled their experts' gradients by different factors. Clip with "
            "moiety.torch.clip_grad_norm_, since a norm of this rank's gradients lacks the other "
            "ranks' experts"
        )


def _require_shardable(
    inner: Optimizer, shards: Collection[Tensor], survey: Survey, ranks: Ranks, progress: _Progress
) -> None:
    are_cut = [
        p.requires_grad and (p in shards or survey.placement(p).ep > 1) for p in survey.parameters
    ]
    cut = tuple(index for index, is_cut in enumerate(are_cut) if is_cut)
    if cut == progress.tried_with:
        return
    with ranks.together():
        why = why_not_shardable(inner, copier_of(inner), survey.parameters, are_cut, not shards)
        if why:
            raise ValueError(
                f"{why}, and a rank has only a shard of {name_of(survey.parameters[cut[0]])}; use "
                "an elementwise optimizer, such as AdamW or SGD, for sharded tensors, or a mesh "
                "with ep=1 and no ShardedOptimizer"
            )
    progress.tried_with = cut


def _require_own_state(optimizer: Optimizer, survey: Survey, ranks: Ranks) -> None:
    """The state of another rank's experts has the right shapes, so PyTorch loads it silently."""
    with ranks.together():
        for group in optimizer.param_groups:
            sharded = [p for p in group["params"] if survey.placement(p).ep > 1]
            if not sharded:
                continue
            ep = survey.placement(sharded[0]).ep
            mine = f"{ranks.rank % ep} of {ep}"
            if group.get(SHARD_OPTION, mine) != mine and any(map(optimizer.state.get, sharded)):
                raise ValueError(
                    f"the optimizer has loaded the state of expert shard {group[SHARD_OPTION]}, "
                    f"but this rank holds shard {mine}; use moiety.torch.save and load"
                )
            group[SHARD_OPTION] = mine


def check_optimizer(
    optimizer: Optimizer, inner: Optimizer | None = None, shards: Collection[Tensor] = ()
) -> Callable[[], Ranks] | None:
    """Collective if the optimizer's parameters are on a mesh of several ranks.

    It then returns the check of the gradients, which is to be called once they are complete.
    A ShardedOptimizer also passes the optimizer inside it, and the parameters that it cuts.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    renew_stale_hooks()
    survey = Survey(parameters_of(optimizer))
    mesh = survey.mesh or noted_mesh(survey.parameters)
    if mesh is None or mesh.size == 1:
        return None
    for p in survey.parameters:
        if p.requires_grad and survey.placement(p).ep > 1 and not is_parallelized(p):
            raise ValueError(f"the experts are sharded, but {NOT_PARALLELIZED}")
    ranks, progress = ranks_of(mesh), _progress.setdefault(optimizer, _Progress())
    _require_shardable(inner or optimizer, shards, survey, ranks, progress)
    if inner is None and progress.tried_with:
        _require_own_state(optimizer, survey, ranks)

    def check_gradients() -> Ranks:
        _require_same_gradients(survey, ranks, progress.steps)
        _require_same_scale(survey, ranks)
        progress.steps += 1
        return ranks

    return check_gradients


@uncompiled
def _before_step(optimizer: Optimizer, arguments: Any, keywords: dict[str, Any]) -> Any:
    check_gradients = None if getattr(optimizer, UNCHECKED, False) else check_optimizer(optimizer)
    if check_gradients is None:
        return None
    closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
    if not callable(closure):
        check_gradients()
        return None

    def checked_closure(*given: Any, **named: Any) -> Any:
        loss = closure(*given, **named)
        ranks = check_gradients()
        if not isinstance(optimizer, LBFGS):
            return loss
        # Its line search needs the loss that the averaged gradients belong to.
        loss = torch.as_tensor(loss).detach()
        return (ranks.sum_(loss.to(STAGING, torch.float64, copy=True)) / ranks.size).to(loss)

    if len(arguments) > 1:
        return (optimizer, checked_closure, *arguments[2:]), keywords
    return arguments, keywords | {"closure": checked_closure}


register_optimizer_step_pre_hook(_before_step)

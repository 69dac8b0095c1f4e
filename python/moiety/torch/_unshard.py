"""mt.full_state_dict and mt.unshard, which gather the expert shards into a full model."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from moiety.torch._expert_shard import SHARD_KEY, ExpertShard, has_shards, is_shard_key
from moiety.torch._grad_sync import SYNC_ATTRIBUTE
from moiety.torch._mesh import communicator_of
from moiety.torch._names import Model
from moiety.torch._placement import ShardingInfo, gather_to
from moiety.torch._prediction_layers import carried_names, carried_state


def shard_bounds_by_key(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}.{SHARD_KEY}": module.shard_bounds()
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, ExpertShard) and module.ep > 1
    }


def local_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict without the shard keys. Its tensors are not detached."""
    state = model.state_dict(keep_vars=True)
    for key in shard_bounds_by_key(model):
        state.pop(key, None)
    return state


def _gather(
    shards: dict[str, Tensor], recipients: Iterable[int] | None = None
) -> dict[int, Tensor]:
    """Gathers sharded parameters. Returns the full tensors by the id of the local shard.

    They are on the recipients' host. By default, all ranks get them on the shards' devices.
    """
    sharding = ShardingInfo(shards.values())
    comm = communicator_of(sharding.mesh)
    comm.require_same([sharding.describe(*item) for item in shards.items()], "their experts")
    full_tensors, ranks = {}, list(range(comm.size) if recipients is None else recipients)
    for shard in shards.values():
        placement = sharding.placement(shard)
        if (flat := gather_to(shard, placement, comm, ranks)) is not None:
            full = flat.view(placement.shape)
            full_tensors[id(shard)] = full.to(shard.device) if recipients is None else full
    return full_tensors


def _shards(model: nn.Module) -> dict[str, Tensor]:
    sharding = ShardingInfo(model)
    return {name: p for name, p in model.named_parameters() if sharding.placement(p).ep > 1}


def _with_full_tensors(state: dict[str, Any], full_tensors: dict[int, Tensor]) -> dict[str, Any]:
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = full_tensors.get(id(value), value).detach()
    return state


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns on every rank the state dict that a single process would have. Collective."""
    return _with_full_tensors(local_state_dict(model), _gather(_shards(model)))


def gathered_state_dict(
    model: nn.Module, recipients: Iterable[int], is_wanted: Callable[[str], bool] = lambda _: True
) -> dict[str, Any] | None:
    """Like full_state_dict, but None except on the recipients, and without the unwanted shards."""
    ranks, shards, state = list(recipients), _shards(model), local_state_dict(model)
    for name in [name for name in shards if not is_wanted(name)]:
        del shards[name], state[name]
    full_tensors = _gather(shards, ranks)
    is_recipient = communicator_of(ShardingInfo(model).mesh).rank in ranks
    return _with_full_tensors(state, full_tensors) if is_recipient else None


def unshard(model: Model) -> Model:
    """Returns on every rank a copy of the model with all experts and no mesh. Collective."""
    full_tensors = _gather(_shards(model))
    replacements = {
        id(shard): nn.Parameter(full_tensors[id(shard)], shard.requires_grad)
        for shard in model.parameters()
        if id(shard) in full_tensors
    }
    full = copy.deepcopy(model, replacements)
    for module in full.modules():
        if isinstance(module, ExpertShard):
            module.mesh, module.ep_rank = None, 0
        if SYNC_ATTRIBUTE in vars(module):
            vars(module)[SYNC_ATTRIBUTE].remove_from(module)
        if isinstance(vars(module).get("save_pretrained"), partial):
            for method in ("save_pretrained", "load_adapter", "generate"):
                vars(module).pop(method, None)
            if carried_names(module):
                vars(module)["save_pretrained"] = partial(save_whole_model, module)
    return full


def save_whole_model(model: Any, *arguments: Any, **options: Any) -> None:
    """save_pretrained with the prediction layers. Sharded experts need a full state dict."""
    state = options.get("state_dict")
    if has_shards(model) and (state is None or any(map(is_shard_key, state))):
        raise RuntimeError(
            "save_pretrained would write only this rank's experts; call moiety.torch.save(folder, "
            "model) on all ranks, which writes a folder that transformers opens, or pass "
            "state_dict=moiety.torch.full_state_dict(model)"
        )
    if carried_names(model) and not getattr(model, "_hf_peft_config_loaded", False):
        options["state_dict"] = (model.state_dict() if state is None else state) | carried_state(
            model
        )
    type(model).save_pretrained(model, *arguments, **options)

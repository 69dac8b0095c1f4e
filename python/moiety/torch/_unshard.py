"""mt.full_state_dict and mt.unshard, which gather the expert shards into a full model."""

import copy
from typing import Any

from torch import Tensor, nn

from moiety.torch._grad_sync import SYNC_ATTRIBUTE
from moiety.torch._mesh import communicator_of
from moiety.torch._names import Model
from moiety.torch._placement import ShardingInfo, gather_to
from moiety.torch._weights import SHARD_KEY, Experts


def shard_bounds_by_key(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}.{SHARD_KEY}": module.shard_bounds()
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Experts) and module.ep > 1
    }


def local_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict without the shard keys. Its tensors are not detached."""
    state = model.state_dict(keep_vars=True)
    for key in shard_bounds_by_key(model):
        state.pop(key, None)
    return state


def _gather_experts(model: nn.Module) -> dict[int, Tensor]:
    """All-gathers each sharded parameter. Returns the full tensors by the id of the local shard."""
    sharding = ShardingInfo(model)
    shards = {name: p for name, p in model.named_parameters() if sharding.placement(p).ep > 1}
    comm = communicator_of(sharding.mesh if shards else None)
    comm.require_same([sharding.describe(*item) for item in shards.items()], "their experts")
    full_tensors = {}
    for shard in shards.values():
        placement = sharding.placement(shard)
        full = gather_to(shard, placement, comm, range(comm.size))
        assert full is not None
        full_tensors[id(shard)] = full.view(placement.shape).to(shard.device)
    return full_tensors


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns on every rank the state dict that a single process would have. Collective."""
    full_tensors, state = _gather_experts(model), local_state_dict(model)
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = full_tensors.get(id(value), value).detach()
    return state


def unshard(model: Model) -> Model:
    """Returns on every rank a copy of the model with all experts and no mesh. Collective."""
    full_tensors = _gather_experts(model)
    replacements = {
        id(shard): nn.Parameter(full_tensors[id(shard)], shard.requires_grad)
        for shard in model.parameters()
        if id(shard) in full_tensors
    }
    full = copy.deepcopy(model, replacements)
    for module in full.modules():
        if isinstance(module, Experts):
            module.mesh, module.ep_rank = None, 0
        if SYNC_ATTRIBUTE in vars(module):
            vars(module)[SYNC_ATTRIBUTE].remove_from(module)
        if vars(module).get("save_pretrained") is refuse_save_pretrained:
            del vars(module)["save_pretrained"]
            vars(module).pop("generate", None)
    return full


def refuse_save_pretrained(*arguments: object, **options: object) -> None:
    raise RuntimeError(
        "save_pretrained would write only this rank's experts; call moiety.torch.save(folder, "
        "model) on all ranks, which writes a folder that transformers opens"
    )

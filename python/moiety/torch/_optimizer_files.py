"""Saves and loads an optimizer's state, sharded or not, keyed by parameter names."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from moiety.torch._checks import abbreviated
from moiety.torch._collectives import Communicator
from moiety.torch._model_files import tensor_to_save
from moiety.torch._names import SavedPart, unwrapped_name
from moiety.torch._optimizer import (
    ShardedOptimizer,
    is_per_element,
    require_elementwise,
)
from moiety.torch._placement import Placement, ShardingInfo
from moiety.torch._step_checks import SHARD_OPTION, parameters_of
from moiety.torch._tensor_files import TensorFiles, TensorToSave


def _kind(optimizer: Optimizer) -> str:
    return type(optimizer._inner if isinstance(optimizer, ShardedOptimizer) else optimizer).__name__


def _names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"the optimizer is a {type(optimizer).__name__}; pass a torch one")
    known = {id(parameter): unwrapped_name(name) for name, parameter in model.named_parameters()}
    for parameter in parameters_of(optimizer):
        if id(parameter) not in known:
            raise ValueError(
                f"the optimizer has a parameter of shape {tuple(parameter.shape)} that is not in "
                "the model; pass a module that holds them all, such as a ModuleDict"
            )
    return [known[id(parameter)] for parameter in parameters_of(optimizer)]


def _placement(optimizer: Optimizer, parameter: Tensor, sharding: ShardingInfo) -> Placement:
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer._placements[parameter]
    return sharding.placement(parameter)


def _is_sharded(placement: Placement) -> bool:
    return placement.sharded or placement.ep > 1


def optimizer_items(
    model: nn.Module, optimizer: Optimizer, sharding: ShardingInfo, comm: Communicator
) -> tuple[list[TensorToSave], dict[str, Any]]:
    """Returns the per-element state, named PARAMETER/KEY, and a dict of the options and scalars."""
    names, local = _names(model, optimizer), Optimizer.state_dict(optimizer)
    items, scalars = [], {}
    for index, parameter in enumerate(parameters_of(optimizer)):
        state, placement = local["state"].get(index, {}), _placement(optimizer, parameter, sharding)
        if _is_sharded(placement):
            require_elementwise(state, placement, comm)
        for key in (key for key in sorted(state) if is_per_element(state[key])):
            where = placement if _is_sharded(placement) else Placement(tuple(state[key].shape))
            part = SavedPart(f"{names[index]}/{key}", where.shape, where.full_span)
            items.append(tensor_to_save(part, state[key], where, comm))
        if state:
            scalars[names[index]] = {k: v for k, v in state.items() if not is_per_element(v)}
    groups = [{**g, "params": [names[i] for i in g["params"]]} for g in local["param_groups"]]
    for group in groups:
        group.pop(SHARD_OPTION, None)
    return items, {"kind": _kind(optimizer), "param_groups": groups, "state": scalars}


def read_optimizer(
    model: nn.Module,
    optimizer: Optimizer,
    files: TensorFiles,
    saved: dict[str, Any],
    comm: Communicator,
) -> dict[str, Any]:
    """Returns an optimizer state dict with this rank's shards."""
    names, sharding = _names(model, optimizer), ShardingInfo(model)
    parameters = dict(zip(names, parameters_of(optimizer), strict=True))
    if saved["kind"] != _kind(optimizer):
        raise ValueError(
            f"{files.folder} has the state of {saved['kind']}, not of {_kind(optimizer)}; use "
            "that, or load the model alone"
        )
    remaining = iter(names)
    group_names = [[next(remaining) for _ in group["params"]] for group in optimizer.param_groups]
    saved_members, members = (
        {(number, name) for number, group in enumerate(groups) for name in group}
        for groups in ([group["params"] for group in saved["param_groups"]], group_names)
    )
    if saved_members != members or len(group_names) != len(saved["param_groups"]):
        differing = sorted({name for _, name in saved_members ^ members})
        raise ValueError(
            f"the optimizer's groups are not those in {files.folder}: they differ in "
            f"{abbreviated(differing)}; build it with the same groups, or load only the model"
        )

    state = {name: dict(scalars) for name, scalars in saved["state"].items()}
    for stored in files.names:
        name, _, key = stored.rpartition("/")
        placement = _placement(optimizer, parameters[name], sharding)
        if not _is_sharded(placement):
            placement = Placement(files.shape(stored))
        if files.shape(stored) != placement.shape:
            raise ValueError(
                f"{stored} in {files.folder} is not one value for each element of its parameter, "
                "so it cannot be sharded; load it on one process"
            )
        span = placement.span(comm.rank, comm.size)
        values = placement.read(partial(files.read, stored), span).clone()
        shape = placement.local_shape(comm.rank)
        state[name][key] = values if placement.sharded else values.view(shape)
    groups = [
        {**g, "params": local} for g, local in zip(saved["param_groups"], group_names, strict=True)
    ]
    return {"state": state, "param_groups": groups}


def load_local_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    if isinstance(optimizer, ShardedOptimizer):
        optimizer._load_local(state)
    else:
        optimizer.load_state_dict(state)

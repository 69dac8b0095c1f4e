"""An optimizer's state, sharded or not, on its way to files and back, by parameter names."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from moiety.torch._checks import some_of
from moiety.torch._model_files import item_of
from moiety.torch._names import Piece, plain_name
from moiety.torch._optimizer import (
    ShardedOptimizer,
    is_per_element,
    require_elementwise,
)
from moiety.torch._placement import Placement, Survey
from moiety.torch._ranks import Ranks
from moiety.torch._step_checks import SHARD_OPTION, parameters_of
from moiety.torch._tensor_files import Item, TensorFiles


def _kind(optimizer: Optimizer) -> str:
    return type(optimizer._inner if isinstance(optimizer, ShardedOptimizer) else optimizer).__name__


def _names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"the optimizer is a {type(optimizer).__name__}; pass a torch one")
    known = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    for parameter in parameters_of(optimizer):
        if id(parameter) not in known:
            raise ValueError(
                f"the optimizer has a parameter of shape {tuple(parameter.shape)} that is not in "
                "the model; pass a module that holds them all, such as a ModuleDict"
            )
    return [known[id(parameter)] for parameter in parameters_of(optimizer)]


def _placement(optimizer: Optimizer, parameter: Tensor, survey: Survey) -> Placement:
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer._placements[parameter]
    return survey.placement(parameter)


def _is_spread(placement: Placement) -> bool:
    return placement.sharded or placement.ep > 1


def optimizer_items(
    model: nn.Module, optimizer: Optimizer, survey: Survey, ranks: Ranks
) -> tuple[list[Item], dict[str, Any]]:
    """The tensors, named PARAMETER/KEY; and all that is small."""
    names, own = _names(model, optimizer), Optimizer.state_dict(optimizer)
    items, scalars = [], {}
    for index, parameter in enumerate(parameters_of(optimizer)):
        state, placement = own["state"].get(index, {}), _placement(optimizer, parameter, survey)
        if _is_spread(placement):
            require_elementwise(state, placement, ranks)
        for key in (key for key in sorted(state) if is_per_element(state[key])):
            where = placement if _is_spread(placement) else Placement(tuple(state[key].shape))
            piece = Piece(f"{names[index]}/{key}", where.shape, where.whole)
            items.append(item_of(piece, state[key], where, ranks))
        if state:
            scalars[names[index]] = {k: v for k, v in state.items() if not is_per_element(v)}
    groups = [{**g, "params": [names[i] for i in g["params"]]} for g in own["param_groups"]]
    for group in groups:
        group.pop(SHARD_OPTION, None)
    return items, {"kind": _kind(optimizer), "param_groups": groups, "state": scalars}


def read_optimizer(
    model: nn.Module, optimizer: Optimizer, files: TensorFiles, saved: dict[str, Any], ranks: Ranks
) -> dict[str, Any]:
    """A state dict with this rank's part."""
    names, survey = _names(model, optimizer), Survey(model)
    parameters = dict(zip(names, parameters_of(optimizer), strict=True))
    if saved["kind"] != _kind(optimizer):
        raise ValueError(
            f"{files.folder} has the state of {saved['kind']}, not of {_kind(optimizer)}; use "
            "that, or load the model alone"
        )
    remaining = iter(names)
    mine = [[next(remaining) for _ in group["params"]] for group in optimizer.param_groups]
    then, now = (
        {(number, name) for number, group in enumerate(groups) for name in group}
        for groups in ([group["params"] for group in saved["param_groups"]], mine)
    )
    if then != now or len(mine) != len(saved["param_groups"]):
        raise ValueError(
            f"the optimizer's groups are not those in {files.folder}, as for "
            f"{some_of(sorted({name for _, name in then ^ now}))}; make it with the same groups, "
            "or load the model alone"
        )

    state = {name: dict(scalars) for name, scalars in saved["state"].items()}
    for stored in files.names:
        name, _, key = stored.rpartition("/")
        placement = _placement(optimizer, parameters[name], survey)
        if not _is_spread(placement):
            placement = Placement(files.shape(stored))
        if files.shape(stored) != placement.shape:
            raise ValueError(
                f"{stored} in {files.folder} is not one value for each element of its parameter, "
                "so it cannot be sharded; load it on one process"
            )
        values = files.read(stored, placement.span(ranks.rank, ranks.size)).clone()
        shape = placement.held_shape(ranks.rank)
        state[name][key] = values if placement.sharded else values.view(shape)
    groups = [{**g, "params": own} for g, own in zip(saved["param_groups"], mine, strict=True)]
    return {"state": state, "param_groups": groups}


def install(optimizer: Optimizer, state: dict[str, Any]) -> None:
    if isinstance(optimizer, ShardedOptimizer):
        optimizer._load_own(state)
    else:
        optimizer.load_state_dict(state)

"""A whole model from the ranks' parts."""

import copy
from typing import Any

from torch import Tensor, nn

from moiety.torch._mesh import ranks_of
from moiety.torch._names import Model
from moiety.torch._placement import Survey, bring
from moiety.torch._sync import ATTRIBUTE
from moiety.torch._weights import SHARD_KEY, Experts


def shard_marks(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}.{SHARD_KEY}": module.mark()
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Experts) and module.ep > 1
    }


def own_state(model: nn.Module) -> dict[str, Any]:
    """The state dict with a one-process model's keys, and this rank's very tensors."""
    state = model.state_dict(keep_vars=True)
    for key in shard_marks(model):
        state.pop(key, None)
    return state


def _whole_experts(model: nn.Module) -> dict[int, Tensor]:
    """By the id of this rank's part."""
    survey = Survey(model)
    parts = {name: p for name, p in model.named_parameters() if survey.placement(p).ep > 1}
    ranks = ranks_of(survey.mesh if parts else None)
    ranks.require_same([survey.describe(*item) for item in parts.items()], "their experts")
    wholes = {}
    for part in parts.values():
        placement = survey.placement(part)
        whole = bring(part, placement, ranks, range(ranks.size))
        assert whole is not None
        wholes[id(part)] = whole.view(placement.shape).to(part.device)
    return wholes


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Gives every rank the state dict that one process would have. Collective."""
    wholes, state = _whole_experts(model), own_state(model)
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = wholes.get(id(value), value).detach()
    return state


def unshard(model: Model) -> Model:
    """Gives every rank a copy of the model that has all experts and no mesh. Collective."""
    wholes = _whole_experts(model)
    replacements = {
        id(part): nn.Parameter(wholes[id(part)], part.requires_grad)
        for part in model.parameters()
        if id(part) in wholes
    }
    whole = copy.deepcopy(model, replacements)
    for module in whole.modules():
        if isinstance(module, Experts):
            module.mesh, module.place = None, 0
        if ATTRIBUTE in vars(module):
            vars(module)[ATTRIBUTE].leave(module)
        if vars(module).get("save_pretrained") is refuse_save_pretrained:
            del vars(module)["save_pretrained"]
            vars(module).pop("generate", None)
    return whole


def refuse_save_pretrained(*arguments: object, **options: object) -> None:
    raise RuntimeError(
        "save_pretrained would write only this rank's experts; call moiety.torch.save(folder, "
        "model) on all ranks, which writes a folder that transformers opens"
    )

"""An optimizer whose state is cut evenly among the ranks that hold each parameter."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from moiety.torch._checks import whole_number
from moiety.torch._elementwise import UNCHECKED, whole_tensor_kind, why_not_shardable
from moiety.torch._mesh import ranks_of
from moiety.torch._nccl import nearest
from moiety.torch._placement import Placement, Survey, bring, elements
from moiety.torch._ranks import Ranks, buckets, staged
from moiety.torch._step_checks import check_optimizer, parameters_of


def _refuse(why: str) -> None:
    raise ValueError(
        f"{why}, so it cannot be sharded; use an elementwise optimizer, such as AdamW or SGD"
    )


def _refuse_whole_tensor_kinds(optim: object) -> None:
    if kind := whole_tensor_kind(optim):
        _refuse(f"{kind} does not treat each element by itself")


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def is_per_element(value: object) -> bool:
    """Otherwise it is a step count or the like, which all ranks have."""
    return isinstance(value, Tensor) and value.ndim > 0


class ShardedOptimizer(Optimizer):
    """Any elementwise optimizer, with each rank keeping and computing a share of it.

    `params` is a model, its parameters, or parameter groups. `step` is collective. `param_groups`
    has the model's own parameters, so that schedulers work as ever.
    """

    _moiety_unchecked = True  # see UNCHECKED: `step` runs the checks itself

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        optim: Callable[..., Optimizer],
        **defaults: Any,
    ) -> None:
        _refuse_whole_tensor_kinds(optim)
        if not callable(optim):
            raise TypeError("pass the optimizer's class, such as torch.optim.AdamW")
        self._placements: dict[Tensor, Placement] = {}
        self._shards: dict[Tensor, Tensor] = {}
        super().__init__(params.parameters() if isinstance(params, nn.Module) else params, defaults)
        survey = Survey(parameters_of(self))
        self._mesh = survey.mesh
        self._checked = False
        self._inner = optim([self._cut(group, survey) for group in self.param_groups], **defaults)
        _refuse_whole_tensor_kinds(type(self._inner))
        self._try_on_stand_ins(optim, defaults)
        self.defaults = self._inner.defaults
        self._changed()

    def __getstate__(self) -> dict[str, Any]:
        names = ("_placements", "_shards", "_mesh", "_checked", "_inner", "_whole", "_recipients")
        return {**super().__getstate__(), **{name: vars(self)[name] for name in names}}

    def _try_on_stand_ins(self, optim: Callable[..., Optimizer], defaults: dict[str, Any]) -> None:
        """Through its constructor, which may treat matrices in another way than flat shards."""

        def make(stand_ins: list[Tensor]) -> Optimizer:
            each = iter(stand_ins)
            groups = [
                {**copy.deepcopy(options_of(g)), "params": [next(each) for _ in g["params"]]}
                for g in self.param_groups
            ]
            return optim(groups, **copy.deepcopy(defaults))

        parameters = parameters_of(self)
        are_cut = [parameter in self._shards for parameter in parameters]
        if why := why_not_shardable(self._inner, make, parameters, are_cut, by_expert=False):
            _refuse(why)

    def _cut(self, group: dict[str, Any], survey: Survey) -> dict[str, Any]:
        """The inner optimizer's group. A shard has its elements only within a step."""
        ranks = ranks_of(self._mesh)
        for parameter in group["params"]:
            whole = survey.placement(parameter)
            sharded = ranks.size > whole.ep and len(whole.whole) > 1
            self._placements[parameter] = replace(whole, sharded=sharded)
            if sharded:
                self._shards[parameter] = nn.Parameter(
                    self._own(parameter, parameter, ranks), False
                )
        shards = [self._shards.get(parameter, parameter) for parameter in group["params"]]
        return {**options_of(group), "params": shards}

    def _own(self, parameter: Tensor, values: Tensor, ranks: Ranks, rank: int = -1) -> Tensor:
        """A rank's shard of a parameter's values or gradient: by default, this rank's."""
        placement, rank = self._placements[parameter], ranks.rank if rank < 0 else rank
        return elements(values, placement.span(rank, ranks.size), placement.held(rank).start)

    def _changed(self) -> None:
        """Shows the inner optimizer's state and options as this one's."""
        for shard in self._shards.values():
            shard.grad, shard.data = None, shard.new_empty(0)
        for mine, inner in zip(self.param_groups, self._inner.param_groups, strict=True):
            mine.update(options_of(inner))
        self.state = defaultdict(dict)
        for parameter in self._placements:
            if state := self._inner.state.get(self._shards.get(parameter, parameter)):
                self.state[parameter] = state
        self._whole: dict[int, dict[str, Any]] | None = None
        self._recipients: set[int] = set()

    def _pass_changes(self) -> None:
        """Gives the inner optimizer what a scheduler or the user has done to this one."""
        own = {self._shards.get(parameter, parameter): s for parameter, s in self.state.items()}
        self._inner.state = defaultdict(dict, own)
        for mine, inner in zip(self.param_groups, self._inner.param_groups, strict=False):
            inner.update(options_of(mine))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "_inner" not in vars(self):
            return
        survey = Survey(self.param_groups[-1]["params"])
        self._mesh = self._mesh or survey.mesh
        self._pass_changes()
        self._inner.add_param_group(self._cut(self.param_groups[-1], survey))
        self._changed()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        ranks = ranks_of(self._mesh)
        alone = not dist.is_initialized() or dist.get_world_size() == 1
        if check_gradients := check_optimizer(self, self._inner, self._shards):
            check_gradients()
        elif not self._checked and not alone:
            warnings.warn(
                "the model is not parallelized, so each rank keeps the optimizer's whole state; "
                "call moiety.torch.parallelize(model, mesh) before making it",
                stacklevel=2,
            )
        self._checked = True

        moving = [p for p in self._shards if p.requires_grad or p.grad is not None]
        for parameter in moving:
            shard = self._shards[parameter]
            shard.data = self._own(parameter, parameter, ranks)
            if parameter.grad is not None:
                shard.grad = self._own(parameter, parameter.grad.to_dense(), ranks)
        self._pass_changes()
        setattr(self._inner, UNCHECKED, True)
        try:
            self._inner.step()
            for ep in sorted({self._placements[parameter].ep for parameter in moving}):
                alike = (p for p in moving if self._placements[p].ep == ep)
                for bucket in buckets(alike, lambda parameter: parameter):
                    self._share(bucket, ranks, ep)
        finally:
            self._changed()
        return loss

    def _share(self, bucket: list[Tensor], ranks: Ranks, ep: int) -> None:
        """Each replica gets the others' new values."""
        flats = [parameter.detach().reshape(-1) for parameter in bucket]
        rooms = {
            rank: [self._own(p, flat, ranks, rank) for p, flat in zip(bucket, flats, strict=True)]
            for rank in ranks.replicas(ep)
        }
        way = nearest(ranks, bucket[0].device, ranks.replicas(ep))
        mine = torch.cat([staged(self._shards[parameter], way.staging) for parameter in bucket])
        news = {
            rank: mine.new_empty(sum(map(len, room)))
            for rank, room in rooms.items()
            if rank != ranks.rank
        }
        way.exchange([(rank, mine) for rank in news], list(news.items()))
        for rank, values in {**news, ranks.rank: mine}.items():
            sizes = [len(room) for room in rooms[rank]]
            for room, new in zip(rooms[rank], values.split(sizes), strict=True):
                room.copy_(new)
        for parameter, flat in zip(bucket, flats, strict=True):
            parameter.copy_(flat.view(parameter.shape))  # costs nothing where `flat` is a view

    def consolidate_state_dict(self, recipient_rank: int = 0) -> None:
        """Brings the whole state to one rank, or with -1 to all, for `state_dict`. Collective.

        It holds until the next step. Ranks that have it already are sent nothing.
        """
        ranks = ranks_of(self._mesh)
        asked = whole_number("recipient_rank", recipient_rank, -1, ranks.size - 1)
        recipients = sorted(set(range(ranks.size) if asked < 0 else [asked]) - self._recipients)
        if not recipients or ranks.size == 1:
            return
        states = {i: self.state[p] for i, p in enumerate(parameters_of(self)) if p in self.state}
        contents = [f"the state {sorted(state)} of parameter {i}" for i, state in states.items()]
        ranks.require_same([f"recipient_rank={asked}", *contents], "their optimizers")
        placements = [self._placements[parameter] for parameter in parameters_of(self)]
        with ranks.together():
            for index, state in states.items():
                require_elementwise(state, placements[index], ranks)

        def whole(value: Any, placement: Placement) -> Any:
            if not is_per_element(value):
                return staged(value).clone() if isinstance(value, Tensor) else copy.deepcopy(value)
            flat = bring(value, placement, ranks, recipients)
            return None if flat is None else flat.view(placement.shape)

        gathered = {
            index: {key: whole(state[key], placements[index]) for key in sorted(state)}
            for index, state in states.items()
        }
        if ranks.rank in recipients:
            self._whole = gathered
        self._recipients.update(recipients)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's ordinary form, with whole tensors. On several ranks, consolidate it first."""
        state = super().state_dict()
        if not self._mesh or self._mesh.size == 1:
            return state
        if self._whole is None:
            raise RuntimeError(
                f"the state was consolidated on rank {min(self._recipients)}, not on this one; "
                "pass this rank, or -1, to consolidate_state_dict"
                if self._recipients
                else "the optimizer's state has not been consolidated since it last changed; call "
                "consolidate_state_dict() on all ranks first"
            )
        return {**state, "state": {index: dict(each) for index, each in self._whole.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps this rank's share of a whole state, which any optimizer of this kind gave."""
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = before(self, state_dict) or state_dict
        groups = state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the state dict has groups of {sizes[0]} parameters, and the optimizer of "
                f"{sizes[1]}; make it with the groups that were saved"
            )
        ranks = ranks_of(self._mesh)
        numbers = (number for group in groups for number in group["params"])
        placements = dict(zip(numbers, map(self._placements.get, parameters_of(self)), strict=True))

        def own(number: int, key: str, value: Any) -> Any:
            placement = placements[number]
            if not is_per_element(value) or placement is None:
                return copy.deepcopy(value)
            if tuple(value.shape) != placement.shape:
                raise ValueError(
                    f"{key} of parameter {number} has the shape {tuple(value.shape)}, and not the "
                    f"whole parameter's, {placement.shape}; load a consolidated state of this model"
                )
            values = elements(value, placement.span(ranks.rank, ranks.size)).clone()
            return values if placement.sharded else values.view(placement.held_shape(ranks.rank))

        state = {
            number: {key: own(number, key, value) for key, value in saved.items()}
            for number, saved in state_dict["state"].items()
        }
        self._load_own({"state": state, "param_groups": groups})
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _load_own(self, state_dict: dict[str, Any]) -> None:
        """Of tensors that are this rank's shards already."""
        for parameter, shard in self._shards.items():
            shard.data = parameter.new_empty(0)  # the state goes where the model now is
        self._inner.load_state_dict(state_dict)
        self._changed()


def require_elementwise(state: dict[str, Any], placement: Placement, ranks: Ranks) -> None:
    for key, value in state.items():
        if is_per_element(value) and value.numel() != len(placement.span(ranks.rank, ranks.size)):
            raise ValueError(
                f"the optimizer's {key} is not one value for each element of its parameter, so it "
                "cannot be sharded; use an elementwise optimizer, such as AdamW or SGD"
            )

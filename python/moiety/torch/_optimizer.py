"""mt.ShardedOptimizer: ZeRO stage 1 for any elementwise optimizer."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from moiety.torch._checks import checked_int
from moiety.torch._collectives import Communicator, Pending, bucketed, staged
from moiety.torch._elementwise import SKIP_CHECKS, non_elementwise_name, why_not_shardable
from moiety.torch._mesh import communicator_of
from moiety.torch._nccl import communicator_for_device
from moiety.torch._placement import Placement, ShardingInfo, elements, gather_to
from moiety.torch._step_checks import check_optimizer, parameters_of


def _refuse(reason: str) -> None:
    raise ValueError(
        f"{reason}, so it cannot be sharded; use an elementwise optimizer, such as AdamW or SGD"
    )


def _refuse_non_elementwise(optim: object) -> None:
    if kind := non_elementwise_name(optim):
        _refuse(f"{kind} does not update each element independently")


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def is_per_element(value: object) -> bool:
    """False for a step count or another scalar, which every rank keeps unsharded."""
    return isinstance(value, Tensor) and value.ndim > 0


class ShardedOptimizer(Optimizer):
    """Wraps an elementwise optimizer, and shards its state and update over the replicas (ZeRO-1).

    `params` is a model, its parameters, or parameter groups. `step` is collective. `param_groups`
    holds the model's own parameters, so learning-rate schedulers work unchanged.
    """

    _moiety_unchecked = True  # This is SKIP_CHECKS, because `step` runs the checks itself.

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        optim: Callable[..., Optimizer],
        **defaults: Any,
    ) -> None:
        _refuse_non_elementwise(optim)
        if not callable(optim):
            raise TypeError("pass the optimizer's class, such as torch.optim.AdamW")
        self._placements: dict[Tensor, Placement] = {}
        self._shards: dict[Tensor, Tensor] = {}
        super().__init__(params.parameters() if isinstance(params, nn.Module) else params, defaults)
        sharding = ShardingInfo(parameters_of(self))
        self._mesh = sharding.mesh
        self._checked = False
        self._inner = optim(
            [self._shard_group(group, sharding) for group in self.param_groups], **defaults
        )
        _refuse_non_elementwise(type(self._inner))
        self._probe_elementwise(optim, defaults)
        self.defaults = self._inner.defaults
        self._sync_from_inner()

    def __getstate__(self) -> dict[str, Any]:
        names = ["_placements", "_shards", "_mesh", "_checked", "_inner"]
        names += ["_consolidated", "_recipients"]
        return {**super().__getstate__(), **{name: vars(self)[name] for name in names}}

    def _probe_elementwise(self, optim: Callable[..., Optimizer], defaults: dict[str, Any]) -> None:
        """Probes through the constructor, which may treat matrices and flat shards differently."""

        def make(probes: list[Tensor]) -> Optimizer:
            each = iter(probes)
            groups = [
                {**copy.deepcopy(options_of(g)), "params": [next(each) for _ in g["params"]]}
                for g in self.param_groups
            ]
            return optim(groups, **copy.deepcopy(defaults))

        parameters = parameters_of(self)
        are_sharded = [parameter in self._shards for parameter in parameters]
        if reason := why_not_shardable(self._inner, make, parameters, are_sharded, by_expert=False):
            _refuse(reason)

    def _shard_group(self, group: dict[str, Any], sharding: ShardingInfo) -> dict[str, Any]:
        """Builds a group for the inner optimizer. A shard holds data only during a step."""
        comm = communicator_of(self._mesh)
        for parameter in group["params"]:
            placement = sharding.placement(parameter)
            sharded = comm.size > placement.ep and len(placement.full_span) > 1
            self._placements[parameter] = replace(placement, sharded=sharded)
            if sharded:
                self._shards[parameter] = nn.Parameter(
                    self._shard_of(parameter, parameter, comm), False
                )
        shards = [self._shards.get(parameter, parameter) for parameter in group["params"]]
        return {**options_of(group), "params": shards}

    def _shard_of(
        self, parameter: Tensor, values: Tensor, comm: Communicator, rank: int = -1
    ) -> Tensor:
        """A rank's shard of a parameter's values or gradient; by default, this rank's."""
        placement, rank = self._placements[parameter], comm.rank if rank < 0 else rank
        return elements(values, placement.span(rank, comm.size), placement.local_span(rank).start)

    def _sync_from_inner(self) -> None:
        """Exposes the inner optimizer's state and options as this optimizer's."""
        for shard in self._shards.values():
            shard.grad, shard.data = None, shard.new_empty(0)
        for group, inner in zip(self.param_groups, self._inner.param_groups, strict=True):
            group.update(options_of(inner))
        self.state = defaultdict(dict)
        for parameter in self._placements:
            if state := self._inner.state.get(self._shards.get(parameter, parameter)):
                self.state[parameter] = state
        self._consolidated: dict[int, dict[str, Any]] | None = None
        self._recipients: set[int] = set()

    def _sync_to_inner(self) -> None:
        """Passes changes by a scheduler or the user on to the inner optimizer."""
        local = {self._shards.get(parameter, parameter): s for parameter, s in self.state.items()}
        self._inner.state = defaultdict(dict, local)
        for group, inner in zip(self.param_groups, self._inner.param_groups, strict=False):
            inner.update(options_of(group))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "_inner" not in vars(self):
            return
        sharding = ShardingInfo(self.param_groups[-1]["params"])
        self._mesh = self._mesh or sharding.mesh
        self._sync_to_inner()
        self._inner.add_param_group(self._shard_group(self.param_groups[-1], sharding))
        self._sync_from_inner()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        comm = communicator_of(self._mesh)
        single_process = not dist.is_initialized() or dist.get_world_size() == 1
        if check_gradients := check_optimizer(self, self._inner, self._shards):
            check_gradients()
        elif not self._checked and not single_process:
            warnings.warn(
                "the model is not parallelized, so each rank keeps the full optimizer state; "
                "call moiety.torch.parallelize(model, mesh) before making it",
                stacklevel=2,
            )
        self._checked = True

        updated = [p for p in self._shards if p.requires_grad or p.grad is not None]
        for parameter in updated:
            shard = self._shards[parameter]
            shard.data = self._shard_of(parameter, parameter, comm)
            if parameter.grad is not None:
                shard.grad = self._shard_of(parameter, parameter.grad.to_dense(), comm)
        self._sync_to_inner()
        setattr(self._inner, SKIP_CHECKS, True)
        try:
            self._inner.step()
            # A bucket is packed and started while the one before it is in transit.
            in_transit = Pending()
            for ep in sorted({self._placements[parameter].ep for parameter in updated}):
                same_ep = (p for p in updated if self._placements[p].ep == ep)
                for bucket in bucketed(same_ep, lambda p: (p.dtype, p.numel())):
                    before, in_transit = in_transit, self._start_all_gather(bucket, comm, ep)
                    before.wait()
            in_transit.wait()
        finally:
            self._sync_from_inner()
        return loss

    def _start_all_gather(self, bucket: list[Tensor], comm: Communicator, ep: int) -> Pending:
        """All-gathers the updated shards among the replicas, padded to one length."""
        members, flats = comm.replica_group(ep), [p.detach().reshape(-1) for p in bucket]
        targets = [
            [self._shard_of(p, flat, comm, rank) for p, flat in zip(bucket, flats, strict=True)]
            for rank in members
        ]
        sizes = [[len(target) for target in of_rank] for of_rank in targets]
        device_comm = communicator_for_device(comm, bucket[0].device)
        shards = [staged(self._shards[parameter], device_comm.staging) for parameter in bucket]
        longest = max(map(sum, sizes))
        local = torch.cat([*shards, shards[0].new_zeros(longest - sum(map(len, shards)))])
        gathered = local.new_empty(len(members), longest)

        def unpack() -> None:
            for of_rank, lengths, row in zip(targets, sizes, gathered, strict=True):
                for target, new in zip(of_rank, row[: sum(lengths)].split(lengths), strict=True):
                    target.copy_(new)
            for parameter, flat in zip(bucket, flats, strict=True):
                parameter.copy_(flat.view(parameter.shape))  # costs nothing where `flat` is a view

        return device_comm.start_all_gather(gathered.view(-1), local, members).then(unpack)

    def consolidate_state_dict(self, recipient_rank: int = 0) -> None:
        """Gathers the full state on one rank, or with -1 on all, for `state_dict`. Collective.

        The result is valid until the next step. Nothing is sent to ranks that have it already.
        """
        comm = communicator_of(self._mesh)
        asked = checked_int("recipient_rank", recipient_rank, -1, comm.size - 1)
        recipients = sorted(set(range(comm.size) if asked < 0 else [asked]) - self._recipients)
        if not recipients or comm.size == 1:
            return
        states = {i: self.state[p] for i, p in enumerate(parameters_of(self)) if p in self.state}
        contents = [f"the state {sorted(state)} of parameter {i}" for i, state in states.items()]
        comm.require_same([f"recipient_rank={asked}", *contents], "their optimizers")
        placements = [self._placements[parameter] for parameter in parameters_of(self)]
        with comm.failing_together():
            for index, state in states.items():
                require_elementwise(state, placements[index], comm)

        gathered = {
            index: gather_state(state, placements[index], comm, recipients)
            for index, state in states.items()
        }
        if comm.rank in recipients:
            self._consolidated = gathered
        self._recipients.update(recipients)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's usual state dict, unsharded. On several ranks, consolidate it first."""
        state = super().state_dict()
        if not self._mesh or self._mesh.size == 1:
            return state
        if self._consolidated is None:
            raise RuntimeError(
                f"the state was consolidated on rank {min(self._recipients)}, not on this one; "
                "pass this rank, or -1, to consolidate_state_dict"
                if self._recipients
                else "the optimizer's state has not been consolidated since it last changed; call "
                "consolidate_state_dict() on all ranks first"
            )
        return {**state, "state": {index: dict(each) for index, each in self._consolidated.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this rank's shard of an unsharded state dict, also one from a plain optimizer."""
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
        comm = communicator_of(self._mesh)
        numbers = (number for group in groups for number in group["params"])
        placements = {
            n: self._placements[p] for n, p in zip(numbers, parameters_of(self), strict=True)
        }
        state = {
            number: local_state(saved, number, placements[number], comm)
            for number, saved in state_dict["state"].items()
        }
        self._load_local({"state": state, "param_groups": groups})
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _load_local(self, state_dict: dict[str, Any]) -> None:
        """Loads a state dict whose tensors are this rank's shards already."""
        for parameter, shard in self._shards.items():
            shard.data = parameter.new_empty(0)  # so that the state moves to the model's device
        self._inner.load_state_dict(state_dict)
        self._sync_from_inner()


def gather_state(
    state: dict[str, Any], placement: Placement, comm: Communicator, recipients: list[int]
) -> dict[str, Any]:
    """Copies one parameter's optimizer state, unsharded, to the recipients' host. Collective."""

    def gather(value: Any) -> Any:
        if not is_per_element(value):
            return staged(value).clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        flat = gather_to(value, placement, comm, recipients)
        return None if flat is None else flat.view(placement.shape)

    return {key: gather(state[key]) for key in sorted(state)}


def local_state(
    state: dict[str, Any], number: int, placement: Placement, comm: Communicator
) -> dict[str, Any]:
    """Copies this rank's shard of the unsharded optimizer state of the parameter `number`."""

    def local(key: str, value: Any) -> Any:
        if not is_per_element(value):
            return copy.deepcopy(value)
        if tuple(value.shape) != placement.shape:
            raise ValueError(
                f"{key} of parameter {number} has the shape {tuple(value.shape)}, but the "
                f"unsharded parameter has {placement.shape}; load a consolidated state of "
                "this model"
            )
        span = placement.span(comm.rank, comm.size)
        values = placement.read(partial(elements, value), span).clone()
        return values if placement.sharded else values.view(placement.local_shape(comm.rank))

    return {key: local(key, value) for key, value in state.items()}


def require_elementwise(state: dict[str, Any], placement: Placement, comm: Communicator) -> None:
    for key, value in state.items():
        if is_per_element(value) and value.numel() != len(placement.span(comm.rank, comm.size)):
            raise ValueError(
                f"the optimizer's {key} is not one value for each element of its parameter, so it "
                "cannot be sharded; use an elementwise optimizer, such as AdamW or SGD"
            )

"""The base class of the modules whose tensors are split by expert over the `ep` ranks of a mesh."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from moiety.torch._mesh import Mesh

SHARD_KEY = "shard"  # a sharded state dict's key for [first expert, end, total]

# All live ExpertShard modules, so that a parameter can be traced to its module.
live_shards: "weakref.WeakSet[ExpertShard]" = weakref.WeakSet()


def split_evenly(total: int, parts: int, index: int) -> range:
    """Part `index` of range(total). The first parts are one longer, as in the C library."""
    each, remainder = divmod(total, parts)
    start = index * each + min(index, remainder)
    return range(start, start + each + (index < remainder))


def is_shard_key(key: str) -> bool:
    return key.rpartition(".")[2] == SHARD_KEY


class ExpertShard(nn.Module):
    """Holds this rank's part of tensors that are divided equally among `total` experts.

    The experts follow each other along the first axis. If the module is `interleaved`, the expert
    is instead the fastest index of the last axis. `load_state_dict` takes the unsharded tensors, or
    this rank's shard.
    """

    interleaved = False
    is_transposed = False  # whether a weight matrix is [in, out]; PEFT reads this name

    def __init__(self, total: int, mesh: Mesh | None) -> None:
        super().__init__()
        self.total, self.mesh = total, mesh
        self.ep_rank = mesh.rank % mesh.ep if mesh and mesh.ep > 1 else 0
        live_shards.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        live_shards.add(self)

    @property
    def ep(self) -> int:
        return self.mesh.ep if self.mesh else 1

    @property
    def local_range(self) -> range:
        return split_evenly(self.total, self.ep, self.ep_rank)

    def sharded_parameters(self) -> list[nn.Parameter]:
        """The parameters that differ between the ranks of an expert-parallel group."""
        raise NotImplementedError

    def full_shape(self, parameter: Tensor) -> tuple[int, ...]:
        """The unsharded shape of one of the sharded parameters."""
        raise NotImplementedError

    def local_parts(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        """This rank's parts of the module's unsharded tensors in `state`, or a ValueError."""
        raise NotImplementedError

    def check_ep_rank(self, rank: int) -> None:
        if rank % self.ep != self.ep_rank:
            raise RuntimeError(
                f"rank {rank} has been given the experts of rank {self.ep_rank} of {self.mesh!r}; "
                "to move a model between ranks, use moiety.torch.full_state_dict or unshard"
            )

    def extra_repr(self) -> str:
        return f"{self.local_range.start}:{self.local_range.stop} of {self.total}"

    def shard_bounds(self) -> Tensor:
        return torch.tensor(
            [self.local_range.start, self.local_range.stop, self.total], device="cpu"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.ep > 1:
            destination[prefix + SHARD_KEY] = self.shard_bounds()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = dict(state_dict)
        bounds = state.pop(prefix + SHARD_KEY, None)
        local = self.local_range
        mine = f"this rank holds {local.start}:{local.stop} of {self.total}"
        fix = "load what moiety.torch.full_state_dict gives, or use moiety.torch.save and load"
        if bounds is not None and bounds.tolist() != self.shard_bounds().tolist():
            theirs = "{}:{} of {}".format(*bounds.tolist())
            error_msgs.append(f"{prefix}* is a shard with experts {theirs}, but {mine}; {fix}")
            return
        try:
            parts = self.local_parts(state, prefix) if bounds is None else {}
        except ValueError as problem:
            error_msgs.append(f"{problem}; {fix}")
            return
        if local_metadata.get("assign_to_params_buffers") and self.ep > 1:
            # A view would keep all experts in memory.
            parts = {key: part.clone() for key, part in parts.items()}
        super()._load_from_state_dict(
            state | parts, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def has_shards(model: nn.Module) -> bool:
    return any(isinstance(part, ExpertShard) and part.ep > 1 for part in model.modules())

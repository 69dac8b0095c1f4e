"""The mesh: a description of the ranks, and the process groups that it stands for.

rank = replica * ep + place among the ranks that share one copy of the experts
"""

import atexit
import os
import time
import weakref
from datetime import timedelta

import torch.distributed as dist

from moiety._world import started_by_torchrun
from moiety.torch._checks import real_number, whole_number
from moiety.torch._nccl import make_nccl_groups
from moiety.torch._ranks import Ranks

# By process and ep, this rank's replicas; those for ep=1 are all ranks. torch.distributed owns the
# groups, and a forked child cannot use its parent's.
_groups: weakref.WeakValueDictionary[tuple[int, int], dist.ProcessGroup] = (
    weakref.WeakValueDictionary()
)


def _group(ep: int) -> dist.ProcessGroup | None:
    return _groups.get((os.getpid(), ep)) if dist.is_initialized() else None


def _make_groups(ep: int, timeout: float) -> None:
    if _group(ep) is not None:
        return
    for place in range(ep):
        members = list(range(place, dist.get_world_size(), ep))
        group = dist.new_group(members, timedelta(seconds=timeout), backend="gloo")
        if isinstance(group, dist.ProcessGroup):  # on its members
            _groups[os.getpid(), ep] = group


def leave_job() -> None:
    if dist.is_initialized():
        # gloo's threads need the GIL to drop their last tensors, and PyTorch holds it to join them.
        time.sleep(0.2)
        dist.destroy_process_group()


class Mesh:
    """All ranks of the job, of which each `ep` neighbours share one copy of the experts.

    Making one is collective, and initialises torch.distributed under torchrun if nothing has.
    A rank waits `timeout` seconds for the others. A copy or a pickle has only these few numbers.
    """

    def __init__(self, ep: int = 1, *, timeout: float = 600) -> None:
        self._ep = whole_number("ep", ep)
        self._timeout = real_number("timeout", timeout, least=1e-3)
        if not dist.is_initialized() and started_by_torchrun():
            dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
            atexit.register(leave_job)
        self._size = dist.get_world_size() if dist.is_initialized() else 1
        if self._size > 1:
            _make_groups(1, timeout)
            asked = Ranks(dist.get_rank(), self._size, timeout, _group).gather(ep)
            if len(set(asked)) > 1:
                raise ValueError(f"the ranks ask for ep={asked}; pass the same on all")
        if self._size % ep:
            fits = ", ".join(str(n) for n in range(1, self._size + 1) if self._size % n == 0)
            raise ValueError(
                f"ep is {ep}, which does not divide {self._size} ranks; use {fits}"
                if self._size > 1
                else f"ep is {ep}, but this process is alone; use 1, or start it with torchrun"
            )
        if 1 < ep < self._size:
            _make_groups(ep, timeout)
        if self._size > 1:
            make_nccl_groups(self._ranks(), ep)

    @property
    def size(self) -> int:
        return self._size

    @property
    def ep(self) -> int:
        return self._ep

    @property
    def dp(self) -> int:
        """How many copies of the experts there are."""
        return self._size // self._ep

    @property
    def rank(self) -> int:
        return self._ranks().rank

    def _ranks(self) -> Ranks:
        """Never makes a group: the other ranks would not be there to join it."""
        if self._size == 1:
            return Ranks()
        if (
            _group(1) is None
            or dist.get_world_size() != self._size
            or (self.dp > 1 and _group(self._ep) is None)
        ):
            raise RuntimeError(
                f"this was made for {self!r}, which this process does not have. For one process, "
                "take moiety.torch.unshard(model) before saving or sending it; in a job of the "
                f"same size, first make moiety.torch.Mesh(ep={self._ep}) on all ranks"
            )
        return Ranks(dist.get_rank(), self._size, self._timeout, _group)

    def __repr__(self) -> str:
        return f"Mesh(ep={self._ep}, size={self._size})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self.size, self.ep) == (other.size, other.ep)

    def __hash__(self) -> int:
        return hash((self._size, self._ep))


def ranks_of(mesh: Mesh | None) -> Ranks:
    return mesh._ranks() if mesh else Ranks()


def checked_mesh(mesh: object) -> Mesh | None:
    if mesh is None or isinstance(mesh, Mesh):
        return mesh
    raise TypeError(f"mesh is a {type(mesh).__name__}; pass a moiety.torch.Mesh, or None")

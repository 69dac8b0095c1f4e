"""mt.Mesh, and the process groups that belong to a mesh.

rank = dp_rank * ep + ep_rank
"""

import atexit
import os
import time
import weakref
from datetime import timedelta

import torch.distributed as dist

from moiety._world import started_by_torchrun
from moiety.torch._checks import checked_float, checked_int
from moiety.torch._collectives import Communicator
from moiety.torch._nccl import make_nccl_groups

# Maps (pid, ep) to the group of ranks that hold the same experts as this one; for ep=1 that is all
# ranks. The references are weak because torch.distributed owns the groups, and the pid is in the
# key because a forked child cannot use its parent's groups.
_groups: weakref.WeakValueDictionary[tuple[int, int], dist.ProcessGroup] = (
    weakref.WeakValueDictionary()
)


def _group(ep: int) -> dist.ProcessGroup | None:
    return _groups.get((os.getpid(), ep)) if dist.is_initialized() else None


def _make_groups(ep: int, timeout: float) -> None:
    if _group(ep) is not None:
        return
    for ep_rank in range(ep):
        members = list(range(ep_rank, dist.get_world_size(), ep))
        group = dist.new_group(members, timedelta(seconds=timeout), backend="gloo")
        if isinstance(group, dist.ProcessGroup):  # only the group's members get a ProcessGroup
            _groups[os.getpid(), ep] = group


def destroy_process_group() -> None:
    if dist.is_initialized():
        # gloo's threads need the GIL to drop their last tensors, and PyTorch holds it to join them.
        time.sleep(0.2)
        dist.destroy_process_group()


class Mesh:
    """The job's ranks as a dp x ep grid: each `ep` consecutive ranks hold one copy of the experts.

    Constructing a mesh is collective. Under torchrun it initialises torch.distributed if needed. A
    rank waits at most `timeout` seconds for the others. A copy or a pickle holds only the sizes and
    the timeout, and no process group.
    """

    def __init__(self, ep: int = 1, *, timeout: float = 600) -> None:
        self._ep = checked_int("ep", ep)
        self._timeout = checked_float("timeout", timeout, minimum=1e-3)
        if not dist.is_initialized() and started_by_torchrun():
            dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
            atexit.register(destroy_process_group)
        self._size = dist.get_world_size() if dist.is_initialized() else 1
        if self._size > 1:
            _make_groups(1, timeout)
            requested = Communicator(
                dist.get_rank(), self._size, timeout, _group
            ).all_gather_object(ep)
            if len(set(requested)) > 1:
                raise ValueError(f"the ranks ask for ep={requested}; pass the same on all")
        if self._size % ep:
            divisors = ", ".join(str(n) for n in range(1, self._size + 1) if self._size % n == 0)
            raise ValueError(
                f"ep is {ep}, which does not divide {self._size} ranks; use {divisors}"
                if self._size > 1
                else f"ep is {ep}, but there is only one process; use 1, or launch with torchrun"
            )
        if 1 < ep < self._size:
            _make_groups(ep, timeout)
        if self._size > 1:
            make_nccl_groups(self._communicator(), ep)

    @property
    def size(self) -> int:
        return self._size

    @property
    def ep(self) -> int:
        return self._ep

    @property
    def dp(self) -> int:
        """The number of replicas of each expert."""
        return self._size // self._ep

    @property
    def rank(self) -> int:
        return self._communicator().rank

    def _communicator(self) -> Communicator:
        """Looks the groups up. It never creates one, because that would be collective."""
        if self._size == 1:
            return Communicator()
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
        return Communicator(dist.get_rank(), self._size, self._timeout, _group)

    def __repr__(self) -> str:
        return f"Mesh(ep={self._ep}, size={self._size})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self.size, self.ep) == (other.size, other.ep)

    def __hash__(self) -> int:
        return hash((self._size, self._ep))


def communicator_of(mesh: Mesh | None) -> Communicator:
    return mesh._communicator() if mesh else Communicator()


def checked_mesh(mesh: object) -> Mesh | None:
    if mesh is None or isinstance(mesh, Mesh):
        return mesh
    raise TypeError(f"mesh is a {type(mesh).__name__}; pass a moiety.torch.Mesh, or None")

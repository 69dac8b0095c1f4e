"""mt.Mesh, and the process groups that belong to a mesh.

rank = dp_rank * ep + ep_rank
"""

import atexit
import time
from datetime import timedelta

import torch.distributed as dist

from moiety._world import started_by_torchrun
from moiety.torch._checks import checked_float, checked_int
from moiety.torch._collectives import Communicator
from moiety.torch._groups import find_group, make_groups
from moiety.torch._nccl import job_has_nccl

# The purpose of the groups that reduce gradients during a backward pass. The ranks may start those
# reductions at different points among their other collectives.
OVERLAPPED = "overlapped"


def _make_mesh_groups(size: int, ep: int, timeout: float) -> None:
    for backend in ("gloo", "nccl") if job_has_nccl() else ("gloo",):
        make_groups(1, ep, timeout, backend)
        for purpose in ("", OVERLAPPED):
            make_groups(1, size, timeout, backend, purpose)
            make_groups(ep, size // ep, timeout, backend, purpose)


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
            make_groups(1, self._size, timeout)
            requested = Communicator(dist.get_rank(), self._size, timeout).all_gather_object(ep)
            if len(set(requested)) > 1:
                raise ValueError(f"the ranks ask for ep={requested}; pass the same on all")
        if self._size % ep:
            divisors = ", ".join(str(n) for n in range(1, self._size + 1) if self._size % n == 0)
            raise ValueError(
                f"ep is {ep}, which does not divide {self._size} ranks; use {divisors}"
                if self._size > 1
                else f"ep is {ep}, but there is only one process; use 1, or launch with torchrun"
            )
        if self._size > 1:
            _make_mesh_groups(self._size, ep, timeout)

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
        rank = dist.get_rank() if dist.is_initialized() else 0
        comm = Communicator(rank, self._size, self._timeout)
        needed = range(self._size), comm.ep_group(self._ep), comm.replica_group(self._ep)
        if any(len(members) > 1 and find_group(members) is None for members in needed) or (
            dist.get_world_size() != self._size
        ):
            raise RuntimeError(
                f"this was made for {self!r}, which this process does not have. For one process, "
                "take moiety.torch.unshard(model) before saving or sending it; in a job of the "
                f"same size, first make moiety.torch.Mesh(ep={self._ep}) on all ranks"
            )
        return comm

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

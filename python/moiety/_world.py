"""Finding the job that this process is a rank of."""

import atexit
import functools
import multiprocessing
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_void_p

from moiety._native import library, make

_CLAIM = "MOIETY_RANK_PID"


def _is_helper_process() -> bool:
    """A rank's child inherits the launcher's variables, but is no rank."""
    return multiprocessing.parent_process() is not None


def started_by_torchrun() -> bool:
    """A launcher's ranks may be children too. So the first process that sees the variables claims
    them, and its own children inherit that."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return False
    me = str(os.getpid())
    return os.environ.setdefault(_CLAIM, me) == me or not _is_helper_process()


started_by_torchrun()


def _uses_torch_distributed() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return started_by_torchrun() or bool(
        distributed and distributed.is_available() and distributed.is_initialized()
    )


@functools.cache
def _mpi_world() -> c_void_p:
    """MPI can be started only once."""
    world = make(library.moiety_comm_open)
    atexit.register(_leave_mpi, world)
    return world


def _leave_mpi(world: c_void_p) -> None:
    # After an uncaught exception the others may be anywhere. The launcher ends them if this rank
    # goes without a farewell.
    if not hasattr(sys, "last_value"):
        library.moiety_comm_close(world, None)


class World:
    """The C library's view of the job. Collective to make."""

    def __init__(self) -> None:
        self._link = None
        if _uses_torch_distributed():
            from moiety.torch._link import Link
            from moiety.torch._mesh import Mesh, ranks_of

            self._link = Link(ranks_of(Mesh()))
            self.handle = self._link.handle
        else:
            self.handle = c_void_p() if _is_helper_process() else _mpi_world()
        self.rank: int = library.moiety_comm_rank(self.handle)
        self.size: int = library.moiety_comm_size(self.handle)

    def in_use(self) -> AbstractContextManager[None]:
        """Goes around each call that communicates."""
        return self._link.in_use() if self._link else nullcontext()

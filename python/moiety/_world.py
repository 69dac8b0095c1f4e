"""Finds out whether this process is a rank of a torch.distributed or MPI job."""

import atexit
import functools
import multiprocessing
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_void_p

from moiety._native import create, library

_RANK_PID_VARIABLE = "MOIETY_RANK_PID"


def _is_child_process() -> bool:
    """A multiprocessing child of a rank inherits the launcher's variables, but is not a rank."""
    return multiprocessing.parent_process() is not None


def started_by_torchrun() -> bool:
    """Whether this process is a rank that torchrun started.

    torchrun's ranks can be multiprocessing children themselves. So the first process that sees
    torchrun's variables records its pid in the environment, and its children see that it is not
    theirs.
    """
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return False
    pid = str(os.getpid())
    return os.environ.setdefault(_RANK_PID_VARIABLE, pid) == pid or not _is_child_process()


started_by_torchrun()


def _uses_torch_distributed() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return started_by_torchrun() or bool(
        distributed and distributed.is_available() and distributed.is_initialized()
    )


@functools.cache
def _mpi_world() -> c_void_p:
    """The MPI communicator. It is cached, because MPI can be initialised only once."""
    world = create(library.moiety_comm_open)
    atexit.register(_finalize_mpi, world)
    return world


def _finalize_mpi(world: c_void_p) -> None:
    # Finalizing is collective, and after an uncaught exception the other ranks may never get here.
    # The launcher ends them when this rank exits without finalizing.
    if not hasattr(sys, "last_value"):
        library.moiety_comm_close(world, None)


class World:
    """The moiety_comm of the job, over torch.distributed or MPI. Constructing it is collective."""

    def __init__(self) -> None:
        self._comm = None
        if _uses_torch_distributed():
            from moiety.torch._mesh import Mesh, communicator_of
            from moiety.torch._torch_comm import TorchComm

            self._comm = TorchComm(communicator_of(Mesh()))
            self.handle = self._comm.handle
        else:
            self.handle = c_void_p() if _is_child_process() else _mpi_world()
        self.rank: int = library.moiety_comm_rank(self.handle)
        self.size: int = library.moiety_comm_size(self.handle)

    def raising_failures(self) -> AbstractContextManager[None]:
        """Wraps a C call that communicates, to re-raise an exception from torch.distributed."""
        return self._comm.raising_failures() if self._comm else nullcontext()

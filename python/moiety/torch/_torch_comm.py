"""A moiety_comm whose collectives are torch.distributed's."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from moiety._native import AllReduceCallback, Error, SendRecvCallback, create, library
from moiety.torch._collectives import Communicator
from moiety.torch._nccl import communicator_for_device


def _tensor_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    array = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)


def _send_recv(comm: Communicator, messages: Any, count: int) -> None:
    sends, receives = lists = list[tuple[int, torch.Tensor]](), list[tuple[int, torch.Tensor]]()
    for message in messages[:count]:
        if message.rank != comm.rank:
            tensor = _tensor_at(message.data, message.bytes, comm.staging)
            lists[message.incoming].append((message.rank, tensor))
    comm.send_recv(sends, receives)


def _send_recv_on_gpus(comm: Communicator, messages: Any, count: int) -> None:
    to_self = [m for m in messages[:count] if m.rank == comm.rank]
    sent, received = (
        [_tensor_at(m.data, m.bytes, comm.staging) for m in to_self if m.incoming == incoming]
        for incoming in (False, True)
    )
    for target, tensor in zip(received, sent, strict=True):
        target.copy_(tensor)
    _send_recv(comm, messages, count)


def _all_reduce(comm: Communicator, address: int, count: int) -> None:
    # Reduce a copy, so that no pending operation writes into C's memory after a failure.
    if count:
        values = _tensor_at(address, 8 * count, comm.staging).view(torch.int64)
        values.copy_(comm.all_reduce_(values.clone()))


def _as_callback(
    action: Callable[[Communicator, Any, int], None],
    comm: Communicator,
    failures: list[BaseException],
) -> Callable[..., bool]:
    """Wraps `action` for C. An exception cannot propagate through C, so it goes into `failures`."""

    def callback(data: Any, count: int, timeout: float, error: Any) -> bool:
        try:
            action(replace(comm, timeout=timeout), data, count)
        except BaseException as failure:
            failures.append(failure)
            text = (str(failure) or repr(failure)).encode()
            error.contents.message = text[: Error.message.size - 1]
            return False
        return True

    return callback


class TorchComm:
    """Owns a moiety_comm over a Communicator. `handle` is NULL for a single process."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._failures: list[BaseException] = []
        self.handle = ctypes.c_void_p()
        if comm.size > 1:
            as_callback = partial(_as_callback, comm=comm, failures=self._failures)
            self._callbacks = (
                SendRecvCallback(as_callback(_send_recv)),
                AllReduceCallback(as_callback(_all_reduce)),
            )
            self.handle = create(
                library.moiety_py_comm_open, comm.rank, comm.size, comm.timeout, *self._callbacks
            )
            self._finalizer = weakref.finalize(self, library.moiety_py_comm_free, self.handle)

    def gpu_send_recv(self, device: torch.device, members: range) -> Any:
        """A callback that sends GPU tensors by NCCL, or NULL if they must go through the host."""
        comm = communicator_for_device(self._comm, device, members)
        if comm is self._comm:
            return SendRecvCallback()
        return SendRecvCallback(_as_callback(_send_recv_on_gpus, comm, self._failures))

    def release(self) -> ctypes.c_void_p:
        """Passes the handle to C code that will close it. This object must outlive that code."""
        if self.handle:
            self._finalizer.detach()
        return self.handle

    @contextmanager
    def raising_failures(self) -> Iterator[None]:
        """Wraps a C call, to re-raise the exception that a callback caught."""
        try:
            yield
        except RuntimeError as lost:
            if not self._failures:
                raise
            cause = self._failures.pop()
            if isinstance(cause, RuntimeError):
                raise lost from cause.__cause__
            raise cause from None

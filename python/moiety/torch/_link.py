"""The C library's table of collectives, filled with torch.distributed."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from moiety._native import AllReduceCallback, SendRecvCallback, library, make
from moiety.torch._nccl import nearest
from moiety.torch._ranks import Ranks


def _tensor_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    array = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)


def _exchange(ranks: Ranks, messages: Any, count: int) -> None:
    sends, receives = lists = list[tuple[int, torch.Tensor]](), list[tuple[int, torch.Tensor]]()
    for message in messages[:count]:
        if message.rank != ranks.rank:
            tensor = _tensor_at(message.data, message.bytes, ranks.staging)
            lists[message.incoming].append((message.rank, tensor))
    ranks.exchange(sends, receives)


def _exchange_directly(ranks: Ranks, messages: Any, count: int) -> None:
    own = [m for m in messages[:count] if m.rank == ranks.rank]
    sent, received = (
        [_tensor_at(m.data, m.bytes, ranks.staging) for m in own if m.incoming == incoming]
        for incoming in (False, True)
    )
    for room, tensor in zip(received, sent, strict=True):
        room.copy_(tensor)
    _exchange(ranks, messages, count)


def _sum(ranks: Ranks, address: int, count: int) -> None:
    # Of a copy, so that nothing is left to write into C's memory after a failure.
    if count:
        words = _tensor_at(address, 8 * count, ranks.staging).view(torch.int64)
        words.copy_(ranks.sum_(words.clone()))


def _guarded(
    action: Callable[[Ranks, Any, int], None], ranks: Ranks, failures: list[BaseException]
) -> Callable[..., bool]:
    """No exception can pass through C, so it is kept."""

    def callback(data: Any, count: int, timeout: float, why: Any) -> bool:
        try:
            action(replace(ranks, timeout=timeout), data, count)
        except BaseException as failure:
            failures.append(failure)
            why.contents.message = (str(failure) or repr(failure)).encode()[:2000]
            return False
        return True

    return callback


class Link:
    """A moiety_comm over these ranks. Its `handle` is null for a process that is alone."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._failures: list[BaseException] = []
        self.handle = ctypes.c_void_p()
        if ranks.size > 1:
            guarded = partial(_guarded, ranks=ranks, failures=self._failures)
            self._callbacks = SendRecvCallback(guarded(_exchange)), AllReduceCallback(guarded(_sum))
            self.handle = make(
                library.moiety_py_comm, ranks.rank, ranks.size, ranks.timeout, *self._callbacks
            )
            self._release = weakref.finalize(self, library.moiety_py_comm_free, self.handle)

    def between_gpus(self, device: torch.device, members: range) -> Any:
        """A callback for tensors on the device, which is null if they must pass the hosts."""
        ranks = nearest(self._ranks, device, members)
        if ranks is self._ranks:
            return SendRecvCallback()
        return SendRecvCallback(_guarded(_exchange_directly, ranks, self._failures))

    def hand_over(self) -> ctypes.c_void_p:
        """To C code that closes it. The link must outlive that code."""
        if self.handle:
            self._release.detach()
        return self.handle

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Goes around a call into C, to raise again what interrupted a message."""
        try:
            yield
        except RuntimeError as lost:
            if not self._failures:
                raise
            cause = self._failures.pop()
            if isinstance(cause, RuntimeError):
                raise lost from cause.__cause__
            raise cause from None

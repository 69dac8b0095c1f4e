"""The C engine's devices. Each has scratch memory, so each thread has its own."""

import ctypes
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from moiety import _native
from moiety._native import ScratchAllocator, library

HOST = torch.device("cpu")


class _Device:
    def __init__(self, opener: Any, number: int) -> None:
        self.number = number
        self.handle = _native.make(opener, number)
        weakref.finalize(self, library.moiety_py_device_close, self.handle).atexit = False


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.cpu: _Device | None = None
        self.gpus: dict[int, _Device] = {}


_own = _OfThisThread()


def cpu_handle() -> ctypes.c_void_p:
    if _own.cpu is None or _own.cpu.number != torch.get_num_threads():
        _own.cpu = _Device(library.moiety_py_cpu_open, torch.get_num_threads())
    return _own.cpu.handle


@contextmanager
def engine_on(device: torch.device, bf16: bool = False) -> Iterator[ctypes.c_void_p]:
    """Goes around a call that computes. A GPU takes PyTorch's current stream, and its memory."""
    if device == HOST:
        yield cpu_handle()
        return
    scratch: list[torch.Tensor] = []
    failures: list[BaseException] = []

    def lend(size: int) -> int | None:
        try:
            scratch.clear()
            scratch.append(torch.empty(size, dtype=torch.uint8, device=device))
            return scratch[0].data_ptr()
        except BaseException as failure:  # none can pass through C
            failures.append(failure)
            return None

    with torch.cuda.device(device):
        if device.index not in _own.gpus:
            _own.gpus[device.index] = _Device(library.moiety_py_gpu_open, device.index)
        handle, lender = _own.gpus[device.index].handle, ScratchAllocator(lend)
        library.moiety_py_gpu_enter(handle, torch.cuda.current_stream().cuda_stream, lender, bf16)
        try:
            yield handle
        finally:
            error = _native.Error()
            status = library.moiety_py_gpu_leave(handle, ctypes.byref(error))
            scratch.clear()
            if failures:
                raise failures.pop()
            _native.check(status, error)


def multiplies_in_bf16(x: torch.Tensor) -> bool:
    """Where PyTorch's own products would, on a GPU."""
    casts = x.is_cuda and torch.is_autocast_enabled("cuda")
    return x.is_cuda and (torch.get_autocast_dtype("cuda") if casts else x.dtype) == torch.bfloat16

"""The C library's device handles. A handle owns scratch memory, so each thread has its own."""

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
        self.handle = _native.create(opener, number)
        weakref.finalize(self, library.moiety_py_device_close, self.handle).atexit = False


class _ThreadDevices(threading.local):
    def __init__(self) -> None:
        self.cpu: _Device | None = None
        self.gpus: dict[int, _Device] = {}


_devices = _ThreadDevices()


def cpu_handle() -> ctypes.c_void_p:
    if _devices.cpu is None or _devices.cpu.number != torch.get_num_threads():
        _devices.cpu = _Device(library.moiety_py_cpu_open, torch.get_num_threads())
    return _devices.cpu.handle


@contextmanager
def native_device(device: torch.device, bf16: bool = False) -> Iterator[ctypes.c_void_p]:
    """Yields the C device for one call. On a GPU it uses PyTorch's current stream and allocator."""
    if device == HOST:
        yield cpu_handle()
        return
    scratch: list[torch.Tensor] = []
    failures: list[BaseException] = []

    def allocate(size: int) -> int | None:
        try:
            scratch.clear()
            scratch.append(torch.empty(size, dtype=torch.uint8, device=device))
            return scratch[0].data_ptr()
        except BaseException as failure:  # an exception cannot propagate through C
            failures.append(failure)
            return None

    with torch.cuda.device(device):
        if device.index not in _devices.gpus:
            _devices.gpus[device.index] = _Device(library.moiety_py_gpu_open, device.index)
        handle, allocator = _devices.gpus[device.index].handle, ScratchAllocator(allocate)
        library.moiety_py_gpu_enter(
            handle, torch.cuda.current_stream().cuda_stream, allocator, bf16
        )
        try:
            yield handle
        finally:
            error = _native.Error()
            status = library.moiety_py_gpu_leave(handle, ctypes.byref(error))
            scratch.clear()
            if failures:
                raise failures.pop()
            _native.check(status, error)


def uses_bf16_gemm(x: torch.Tensor) -> bool:
    """Whether PyTorch would run a GEMM on `x` in bf16. On the CPU, moiety never does."""
    casts = x.is_cuda and torch.is_autocast_enabled("cuda")
    return x.is_cuda and (torch.get_autocast_dtype("cuda") if casts else x.dtype) == torch.bfloat16

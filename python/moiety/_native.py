"""The C library, through ctypes, which releases the GIL for each call.

This mirrors include/moiety/moiety.h and python/native/native.h.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

PathName = str | os.PathLike[str]

# In the order of the C enumerations.
ACTIVATIONS = (
    *("swiglu", "relu", "gelu", "gelu_tanh", "silu"),
    *("leaky_relu", "squared_relu", "star_relu", "smelu"),
)
BALANCE_KINDS = ("layer", "first_choice", "pooled")
NORM_PLACES = ("before", "after_sum", "after_branch")
ROUTE, APPLY, BACKWARD = range(3)
COUNT_ROWS, COUNT_CHOSEN, COUNT_FIRST, COUNT_KINDS = range(4)
WEIGHTS_AND_OPTIMIZER = 2
MAX_EXPERTS = 65536
PATH_BYTES = 4096

# For each moiety_status, from 1 on.
_EXCEPTIONS = (
    *(ValueError, MemoryError, OSError, FloatingPointError),
    *(RuntimeError, ValueError, RuntimeError),
)


class Error(ctypes.Structure):
    _fields_ = (("message", ctypes.c_char * 2048),)


class Message(ctypes.Structure):
    _fields_ = (("rank", c_int), ("incoming", c_bool), ("data", c_void_p), ("bytes", c_size_t))


class Pair(ctypes.Structure):
    _fields_ = (("value", c_void_p), ("grad", c_void_p))


class Memory(ctypes.Structure):
    _fields_ = (("memory", c_void_p), ("bytes", c_size_t))


Exchange = ctypes.CFUNCTYPE(c_bool, POINTER(Message), c_size_t, c_double, POINTER(Error))
Sum = ctypes.CFUNCTYPE(c_bool, c_void_p, c_size_t, c_double, POINTER(Error))
Lender = ctypes.CFUNCTYPE(c_void_p, c_size_t)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class LayerCall(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "width hidden experts top_k router_rows activation"),
        *_fields(c_int64, "sigmoid normalise groups top_groups by_priority"),
        *_fields(c_double, "scale capacity_factor noise jitter"),
        ("seed", ctypes.c_uint64),
        *_fields(c_int64, "first rank ranks ep tokens gpu bf16"),
        *_fields(c_void_p, "dev world"),
        ("direct", Exchange),
        *_fields(Pair, "x y router router_bias selection_bias anchors temperature"),
        *_fields(Pair, "up up_bias down down_bias"),
        ("places", c_void_p),
        *_fields(c_int64, "heads both_ways window rotary two_streams norm_place"),
        *_fields(c_double, "skip_scale attention_dropout residual_dropout feed_dropout"),
        *_fields(c_int64, "sequences real_count"),
        *_fields(c_void_p, "starts real_rows real_places"),
        *_fields(Pair, "attention_norm attention_norm_bias qkv qkv_bias out out_bias"),
        *_fields(Pair, "mlp_norm mlp_norm_bias final_norm final_norm_bias"),
        ("counts", c_void_p),
        ("sums", Pair),
        *_fields(Memory, "routed applied work"),
    )


_P = c_void_p
# The result, and then the arguments.
_SIGNATURES: dict[str, list[Any]] = {
    "version": [c_char_p],
    "comm_open": [c_int, _P, _P],
    "comm_rank": [c_int, _P],
    "comm_size": [c_int, _P],
    "comm_agree": [c_int, _P, c_int, _P],
    "comm_close": [c_int, _P, _P],
    "run_load": [c_int, _P, c_char_p, _P, c_size_t, _P],
    "run_accept_changes": [None, _P],
    "run_free": [None, _P],
    "trainer_open": [c_int, _P, _P, _P, _P],
    "trainer_open_from": [c_int, _P, _P, _P, _P, _P],
    "trainer_done": [c_bool, _P],
    "trainer_step": [c_int, _P, _P],
    "trainer_wait": [c_int, _P, _P],
    "trainer_save": [c_int, _P, _P],
    "trainer_value": [c_double, _P, c_char_p],
    "trainer_checkpoint": [c_char_p, _P],
    "trainer_next_note": [c_char_p, _P],
    "trainer_collect": [c_int, _P, _P, c_int, c_int, _P],
    "trainer_free": [None, _P],
    "model_serialize": [c_int, _P, _P, _P, _P],
    "model_deserialize": [c_int, _P, c_char_p, c_size_t, c_int, _P],
    "model_free": [None, _P],
    "inspect": [c_int, _P, c_char_p, _P, _P, _P],
    "py_comm": [c_int, _P, c_int, c_int, c_double, Exchange, Sum, _P],
    "py_comm_free": [None, _P],
    "py_cpu_open": [c_int, _P, c_int, _P],
    "py_gpu_open": [c_int, _P, c_int, _P],
    "py_gpu_enter": [None, _P, _P, Lender, c_bool],
    "py_gpu_leave": [c_int, _P, _P],
    "py_device_close": [None, _P],
    "py_layer": [c_int, _P, c_int, c_bool, _P],
    "py_balance": [None, _P, c_int, c_int64, c_int64, c_int64, _P, _P],
    "py_nudge": [None, _P, _P, _P, c_int64, c_double],
    "py_drop": [None, _P, _P, c_int64, c_int64, c_double, ctypes.c_uint64, c_int64, _P],
    "py_jitter": [None, _P, _P, c_int64, c_int64, c_double, ctypes.c_uint64, _P],
    "py_describe_stack": [c_int, _P, c_char_p, c_char_p, _P],
    "py_find_model": [c_int, _P, c_char_p, _P],
    "py_tensor_name": [c_char_p, c_char_p, c_int, c_bool],
    "py_main": [c_int, c_int, _P, _P],
    "py_output_dir": [c_char_p, _P],
    "py_folder_is_free": [c_int, _P, _P, c_int64, _P, _P],
    "py_is_saving": [c_bool, _P],
    "py_leave_save": [c_int, _P, _P],
    "py_metrics": [_P, _P],
    "py_free": [None, _P],
}


def _how_to_load(path: Path) -> str:
    """The loader stops at the first library that is missing, and ldd lists them all."""
    listing = ""
    with suppress(OSError):
        listing = subprocess.run(["ldd", path], capture_output=True, text=True).stdout
    missing = re.findall(r"(\S+)\.so\.(\d+) => not found", listing)
    if not missing:
        return "build and install the package on this machine, with `pip install` of its source"
    # Debian names a library's package after its file.
    packages = [f"{name}{'-' * name[-1].isdigit()}{version}" for name, version in missing]
    return f"on Debian or Ubuntu, run as root: apt-get install {' '.join(packages)}"


def _load() -> ctypes.CDLL:
    # An editable install keeps the library apart from the source.
    paths = [Path(folder, "libmoiety_python.so") for folder in sys.modules["moiety"].__path__]
    path = next((path for path in paths if path.exists()), paths[0])
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as problem:
        message = f"cannot load moiety's C library: {problem}; {_how_to_load(path)}"
        raise ImportError(message) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"moiety_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


library = _load()


def check(status: int, error: Error) -> None:
    if status:
        raise _EXCEPTIONS[status - 1](error.message.decode(errors="replace"))


def call(function: Any, *arguments: object) -> None:
    """Calls a function whose last argument is the error, and raises that."""
    error = Error()
    check(function(*arguments, byref(error)), error)


def make(function: Any, *arguments: object) -> c_void_p:
    """Likewise for one whose first argument is what it makes."""
    made = c_void_p()
    call(function, byref(made), *arguments)
    return made


def take_json(address: c_void_p | int) -> Any:
    try:
        return json.loads(ctypes.string_at(address))
    finally:
        library.moiety_py_free(address)


def find_model(name: PathName) -> Path:
    """By its path, its run's output folder, or its name in the local hub cache."""
    folder = ctypes.create_string_buffer(PATH_BYTES)
    call(library.moiety_py_find_model, folder, os.fsencode(name))
    return Path(os.fsdecode(folder.value))

"""The entry point of the `moiety` command and of `python -m moiety`."""

import ctypes
import importlib.util
import os
import signal
import sys

from moiety._native import library
from moiety._world import started_by_torchrun

EXIT_FAILED, EXIT_BAD_INPUT = 1, 2


def _require_torch(purpose: str) -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "safetensors")):
        message = f"{purpose} needs PyTorch; run `pip install torch safetensors numpy`"
        print(f"moiety: error: {message}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)


def _run_in_c(argv: list[str], world: ctypes.c_void_p | None = None) -> int:
    # Python's signal handlers would not run until the C command has returned.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    arguments = (ctypes.c_char_p * (len(argv) + 2))(b"moiety", *map(os.fsencode, argv))
    return int(library.moiety_py_main(len(argv) + 1, arguments, world))


def _train_under_torchrun(argv: list[str]) -> int:
    _require_torch("training under torchrun")
    from moiety.torch._mesh import Mesh, communicator_of, destroy_process_group
    from moiety.torch._torch_comm import TorchComm

    try:
        comm = TorchComm(communicator_of(Mesh()))
    except (RuntimeError, ValueError) as error:
        print(f"moiety: error: cannot join torchrun's other ranks: {error}", file=sys.stderr)
        return EXIT_FAILED
    status = _run_in_c(argv, comm.release())
    destroy_process_group()
    return status


def main() -> int:
    argv = sys.argv[1:]
    if argv[:2] == ["help", "import"]:
        argv = ["import", "--help"]
    if argv[:1] == ["import"]:
        _require_torch("`moiety import`")
        from moiety.torch._importing.command import run

        return run(argv[1:])
    if argv[:1] == ["train"] and started_by_torchrun() and os.environ["WORLD_SIZE"] != "1":
        return _train_under_torchrun(argv)
    return _run_in_c(argv)


if __name__ == "__main__":
    sys.exit(main())

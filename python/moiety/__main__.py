"""The moiety command."""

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


def _run_in_c(words: list[str], world: ctypes.c_void_p | None = None) -> int:
    # Python's handlers would only run once the command is over.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    arguments = (ctypes.c_char_p * (len(words) + 2))(b"moiety", *map(os.fsencode, words))
    return int(library.moiety_py_main(len(words) + 1, arguments, world))


def _train_under_torchrun(words: list[str]) -> int:
    _require_torch("training under torchrun")
    from moiety.torch._link import Link
    from moiety.torch._mesh import Mesh, leave_job, ranks_of

    try:
        link = Link(ranks_of(Mesh()))
    except (RuntimeError, ValueError) as problem:
        print(f"moiety: error: cannot join torchrun's other ranks: {problem}", file=sys.stderr)
        return EXIT_FAILED
    status = _run_in_c(words, link.hand_over())
    leave_job()
    return status


def main() -> int:
    words = sys.argv[1:]
    if words[:2] == ["help", "import"]:
        words = ["import", "--help"]
    if words[:1] == ["import"]:
        _require_torch("`moiety import`")
        from moiety.torch._importing.command import run

        return run(words[1:])
    if words[:1] == ["train"] and started_by_torchrun() and os.environ["WORLD_SIZE"] != "1":
        return _train_under_torchrun(words)
    return _run_in_c(words)


if __name__ == "__main__":
    sys.exit(main())

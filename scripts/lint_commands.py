"""Writes the compile commands that clang-tidy checks: lint_commands.py BUILD_FOLDER OUTPUT_FOLDER

The CPU kernels are one source that is compiled for each instruction set. Checking them for one is
enough, except for the microkernel, which includes each set's own header and assembly.
"""

import json
import sys
from pathlib import Path


def main() -> None:
    build, output = map(Path, sys.argv[1:])
    kept, seen = [], set()
    for command in json.loads((build / "compile_commands.json").read_text()):
        source = Path(command["file"])
        if source not in seen or source.parent.name != "kernels" or source.name == "microkernel.c":
            kept.append(command)
        seen.add(source)
    output.mkdir(exist_ok=True)
    (output / "compile_commands.json").write_text(json.dumps(kept))


if __name__ == "__main__":
    main()

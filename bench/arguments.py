"""The command-line arguments that the benchmarks have in common."""

import argparse
from collections.abc import Collection
from pathlib import Path


def parser_for(
    description: str | None, names: Collection[str] = (), threads: int = 0, repeats: int = 3
) -> argparse.ArgumentParser:
    """`names` are the parts that a user may select. A nonzero `threads` adds --threads."""
    parser = argparse.ArgumentParser(description=description)

    def known(name: str) -> str:
        return name if name in names else parser.error(f"no {name}; there are {', '.join(names)}")

    if names:
        parser.add_argument("names", nargs="*", type=known, metavar="NAME", help=", ".join(names))
    if threads:
        parser.add_argument("--threads", type=int, default=threads)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--repeats", type=int, default=repeats)
    return parser

"""Checks that the includes of the C sources follow the order of folders in docs/architecture.md.

A folder includes only from the folders listed above it. The command uses only the public interface,
and a subfolder, such as a device's, is private to its parent folder.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCES = {".c", ".h", ".cu", ".cuh"}
PUBLIC = "include/moiety"
JSON_HELPERS = Path("src/formats/json.h")  # the command reads and prints JSON with these


def listed_folders(root: Path) -> list[str]:
    table = (root / "docs/architecture.md").read_text().split("## Folders")[1].split("\n## ")[0]
    return re.findall(r"^\| `(\S+)` \|", table, re.MULTILINE)


def included(root: Path, source: Path) -> Iterator[tuple[int, Path]]:
    """Yields the line number and the path from the root of each project file that is included."""
    for number, line in enumerate(source.read_text().splitlines(), 1):
        if match := re.match(r'\s*#\s*include\s*["<](.+?)[">]', line):
            places = (source.parent, root / "src", root / "include", root)
            found = [place / match[1] for place in places if (place / match[1]).is_file()]
            if found:
                yield number, found[0].resolve().relative_to(root)


def violation(folders: list[str], source: Path, header: Path) -> str | None:
    own, other = (next((f for f in folders if p.is_relative_to(f)), None) for p in (source, header))
    if own is None or other is None:
        return "add its folder to the table in docs/architecture.md"
    if own == other:
        return None
    if folders.index(other) > folders.index(own):
        return f"{other} comes after {own}; move what is needed up, or pass it in"
    if own == "cli" and other != PUBLIC and header != JSON_HELPERS:
        return "the command uses only the public interface"
    return f"that is private to {other}" if header.parent != Path(other) else None


def violations(root: Path) -> Iterator[str]:
    folders = listed_folders(root)
    for top in sorted({folder.split("/")[0] for folder in folders}):
        for source in sorted(path for path in (root / top).rglob("*") if path.suffix in SOURCES):
            name = source.relative_to(root)
            for line, header in included(root, source):
                if why := violation(folders, name, header):
                    yield f"{name}:{line}: includes {header}: {why}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parents[1])) or None)

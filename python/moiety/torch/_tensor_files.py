"""A set of safetensors files with their index, as transformers lays them out."""

import json
import math
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moiety.torch._atomic import sync
from moiety.torch._placement import elements
from moiety.torch._ranks import Ranks

FILE_BYTES = 1 << 30  # the most in a file, unless one tensor is larger
JSON_BYTES = 256 << 20  # the most in an index, or any other JSON file


@dataclass(frozen=True)
class Item:
    name: str
    size: int  # in bytes
    fetch: Callable[[int], Tensor | None]  # collective: a copy for that rank, and None elsewhere


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            crc = zlib.crc32(piece, crc)
    return crc


def regular(path: Path) -> Path:
    """Opening a pipe would wait for ever, and a device need not end."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder, a pipe or a device; restore the file from a copy")
    return path


def read_json(path: Path) -> dict[str, Any]:
    if regular(path).stat().st_size > JSON_BYTES:
        raise ValueError(
            f"{path} is larger than the limit of {JSON_BYTES} bytes; restore it from a copy"
        )
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as problem:
        raise ValueError(f"{path} is damaged: {problem}; restore it from a copy") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it is no JSON object; restore it from a copy")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def indexed_files(index: Path) -> list[Path]:
    """Refuses an index that names a file which is not beside it."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{index} is damaged: it has no weight_map; restore it from a copy")
    names = sorted(set(places.values()))
    for name in names:
        if Path(name).name != name or not os.path.isfile(index.parent / name):
            raise FileNotFoundError(f"{index} names {name}, which is not beside it; restore that")
    return [index.parent / name for name in names]


def _pack(stem: str, items: Sequence[Item]) -> dict[str, list[Item]]:
    files: list[list[Item]] = [[]]
    size = 0
    for item in items:
        if files[-1] and size + item.size > FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(item)
        size += item.size
    if len(files) == 1:
        return {f"{stem}.safetensors": files[0]}
    return {f"{stem}-{n:05}-of-{len(files):05}.safetensors": f for n, f in enumerate(files, 1)}


def _write(path: Path, tensors: dict[str, Tensor]) -> int:
    try:
        path.touch()
        mode = path.stat().st_mode  # safetensors makes a file that only its owner can read
        save_file(tensors, path, {"format": "pt"})
        path.chmod(mode)
        sync(path)
    except (OSError, SafetensorError) as problem:
        raise OSError(
            f"cannot write {path}: {problem}; the earlier save, if any, is whole"
        ) from None
    return checksum(path)


def write_tensors(folder: Path, stem: str, items: Sequence[Item], ranks: Ranks) -> dict[str, int]:
    """Collective. The ranks write a file each at a time. Returns the files' checksums."""
    files = _pack(stem, items)
    names, checksums = list(files), {}
    for first in range(0, len(names), ranks.size):
        turn = names[first : first + ranks.size]
        mine = {
            item.name: tensor
            for writer, name in enumerate(turn)
            for item in files[name]
            if (tensor := item.fetch(writer)) is not None
        }
        with ranks.together():
            if ranks.rank < len(turn):
                checksums[turn[ranks.rank]] = _write(folder / turn[ranks.rank], mine)
        del mine
    with ranks.together():
        if ranks.rank == 0 and len(names) > 1:
            index = {
                "metadata": {"total_size": sum(item.size for item in items)},
                "weight_map": {item.name: name for name in names for item in files[name]},
            }
            write_json(folder / f"{stem}.safetensors.index.json", index)
    return dict(sorted(pair for theirs in ranks.gather(checksums) for pair in theirs.items()))


class TensorFiles:
    """Reads any run of a tensor's elements, and little else."""

    def __init__(self, folder: Path, stem: str) -> None:
        self.folder = folder
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if not single.exists() and not index.exists():
            mend = "name a folder that moiety.torch.save or transformers wrote"
            if any(folder.glob("*.bin")):
                mend = f"convert its .bin files with `python -m moiety import {folder} NEW`"
            raise FileNotFoundError(f"there is no {single}; {mend}")
        self._files: dict[str, Any] = {}
        for path in [single] if single.exists() else indexed_files(index):
            try:
                file = safe_open(regular(path), "pt")
            except SafetensorError as problem:
                raise ValueError(f"{path} is damaged: {problem}; restore it from a copy") from None
            if twice := self._files.keys() & file.keys():
                raise ValueError(f"{path} holds {min(twice)}, as another shard does; keep one")
            self._files |= dict.fromkeys(file.keys(), file)
        self.names = self._files.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())

    def read(self, name: str, span: range) -> Tensor:
        """Flat, and perhaps a view of the file."""
        shape, file = self.shape(name), self._files[name]
        if not math.prod(shape) or not shape:
            return elements(file.get_tensor(name), span)
        each = math.prod(shape[1:])
        first = min(span.start // each, shape[0] - 1)
        rows = file.get_slice(name)[first : max(-(-span.stop // each), first + 1)]
        return elements(rows, span, first * each)

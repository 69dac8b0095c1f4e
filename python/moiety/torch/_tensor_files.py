"""Reads and writes sharded safetensors files with an index, in transformers' layout."""

import json
import math
import os
import zlib
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moiety.torch._atomic import fsync
from moiety.torch._collectives import Communicator
from moiety.torch._placement import elements

FILE_BYTES = 1 << 30  # the size limit of a file, unless one tensor is larger
JSON_BYTES = 256 << 20  # the size limit of an index or any other JSON file


@dataclass(frozen=True)
class TensorToSave:
    name: str
    size: int  # in bytes
    fetch: Callable[[int], Tensor | None]  # collective: returns a copy on the given rank, else None


def file_crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc


def require_regular_file(path: Path) -> Path:
    """Opening a pipe could block for ever, and a device may have no end."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder, a pipe or a device; restore the file from a copy")
    return path


def read_json(path: Path) -> dict[str, Any]:
    if require_regular_file(path).stat().st_size > JSON_BYTES:
        raise ValueError(
            f"{path} is larger than the limit of {JSON_BYTES} bytes; restore it from a copy"
        )
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}; restore it from a copy") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it is not a JSON object; restore it from a copy")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def indexed_files(index: Path) -> list[Path]:
    """The files that an index names. They must be in the index's folder."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) for name in weight_map.values()
    ):
        raise ValueError(f"{index} is damaged: it has no weight_map; restore it from a copy")
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).name != name or not os.path.isfile(index.parent / name):
            raise FileNotFoundError(f"{index} names {name}, which is not beside it; restore it")
    return [index.parent / name for name in names]


def _assign_to_files(stem: str, items: Sequence[TensorToSave]) -> dict[str, list[TensorToSave]]:
    files: list[list[TensorToSave]] = [[]]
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
        fsync(path)
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"cannot write {path}: {error}; the earlier save, if any, is intact"
        ) from None
    return file_crc32(path)


def write_tensors(
    folder: Path, stem: str, items: Sequence[TensorToSave], comm: Communicator
) -> dict[str, int]:
    """Writes the tensors, one file per rank at a time. Returns the files' CRC-32. Collective."""
    files = _assign_to_files(stem, items)
    names, checksums = list(files), {}
    for first in range(0, len(names), comm.size):
        batch = names[first : first + comm.size]
        tensors = {
            item.name: tensor
            for writer, name in enumerate(batch)
            for item in files[name]
            if (tensor := item.fetch(writer)) is not None
        }
        with comm.failing_together():
            if comm.rank < len(batch):
                checksums[batch[comm.rank]] = _write(folder / batch[comm.rank], tensors)
        del tensors
    with comm.failing_together():
        if comm.rank == 0 and len(names) > 1:
            index = {
                "metadata": {"total_size": sum(item.size for item in items)},
                "weight_map": {item.name: name for name in names for item in files[name]},
            }
            write_json(folder / f"{stem}.safetensors.index.json", index)
    return dict(
        sorted(pair for theirs in comm.all_gather_object(checksums) for pair in theirs.items())
    )


class TensorFiles:
    """Reads a range of a tensor's elements, without reading the whole tensor."""

    def __init__(self, folder: Path, stem: str) -> None:
        self.folder = folder
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if not single.exists() and not index.exists():
            fix = "name a folder that moiety.torch.save or transformers wrote"
            if any(folder.glob("*.bin")):
                fix = f"convert its .bin files with `python -m moiety import {folder} NEW`"
            raise FileNotFoundError(f"there is no {single}; {fix}")
        self._files: dict[str, Any] = {}
        for path in [single] if single.exists() else indexed_files(index):
            try:
                file = safe_open(require_regular_file(path), "pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}; restore it from a copy") from None
            if duplicates := self._files.keys() & file.keys():
                raise ValueError(f"{path} holds {min(duplicates)}, as another shard does; keep one")
            self._files |= dict.fromkeys(file.keys(), file)
        self.names: Set[str] = self._files.keys()

    def dtype(self, name: str) -> str:
        """The format's name for the stored dtype, such as BF16."""
        return str(self._files[name].get_slice(name).get_dtype())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())

    def read(self, name: str, span: range) -> Tensor:
        """Returns the elements `span` as a flat tensor, which may be a view of the mapped file."""
        shape, file = TensorFiles.shape(self, name), self._files[name]
        if not math.prod(shape) or not shape:
            return elements(file.get_tensor(name), span)
        row_size = math.prod(shape[1:])
        first = min(span.start // row_size, shape[0] - 1)
        rows = file.get_slice(name)[first : max(-(-span.stop // row_size), first + 1)]
        return elements(rows, span, first * row_size)

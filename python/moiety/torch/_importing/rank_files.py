"""Finds, orders and opens the per-rank checkpoint files of other libraries."""

import argparse
import glob
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from moiety._native import PathName

Source = PathName | Mapping[str, Any]

COLOSSAL_NAME = re.compile(r"-stage-\d+-(\d+)-shard-\d+\.\w+$")
_UNSHARDED_NAME = re.compile(r"(^|/)(pytorch_)?model-\d{5}(-of-\d{5})?\.\w+$")
_MEGATRON_NAME = re.compile(r"mp_rank_(\d+)(?:_\d{3})?(?:_dp_rank_(\d+))?/")


@dataclass(frozen=True)
class RankState:
    """What one rank saved. `name` is for messages."""

    name: str
    tensors: dict[str, Tensor]
    prefix: str = ""
    tensor_parallel_rank: int = 0

    def get(self, key: str) -> Tensor | None:
        return self.tensors.get(self.prefix + key)

    def require(self, key: str) -> Tensor:
        tensor = self.get(key)
        if tensor is None:
            raise ValueError(
                f"{self.name} lacks {self.prefix}{key}; pass each rank's complete file only"
            )
        return tensor


def _flattened(content: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{path}{key}.")
        elif isinstance(value, Tensor):
            yield f"{path}{key}", value.detach()


def open_tensors(path: Path) -> dict[str, Tensor]:
    """Memory-maps a file's tensors. No code in the file is run."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}; name each rank's, or a glob for them")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # Megatron's arguments
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        if error.filename:
            raise
        raise ValueError(f"{path} is damaged; restore it from a copy") from error
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, or has objects or an old format that weights_only loading "
            "refuses; if you trust it, torch.load it yourself and save the state dict alone"
        ) from error
    if not isinstance(content, Mapping):
        raise ValueError(f"{path} holds a {type(content).__name__}; save the model's state_dict()")
    return dict(_flattened(content))


def _expanded(pattern: PathName) -> list[PathName]:
    text = os.fspath(pattern)
    if os.path.exists(text):
        return [text]
    found = sorted(glob.glob(text.replace("{rank}", "*").replace("{size}", "*")))
    if not found:
        raise FileNotFoundError(f"no file matches {text}; name each rank's, or a glob for them")
    return list(found)


def _in_rank_order(names: list[str]) -> list[str]:
    """Sorts the names numerically by the one number in which they differ, or else leaves them."""
    places = [_MEGATRON_NAME.search(name) for name in names]
    if all(places):
        ranks = [int(place[2] or 0) for place in places if place]
        return [name for _, name in sorted(zip(ranks, names, strict=True))]
    parts = [re.split(r"(\d+)", name) for name in names]
    if len(set(map(len, parts))) != 1:
        return names
    varying = [i for i, column in enumerate(zip(*parts, strict=True)) if len(set(column)) > 1]
    if len(varying) != 1 or varying[0] % 2 == 0:
        return names
    numbered = sorted(
        (int(part[varying[0]]), name) for part, name in zip(parts, names, strict=True)
    )
    for (number, name), (following, _) in pairwise(numbered):
        if following != number + 1:
            raise ValueError(
                f"number {number + 1} is missing after {name}; pass every rank's file. For an "
                "expert group of ranks that are not neighbours, pass its state dicts"
            )
    return [name for _, name in numbered]


def _require_all_ranks(names: list[str]) -> None:
    """Checks the number of files, if their names state it as "N-of-M"."""
    stated = [re.search(r"(\d+)-of-(\d+)", Path(name).name) for name in names]
    sizes = {int(found[2]) for found in stated if found}
    if all(stated) and sizes != {len(names)}:
        raise ValueError(
            f"{names[0]} is one of {' or '.join(map(str, sorted(sizes)))} files, but {len(names)} "
            "were given; pass every rank's. For a smaller expert group, pass its state dicts"
        )


def open_ranks(sources: Source | Iterable[Source]) -> list[RankState]:
    """Opens the files in rank order, and merges those that belong to one rank."""
    if isinstance(sources, str | os.PathLike):
        sources = _expanded(sources)
    given = [sources] if isinstance(sources, Mapping) else list(sources)
    if not given:
        raise ValueError("no files were given; pass each rank's")
    names = [os.fspath(source) for source in given if not isinstance(source, Mapping)]
    states = [dict(_flattened(source)) for source in given if isinstance(source, Mapping)]
    if names and states:
        raise TypeError("both paths and state dicts were given; pass either")
    if states:
        return [RankState(f"state dict {number}", state) for number, state in enumerate(states)]
    if len({os.path.realpath(name) for name in names}) < len(names):
        raise ValueError(f"a file is given twice in {names}; pass each rank's once")
    shared: dict[str, Tensor] = {}
    for name in [name for name in names if name.endswith(".master")]:  # Swin-MoE's dense part
        shared |= open_tensors(Path(name))
        names.remove(name)
    _require_all_ranks(names)

    ranks: dict[tuple[int, int], RankState] = {}
    for position, name in enumerate(_in_rank_order(names)):
        colossal, megatron = COLOSSAL_NAME.search(name), _MEGATRON_NAME.search(name)
        place = (0, 0 if _UNSHARDED_NAME.search(name) else position)
        if colossal:
            place = 0, int(colossal[1])
        elif megatron:
            place = int(megatron[1]), int(megatron[2] or 0)
        rank = ranks.setdefault(place, RankState(name, dict(shared), "", place[0]))
        rank.tensors.update(open_tensors(Path(name)))
    return [ranks[place] for place in sorted(ranks)]

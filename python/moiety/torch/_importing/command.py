"""moiety import"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from moiety._native import library, make, take_json
from moiety.torch._atomic import replacing
from moiety.torch._importing.layers import colossal, layers_in
from moiety.torch._importing.rank_files import COLOSSAL_NAME, RankState, open_ranks
from moiety.torch._names import SavedNames
from moiety.torch._placement import elements
from moiety.torch._ranks import Ranks
from moiety.torch._tensor_files import Item, indexed_files, read_json, write_tensors

_COMPANIONS = (
    *("config.json", "generation_config.json", "chat_template.*", "tokenizer*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "spiece.model"),
)


def _weight_files(folder: Path) -> list[Path]:
    """Where every rank wrote the same keys, the index names only one of their files."""
    for stem, suffix in (("pytorch_model", ".bin"), ("model", ".safetensors")):
        index = folder / f"{stem}{suffix}.index.json"
        listed = sorted(folder.glob(f"{stem}*{suffix}"))
        indexed = indexed_files(index) if index.exists() else []
        by_rank = [path for path in listed if COLOSSAL_NAME.search(path.name)]
        if files := by_rank or indexed or listed:
            return files
    raise FileNotFoundError(
        f"{folder} has no pytorch_model*.bin or model*.safetensors; name the folder of the weights"
    )


def _without_wrapper(rank: RankState) -> RankState:
    return replace(rank, tensors={k.removeprefix("module."): v for k, v in rank.tensors.items()})


def _copy_of(tensor: Tensor, _writer: int) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _items(ranks: list[RankState]) -> Iterator[Item]:
    """A stacked layer is put together when it is written, so that only one is in memory."""
    prefixes = [prefix for prefix, reader in layers_in(ranks).items() if reader is colossal]
    stacked = tuple(prefix + name for prefix in prefixes for name in ("experts.", "gate_weight"))
    plain: dict[str, Tensor] = {}
    for rank in ranks:
        for name, tensor in rank.tensors.items():
            if name.startswith(stacked):
                continue
            if plain.setdefault(name, tensor) is not tensor and not plain[name].equal(tensor):
                raise ValueError(f"{name} differs between the ranks' files; keep one checkpoint's")
    yield from (Item(name, t.nbytes, partial(_copy_of, t)) for name, t in plain.items())

    @lru_cache(maxsize=1)
    def layer(prefix: str) -> dict[str, Tensor]:
        state = colossal([replace(rank, prefix=prefix) for rank in ranks])
        return {name: tensor.contiguous() for name, tensor in state.items()}

    def fetch(prefix: str, name: str, span: range, shape: tuple[int, ...], _writer: int) -> Tensor:
        return elements(layer(prefix)[name], span).view(shape).clone()

    for prefix in prefixes:
        for name, tensor in layer(prefix).items():
            ours = prefix.replace("block_sparse_moe", "mlp") + name
            for piece in SavedNames("mixtral").pieces(ours, tuple(tensor.shape)):
                size = len(piece.span) * tensor.element_size()
                yield Item(piece.name, size, partial(fetch, prefix, name, piece.span, piece.shape))


def _require_empty(folder: Path) -> list[Path]:
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; name a new folder")
    return []


def _require_complete(new: Path, source: Path) -> None:
    """Of a family that the C library knows, it also knows every tensor."""
    found = take_json(make(library.moiety_inspect, os.fsencode(new), None, None))
    kinds = read_json(new / "config.json").get("architectures") or ["ForCausalLM"]
    if "parameters" in found and "unusable" in found and str(kinds[0]).endswith("ForCausalLM"):
        problem = found["unusable"].replace(str(new), str(source))
        raise ValueError(f"the files are not the whole model of their config.json: {problem}")


def _convert(source: Path, target: Path) -> dict[str, object]:
    if not source.is_dir():
        raise FileNotFoundError(f"there is no folder {source}; name the one that has the weights")
    folders = [source, source / "modeling"] if (source / "modeling").is_dir() else [source]
    companions = {
        path.name: path
        for folder in folders
        for pattern in _COMPANIONS
        for path in folder.glob(pattern)
        if path.is_file()
    }
    files = _weight_files(folders[-1])
    if "config.json" not in companions:
        raise FileNotFoundError(f"{folders[-1]} has no config.json; put the model's there")
    read_json(companions["config.json"])
    with replacing(target, Ranks(), _require_empty) as new:
        items = list(_items([_without_wrapper(rank) for rank in open_ranks(files)]))
        write_tensors(new, "model", items, Ranks())
        for name, path in companions.items():
            shutil.copyfile(path, new / name)
        _require_complete(new, source)
    return {"path": str(target), "tensors": len(items), "bytes": sum(item.size for item in items)}


def run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "moiety import",
        description="Turns a Mixtral that ColossalAI saved, or any Hugging Face folder of .bin "
        "weights, into a folder of safetensors that transformers opens. No code in them is run.",
        epilog="example: moiety import checkpoints/epoch-0_step-500 models/tuned",
    )
    parser.add_argument("source", metavar="IN", type=Path, help="has the weights and config.json")
    parser.add_argument("target", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    arguments = parser.parse_args(words)
    if words.count("--json") > 1:
        parser.error("--json is given twice; keep one")
    try:
        made = _convert(arguments.source, arguments.target)
    except (ValueError, OSError) as problem:
        print(f"moiety: error: {problem}", file=sys.stderr)
        bad_input = ValueError | FileNotFoundError | FileExistsError | NotADirectoryError
        return 2 if isinstance(problem, bad_input) else 1
    print(json.dumps(made) if arguments.json else "{path}: {tensors} tensors".format(**made))
    return 0

"""The `moiety import` command, which converts .bin and ColossalAI checkpoints to safetensors."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from moiety._native import create, library, parse_and_free_json
from moiety.torch._atomic import replacing
from moiety.torch._collectives import Communicator
from moiety.torch._importing.layers import colossal, layers_in
from moiety.torch._importing.rank_files import COLOSSAL_NAME, RankState, open_ranks
from moiety.torch._names import SavedNames
from moiety.torch._placement import elements
from moiety.torch._prediction_layers import PREDICTION_LAYERS
from moiety.torch._tensor_files import (
    TensorToSave,
    indexed_files,
    read_json,
    write_json,
    write_tensors,
)
from moiety.torch._tokenizer_files import read_tokenizer_files, write_files

_CONFIGS = ("config.json", "generation_config.json")


def _weight_files(folder: Path) -> list[Path]:
    """The weight files. If all ranks wrote the same keys, the index names only one rank's files."""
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


def _items(ranks: list[RankState]) -> Iterator[TensorToSave]:
    """The tensors to save. MoE layers are assembled lazily, so only one is in memory."""
    prefixes = [prefix for prefix, reader in layers_in(ranks).items() if reader is colossal]
    stacked = tuple(prefix + name for prefix in prefixes for name in ("experts.", "gate_weight"))
    unstacked: dict[str, Tensor] = {}
    for rank in ranks:
        for name, tensor in rank.tensors.items():
            if name.startswith(stacked):
                continue
            if unstacked.setdefault(name, tensor) is not tensor and not unstacked[name].equal(
                tensor
            ):
                raise ValueError(f"{name} differs between the ranks' files; keep one checkpoint's")
    yield from (TensorToSave(name, t.nbytes, partial(_copy_of, t)) for name, t in unstacked.items())

    @lru_cache(maxsize=1)
    def layer(prefix: str) -> dict[str, Tensor]:
        state = colossal([replace(rank, prefix=prefix) for rank in ranks])
        return {name: tensor.contiguous() for name, tensor in state.items()}

    def fetch(prefix: str, name: str, span: range, shape: tuple[int, ...], _writer: int) -> Tensor:
        return elements(layer(prefix)[name], span).view(shape).clone()

    for prefix in prefixes:
        for name, tensor in layer(prefix).items():
            ours = prefix.replace("block_sparse_moe", "mlp") + name
            for part in SavedNames("mixtral").parts(ours, tuple(tensor.shape)):
                size = len(part.span) * tensor.element_size()
                yield TensorToSave(
                    part.name, size, partial(fetch, prefix, name, part.span, part.shape)
                )


def _require_empty(folder: Path) -> list[Path]:
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; name a new folder")
    return []


def _require_complete(new: Path, source: Path) -> None:
    """Checks that no tensor is missing, if the C library knows the model's family."""
    found = parse_and_free_json(create(library.moiety_inspect, os.fsencode(new), None, None))
    kinds = read_json(new / "config.json").get("architectures") or ["ForCausalLM"]
    if "parameters" in found and "unusable" in found and str(kinds[0]).endswith("ForCausalLM"):
        error = found["unusable"].replace(str(new), str(source))
        raise ValueError(
            f"the files do not hold the complete model that config.json describes: {error}"
        )


def _drop_missing_prediction_layers(path: Path, items: list[TensorToSave]) -> None:
    config = read_json(path)
    first = f"model.layers.{config.get('num_hidden_layers')}."
    if config.get(PREDICTION_LAYERS) and not any(item.name.startswith(first) for item in items):
        counts = config.keys() & {PREDICTION_LAYERS, "num_mtp_layers"}
        write_json(path, config | dict.fromkeys(counts, 0))


def _convert(source: Path, target: Path) -> dict[str, object]:
    if target.suffix.lower() == ".gguf":
        raise ValueError(
            f"{target} names a GGUF file, but import writes a folder of safetensors; name a "
            "folder, and convert that with llama.cpp's convert_hf_to_gguf.py"
        )
    if not source.is_dir():
        raise FileNotFoundError(f"there is no folder {source}; name the one that has the weights")
    folders = [source, source / "modeling"] if (source / "modeling").is_dir() else [source]
    configs = {name: f / name for f in folders for name in _CONFIGS if (f / name).is_file()}
    files = _weight_files(folders[-1])
    if "config.json" not in configs:
        raise FileNotFoundError(f"{folders[-1]} has no config.json; put the model's there")
    read_json(configs["config.json"])
    with replacing(target, Communicator(), _require_empty) as new:
        items = list(_items([_without_wrapper(rank) for rank in open_ranks(files)]))
        write_tensors(new, "model", items, Communicator())
        write_files(new, {name: path.read_bytes() for name, path in configs.items()})
        for folder in folders:
            write_files(new, read_tokenizer_files(folder))
        _drop_missing_prediction_layers(new / "config.json", items)
        _require_complete(new, source)
    return {"path": str(target), "tensors": len(items), "bytes": sum(item.size for item in items)}


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "moiety import",
        description="Turns a Mixtral that ColossalAI saved, or any Hugging Face folder of .bin "
        "weights, into a folder of safetensors that transformers opens. No code in them is run.",
        epilog="example: moiety import checkpoints/epoch-0_step-500 models/tuned",
    )
    parser.add_argument("source", metavar="IN", type=Path, help="has the weights and config.json")
    parser.add_argument("target", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument("--json", action="count", help="print the result as JSON")
    arguments = parser.parse_args(argv)
    if (arguments.json or 0) > 1:
        parser.error("--json is given twice; give it once")
    try:
        summary = _convert(arguments.source, arguments.target)
    except (ValueError, OSError) as error:
        print(f"moiety: error: {error}", file=sys.stderr)
        bad_input = ValueError | FileNotFoundError | FileExistsError | NotADirectoryError
        return 2 if isinstance(error, bad_input) else 1
    print(json.dumps(summary) if arguments.json else "{path}: {tensors} tensors".format(**summary))
    return 0

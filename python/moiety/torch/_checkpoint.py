"""Saving and loading a model with its optimizer, on any number of ranks.

model*.safetensors           whole tensors; config.json too for a classifier or transformers' model
optimizer/state*.safetensors whole tensors, named PARAMETER/KEY
state.pt                     all that is small; it opens with weights_only
moiety.json                  the format's version, and each of those files' CRC-32
"""

import io
import pickle
import re
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moiety._native import PathName, find_model
from moiety.torch._atomic import last_whole, replacing
from moiety.torch._checks import some_of
from moiety.torch._mesh import ranks_of
from moiety.torch._model_files import is_weight, model_items, read_model
from moiety.torch._names import PRETRAINED, is_from_transformers, plain_name, unwrapped
from moiety.torch._optimizer_files import install, optimizer_items, read_optimizer
from moiety.torch._placement import Survey
from moiety.torch._ranks import STAGING, Ranks
from moiety.torch._replicas import drift_error, first_drifted
from moiety.torch._saved_config import write_config
from moiety.torch._stack import Classifier
from moiety.torch._sync import refuse_fsdp
from moiety.torch._tensor_files import (
    Item,
    TensorFiles,
    checksum,
    read_json,
    regular,
    write_json,
    write_tensors,
)
from moiety.torch._tokenizer_files import (
    Files,
    checksums_of,
    files_to_save,
    read_tokenizer_files,
    write_files,
)
from moiety.torch._whole import own_state

FORMAT = 1
RECORD, SMALL, OPTIMIZER = "moiety.json", "state.pt", "optimizer"
_OUR_FILES = re.compile(
    r"(model|optimizer/state)((-\d{5}-of-\d{5})?\.safetensors|\.safetensors\.index\.json)"
    r"|moiety\.json|state\.pt|optimizer"
)


def _others_files(replaced: set[str], folder: Path) -> list[Path]:
    """They stay, except the `replaced` entries, which the new folder has or no longer needs."""
    paths = [*folder.iterdir(), *(folder / OPTIMIZER).glob("*")]
    ours = {path for path in paths if _OUR_FILES.fullmatch(str(path.relative_to(folder)))}
    lost = {path for path in paths if path.parent != folder} - ours
    if lost := lost if (folder / RECORD).exists() else ours:
        raise FileExistsError(
            f"{min(lost)} was not written by moiety.torch.save, and would be lost; move it, or "
            "choose another folder"
        )
    return [path for path in paths if path not in ours and path.name not in replaced]


def _pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def _plain(value: Any, place: str) -> Any:
    """With Python's numbers for NumPy's. Now is the time to learn that it will not open."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(_plain(item, f"{place}[{i}]") for i, item in enumerate(value))
    if type(value) in (dict, defaultdict):
        return {
            _plain(k, f"a key of {place}"): _plain(v, f"{place}[{k!r}]") for k, v in value.items()
        }
    if type(value) is Tensor:
        return value
    try:
        torch.load(io.BytesIO(_pickled(value)), STAGING, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as problem:
        raise TypeError(
            f"{place} is a {type(value).__name__}; save only plain data: numbers, strings and "
            "tensors, in lists, tuples and dicts"
        ) from problem
    return value


def _require_no_drift(model: nn.Module, survey: Survey, ranks: Ranks) -> None:
    """Other buffers than a selection bias may be each rank's own, as BatchNorm's are."""
    biases = {n: b for n, b in model.named_buffers() if n.endswith("e_score_correction_bias")}
    named = sorted({**dict(model.named_parameters()), **biases}.items())
    replicated = [(tensor, survey.placement(tensor).ep) for _, tensor in named]
    if (index := first_drifted(replicated, ranks, None)) is not None:
        raise drift_error(named[index][0])


def _carried_files(model: Any) -> Files:
    """The tokenizer of the folder that a model of transformers was opened from."""
    if not is_from_transformers(model):
        return {}
    if PRETRAINED in vars(model):
        return dict(vars(model)[PRETRAINED])
    with suppress(ValueError):  # it was made from a config, or its folder is gone
        return read_tokenizer_files(find_model(model.name_or_path)) if model.name_or_path else {}
    return {}


def _write_tokenizer(carried: Files, old: Path, new: Path, replaced: set[str]) -> dict[str, int]:
    """Returns the checksums of the model's own files, by which the next save knows them."""
    if not carried:
        return {}
    present, copied_before = read_tokenizer_files(old), {}
    with suppress(OSError, ValueError):
        copied_before = read_json(old / RECORD).get("copied", {})
    files = files_to_save(carried, present, copied_before)
    write_files(new, files)
    replaced.update(Path(name).parts[0] for name in present)
    return checksums_of({name: files[name] for name in files if files[name] == carried.get(name)})


def save(
    folder: PathName, model: nn.Module, optimizer: Optimizer | None = None, *, extra: Any = None
) -> None:
    """Writes whole tensors, which any number of ranks can load. Collective.

    An earlier save in the folder is replaced at once or not at all, and other files there stay.
    transformers opens the folder of a model that is its own. `extra` is any plain data, such as the
    step and a scheduler's state dict; rank 0's is saved.
    """
    model = unwrapped(model)
    survey = Survey(model)
    refuse_fsdp(survey.parameters)
    ranks = ranks_of(survey.mesh)
    with ranks.together():
        weights = model_items(model, survey, ranks)
        moments: list[Item] = []
        options = None
        if optimizer is not None:
            moments, options = optimizer_items(model, optimizer, survey, ranks)
        modules = {plain_name(k): v for k, v in own_state(model).items() if not is_weight(k, v)}
        parts = {"modules": modules, "optimizer": options, "extra": extra}
        small = _pickled({name: _plain(part, name) for name, part in parts.items()})
    contents = [f"{item.name} of {item.size} bytes" for item in (*weights, *moments)]
    ranks.require_same(contents, "what they save")
    _require_no_drift(model, survey, ranks)

    replaced: set[str] = set()
    with replacing(folder, ranks, partial(_others_files, replaced)) as new:
        checksums = write_tensors(new, "model", weights, ranks)
        if options:
            with ranks.together():
                (new / OPTIMIZER).mkdir(exist_ok=True)
            written = write_tensors(new / OPTIMIZER, "state", moments, ranks)
            checksums |= {f"{OPTIMIZER}/{name}": crc for name, crc in written.items()}
        with ranks.together():
            if ranks.rank == 0:
                (new / SMALL).write_bytes(small)
                checksums[SMALL] = checksum(new / SMALL)
                record = {"format": FORMAT, "crc32": checksums}
                if copied := _write_tokenizer(_carried_files(model), Path(folder), new, replaced):
                    record["copied"] = copied
                write_json(new / RECORD, record)
                if is_from_transformers(model):
                    write_config(model, new)
                    replaced.add("config.json")
                elif isinstance(model, Classifier):
                    write_json(new / "config.json", model._images.config)


def _verify(folder: Path, with_optimizer: bool, ranks: Ranks) -> None:
    """The ranks share the files out."""
    record = read_json(folder / RECORD)
    if record.get("format") != FORMAT or not isinstance(record.get("crc32"), dict):
        raise ValueError(
            f"{folder / RECORD} has format {record.get('format')!r}, and this release reads "
            f"{FORMAT}; use the release that saved it, or a later one"
        )
    for name in record["crc32"]:
        if not _OUR_FILES.fullmatch(name):
            raise ValueError(
                f"{folder / RECORD} lists {name!r}, which is not a file that is saved in its "
                "folder; restore it from a copy"
            )
    names = [name for name in record["crc32"] if with_optimizer or "/" not in name]
    for name in names[ranks.rank :: ranks.size]:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / name} is missing; restore it from a copy")
        if checksum(folder / name) != record["crc32"][name]:
            raise ValueError(f"{folder / name} is not as it was saved; restore it from a copy")


def load(folder: PathName, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Gives this rank its part of what `save` wrote, and returns the `extra`. Collective.

    If anything is wrong, all ranks raise and nothing is changed. Without an optimizer, it also
    takes a folder that transformers or the command saved.
    """
    model = unwrapped(model)
    refuse_fsdp(model.parameters())
    ranks, path = ranks_of(Survey(model).mesh), last_whole(folder)
    is_ours = (path / RECORD).exists()
    with ranks.together():
        if not path.is_dir():
            raise FileNotFoundError(f"there is no folder {folder}; name one that was saved")
        if is_ours:
            _verify(path, optimizer is not None, ranks)
    with ranks.together():
        small = torch.load(regular(path / SMALL), STAGING, weights_only=True) if is_ours else {}
        state, unused = read_model(model, TensorFiles(path, "model"), ranks.rank)
        keys = {plain_name(key): key for key in state}
        unused += [name for name in small.get("modules", ()) if name not in keys]
        if unused:
            raise ValueError(
                f"{path} has {some_of(unused)}, which the model lacks; build the one that was saved"
            )
        state.update({keys[name]: value for name, value in small.get("modules", {}).items()})
        if optimizer is not None:
            if not small.get("optimizer"):
                raise ValueError(
                    f"{path} has no optimizer that moiety.torch.save wrote; load the model alone"
                )
            files = TensorFiles(path / OPTIMIZER, "state")
            moments = read_optimizer(model, optimizer, files, small["optimizer"], ranks)
        on_meta = any(parameter.is_meta for parameter in model.parameters())
        if on_meta and optimizer is not None:
            raise ValueError(
                "the model is on the meta device; call to_empty, then make the optimizer"
            )
    model.load_state_dict(state, assign=on_meta)
    if optimizer is not None:
        install(optimizer, moments)
    return small.get("extra")

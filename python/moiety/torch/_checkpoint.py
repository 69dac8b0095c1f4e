"""mt.save and mt.load, which store a model and its optimizer for any number of ranks.

model*.safetensors           unsharded weights; with config.json for a classifier or an HF model
optimizer/state*.safetensors unsharded optimizer tensors, named PARAMETER/KEY
state.pt                     extra state, optimizer options and `extra`; opens with weights_only
moiety.json                  the format's version, and the CRC-32 of each file above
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
from moiety.torch._atomic import last_complete, replacing
from moiety.torch._checks import abbreviated
from moiety.torch._collectives import STAGING_DEVICE, Communicator
from moiety.torch._grad_sync import refuse_fsdp
from moiety.torch._mesh import communicator_of
from moiety.torch._model_files import is_weight, model_items, read_model
from moiety.torch._names import TOKENIZER_ATTRIBUTE, is_from_transformers, unwrapped, unwrapped_name
from moiety.torch._optimizer_files import load_local_state, optimizer_items, read_optimizer
from moiety.torch._placement import ShardingInfo
from moiety.torch._prediction_layers import carried_items
from moiety.torch._quantized_files import ModelFiles
from moiety.torch._replicas import drift_error, first_drifted
from moiety.torch._saved_config import write_config
from moiety.torch._stack import Classifier
from moiety.torch._tensor_files import (
    TensorFiles,
    TensorToSave,
    file_crc32,
    read_json,
    require_regular_file,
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
from moiety.torch._unshard import local_state_dict

FORMAT = 1
MANIFEST, METADATA, OPTIMIZER = "moiety.json", "state.pt", "optimizer"
_OUR_FILES = re.compile(
    r"(model|optimizer/state)((-\d{5}-of-\d{5})?\.safetensors|\.safetensors\.index\.json)"
    r"|moiety\.json|state\.pt|optimizer"
)


def _user_files(replaced: set[str], folder: Path) -> list[Path]:
    """The entries of `folder` that a save keeps: those it did not write, except the `replaced`.

    Raises if replacing the folder would lose a file of the user's.
    """
    paths = [*folder.iterdir(), *(folder / OPTIMIZER).glob("*")]
    ours = {path for path in paths if _OUR_FILES.fullmatch(str(path.relative_to(folder)))}
    lost = {path for path in paths if path.parent != folder} - ours
    if lost := lost if (folder / MANIFEST).exists() else ours:
        raise FileExistsError(
            f"{min(lost)} was not written by moiety.torch.save, and would be lost; move it, or "
            "choose another folder"
        )
    return [path for path in paths if path not in ours and path.name not in replaced]


def _pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def _as_plain_data(value: Any, where: str) -> Any:
    """Converts NumPy scalars to Python numbers, and rejects what `weights_only` cannot load."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(_as_plain_data(item, f"{where}[{i}]") for i, item in enumerate(value))
    if type(value) in (dict, defaultdict):
        return {
            _as_plain_data(k, f"a key of {where}"): _as_plain_data(v, f"{where}[{k!r}]")
            for k, v in value.items()
        }
    if type(value) is Tensor:
        return value
    try:
        torch.load(io.BytesIO(_pickled(value)), STAGING_DEVICE, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"{where} is a {type(value).__name__}; save only plain data: numbers, strings and "
            "tensors, in lists, tuples and dicts"
        ) from error
    return value


def _require_no_drift(model: nn.Module, sharding: ShardingInfo, comm: Communicator) -> None:
    """Compares the replicas of parameters and selection biases. Other buffers may differ."""
    biases = {n: b for n, b in model.named_buffers() if n.endswith("e_score_correction_bias")}
    named = sorted({**dict(model.named_parameters()), **biases}.items())
    replicated = [(tensor, sharding.placement(tensor).ep) for _, tensor in named]
    if (index := first_drifted(replicated, comm, None)) is not None:
        raise drift_error(named[index][0])


def _model_tokenizer_files(model: Any) -> Files:
    """The tokenizer files of the folder that a transformers model was loaded from."""
    if not is_from_transformers(model):
        return {}
    if TOKENIZER_ATTRIBUTE in vars(model):
        return dict(vars(model)[TOKENIZER_ATTRIBUTE])
    with suppress(ValueError):  # it was made from a config, or its folder is gone
        return read_tokenizer_files(find_model(model.name_or_path)) if model.name_or_path else {}
    return {}


def _write_tokenizer(
    model_files: Files, old: Path, new: Path, replaced: set[str]
) -> dict[str, int]:
    """Writes the tokenizer's files to the `new` folder.

    Returns the checksums of those that came from the model, so that the next save can tell them
    from files that the user has put there.
    """
    if not model_files:
        return {}
    existing, copied_before = read_tokenizer_files(old), {}
    with suppress(OSError, ValueError):
        copied_before = read_json(old / MANIFEST).get("copied", {})
    files = files_to_save(model_files, existing, copied_before)
    write_files(new, files)
    replaced.update(Path(name).parts[0] for name in existing)
    return checksums_of(
        {name: files[name] for name in files if files[name] == model_files.get(name)}
    )


def save(
    folder: PathName, model: nn.Module, optimizer: Optimizer | None = None, *, extra: Any = None
) -> None:
    """Saves unsharded tensors, which any number of ranks can load. Collective.

    An earlier save in the folder is replaced atomically, and other files there are kept.
    transformers can open the folder of a transformers model. `extra` is any plain data, such as the
    step and a scheduler's state dict; rank 0's value is saved.
    """
    model = unwrapped(model)
    sharding = ShardingInfo(model)
    refuse_fsdp(sharding.parameters)
    comm = communicator_of(sharding.mesh)
    with comm.failing_together():
        weights = model_items(model, sharding, comm) + carried_items(model, comm)
        optimizer_state: list[TensorToSave] = []
        options = None
        if optimizer is not None:
            optimizer_state, options = optimizer_items(model, optimizer, sharding, comm)
        modules = {
            unwrapped_name(k): v for k, v in local_state_dict(model).items() if not is_weight(k, v)
        }
        parts = {"modules": modules, "optimizer": options, "extra": extra}
        metadata = _pickled({name: _as_plain_data(part, name) for name, part in parts.items()})
    contents = [f"{item.name} of {item.size} bytes" for item in (*weights, *optimizer_state)]
    comm.require_same(contents, "what they save")
    _require_no_drift(model, sharding, comm)

    replaced: set[str] = set()
    with replacing(folder, comm, partial(_user_files, replaced)) as new:
        checksums = write_tensors(new, "model", weights, comm)
        if options:
            with comm.failing_together():
                (new / OPTIMIZER).mkdir(exist_ok=True)
            written = write_tensors(new / OPTIMIZER, "state", optimizer_state, comm)
            checksums |= {f"{OPTIMIZER}/{name}": crc for name, crc in written.items()}
        with comm.failing_together():
            if comm.rank == 0:
                (new / METADATA).write_bytes(metadata)
                checksums[METADATA] = file_crc32(new / METADATA)
                manifest = {"format": FORMAT, "crc32": checksums}
                if copied := _write_tokenizer(
                    _model_tokenizer_files(model), Path(folder), new, replaced
                ):
                    manifest["copied"] = copied
                write_json(new / MANIFEST, manifest)
                if is_from_transformers(model):
                    write_config(model, new)
                    replaced.add("config.json")
                elif isinstance(model, Classifier):
                    write_json(new / "config.json", model._image_config.config)


def _verify(folder: Path, with_optimizer: bool, comm: Communicator) -> None:
    """Checks the files against their CRC-32. Each rank reads a subset of the files."""
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != FORMAT or not isinstance(manifest.get("crc32"), dict):
        raise ValueError(
            f"{folder / MANIFEST} has format {manifest.get('format')!r}, and this release reads "
            f"{FORMAT}; use the release that saved it, or a later one"
        )
    for name in manifest["crc32"]:
        if not _OUR_FILES.fullmatch(name):
            raise ValueError(
                f"{folder / MANIFEST} lists {name!r}, which is not a file that is saved in its "
                "folder; restore it from a copy"
            )
    names = [name for name in manifest["crc32"] if with_optimizer or "/" not in name]
    for name in names[comm.rank :: comm.size]:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / name} is missing; restore it from a copy")
        if file_crc32(folder / name) != manifest["crc32"][name]:
            raise ValueError(f"{folder / name} is not as it was saved; restore it from a copy")


def load(folder: PathName, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Loads this rank's shard of what `save` wrote, and returns the saved `extra`. Collective.

    If anything is wrong, all ranks raise and nothing is changed. Without an optimizer, it also
    loads a folder that transformers or `moiety train` saved.
    """
    model = unwrapped(model)
    refuse_fsdp(model.parameters())
    comm, path = communicator_of(ShardingInfo(model).mesh), last_complete(folder)
    is_ours = (path / MANIFEST).exists()
    with comm.failing_together():
        if not path.is_dir():
            raise FileNotFoundError(f"there is no folder {folder}; name one that was saved")
        if is_ours:
            _verify(path, optimizer is not None, comm)
    with comm.failing_together():
        metadata = (
            torch.load(require_regular_file(path / METADATA), STAGING_DEVICE, weights_only=True)
            if is_ours
            else {}
        )
        state, unused = read_model(model, ModelFiles(path), comm.rank)
        keys = {unwrapped_name(key): key for key in state}
        unused += [name for name in metadata.get("modules", ()) if name not in keys]
        if unused:
            raise ValueError(
                f"{path} has {abbreviated(unused)}, which the model lacks; build the model that "
                "was saved"
            )
        state.update({keys[name]: value for name, value in metadata.get("modules", {}).items()})
        if optimizer is not None:
            if not metadata.get("optimizer"):
                raise ValueError(
                    f"{path} has no optimizer that moiety.torch.save wrote; load the model alone"
                )
            files = TensorFiles(path / OPTIMIZER, "state")
            optimizer_state = read_optimizer(model, optimizer, files, metadata["optimizer"], comm)
        on_meta = any(parameter.is_meta for parameter in model.parameters())
        if on_meta and optimizer is not None:
            raise ValueError(
                "the model is on the meta device; call to_empty, then make the optimizer"
            )
    model.load_state_dict(state, assign=on_meta)
    if optimizer is not None:
        load_local_state(optimizer, optimizer_state)
    return metadata.get("extra")

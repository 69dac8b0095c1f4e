"""Maps a model's weights to the tensors in checkpoint files, and reads this rank's shard back."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moiety.torch._checks import abbreviated
from moiety.torch._collectives import STAGING_DEVICE, Communicator
from moiety.torch._expert_shard import SHARD_KEY
from moiety.torch._mesh import communicator_of
from moiety.torch._names import SavedNames, SavedPart, is_from_transformers, unwrapped_name
from moiety.torch._placement import Placement, ShardingInfo, elements, gather_to, overlap
from moiety.torch._prediction_layers import prediction_tensors
from moiety.torch._quantized_files import ModelFiles
from moiety.torch._tensor_files import TensorToSave
from moiety.torch._unshard import local_state_dict, shard_bounds_by_key


def is_weight(name: str, value: object) -> bool:
    return isinstance(value, Tensor) and not name.endswith("_extra_state")


def _weights(state: dict[str, Any]) -> Iterator[tuple[list[str], Tensor]]:
    """Yields each tensor once, with all its names. A tied weight has several names."""
    names = defaultdict(list)
    for name, value in state.items():
        if is_weight(name, value):
            names[id(value)].append(name)
    return ((same, state[same[0]]) for same in names.values())


def tensor_to_save(
    part: SavedPart, local: Tensor, placement: Placement, comm: Communicator
) -> TensorToSave:
    if local.is_meta:
        raise ValueError(f"{part.name} is on the meta device, and has no values to save")

    def fetch(writer: int) -> Tensor | None:
        flat = gather_to(local, placement, comm, [writer], part.span)
        return None if flat is None else flat.view(part.shape)

    return TensorToSave(part.name, len(part.span) * local.element_size(), fetch)


def model_items(model: nn.Module, sharding: ShardingInfo, comm: Communicator) -> list[TensorToSave]:
    naming = SavedNames.of(model)
    return [
        tensor_to_save(part, tensor, sharding.placement(tensor), comm)
        for names, tensor in _weights(local_state_dict(model))
        for part in naming.parts(unwrapped_name(names[0]), sharding.placement(tensor).shape)
    ]


def _read(files: ModelFiles, parts: list[SavedPart], span: range, dtype: torch.dtype) -> Tensor:
    flat = torch.empty(len(span), dtype=dtype, device=STAGING_DEVICE)
    for part in parts:
        if dtype.is_floating_point and dtype.itemsize > 1:
            files.require_floats(part.name)
        if files.shape(part.name) != part.shape:
            raise ValueError(
                f"{part.name} in {files.folder} has the shape {files.shape(part.name)}, and the "
                f"model's has {part.shape}; build the model with the sizes that were saved"
            )
        if wanted := overlap(part.span, span):
            in_part = range(wanted.start - part.span.start, wanted.stop - part.span.start)
            elements(flat, wanted, span.start).copy_(files.read(part.name, in_part))
    return flat


def read_model(model: nn.Module, files: ModelFiles, rank: int) -> tuple[dict[str, Any], list[str]]:
    """Returns a state dict with this rank's shards, and the stored names that the model lacks.

    Those leave out what transformers' models never load: prediction layers and RoPE tables.
    """
    state, sharding, naming = local_state_dict(model), ShardingInfo(model), SavedNames.of(model)
    unused, missing = set(files.names), []
    if is_from_transformers(model):
        unused -= {name for name in unused if name.endswith("rotary_emb.inv_freq")}
        unused -= set(prediction_tensors(model, files.names))
    for names, tensor in _weights(state):
        placement = sharding.placement(tensor)
        namings = [
            naming.stored_parts(name, placement.shape, files.names)
            for name in map(unwrapped_name, names)
        ]
        available = [parts for parts in namings if all(part.name in files.names for part in parts)]
        if not available:
            missing += [part.name for part in namings[0] if part.name not in files.names]
            continue
        unused -= {part.name for parts in available for part in parts}
        values, *others = (
            placement.read(partial(_read, files, p, dtype=tensor.dtype), placement.local_span(rank))
            for p in available
        )
        if not all(map(values.equal, others)):
            raise ValueError(
                f"{abbreviated(names)} are one tensor in the model, but differ in {files.folder}; "
                "untie them"
            )
        values = values.view(tensor.shape)
        if isinstance(tensor, nn.Parameter):
            values = nn.Parameter(values, tensor.requires_grad)
        state.update(dict.fromkeys(names, values))
    if missing:
        raise ValueError(
            f"{files.folder} lacks {abbreviated(missing)}; build the model that was saved, or "
            "restore the folder from a copy"
        )
    state.update(shard_bounds_by_key(model))
    return state, sorted(unused)


def accept_saved_names(
    model: nn.Module,
    state: dict[str, Any],
    prefix: str,
    _metadata: object,
    _strict: bool,
    missing_keys: list[str],
    _unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """A pre-hook that lets load_state_dict take routers and experts by their names in a checkpoint.

    transformers' Trainer resumes by passing it the saved files one by one, without `strict`. The
    experts would otherwise be skipped with only a warning.
    """
    naming, sharding = SavedNames.of(model), ShardingInfo(model)
    rank, shard_bounds = communicator_of(sharding.mesh).rank, shard_bounds_by_key(model)
    names = {key.removeprefix(prefix) for key in state}
    for name, parameter in (*model.named_parameters(), *model.named_buffers()):
        placement = sharding.placement(parameter)
        parts = [] if prefix + name in state else naming.stored_parts(name, placement.shape, names)
        given = {
            part: state.pop(prefix + part.name) for part in parts if prefix + part.name in state
        }
        if not given:
            continue
        missing_keys += [prefix + part.name for part in parts if part not in given]
        values, span = parameter.detach().flatten().clone(), placement.local_span(rank)
        for part, value in given.items():
            wanted = overlap(part.span, span)
            if value.shape != part.shape:
                error_msgs.append(
                    f"{part.name} has the shape {tuple(value.shape)}, and the model's has "
                    f"{part.shape}; build the model with the sizes that were saved"
                )
            elif wanted:
                elements(values, wanted, span.start).copy_(elements(value, wanted, part.span.start))
        state[prefix + name] = values.view(parameter.shape)
        if placement.ep > 1:
            key = f"{name.rpartition('.')[0]}.{SHARD_KEY}"
            state[prefix + key] = shard_bounds[key]

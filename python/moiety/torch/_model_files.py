"""A model's weights on their way to files, and this rank's part of them on its way back."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moiety.torch._checks import some_of
from moiety.torch._names import Piece, SavedNames, plain_name
from moiety.torch._placement import Placement, Survey, bring, elements, overlap
from moiety.torch._ranks import STAGING, Ranks
from moiety.torch._tensor_files import Item, TensorFiles
from moiety.torch._whole import own_state, shard_marks


def is_weight(name: str, value: object) -> bool:
    return isinstance(value, Tensor) and not name.endswith("_extra_state")


def _weights(state: dict[str, Any]) -> Iterator[tuple[list[str], Tensor]]:
    """Each tensor once, with all its names: a tied one has several."""
    names = defaultdict(list)
    for name, value in state.items():
        if is_weight(name, value):
            names[id(value)].append(name)
    return ((same, state[same[0]]) for same in names.values())


def item_of(piece: Piece, local: Tensor, placement: Placement, ranks: Ranks) -> Item:
    if local.is_meta:
        raise ValueError(f"{piece.name} is on the meta device, and has no values to save")

    def fetch(writer: int) -> Tensor | None:
        flat = bring(local, placement, ranks, [writer], piece.span)
        return None if flat is None else flat.view(piece.shape)

    return Item(piece.name, len(piece.span) * local.element_size(), fetch)


def model_items(model: nn.Module, survey: Survey, ranks: Ranks) -> list[Item]:
    naming = SavedNames.of(model)
    return [
        item_of(piece, tensor, survey.placement(tensor), ranks)
        for names, tensor in _weights(own_state(model))
        for piece in naming.pieces(plain_name(names[0]), survey.placement(tensor).shape)
    ]


def _read(files: TensorFiles, pieces: list[Piece], span: range, dtype: torch.dtype) -> Tensor:
    flat = torch.empty(len(span), dtype=dtype, device=STAGING)
    for piece in pieces:
        if files.shape(piece.name) != piece.shape:
            raise ValueError(
                f"{piece.name} in {files.folder} has the shape {files.shape(piece.name)}, and the "
                f"model's has {piece.shape}; build the model with the sizes that were saved"
            )
        if wanted := overlap(piece.span, span):
            within = range(wanted.start - piece.span.start, wanted.stop - piece.span.start)
            elements(flat, wanted, span.start).copy_(files.read(piece.name, within))
    return flat


def read_model(model: nn.Module, files: TensorFiles, rank: int) -> tuple[dict[str, Any], list[str]]:
    """A state dict with this rank's part, and the names in the files that it has no place for."""
    state, survey, naming = own_state(model), Survey(model), SavedNames.of(model)
    unused, missing = set(files.names), []
    for names, tensor in _weights(state):
        placement = survey.placement(tensor)
        forms = [
            (SavedNames() if name in files.names else naming).pieces(name, placement.shape)
            for name in map(plain_name, names)
        ]
        found = [form for form in forms if all(piece.name in files.names for piece in form)]
        if not found:
            missing += [piece.name for piece in forms[0] if piece.name not in files.names]
            continue
        unused -= {piece.name for form in found for piece in form}
        read = partial(_read, files, span=placement.held(rank), dtype=tensor.dtype)
        values = read(found[0])
        if not all(values.equal(read(other)) for other in found[1:]):
            raise ValueError(
                f"{some_of(names)} are one tensor in the model, but differ in {files.folder}; "
                "untie them"
            )
        values = values.view(tensor.shape)
        if isinstance(tensor, nn.Parameter):
            values = nn.Parameter(values, tensor.requires_grad)
        state.update(dict.fromkeys(names, values))
    if missing:
        raise ValueError(
            f"{files.folder} lacks {some_of(missing)}; build the model that was saved, or restore "
            "the folder from a copy"
        )
    state.update(shard_marks(model))
    return state, sorted(unused)

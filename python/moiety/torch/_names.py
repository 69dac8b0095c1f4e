"""Maps state dict keys to checkpoint names. The C library knows those of transformers' models."""

import ctypes
import math
import re
import sys
from collections.abc import Container
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeVar, cast

from torch import nn

from moiety._native import (
    EXPERT_DOWN,
    EXPERT_GATE,
    EXPERT_UP,
    NAME_SAVED,
    NAME_STATE_DICT,
    NAME_UNSTACKED,
    PATH_BYTES,
    ROUTER,
    SELECTION_BIAS,
    library,
)

# from_pretrained sets this attribute on a language model, to hold the tokenizer's files.
TOKENIZER_ATTRIBUTE = "_moiety_tokenizer_files"

# Splits a name into its decoder layer and the rest. In a pattern, # is the layer's number.
_IN_LAYER = re.compile(r"(model\.(?:language_model\.)?layers\.(?:\d+|#)\.)(.+)")

Model = TypeVar("Model", bound=nn.Module)


def unwrapped(model: Model) -> Model:
    """The model without torch.compile's wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    return cast(Model, model._modules.get("_orig_mod", model))


def unwrapped_name(name: str) -> str:
    """A tensor's name without the prefixes that torch.compile and checkpoint_wrapper insert."""
    return re.sub(r"\b(_orig_mod|_checkpoint_wrapped_module)\.", "", name)


@dataclass(frozen=True)
class SavedPart:
    """A tensor in a checkpoint. `span` is the range of the model's flat tensor that it holds."""

    name: str
    shape: tuple[int, ...]
    span: range


def tensor_name(model_type: str, which: int, form: int = NAME_STATE_DICT) -> str | None:
    """A family's name for a weight, with # for the layer and then the expert; None if unknown."""
    name = ctypes.create_string_buffer(PATH_BYTES)
    known = library.moiety_py_tensor_name(name, model_type.encode(), which, form)
    return name.value.decode() if known else None


def text_model_type(config: Any) -> str:
    """The family of a transformers config, or of the text model in a multimodal one."""
    return str(config.get_text_config().model_type)


def is_from_transformers(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


class SavedNames:
    """Maps a state dict's stacked expert tensors and routers to their names in a checkpoint."""

    def __init__(self, model_type: str = "") -> None:
        self._may_be_wrapped = model_type.endswith("_text")
        self._saved = self._renames(model_type, NAME_SAVED)
        self._unstacked = self._renames(model_type, NAME_UNSTACKED)

    @staticmethod
    def _renames(model_type: str, form: int) -> dict[str, list[str]]:
        """Maps names within a layer. A # in a result stands for the expert."""
        renames: dict[str, list[str]] = {}
        for which in (ROUTER, SELECTION_BIAS, EXPERT_GATE, EXPERT_UP, EXPERT_DOWN):
            patterns = (tensor_name(model_type, which, f) or "" for f in (NAME_STATE_DICT, form))
            memory, saved = map(_IN_LAYER.fullmatch, patterns)
            if memory and saved and saved[2] not in renames.setdefault(memory[2], []):
                renames[memory[2]].append(saved[2])
        return renames

    @classmethod
    def of(cls, model: nn.Module) -> "SavedNames":
        return cls(text_model_type(model.config) if is_from_transformers(model) else "")

    def parts(self, name: str, shape: tuple[int, ...]) -> list[SavedPart]:
        """The saved tensors for the state dict's tensor with this name and unsharded shape."""
        return _split(name, shape, self._saved)

    def stored_parts(
        self, name: str, shape: tuple[int, ...], stored: Container[str]
    ) -> list[SavedPart]:
        """Like `parts`, in whichever form is stored: experts may be stacked or separate.

        transformers saves a text model that it took out of a wrapper under the wrapper's names.
        """
        names = [name, _with_other_prefix(name)] if self._may_be_wrapped else [name]
        for each, renames in product(names, ({}, self._saved, self._unstacked)):
            parts = _split(each, shape, renames)
            if any(part.name in stored for part in parts):
                return parts
        return self.parts(name, shape)


def _with_other_prefix(name: str) -> str:
    """A text model's tensor name as a multimodal wrapper has it, or the reverse."""
    wrapped = "model.language_model."
    old, new = (wrapped, "model.") if name.startswith(wrapped) else ("model.", wrapped)
    return new + name.removeprefix(old) if name.startswith(old) else name


def _split(name: str, shape: tuple[int, ...], renames: dict[str, list[str]]) -> list[SavedPart]:
    span, in_layer = range(math.prod(shape)), _IN_LAYER.fullmatch(name)
    forms = [in_layer[1] + form for form in renames.get(in_layer[2], [])] if in_layer else []
    if not forms or "#" not in forms[0]:
        return [SavedPart(forms[0] if forms else name, shape, span)]
    part_shape = (shape[1] // len(forms), *shape[2:])
    names = [form.replace("#", str(expert)) for expert in range(shape[0]) for form in forms]
    size = math.prod(part_shape)
    return [SavedPart(name, part_shape, span[i * size :][:size]) for i, name in enumerate(names)]

"""Maps state dict keys to checkpoint names. The C library knows those of transformers' models."""

import ctypes
import math
import re
import sys
from dataclasses import dataclass
from typing import TypeVar, cast

from torch import nn

from moiety._native import EXPERT_DOWN, EXPERT_GATE, EXPERT_UP, PATH_BYTES, ROUTER, library

# from_pretrained sets this attribute on a language model, to hold the tokenizer's files.
TOKENIZER_ATTRIBUTE = "_moiety_tokenizer_files"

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


def tensor_name(model_type: str, which: int, in_state_dict: bool) -> str | None:
    """A family's name for a weight, with # for the layer and then the expert; None if unknown."""
    name = ctypes.create_string_buffer(PATH_BYTES)
    known = library.moiety_py_tensor_name(name, model_type.encode(), which, in_state_dict)
    return name.value.decode() if known else None


def is_from_transformers(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


class SavedNames:
    """Maps a state dict's stacked expert tensors and routers to their names in a checkpoint."""

    def __init__(self, model_type: str = "") -> None:
        self._saved: dict[str, list[str]] = {}
        for which in (ROUTER, EXPERT_GATE, EXPERT_UP, EXPERT_DOWN):
            memory, saved = (tensor_name(model_type, which, form) for form in (True, False))
            if memory and saved and saved not in self._saved.setdefault(memory, []):
                self._saved[memory].append(saved)

    @classmethod
    def of(cls, model: nn.Module) -> "SavedNames":
        return cls(getattr(model.config, "model_type", "") if is_from_transformers(model) else "")

    def parts(self, name: str, shape: tuple[int, ...]) -> list[SavedPart]:
        """The saved tensors for the state dict's tensor with this name and unsharded shape."""
        span, layer = range(math.prod(shape)), re.search(r"\d+", name)
        forms = self._saved.get(name.replace(layer[0], "#", 1), []) if layer else []
        forms = [form.replace("#", layer[0], 1) for form in forms] if layer else []
        if not forms or "#" not in forms[0]:
            return [SavedPart(forms[0] if forms else name, shape, span)]
        part_shape = (shape[1] // len(forms), *shape[2:])
        names = [form.replace("#", str(expert)) for expert in range(shape[0]) for form in forms]
        size = math.prod(part_shape)
        return [
            SavedPart(name, part_shape, span[i * size :][:size]) for i, name in enumerate(names)
        ]

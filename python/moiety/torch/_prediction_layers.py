"""Carries a checkpoint's multi-token prediction layers, which no model loads, into each save."""

import math
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from moiety.torch._collectives import Communicator
from moiety.torch._quantized_files import ModelFiles
from moiety.torch._tensor_files import TensorToSave

PREDICTION_LAYERS = "num_nextn_predict_layers"
_ATTRIBUTE = "_moiety_prediction_layers"
_OWN_PREFIX = "mtp."


def _layer_count(model: Any) -> int:
    return int(model.config.get_text_config().num_hidden_layers)


def prediction_tensors(model: Any, stored: Collection[str]) -> list[str]:
    """They have a prefix of their own, or are in further layers after the model's last."""
    prefixes, layer = [_OWN_PREFIX], _layer_count(model)
    while f"model.layers.{layer}.enorm.weight" in stored:
        prefixes.append(f"model.layers.{layer}.")
        layer += 1
    return sorted(name for name in stored if name.startswith(tuple(prefixes)))


class _Carried:
    """Tensors that stay in their mapped files until they are saved. A model's copies share them."""

    def __init__(self, files: ModelFiles, names: Iterable[str], model: Any) -> None:
        self.names, self.after_layers, self._dtype = list(names), _layer_count(model), model.dtype
        self._files: ModelFiles | None = files
        self._pickled: dict[str, Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        if self._files is None:
            return self._pickled[name]
        shape = self._files.shape(name)
        values = self._files.read(name, range(math.prod(shape))).view(shape)
        return values.to(self._dtype) if self._files.is_quantized(name) else values.clone()

    def size(self, name: str) -> int:
        if self._files is None:
            return self._pickled[name].nbytes
        is_quantized = self._files.is_quantized(name)
        dtype: torch.dtype = self._dtype if is_quantized else self._files.read(name, range(0)).dtype
        return math.prod(self._files.shape(name)) * dtype.itemsize

    def __deepcopy__(self, _: object) -> "_Carried":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The tensors travel in safetensors' format, since PyTorch cannot unpickle FP8."""
        tensors = safetensors.torch.save({name: self.tensor(name) for name in self.names})
        return vars(self) | {"_files": None, "_pickled": tensors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pickled=safetensors.torch.load(state["_pickled"]))


def carry(model: Any, files: ModelFiles, names: list[str]) -> None:
    if names:
        vars(model)[_ATTRIBUTE] = _Carried(files, names, model)
    describe_prediction_layers(model, model.config)


def carried_names(model: Any) -> list[str]:
    """Layers that are numbered after the model's are dropped if its depth has changed."""
    if not (carried := vars(model).get(_ATTRIBUTE)):
        return []
    has_same_depth = carried.after_layers == _layer_count(model)
    return [name for name in carried.names if has_same_depth or name.startswith(_OWN_PREFIX)]


def carried_state(model: Any) -> dict[str, Tensor]:
    return {name: vars(model)[_ATTRIBUTE].tensor(name) for name in carried_names(model)}


def carried_items(model: Any, comm: Communicator) -> list[TensorToSave]:
    def fetch(name: str, writer: int) -> Tensor | None:
        return vars(model)[_ATTRIBUTE].tensor(name) if writer == comm.rank else None

    return [
        TensorToSave(name, vars(model)[_ATTRIBUTE].size(name), partial(fetch, name))
        for name in carried_names(model)
    ]


def describe_prediction_layers(model: Any, config: Any) -> None:
    """Keeps a config from listing prediction layers that will not be saved."""
    if getattr(config, PREDICTION_LAYERS, 0) and not carried_names(model):
        setattr(config, PREDICTION_LAYERS, 0)

"""Writes the config.json of a transformers model so that it matches the saved tensors."""

import copy
import re
from pathlib import Path
from typing import Any

from moiety.torch._prediction_layers import describe_prediction_layers
from moiety.torch._sparse_block import describe_routing

# Matches the name of a tensor that an adapter, a parametrization, pruning or weight_norm wraps.
_WRAPPED = re.compile(r"\.(base_layer|original_module|parametrizations)\.|_(orig|g)$")


def write_config(model: Any, folder: Path) -> None:
    """Writes nothing if a tensor is wrapped: transformers would randomly initialize that weight."""
    if any(_WRAPPED.search(name) for name, _ in model.named_parameters()):
        return
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    describe_prediction_layers(model, config)
    describe_routing(model, config.get_text_config())
    config.save_pretrained(folder)
    if generation := getattr(model, "generation_config", None):
        generation.to_json_file(folder / "generation_config.json")

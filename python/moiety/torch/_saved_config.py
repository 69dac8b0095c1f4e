"""The config that is saved with a model of transformers. It describes the tensors beside it."""

import copy
import re
from pathlib import Path
from typing import Any

from moiety.torch._sparse_block import describe_routing

PREDICTION_LAYERS = "num_nextn_predict_layers"

# In the names of tensors that an adapter, a parametrization, pruning or weight_norm has wrapped.
_WRAPPED = re.compile(r"\.(base_layer|original_module|parametrizations)\.|_(orig|g)$")


def drop_prediction_layers(config: Any) -> None:
    """GLM's files have extra layers for predicting several tokens, which the model leaves out."""
    if getattr(config, PREDICTION_LAYERS, 0):
        setattr(config, PREDICTION_LAYERS, 0)


def write_config(model: Any, folder: Path) -> None:
    """Writes none if tensors are wrapped: transformers would draw new ones in their place."""
    if any(_WRAPPED.search(name) for name, _ in model.named_parameters()):
        return
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    drop_prediction_layers(config)
    describe_routing(model, config)
    config.save_pretrained(folder)
    if generation := getattr(model, "generation_config", None):
        generation.to_json_file(folder / "generation_config.json")

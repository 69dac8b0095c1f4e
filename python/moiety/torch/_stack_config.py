"""A Stack's config, parsed and validated by the C library."""

import json
import numbers
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from moiety import _native
from moiety._native import PathName, library

Config = PathName | Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class EncoderConfig:
    """One encoder: a run of identical layers. The fields are the keys of C's encoder_to_json."""

    num_layers: int
    dim_model: int
    reversible: bool
    norm_place: str
    final_norm: bool
    skip_scale: float
    start_gain: float  # DeepNorm's initialization gain, or 0

    num_heads: int
    causal: bool
    window: int  # the token itself plus the tokens it attends to on one side; 0: no limit
    rotary: bool
    attention_bias: bool
    attention_dropout: float
    residual_dropout: float

    activation: str
    hidden: int
    feedforward_bias: bool
    feedforward_dropout: float
    number_of_experts: int  # 0 for a dense MLP
    top_k: int

    positions: str
    seq_len: int
    add_class_token: bool
    vocab_size: int
    position_dropout: float

    in_channels: int
    kernel_size: int  # 0: no patch embedding
    stride: int
    padding: int


@dataclass(frozen=True)
class ImageConfig:
    """A classifier's input shape, pixel normalization and number of classes."""

    classes: int
    shape: list[int]
    mean: list[float]
    std: list[float]
    config: dict[str, Any]  # the content of config.json


def _for_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return f"<{type(value).__name__}>"  # the C parser rejects this, and names the key


def read_stack_config(config: Config) -> tuple[list[EncoderConfig], ImageConfig | None]:
    path = text = None
    if isinstance(config, str | os.PathLike):
        if not os.path.exists(config):
            raise FileNotFoundError(f"there is no file {config}; name a YAML file, or pass a dict")
        path = os.fsencode(config)
    elif isinstance(config, Mapping | Sequence):
        dumped = json.dumps(config, default=_for_json)
        text = re.sub(r"(?<=[ \[])(NaN|-?Infinity)(?=[,\]}])", r'"\1"', dumped).encode()
    else:
        raise TypeError(f"the config is a {type(config).__name__}; pass a path, a dict or a list")
    parsed = _native.parse_and_free_json(
        _native.create(library.moiety_py_describe_stack, path, text)
    )
    for note in parsed["notes"]:
        warnings.warn(note, stacklevel=4)
    images = ImageConfig(**parsed["image"]) if "image" in parsed else None
    return [EncoderConfig(**keys) for keys in parsed["encoders"]], images

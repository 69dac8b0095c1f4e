"""Published models open as they lie, judged by their config.json and their tensors' headers."""

import json
import math
import warnings
from unittest import mock

import moiety.torch as mt
import torch
from moiety.torch._quantized_files import ModelFiles
from published_models import PUBLISHED, write_headers
from support import moiety, write_run
from sweeps import sweep
from transformers import AutoConfig, AutoModelForCausalLM

QUICK = ["gpt-oss-20b", "Qwen3.5-0.8B"]


@sweep("name", [name for name in PUBLISHED if PUBLISHED[name].counts], quick=QUICK)
def test_the_table_has_the_published_counts(name):
    shapes = [shape for _, shape in PUBLISHED[name].tensors().values()]
    assert (len(shapes), sum(map(math.prod, shapes))) == PUBLISHED[name].counts


def text_model(config):
    """transformers' model of the text alone, on the meta device."""
    keys = {k: v for k, v in config.get("text_config", config).items() if k != "auto_map"}
    keys["model_type"] = keys["model_type"].replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys))


@sweep("name", PUBLISHED, quick=QUICK)
def test_the_command_accepts_it_and_counts_transformers_parameters(name):
    theirs = text_model(write_headers("model", name))
    found = json.loads(moiety("inspect", "model", "--json").stdout)
    assert "unusable" not in found
    assert found["parameters"] == theirs.num_parameters()
    run = write_run({"model.config": None, "model.from": "model", "lora.rank": 2})
    assert json.loads(moiety("plan", run, "--memory", "1000GB", "--json").stdout)["recommended"]


@sweep("name", PUBLISHED, quick=QUICK)
def test_from_pretrained_uses_or_carries_every_tensor(name):
    config = write_headers("model", name)
    with (
        mock.patch("moiety.torch._model_files.STAGING_DEVICE", "meta"),
        mock.patch.object(ModelFiles, "read", return_value=0),
        warnings.catch_warnings(action="error"),
    ):
        model = mt.from_pretrained("model")
    assert [type(model).__name__] == config["architectures"]
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert model.num_parameters(only_trainable=True) == text_model(config).num_parameters()

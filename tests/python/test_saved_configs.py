"""Tests that a saved config.json describes the tensors that are saved with it."""

from pathlib import Path

import pytest
import reference
import torch
from safetensors.torch import save_file
from support import FAMILIES, assert_same_tensors, moiety, refused, tensors, train
from test_configs import config_of, rewrite
from test_tokenizer_config import FROM_START
from transformers import AutoConfig


def prediction_layers(folder):
    return AutoConfig.from_pretrained(folder).num_nextn_predict_layers


@pytest.mark.parametrize("key", ["num_nextn_predict_layers", "num_mtp_layers", None])
def test_glms_prediction_layer_is_counted_only_where_it_is_saved(key):
    """If the key is missing, transformers assumes one multi-token prediction layer."""
    reference.save_model(family="glm4_moe")
    rewrite(without=["num_nextn_predict_layers"], **({key: 1} if key else {}))
    moiety("convert", "start", "without")
    extra = {"model.layers.3.eh_proj.weight": torch.zeros(38, 76)}
    save_file({**tensors("start"), **extra}, "start/model.safetensors")
    moiety("convert", "start", "with", "--dtype", "bf16")
    assert extra.keys() <= tensors("with").keys()
    assert prediction_layers("with") == 1

    train({**FROM_START, "train.steps": 0, "optimizer.ema": 0.5})
    train({"model.config": FAMILIES["glm4_moe"], "train.steps": 0, "output.dir": "new"})
    for folder in ("without", "out/latest", "out/latest/ema", "new/latest"):
        assert not extra.keys() & tensors(folder).keys()
        assert prediction_layers(folder) == 0


def test_transformers_weights_selects_the_file_to_load_and_is_not_saved():
    reference.save_model(family="llama")
    want = {name: 2 * value for name, value in tensors("start").items()}
    save_file(want, "start/tuned.safetensors", {"format": "pt"})
    rewrite(transformers_weights="tuned.safetensors")
    assert reference.load_model("start").lm_head.weight.float().equal(want["lm_head.weight"])
    train({**FROM_START, "train.steps": 0})
    moiety("convert", "start", "copy")
    for folder in ("out/latest", "copy"):
        assert_same_tensors(tensors(folder), want)
        assert reference.load_model(folder).lm_head.weight.float().equal(want["lm_head.weight"])


def test_a_saved_config_has_its_own_architecture_and_dtype_and_no_auto_map():
    reference.save_model(family="llama", dtype=torch.bfloat16)
    rewrite(auto_map={"AutoModelForCausalLM": "own.Model"}, architectures=["Model"])
    train({**FROM_START, "train.steps": 0})
    moiety("convert", "start", "moe", "--experts", 2, "--dtype", "fp16")
    for folder, name, dtype in [("out/latest", "Llama", "float32"), ("moe", "Mixtral", "float16")]:
        config = config_of(folder)
        assert config["architectures"] == [f"{name}ForCausalLM"]
        assert config["dtype"] == config["torch_dtype"] == dtype
        assert {value.dtype for value in tensors(folder).values()} == {getattr(torch, dtype)}
        assert "auto_map" not in config


def test_conversions_with_misleading_output_are_refused():
    reference.save_model()
    for name in ("a.gguf", "A.GGUF/"):
        refused("convert", "start", name, saying=["Hugging Face folder", "convert_hf_to_gguf.py"])
    assert [path.name for path in Path().iterdir()] == ["start"]

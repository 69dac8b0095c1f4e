"""Tests what the families with latent attention have beyond the tests that all families share."""

import json

import pytest
import reference
import torch
from safetensors.torch import save_file
from support import FAMILIES, refused, tensors, train, write_run
from test_configs import IDS, START, config_of, rewrite
from test_families import YARN

PUBLISHERS_KEYS = {
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "aux_loss_alpha": 0.001,
    "ep_size": 1,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 1,
    "scoring_func": "sigmoid",
    "seq_aux": True,
    "topk_method": "noaux_tc",
}


def test_a_kimi_k2_with_its_publishers_keys_is_saved_as_a_deepseek_v3():
    """As in Kimi K2, YaRN's two betas are equal."""
    rope = {**YARN, "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    reference.save_model(family="deepseek_v3", rope_parameters=rope)
    ids = torch.from_numpy(IDS)[None]
    want, weights = reference.load_model("start")(input_ids=ids).logits[0], tensors("start")
    unused = ["model.layers.3.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    save_file(weights | {name: torch.ones(2) for name in unused}, "start/model.safetensors")
    derived = ["head_dim", "qk_head_dim", "rope_interleave", "num_mtp_layers"]
    rewrite(without=derived, model_type="kimi_k2", **PUBLISHERS_KEYS)
    assert (reference.our_logits("start", IDS) - want).abs().max() < 1e-4

    train(START)
    saved = config_of("out/latest")
    assert (saved["model_type"], saved["num_nextn_predict_layers"]) == ("deepseek_v3", 0)
    assert reference.load_model("out/latest")(input_ids=ids).logits[0].equal(want)


@pytest.mark.parametrize(("family", "default"), [("deepseek_v3", 128), ("glm4_moe_lite", 20)])
def test_transformers_default_number_of_kv_heads_has_no_effect(family, default):
    reference.save_model(family=family, num_key_value_heads=default)
    want = reference.load_model("start")(input_ids=torch.from_numpy(IDS)[None]).logits[0]
    assert (reference.our_logits("start", IDS) - want).abs().max() < 1e-4
    train(START)
    assert config_of("out/latest")["num_key_value_heads"] == FAMILIES[family]["num_attention_heads"]


def test_resuming_detects_changed_settings():
    train({"model.config": {**FAMILIES["deepseek_v3"], "rope_scaling": YARN}}, "train.stop_at=1")
    scaled = json.dumps({**YARN, "mscale_all_dim": 0.5})
    changes = {"rope_interleave": "rope_interleave=false", "_scale": f"rope_scaling={scaled}"}
    for name, change in changes.items():
        refused("train", "run.yaml", f"model.config.{change}", saying=[name, "--accept-changes"])
    for change in ("q_lora_rank=null", "v_head_dim=12", "attention_bias=false"):
        refused("train", "run.yaml", f"model.config.{change}", "--accept-changes", saying=["fit"])


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite"])
def test_the_selection_bias_balances_the_load(family):
    train({"model.config": FAMILIES[family], "router.balance": "bias"})
    assert tensors()["model.layers.1.mlp.gate.e_score_correction_bias"].any()


def test_a_router_without_a_selection_bias_refuses_to_balance_by_it():
    run = write_run({"model.config": FAMILIES["deepseek_v2"], "router.balance": "bias"})
    refused("train", run, saying=["deepseek_v2", "no place for a selection bias"])

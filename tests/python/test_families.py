"""Tests each model family's logits and gradients against transformers in float64."""

import json

import numpy as np
import pytest
import reference
import torch
from compare import close
from support import FAMILIES, metrics, moiety, random_ids, tensors, train

# Of the five RoPE frequencies, one is unchanged, one is interpolated and three are scaled down.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 8.0,
    "original_max_position_embeddings": 256,
}
SHAPES = {
    "odd": {},
    "tied": {"tie_word_embeddings": True},
    "window": {"sliding_window": 7},
    "long window": {"sliding_window": 70, "rope_parameters": {"rope_theta": 500.0}},
    "one key head": {"num_key_value_heads": 1, "num_attention_heads": 3, "head_dim": 34},
    "default head_dim": {"head_dim": None, "num_key_value_heads": 6},
    "top 1": {"num_experts_per_tok": 1},
    "all experts": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "idle experts": {"num_local_experts": 203, "num_experts_per_tok": 3, "intermediate_size": 5},
    "padding id": {"pad_token_id": 3, "vocab_size": 11, "rms_norm_eps": 0.01},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}},
    "yarn": {"rope_parameters": YARN},
    "yarn with mscale": {
        "rope_parameters": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.7, "truncate": False}
    },
    "yarn over part of a head": {
        "family": "glm4_moe",
        "partial_rotary_factor": 0.8,
        "rope_parameters": {**YARN, "attention_factor": 0.8, "beta_fast": 9.0, "beta_slow": 2.0},
    },
    **{family: {"family": family} for family in FAMILIES if family != "mixtral"},
    "qwen2_moe with windows": {
        "family": "qwen2_moe",
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 2,
        "norm_topk_prob": True,
        "qkv_bias": False,
    },
    "qwen2_moe without experts": {"family": "qwen2_moe", "num_experts": 0},
    "qwen3_moe with dense layers": {
        "family": "qwen3_moe",
        "decoder_sparse_step": 2,
        "attention_bias": True,
        "norm_topk_prob": False,
        "use_sliding_window": True,
        "sliding_window": 6,
    },
    "olmoe with biases": {"family": "olmoe", "attention_bias": True, "norm_topk_prob": True},
    "granitemoe with biases": {
        "family": "granitemoe",
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    "glm without options": {
        "family": "glm4_moe",
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "use_qk_norm": False,
        "attention_bias": False,
        "first_k_dense_replace": 0,
        "partial_rotary_factor": 0.8,
    },
    "gpt_oss without options": {
        "family": "gpt_oss",
        "attention_bias": False,
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "swiglu_limit": 7.0,
    },
    "gemma4 with values of their own": {
        "family": "gemma4_text",
        "attention_k_eq_v": False,
        "attention_bias": True,
        "layer_types": None,
        "tie_word_embeddings": False,
        "final_logit_softcapping": None,
        "per_layer_config": {"2": {"head_dim": 14, "num_key_value_heads": 3}},
        "rope_parameters": {
            "sliding_attention": YARN,
            "full_attention": {"rope_type": "proportional", "rope_theta": 50.0, "factor": 2.0},
        },
    },
    "gemma4 without experts": {"family": "gemma4_text", "enable_moe_block": False},
    "deepseek_v2 as its lite model": {
        "family": "deepseek_v2",
        "topk_method": "greedy",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_parameters": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v2 with groups of one": {
        "family": "deepseek_v2",
        "q_lora_rank": 5,
        "n_group": 9,
        "topk_group": 4,
        "first_k_dense_replace": 0,
        "rms_norm_eps": 0.01,
    },
    "glm4_moe_lite with mlp_layer_types": {
        "family": "glm4_moe_lite",
        "mlp_layer_types": ["sparse", "dense", "sparse"],
        "rope_interleave": True,
        "v_head_dim": 21,
        "norm_topk_prob": False,
    },
    "qwen3_next with other layer types": {
        "family": "qwen3_next",
        "layer_types": ["full_attention", "linear_attention", "linear_attention"],
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 3,
        "linear_key_head_dim": 35,
        "linear_conv_kernel_dim": 2,
        "norm_topk_prob": False,
    },
    "qwen3_5 with only linear layers": {
        "family": "qwen3_5_text",
        "num_hidden_layers": 2,
        "use_cache": False,  # transformers has no cache without an attention layer
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "llama with biases": {"family": "llama", "attention_bias": True, "mlp_bias": True},
    "qwen3 with layer_types": {
        "family": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_bias": False,
    },
    "granite with MLP biases": {"family": "granite", "mlp_bias": True},
    "llama 3": {"family": "llama", "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_logits(shape):
    model = reference.load_model(reference.save_model(**SHAPES[shape]))
    ids = random_ids(301, model.config.vocab_size)
    want = model(input_ids=torch.from_numpy(ids)[None]).logits[0]
    assert want.std() > 0.3
    assert (reference.our_logits("start", ids) - want).abs().max() < 1e-4


def their_step(model, balance, length=83, batch=5, micro_batch=2):
    ids = random_ids(batch * length + 1, model.config.vocab_size)
    np.save("ids.npy", ids)
    rows = reference.sequences(ids, length, range(batch))
    losses = reference.accumulate(model, rows, micro_batch, balance, 0.5)
    return reference.gradients_of(model), *losses


def our_step(balance, length=83, batch=5, micro_batch=2, overrides=(), **options):
    """Returns moiety's gradients: after one step of SGD, the momentum buffer is the gradient."""
    train(
        {"model.config": None, "model.from": "start", "data.seq_len": length},
        "data.shuffle=false",
        f"train={{steps: 1, global_batch: {batch}, micro_batch: {micro_batch}}}",
        "optimizer={name: sgd, lr: 1, momentum: 0.5, clip: 0, weight_decay: 0}",
        f"router={{balance: {balance}, balance_weight: 0.5}}",
        *overrides,
        **options,
    )
    return tensors(stem="optimizer/momentum_buffer")


def check_gradients(changes, balance, length=83, batch=5, micro_batch=2, **options):
    model = reference.load_model(reference.save_model(**changes))
    want, loss, balance_loss = their_step(model, balance, length, batch, micro_batch)
    gradients = our_step(balance, length, batch, micro_batch, **options)
    close(gradients, want, 1e-4)
    start, end = tensors("start"), tensors()
    assert all(torch.equal(end[name], start[name] - gradients[name]) for name in want)
    assert start.keys() == end.keys()

    (line,) = metrics()
    norm = torch.cat([gradient.flatten() for gradient in want.values()]).norm().item()
    assert line["loss"] == pytest.approx(loss, abs=1e-5)
    assert line["balance_loss"] == pytest.approx(balance_loss, abs=1e-5)
    assert line["grad_norm"] == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_gradients(shape):
    check_gradients(SHAPES[shape], "layer")


@pytest.mark.parametrize("shape", ["tied", "idle experts", "olmoe with biases", "glm4_moe"])
def test_gradients_with_fp32_accumulation(shape):
    check_gradients(SHAPES[shape], "layer", overrides=["train.exact=false"])


@pytest.mark.parametrize("balance", ["first_choice", "pooled", "none"])
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_gradients_with_other_balance_losses(family, balance):
    check_gradients({"family": family}, balance)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_opens_a_model_trained_from_scratch(family):
    train({"model.config": {**FAMILIES[family], "initializer_range": 0.15}})
    model = reference.load_model("out/latest")
    ids = random_ids(40)
    want = model(input_ids=torch.from_numpy(ids)[None]).logits[0]
    assert (reference.our_logits("out", ids) - want).abs().max() < 1e-4
    described = json.loads(moiety("inspect", "out", "--json").stdout)
    assert described["parameters"] == model.num_parameters()


def test_random_init_matches_transformers():
    train({"model.config": FAMILIES["glm4_moe"], "train.steps": 0})
    for name, value in tensors().items():
        if value.ndim == 1:
            assert (value == (not name.endswith("bias"))).all(), name
        else:
            assert 0.016 < value.std() < 0.024, name

    train({"model.config": FAMILIES["granitemoe"], "train.steps": 0, "output.dir": "granite"})
    stacked = tensors("granite/latest")["model.layers.0.block_sparse_moe.input_linear.weight"]
    assert len(stacked.flatten(0, 1).unique(dim=0)) == 5 * 2 * 27


def test_a_delta_net_starts_as_in_transformers():
    config = {**FAMILIES["qwen3_5_text"], "linear_num_value_heads": 400}
    train({"model.config": config, "train.steps": 0})
    found = {name.removeprefix("model.layers.0."): value for name, value in tensors().items()}
    rates = found["linear_attn.A_log"].exp().sort().values
    assert rates[0] >= 0.01
    assert (rates - torch.linspace(0.01, 16, 400)).abs().max() < 1.5
    assert (found["linear_attn.dt_bias"] == 1).all()
    assert (found["linear_attn.norm.weight"] == 1).all()
    assert (found["input_layernorm.weight"] == 0).all()
    assert 0.019 < found["linear_attn.conv1d.weight"].std() < 0.021


@pytest.mark.parametrize("shape", ["llama with biases", "qwen3_5_text"])
def test_biases_and_norm_weights_get_no_weight_decay(shape):
    reference.save_model(**SHAPES[shape])
    settings = {"model.config": None, "model.from": "start", "train.steps": 1}
    train(settings)
    train(settings, "optimizer.weight_decay=0", "output.dir=undecayed")
    undecayed = tensors("undecayed/latest")
    for name, value in tensors().items():
        assert value.equal(undecayed[name]) == (value.ndim == 1), name


def test_gradients_when_the_loss_takes_several_chunks():
    check_gradients({"vocab_size": 40009, "tie_word_embeddings": True}, "layer", 215, 4, 4)


def test_gradients_of_single_tokens():
    check_gradients({"num_hidden_layers": 1, "num_experts_per_tok": 3}, "layer", 2, 3, 1)


def test_the_coefficient_that_gpt_oss_was_published_with_is_no_default():
    reference.save_model(family="gpt_oss", router_aux_loss_coef=0.9)
    settings = {"model.config": None, "model.from": "start"}
    assert "router.balance_weight is 0.01" in train(settings).stderr
    train(settings, "output.dir=same", "router.balance_weight=0.01")
    train(settings, "output.dir=other", "model.config.router_aux_loss_coef=0.9")
    norms = [metrics(folder)[0]["grad_norm"] for folder in ("out", "same", "other")]
    assert norms[0] == norms[1] != norms[2]


def test_the_models_own_balance_weight_is_the_default():
    reference.save_model(router_aux_loss_coef=0.25)
    settings = {"model.config": None, "model.from": "start"}
    train(settings)
    train(settings, "output.dir=same", "router.balance_weight=0.25")
    train(settings, "output.dir=other", "router.balance_weight=0.01")
    norms = [metrics(folder)[0]["grad_norm"] for folder in ("out", "same", "other")]
    assert norms[0] == norms[1] != norms[2]

"""Tests reading each family's config as transformers 4 and 5 write it, and the Hub cache."""

import json
import shutil
from pathlib import Path

import pytest
import reference
import torch
from safetensors.torch import save_file
from support import FAMILIES, metrics, moiety, random_ids, refused, tensors, train, write_run
from sweeps import sweep
from test_families import LLAMA3_ROPE, YARN

IDS = random_ids(100)
START = {"model.config": None, "model.from": "start", "train.steps": 0}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def rewrite(folder="start", without=(), **changes):
    """Edits a folder's config.json: removes the keys in `without`, and applies `changes`."""
    config = {key: value for key, value in config_of(folder).items() if key not in without}
    Path(folder, "config.json").write_text(json.dumps({**config, **changes}))


@pytest.mark.parametrize("family", [name for name in FAMILIES if "moe" in name])
def test_either_key_for_the_expert_count_with_separate_or_stacked_experts(family):
    reference.save_model(family=family)
    reference.save_model("stacked", family=family, save={"save_original_format": False})
    assert tensors("stacked").keys() != tensors("start").keys()
    want = reference.our_logits("start", IDS)
    names = ["num_experts", "num_local_experts", "n_routed_experts"]
    count = next(FAMILIES[family][name] for name in names if name in FAMILIES[family])
    for folder in ("start", "stacked"):
        for name in names[:2]:
            rewrite(folder, names, **{name: count})
            assert reference.our_logits(folder, IDS).equal(want)

    train({**START, "model.from": "stacked"})
    assert tensors().keys() == tensors("start").keys()
    assert {name: config_of("out/latest").get(name) for name in names} == {
        name: count if name in FAMILIES[family] else None for name in names
    }
    rewrite(num_experts=count, num_local_experts=count + 1)
    refused("train", write_run(START), "output.dir=no", saying=[*names[:2], "keep one"])


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3_ROPE,
        {"rope_type": "linear", "factor": 2.0},
        {
            **YARN,
            "beta_fast": 9.0,
            "beta_slow": 2.0,
            "truncate": False,
            "mscale": 2.0,
            "mscale_all_dim": 0.7,
        },
    ],
)
def test_rope_is_read_in_the_old_form_and_written_in_both(rope):
    rope = {"rope_theta": 500.0, **rope}
    reference.save_model(family="llama", rope_parameters=rope)
    want = reference.our_logits("start", IDS)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    old = {key.replace("rope_type", "type"): value for key, value in scaling.items()}
    rewrite(without=["rope_parameters"], rope_theta=int(rope["rope_theta"]), rope_scaling=old)
    assert reference.our_logits("start", IDS).equal(want)

    train(START)
    saved = config_of("out/latest")
    assert (saved["rope_parameters"], saved["rope_scaling"]) == (rope, scaling)
    assert saved["rope_theta"] == rope["rope_theta"]
    theirs = reference.load_model("out/latest")(input_ids=torch.from_numpy(IDS)[None]).logits[0]
    assert (theirs - want).abs().max() < 1e-4

    train(START, "model.config.rope_parameters={rope_type: default}", "output.dir=unscaled")
    assert "rope_scaling" not in config_of("unscaled/latest")


@sweep("family", FAMILIES, quick=["mixtral", "llama"])
def test_missing_keys_have_the_defaults_of_transformers(family):
    sizes = {"vocab_size": 50280, "hidden_size": 192, "num_hidden_layers": 2}
    sizes |= {key: 4 for key in FAMILIES[family] if "intermediate_size" in key or "rank" in key}
    if family == "deepseek_v2":  # It has no default.
        sizes["num_experts_per_tok"] = 2
    sizes |= {key: 0 for key in FAMILIES[family] if key == "hidden_size_per_layer_input"}
    Path("config.json").write_text(json.dumps({"model_type": family, **sizes}))
    Path("tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    train({"model.config": "config.json", "data.tokenizer": "tokenizer.json", "train.steps": 0})
    theirs = reference.AutoConfig.from_pretrained("config.json").to_dict()
    ours = reference.AutoConfig.from_pretrained("out/latest").to_dict()
    ignored = {"_name_or_path", "architectures", "dtype", "head_dim", "num_nextn_predict_layers"}
    assert {k: ours[k] for k in theirs.keys() - ignored} == {
        k: theirs[k] for k in theirs.keys() - ignored
    }


def test_transformers_opens_a_gemma4_whose_config_was_written_tersely():
    rope = {
        "full_attention": {"type": "yarn", "factor": 4, "rope_theta": 100},
        "sliding_attention": {"rope_theta": 100},
    }
    keys = {"final_logit_softcapping": 3, "rope_parameters": rope, "max_position_embeddings": 64}
    train({"model.config": FAMILIES["gemma4_text"] | keys, "train.steps": 0})
    want = reference.load_model("out/latest")(torch.from_numpy(IDS)[None]).logits[0]
    assert (reference.our_logits("out/latest", IDS) - want).abs().max() < 1e-4


def test_a_rotary_dim_that_would_have_no_effect_is_refused():
    reference.save_model(family="minimax_m2")  # transformers adds partial_rotary_factor
    refused("train", write_run(START), "model.config.rotary_dim=4", saying=["set that instead"])
    train(START, "model.config.rotary_dim=6")


UNSUPPORTED = [
    ("llama", {"rope_scaling": {"rope_type": "longrope", "factor": 4.0}}, "longrope"),
    ("llama", {"rope_scaling": {"rope_type": "yarn"}}, "factor"),
    ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4, "truncate": 1}}, "true or false"),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4, "mscale": 1}}, "no mscale"),
    ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "no full_attention"),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "dynamic"),
    ("llama", {"rope_parameters": {"rope_type": "linear"}}, "factor"),
    ("llama", {"rope_parameters": {"factor": 4.0}}, "has no factor"),
    ("llama", {"rope_parameters": {**LLAMA3_ROPE, "high_freq_factor": 1.0}}, "high_freq_factor"),
    ("llama", {"partial_rotary_factor": 0.5}, "all dimensions of a head"),
    ("llama", {"hidden_act": "gelu"}, "silu"),
    ("llama", {"is_causal": False}, "next token"),
    ("llama", {"num_attention_heads": 4}, "must divide hidden_size"),
    ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, "every layer"),
    ("olmoe", {"clip_qkv": 8.0}, "null"),
    ("olmoe", {"head_dim": 12}, "must equal hidden_size"),
    ("qwen2_moe", {"layer_types": ["full_attention"]}, "3 layers"),
    ("qwen2_moe", {"mlp_only_layers": "1"}, "list"),
    ("gemma4_text", {"hidden_size_per_layer_input": 8}, "in which it is 0"),
    ("gemma4_text", {"hidden_size_per_layer_input": "0"}, "integer"),
    ("gemma4_text", {"use_double_wide_mlp": 1}, "true or false"),
    ("gemma4_text", {"vocab_size_per_layer_input": None}, "integer"),
    ("gemma4_text", {"num_kv_shared_layers": 1}, "in which it is 0"),
    ("gemma4_text", {"use_bidirectional_attention": "all"}, "next token"),
    ("gemma4_text", {"hidden_activation": "silu"}, "gelu_pytorch_tanh"),
    ("gemma4_text", {"rope_parameters": {"rope_theta": 9.0}}, "its own settings"),
    ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 4}}}, "layer 2 differs"),
    ("gemma4_text", {"per_layer_config": {"1": {"hidden_size": 4}}}, "remove hidden_size"),
    ("gemma4_text", {"per_layer_config": {"3": {}}}, "from 0 to 2"),
    ("qwen3_next", {"linear_num_value_heads": 5}, "such as 6"),
    ("qwen3_next", {"linear_key_head_dim": 513}, "512"),
    ("qwen3_5_text", {"linear_conv_kernel_dim": 0}, "1 to 32"),
    ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 3}, "linear_attention"),
    ("glm4_moe", {"n_group": 2}, "equal groups"),
    ("glm4_moe", {"num_experts_per_tok": 7}, "1 to 6"),
    ("deepseek_v2", {"norm_topk_prob": True}, "use false"),
    ("deepseek_v2", {"scoring_func": "sigmoid"}, "softmax"),
    ("deepseek_v2", {"topk_method": "noaux_tc"}, "group_limited_greedy"),
    ("deepseek_v2", {"n_group": None}, "integer"),
    ("deepseek_v3", {"topk_method": "greedy"}, "noaux_tc"),
    ("deepseek_v3", {"moe_layer_freq": 2}, "use 1"),
    ("deepseek_v3", {"num_key_value_heads": 1}, "a key for each head"),
    ("deepseek_v3", {"head_dim": 17}, "qk_rope_head_dim"),
    ("deepseek_v3", {"qk_rope_head_dim": 9}, "even"),
    ("glm4_moe_lite", {"first_k_dense_replace": 2}, "mlp_layer_types"),
    ("glm4_moe_lite", {"mlp_layer_types": ["dense", "sparse"]}, "3 layers"),
    ("granitemoe", {"logits_scaling": 0}, "number"),
]


@pytest.mark.parametrize(("family", "change", "fix"), UNSUPPORTED)
def test_an_unsupported_option_is_refused_by_name(family, change, fix):
    Path("config.json").write_text(json.dumps({**FAMILIES[family], **change}))
    write_run({"model.config": "config.json"})
    refused("train", "run.yaml", saying=["config.json", *change, fix])


def test_dropout_acts_only_in_training():
    reference.save_model(family="granitemoe")
    want = reference.our_logits("start", IDS)
    rewrite(attention_dropout=0.1)
    assert reference.our_logits("start", IDS).equal(want)
    zero_lr = {**START, "optimizer.lr": 0, "data.valid": "ids.npy", "train.steps": 1}
    train(zero_lr)
    train(zero_lr, "model.config.attention_dropout=0", "output.dir=without")
    (with_dropout,), (without,) = metrics(), metrics("without")
    assert with_dropout["valid_loss"] == without["valid_loss"]
    assert with_dropout["loss"] != without["loss"]


def test_only_a_multi_token_prediction_layer_is_skipped_on_loading():
    reference.save_model(family="glm4_moe")
    all_layers = tensors("start")
    rewrite(num_hidden_layers=2)
    refused("train", write_run(START), saying=["model.layers.2.", "no place"])
    save_file(
        {**all_layers, "model.layers.2.eh_proj.weight": torch.ones(2)}, "start/model.safetensors"
    )
    train(START)
    assert tensors().keys() == {name for name in all_layers if "layers.2." not in name}


def test_resuming_detects_a_changed_family_specific_setting():
    train({"model.config": FAMILIES["qwen2_moe"]}, "train.stop_at=1")
    change = "model.config.norm_topk_prob=true"
    refused("train", "run.yaml", change, saying=["norm_topk_prob", "--accept-changes"])
    change = "model.config.mlp_only_layers=[2]"
    refused("train", "run.yaml", change, "--accept-changes", saying=["do not fit"])


def cache_model(cache, name):
    """Puts the model `start` in a cache laid out like huggingface_hub's, with links to blobs."""
    model = Path(cache, "models--" + name.replace("/", "--"))
    snapshot = model / "snapshots" / "0123abcd"
    for folder in (snapshot, model / "blobs", model / "refs"):
        folder.mkdir(parents=True)
    (model / "refs" / "main").write_text(snapshot.name)
    for number, path in enumerate(Path("start").iterdir()):
        shutil.copy(path, model / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    return snapshot


@pytest.mark.parametrize(
    ("variable", "cache"),
    [("HF_HUB_CACHE", "x"), ("HF_HOME", "x/hub"), ("HOME", "x/.cache/huggingface/hub")],
)
def test_a_name_is_looked_up_in_the_hub_cache(variable, cache):
    reference.save_model(family="llama", save={"max_shard_size": "40KB"})
    snapshot = cache_model(cache, "owner/tiny-1.0")
    others = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"]
    env = {**dict.fromkeys(others, ""), variable: str(Path("x").resolve())}
    train({**START, "model.from": "owner/tiny-1.0"}, env=env)
    by_name = {"model.config": "owner/tiny-1.0", "train.steps": 0, "output.dir": "random"}
    train(by_name, env=env)
    assert tensors("random/latest").keys() == tensors("start").keys()
    moiety("diff", "owner/tiny-1.0", "out", env=env)
    moiety("convert", "owner/tiny-1.0", "copy", env=env)
    assert not any(path.is_symlink() for path in Path("copy").iterdir())

    data = ["--data", "ids.npy"]
    refused("eval", "owner/other", *data, env=env, saying=[cache, "`hf download owner/other`"])
    (snapshot / "model.safetensors.index.json").unlink()
    refused("eval", "owner/tiny-1.0", *data, env=env, saying=["`hf download owner/tiny-1.0`"])

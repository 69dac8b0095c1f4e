"""Tests LoRA's mathematics and its files against PEFT in float64."""

from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from compare import close
from lora_cases import (
    ATTENTION,
    FROM_ADAPTER,
    FROM_BASE,
    FUSED,
    ONE_SGD_STEP,
    adapter_config,
    adapter_tensors,
    edit_config,
    edit_tensors,
    fused,
    loaded_both_ways,
    logits_of,
    save_adapter,
)
from peft import get_peft_model_state_dict
from support import FAMILIES, RELEASE, digests, metrics, random_ids, train
from sweeps import sweep

# The patterns also have keys for each expert, for programs in which an expert is a module.
pytestmark = pytest.mark.filterwarnings(
    "ignore:The following .*_pattern keys", "ignore:Model has `tie_word_embeddings"
)

IDS = random_ids(23, seed=3)


def assert_others_agree(folder, want=None):
    """Asserts that transformers and PEFT open an adapter, and compute moiety's logits."""
    ours = reference.our_logits(folder, IDS)
    if want is not None:
        close(ours, want, 1e-4)
    for model in loaded_both_ways(folder):
        close(ours, logits_of(model, IDS), 1e-4)


def assert_step_equals_pefts(model, *overrides):
    """Takes one SGD step from `adapter` with moiety, and with PEFT's `model` of it."""
    close(reference.our_logits("adapter", IDS), logits_of(model, IDS), 1e-4)
    train(FROM_ADAPTER | ONE_SGD_STEP, *overrides)
    batch = reference.sequences(np.load("ids.npy"), 19, range(5))
    loss, _ = reference.accumulate(model, batch, 2, weight=0.1)
    assert metrics()[0]["loss"] == pytest.approx(loss, rel=1e-5)
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1).step()

    before, ours = adapter_tensors("adapter"), fused(adapter_tensors())
    theirs = get_peft_model_state_dict(model)
    assert ours.keys() == theirs.keys()
    steps = {name: theirs[name] - before[name] for name in theirs}
    assert all(step.abs().max() > 0 for name, step in steps.items() if "lora" in name)
    close({name: ours[name].double() - before[name] for name in ours}, steps, 1e-4)
    assert_others_agree("out/latest", logits_of(model, IDS))


@sweep("family", FAMILIES, quick=["mixtral", "qwen2_moe", "granitemoe"])
def test_one_sgd_step_equals_pefts(family):
    reference.save_model("base", family=family)
    assert_step_equals_pefts(save_adapter())


PEFT_CONFIGS = {
    "all-linear, which has the routers": ("qwen2_moe", {"target_modules": "all-linear"}),
    "the names of transformers 4": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "queries and values": ("qwen3_moe", {"target_modules": ["q_proj", "v_proj"]}),
    "rsLoRA": ("olmoe", {"use_rslora": True}),
    "patterns": (
        "qwen3_moe",
        {
            "rank_pattern": {"k_proj": 1, r"1\.mlp\.experts\.down_proj": 2, "gate_up_proj": 4},
            "alpha_pattern": {r"^model\.layers\.0\..*": 11},
        },
    ),
    "one layer": ("granitemoe", {"target_modules": ["o_proj"], "layers_to_transform": [1]}),
    "some of a delta-net": ("qwen3_5_text", {"target_modules": ["in_proj_z", "in_proj_b"]}),
    "only gate and up": ("mixtral", {"target_modules": [], "target_parameters": FUSED[:1]}),
    "only down": ("olmoe", {"target_modules": [], "target_parameters": FUSED[1:]}),
    "only down, fused": ("granitemoe", {"target_modules": [], "target_parameters": FUSED[1:]}),
    "routers and a norm in full": ("glm4_moe", {"modules_to_save": ["mlp.gate", "norm"]}),
    "experts in full": ("mixtral", {"target_modules": ATTENTION, "modules_to_save": ["experts"]}),
    "only gate and up, transposed": (
        "gpt_oss",
        {"target_modules": [], "target_parameters": FUSED[:1]},
    ),
    "only down, transposed": ("gpt_oss", {"target_modules": [], "target_parameters": FUSED[1:]}),
    "transposed experts in full": (
        "gpt_oss",
        {"target_modules": ATTENTION, "modules_to_save": ["experts"]},
    ),
    "the head untied": ("granitemoe", {"modules_to_save": ["lm_head"]}),
    "the embedding untied": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "still tied": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


@sweep("case", PEFT_CONFIGS, quick=["patterns", "the head untied"])
def test_pefts_own_adapters_train_on(case):
    family, options = PEFT_CONFIGS[case]
    reference.save_model("base", family=family)
    assert_step_equals_pefts(save_adapter(**options), "parallel.recompute=true")


KEYS = {
    "a smaller expert rank": ("qwen2_moe", {"lora.expert_rank": 1, "lora.alpha": 7}),
    "a larger expert rank": ("mixtral", {"lora.expert_rank": 6, "lora.alpha": 0.5}),
    "a fused expert rank": ("granitemoe", {"lora.expert_rank": 1}),
    "only dense and shared MLPs": ("qwen2_moe", {"lora.targets": ["mlp"]}),
    "only experts": ("glm4_moe", {"lora.targets": ["experts"], "lora.expert_rank": 2}),
    "the last layer": ("glm4_moe", {"lora.targets": ["*.layers.2.*"], "lora.expert_rank": 2}),
    "PEFT's names": ("qwen2_moe", {"lora.targets": ["q_proj", "down_proj"]}),
    "the usual names": ("mixtral", {"lora.targets": ["gate_proj", "up_proj", "down_proj"]}),
    "no down": ("qwen2_moe", {"lora.targets": ["gate_proj", "up_proj"], "lora.expert_rank": 2}),
    "a transposed expert rank": ("gpt_oss", {"lora.expert_rank": 1}),
    "no transposed down": ("gpt_oss", {"lora.targets": ["gate_up_proj"]}),
    "the tied embedding": ("granitemoe", {"lora.also_train": ["lm_head", "*norm*"]}),
    "part of a module": ("glm4_moe", {"lora.also_train": ["*q_proj.bias", "*.gate.weight"]}),
    "mixtral's routers": ("mixtral", {"lora.also_train": ["*.gate.weight", "embed_tokens"]}),
}


@sweep("case", KEYS, quick=["a smaller expert rank", "the tied embedding"])
def test_peft_opens_what_the_keys_describe(case):
    family, keys = KEYS[case]
    reference.save_model("base", family=family)
    settings = {"lora.rank": 4, "optimizer.lr": 0.03, "optimizer.ema": 0.5, **keys}
    train(FROM_BASE | settings)
    base = reference.our_logits("base", IDS)
    assert (reference.our_logits("out", IDS) - base).abs().max() > 0.05 * base.abs().max()
    assert_others_agree("out/latest")
    assert_others_agree("out/latest/ema")

    _, model = loaded_both_ways("out/latest")
    model.save_pretrained("again")
    assert_others_agree("again", logits_of(model, IDS))


def test_a_new_adapter_starts_at_its_base_and_holds_no_copy_of_it():
    reference.save_model("base", family="qwen2_moe")
    train(FROM_BASE, "output.dir=full", "train.steps=1", program=RELEASE)
    train(FROM_BASE | {"lora.rank": 4, "lora.expert_rank": 2, "lora.alpha": 8}, "train.steps=1")
    assert metrics()[0]["loss"] == metrics("full")[0]["loss"]

    files = digests("out/latest")
    assert {"adapter_config.json", "trainer.json", "optimizer/exp_avg.safetensors"} <= files.keys()
    assert not [name for name in files if name.startswith(("model", "config"))]
    config, tensors = adapter_config(), adapter_tensors()
    assert config["base_model_name_or_path"] == str(Path("base").resolve())
    assert (config["r"], config["lora_alpha"]) == (4, 8)
    assert sorted(config["target_modules"]) == sorted([*ATTENTION, *reference.PROJECTIONS])
    assert all(".lora_" in name and "_proj." in name for name in tensors)
    expert = "base_model.model.model.layers.0.mlp.experts.4."
    assert tensors[f"{expert}gate_proj.lora_A.weight"].shape == (2, 38)
    a = torch.cat([t for name, t in tensors.items() if "lora_A" in name and t.shape[1] == 38])
    assert a.std() == pytest.approx((3 * 38) ** -0.5, rel=0.1)


def test_per_expert_keys_with_an_a_for_the_gate_and_another_for_up():
    """PEFT wrote those under transformers 4. Each factor then trains by itself."""
    reference.save_model("base", family="qwen3_moe")
    train(FROM_BASE | {"lora.rank": 2, "train.steps": 0}, "output.dir=new", program=RELEASE)
    Path("new/latest/trainer.json").unlink()
    Path("new/latest").resolve().rename("adapter")
    for file in Path("adapter/optimizer").iterdir():
        file.unlink()
    torch.manual_seed(0)
    edit_tensors("adapter", lambda ts: {k: 0.1 * torch.randn_like(t) for k, t in ts.items()})
    edit_config("adapter", lora_alpha=3)
    assert_others_agree("adapter")
    train(FROM_ADAPTER | ONE_SGD_STEP)
    assert_others_agree("out/latest")

    # With W' = W + s B A, the gradient of A is s B^T dW'.
    before, after = adapter_tensors("adapter"), adapter_tensors()
    _, model = loaded_both_ways("adapter")
    model = model.merge_and_unload().requires_grad_()
    reference.accumulate(
        model, reference.sequences(np.load("ids.npy"), 19, range(5)), 2, weight=0.1
    )
    for name, gradient in reference.gradients_of(model).items():
        a, b = (f"base_model.model.{name.removesuffix('weight')}lora_{f}.weight" for f in "AB")
        if ".experts." in name:
            close(before[a].double() - after[a], 1.5 * before[b].double().T @ gradient, 1e-4)

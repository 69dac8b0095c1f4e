"""Tests `convert --experts`, which upcycles a dense model to an MoE with the same outputs."""

import json
from pathlib import Path

import pytest
import reference
import torch
from support import digests, metrics, moiety, random_ids, refused, tensors, train
from test_configs import rewrite
from test_families import LLAMA3_ROPE

WINDOW = {"use_sliding_window": True, "sliding_window": 9}

# The dense model, its dtype, and the family that it becomes.
SOURCES = {
    "llama": ({"family": "llama"}, torch.float32, "mixtral"),
    "llama 3, tied, in bf16": (
        {"family": "llama", "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
        torch.bfloat16,
        "mixtral",
    ),
    "mistral with a window": ({"family": "mistral"}, torch.float32, "mixtral"),
    "qwen2": ({"family": "qwen2", "use_sliding_window": False}, torch.bfloat16, "qwen2_moe"),
    "qwen2 with a window in one layer": ({"family": "qwen2"}, torch.float32, "qwen2_moe"),
    "qwen3": ({"family": "qwen3"}, torch.float16, "qwen3_moe"),
    "qwen3 with a window": (
        {"family": "qwen3", **WINDOW, "max_window_layers": 0, "attention_bias": False},
        torch.float32,
        "qwen3_moe",
    ),
    "qwen3 whose window applies to no layer": (
        {"family": "qwen3", **WINDOW},
        torch.float32,
        "qwen3_moe",
    ),
    "granite": ({"family": "granite"}, torch.bfloat16, "granitemoe"),
}


def logits_of(folder):
    return reference.load_model(folder)(input_ids=torch.from_numpy(random_ids(90))[None]).logits[0]


@pytest.mark.parametrize(("experts", "top_k"), [(4, 2), (3, 1)])
@pytest.mark.parametrize("source", SOURCES)
def test_upcycling_keeps_the_logits(source, experts, top_k):
    changes, dtype, sibling = SOURCES[source]
    reference.save_model(dtype=dtype, **changes)
    # The dense families' defaults differ from their siblings', and some ignore these keys.
    rewrite(without=["rms_norm_eps"], sliding_window=9, mlp_only_layers=[0], qkv_bias=False)
    if source == "llama":
        rewrite(without=["rope_parameters"])
    moiety("convert", "start", "moe", "--experts", experts, "--top-k", top_k)

    model = reference.load_model("moe")
    assert (model.config.model_type, model.config.num_experts_per_tok) == (sibling, top_k)
    assert [len(router.weight) for router in reference.routers_of(model)] == [experts] * 2
    assert {value.dtype for value in tensors("moe").values()} == {dtype}
    want = logits_of("start")
    assert (logits_of("moe") - want).abs().max() < 1e-5
    assert (reference.our_logits("moe", random_ids(90)) - want).abs().max() < 1e-4


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "granite"])
def test_a_model_without_a_tokenizer_gets_no_tokenizer_files(family):
    reference.save_model(family=family, vocab_size=256)
    moiety("convert", "start", "moe", "--experts", 2)
    assert not [name for name in digests("moe") if "token" in name]
    moiety("generate", "moe", "--prompt=a", "--max-tokens=1", text=False)


def test_a_run_is_upcycled_and_its_experts_diverge_in_training():
    reference.save_model(family="llama")
    settings = {"model.config": None, "model.from": "start", "data.tokenizer": "bytes"}
    train(settings, "output.dir=dense", "optimizer.ema=0.5")
    for folder, seed in [("moe", 0), ("again", 0), ("other", 1)]:
        moiety("convert", "dense", folder, "--experts", 4, "--seed", seed, "--shard-size", "90KB")
    assert digests("moe") == digests("again") != digests("other")
    assert "tokenizer.json" in digests("moe")
    assert json.loads(moiety("inspect", "moe", "--json").stdout)["kind"] == "model"

    train(settings, "model.from=moe")
    assert all(min(layer) > 0 for layer in metrics()[0]["expert_load"])
    downs = [v for k, v in tensors().items() if "layers.0." in k and ".w2." in k]
    assert len(torch.stack(downs).unique(dim=0)) == 4


def test_the_shared_expert_that_qwen2_moe_needs_starts_at_zero_and_trains():
    reference.save_model(family="qwen2")
    moiety("convert", "start", "moe", "--experts", 4)
    train({"model.config": None, "model.from": "moe", "optimizer.weight_decay": 0})
    before, after = tensors("moe"), tensors()
    shared = [name for name in before if "shared_expert" in name]
    assert len(shared) == 2 * 4
    for name in shared:
        assert before[name].any() == ("gate_proj" in name or "up_proj" in name), name
        assert not after[name].equal(before[name]), name


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"family": "llama", "attention_bias": True}, [], ["attention_bias", "those biases"]),
        ({"family": "llama", "mlp_bias": True}, [], ["mlp_bias", "those biases"]),
        ({"family": "granite", "mlp_bias": True}, [], ["mlp_bias", "granitemoe does not have"]),
        ({"family": "qwen3", **WINDOW, "max_window_layers": 1}, [], ["only some layers"]),
        ({"family": "olmoe"}, [], ["olmoe", "llama, mistral, qwen2, qwen3, granite"]),
        ({"family": "llama"}, ["--top-k", 5], ["5", "1 to 4"]),
    ],
)
def test_what_the_moe_sibling_cannot_express_is_refused(changes, options, message):
    reference.save_model(**changes)
    refused("convert", "start", "moe", "--experts", 4, *options, saying=message)
    refused("convert", "start", "moe", "--top-k", 2, saying=["--experts"])
    assert [path.name for path in Path().iterdir()] == ["start"]

"""Tests `convert --experts`, which upcycles a dense model to an MoE with the same outputs."""

import json
from pathlib import Path

import pytest
import reference
import torch
from support import digests, metrics, moiety, random_ids, refused, tensors, train
from test_configs import rewrite
from test_families import LLAMA3_ROPE

SOURCES = {
    "llama": ({"family": "llama"}, torch.float32),
    "llama 3, tied, in bf16": (
        {"family": "llama", "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
        torch.bfloat16,
    ),
    "mistral with a window": ({"family": "mistral"}, torch.float32),
}


def logits_of(folder):
    return reference.load_model(folder)(input_ids=torch.from_numpy(random_ids(90))[None]).logits[0]


@pytest.mark.parametrize(("experts", "top_k"), [(4, 2), (3, 1)])
@pytest.mark.parametrize("source", SOURCES)
def test_upcycling_keeps_the_logits(source, experts, top_k):
    changes, dtype = SOURCES[source]
    reference.save_model(dtype=dtype, **changes)
    # The dense families' defaults differ from Mixtral's, and Llama ignores sliding_window.
    rewrite(without=["rms_norm_eps"], sliding_window=9)
    if source == "llama":
        rewrite(without=["rope_parameters"])
    moiety("convert", "start", "moe", "--experts", experts, "--top-k", top_k)

    config = reference.load_model("moe").config
    assert (config.model_type, config.num_local_experts) == ("mixtral", experts)
    assert config.num_experts_per_tok == top_k
    assert {value.dtype for value in tensors("moe").values()} == {dtype}
    want = logits_of("start")
    assert (logits_of("moe") - want).abs().max() < 1e-5
    assert (reference.our_logits("moe", random_ids(90)) - want).abs().max() < 1e-4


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


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"family": "llama", "attention_bias": True}, [], ["attention_bias", "no place"]),
        ({"family": "llama", "mlp_bias": True}, [], ["mlp_bias", "no place"]),
        ({"family": "olmoe"}, [], ["olmoe", "a llama or a mistral"]),
        ({"family": "llama"}, ["--top-k", 5], ["5", "1 to 4"]),
    ],
)
def test_what_a_mixtral_cannot_express_is_refused(changes, options, message):
    reference.save_model(**changes)
    refused("convert", "start", "moe", "--experts", 4, *options, saying=message)
    refused("convert", "start", "moe", "--top-k", 2, saying=["--experts"])
    assert [path.name for path in Path().iterdir()] == ["start"]

"""Tests reading Hugging Face folders, and writing folders that transformers opens."""

import json
import shutil
from pathlib import Path

import pytest
import reference
import torch
from compare import close
from safetensors.torch import load_file, save_file
from support import (
    ODD_MODEL,
    RELEASE,
    digests,
    moiety,
    random_ids,
    refused,
    tensors,
    train,
    write_run,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

COPY = {"model.config": None, "model.from": "start", "train.steps": 0}
W2 = "model.layers.1.block_sparse_moe.experts.3.w2.weight"


def edit_json(path, **changes):
    Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), **changes}))


def edit_weights(change):
    weights = load_file("start/model.safetensors")
    change(weights)
    save_file(weights, "start/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shard", ["1GB", "30KB"])
def test_starting_weights_are_read_exactly(dtype, shard):
    reference.save_model(dtype=dtype, save={"max_shard_size": shard})
    assert Path("start/model.safetensors.index.json").exists() == (shard == "30KB")
    train(COPY)
    start = {name: value.float() for name, value in tensors("start").items()}
    close(tensors(), start, 0)
    assert AutoModelForCausalLM.from_pretrained("out/latest").dtype == torch.float32


def test_every_fp16_value_is_loaded_exactly():
    reference.save_model(vocab_size=2048, hidden_size=32, dtype=torch.float16)
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).reshape(2048, 32)
    edit_weights(lambda w: w.update({"lm_head.weight": every}))
    train(COPY)
    got = tensors()["lm_head.weight"]
    torch.testing.assert_close(got, every.float(), rtol=0, atol=0, equal_nan=True)


def test_stacked_experts_are_saved_as_separate_tensors():
    model = reference.load_model(reference.save_model()).float()
    want = tensors("start")
    save_file(model.state_dict(), "start/model.safetensors")
    assert any(name.endswith("gate_up_proj") for name in tensors("start"))
    train(COPY)
    close(tensors(), want, 0)


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_opens_a_trained_folder(tied):
    keys = {"tie_word_embeddings": tied, "rope_theta": 300, "router_aux_loss_coef": 0}
    train({"model.config": {**ODD_MODEL, **keys}, "optimizer.lr": 0.05})
    ids = random_ids(70)
    want = reference.load_model("out/latest")(input_ids=torch.from_numpy(ids)[None]).logits[0]
    assert (reference.our_logits("out", ids) - want).abs().max() < 1e-4
    assert ("lm_head.weight" in tensors()) != tied


@pytest.mark.parametrize("scaling", [{"rope_theta": 50}, {}])
def test_rope_theta_is_read_from_the_legacy_rope_scaling_key(scaling):
    reference.save_model(rope_theta=700)
    edit_json("start/config.json", rope_scaling={"rope_type": "default", **scaling})
    ids = random_ids(70)
    want = reference.load_model("start")(input_ids=torch.from_numpy(ids)[None]).logits[0]
    assert (reference.our_logits("start", ids) - want).abs().max() < 1e-4


def test_the_generation_config_is_copied_and_its_end_token_stops_generation():
    def generated(folder):
        done = moiety(
            "generate", folder, "--prompt=a", "--max-tokens=8", "--tokenizer=bytes", "--json"
        )
        return json.loads(done.stdout)["ids"]

    unstopped = generated(reference.save_model(eos_token_id=None))
    edit_json(
        "start/generation_config.json", eos_token_id=[258, unstopped[3]], top_k=7, do_sample=True
    )
    train(COPY)
    assert generated("out") == unstopped[: unstopped.index(unstopped[3])]
    assert AutoModelForCausalLM.from_pretrained("out/latest").generation_config.top_k == 7


def test_a_saved_config_keeps_its_version_and_names_no_other_weights():
    reference.save_model()
    edit_json("start/config.json", transformers_version="4.44.0", transformers_weights="old")
    train(COPY)
    train({"output.dir": "new"})
    kept, new = (json.loads(Path(f, "latest/config.json").read_text()) for f in ("out", "new"))
    assert (kept["transformers_version"], new["transformers_version"]) == ("4.44.0", "5.0.0")
    assert "transformers_weights" not in kept


def test_random_init_is_like_transformers():
    train(
        {"model.config": {**ODD_MODEL, "initializer_range": 0.1, "pad_token_id": 7}},
        "train.steps=0",
    )
    weights = tensors()
    assert not weights["model.embed_tokens.weight"][7].any()
    assert all((value == 1).all() for value in weights.values() if value.ndim == 1)
    matrices = [value for value in weights.values() if value.ndim == 2]
    assert all(0.075 < value.std() < 0.125 and abs(value.mean()) < 0.04 for value in matrices)
    assert len({value[0, 0].item() for value in matrices}) == len(matrices)


@pytest.mark.slow
def test_a_large_model_is_saved_in_shards():
    wide = {"hidden_size": 1024, "intermediate_size": 9000, "num_experts_per_tok": 1}
    train(
        {"model.config": {**ODD_MODEL, **wide}},
        "train.steps=0",
        "optimizer.name=sgd",
        program=RELEASE,
    )
    assert len(list(Path("out/latest").glob("model-0000?-of-00002.safetensors"))) == 2
    model, report = AutoModelForCausalLM.from_pretrained("out/latest", output_loading_info=True)
    assert not any(report.values())
    ids = random_ids(5)
    want = model(input_ids=torch.from_numpy(ids)[None]).logits[0]
    assert (reference.our_logits("out", ids) - want).abs().max() < 1e-4
    shutil.rmtree("out")


def test_the_bytes_tokenizer_works_in_transformers():
    text = "  Grüße, 世界 🎉\r\n\t<s> </s> a , b .\x00\xad" + "".join(map(chr, range(1, 300)))
    Path("text.txt").write_text(text)
    train({"data.train": "text.txt"})
    tokenizer = AutoTokenizer.from_pretrained("out/latest")
    assert len(tokenizer) == 256
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text

    tokenizer.save_pretrained("out/latest")
    assert moiety("generate", "out", "--prompt", "a", "--max-tokens", 1).stdout.startswith("a")


def test_another_tokenizer_is_copied_but_never_treated_as_the_bytes_tokenizer():
    reference.save_model()
    Path("start/tokenizer.json").write_text('{"model": {"type": "WordLevel", "vocab": {"a": 0}}}')
    Path("start/tokenizer_config.json").write_text('{"bos_token": "a"}')
    Path("text.txt").write_text("some text " * 50)
    train(COPY)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert digests("out/latest/")[name] == digests("start")[name]
    refused("train", "run.yaml", "data.train=text.txt", saying=["text.txt", ".npy"])
    refused("eval", "out", "--data", "text.txt", saying=["text.txt", ".npy"])
    refused("generate", "out", "--prompt", "a", saying=["tokenizer"])


def truncate(path, size):
    Path(path).write_bytes(Path(path).read_bytes()[:size])


DAMAGE = {
    "missing tensor": (lambda: edit_weights(lambda w: w.pop(W2)), ["model.safetensors", W2]),
    "missing head": (
        lambda: edit_weights(lambda w: w.pop("lm_head.weight")),
        ["lm_head.weight", "tie_word_embeddings"],
    ),
    "transposed tensor": (
        lambda: edit_weights(lambda w: w.update({W2: w[W2].T.contiguous()})),
        ["model.safetensors", W2, "[27, 38]", "[38, 27]"],
    ),
    "integer tensor": (lambda: edit_weights(lambda w: w.update({W2: w[W2].int()})), [W2, "I32"]),
    "more layers than the config": (
        lambda: edit_json("start/config.json", num_hidden_layers=1),
        ["model.layers.1", "no place"],
    ),
    "tied head that differs from the embedding": (
        lambda: edit_json("start/config.json", tie_word_embeddings=True),
        ["lm_head.weight", "tie_word_embeddings"],
    ),
    "truncated in the data": (
        lambda: truncate("start/model.safetensors", -1),
        ["model.safetensors", "truncated"],
    ),
    "truncated in the header": (
        lambda: truncate("start/model.safetensors", 90),
        ["model.safetensors", "truncated"],
    ),
    "empty weights": (lambda: truncate("start/model.safetensors", 0), ["truncated"]),
    "a git lfs pointer": (
        lambda: Path("start/model.safetensors").write_text("version 1\noid 5"),
        ["git lfs"],
    ),
    "no weights": (lambda: Path("start/model.safetensors").unlink(), ["model.safetensors"]),
    "no config": (lambda: Path("start/config.json").unlink(), ["start", "config.json"]),
    "truncated config": (lambda: truncate("start/config.json", 90), ["config.json:", "JSON"]),
    "truncated tokenizer": (
        lambda: Path("start/tokenizer.json").write_text(
            '{"model": {"merges": [' + '"a b",' * 20000
        ),
        ["tokenizer.json", "JSON"],
    ),
    "tokenizer.json without a vocabulary": (
        lambda: shutil.copy("start/config.json", "start/tokenizer.json"),
        ["tokenizer.json", "vocab"],
    ),
    "no folder": (lambda: shutil.rmtree("start"), ["no folder start"]),
    "unsupported family": (
        lambda: edit_json("start/config.json", model_type="gpt2"),
        ["config.json", "gpt2", "mixtral"],
    ),
    "unsupported rope scaling": (
        lambda: edit_json("start/config.json", rope_scaling={"type": "dynamic", "factor": 4}),
        ["config.json", "rope_scaling", "dynamic"],
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder_is_refused(damage):
    reference.save_model()
    corrupt, message = DAMAGE[damage]
    corrupt()
    refused("train", write_run(COPY), saying=message)
    refused("eval", "start", "--data", "ids.npy", saying=message)
    assert not Path("out").exists()


def test_a_missing_shard_is_reported_by_name():
    reference.save_model(save={"max_shard_size": "30KB"})
    shard = sorted(Path("start").glob("model-*"))[1]
    shard.unlink()
    refused("train", write_run(COPY), saying=[shard.name])
    edit_json("start/model.safetensors.index.json", weight_map={W2: "../other.safetensors"})
    refused("train", "run.yaml", saying=["index.json", "same folder"])

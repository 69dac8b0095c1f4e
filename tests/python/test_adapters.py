"""Tests adapters in the commands, the copies and resuming, and what is refused in them."""

import copy
import ctypes
import json
import pickle
import shlex
import shutil
from pathlib import Path

import moiety as package
import moiety.torch as mt
import pytest
import reference
import torch
from compare import close
from lora_cases import (
    FROM_ADAPTER,
    FROM_BASE,
    adapter_config,
    adapter_tensors,
    edit_config,
    edit_tensors,
    logits_of,
    save_adapter,
    save_dequantized,
)
from support import (
    BUILD,
    FAMILIES,
    ODD_MODEL,
    RELEASE,
    assert_same_tensors,
    checkpoints,
    digests,
    flip,
    metrics,
    moiety,
    random_ids,
    refused,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep
from transformers import AutoTokenizer

IDS = random_ids(23, seed=3)
LORA = FROM_BASE | {"lora.rank": 4, "optimizer.lr": 0.03}


def trained(settings=None, **model):
    reference.save_model("base", **model)
    train(LORA | (settings or {}), program=RELEASE)


def json_of(*arguments):
    return json.loads(moiety(*arguments, "--json").stdout)


def loss_of(*arguments):
    return json_of("eval", *arguments, "--data", "ids.npy", "--seq-len", 19)["loss"]


@sweep("family", ["granitemoe", "gpt_oss"], quick=["granitemoe"])
def test_the_c_api_reads_an_adapters_tensors_as_its_file_has_them(family):
    trained({}, family=family)
    library, model = ctypes.CDLL(str(BUILD / "libmoiety.so")), ctypes.c_void_p()
    assert library.moiety_model_load(ctypes.byref(model), b"out/latest", 1, None) == 0
    for name, want in tensors(stem="adapter_model").items():
        for count in (want.numel(), want.numel() // 3):
            got = torch.zeros(want.numel())
            arguments = name.encode(), ctypes.c_void_p(got.data_ptr()), ctypes.c_size_t(count)
            assert library.moiety_model_tensor(model, *arguments) == want.numel()
            assert got[:count].equal(want.flatten()[:count])
            assert want.any()
            assert not got[count:].any()
    library.moiety_model_free(model)


# ---- Merging ----


@sweep("family", FAMILIES, quick=["qwen2_moe", "granitemoe"])
def test_merging_equals_pefts(family):
    reference.save_model("base", family=family)
    model = save_adapter(modules_to_save=["lm_head", "norm"])
    moiety("convert", "adapter", "merged", "--merge", "--shard-size", "20KB")
    want = model.merge_and_unload().state_dict()
    close(reference.load_model("merged").state_dict(), want, 1e-6)
    close(reference.our_logits("merged", IDS), logits_of(model, IDS), 1e-4)


@pytest.mark.slow
def test_merging_rounds_once_to_the_bases_dtype_in_matrices_of_many_chunks():
    wide = {"hidden_size": 1030, "intermediate_size": 1100, "num_local_experts": 2}
    trained(dtype=torch.bfloat16, family="granitemoe", num_hidden_layers=1, **wide)
    Path("base/LICENSE").write_text("terms")
    moiety("convert", "out", "merged", "--merge")
    moiety("convert", "out", "wide", "--merge", "--dtype", "fp32", program=RELEASE)
    assert_same_tensors(tensors("merged"), {k: v.bfloat16() for k, v in tensors("wide").items()})
    assert loss_of("wide") == pytest.approx(loss_of("out"), rel=1e-4)
    assert loss_of("wide") != pytest.approx(loss_of("base"), rel=1e-2)
    assert digests("merged").keys() >= {"LICENSE", "config.json", "generation_config.json"}
    assert not [name for name in digests("merged") if "adapter" in name or "trainer" in name]


@sweep("kind", ["q8_0", "nf4"], quick=["nf4"])
def test_merging_into_the_stored_or_the_quantized_experts(kind):
    trained({"model.quantize": kind, "optimizer.ema": 0.5}, family="granitemoe")
    assert f"--quantize {kind}" in moiety("convert", "out", "stored", "--merge").stderr
    moiety("convert", "out/latest/ema", "same", "--merge", "--quantize", kind)
    assert loss_of("stored") == pytest.approx(loss_of("out", "--quantize", "none"), rel=1e-6)
    assert loss_of("same") == pytest.approx(loss_of("out/latest/ema"), rel=1e-6)
    assert loss_of("stored") != pytest.approx(loss_of("out"), rel=1e-6)


def test_the_adapters_tokenizer_goes_with_it_and_into_the_merged_model():
    reference.save_model("base", vocab_size=256)
    Path("base/chat_template.jinja").write_text("the base's")
    Path("new.jinja").write_text("{{ messages[0].content }}!")
    train(LORA | {"data.tokenizer": "bytes", "data.chat_template": "new.jinja"})
    moiety("convert", "out", "merged", "--merge")
    for folder in ("out/latest", "merged"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}])
        assert chat["input_ids"] == list(b"hi!")
    first, second = (
        moiety("generate", m, "--prompt", "a", "--max-tokens", 9) for m in ("out", "merged")
    )
    assert first.stdout == second.stdout


# ---- The other tools ----


def test_inspect_diff_and_convert():
    trained({"lora.expert_rank": 2, "optimizer.ema": 0.5, "train.stop_at": 2})
    report = json_of("inspect", "out")
    assert report["adapter"] == {
        "base": str(Path("base").resolve()),
        "trained_over": "none",
        "rank": 4,
        "alpha": 4,
        "expert_rank": 2,
        "trainable_parameters": sum(t.numel() for t in tensors(stem="optimizer/exp_avg").values()),
    }
    assert report["parameters"] == json_of("inspect", "base")["parameters"]
    assert [part["name"] for part in report["parts"]] == ["weights", "exp_avg", "exp_avg_sq", "ema"]
    assert "unusable" not in report
    assert "all match, for 1 file" in moiety("inspect", "out/latest/ema").stdout

    assert "--merge" in moiety("convert", "out", "moved/step-000002").stderr
    assert digests("moved/step-000002") == digests("out/latest/")
    moiety("diff", "out", "moved/step-000002")
    assert "lora_A" in moiety("diff", "out", "out/latest/ema", status=1).stdout
    moiety("convert", "out", "small", "--weights-only", "--dtype", "bf16")
    halved = {name: value.bfloat16() for name, value in adapter_tensors().items()}
    assert_same_tensors(adapter_tensors("small"), halved)
    assert loss_of("small") == pytest.approx(loss_of("out"), rel=1e-3)

    refused("convert", "base", "x", "--merge", saying=["base is a whole model"])
    refused("convert", "out", "x", "--shard-size=1KB", saying=["one file", "--merge"])
    refused("convert", "out", "x", "--experts=2", saying=["is an adapter", "--merge"])
    refused("convert", "out", "x", "--quantize=nf4", saying=["add --merge"])
    flip("out/latest/adapter_model.safetensors", -1)
    assert "adapter_model" in moiety("inspect", "out", status=1).stdout
    refused("convert", "out", "x", "--merge", saying=["adapter_model.safetensors is damaged"])
    assert not Path("x").exists()


# ---- The base ----

USES = [
    ["eval", "out", "--data", "ids.npy"],
    ["generate", "out", "--prompt", "a", "--tokenizer", "bytes", "--max-tokens", 2],
    ["convert", "out", "merged", "--merge"],
]


@pytest.mark.slow
def test_a_moved_base_is_named_and_is_known_by_its_values():
    trained({"train.stop_at": 2}, dtype=torch.bfloat16)
    train(LORA, "output.dir=unbroken", program=RELEASE)
    moiety("convert", "base", "moved", "--dtype", "fp32", "--shard-size", "9KB")
    shutil.rmtree("base")
    for use in USES:
        refused(*use, saying=["is missing", str(Path("base").resolve()), "--base"])
        moiety(*use, "--base", "moved")
    assert "is missing" in json_of("inspect", "out")["unusable"]
    assert "unusable" not in json_of("inspect", "out", "--base", "moved")
    refused("train", "run.yaml", saying=["is missing", "model.from"])
    again = ["model.from=out", "output.dir=again"]
    refused("train", "run.yaml", *again, saying=["is missing", "model.base"])
    train(LORA, *again, "model.base=moved")
    train(LORA, "model.from=moved")
    assert_same_tensors(adapter_tensors(), adapter_tensors("unbroken/latest"))
    assert adapter_config()["base_model_name_or_path"] == str(Path("moved").resolve())


@sweep("change", ["other weights", "another config.json"], quick=["other weights"])
def test_a_changed_base_is_refused(change):
    trained({"train.stop_at": 2})
    before = digests("out")
    if change == "other weights":
        flip("base/model.safetensors", -4)
    else:
        config = json.loads(Path("base/config.json").read_text())
        Path("base/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    for use in [*USES, ["train", "run.yaml", "model.from=out", "output.dir=again"]]:
        refused(*use, saying=["has changed", change])
    assert "has changed" in json_of("inspect", "out")["unusable"]
    refused(
        "train",
        "run.yaml",
        "train.stop_at=0",
        saying=["changed" if "weights" in change else "rms_norm_eps"],
    )
    assert digests("out") == before
    assert not Path("merged").exists()


def test_a_base_on_the_hub_keeps_its_name(monkeypatch):
    cached = Path("hub/models--maker--model")
    reference.save_model(cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub").resolve()))
    train(LORA | {"model.from": "maker/model"})
    assert adapter_config()["base_model_name_or_path"] == "maker/model"
    loss = loss_of("out")
    assert loss < loss_of("maker/model")
    reference.save_model(cached / "snapshots" / "def", initializer_range=0.1)
    (cached / "refs" / "main").write_text("def")
    assert loss_of("out") == loss
    shutil.copytree("out/latest", "pefts", ignore=shutil.ignore_patterns("base_model.json"))
    assert loss_of("pefts") != loss
    edit_config("pefts", revision="abc")
    assert loss_of("pefts") == loss
    edit_config("pefts", revision="v2")
    refused("eval", "pefts", "--data", "ids.npy", saying=["revision v2", "not cached"])
    shutil.rmtree(cached)
    refused(*USES[0], saying=["is missing", "hf download maker/model"])


@pytest.mark.slow
def test_the_bases_name_may_be_edited_in_a_checkpoint_but_nothing_else():
    trained({"train.stop_at": 2, "optimizer.ema": 0.5})
    Path("base").rename("moved")
    edit_config("out/latest", base_model_name_or_path="moved")
    assert "unusable" not in json_of("inspect", "out")
    done = train(LORA | {"optimizer.ema": 0.5}, "model.from=moved")
    assert "resuming from out/step-000002" in done.stderr
    edit_config("out/latest", lora_alpha=1)
    assert "adapter_config.json" in moiety("inspect", "out", status=1).stdout


@pytest.mark.slow
def test_a_run_does_not_prune_the_base_of_an_adapter():
    full = {"output.dir": "full", "output.keep": 1, "output.save_every": 1, "train.steps": 5}
    train(full, "train.stop_at=2", program=RELEASE)
    assert "spared from pruning" in train(LORA, "model.from=full").stderr
    loss = loss_of("out")
    train(full, "train.stop_at=4")
    assert checkpoints("full") == ["step-000002", "step-000004"]
    assert loss_of("out") == loss
    Path("full/lora-base-000002").unlink()
    train(full)
    assert checkpoints("full") == ["step-000005"]


@pytest.mark.slow
def test_the_advised_way_to_add_tokens():
    reference.save_model("base", torch.bfloat16, attention_dropout=0.1)
    run = write_run(LORA | {"model.quantize": "nf4"})
    message = refused("train", run, "model.config.vocab_size=300", saying=["names its base"]).stderr
    overrides = shlex.split(message.split("with the overrides")[1].split(", and then")[0])
    moiety("train", run, "model.config.vocab_size=300", *overrides)
    assert tensors("NEW/latest")["model.layers.0.self_attn.q_proj.weight"].dtype == torch.bfloat16
    changes = ["lora.also_train=[embed_tokens, lm_head]", "model.config.attention_dropout=0"]
    moiety("train", run, "model.from=NEW", *changes)
    assert json_of("inspect", "out")["vocab_size"] == 300
    assert loss_of("out") < loss_of("NEW")


def test_an_adapter_beside_a_model_or_in_a_subfolder_is_pointed_out():
    reference.save_model("base")
    save_adapter("saved/named")
    refused("eval", "saved", "--data", "ids.npy", saying=["an adapter in saved/named"])
    shutil.copytree("saved/named", "base", dirs_exist_ok=True)
    refused("eval", "base", "--data", "ids.npy", saying=["both a whole model and an adapter"])
    assert "both a whole model" in json_of("inspect", "base")["unusable"]


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_chat_template_wins_also_without_its_tokenizer_json(name):
    train({"model.config": ODD_MODEL | {"vocab_size": 256}, "data.tokenizer": "bytes"})
    moiety("convert", "out", "base", "--weights-only")
    Path("base/chat_template.jinja").write_text("the base's")
    save_adapter()
    config = json.loads(Path("base/tokenizer_config.json").read_text()) | {"chat_template": "own"}
    Path("adapter", name).write_text(json.dumps(config) if name.endswith("json") else "own")
    moiety("convert", "adapter", "merged", "--merge")
    assert AutoTokenizer.from_pretrained("merged").chat_template == "own"


# ---- Resuming and copies ----


@pytest.mark.slow
def test_resuming_refuses_other_adapters_and_falls_back_from_damage():
    settings = {"train.steps": 4, "output.save_every": 1, "output.keep": 3, "model.quantize": "nf4"}
    trained(settings | {"output.dir": "unbroken"})
    train(LORA | settings, "train.stop_at=2")
    changes = ["lora.rank=2", "lora.alpha=1", "lora.expert_rank=1", "model.quantize=q8_0"]
    for change in [*changes, "lora.targets=[attention]", "lora.also_train=[norm]"]:
        refused("train", "run.yaml", change, saying=[change.split(".")[0] + "."])
    refused("train", "run.yaml", "lora=null", "lora.rank=0", "model.quantize=none", saying=["lora"])
    flip("out/latest/optimizer/exp_avg.safetensors", -1)
    assert "resuming from out/step-000001" in moiety("train", "run.yaml").stderr
    assert checkpoints()[-1] == "step-000004"
    assert results() == results("unbroken")


@pytest.mark.slow
def test_a_run_from_an_adapter_resumes_after_that_adapter_is_gone():
    reference.save_model("base")
    save_adapter()
    train(FROM_ADAPTER, "output.dir=unbroken", program=RELEASE)
    train(FROM_ADAPTER, "train.stop_at=1")
    shutil.rmtree("adapter")
    train(FROM_ADAPTER)
    assert results() == results("unbroken")


@sweep("kind", ["none", "nf4"], quick=["nf4"])
def test_a_pickled_trainer_continues_without_the_bases_folder(kind):
    settings = {"optimizer.ema": 0.5, "model.quantize": kind, "lora.also_train": ["norm"]}
    trained(settings | {"output.dir": "unbroken"}, dtype=torch.bfloat16)
    with package.Trainer(write_run(LORA | settings)) as trainer:
        trainer.step()
        pickled = pickle.dumps(copy.deepcopy(trainer))
    shutil.rmtree("base")
    shutil.rmtree("out")
    with pickle.loads(pickled) as trainer:
        while not trainer.done:
            trainer.step()
    assert results()[0] == results("unbroken")[0]


@pytest.mark.slow
def test_a_random_base_trains_and_resumes():
    settings = {"lora.rank": 2, "model.quantize": "nf4"}
    train(settings, "output.dir=unbroken")
    for stop in (1, 0):
        train(settings, f"train.stop_at={stop}")
    assert results() == results("unbroken")
    refused(*USES[0], saying=["random weights"])


# ---- Quantizing ----


@pytest.mark.parametrize("kind", ["q8_0", "nf4"])
@sweep("precision", ["fp32", "bf16"], quick=["fp32"])
@sweep(
    ("family", "width"),
    [("qwen2_moe", 38), ("granitemoe", 128), ("mixtral", 64), ("glm4_moe", 7)],
    quick=[("granitemoe", 128)],
)
def test_quantized_experts_give_the_bits_of_ggufs_and_bitsandbytes_values(
    family, width, precision, kind
):
    sizes = {"hidden_size": width} | ({"intermediate_size": 64} if width % 64 == 0 else {})
    reference.save_model("base", torch.bfloat16, family=family, **sizes)
    save_dequantized("base", "values", kind)
    settings = LORA | {"train.precision": precision, "data.valid": "ids.npy"}
    train(settings, f"model.quantize={kind}")
    train(settings, "model.from=values", "output.dir=fp32", program=RELEASE)
    assert_same_tensors(adapter_tensors(), adapter_tensors("fp32/latest"))
    assert results()[1] == results("fp32")[1]
    assert loss_of("base", "--quantize", kind) == loss_of("values") != loss_of("base")
    assert loss_of("out") == loss_of("fp32") != loss_of("out", "--quantize", "none")


@pytest.mark.slow
def test_frozen_experts_are_quantized_without_lora_too():
    reference.save_model("base")
    save_dequantized("base", "values", "nf4")
    settings = FROM_BASE | {"model.freeze": ["*.experts.*"]}
    for stop in (1, 0):
        train(settings, "model.quantize=nf4", f"train.stop_at={stop}")
    train(settings, "model.from=values", "output.dir=fp32", program=RELEASE)
    assert_same_tensors(tensors(), tensors("fp32/latest"))
    assert metrics()[-1]["loss"] == metrics("fp32")[-1]["loss"]


# ---- Refusals ----

BAD_KEYS = {
    "lora.targets=[attention, qproj]": ["'qproj' matches no", "q_proj"],
    "lora.targets=[mlp]": ["'mlp' matches no"],
    "lora.targets=['*.gate.weight']": ["matches no", "lora.also_train"],
    "lora.targets=['*.experts.1.*']": ["experts go together"],
    "lora.targets=[w1]": ["w1.weight is matched", "w3"],
    "lora.also_train=[nothing]": ["'nothing' matches no tensor"],
    "lora.also_train=['*']": ["no adapter"],
    "lora.rank=-1": ["lora.rank"],
    "lora.alpha=0": ["lora.alpha"],
    "lora.r=8": ["lora.rank"],
    "lora.dropout=0.1": ["lora.dropout"],
    "lora={rank: null, alpha: 2}": ["LoRA is off"],
    "model.freeze=[norm]": ["lora.also_train"],
    "model.quantize=int4": ["q8_0", "nf4"],
    "model.base=base": ["no adapter"],
    "model.config.rms_norm_eps=0.1": ["only names its base"],
}


def test_bad_keys_are_refused():
    reference.save_model("base")
    write_run(LORA)
    for override, saying in BAD_KEYS.items():
        refused("train", "run.yaml", override, saying=saying)
    refused("train", "run.yaml", "lora.rank=0", "model.quantize=nf4", saying=["none is frozen"])
    reference.save_model("dense", family="llama")
    refused("eval", "dense", "--data", "ids.npy", "--quantize", "nf4", saying=["no experts"])
    refused("eval", "base", "--data", "ids.npy", "--quantize", "4", saying=["q8_0", "nf4"])
    assert not Path("out").exists()


BAD_OPTIONS = {
    "peft_type": "IA3",
    "use_dora": True,
    "bias": "all",
    "lora_bias": True,
    "fan_in_fan_out": True,
    "init_lora_weights": "pissa",
    "layer_replication": [[0, 2]],
    "trainable_token_indices": [0],
    "alora_invocation_tokens": [5],
    "task_type": "SEQ_CLS",
    "an_option_of_a_later_release": 1,
    "r": 2,
    "lora_alpha": "a lot",
    "rank_pattern": {"(": 1},
    "target_modules": ["q_proj"],
    "exclude_modules": r".*\.1\..*o_proj",
    "layers_to_transform": [1],
    "target_parameters": None,
}


def test_what_moiety_does_not_compute_is_refused_by_name():
    reference.save_model("base")
    save_adapter()
    good, evaluate = adapter_config("adapter"), ["eval", "adapter", "--data", "ids.npy"]
    write_run(FROM_ADAPTER)
    for key, value in BAD_OPTIONS.items():
        edit_config("adapter", **{key: value})
        named = {"r": "rank", "target_parameters": "experts"}.get(key, key)
        refused(*evaluate, saying=["adapter_config.json", named])
        Path("adapter/adapter_config.json").write_text(json.dumps(good))
    refused("train", "run.yaml", "lora.rank=9", saying=["lora.rank does not fit", "rank 3"])
    refused("train", "run.yaml", "lora.rank=0", saying=["--merge"])
    edit_config("adapter", lora_dropout=0.05)
    moiety(*evaluate)
    refused("train", "run.yaml", saying=["lora_dropout", "lora.dropout=0"])
    moiety("train", "run.yaml", "lora.dropout=0")

    extra = "base_model.model.lm_head.lora_A.weight"
    edit_tensors("adapter", lambda found: found | {extra: torch.zeros(3, 38)})
    refused(*evaluate, saying=[extra, "LM head", "merge_and_unload"])
    edit_tensors("adapter", lambda ts: {k: t for k, t in ts.items() if "q_proj.lora_B" not in k})
    refused(*evaluate, saying=["lacks", "q_proj.lora_B"])
    Path("adapter/adapter_model.safetensors").rename("adapter/adapter_model.bin")
    refused(*evaluate, saying=["adapter_model.safetensors", "save_pretrained"])


def test_the_python_package_takes_the_adapters_generation_config_and_checks_its_base():
    trained({"data.tokenizer": "bytes"}, vocab_size=256)
    moiety("convert", "out", "copy", "--weights-only")
    Path("copy/generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    model = mt.from_pretrained("copy")
    close(logits_of(model, IDS), reference.our_logits("copy", IDS), 1e-4)
    assert model.generation_config.eos_token_id == [7, 9]
    flip("base/model.safetensors", -4)
    with pytest.raises(ValueError, match="has changed"):
        mt.from_pretrained("copy")

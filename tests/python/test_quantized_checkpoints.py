"""Tests of checkpoints in MXFP4 and block-scaled FP8. They must give the bits of the float model
that transformers' functions dequantize them to."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import moiety as package
import pytest
import reference
import torch
from compare import close
from launch import train_on
from lora_cases import FROM_BASE, adapter_tensors, logits_of
from quantized_cases import CASES, WIDE, quantize_plain, rewrite, save_quantized, set_quantization
from safetensors.torch import save_file
from support import (
    assert_same_tensors,
    moiety,
    random_ids,
    refused,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep
from transformers import AutoModelForCausalLM
from wrapper_models import load_wrapper, save_wrapper

IDS = random_ids(40)
BOTH = ["mxfp4", "fp8"]
LORA = FROM_BASE | {"lora.rank": 2}
FROZEN = FROM_BASE | {"model.freeze": ["*experts*", "*self_attn.q*"], "optimizer.ema": 0.5}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def planned_bytes(settings):
    layouts = json.loads(moiety("plan", write_run(settings), "--json").stdout)["layouts"]
    return layouts[0]["weights"]


@sweep("case", CASES, quick=[*BOTH, "fp8 with odd sizes"])
def test_the_values_are_those_of_transformers(case):
    save_quantized(case)
    moiety("convert", "base", "widened", "--dtype", "fp32")
    widened = tensors("widened")
    for name, value in tensors("plain").items():
        assert widened.pop(name).view(torch.int32).equal(value.float().view(torch.int32)), name
    assert not widened
    assert "quantization_config" not in config_of("widened")
    moiety("diff", "base", "plain")
    for ids in (IDS, IDS[:2]):  # for the GEMM and the GEMV
        for precision in ("fp32", "bf16"):
            want = reference.our_logits("plain", ids, precision)
            assert reference.our_logits("base", ids, precision).equal(want)


@sweep("case", BOTH, quick=[])
def test_the_logits_are_those_of_transformers(case):
    save_quantized(case)
    model = AutoModelForCausalLM.from_pretrained(
        "base", dtype=torch.float32, experts_implementation="eager"
    )
    close(reference.our_logits("base", IDS), logits_of(model.double(), IDS))


@sweep("case", CASES, quick=["fp8"])
@sweep("settings", [FROM_BASE, FROZEN, LORA], quick=[FROZEN], ids=["full", "frozen", "lora"])
def test_training_gives_the_bits_of_the_float_model(case, settings):
    save_quantized(case)
    train(settings | {"train.steps": 1})
    train(settings | {"train.steps": 1, "model.from": "plain", "output.dir": "want"})
    if settings is LORA:
        assert_same_tensors(adapter_tensors(), adapter_tensors("want/latest"))
    else:
        assert results() == results("want")
        assert "quantization_config" not in config_of("out/latest")


@sweep("case", BOTH, quick=["mxfp4"])
@sweep("settings", [FROZEN, LORA], quick=[FROZEN], ids=["frozen", "lora"])
def test_runs_resume_on_any_layout(case, settings):
    save_quantized(case)
    train(settings, "output.dir=unbroken")
    train_on(3, settings, "parallel.zero=3", "parallel.ep=1", "train.stop_at=1")
    train_on(2, settings, "parallel.ep=2", "train.stop_at=2")
    if settings is FROZEN:
        shutil.rmtree("base")
    train(settings)
    assert results() == results("unbroken")
    if settings is FROZEN:
        model = reference.load_model("out/latest")
        close(reference.our_logits("out/latest", IDS), logits_of(model, IDS))


@sweep("case", BOTH, quick=[])
def test_a_resumed_run_still_holds_its_frozen_tensors_quantized(case):
    save_quantized(case)
    sizes = []
    for _ in range(2):
        with package.Trainer(write_run(FROZEN)) as trainer:
            trainer.step()
            trainer.save()
            sizes.append(len(pickle.dumps(trainer)))
    shutil.rmtree("base")
    with package.Trainer(write_run(FROZEN)) as trainer:
        assert sizes[1] == pytest.approx(sizes[0], abs=1000)
        assert len(pickle.dumps(trainer)) > 1.2 * sizes[0]


@pytest.mark.slow
def test_a_tensor_that_was_trained_before_it_was_frozen_keeps_its_values():
    save_quantized("fp8")
    train(FROM_BASE, "train.stop_at=1")
    trained = tensors()
    train(FROZEN, "--accept-changes")
    name = "model.layers.1.self_attn.q_proj.weight"
    assert tensors()[name].equal(trained[name])
    assert not trained[name].equal(tensors("plain")[name])


@sweep("case", BOTH, quick=[])
@sweep("settings", [FROZEN, LORA], quick=[], ids=["frozen", "lora"])
def test_a_pickled_trainer_continues_without_the_folder(case, settings):
    save_quantized(case)
    train(settings, "output.dir=unbroken")
    with package.Trainer(write_run(settings)) as trainer:
        trainer.step()
        pickled = pickle.dumps(copy.deepcopy(trainer))
    shutil.rmtree("base")
    shutil.rmtree("out")
    with pickle.loads(pickled) as trainer:
        while not trainer.done:
            trainer.step()
    moiety("diff", "out", "unbroken")


@sweep("case", BOTH, quick=[])
@pytest.mark.parametrize("kind", ["none", "nf4"])
def test_an_adapter_is_used_and_merged_as_over_the_float_model(case, kind):
    save_quantized(case)
    train(LORA | {"model.quantize": kind})
    train(LORA | {"model.quantize": kind, "model.from": "plain", "output.dir": "want"})
    assert reference.our_logits("out", IDS).equal(reference.our_logits("want", IDS))
    moiety("convert", "out", "merged", "--merge")
    moiety("convert", "want", "wanted", "--merge", "--dtype", "bf16")
    assert_same_tensors(tensors("merged"), tensors("wanted"))
    assert "quantization_config" not in config_of("merged")
    reference.load_model("merged")


@sweep(("case", "bits"), [("mxfp4", 4.25), ("fp8", 8.5)], quick=[("mxfp4", 4.25)])
def test_plan_counts_the_bits_in_memory(case, bits):
    save_quantized(case)
    stored = tensors("base")
    plain = [t for k, t in tensors("plain").items() if k not in stored or stored[k].itemsize == 1]
    saved = sum(t.numel() * (t.itemsize - bits / 8) for t in plain)
    assert planned_bytes(LORA | {"model.from": "plain"}) - planned_bytes(LORA) == saved
    with_weights = planned_bytes(LORA)
    Path("base/model.safetensors").unlink()
    assert planned_bytes(LORA) == pytest.approx(with_weights, rel=0.05)


def test_codes_and_scales_may_be_in_different_files():
    save_quantized("fp8")
    stored = tensors("base")
    Path("base/model.safetensors").unlink()
    files = {name: f"model-{int('scale' in name)}.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({k: t for k, t in stored.items() if files[k] == file}, Path("base", file))
    Path("base/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert reference.our_logits("base", IDS).equal(reference.our_logits("plain", IDS))
    moiety("convert", "base", "copy")
    assert_same_tensors(*({k: t.float() for k, t in tensors(f).items()} for f in ("copy", "base")))
    assert config_of("copy") == config_of("base")


def test_other_methods_are_refused_by_name_unless_the_weights_are_floats():
    reference.save_model("base")
    set_quantization("base", {"quant_method": "gptq", "bits": 4})
    train(FROM_BASE | {"train.steps": 0})
    moiety("convert", "base", "cast", "--dtype", "bf16")
    assert "quantization_config" not in config_of("out/latest") | config_of("cast")
    stored = tensors("base")
    name = "model.layers.0.self_attn.q_proj"
    stored[f"{name}.qweight"] = stored.pop(f"{name}.weight").int()
    rewrite("base", stored)
    for command in (
        ["train", "run.yaml", "output.dir=new"],
        ["plan", "run.yaml"],
        ["eval", "base", "--data", "ids.npy"],
        ["convert", "base", "new", "--dtype", "bf16"],
    ):
        refused(*command, saying=['quant_method is "gptq"', "unquantized weights"])
    assert "gptq" in json.loads(moiety("inspect", "base", "--json").stdout)["unusable"]


def with_last_byte(tensor, value):
    changed = tensor.clone()
    changed.view(torch.uint8).view(-1)[-1] = value
    return changed


DOWN, QUERY = "model.layers.1.mlp.experts.down_proj", "model.layers.1.self_attn.q_proj.weight"
DAMAGE = {
    "mxfp4": [
        (f"{DOWN}_scales", None, "lacks its scales"),
        (f"{DOWN}_blocks", None, "no place"),
        (f"{DOWN}_scales", lambda t: t[:, :, 1:], "need U8 of shape [5, 64, 4]"),
        (f"{DOWN}_scales", lambda t: t.float(), "need U8"),
        (f"{DOWN}_blocks", lambda t: t.flatten(2), "[experts, outputs, inputs / 32, 16]"),
        (f"{DOWN}_scales", lambda t: with_last_byte(t, 255), f"a scale of {DOWN} is NaN"),
    ],
    "fp8": [
        (f"{QUERY}_scale_inv", None, "lacks its scales"),
        (f"{QUERY}_scale_inv", lambda t: t[1:], "need [3, 3]"),
        (f"{QUERY}_scale_inv", lambda t: t.int(), "I32"),
        (f"{QUERY}_scale_inv", lambda t: t / 0, f"a scale of {QUERY} is NaN or infinite"),
        (QUERY, lambda t: with_last_byte(t, 255), f"{QUERY} holds a NaN"),
        (QUERY, lambda t: t.flatten(), "only matrices"),
    ],
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damaged_tensors_are_refused(case):
    save_quantized(case)
    write_run()
    stored = tensors("base")
    for name, change, saying in DAMAGE[case]:
        others = {key: t for key, t in stored.items() if key != name}
        rewrite("base", others | ({name: change(stored[name]).contiguous()} if change else {}))
        refused("eval", "base", "--data", "ids.npy", saying=[saying])


def test_fp8_needs_its_config():
    save_quantized("fp8")
    write_run()
    for keys, saying in [
        (None, "quant_method is not set"),
        ({"quant_method": "fp8"}, "[128, 128] by default"),
        ({"quant_method": "fp8", "weight_block_size": [64, 0]}, "two positive integers"),
    ]:
        set_quantization("base", keys)
        refused("eval", "base", "--data", "ids.npy", saying=[saying])


@pytest.mark.slow
def test_experts_in_fp8_may_be_apart_in_a_family_that_stacks_them():
    """Published Qwen3.5 has stacked experts in bf16, and separate ones in FP8."""
    save_quantized("fp8 stacked")
    stored = {}
    for name, value in tensors("base").items():
        stem, found, rest = name.partition(".experts.")
        if not found:
            stored[name] = value
            continue
        parts = ["down_proj"] if rest.startswith("down") else ["gate_proj", "up_proj"]
        suffix = "weight_scale_inv" if "scale" in rest else "weight"
        for expert, matrix in enumerate(value):
            for part, half in zip(parts, matrix.chunk(len(parts)), strict=True):
                stored[f"{stem}.experts.{expert}.{part}.{suffix}"] = half.clone()
    rewrite("base", stored)
    assert reference.our_logits("base", IDS).equal(reference.our_logits("plain", IDS))


@pytest.mark.slow
def test_a_wrapper_in_fp8_still_opens_as_its_class():
    save_wrapper(folder="plain", **WIDE)
    stored = {name: t for name, t in tensors("plain").items() if not name.startswith("mtp.")}
    rewrite("plain", stored | {"mtp.layers.0.self_attn.q_proj.weight": torch.zeros(5, 7)})
    quantize_plain([128, 128], torch.bfloat16)
    assert reference.our_logits("base", IDS).equal(reference.our_logits("plain", IDS))
    train(FROZEN, "train.stop_at=1")
    train(FROZEN)
    train(LORA, "output.dir=adapter")
    moiety("convert", "adapter", "merged", "--merge")
    moiety("convert", "base", "widened", "--dtype", "fp32")
    moiety("diff", "widened", "plain")
    for folder in ("out/latest", "merged", "widened"):
        assert "quantization_config" not in Path(folder, "config.json").read_text()
        load_wrapper(folder)

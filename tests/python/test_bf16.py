"""Tests bf16 precision on CPUs. test_layouts.py draws layouts for it."""

import json
import shutil

import moiety.torch as mt
import numpy as np
import pytest
import reference
import torch
from compare import close, doubles, gradients, same
from launch import error_message_of, launch, train_on
from plain_moe import plain_moe
from plain_stack import with_dropout
from support import (
    FAMILIES,
    ODD_MODEL,
    RELEASE,
    instruction_sets,
    matrix_units,
    metrics,
    moiety,
    random_ids,
    record,
    refused,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep
from test_classifiers import STACKS, classifier_run
from test_families import our_step, their_step
from test_optimizers import save_model_with_nan_embedding
from test_plan import find, plan
from test_same_bits import draw_run
from test_torch_layer import layer
from test_torch_stack import CONFIGS as TORCH_STACKS
from test_torch_stack import build_stack, input_for
from torch_ranks import on_ranks

BF16 = {"train.precision": "bf16"}
UNITS = matrix_units()
needs_a_unit = pytest.mark.skipif(UNITS[0] == "none", reason="this processor has no matrix unit")


def on_unit(unit):
    return {"MOIETY_MATRIX_UNIT": unit}


def save_without_routing_choices(family):
    """Every token is routed to every expert, so that rounding cannot change the routing. For the
    same reason, no activation reaches a clamp."""
    keys = FAMILIES[family]
    counts = [keys[key] for key in keys if key.endswith("experts") and "shared" not in key]
    changes = {key: counts[0] for key in ("num_experts_per_tok", "top_k_experts") if key in keys}
    changes |= {"swiglu_limit": 100.0} if "swiglu_limit" in keys else {}
    groups = {"n_group": 1, "topk_group": 1} if "n_group" in keys else {}
    if "v_head_dim" in keys:  # With values of another size, PyTorch's attention is in fp32.
        changes["v_head_dim"] = keys["qk_nope_head_dim"] + keys["qk_rope_head_dim"]
    return reference.save_model(family=family, **changes, **groups)


@sweep("family", FAMILIES, quick=["mixtral", "qwen2_moe", "glm4_moe"])
def test_gradients_are_as_close_to_float64_as_those_of_autocast(family):
    """Both errors are sums of random roundings. So the ratio scatters around its median, and most
    for the norm weights of ten elements that some families have."""
    save_without_routing_choices(family)
    want, loss, _ = their_step(reference.load_model("start"), "none", batch=3)
    with torch.autocast("cpu", torch.bfloat16):
        theirs, _, _ = their_step(reference.load_model("start").float(), "none", batch=3)
    for unit in UNITS:
        overrides = ["train.precision=bf16"]
        ours = our_step("none", batch=3, overrides=overrides, env=on_unit(unit))
        errors = {name: (ours[name] - value).norm() for name, value in want.items()}
        assert all(errors[name] > 1e-4 * value.norm() for name, value in want.items())
        ratios = torch.stack([errors[name] / (theirs[name] - want[name]).norm() for name in want])
        assert ratios.median() < 1
        assert ratios.max() < (1.25 if family == "mixtral" else 2)
        assert metrics()[0]["loss"] == pytest.approx(loss, rel=1e-3)
        shutil.rmtree("out")


@sweep("seed", range(4), quick=[1])
@pytest.mark.parametrize("unit", UNITS)
def test_threads_and_instruction_sets_change_no_bit(unit, seed):
    np.save("valid.npy", random_ids(300))
    settings = {**draw_run(seed), **BF16}
    train(settings, env=on_unit(unit))
    for threads, isa in enumerate(instruction_sets(), 1):
        overrides = [f"parallel.threads={threads}", f"output.dir={isa}"]
        train(settings, *overrides, program=RELEASE, env={"MOIETY_ISA": isa, **on_unit(unit)})
        assert results(isa) == results(), isa


@sweep("name", STACKS, quick=["reversible"])
def test_a_classifier_has_the_same_bits_on_four_ranks(name):
    settings = {**classifier_run([with_dropout(config) for config in STACKS[name]]), **BF16}
    train(settings, "output.dir=alone")
    train_on(4, settings, "parallel={ep: 2, zero: 3}", program=RELEASE)
    assert results() == results("alone")


@sweep("name", ["class token", "mean", "reversible", "reversible mean"], quick=["mean"])
def test_a_classifier_is_close_to_fp32(name):
    """With two experts and top-2 routing, rounding cannot change which experts are chosen."""
    stack = json.dumps(STACKS[name]).replace('"number_of_experts": 5', '"number_of_experts": 2')
    settings = classifier_run([with_dropout(config) for config in json.loads(stack)])
    train(settings, "output.dir=fp32", program=RELEASE)
    train({**settings, **BF16})
    assert metrics()[0]["loss"] != metrics("fp32")[0]["loss"]
    assert metrics()[0]["loss"] == pytest.approx(metrics("fp32")[0]["loss"], rel=1e-2)


def test_the_matrix_unit_is_recorded_and_only_in_bf16():
    assert "computing in bf16" in train(BF16).stderr
    assert record()["matrix_unit"] == UNITS[0]
    assert {value.dtype for value in tensors().values()} == {torch.float32}
    train({"train.steps": 4})
    assert "matrix_unit" not in record()


@needs_a_unit
def test_resuming_on_another_matrix_unit_is_noted():
    train(BF16, "train.stop_at=1")
    assert "matrix unit was" not in train(BF16, "train.stop_at=2").stderr
    note = f"matrix unit was {UNITS[0]} and is now none"
    assert note in train(BF16, env=on_unit("none")).stderr
    assert record()["matrix_unit"] == "none"


@needs_a_unit
def test_ranks_with_different_matrix_units_are_refused():
    command = [RELEASE, "train", write_run(BF16)]
    other = ["env", "MOIETY_MATRIX_UNIT=none", *command]
    message = error_message_of(launch("openmpi", "-n", 1, *command, ":", "-n", 1, *other, status=2))
    assert f"matrix unit is none and rank 0's is {UNITS[0]}" in message


def test_an_unknown_matrix_unit_is_refused():
    refused("train", write_run(BF16), env=on_unit("tpu"), saying=["MOIETY_MATRIX_UNIT", *UNITS])


def test_a_new_fp32_run_is_told_once_what_bf16_would_gain():
    hint = "train.precision=bf16"
    assert train({"train.stop_at": 1}).stderr.count(hint) == (UNITS[0] != "none")
    assert hint not in train().stderr
    assert hint not in train({"train.precision": "fp32", "output.dir": "chosen"}).stderr


def test_a_gradient_that_is_not_finite_skips_the_update():
    save_model_with_nan_embedding(slice(0, 128))
    settings = {"model.config": None, "model.from": "start", "train.steps": 1, **BF16}
    assert "update skipped" in train(settings).stderr


def test_activations_take_a_third_less_memory():
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "head_dim": 64}
    settings = {"model.config": {**ODD_MODEL, **sizes}, "data.seq_len": 512}
    fp32, bf16 = (
        find(plan({**settings, **more}, "--ranks=1")["layouts"], zero=0)["activations"]
        for more in ({}, BF16)
    )
    assert bf16 < fp32 * 2 / 3


def test_eval_reproduces_the_validation_loss_of_a_bf16_run():
    train({"data.valid": "ids.npy", **BF16})
    bf16, fp32 = (
        json.loads(moiety("eval", "out", "--data=ids.npy", "--json", *flags).stdout)["loss"]
        for flags in (["--precision=bf16"], [])
    )
    assert bf16 == metrics()[-1]["valid_loss"] != fp32
    refused("eval", "out", "--data=ids.npy", "--precision=fp16", saying=["fp16", "fp32 or bf16"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("unit", UNITS)
def test_decoding_with_a_kv_cache_follows_the_logits_of_the_whole_text(unit, dtype, monkeypatch):
    monkeypatch.setenv("MOIETY_MATRIX_UNIT", unit)
    reference.save_model(dtype=dtype, family="qwen3_moe", eos_token_id=None)
    options = ["--prompt=abc", "--max-tokens=100", "--tokenizer=bytes", "--precision=bf16"]
    ids = json.loads(moiety("generate", "start", *options, "--json").stdout)["ids"]
    logits = reference.our_logits("start", [*b"abc", *ids], "bf16")
    assert logits.equal(logits.bfloat16().float())
    assert logits[2:-1].argmax(-1).tolist() == ids


def forward_backward(module, x, autocast):
    module.zero_grad()
    x = x.detach().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, autocast):
        y = module(x)
    y.square().sum().backward()
    return {"y": y.detach(), "x": x.grad, **gradients(module)}


@pytest.mark.parametrize("options", [{}, {"bias": True, "activation": "gelu"}, {"cosine_dim": 4}])
def test_the_torch_layer_computes_in_bf16_under_autocast_and_routes_as_in_fp32(options):
    moe, x = layer(**options), torch.randn(67, 19)
    w = doubles({**moe.state_dict(), "x": x})
    y, _ = plain_moe(moe, w, w["x"])
    y.square().sum().backward()
    found = forward_backward(moe, x, autocast=True)
    want = {"y": y, **{name: w[name].grad for name in found if name != "y"}}
    close(found, want, 2e-2)
    with pytest.raises(AssertionError):
        close(found, want, 1e-4)
    close(forward_backward(moe, x, autocast=False), want, 1e-5)


def outputs_under_autocast(ep, top_k):
    torch.manual_seed(0)
    moe = mt.MoE(19, 33, 6, top_k, mesh=mt.Mesh(ep) if ep > 1 else None)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return moe(torch.linspace(-9, 9, 19 * 40).sin().view(40, 19))


@pytest.mark.slow
@pytest.mark.parametrize("top_k", [1, 3])
def test_the_torch_layer_gives_the_same_output_on_two_ranks(top_k):
    for found in on_ranks(2, outputs_under_autocast, 2, top_k):
        same(found, outputs_under_autocast(1, top_k))


def call_with_autocast_on_rank_0():
    mesh = mt.Mesh(2)
    autocast = torch.autocast("cpu", torch.bfloat16, mesh.rank == 0)
    with torch.no_grad(), autocast, pytest.raises(RuntimeError, match="autocast on all ranks"):
        mt.MoE(19, 33, 6, mesh=mesh)(torch.zeros(5 * (mesh.rank == 0), 19))


def test_ranks_that_disagree_on_autocast_all_fail():
    on_ranks(2, call_with_autocast_on_rank_0)


@sweep("name", TORCH_STACKS, quick=list(TORCH_STACKS)[:2])
def test_a_stack_computes_in_bf16_under_autocast(name):
    stack, x = build_stack(TORCH_STACKS[name]), input_for(name)
    with torch.autocast("cpu", torch.bfloat16):
        y = stack(x)
    y.square().sum().backward()
    want = stack(x)
    assert 1e-4 < (y - want).abs().median() / want.std() < 2e-2
    assert all(value.isfinite().all() for value in gradients(stack).values())

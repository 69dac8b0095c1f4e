"""Tests the router in training: token dropping, noise, jitter, z loss, expert bias and metrics."""

import ctypes

import numpy as np
import pytest
import reference
import torch
from compare import close
from launch import train_on
from plain_moe import within_capacity
from safetensors.torch import save_file
from support import (
    FAMILIES,
    metrics,
    random_ids,
    refused,
    results,
    tensors,
    train,
    write_run,
)
from test_scenarios import LENGTH, RUN, SGD, gradients

BIAS = "model.layers.{}.mlp.gate.e_score_correction_bias"


def compare(model, settings, micro_batch=8, balance="layer", z_weight=0):
    """Compares one step of moiety with one step of transformers' `model`, including its hooks."""
    np.save("ids.npy", random_ids(2000))
    rows = reference.sequences(np.load("ids.npy"), LENGTH, range(8))
    losses = reference.accumulate(model, rows, micro_batch, balance, 0.01, z_weight)
    train({**RUN, **SGD, "train.micro_batch": micro_batch, "router.balance": balance, **settings})
    close(gradients(), reference.gradients_of(model), 1e-4)
    (line,) = metrics()
    logged = [line[key] for key in ("loss", "balance_loss", "z_loss")[: len(losses)]]
    assert logged == pytest.approx(losses, rel=1e-5)
    return line


@pytest.mark.parametrize("family", ["mixtral", "glm4_moe"])
def test_the_z_loss(family):
    model = reference.load_model(reference.save_model(family=family))
    compare(model, {"router.z_weight": 0.3}, 3, z_weight=0.3)


@pytest.mark.parametrize(("factor", "order"), [(1, "token"), (0.6, "priority"), (0.01, "token")])
def test_expert_capacity_applies_to_each_micro_batch(factor, order):
    model = reference.load_model(reference.save_model(family="qwen2_moe"))
    dropped = []

    def drop(_, __, out):
        logits, gates, choice = out
        kept = within_capacity(logits.softmax(1), choice, factor, order == "priority")
        dropped.append((~kept).sum().item())
        return logits, gates * kept, choice

    for router in reference.routers_of(model):
        router.register_forward_hook(drop)
    line = compare(model, {"router.capacity_factor": factor, "router.drop_order": order}, 3)
    assert line["dropped"] == sum(dropped) > 0
    assert [sum(layer) for layer in line["expert_load"]] == [2 * 8 * LENGTH] * 2


def philox(key, *counter):
    """Returns one Philox block. NumPy increments the counter before it draws, hence the -1."""
    number = sum(int(word) << 64 * i for i, word in enumerate(counter))
    key = np.array(key, np.uint64)
    return np.random.Philox(key=key, counter=(number - 1) % 2**256).random_raw(4)


def random_words(layer, site, count):
    """Returns the random words for each token of step 1, as docs/numerics.md defines them."""
    xxh64 = ctypes.CDLL("libxxhash.so.0").XXH64
    xxh64.restype = ctypes.c_uint64
    key = [0, xxh64(b"blocks", ctypes.c_size_t(6), ctypes.c_uint64(0))]
    for number in (layer, site):
        key = philox(key, number, 0, 2**64 - 1)[:2]
    keys = [philox(key, *divmod(token, LENGTH), 2**64 - 1)[:2] for token in range(8 * LENGTH)]
    words = np.array([[philox(key, i) for i in range(-(-count // 8))] for key in keys])
    return words.reshape(len(keys), -1).view(np.uint32).astype(np.float64)


def test_jitter_multiplies_the_layers_input_as_in_transformers():
    model = reference.load_model(reference.save_model(router_jitter_noise=0.3))
    for number, layer in enumerate(model.model.layers):
        uniform = torch.from_numpy(random_words(number, 0, 38)[:, :38] / 2**32)
        factors = (0.7 + 0.6 * uniform).view(8, LENGTH, 38)
        layer.mlp.register_forward_pre_hook(lambda _, inputs, by=factors: inputs[0] * by)
    compare(model, {})


def test_noise_is_added_to_the_logits_as_in_tutel():
    model = reference.load_model(reference.save_model())

    def add_noise(noise):
        def hook(_, __, out):
            logits = out[0] + 2 / 5 * noise
            gates, choice = logits.softmax(1).topk(2)
            return logits, gates / gates.sum(1, keepdim=True), choice

        return hook

    for number, router in enumerate(reference.routers_of(model)):
        words = random_words(number, 1, 5)
        radius = np.sqrt(-2 * np.log((words[:, 1::2] + 0.5) / 2**32))
        pairs = radius * np.exp(2j * np.pi * words[:, ::2] / 2**32)
        normals = np.ascontiguousarray(pairs).view(np.float64)[:, :5]
        router.register_forward_hook(add_noise(torch.from_numpy(normals)))
    compare(model, {"router.noise": 2})


def test_validation_has_no_drops_or_noise_and_each_step_has_new_noise():
    reference.save_model(router_jitter_noise=0.3)
    np.save("ids.npy", random_ids(8 * LENGTH + 1))
    zero_lr = {**RUN, "optimizer.lr": 0, "train.steps": 2, "data.valid": "ids.npy"}
    train(zero_lr, "router={capacity_factor: 0.5, noise: 3}")
    train(zero_lr, "router.jitter=0", "output.dir=clean")
    noisy, clean = metrics(), metrics("clean")
    assert noisy[1]["valid_loss"] == clean[1]["valid_loss"] == clean[0]["loss"]
    assert len({noisy[0]["loss"], noisy[1]["loss"], clean[0]["loss"]}) == 3


def test_the_logged_load_matches_transformers_and_the_bias_moves_against_it():
    model = reference.load_model(reference.save_model(family="glm4_moe"))
    with reference.routers_watched(model) as seen:
        line = compare(model, {"router.bias_rate": 0.25}, balance="bias")
    loads = [choice.flatten().bincount(minlength=9) for _, choice in seen]
    assert line["expert_load"] == [load.tolist() for load in loads]
    assert line["dropped"] == 0
    for layer, load in enumerate(loads, 1):
        moved = tensors("start")[BIAS.format(layer)] + 0.25 * (load.sum() - 9 * load).sign()
        assert tensors()[BIAS.format(layer)].equal(moved)


def test_the_bias_balances_a_skewed_router():
    weights = tensors(reference.save_model(family="glm4_moe"))
    weights[BIAS.format(1)][:3] = 0.6
    save_file(weights, "start/model.safetensors")
    train({**RUN, "train.steps": 60, "optimizer.lr": 0}, "router={balance: bias, bias_rate: 0.01}")
    favoured = [sum(line["expert_load"][0][:3]) / (3 * 8 * LENGTH) for line in metrics()]
    assert favoured[0] > 0.75
    assert np.mean(favoured[-10:]) == pytest.approx(1 / 3, abs=0.05)


@pytest.mark.parametrize("balance", ["layer", "bias"])
def test_recomputation_counts_nothing_twice(balance):
    reference.save_model(family="glm4_moe", num_experts_per_tok=2)
    settings = {**RUN, **SGD, "router.balance": balance, "train.micro_batch": 4}
    train(settings)
    train(settings, "parallel.recompute=true", "output.dir=again")
    assert results("again") == results()
    assert [sum(layer) for layer in metrics()[0]["expert_load"]] == [256, 256]
    assert tensors()[BIAS.format(1)].equal(tensors("start")[BIAS.format(1)]) == (balance != "bias")


def test_a_restart_in_the_warm_up_keeps_the_biases():
    settings = {"model.config": FAMILIES["glm4_moe"], "router.balance": "bias"}
    settings |= {"train.steps": 20, "optimizer.warmup": 15, "optimizer.ema": 0.9}
    train(settings, "output.dir=straight")
    train_on(2, settings, "parallel.ep=2", "train.stop_at=10")
    train_on(2, settings, "parallel.ep=2")
    assert results() == results("straight")
    assert tensors()[BIAS.format(2)].any()
    assert tensors()[BIAS.format(2)].equal(tensors(stem="ema/model")[BIAS.format(2)])


def test_a_skipped_update_leaves_the_biases():
    settings = {"model.config": FAMILIES["glm4_moe"], "router.balance": "bias", "train.steps": 3}
    train({**settings, **SGD, "optimizer.lr": 1e30, "output.save_every": 1})
    assert metrics()[2]["skipped"]
    assert tensors()[BIAS.format(1)].equal(tensors("out/step-000002")[BIAS.format(1)])


def test_bias_balancing_is_refused_without_a_trainable_expert_bias():
    refused("train", write_run(), "router.balance=bias", saying=["bias", "mixtral", "no place"])
    write_run({"model.config": FAMILIES["glm4_moe"], "model.freeze": ["*.gate.*"]})
    refused("train", "run.yaml", "router.balance=bias", saying=["model.freeze"])

"""Tests for bugs in distributed training that other MoE trainers have had.

Clipping by the global norm needs gradients set by hand, so it is tested in tests/c/test_ranks.c."""

import json
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from compare import close
from launch import train_on
from safetensors.torch import save_file
from support import RELEASE, digests, metrics, random_ids, results, tensors, train

LENGTH = 16
MODEL = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "head_dim": 8,
    "num_local_experts": 4,
}
RUN = {
    "model.config": None,
    "model.from": "start",
    "data.seq_len": LENGTH,
    "data.shuffle": False,
    "train.steps": 1,
    "train.global_batch": 8,
    "router.balance_weight": 0.01,
}
# After one step with these settings, the momentum buffer is the gradient.
SGD = {
    "optimizer.name": "sgd",
    "optimizer.lr": 1,
    "optimizer.momentum": 0.5,
    "optimizer.clip": 0,
    "optimizer.weight_decay": 0,
}
TRIGGER_ID = 1


def router(layer):
    return f"model.layers.{layer}.block_sparse_moe.gate.weight"


def of_expert(found, expert):
    return {name: value for name, value in found.items() if f".experts.{expert}." in name}


def gradients(folder="out"):
    return tensors(f"{folder}/latest", "optimizer/momentum_buffer")


def save_steered_model(scores, triggered=None, **changes):
    """Saves a model whose router in layer i gives every token about the scores `scores[i]`.

    A large constant in every token's embedding produces those scores. For the token TRIGGER_ID
    only, the expert `triggered` scores highest instead."""
    reference.save_model(**{**MODEL, "initializer_range": 0.02, **changes})
    weights = tensors("start")
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0] = embedding[TRIGGER_ID, 1] = 10
    for layer, row in enumerate(scores):
        weights[router(layer)][:, 0] = torch.tensor(row)
        if triggered is not None:
            weights[router(layer)][triggered, 1] = 5
    save_file(weights, "start/model.safetensors", {"format": "pt"})


def assert_equal_on(layouts, settings):
    """Asserts that each layout gives the results of one process, which are left in `out`."""
    train(settings)
    for number, (ranks, layout) in enumerate(layouts):
        folder = f"layout-{number}"
        overrides = [f"parallel={json.dumps(layout)}", f"output.dir={folder}"]
        train_on(ranks, settings, *overrides, program=RELEASE)
        assert results(folder) == results(), layout


def first_step_reference(micro_batch, balance="layer", weight=0.01):
    model = reference.load_model("start")
    rows = reference.sequences(np.load("ids.npy"), LENGTH, range(8))
    losses = reference.accumulate(model, rows, micro_batch, balance, weight)
    return losses, reference.gradients_of(model)


def test_a_rank_whose_experts_get_no_token_does_not_hang():
    save_steered_model([[1, 1, -1, -1]] * 2)
    layouts = [(2, {"ep": 2}), *((2, {"ep": 1, "zero": zero}) for zero in range(4))]
    assert_equal_on(layouts, {**RUN, "train.steps": 5})
    moments = tensors(stem="optimizer/exp_avg")
    busy = [any(m.any() for m in of_expert(moments, e).values()) for e in range(4)]
    assert busy == [True, True, False, False]


def test_an_idle_experts_moments_and_weights_keep_decaying():
    save_steered_model([[1, 1, -1, -1]] * 2, triggered=3)
    ids = random_ids(2000, 250) + 2
    ids[: 8 * LENGTH : 5] = TRIGGER_ID
    np.save("ids.npy", ids)
    settings = {**RUN, "train.steps": 4, "optimizer.schedule": "constant", "output.save_every": 1}
    assert_equal_on([(2, {"ep": 2}), (4, {"ep": 4})], {**settings, "output.keep": 0})

    stems = ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq")
    early, late = ([tensors(f"out/step-00000{step}", s) for s in stems] for step in (1, 4))
    for name in of_expert(early[0], 3):
        weight, exp_avg, exp_avg_sq = (found[name].double() for found in early)
        assert exp_avg.any()
        torch.testing.assert_close(late[1][name].double(), exp_avg * 0.9**3, rtol=1e-6, atol=0)
        for step in (2, 3, 4):
            exp_avg, exp_avg_sq = exp_avg * 0.9, exp_avg_sq * 0.95
            update = exp_avg / (1 - 0.9**step) / ((exp_avg_sq / (1 - 0.95**step)).sqrt() + 1e-8)
            weight = weight * (1 - 0.003 * 0.1) - 0.003 * update
        torch.testing.assert_close(late[0][name].double(), weight, rtol=0, atol=5e-8)


def test_a_last_batch_that_leaves_a_rank_empty_counts_each_sequence_once():
    model = reference.load_model(reference.save_model(**MODEL))
    ids = random_ids(9 * LENGTH + 1)
    np.save("ids.npy", ids)
    nine = {"train.global_batch": 9, "train.micro_batch": 4, "data.valid": "ids.npy"}
    assert_equal_on([(2, {"ep": 2})], {**RUN, **nine})
    (line,) = metrics()
    assert line["loss"] == pytest.approx(reference.mean_loss(model, ids, LENGTH), abs=1e-5)
    after = reference.mean_loss(reference.load_model("out/latest"), ids, LENGTH)
    assert line["valid_loss"] == pytest.approx(after, abs=1e-5)


def test_gradients_do_not_grow_with_the_number_of_ranks():
    reference.save_model(**MODEL)
    layouts = [(2, {"ep": 2}), (4, {"ep": 4}), (4, {"ep": 2})]
    assert_equal_on(layouts, {**RUN, **SGD, "optimizer.momentum": 0})
    start, end = tensors("start"), tensors("layout-2/latest")
    changes = {name: start[name].double() - end[name] for name in start}
    close(changes, first_step_reference(2)[1], 1e-4)


def test_the_router_gets_gradients_through_dispatched_gates():
    """OLMoE does not renormalize its gates."""
    reference.save_model(family="olmoe", num_experts=8, num_experts_per_tok=2)
    assert_equal_on([(2, {"ep": 2})], {**RUN, **SGD, "router.balance": "none"})
    ids = np.load("ids.npy")[: 8 * LENGTH + 1]
    model = reference.load_model("start")
    # The last layer's router is perturbed, so that no later layer's routing can flip.
    weight = model.model.layers[1].mlp.gate.weight.data
    gradient = gradients("layout-0")["model.layers.1.mlp.gate.weight"].double()
    assert gradient.norm() > 1e-3
    epsilon, losses = 1e-4, []
    for sign in (1, -2):
        weight += sign * epsilon * gradient / gradient.norm()
        losses.append(reference.mean_loss(model, ids, LENGTH))
    assert (losses[0] - losses[1]) / (2 * epsilon) == pytest.approx(
        gradient.norm().item(), rel=1e-2
    )


@pytest.mark.parametrize(("balance", "loss"), [("layer", 2), ("pooled", 1)])
def test_layers_that_collapse_onto_different_experts(balance, loss):
    save_steered_model([[2, -2], [-2, 2]], num_local_experts=2, num_experts_per_tok=1)
    assert_equal_on([(4, {"ep": 2, "pp": 2})], {**RUN, "router.balance": balance})
    assert metrics()[0]["balance_loss"] == pytest.approx(loss, abs=1e-3)


def test_the_balance_loss_is_not_multiplied_by_the_micro_batches():
    reference.save_model(**MODEL)
    np.save("ids.npy", np.resize(random_ids(LENGTH), 8 * LENGTH + 1))
    (_, want), want_gradients = first_step_reference(8, weight=0.1)
    for micro_batch in (8, 4, 1):
        folder = f"micro-{micro_batch}"
        settings = {**RUN, **SGD, "router.balance_weight": 0.1, "train.micro_batch": micro_batch}
        train_on(2, settings, "parallel.pp=2", f"output.dir={folder}")
        assert metrics(folder)[0]["balance_loss"] == pytest.approx(want, abs=1e-5)
        close(gradients(folder), want_gradients, 1e-4)


@pytest.mark.parametrize("balance", ["layer", "pooled"])
def test_the_balance_loss_of_early_stages_is_not_lost(balance):
    reference.save_model(**MODEL, num_hidden_layers=4)
    settings = {**RUN, **SGD, "router.balance": balance, "router.balance_weight": 1}
    assert_equal_on([(2, {"pp": 2}), (4, {"pp": 4})], settings)
    (_, want), want_gradients = first_step_reference(2, balance, 1)
    assert metrics("layout-1")[0]["balance_loss"] == pytest.approx(want, abs=1e-5)
    close(gradients("layout-1"), want_gradients, 1e-4)


def test_experts_start_different_from_each_other_and_the_same_on_every_layout():
    settings = {"model.config": {"model_type": "mixtral", "num_hidden_layers": 2, **MODEL}}
    settings["model.config"]["num_key_value_heads"] = 2
    train(settings, "train.steps=0")
    for ranks, layout in [(4, "ep"), (2, "pp")]:
        train_on(
            ranks, settings, "train.steps=0", f"parallel.{layout}={ranks}", f"output.dir={layout}"
        )
        assert digests(Path(layout, "step-000000")) == digests("out/step-000000")
    experts = [value for name, value in tensors().items() if ".experts." in name]
    assert len({value.numpy().tobytes() for value in experts}) == len(experts) == 8 * 3

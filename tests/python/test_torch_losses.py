"""Tests the router losses: their kinds, their accumulation over passes, and selection biases."""

import gc
import weakref
from functools import partial

import moiety.torch as mt
import pytest
import torch
from compare import close, doubles, same
from plain_moe import plain_moe
from torch.utils.checkpoint import checkpoint
from torch_ranks import on_ranks
from toy_net import Net, batch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func


def balance_loss_after(moe, x):
    moe(x)
    return mt.balance_loss(moe)


@pytest.mark.parametrize("kind", ["layer", "first_choice", "pooled"])
def test_each_kind_of_balance_loss(kind):
    layers, x = Net().layers, batch(0, 0, 40)
    weights = [doubles(layer.state_dict()) for layer in layers]
    for layer in layers:
        layer(x)
    loss = mt.balance_loss(layers, kind)
    loss.backward()
    if kind == "pooled":
        want = load_balancing_loss_func(tuple(x.double() @ w["gate.weight"].T for w in weights), 5)
    else:
        want = sum(plain_moe(layers[0], w, x.double())[1][kind] for w in weights) / 2
    want.backward()
    close(loss, want)
    for layer, w in zip(layers, weights, strict=True):
        close(layer.gate.weight.grad, w["gate.weight"].grad)


def test_losses_accumulate_until_they_are_read():
    moe = Net().layers[0]
    each = [balance_loss_after(moe, batch(0, rank)) for rank in range(3)]
    for rank in range(3):
        moe(batch(0, rank))
    close(mt.balance_loss(moe), sum(each))
    assert mt.z_loss(moe) > 0
    assert mt.balance_loss(moe) == mt.z_loss(moe) == 0


def test_eval_no_grad_and_earlier_passes_do_not_count_in_a_training_step():
    moe = Net().layers[0]
    want = balance_loss_after(moe, batch(0, 0))
    moe(batch(1, 0)).sum().backward()  # a step whose loss nobody read
    moe.eval()(batch(2, 0))
    moe.train()(batch(0, 0))
    with torch.no_grad():
        moe(batch(3, 0))
    loss = mt.balance_loss(moe)
    loss.backward()
    same(loss, want)


@pytest.mark.parametrize("use", ["backward", "read", "eval", "no_grad"])
def test_only_the_latest_autograd_graph_is_kept_alive(use):
    moe, inputs = Net().layers[0].train(use != "eval"), []
    for step in range(5):
        x = batch(step, 0).requires_grad_()
        inputs.append(weakref.ref(x))
        with torch.set_grad_enabled(use != "no_grad"):
            y = moe(x)
        if use == "backward":
            y.sum().backward()
        if use == "read":
            mt.balance_loss(moe)
    gc.collect()
    assert [x() for x in inputs[:-1]] == [None] * 4
    assert len(moe._aux_losses._records) == 1


def test_a_loss_after_its_layers_backward_raises_under_reentrant_checkpointing():
    model = Net()
    model.wrapper = partial(checkpoint, use_reentrant=True)
    task, balance = model(batch(0, 0)).sum(), mt.balance_loss(model)
    task.backward()
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        balance.backward()


def update_biases(ep):
    mesh = mt.Mesh(ep) if ep else None
    model, loads = Net(mesh, selection_bias=True), 0
    for rank in [mesh.rank] if mesh else range(4):
        model(batch(0, rank))
        loads += model.layers[1].expert_load
    model.eval()(batch(1, 0))
    mt.update_selection_biases(model, 0.25)
    mt.update_selection_biases(model, 0.25)  # without a new pass, this changes nothing
    return model.layers[1].gate.e_score_correction_bias, loads


def test_selection_biases_follow_the_load_of_all_ranks():
    bias, loads = update_biases(None)
    same(bias, 0.25 * (loads.float().mean() - loads).sign())
    assert bias.any()
    for theirs, _ in on_ranks(4, update_biases, 2):
        same(theirs, bias)
    with pytest.raises(ValueError, match="selection_bias=True"):
        mt.update_selection_biases(Net())


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_that_returns_its_own_loss(reentrant):
    moe, x = mt.MoE(6, 5, 4), torch.randn(9, 6, requires_grad=True)

    def block(x):
        return moe(x), mt.balance_loss(moe) + mt.z_loss(moe)

    found = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)) * 2:
        moe.zero_grad()
        y, first = run(x)
        y, second = run(y)
        (y.sum() + first + 2 * second).backward()
        found.append(moe.gate.weight.grad)
    close(found, [found[0]] * 4)


def test_a_loss_without_a_recomputation_is_reported():
    moe, x = mt.MoE(6, 5, 4), torch.randn(9, 6, requires_grad=True)
    checkpoint(moe, x, use_reentrant=True)
    mt.balance_loss(moe).backward()
    with pytest.raises(NotImplementedError, match="gave no gradient"):
        moe(x)


def test_a_backward_pass_that_fails_may_be_tried_again():
    moe, x = mt.MoE(6, 5, 4), torch.randn(9, 6, requires_grad=True)
    want = balance_loss_after(moe, x)
    y = checkpoint(moe, x, use_reentrant=True)
    y.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (y.sum() + mt.balance_loss(moe)).backward()
    same(balance_loss_after(moe, x), want)


def test_an_unused_forward_pass_is_discarded_by_the_optimizer_step():
    moe, x = mt.MoE(6, 5, 4, top_k=4), torch.randn(9, 6)
    optimizer = torch.optim.SGD(moe.parameters(), lr=0.1)
    for _ in range(3):
        y, balance = moe(x), mt.balance_loss(moe)
        assert balance.item() == pytest.approx(1)
        (y.sum() + balance).backward()
        moe(x)
        optimizer.step()

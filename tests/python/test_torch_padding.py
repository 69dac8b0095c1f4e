"""Padding does not count in the router losses, the expert load or the capacity."""

import copy
import pickle

import moiety.torch as mt
import pytest
import torch
from compare import close, doubles, gradients, same
from plain_moe import plain_moe
from plain_stack import encoder
from reference import load_model, router_losses, routers_watched, save_model
from support import random_ids
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch_ranks import on_ranks
from transformers import DynamicCache, StaticCache

IDS = torch.from_numpy(random_ids(3 * 11)).view(3, 11)
RIGHT_PADDED = (torch.arange(11) < torch.tensor([[11], [4], [8]])).long()
LEFT_PADDED = RIGHT_PADDED.flip(1)


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, mt.MoE)]


def reference_losses(model, mask, ids=IDS):
    """Returns the task loss of all tokens, and the router losses and routing of the real ones."""
    with routers_watched(model) as seen:
        task = model(ids, mask, labels=ids).loss
    real = mask.flatten().bool()
    seen = [(logits[real], chosen[real]) for logits, chosen in seen]
    return task, router_losses(model, seen, "layer"), seen


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "granitemoe", "glm4_moe"])
def test_losses_loads_and_gradients_are_those_of_the_real_tokens(family):
    ours, theirs = mt.from_pretrained(save_model(family=family)).train(), load_model("start")
    for mask in (RIGHT_PADDED, LEFT_PADDED):
        task = ours(IDS, mask, labels=IDS).loss
        losses = torch.stack([mt.balance_loss(ours), mt.z_loss(ours)])
        want_task, want, seen = reference_losses(theirs, mask)
        close([task, losses], [want_task, want], 1e-4)
        for layer, (logits, chosen) in zip(layers_of(ours), seen, strict=True):
            same(layer.expert_load, chosen.flatten().bincount(minlength=logits.shape[1]))
        (task + losses.sum()).backward()
        (want_task + want.sum()).backward()
    close(gradients(ours), gradients(theirs), 1e-4)


@pytest.mark.parametrize(
    "variant", ["layers", "reentrant", "only MoE blocks", "copy", "new attention"]
)
def test_two_masks_before_one_backward_pass_under_checkpointing(variant):
    ours, theirs = mt.from_pretrained(save_model()).train(), load_model("start")
    parameters = dict(ours.named_parameters())
    if variant == "copy":
        ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    for layer, other in zip(ours.model.layers, theirs.model.layers, strict=True):
        if variant == "only MoE blocks":
            layer.mlp = checkpoint_wrapper(layer.mlp)
        if variant == "new attention":
            layer.self_attn = copy.deepcopy(other.self_attn).float()
    if variant != "only MoE blocks":
        parameters = dict(ours.named_parameters())
        ours.gradient_checkpointing_enable({"use_reentrant": variant == "reentrant"})
    masks = RIGHT_PADDED, torch.ones_like(LEFT_PADDED), LEFT_PADDED
    task = sum(ours(IDS, mask, labels=IDS, use_cache=False).loss for mask in masks)
    (task + mt.balance_loss(ours) + mt.z_loss(ours)).backward()
    for mask in masks:
        task, losses, _ = reference_losses(theirs, mask)
        (task + losses.sum()).backward()
    close({name: p.grad for name, p in parameters.items()}, gradients(theirs), 1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_4d_masks_and_kv_caches(attention):
    model = mt.from_pretrained(save_model(), attn_implementation=attention)
    want = reference_losses(load_model("start"), LEFT_PADDED)[1][0]
    allowed = torch.ones(11, 11).tril().bool() & LEFT_PADDED.bool()[:, None, None]
    forms = [torch.where(allowed, 0, low) for low in (-1e4, torch.finfo().min)]
    for mask in (LEFT_PADDED.bool(), *forms, *[allowed] * (attention == "sdpa")):
        model.model(IDS, mask)
        close(mt.balance_loss(model), want, 1e-4)
    for cache in (DynamicCache(), StaticCache(model.config, max_cache_len=16)):
        for start, stop in ((0, 5), (5, 11)):
            with torch.no_grad():
                model(IDS[:, start:stop], LEFT_PADDED[:, :stop], past_key_values=cache)
            assert layers_of(model)[1].expert_load.sum() == 2 * LEFT_PADDED[:, start:stop].sum()


def test_padding_takes_no_capacity_and_changes_no_bit_of_the_logits():
    model = mt.from_pretrained(save_model(), attn_implementation="eager").train()
    same(model(IDS, RIGHT_PADDED).logits[1, :4], model(IDS).logits[1, :4])
    for layer in layers_of(model):
        layer.capacity_factor = 0.5
    want, dropped = model(IDS[1:2, :8]).logits, layers_of(model)[0].dropped
    padded = torch.nn.functional.pad(IDS[1:2, :8], (20, 0))
    close(model(padded, (torch.arange(28) >= 20)[None]).logits[:, 20:], want, 1e-4)
    assert layers_of(model)[0].dropped == dropped > 0


def test_the_layer_takes_a_mask():
    moe, x = mt.MoE(7, 5, 4, capacity_factor=0.7), torch.randn(3, 11, 7)
    x[LEFT_PADDED == 0] = torch.nan
    w = doubles(moe.state_dict())
    want, router = plain_moe(moe, w, x[LEFT_PADDED == 1].double())
    (want.sum() + router["layer"] + router["z"]).backward()
    y = moe(x, mask=LEFT_PADDED)
    (y.sum() + mt.balance_loss(moe) + mt.z_loss(moe)).backward()
    close(y[LEFT_PADDED == 1], want)
    close(gradients(moe), {name: value.grad for name, value in w.items()})
    assert not y[LEFT_PADDED == 0].any()
    assert moe.expert_load.equal(router["load"])
    assert moe.dropped == router["dropped"] > 0
    moe(x, torch.zeros(3, 11))
    assert mt.balance_loss(moe) == 0
    for wrong in (LEFT_PADDED[0], 2 * LEFT_PADDED):
        with pytest.raises(ValueError, match=r"pass \(3, 11\), with True for a token"):
            moe(x, wrong)


def pad_on_one_rank():
    mesh = mt.Mesh(2)
    model = mt.parallelize(mt.from_pretrained("start", mesh), mesh).train()
    task = model(IDS, RIGHT_PADDED if mesh.rank else None, labels=IDS).loss
    (task + mt.balance_loss(model) + mt.z_loss(model)).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return mt.full_state_dict(model)


def test_one_rank_may_have_padding_while_another_has_none():
    theirs = load_model(save_model())
    for mask in (torch.ones_like(RIGHT_PADDED), RIGHT_PADDED):
        task, losses, _ = reference_losses(theirs, mask)
        ((task + losses.sum()) / 2).backward()
    torch.optim.SGD(theirs.parameters(), lr=1).step()
    close(on_ranks(2, pad_on_one_rank)[0], theirs.state_dict(), 1e-4)


@pytest.mark.parametrize("loss", [mt.balance_loss, mt.z_loss])
def test_a_model_without_moiety_layers_has_no_router_loss(loss):
    for model in (load_model(save_model()), torch.nn.Linear(1, 1)):
        with pytest.raises(ValueError, match=r"has no moiety\.torch\.MoE layer.*from_pretrained"):
            loss(model)
    dense = mt.from_pretrained(save_model("dense", family="llama"))
    assert loss(dense) == loss(mt.Stack.from_config(encoder())) == 0

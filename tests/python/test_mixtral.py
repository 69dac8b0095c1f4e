"""The model's mathematics, against transformers in float64."""

import numpy as np
import pytest
import reference
import torch
from support import metrics, random_ids, tensors, train

SHAPES = {
    "odd": {},
    "tied": {"tie_word_embeddings": True},
    "window": {"sliding_window": 7},
    "long window": {"sliding_window": 70, "rope_parameters": {"rope_theta": 500.0}},
    "one key head": {"num_key_value_heads": 1, "num_attention_heads": 3, "head_dim": 34},
    "default head_dim": {"head_dim": None, "num_key_value_heads": 6},
    "top 1": {"num_experts_per_tok": 1},
    "all experts": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "idle experts": {"num_local_experts": 203, "num_experts_per_tok": 3, "intermediate_size": 5},
    "padding id": {"pad_token_id": 3, "vocab_size": 11, "rms_norm_eps": 0.01},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_logits(shape):
    model = reference.load_model(reference.save_model(**SHAPES[shape]))
    ids = random_ids(301, model.config.vocab_size)
    want = model(input_ids=torch.from_numpy(ids)[None]).logits[0]
    assert want.std() > 0.3
    assert (reference.our_logits("start", ids) - want).abs().max() < 1e-4


def check_gradients(changes, balance, length=83, batch=5, micro_batch=2):
    """After one step of SGD, its momentum is the gradient itself."""
    model = reference.load_model(reference.save_model(**changes))
    ids = random_ids(batch * length + 1, model.config.vocab_size)
    np.save("ids.npy", ids)
    rows = reference.sequences(ids, length, range(batch))
    loss, balance_loss = reference.accumulate(model, rows, micro_batch, balance, 0.5)
    want = reference.by_saved_name((name, p.grad) for name, p in model.named_parameters())

    train(
        {"model.config": None, "model.from": "start", "data.seq_len": length},
        "data.shuffle=false",
        f"train={{steps: 1, global_batch: {batch}, micro_batch: {micro_batch}}}",
        "optimizer={name: sgd, lr: 1, momentum: 0.5, clip: 0, weight_decay: 0}",
        f"router={{balance: {balance}, balance_weight: 0.5}}",
    )
    gradients = tensors(stem="optimizer/momentum_buffer")
    reference.assert_each_close(gradients, want, 1e-4)
    start, end = tensors("start"), tensors()
    assert all(torch.equal(end[name], start[name] - gradients[name]) for name in want)

    (line,) = metrics()
    norm = torch.cat([gradient.flatten() for gradient in want.values()]).norm().item()
    assert line["loss"] == pytest.approx(loss, abs=1e-5)
    assert line["balance_loss"] == pytest.approx(balance_loss, abs=1e-5)
    assert line["grad_norm"] == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_gradients(shape):
    check_gradients(SHAPES[shape], "layer")


@pytest.mark.parametrize("balance", ["pooled", "none"])
def test_gradients_with_other_balance_losses(balance):
    check_gradients({}, balance)


def test_gradients_when_the_loss_takes_several_chunks():
    check_gradients({"vocab_size": 40009, "tie_word_embeddings": True}, "layer", 215, 4, 4)


def test_gradients_of_single_tokens():
    check_gradients({"num_hidden_layers": 1, "num_experts_per_tok": 3}, "layer", 2, 3, 1)


def test_the_models_own_balance_weight_is_the_default():
    reference.save_model(router_aux_loss_coef=0.25)
    settings = {"model.config": None, "model.from": "start"}
    train(settings)
    train(settings, "output.dir=same", "router.balance_weight=0.25")
    train(settings, "output.dir=other", "router.balance_weight=0.01")
    norms = [metrics(folder)[0]["grad_norm"] for folder in ("out", "same", "other")]
    assert norms[0] == norms[1] != norms[2]

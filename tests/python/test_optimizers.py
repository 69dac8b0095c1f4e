"""Tests the optimizers, clipping and learning-rate schedules against PyTorch and transformers."""

import numpy as np
import pytest
import reference
import torch
import transformers
from compare import close
from safetensors.torch import load_file, save_file
from support import digests, metrics, random_ids, tensors, train

FROM_START = {"model.config": None, "model.from": "start", "data.shuffle": False}


def train_both(make_optimizer, clip, *overrides):
    """Takes ten steps in moiety and in PyTorch, on data so short that it wraps around."""
    model = reference.load_model(reference.save_model(router_aux_loss_coef=0.02))
    ids = random_ids(19 * 13 + 7, 40)
    np.save("ids.npy", ids)
    train(FROM_START, "train.steps=10", f"optimizer.clip={clip}", *overrides)

    optimizer = make_optimizer(reference.parameter_groups(model, 0.1))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    assert len(metrics()) == 10
    for step, line in enumerate(metrics()):
        optimizer.zero_grad()
        rows = reference.sequences(ids, 19, range(5 * step, 5 * step + 5))
        loss, _ = reference.accumulate(model, rows, 2, "layer", 0.02)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        assert line["step"] == step + 1
        assert line["loss"] == pytest.approx(loss, abs=1e-4)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert line["grad_norm"] > clip
        optimizer.step()
        schedule.step()
    assert metrics()[-1]["loss"] < metrics()[0]["loss"] - 0.3
    return model, optimizer


def test_adamw():
    model, optimizer = train_both(lambda p: torch.optim.AdamW(p, 0.003, betas=(0.9, 0.95)), 1.0)
    for moment in ("exp_avg", "exp_avg_sq"):
        named = ((name, optimizer.state[p][moment]) for name, p in model.named_parameters())
        want = reference.by_saved_name(named)
        close(tensors(stem=f"optimizer/{moment}"), want, 1e-3)


@pytest.mark.parametrize(("momentum", "clip"), [(0, 0), (0.9, 0.5)])
def test_sgd(momentum, clip):
    model, _ = train_both(
        lambda p: torch.optim.SGD(p, 0.1, momentum),
        clip,
        f"optimizer={{name: sgd, lr: 0.1, momentum: {momentum}}}",
    )
    close(tensors(), reference.by_saved_name(model.named_parameters()), 1e-5)


SCHEDULES = {
    "constant": lambda o: transformers.get_constant_schedule_with_warmup(o, 4),
    "linear": lambda o: transformers.get_polynomial_decay_schedule_with_warmup(o, 4, 20, 0.001),
    "cosine": lambda o: transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup(
        o, 4, 20, min_lr=0.001
    ),
    "wsd": lambda o: transformers.get_wsd_schedule(
        o, 4, 4, 20, decay_type="linear", min_lr_ratio=0.1
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name):
    train(
        {}, "train.steps=20", f"optimizer={{lr: 0.01, min_lr: 0.001, warmup: 4, schedule: {name}}}"
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    schedule, want = SCHEDULES[name](optimizer), []
    for _ in range(20):
        want.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    # The warmup in transformers starts at a learning rate of zero, and moiety's starts above zero.
    want[:4] = [0.0025, 0.005, 0.0075, 0.01]
    assert [line["lr"] for line in metrics()] == pytest.approx(want, rel=1e-8)


def save_model_with_nan_embedding(token):
    reference.save_model()
    weights = load_file("start/model.safetensors")
    weights["model.embed_tokens.weight"][token] = float("nan")
    save_file(weights, "start/model.safetensors", {"format": "pt"})


def test_a_step_with_a_non_finite_gradient_changes_nothing():
    save_model_with_nan_embedding(200)
    clean = random_ids(2 * 95 + 1, 100)
    np.save("clean.npy", clean)
    np.save("ids.npy", np.concatenate([clean[:96], np.full(94, 200), clean[95:]]))
    done = train(FROM_START, "optimizer.schedule=constant")
    assert "step 2: update skipped" in done.stderr
    assert [line.get("skipped", False) for line in metrics()] == [False, True, False]
    assert metrics()[1]["loss"] is None

    overrides = ["optimizer.schedule=constant", "data.train=clean.npy", "train.steps=2"]
    train(FROM_START, *overrides, "output.dir=clean")
    for name in ("model.safetensors", "optimizer/exp_avg_sq.safetensors"):
        assert digests("out/latest/")[name] == digests("clean/latest/")[name]


def test_a_run_that_has_diverged_stops():
    save_model_with_nan_embedding(slice(None))
    done = train(FROM_START, "train.steps=50", status=1)
    assert "diverged" in done.stderr
    assert len(metrics()) == 5

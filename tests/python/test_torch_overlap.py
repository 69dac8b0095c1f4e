"""Gradient reduction overlaps the backward pass, and that changes no bit and hangs no rank."""

import copy
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from unittest import mock

import moiety.torch as mt
from compare import close, gradients, same
from moiety.torch import _collectives, _layer_function, _reduction
from test_torch_ranks import full_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_ranks import on_ranks
from toy_net import Net, batch

RANKS = 4
# What each backward pass does differently from the one before it.
PASSES = [
    *("plain", "plain", "rank 1 skips", "plain", "all skip", "plain", "plain"),
    *("twice", "twice", "plain", "raises", "plain", "accumulates", "hooked", "plain"),
]


class Model(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.net, self.last = Net(mesh), nn.Linear(3, 3)

    def forward(self, x, what, rank):
        y = self.net(x)
        if what == "twice":  # each inner backward pass accumulates a part of the gradient
            once = partial(checkpoint, self.last, use_reentrant=True)
            return once(once(y))
        return y if what == "all skip" or (what, rank) == ("rank 1 skips", 1) else self.last(y)


def fail(_):
    raise KeyError


def halve_unnoticed(parameter):
    parameter.grad.data.mul_(0.5)


def backward(model, step, ranks, on_input=lambda _: None):
    what = PASSES[step]
    if what != "accumulates":
        model.zero_grad()
    with ExitStack() as stack:
        if what == "hooked":
            stack.enter_context(model.last.bias.register_post_accumulate_grad_hook(halve_unnoticed))
        if what == "raises":  # Rank 0 has started fewer buckets than the others by then.
            front = model.net.front
            stack.enter_context((front.bias if ranks == [0] else front.weight).register_hook(fail))
            stack.enter_context(suppress(KeyError))
        losses = []
        for rank in ranks:
            x = batch(step, rank).requires_grad_()
            x.register_hook(on_input)
            losses.append(model(x, "rank 1 skips" if what == "raises" else what, rank).sum())
        (sum(losses) / len(ranks)).backward()


def as_if_on_nccl(stack):
    """Takes the steps that NCCL needs, with gloo's groups."""
    original = _layer_function.LayerFunction.backward

    def agreeing(ctx, *arguments):
        result = original(ctx, *arguments)
        _reduction.start_agreed_buckets(ctx.args.comm, 2)
        return result

    stack.enter_context(mock.patch.object(_layer_function.LayerFunction, "backward", agreeing))
    stack.enter_context(
        mock.patch.object(_reduction, "communicator_for_device", lambda comm, _: replace(comm))
    )


def passes(mesh, way):
    """Returns the gradients of each pass, and the buckets that had started before its end."""
    model, found, early = mt.parallelize(Model(mesh), mesh, overlap=way != "no overlap"), [], []

    def note_started(_):
        schedule = _reduction._schedule()
        early.append(len(schedule.started) if schedule else 0)

    with ExitStack() as stack:
        if way == "NCCL":
            as_if_on_nccl(stack)
        for step, what in enumerate(PASSES):
            backward(model, step, [mesh.rank], note_started)
            early[step:] = early[step:] or [None]
            found.append(None if what == "raises" else copy.deepcopy(gradients(model)))
    return found, early, full_gradients(model)


def two_models(mesh):
    models = [mt.parallelize(Model(mesh), mesh) for _ in range(2)]
    for what in ("plain", "rank 1 skips", "plain"):
        x = batch(0, mesh.rank)
        for model in models:
            model.zero_grad()
        sum(model(x, what, mesh.rank).sum() for model in models).backward()
        same(gradients(models[0]), gradients(models[1]))


def each_way():
    _collectives.BUCKET_BYTES = 100
    mesh = mt.Mesh(2, timeout=30)
    found = {way: passes(mesh, way) for way in ("no overlap", "overlap", "NCCL")}
    two_models(mesh)
    return found


def test_overlap_changes_no_bit_whatever_a_pass_does():
    results, model = on_ranks(RANKS, each_way), Model(None)
    for step, what in enumerate(PASSES):
        backward(model, step, range(RANKS))
        if what != "raises":
            want = {name: g for name, g in gradients(model).items() if "experts" not in name}
            got = results[0]["overlap"][0][step]
            assert [got[name] is None for name in want] == [g is None for g in want.values()]
            used = [name for name in want if want[name] is not None]
            close({name: got[name] for name in used}, {name: want[name] for name in used})
    for found in results:
        close(found["overlap"][2], gradients(model))
        for way in ("overlap", "NCCL"):
            same(found[way][0], found["no overlap"][0])
            assert found[way][1][0] == 0 < found[way][1][1]
        assert not any(found["no overlap"][1])

    skipping = PASSES.index("rank 1 skips")
    a, b, c, d = (found["overlap"][1][skipping] for found in results)
    assert b < a == c == d
    a, b, c, d = (found["NCCL"][1][skipping] for found in results)
    assert a == b < c == d  # the ranks of an expert-parallel group agree

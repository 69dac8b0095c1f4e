"""Compares ShardedOptimizer with PyTorch's own optimizers in one process."""

import copy
import pickle
from unittest import mock

import moiety.torch as mt
import pytest
import torch
import torch.distributed as dist
from compare import close, same
from torch import nn, optim
from torch.utils._pytree import tree_map
from torch_ranks import on_ranks
from toy_net import Net, train

OPTIMIZERS = {
    "sgd": (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    "adamw": (optim.AdamW, {"lr": 0.01, "amsgrad": True}),
    "fused": (optim.Adam, {"lr": 0.01, "fused": True}),
    "foreach": (optim.RMSprop, {"lr": 0.01, "centered": True, "foreach": True}),
    "adagrad": (optim.Adagrad, {"lr": 0.1, "initial_accumulator_value": 0.5}),
    "nadam": (optim.NAdam, {"lr": 0.01}),
}


def groups_of(model):
    model.front.bias.requires_grad_(False)
    model.head.weight.data = model.head.weight.data.T.contiguous().T
    rest = [p for p in model.parameters() if p.ndim > 1]
    small = [p for p in model.parameters() if p.ndim <= 1]
    return [{"params": rest, "weight_decay": 0.1}, {"params": small, "lr": 0.002}]


def set_gradients(model, step):
    """Sets gradients that are bitwise equal on any mesh, so that the updates can be too."""
    drawn = copy.deepcopy(model)
    drawn.load_state_dict(Net(seed=step + 1).state_dict())
    for parameter, gradient in zip(model.parameters(), drawn.parameters(), strict=True):
        if parameter.requires_grad:
            parameter.grad = torch.empty_like(parameter).copy_(gradient.detach())


def train_with_scheduler(kind, mesh):
    model = mt.parallelize(Net(mesh), mesh)
    make, options = OPTIMIZERS[kind]
    first, second = groups_of(model)
    optimizer = mt.ShardedOptimizer([first], make, **options) if mesh else make([first], **options)
    optimizer.add_param_group(second)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for step in range(3):
        set_gradients(model, step)
        optimizer.step()
        schedule.step()
    if mesh:
        optimizer.consolidate_state_dict(-1)
    return {"model": mt.full_state_dict(model), **optimizer.state_dict()}


def train_with_each_optimizer(ep):
    return {kind: train_with_scheduler(kind, mt.Mesh(ep)) for kind in OPTIMIZERS}


@pytest.mark.parametrize(("size", "ep"), [(4, 2), (3, 3), (3, 1), (1, 1)])
def test_steps_and_state_match_pytorch(size, ep):
    want = {kind: train_with_scheduler(kind, None) for kind in OPTIMIZERS}
    for found in on_ranks(size, train_with_each_optimizer, ep):
        close(found, want, 1e-6)


def trained(ep, state=None):
    mesh = mt.Mesh(ep)
    model = mt.parallelize(Net(mesh), mesh)
    optimizer = mt.ShardedOptimizer(model, optim.SGD, lr=0.05, momentum=0.9)
    if state:
        model.load_state_dict(state["model"])
        untouched = copy.deepcopy(state)
        optimizer.load_state_dict(state)
    train(model, optimizer, range(2, 4) if state else range(2), 12, mesh)
    if state:
        same(state, untouched)
    return mesh, model, optimizer


def train_and_consolidate(ep, state):
    _mesh, model, optimizer = trained(ep, state)
    state_size = sum(each["momentum_buffer"].numel() for each in optimizer.state.values())
    optimizer.consolidate_state_dict(-1)
    return {"model": mt.full_state_dict(model), **optimizer.state_dict()}, state_size


def test_training_resumes_on_other_ranks_and_the_state_is_sharded():
    model = Net()
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    train(model, optimizer, range(4), 12)
    first = on_ranks(4, train_and_consolidate, 2, None)
    total = sum(p.numel() for p in model.parameters())
    # The scalar parameter is not sharded.
    assert sum(state_size for _, state_size in first) == total + 3
    want = {"model": model.state_dict(), **optimizer.state_dict()}
    close(on_ranks(3, train_and_consolidate, 3, first[0][0])[0][0], want)
    close(train_and_consolidate(1, first[0][0])[0], want)
    optimizer.load_state_dict(first[0][0])


def consolidate():
    mesh, _model, optimizer = trained(2)
    with pytest.raises(RuntimeError, match="has not been consolidated"):
        optimizer.state_dict()
    with mock.patch.object(dist, "isend", wraps=dist.isend) as sends:
        optimizer.consolidate_state_dict(2)
    assert {call.args[1] for call in sends.call_args_list} == (set() if mesh.rank == 2 else {2})
    if mesh.rank == 2:
        optimizer.state_dict()["state"][1].clear()
        assert optimizer.state_dict()["state"][1]
    else:
        with pytest.raises(RuntimeError, match="consolidated on rank 2, not on this one"):
            optimizer.state_dict()

    with mock.patch(
        "moiety.torch._collectives.Communicator._explaining_failure", side_effect=AssertionError
    ):
        optimizer.consolidate_state_dict(2)
    optimizer.consolidate_state_dict(-1)
    state = optimizer.state_dict()
    for change in (optimizer.step, lambda: optimizer.load_state_dict(state)):
        optimizer.consolidate_state_dict(-1)
        change()
        with pytest.raises(RuntimeError, match="since it last changed"):
            optimizer.state_dict()

    with pytest.raises(ValueError, match="use -1 to 3"):
        optimizer.consolidate_state_dict(4)
    with pytest.raises(ValueError, match="rank 0 has recipient_rank=0 where rank 1 has"):
        optimizer.consolidate_state_dict(mesh.rank)
    with pytest.raises(ValueError, match="but the unsharded parameter has"):
        optimizer.load_state_dict(optim.Optimizer.state_dict(optimizer))
    with pytest.raises(ValueError, match="groups of"):
        optimizer.load_state_dict({**state, "param_groups": []})


def test_consolidation():
    on_ranks(4, consolidate)


class FakeDeviceTensor(torch.Tensor):
    """Imitates a tensor on an accelerator: only a copy to another device exposes its values."""

    def __new__(cls, values):
        return cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="meta")

    def __init__(self, values):
        self.inner = values

    @classmethod
    def __torch_dispatch__(cls, function, _, arguments, options):
        assert function.namespace == "aten", "the communicator was given a tensor of this device"
        result = function(
            *tree_map(lambda t: t.inner if type(t) is cls else t, arguments), **options
        )
        is_copy = options.get("device") or function is torch.ops.aten.copy_.default
        return result if is_copy else cls(result)


def consolidate_from_fake_device():
    _, model, optimizer = trained(2)
    optimizer.consolidate_state_dict(-1)
    want = optimizer.state_dict()
    optimizer.load_state_dict(want)
    model.to("meta")
    for state in optimizer.state.values():
        state["momentum_buffer"] = FakeDeviceTensor(state["momentum_buffer"])
    optimizer.consolidate_state_dict(-1)
    same(optimizer.state_dict(), want)


def test_consolidation_stages_state_from_another_device():
    on_ranks(4, consolidate_from_fake_device)


def copy_with_the_model():
    mesh, model, optimizer = trained(2)
    optim.lr_scheduler.StepLR(optimizer, 1)
    pairs = [copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))]
    for clone, clone_optimizer in [(model, optimizer), *pairs]:
        train(clone, clone_optimizer, [5], 4, mesh)
        same(clone.state_dict(), model.state_dict())


def test_an_optimizer_is_copied_with_its_model():
    on_ranks(4, copy_with_the_model)


class Factored(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["summary"] = torch.zeros(1000)


def misuse():
    mesh = mt.Mesh()
    with pytest.warns(UserWarning, match="not parallelized"):
        mt.ShardedOptimizer(Net(mesh), optim.SGD).step()
    optimizer = mt.ShardedOptimizer(mt.parallelize(nn.Linear(3, 3), mesh), Factored)
    assert optimizer.step(lambda: 7) == 7
    with pytest.raises(ValueError, match="summary is not one value for each element"):
        optimizer.consolidate_state_dict()


def test_misuse_is_explained():
    on_ranks(2, misuse)
    with pytest.raises(ValueError, match="LBFGS does not update each element independently"):
        mt.ShardedOptimizer(Net(), optim.LBFGS)


def test_cleared_state_hooks_and_a_factory_that_hides_the_class():
    model = Net()
    optimizer, seen = mt.ShardedOptimizer(model, optim=optim.Adam), []
    for step in range(2):
        optimizer.state.clear()
        set_gradients(model, step)
        optimizer.step()
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(state["state"][0]))
    optimizer.register_load_state_dict_post_hook(seen.append)
    optimizer.load_state_dict(optimizer.state_dict())
    assert (seen[0]["step"], seen[1]) == (1, optimizer)
    with pytest.raises(ValueError, match="Adafactor"):
        mt.ShardedOptimizer(model, lambda groups: optim.Adafactor(groups))

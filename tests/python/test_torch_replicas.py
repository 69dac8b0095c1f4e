"""Training on several ranks matches a single process, or else all ranks raise."""

import copy
from pathlib import Path

import moiety.torch as mt
import pytest
import torch
import torch.distributed as dist
from compare import close, same
from moiety.torch._replicas import WINDOW
from torch import nn, optim
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch_ranks import on_ranks
from toy_net import Net, batch, loss_of, train

WORLD_SIZE = 3


def after_backward(mesh, **options):
    model = mt.parallelize(Net(mesh, **options), mesh)
    loss_of(model, batch(0, mesh.rank)).backward()
    return model


def assert_step_refused(model, optimizer, message):
    """Asserts that the step raises a ValueError that matches `message`, and changes no weight."""
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    same(model.state_dict(), before)


def plain_and_sharded(model):
    return optim.SGD(model.parameters(), lr=0.1), mt.ShardedOptimizer(model, optim.SGD, lr=0.1)


def clip_by_local_norm(parameters, limit):
    norm = nn.utils.get_total_norm([p.grad for p in parameters])
    nn.utils.clip_grads_with_norm_(parameters, limit, norm)


def forget_to_parallelize():
    rank = dist.get_rank()
    for mesh in (mt.Mesh(1), mt.Mesh(2)):
        for frozen in (False, True):
            model = Net(mesh)
            model.layers.requires_grad_(not frozen)
            loss_of(model, batch(0, rank)).backward()
            trainable_only = optim.SGD([p for p in model.parameters() if p.requires_grad])
            for optimizer in (trainable_only, *plain_and_sharded(model)):
                assert_step_refused(
                    model, optimizer, r"not parallelized.*parallelize\(model, mesh\)"
                )
        probe = nn.Sequential(mt.MoE(6, 5, 4, mesh=mesh).requires_grad_(False), nn.Linear(6, 1))
        probe(torch.full((2, 6), 1.0 + rank)).sum().backward()
        assert_step_refused(probe, optim.SGD(probe[1].parameters()), "not parallelized")

    model = Net(mt.Mesh(1))
    with pytest.raises(ValueError, match="not parallelized"):
        sgd(model).step(lambda: loss_of(model, batch(0, rank)).backward())
    same(model.state_dict(), Net(None).state_dict())

    for values_of in (torch.Tensor.detach, lambda parameter: parameter.data):
        model = Net(mesh)
        loss_of(model, batch(0, 0)).backward()
        for parameter in model.parameters():
            values_of(parameter).sub_(0.1 * parameter.grad)
        with pytest.raises(ValueError, match="not parallelized"):
            model(batch(1, 0))

    both = nn.Sequential(mt.parallelize(Net(mesh), mesh), nn.Linear(3, 1))
    both(batch(0, rank)).sum().backward()
    assert_step_refused(
        both, optim.SGD(both.parameters()), r"shape \(1, 3\).*holds every trainable parameter"
    )


def let_replicas_drift():
    mesh = mt.Mesh(2)
    model = after_backward(mesh)
    clip_by_local_norm(list(model.parameters()), 0.01)
    for optimizer in plain_and_sharded(model):
        assert_step_refused(model, optimizer, r"gradients for gain.*moiety\.torch\.clip_grad_norm_")
    with model.no_sync():
        model.zero_grad()
        loss_of(model, batch(0, mesh.rank)).backward()
    assert_step_refused(model, optim.SGD(model.parameters()), "outside no_sync")

    for name in ("head.weight", "layers.1.experts.down_proj")[: mesh.dp]:
        model = after_backward(mesh)
        mt.save("out", model)
        model.get_parameter(name).data.view(-1)[-1] += 1e-4 * (mesh.rank == mesh.size - 1)
        with pytest.raises(ValueError, match=f"replicas of {name} have drifted apart"):
            loss_of(model, batch(1, mesh.rank)).backward()
        with pytest.raises(ValueError, match=f"replicas of {name} have drifted apart"):
            mt.save("drifted", model)
        assert not Path("drifted").exists()
        mt.save("resynchronized", mt.parallelize(model, mesh))
        saved = Path("out/model.safetensors"), Path("resynchronized/model.safetensors")
        assert saved[0].read_bytes() == saved[1].read_bytes()

    wide, x = mt.parallelize(nn.Linear(3 * WINDOW, 1), mesh), torch.ones(3 * WINDOW)
    wide(x).backward()
    wide.weight.data[0, -1] += mesh.rank
    with pytest.raises(ValueError, match="drifted apart"):
        mt.save("drifted", wide)
    with pytest.raises(ValueError, match="drifted apart"):
        [wide(x).backward() for _ in range(3)]

    model = after_backward(mesh)
    want = model.gain.item()
    model.gain.data += 1.2e-7 * (mesh.rank == 1)  # one unit in the last place
    loss_of(model, batch(1, mesh.rank)).backward()
    assert model.gain == want


def wrap_in_fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def wrap_sharded_experts():
    mesh, devices = mt.Mesh(2), init_device_mesh("cpu", (dist.get_world_size(),))
    for wrapper in (
        lambda model: fully_shard(model, mesh=devices),
        lambda model: fully_shard(model.layers[0].experts, mesh=devices),
        lambda model: DistributedDataParallel(nn.ParameterList(model.parameters())),
        lambda model: replicate(model)(batch(0, 0)),
    ):
        model = Net(mesh, 4)
        model.gain.data = model.gain.data[None]  # FSDP does not support scalar parameters
        before = copy.deepcopy(model.layers[0].experts.state_dict())
        with pytest.raises(NotImplementedError, match=r"own experts.*parallelize"):
            wrapper(model)
        same(model.layers[0].experts.state_dict(), before)

    with pytest.raises(NotImplementedError, match=r"own experts.*parallelize"):
        wrap_in_fsdp1(mt.MoE(6, 5, 4, mesh=mesh))

    fsdp_moe = fully_shard(mt.MoE(6, 5, 4), mesh=devices)
    for use in (lambda: mt.parallelize(fsdp_moe, mesh), lambda: mt.save("fsdp", fsdp_moe)):
        with pytest.raises(NotImplementedError, match="FSDP has sharded"):
            use()


def update_only_the_experts():
    mesh = mt.Mesh(2)

    def clipped(clip, limit):
        model = after_backward(mesh)
        experts = [p for name, p in model.named_parameters() if "experts" in name]
        clip(experts, limit)
        return model, optim.SGD(experts, momentum=0.9)

    assert_step_refused(*clipped(clip_by_local_norm, 1e-3), r"different factors.*clip_grad_norm_")
    clipped(nn.utils.clip_grad_value_, 1e-4)[1].step()
    model, optimizer = clipped(mt.clip_grad_norm_, 1e-3)
    optimizer.step()
    states = [None] * mesh.size
    dist.all_gather_object(states, optimizer.state_dict())
    optimizer.load_state_dict(states[mesh.rank])
    optimizer.step()
    optimizer.load_state_dict(states[0])
    assert_step_refused(
        model, optimizer, "state of expert shard 0 of 2, but this rank holds shard 1 of 2"
    )


def misuse():
    update_only_the_experts()
    forget_to_parallelize()
    let_replicas_drift()
    wrap_sharded_experts()


@pytest.mark.parametrize("size", [2, 4])
def test_misuse_raises_on_all_ranks(size):
    on_ranks(size, misuse)


class TrustRatio(optim.Optimizer):
    """Scales an update by the weight's norm over the gradient's, as LAMB does, along `axes`."""

    def __init__(self, params, axes=None):
        super().__init__(params, {"lr": 0.1})
        self.axes = axes

    def update(self, p):
        axes = self.axes if p.ndim > 2 else None
        ratio = p.norm(dim=axes, keepdim=True) / (p.grad.norm(dim=axes, keepdim=True) + 1e-3)
        return ratio * p.grad

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p -= group["lr"] * self.update(p)


class Clipping(TrustRatio):
    def update(self, p):
        norms = [q.grad.norm() for group in self.param_groups for q in group["params"]]
        return p.grad / torch.stack(norms).norm().clamp(min=5)


class DecayingMatrices(TrustRatio):
    def update(self, p):
        return p.grad + 0.1 * p * (p.ndim > 1)


class TanhMomentum(TrustRatio):
    def update(self, p):
        mean = self.state[p].setdefault("mean", torch.zeros_like(p))
        return mean.lerp_(p.grad, 0.5).tanh()


def use_non_elementwise_optimizers():
    mesh = mt.Mesh(2)
    model = after_backward(mesh)
    for make in (TrustRatio, Clipping, optim.Adafactor, optim.LBFGS):
        optimizer = make(model.parameters())
        optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
        assert_step_refused(
            model, optimizer, r"does not update each expert independently.*elementwise optimizer"
        )
    zero = ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=0.1)
    assert_step_refused(model, zero, "does not update each expert independently")
    for make in (TrustRatio, Clipping, DecayingMatrices, lambda groups: TrustRatio(groups, (1, 2))):
        with pytest.raises(ValueError, match="does not update each element independently"):
            mt.ShardedOptimizer(model, make)


def test_an_optimizer_that_takes_norms_over_shards_is_refused():
    on_ranks(2, use_non_elementwise_optimizers)


def scaled_steps(mesh, make, experts=5):
    """Takes three steps under a GradScaler. In the second, only rank 0's experts overflow."""
    model = mt.parallelize(Net(mesh, experts), mesh)
    optimizer, scaler = make(model), torch.amp.GradScaler("cpu", init_scale=64.0)
    weight = model.layers[0].experts.down_proj
    for step in range(3):
        optimizer.zero_grad()
        factor = torch.inf if step == 1 and (not mesh or mesh.rank == 0) else 1
        with weight.register_hook(lambda gradient, factor=factor: gradient * factor):
            local_batches = [mesh.rank] if mesh else range(WORLD_SIZE)
            loss = sum(loss_of(model, batch(step, rank)) for rank in local_batches) / len(
                local_batches
            )
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 32
    return mt.full_state_dict(model)


def trained(mesh, make, steps=2, frozen=False):
    model = mt.parallelize(Net(mesh), mesh)
    model.layers.requires_grad_(not frozen)
    train(model, make(model), range(steps), WORLD_SIZE, mesh)
    return mt.full_state_dict(model)


def line_search(mesh):
    model = mt.parallelize(Net(mesh), mesh)
    optimizer = optim.LBFGS(model.head.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    local_batches = [mesh.rank] if mesh else range(WORLD_SIZE)

    def closure():
        model.zero_grad()
        loss = sum(loss_of(model, batch(0, rank)) for rank in local_batches) / len(local_batches)
        loss.backward()
        return loss

    optimizer.step(closure)
    return mt.full_state_dict(model)


class NeedsClosure(optim.SGD):
    def step(self, closure):
        closure()
        super().step()


def accumulated_in_a_closure(mesh, kind):
    """Runs the last backward pass inside the optimizer's closure, as Lightning does."""
    model = mt.parallelize(Net(mesh), mesh)
    local_batches = [mesh.rank] if mesh else range(WORLD_SIZE)

    def backward(step):
        (
            sum(loss_of(model, batch(step, rank)) for rank in local_batches) / len(local_batches)
        ).backward()

    with model.no_sync():
        backward(0)
    kind(model.parameters(), lr=0.1).step(closure=lambda: backward(1))
    return mt.full_state_dict(model)


def clipped_by_pytorch(mesh, experts=5):
    """The first limit is just below the global norm, so no rank's local norm reaches it."""
    model, outside = mt.parallelize(Net(mesh, experts), mesh), nn.Parameter(torch.ones(2))
    local_batches = [mesh.rank] if mesh else range(WORLD_SIZE)
    (sum(loss_of(model, batch(0, rank)) for rank in local_batches) / len(local_batches)).backward()
    outside.grad = torch.full((2,), 0.1)
    global_norm = float(mt.clip_grad_norm_(model, torch.inf))
    norms = [
        clip_grad_norm_(model.parameters(), 0.9999 * global_norm),
        clip_grad_norm_([outside, *model.parameters()], torch.inf, 1),
        *(clip_grad_norm_(parameter, 0.01) for parameter in model.parameters()),
    ]
    sgd(model).step()
    return [norms, mt.full_state_dict(model)]


def sgd(model, **options):
    return optim.SGD(model.parameters(), lr=0.1, **options)


def under_fsdp(mesh, version):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 7), mt.MoE(7, 5, 4, mesh=mesh))
    if mesh:
        devices = init_device_mesh("cpu", (WORLD_SIZE,))
        model = wrap_in_fsdp1(model) if version == 1 else fully_shard(model, mesh=devices)
    train(model, sgd(model), range(2), WORLD_SIZE, mesh)
    return model(batch(9, 0)).detach()


def train_correctly(on_mesh):
    mesh, replicas = (mt.Mesh(WORLD_SIZE), mt.Mesh(1)) if on_mesh else (None, None)
    found = {
        "scaler": scaled_steps(mesh, sgd),
        "scaler, fused": scaled_steps(mesh, lambda model: sgd(model, fused=True)),
        "scaler, a rank with no expert": scaled_steps(mesh, sgd, experts=2),
        "scaler, sharded": scaled_steps(mesh, lambda m: mt.ShardedOptimizer(m, optim.SGD, lr=0.1)),
        "norms of each expert": trained(mesh, lambda m: TrustRatio(m.parameters(), (1, 2))),
        "norms of whole tensors": trained(replicas, lambda m: TrustRatio(m.parameters())),
        "norms, frozen experts": trained(mesh, lambda m: TrustRatio(m.parameters()), frozen=True),
        "by shape": trained(mesh, lambda m: DecayingMatrices(m.parameters())),
        "elementwise": trained(mesh, lambda m: mt.ShardedOptimizer(m, TanhMomentum)),
        "FSDP": [under_fsdp(replicas, version) for version in (1, 2)],
        "closure": [accumulated_in_a_closure(mesh, kind) for kind in (optim.SGD, NeedsClosure)],
        "PyTorch's clipping": [clipped_by_pytorch(mesh, experts) for experts in (5, 2)],
        "line search": line_search(mesh),
    }
    model = Net(replicas)
    wrapped = DistributedDataParallel(model) if on_mesh else model
    train(wrapped, sgd(model), range(2), WORLD_SIZE, replicas)
    if on_mesh:
        independent = Net(seed=mesh.rank)  # with no mesh, each rank is free to train its own
        train(independent, sgd(independent), range(mesh.rank), 1)
    return {**found, "DistributedDataParallel": model.state_dict()}


def test_correct_programs_match_a_single_process():
    want = train_correctly(False)
    for found in on_ranks(WORLD_SIZE, train_correctly, True):
        close(found, want, 1e-4)

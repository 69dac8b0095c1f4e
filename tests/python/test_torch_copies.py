"""Models copy, pickle and average at any moment, and state dicts move between meshes."""

import copy
import io
import pickle

import moiety.torch as mt
import pytest
import torch
import torch.distributed as dist
from compare import close, gradients, same
from torch.optim.swa_utils import AveragedModel
from torch_ranks import on_ranks
from toy_net import Net, batch, loss_of, train


def through_torch_save(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), through_torch_save]


def copy_at_each_moment(ep):
    mesh = mt.Mesh(ep)
    model, x = mt.parallelize(Net(mesh), mesh), batch(0, mesh.rank)
    copies = [copier(model) for copier in COPIERS]
    task = model(x).square().sum() / 10
    copies += [copier(model) for copier in COPIERS]
    (task + 0.3 * mt.balance_loss(model)).backward()
    copies += [copier(model) for copier in COPIERS]
    want = copy.deepcopy(gradients(model))
    for clone in copies:
        assert mt.balance_loss(clone) == 0
        clone.zero_grad()
        loss_of(clone, x).backward()
        same(gradients(clone), want)
        with clone.no_sync():
            assert not model._moiety_grad_sync._paused
    same(gradients(model), want)


def test_copies_in_one_process():
    copy_at_each_moment(1)


def test_copies_on_a_mesh():
    on_ranks(4, copy_at_each_moment, 2)


def train_with_weight_average(ep):
    mesh = mt.Mesh(ep)
    model = mt.parallelize(Net(mesh), mesh)
    optimizer, averaged = torch.optim.SGD(model.parameters(), 0.1), AveragedModel(model)
    for step in range(3):
        train(model, optimizer, [step], 4, mesh)
        averaged.update_parameters(model)
    return mt.full_state_dict(averaged), averaged(batch(9, 0))


def test_averaged_model_on_a_mesh():
    want, y = train_with_weight_average(1)
    assert want["n_averaged"] == 3
    for state, theirs in on_ranks(4, train_with_weight_average, 2):
        close(state, want)
        close(theirs, y)


def run_in_child(_, full, shard, x):
    with pytest.raises(RuntimeError, match=r"Mesh\(ep=2, size=2\).*unshard"):
        shard(x)
    assert not dist.is_initialized()
    loss_of(full, x).backward()
    torch.save(gradients(full), "child.pt")


def spawn_from_a_rank():
    mesh = mt.Mesh(2)
    model, x = mt.parallelize(Net(mesh), mesh), batch(0, 0)
    loss_of(model, x).backward()
    model(x)
    full = mt.unshard(model)
    assert full.layers[0].mesh is None
    assert not hasattr(full, "no_sync")
    assert len(model.layers[0].experts.down_proj) == 3 - mesh.rank
    if mesh.rank == 0:
        torch.multiprocessing.spawn(run_in_child, (full, model, x))


@pytest.mark.slow
def test_an_unsharded_model_works_in_a_spawned_process():
    on_ranks(2, spawn_from_a_rank)
    model = Net()
    loss_of(model, batch(0, 0)).backward()
    same(torch.load("child.pt"), gradients(model))


def pickled_shard():
    return pickle.dumps(Net(mt.Mesh(2)))


def use_shards(pickles):
    rank, x = dist.get_rank(), batch(0, 0)
    mine = pickle.loads(pickles[rank])
    with pytest.raises(RuntimeError, match=r"first make moiety.torch.Mesh\(ep=2\)"):
        mine(x)
    mt.Mesh(2)
    with pytest.raises(RuntimeError, match=f"rank {rank} has been given the experts of rank"):
        pickle.loads(pickles[1 - rank])(x)
    return mine(x)


def test_a_pickled_shard_uses_the_process_groups_of_a_later_job():
    for y in on_ranks(2, use_shards, on_ranks(2, pickled_shard)):
        same(y, Net()(batch(0, 0)))


def load_state_dicts(ep):
    mesh, full = mt.Mesh(ep), Net(experts=6, seed=1, bias=True).state_dict()
    model = Net(mesh, 6, bias=True)
    model.load_state_dict(full)
    same(mt.full_state_dict(model), full)
    with torch.device("meta"):
        empty = Net(mesh, 6, bias=True)
    empty.load_state_dict(full, assign=True)
    weight = empty.layers[0].experts.down_proj
    assert weight.untyped_storage().nbytes() == weight.nbytes

    shards = [None] * mesh.size
    dist.all_gather_object(shards, {k: v.clone() for k, v in model.state_dict().items()})
    clone = Net(mesh, 6, bias=True)
    clone.load_state_dict(shards[mesh.rank])
    same(clone.state_dict(), model.state_dict())
    theirs = shards[(mesh.rank + 1) % mesh.size]
    for receiver in (clone, Net(None, 6, bias=True)):
        with pytest.raises(RuntimeError, match=r"layers.0.experts.\* is a shard.*full_state_dict"):
            receiver.load_state_dict(theirs, strict=False)
    with pytest.raises(RuntimeError, match=f"has {6 // ep} experts, and not 6"):
        clone.load_state_dict({k: v for k, v in theirs.items() if not k.endswith("shard")})
    same(clone.state_dict(), model.state_dict())
    del full["layers.1.experts.down_proj"]
    with pytest.raises(RuntimeError, match=r"Missing.*layers.1.experts.down_proj"):
        clone.load_state_dict(full)


@pytest.mark.parametrize(("size", "ep"), [(4, 2), (3, 3)])
def test_a_full_state_dict_loads_on_any_rank_and_a_shard_only_on_its_own(size, ep):
    on_ranks(size, load_state_dicts, ep)

"""mt.save and mt.load work on any number of ranks, and a save is atomic."""

import copy
import itertools
import json
import os
import resource
import signal
import sys
from pathlib import Path
from unittest import mock

import moiety.torch as mt
import numpy as np
import pytest
import torch
import torch.distributed as dist
from compare import close, same
from moiety.torch import _atomic, _tensor_files
from support import ROOT, digests, flip
from torch import nn, optim
from torch_ranks import on_ranks, processes
from toy_net import Net, train

OPTIONS = {"lr": 0.05, "momentum": 0.9}


def resume_train_save(ep, sharded, steps, source, target):
    """Loads `source`, saves it as "again", trains, and saves `target`.

    The file size limit is tiny, so that every rank writes some files.
    """
    _tensor_files.FILE_BYTES = 2000
    mesh = mt.Mesh(ep)
    model = mt.parallelize(Net(mesh, seed=steps[0], selection_bias=True), mesh)
    if sharded:
        optimizer = mt.ShardedOptimizer(model, optim.SGD, **OPTIONS)
    else:
        optimizer = optim.SGD(model.parameters(), **OPTIONS)
    schedule = optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    if source:
        schedule.load_state_dict(mt.load(source, model, optimizer))
        mt.save("again", model, optimizer, extra=schedule.state_dict())
    for step in steps:
        train(model, optimizer, [step], 12, mesh)
        mt.update_selection_biases(model, 0.01)
        schedule.step()
    mt.save(target, model, optimizer, extra=schedule.state_dict())


def contents(folder):
    model = Net(selection_bias=True)
    optimizer = optim.SGD(model.parameters())
    extra = mt.load(folder, model, optimizer)
    return {"model": model.state_dict(), **optimizer.state_dict(), "extra": extra}


def tensor_files(folder):
    return {name: digest for name, digest in digests(folder).items() if "safetensors" in name}


def test_a_run_resumes_on_any_number_of_ranks():
    layouts = [(4, 2, True), (3, 3, False), (3, 1, True), (1, 1, True), (2, 2, True)]
    for step, (size, ep, sharded) in enumerate(layouts):
        before = tensor_files("run") if step else None
        on_ranks(size, resume_train_save, ep, sharded, [step], "run" if step else None, "run")
        assert not step or tensor_files("again") == before
    assert len(before) > 8
    on_ranks(1, resume_train_save, 1, False, range(5), None, "straight")
    close(contents("run"), contents("straight"))
    assert sorted(os.listdir()) == ["again", "run", "straight"]


def test_a_folder_of_the_first_format_loads():
    model = Net(seed=1, selection_bias=True)
    optimizer = mt.ShardedOptimizer(model, optim.AdamW)
    assert mt.load(ROOT / "tests/formats/torch-1", model, optimizer) == {"step": 1}
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
    for number, parameter in enumerate(model.parameters()):
        state = optimizer.state[parameter]
        values = number + torch.arange(parameter.numel()).view(parameter.shape) / 1024
        same(parameter, values)
        same(state, {"step": torch.tensor(1), "exp_avg": -values, "exp_avg_sq": 2 * values})


class UnusualModel(nn.Module):
    """Has tied weights, integer buffers, bf16 weights, an empty parameter and extra state."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.second.weight = self.first.weight
        self.moe = mt.MoE(4, 3, 2, dtype=torch.bfloat16)
        self.empty = nn.Parameter(torch.empty(0, 2))
        self.norm.num_batches_tracked += seed
        self.note = seed

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_tied_weights_other_types_extra_state_and_any_optimizer():
    model = UnusualModel(1)
    optimizer = optim.Adafactor(model.first.parameters())
    model.first(torch.ones(4)).sum().backward()
    optimizer.step()
    mt.save("odd", torch.compile(model, backend="eager"), optimizer)
    clone = UnusualModel(2)
    clone_optimizer = optim.Adafactor(clone.first.parameters())
    mt.load("odd", clone, clone_optimizer)
    same(clone_optimizer.state_dict(), optimizer.state_dict())
    with torch.device("meta"):
        empty = UnusualModel(3)
    mt.load("odd", empty)
    for loaded in (clone, empty):
        same(loaded.state_dict(), model.state_dict())
        assert loaded.second.weight is loaded.first.weight


def test_other_files_are_never_lost():
    Path("out/notes").mkdir(parents=True)
    Path("out/notes/a.txt").write_text("a")
    Path("out/tokenizer.json").write_text("b")
    Path("link").symlink_to("out")
    model, others = Net(), digests("out")
    mt.save("link", model, optim.SGD(model.parameters()))
    mt.save("link", model)
    assert others.items() < digests("out").items()
    assert not Path("out/optimizer").exists()
    assert Path("out/model.safetensors").stat().st_mode == Path("out/moiety.json").stat().st_mode

    Path("out/moiety.json").unlink()
    before = digests(".")
    for folder, message in [
        ("out", "was not written by moiety"),
        (".", "holds the working directory"),
        ("out/tokenizer.json", "is a file"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            mt.save(folder, model)
    with pytest.raises(TypeError, match="plain data"):
        mt.save("new", model, extra=Path("x"))
    with pytest.raises(ValueError, match="not in the model"):
        mt.save("new", model, optim.SGD(Net().parameters()))
    assert digests(".") == before
    assert sorted(os.listdir()) == ["link", "out"]


def save_until(kill_at, can_swap):
    """Saves, but kills this process just before file system change number `kill_at`."""
    model, changes = Net(seed=1), itertools.count()

    def watch(event, _):
        kinds = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.chmod")
        if event in kinds and next(changes) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    if not can_swap:
        _atomic._swap = lambda *_: False
    sys.addaudithook(watch)
    mt.save("out", model, optim.SGD(model.parameters()), extra=1)


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_kill_leaves_the_old_save_or_the_new(can_swap):
    Path("out").mkdir()
    Path("out/mine").touch()
    seen = []
    for kill_at in itertools.count():
        mt.save("out", Net(seed=0), extra=0)
        assert os.listdir() == ["out"]
        assert Path("out/mine").exists()
        saver = processes.Process(target=save_until, args=(kill_at, can_swap))
        saver.start()
        saver.join(60)
        model = Net(seed=2)
        seen.append(mt.load("out", model))
        same(model.state_dict(), Net(seed=seen[-1]).state_dict())
        assert Path("out").exists() or not can_swap
        if saver.exitcode != -signal.SIGKILL:
            break
    assert saver.exitcode == 0
    assert seen == sorted(seen)
    assert min(seen.count(0), seen.count(1)) > 3


def test_everything_is_fsynced_before_the_swap():
    model, synced, real = Net(), set(), _atomic._swap
    mt.save("out", model)

    def swap(new, old):
        assert {path.stat().st_ino for path in (new, *new.rglob("*"))} <= synced
        return real(new, old)

    recording_fsync = mock.patch(
        "os.fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino)
    )
    with recording_fsync, mock.patch.object(_atomic, "_swap", wraps=swap) as swapped:
        mt.save("out", model, optim.SGD(model.parameters()))
    assert swapped.called
    assert Path().stat().st_ino in synced


def fail_on_one_rank():
    _tensor_files.FILE_BYTES = 2000
    mesh = mt.Mesh(2)
    model = Net(mesh)
    mt.save("out", model)
    before, limits = digests("out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    if mesh.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    with pytest.raises(OSError, match=r"cannot write .*model-00002.*too large"):
        mt.save("out", Net(mesh, seed=1))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match="rank 0 has out0 where rank 1 has out1"):
        mt.save(f"out{mesh.rank}", model)
    assert digests("out") == before
    assert os.listdir() == ["out"]

    dist.barrier()
    if mesh.rank == 0:
        flip(sorted(Path("out").glob("model-*"))[1], -1)
    dist.barrier()
    with pytest.raises(ValueError, match=r"model-00002.* is not as it was saved"):
        mt.load("out", model)


def test_a_failure_on_one_rank_is_raised_on_all_and_loses_nothing():
    on_ranks(2, fail_on_one_rank)


def edit_manifest(**changes):
    manifest = Path("out/moiety.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), **changes}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m, o: Path("out").rename("gone"), "there is no folder out"),
        (lambda m, o: Path("out/optimizer/state.safetensors").unlink(), "is missing"),
        (lambda m, o: os.truncate("out/model.safetensors", 999), "not as it was saved"),
        (lambda m, o: Path("out/moiety.json").write_text("{"), "moiety.json is damaged"),
        (lambda m, o: edit_manifest(format=2), "has format 2, and this release reads 1"),
        (lambda m, o: mt.save("out", Net()), "has no optimizer"),
        (lambda m, o: mt.save("out", Net(experts=4)), r"gate.weight in .* shape \(4, 7\)"),
        (lambda m, o: mt.save("out", Net(bias=True)), "proj_bias.*which the model lacks"),
        (lambda m, o: m.add_module("more", nn.Linear(1, 1)), "lacks more.weight, more.bias"),
        (lambda m, o: mt.save("out", n := Net(), optim.Adam(n.parameters())), "Adam, not of SGD"),
        (lambda m, o: o.param_groups[0]["params"].pop(), "groups are not those.*head.bias"),
    ],
)
def test_a_wrong_folder_is_explained_and_changes_nothing(damage, message):
    saved, model = Net(), Net(seed=1)
    mt.save("out", saved, optim.SGD(saved.parameters()))
    optimizer = optim.SGD(model.parameters(), lr=7)
    damage(model, optimizer)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((OSError, ValueError), match=message):
        mt.load("out", model, optimizer)
    same(model.state_dict(), before)
    assert optimizer.param_groups[0]["lr"] == 7


def test_a_second_save_keeps_the_users_files():
    model = mt.MoE(6, 5, 4)
    optimizer = torch.optim.SGD(model.parameters())
    mt.save("out", model, optimizer)
    Path("out/model_ema.safetensors").write_text("mine")
    mt.save("out", model, optimizer)
    mt.load("out", model, optimizer)
    assert Path("out/model_ema.safetensors").read_text() == "mine"
    Path("out/optimizer/notes").touch()
    with pytest.raises(FileExistsError, match="notes"):
        mt.save("out", model)


def test_numpy_scalars_and_compiled_submodules():
    model, plain = (torch.nn.Sequential(mt.MoE(6, 5, 4)) for _ in range(2))
    model[0] = torch.compile(model[0], backend="eager")
    saved, loaded = (torch.optim.SGD(m.parameters(), np.float64(0.5)) for m in (model, plain))
    mt.save("out", model, saved, extra={"rates": [np.float32(2)]})
    assert mt.load("out", plain, loaded) == {"rates": [2]}
    mt.load("out", model, saved)
    same(list(plain.parameters()), list(model.parameters()))
    with pytest.raises(TypeError, match=r"extra\['a'\]\[1\] is a range"):
        mt.save("out", model, extra={"a": [0, range(3)]})

"""Tests Muon against a float64 reference, and that its owners change no bit."""

import ctypes
import re

import numpy as np
import pytest
import reference
import torch
from compare import close, same
from launch import train_on
from lora_cases import FROM_BASE, adapter_tensors
from mpi_counts import calls_and_bytes
from plain_muon import PlainMuon, update_of
from plain_stack import EXPERTS, encoder
from support import (
    BUILD,
    ODD_MODEL,
    RELEASE,
    metrics,
    moiety,
    random_ids,
    record,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep
from test_plan import (
    BALANCED,
    MIXTRAL,
    MIXTRAL_PARAMETERS,
    assert_traffic_is_as_planned,
    find,
    plan,
)

MUON = {"optimizer.name": "muon", "optimizer.schedule": "constant", "data.shuffle": False}
FROM_START = {"model.config": None, "model.from": "start"}
MOMENTUM = "optimizer/momentum_buffer"
WEIGHTS_AND_OPTIMIZER = 2


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_the_reference_follows_torchs_muon(shape):
    """torch.optim.Muon iterates in bf16, so it only confirms the conventions."""
    torch.manual_seed(0)
    layer = torch.nn.ModuleDict({"up_proj": torch.nn.Linear(*shape).double()})
    model = torch.nn.ModuleDict(
        {"model": torch.nn.ModuleDict({"layers": torch.nn.Sequential(layer)})}
    )
    model.config, ours = None, layer.up_proj.weight
    start, theirs = ours.detach().clone(), torch.nn.Parameter(ours.detach().clone())
    plain = PlainMuon(model, 0.1, weight_decay=2)
    muon = torch.optim.Muon([theirs], 0.1, weight_decay=2, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn_like(start)
        plain.step()
        muon.step()
    close(ours - start, theirs - start, 0.03)
    close(*plain.buffers.values(), muon.state[theirs]["momentum_buffer"], 1e-12)


# The model's changes, the tokens of a sequence, and the run's changes.
# Every model has tall and wide matrices.
CASES = {
    "mixtral": ({}, 19, {}),
    "idle experts": ({"num_local_experts": 24}, 2, {"optimizer.momentum": 0.5}),
    "fp32 sums, no clipping": ({}, 19, {"train.exact": False, "optimizer.clip": 0}),
    "shifted gradients": ({}, 19, {"router.balance_weight": 1e6}),
    **{
        family: ({"family": family}, 19, {})
        for family in ("gpt_oss", "qwen3_next", "qwen3_5_text", "granitemoe", "deepseek_v3")
    },
}


@sweep("case", CASES, quick=["mixtral", "idle experts", "gpt_oss"])
def test_steps_match_float64(case):
    changes, length, settings = CASES[case]
    settings = {"router.balance_weight": 0.02, "optimizer.clip": 0.5, **settings}
    model = reference.load_model(reference.save_model(**changes))
    family = model.config.model_type
    ids = random_ids(400, 40)
    np.save("ids.npy", ids)
    train(MUON | FROM_START | settings, "train.steps=4", f"data.seq_len={length}")

    optimizer = PlainMuon(model, 0.003, settings.get("optimizer.momentum", 0.95))
    has_zero_momentum = False
    for step, line in enumerate(metrics()):
        model.zero_grad()
        rows = reference.sequences(ids, length, range(5 * step, 5 * step + 5))
        loss, _ = reference.accumulate(model, rows, 2, weight=settings["router.balance_weight"])
        norm = torch.nn.utils.clip_grad_norm_(
            model.parameters(), settings["optimizer.clip"] or 1e30
        )
        assert line["loss"] == pytest.approx(loss, abs=1e-4)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step()
        momentum = reference.by_saved_name(optimizer.buffers.items(), family)
        has_zero_momentum |= not all(each.any() for each in momentum.values())
    assert has_zero_momentum == (case == "idle experts")

    close(tensors(stem=MOMENTUM), momentum, 1e-3)
    named = dict(model.named_parameters())
    for moment in ("exp_avg", "exp_avg_sq"):
        states = [(n, optimizer.state[p][moment]) for n, p in named.items() if p in optimizer.state]
        close(tensors(stem=f"optimizer/{moment}"), reference.by_saved_name(states, family), 1e-3)
    start, ours, theirs = (
        tensors("start"),
        tensors(),
        reference.by_saved_name(named.items(), family),
    )
    close(
        {name: ours[name].double() - start[name] for name in momentum},
        {name: theirs[name] - start[name] for name in momentum},
        2e-3,
    )


def first_step(settings, read=tensors):
    """Returns the momentum of one step without decay, and the change of its tensors divided by -lr.
    The direction of a first step is its momentum times 1.95."""
    settings = {**MUON, **settings, "optimizer.lr": 0.5, "optimizer.weight_decay": 0}
    train(settings, "train.steps=0", "output.dir=before")
    train(settings, "train.steps=1")
    before, after, momentum = read("before/latest"), read("out/latest"), tensors(stem=MOMENTUM)
    updates = {name: 2 * (before[name].double() - after[name]) for name in momentum}
    return {name: 1.95 * value.double() for name, value in momentum.items()}, updates


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.15)])
def test_a_classifiers_fused_qkv_is_three_projections(precision, tolerance):
    np.save("images.npy", random_ids(11 * 2 * 9 * 13).astype(np.uint8).reshape(11, 2, 9, 13))
    np.save("labels.npy", np.arange(11) % 7)
    patches = {"in_channels": 2, "kernel_size": 4, "stride": 3, "padding": 1}
    settings = {"model.config": None, "data.train": "images.npy", "data.seq_len": None}
    settings["model.stack"] = [encoder("pre", patch_embedding_config=patches, feed=EXPERTS)]
    directions, updates = first_step({**settings, "train.precision": precision})
    assert any("qkv" in name for name in directions)
    for name, direction in directions.items():
        assert re.search(r"\.(qkv|out|up|down)(\.weight|_proj)$", name)
        matrices = (
            direction.chunk(3) if "qkv" in name else direction.view(-1, *direction.shape[-2:])
        )
        want = torch.cat([update_of(each) for each in matrices]).view(direction.shape)
        assert (updates[name] - want).norm() <= tolerance * want.norm(), name


def test_each_lora_factor_is_orthogonalized_by_itself():
    reference.save_model("base")
    train({**FROM_BASE, "lora.rank": 3, "lora.also_train": ["*norm*"]}, "output.dir=adapter")
    directions, updates = first_step({**FROM_BASE, "model.from": "adapter/latest"}, adapter_tensors)
    # The file has a second copy of the A that w3 shares with w1.
    factors = {name for name in adapter_tensors() if "lora_" in name and "w3.lora_A" not in name}
    assert directions.keys() == factors
    assert all("norm" in name for name in tensors(stem="optimizer/exp_avg"))
    close(updates, {name: update_of(each) for name, each in directions.items()}, 1e-4)


@pytest.mark.parametrize(
    ("frozen", "files"),
    [
        (["*_proj*", "*.experts.*"], ["exp_avg", "exp_avg_sq"]),
        (["*embed*", "lm_head*", "*norm*", "*.gate.*", "*.experts.1.*"], ["momentum_buffer"]),
    ],
)
def test_a_rule_without_tensors_has_no_files(frozen, files):
    settings = {**MUON, "model.freeze": frozen, "optimizer.ema": 0.5}
    train(settings, "output.dir=unbroken")
    train(settings, "train.stop_at=1")
    train(settings)
    assert results() == results("unbroken")
    assert record()["updates"] == 3
    saved = [name for name in record()["checksums"] if name.startswith("optimizer/")]
    assert sorted(saved) == [f"optimizer/{name}.safetensors" for name in files]


def test_the_ema_follows_every_tensor():
    train({**MUON, "optimizer.ema": 0.5, "train.steps": 2, "output.save_every": 1})
    train(MUON, "train.steps=0", "output.dir=start")
    start, first, second = tensors("start/latest"), tensors("out/step-000001"), tensors()
    want = {name: (start[name] + first[name] + 2 * second[name]) / 4 for name in start}
    close(tensors("out/latest/ema"), want, 1e-6)


@pytest.mark.parametrize(("old", "new"), [("adamw", "muon"), ("muon", "adamw"), ("sgd", "muon")])
def test_a_change_of_optimizer_restarts_the_moments(old, new):
    """The data is a single batch, so the position in the data does not matter."""
    np.save("ids.npy", random_ids(5 * 19 + 1))
    train(MUON, f"optimizer={{name: {old}, momentum: {0 if old == 'adamw' else 0.95}}}")
    train(MUON, f"optimizer.name={new}", "model.from=out", "output.dir=new")
    train(MUON, f"optimizer.name={new}", "train.steps=6", "--accept-changes")
    assert (record()["step"], record()["updates"]) == (6, 3)
    for stem in ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq"):
        same(tensors(stem=stem), tensors("new/latest", stem))


def test_a_serialized_copy_resumes_training():
    library, message = ctypes.CDLL(str(BUILD / "libmoiety.so")), ctypes.create_string_buffer(2048)
    runs, trainers, models = ([ctypes.c_void_p() for _ in range(2)] for _ in range(3))
    data, size, byref = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.byref

    def call(name, *arguments):
        assert getattr(library, f"moiety_{name}")(*arguments, message) == 0, message.value

    for run, name in zip(runs, ["out", "continued"], strict=True):
        path = write_run({**MUON, "output.dir": name}, f"{name}.yaml")
        call("run_load", byref(run), path.encode(), None, ctypes.c_size_t(0))
    call("trainer_open", byref(trainers[0]), runs[0], None)
    call("trainer_step", trainers[0])
    call("trainer_collect", byref(models[0]), trainers[0], WEIGHTS_AND_OPTIMIZER, 0)
    call("model_serialize", models[0], byref(data), byref(size))
    call("model_deserialize", byref(models[1]), data, size, 1)
    call("trainer_open_from", byref(trainers[1]), runs[1], models[1], None)
    for trainer, run in zip(trainers, runs, strict=True):
        call("trainer_step", trainer)
        call("trainer_step", trainer)
        library.moiety_trainer_free(trainer)
        library.moiety_run_free(run)
    for model in models:
        library.moiety_model_free(model)
    assert results("continued") == (results()[0], results()[1][1:])


@pytest.mark.slow
def test_tensors_that_need_several_rounds():
    """Each expert matrix has 1.1 million elements and is in two shards, and a round takes 2 million
    for each owner."""
    large = {"hidden_size": 8, "intermediate_size": 140_001, "num_hidden_layers": 4}
    settings = {**MUON, "model.config": {**ODD_MODEL, **large, "num_local_experts": 1}}
    settings["model.config"]["num_experts_per_tok"] = 1
    settings |= {"train.steps": 2, "data.seq_len": 3}
    train(settings, "output.dir=alone", program=RELEASE)
    train_on(4, settings, "parallel={ep: 1, zero: 0}", program=RELEASE)
    assert results() == results("alone")


def test_fp32_sums_resume_exactly_on_their_layout():
    settings = {**MUON, "train.exact": False, "parallel.ep": 1, "parallel.zero": 2}
    train(settings, "output.dir=alone")
    train_on(3, settings, "output.dir=unbroken")
    train_on(3, settings, "train.stop_at=1")
    train_on(3, settings)
    assert results() == results("unbroken")
    close(tensors(), tensors("alone/latest"), 1e-3)


def test_plan_counts_one_moment_the_scratch_and_balanced_owners():
    def layouts(optimizer, ranks):
        options = ["--tflops=1", "--intra-node-bandwidth=1000TB/s", "--ranks-per-node=80"]
        settings = {**MIXTRAL, "optimizer.name": optimizer}
        return plan(settings, f"--ranks={ranks}", *options, program=RELEASE)["layouts"]

    def work(rows, cols):
        return 5 * min(rows, cols) * (2 * rows * cols + min(rows, cols) ** 2)

    expert, attention = work(14336, 4096), 2 * work(4096, 4096) + 2 * work(1024, 4096)
    total = 32 * (24 * expert + attention)
    for ranks, ep in [(1, 1), (80, 8), (80, 1)]:
        muon, adamw = (
            find(layouts(name, ranks), ep=ep, pp=1, zero=1) for name in ("muon", "adamw")
        )
        busiest = (muon["step_seconds"] - adamw["step_seconds"]) * 1e12 / 2
        assert 0.999 * total / ranks < busiest < total / ranks + (expert if ranks > 1 else 1e9)
        matrices = (muon["optimizer"] - 4 * MIXTRAL_PARAMETERS / ranks) / (4 * 14336 * 4096)
        second_moment = 2 * 32000 / 14336 / ranks
        assert 2 < matrices - second_moment < (3 if ranks == 1 else 6)


def test_plan_lists_no_zero_stage_that_muon_does_not_run():
    assert {layout["zero"] for layout in plan(MUON, "--ranks=2")["layouts"]} == {1, 2, 3}
    table = moiety("plan", "run.yaml", "--tflops=1").stdout.splitlines()
    assert [row.split()[4] for row in table[1:3]] == ["false", "true"]


@pytest.mark.slow
def test_planned_traffic_agrees_with_what_mpi_counts():
    settings = {"model.config": {**ODD_MODEL, **BALANCED}, "optimizer.name": "muon"}
    assert_traffic_is_as_planned(settings, {"ep": 1, "pp": 1, "zero": 1, "recompute": False})


@pytest.mark.slow
def test_calls_do_not_grow_with_the_experts():
    few, many = (
        calls_and_bytes(
            5, {**MUON, "model.config": {**ODD_MODEL, "num_local_experts": n}}, {"ep": 1}
        )[0]
        for n in (4, 128)
    )
    assert 0 < many <= few

"""Imports checkpoints that other libraries wrote, and synthetic ones in their layouts."""

import argparse
import copy
import json
import os
from pathlib import Path

import moiety.torch as mt
import pytest
import torch
from compare import close, same
from foreign import (
    colossal,
    colossal_tensor_parallel,
    fastmoe,
    fastmoe_per_expert,
    old_tutel,
    tutel,
    write_colossal_mixtral,
    write_ranks,
)
from moiety.torch._importing import command
from reference import load_model, save_model
from safetensors.torch import load_file
from support import SHARED, assert_same_tensors, digests, tensors

CASES = [
    *("colossal/gated_e4_w2", "fastmoe/fused_e4_w2", "fastmoe/per_expert_e4_w2"),
    *("tutel/ffn_e4_w2", "tutel/ffn_e4_gathered", "tutel/ffn_e4_scattered_w8"),
    *("tutel/ffn_e2_w4_sliced", "tutel/llama_e4_w2", "tutel/llama_e2_w4_sliced"),
]


@pytest.mark.parametrize("name", CASES)
def test_files_written_by_each_library(name):
    folder = SHARED / "cases" / name
    if not folder.exists():
        pytest.skip(f"{folder} is not there")
    case = json.loads((folder / "case.json").read_text())
    files, stored = [folder / f for f in case["files"]], load_file(folder / "case.safetensors")
    gated = case["activation"] == "silu"
    moe = mt.MoE(
        *(case[key] for key in ("model_dim", "hidden", "experts", "k")),
        activation="swiglu" if gated else case["activation"].removesuffix("_erf"),
        bias=not gated,
        router_bias=case["system"] == "fastmoe",
    )
    moe.load_state_dict(mt.import_checkpoint(files, case["key_prefix"]))
    close(moe(stored["x"]), stored["y"])
    for missing in files if len(files) > 1 else ():
        with pytest.raises(ValueError, match="every rank"):
            mt.import_checkpoint([f for f in files if f != missing], case["key_prefix"])


def layer(experts=12, **options):
    return mt.MoE(5, 6, experts, **{"activation": "relu", "bias": True, **options}).state_dict()


GATED = {"activation": "swiglu", "bias": False}


@pytest.mark.parametrize(
    ("library", "options", "ranks"),
    [
        (tutel, {}, 12),
        (tutel, {}, 3),
        (tutel, {"experts": 2}, 6),
        (old_tutel, {}, 12),
        (old_tutel, {}, 2),
        (fastmoe, {}, 4),
        (fastmoe_per_expert, {}, 1),
        (fastmoe_per_expert, {}, 4),
        (colossal, GATED, 3),
        (colossal_tensor_parallel, GATED, 2),
    ],
)
def test_each_layout_and_each_missing_tensor(library, options, ranks):
    w = layer(**options)
    paths = write_ranks(library, w, ranks, prefix="module.ffn.")
    for files, prefix in ((paths, "ffn."), (sorted(paths, reverse=True), "ffn"), ("*.pt", "")):
        same(mt.import_checkpoint(files, prefix), w)

    complete = torch.load(paths[-1])["model"]
    for key in (key for key in complete if "experts" in key):
        torch.save({"model": {k: v for k, v in complete.items() if k != key}}, paths[-1])
        with pytest.raises(ValueError, match=f"{paths[-1]} lacks model.{key}"):
            mt.import_checkpoint(paths, "ffn.")


def test_swin_moe_with_its_separate_master_file():
    w = layer()
    for path in write_ranks(tutel, w, 2, "a.pth.rank{rank}"):
        state = torch.load(path)["model"]
        torch.save(
            {"model": {"ffn.gates.0.wg.weight": state.pop("ffn.gates.0.wg.weight")}}, "a.master"
        )
        torch.save({"model": state}, path)
    same(mt.import_checkpoint("a.*"), w)


def test_megatron_with_tensor_parallelism():
    w = layer()
    for tp in range(2):
        part = {**w, "experts.down_proj_bias": w["experts.down_proj_bias"] / 2}
        for name, axis in (("up_proj", 1), ("up_proj_bias", 1), ("down_proj", 2)):
            part[f"experts.{name}"] = w[f"experts.{name}"].chunk(2, axis)[tp]
        for dp in range(3):
            state = {k: v for k, v in fastmoe(part, 3, dp).items() if not dp or "experts" in k}
            folder = Path(f"mp_rank_{tp:02}" + (f"_dp_rank_{dp:04}" if dp else ""))
            folder.mkdir()
            content = {"args": argparse.Namespace(), "model": {"layers": {"0": state}}}
            torch.save(content, folder / "model_optim_rng.pt")
    same(mt.import_checkpoint("mp_rank_*/*.pt", "layers.0"), w)


class MakesAFolder:
    """Creates the folder "ran" when it is unpickled, which shows that a file's code has run."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_wrong_files_are_explained():
    def assert_refused(message, files, prefix=""):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            mt.import_checkpoint(files, prefix)

    w = layer()
    paths = write_ranks(tutel, w, 4, "{rank}-of-{size}.ckpt")
    same(mt.import_checkpoint("{rank}-of-{size}.ckpt"), w)
    assert_refused("one of 4 files, but 2", paths[:2])
    assert_refused("12 experts, but the files hold 6", [torch.load(path) for path in paths[:2]])
    assert_refused("given twice", [*paths[:3], paths[0]])
    assert_refused("use one of 'model.ffn.'", paths, "mlp.")
    assert_refused("no file matches", "*.pt")
    assert_refused("there is no file", ["0.pt"])
    assert_refused("no files", [])
    assert_refused("has no experts of", {"weight": torch.ones(1)})
    assert_refused(
        "differs between",
        [write_ranks(fastmoe, w, 2)[0], write_ranks(fastmoe, layer(), 2, "b{rank}")[1]],
    )
    assert_refused("12 experts, but the 1 given hold 6", "0.pt")
    for size in (0, 5, 999):
        Path("cut.pt").write_bytes(Path("0.pt").read_bytes()[:size])
        assert_refused("cut.pt is damaged", "cut.pt")
    torch.save({"model": MakesAFolder()}, "code.pt")
    assert_refused("weights_only", "code.pt")
    assert not Path("ran").exists()


def run_import(capsys, *arguments, status=0):
    assert command.run(list(arguments)) == status
    return capsys.readouterr()


@pytest.mark.parametrize("form", ["gathered", "stacked", "named"])
def test_importing_a_colossalai_mixtral(form, capsys):
    files = write_colossal_mixtral(form)
    made = json.loads(run_import(capsys, "colossal", "out", "--json").out)
    assert_same_tensors(tensors("out"), tensors("start"))
    assert made["tensors"] == len(tensors("start"))
    load_model("out")

    before = digests("out")
    assert "not empty" in run_import(capsys, "colossal", "out", status=2).err
    assert digests("out") == before
    files[-1].unlink()
    run_import(capsys, "colossal", "incomplete", status=2)
    Path("colossal/modeling/pytorch_model.bin.index.json").unlink()
    assert "layers.1" in run_import(capsys, "colossal", "incomplete", status=2).err
    assert sorted(os.listdir()) == ["colossal", "out", "start"]


def test_importing_bin_weights(capsys):
    model = load_model(save_model(family="llama", tie_word_embeddings=True)).half()
    Path("start/model.safetensors").unlink()
    assert "no pytorch_model*.bin" in run_import(capsys, "start", "out", status=2).err
    torch.save(model.state_dict(), "start/pytorch_model.bin")
    torch.save(MakesAFolder(), "start/training_args.bin")
    Path("start/tokenizer_config.json").write_text("{}")
    run_import(capsys, "start", "out")
    assert_same_tensors(tensors("out"), model.state_dict())
    same(load_model("out").state_dict(), model.state_dict())
    assert Path("out/tokenizer_config.json").exists()
    Path("start/config.json").unlink()
    assert "no config.json" in run_import(capsys, "start", "other", status=2).err


@pytest.mark.parametrize(
    ("library", "experts", "ranks"), [(tutel, 12, 3), (tutel, 2, 6), (fastmoe, 4, 4)]
)
def test_a_repeated_rank_is_distinguished_from_equal_experts(library, experts, ranks):
    w = layer(experts)
    with pytest.raises(ValueError, match="given twice"):
        mt.import_checkpoint([copy.deepcopy(library(w, ranks, r)) for r in (0, *range(ranks - 1))])
    for name in (name for name in w if "experts" in name):
        w[name][1:] = w[name][0]
    same(mt.import_checkpoint([copy.deepcopy(library(w, ranks, r)) for r in range(ranks)]), w)


def test_one_of_several_gates_must_be_chosen():
    w, second = layer(), torch.randn(12, 5)
    states = [{**tutel(w, 2, rank), "gates.1.wg.weight": second} for rank in range(2)]
    same(mt.import_checkpoint(states, gate=0), w)
    same(mt.import_checkpoint(states, gate=1), {**w, "gate.weight": second})
    for gate in (None, 2):
        with pytest.raises(ValueError, match=r"the gates \[0, 1\]"):
            mt.import_checkpoint(states, gate=gate)


def test_missing_or_repeated_ranks_and_a_missing_bias():
    paths = write_ranks(tutel, layer(), 2) + write_ranks(tutel, layer(), 2, "1{rank}.pt")
    with pytest.raises(ValueError, match="number 1 is missing"):
        mt.import_checkpoint(paths[::2])
    state = tutel(layer(), 2, 0)
    with pytest.raises(ValueError, match="given twice"):
        mt.import_checkpoint([state, state])
    state = tutel(layer(), 1, 0)
    del state["experts.batched_fc2_bias"]
    with pytest.raises(ValueError, match="only one of their two biases"):
        mt.import_checkpoint(state)

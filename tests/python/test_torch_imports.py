"""Other libraries' checkpoints: their own files, and ones that are laid out here by their rules."""

import argparse
import json
import os
import shutil
from pathlib import Path

import moiety.torch as mt
import pytest
import torch
from moiety.torch import _import_command
from plain_moe import close, same
from reference import load_model, save_model
from safetensors.torch import load_file
from support import SHARED, assert_same_tensors, digests, tensors

CASES = [
    *("colossal/gated_e4_w2", "fastmoe/fused_e4_w2", "fastmoe/per_expert_e4_w2"),
    *("tutel/ffn_e4_w2", "tutel/ffn_e4_gathered", "tutel/ffn_e4_scattered_w8"),
    *("tutel/ffn_e2_w4_sliced", "tutel/llama_e4_w2", "tutel/llama_e2_w4_sliced"),
]


@pytest.mark.parametrize("name", CASES)
def test_each_librarys_own_files(name):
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


def tutel(w, ranks, rank):
    experts = len(w["gate.weight"])
    slices = max(ranks // experts, 1)
    padded = torch.nn.functional.pad(w["experts.down_proj_bias"], (0, -5 % slices))
    whole = {"fc1_w": w["experts.up_proj"], "fc2_w": w["experts.down_proj"].mT}
    whole |= {"fc1_bias": w["experts.up_proj_bias"], "fc2_bias": padded}
    mine = {
        k: v.unflatten(1, (slices, -1)).flatten(0, 1).chunk(ranks)[rank] for k, v in whole.items()
    }
    state = {f"experts.batched_{k}": v for k, v in mine.items()}
    return {**state, "gates.0.wg.weight": w["gate.weight"]}


def old_tutel(w, ranks, rank):
    state = {k: v.squeeze(0) for k, v in tutel(w, ranks, rank).items()}
    return {k.replace("batched_", "0.").replace("_w", "_weight"): v for k, v in state.items()}


def fastmoe(w, ranks, rank):
    names = {"htoh4.weight": "up_proj", "h4toh.weight": "down_proj"}
    names |= {"htoh4.bias": "up_proj_bias", "h4toh.bias": "down_proj_bias"}
    state = {f"experts.{k}": w[f"experts.{v}"].chunk(ranks)[rank] for k, v in names.items()}
    return {**state, "gate.gate.weight": w["gate.weight"]}


def fastmoe_per_expert(w, ranks, rank):
    state = fastmoe(w, ranks, rank)
    return {"gate.gate.weight": state.pop("gate.gate.weight")} | {
        key.replace("experts.", f"experts.{j}."): one
        for key, value in state.items()
        for j, one in enumerate(value.split(1))
    }


def colossal(w, ranks, rank, split=(0, 0, 0)):
    gate, up = w["experts.gate_up_proj"].mT.chunk(2, 2)
    whole = {"wi_gate": gate, "wi_up": up, "wo": w["experts.down_proj"].mT}
    state = {
        f"experts.{key}": value.chunk(ranks, axis)[rank]
        for (key, value), axis in zip(whole.items(), split, strict=True)
    }
    return {**state, "gate_weight": w["gate.weight"]} if rank == 0 else state


def colossal_tensor_parallel(w, ranks, rank):
    return colossal(w, ranks, rank, (2, 2, 1))


def write(library, w, ranks, name="{rank}.pt", prefix="ffn."):
    paths = [name.format(rank=rank, size=ranks) for rank in range(ranks)]
    for rank, path in enumerate(paths):
        state = {prefix + key: value.clone() for key, value in library(w, ranks, rank).items()}
        torch.save({"epoch": 3, "model": {**state, "norm.weight": torch.ones(5)}}, path)
    return paths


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
    paths = write(library, w, ranks, prefix="module.ffn.")
    for files, prefix in ((paths, "ffn."), (sorted(paths, reverse=True), "ffn"), ("*.pt", "")):
        same(mt.import_checkpoint(files, prefix), w)

    whole = torch.load(paths[-1])["model"]
    for key in (key for key in whole if "experts" in key):
        torch.save({"model": {k: v for k, v in whole.items() if k != key}}, paths[-1])
        with pytest.raises(ValueError, match=f"{paths[-1]} lacks model.{key}"):
            mt.import_checkpoint(paths, "ffn.")


def test_swin_moe_keeps_the_dense_part_apart():
    w = layer()
    for path in write(tutel, w, 2, "a.pth.rank{rank}"):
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
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_wrong_files_are_explained():
    def refused(saying, files, prefix=""):
        with pytest.raises((ValueError, FileNotFoundError), match=saying):
            mt.import_checkpoint(files, prefix)

    w = layer()
    paths = write(tutel, w, 4, "{rank}-of-{size}.ckpt")
    same(mt.import_checkpoint("{rank}-of-{size}.ckpt"), w)
    refused("one of 4 files, but 2", paths[:2])
    refused("12 experts, but the files hold 6", [torch.load(path) for path in paths[:2]])
    refused("given twice", [*paths[:3], paths[0]])
    refused("use one of 'model.ffn.'", paths, "mlp.")
    refused("no file matches", "*.pt")
    refused("there is no file", ["0.pt"])
    refused("no files", [])
    refused("has no experts of", {"weight": torch.ones(1)})
    refused("differs between", [write(fastmoe, w, 2)[0], write(fastmoe, layer(), 2, "b{rank}")[1]])
    refused("12 experts, but the 1 given hold 6", "0.pt")
    for size in (0, 5, 999):
        Path("cut.pt").write_bytes(Path("0.pt").read_bytes()[:size])
        refused("cut.pt is damaged", "cut.pt")
    torch.save({"model": MakesAFolder()}, "code.pt")
    refused("weights_only", "code.pt")
    assert not Path("ran").exists()


def run_import(capsys, *words, status=0):
    assert _import_command.run(list(words)) == status
    return capsys.readouterr()


def write_colossal_mixtral(form):
    """As each of its writers does, with 2 stages of 2 ranks where it has ranks."""
    state = load_model(save_model(num_local_experts=4)).float().state_dict()
    folder = Path("colossal/modeling")
    folder.mkdir(parents=True)
    shutil.copy("start/config.json", folder)
    ranks, places = 1 if form == "gathered" else 2, {}
    for stage in range(2):
        prefix = f"model.layers.{stage}.mlp."
        w = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        prefix = prefix.replace("mlp", "block_sparse_moe")
        dense = {k: v for k, v in state.items() if ".mlp." not in k and (".1." in k) == stage}
        for rank in range(ranks):
            mine = {prefix + key: value for key, value in colossal(w, ranks, rank).items()}
            if form == "named":
                own = (f"{prefix}experts.{2 * rank}", f"{prefix}experts.{2 * rank + 1}")
                own += () if rank else (f"{prefix}gate",)
                mine = {k: v for k, v in tensors("start").items() if k.startswith(own)}
            mine = {f"module.{k}": v.clone() for k, v in (mine if rank else mine | dense).items()}
            name = f"pytorch_model-stage-{stage + 1:05}-{rank + 1:05}-shard-00001.bin"
            name = name if ranks > 1 else f"pytorch_model-{stage + 1:05}.bin"
            torch.save(mine, folder / name)
            places = dict.fromkeys(mine, name) | places
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return sorted(folder.glob("*.bin"))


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
    run_import(capsys, "colossal", "less", status=2)
    Path("colossal/modeling/pytorch_model.bin.index.json").unlink()
    assert "layers.1" in run_import(capsys, "colossal", "less", status=2).err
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

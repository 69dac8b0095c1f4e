"""Tests `moiety inspect`, `moiety diff` and `moiety convert`."""

import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from launch import train_on
from safetensors.torch import load_file, save_file
from support import (
    FAULTS,
    RELEASE,
    assert_same_tensors,
    digests,
    flip,
    moiety,
    refused,
    results,
    tensors,
    train,
)
from transformers import AutoConfig, AutoModelForCausalLM

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
WITH_EMA = {"optimizer.ema": 0.5, "output.save_every": 2}


def report(*arguments, status=0):
    """Returns the command's JSON output, and checks that it prints text without --json."""
    if arguments[0] != "convert":
        assert moiety(*arguments, status=status).stdout
    return json.loads(moiety(*arguments, "--json", status=status).stdout)


def folder_of(weights, name="in"):
    Path(name).mkdir()
    Path(name, "config.json").write_text('{"model_type": "other"}')
    save_file(weights, f"{name}/model.safetensors")
    return name


def test_inspecting_a_run():
    train(WITH_EMA)
    found = report("inspect", "out")
    model = reference.load_model("out/latest")
    assert (found["kind"], found["path"], found["damage"]) == ("checkpoint", "out/step-000003", [])
    assert found["checkpoints"] == ["step-000002", "step-000003"]
    assert (found["trainer"]["step"], found["parameters"]) == (3, model.num_parameters())
    assert found["checked_files"] == len(digests("out/latest/")) - 1
    sizes = {part["name"]: part["bytes"] for part in found["parts"]}
    assert sizes == dict.fromkeys(
        ["weights", "exp_avg", "exp_avg_sq", "ema"], 4 * model.num_parameters()
    )
    assert report("inspect", "out/latest/ema/")["kind"] == "average"


def test_inspect_lists_every_damaged_file_and_changes_nothing():
    train(WITH_EMA)
    damaged = ["config.json", "ema/model.safetensors", "optimizer/exp_avg.safetensors"]
    for name, at in zip(damaged, [0, 0, -1], strict=True):
        flip(f"out/latest/{name}", at)
    before = digests("out")
    damage = report("inspect", "out", status=1)["damage"]
    assert [message.split()[0] for message in damage] == [
        f"out/step-000003/{name}" for name in damaged
    ]
    assert digests("out") == before
    Path("out/step-000002/trainer.json").write_text("{")
    assert "trainer.json is damaged" in report("inspect", "out/step-000002", status=1)["damage"][0]
    Path("out/step-000002/trainer.json").unlink()
    assert "trainer.json is missing" in report("inspect", "out/step-000002", status=1)["damage"][0]


def test_inspecting_what_moiety_did_not_write():
    reference.save_model(dtype=torch.bfloat16, save={"max_shard_size": "40KB"})
    found = report("inspect", "start")
    (part,) = found["parts"]
    assert (found["kind"], found["experts"], "unusable" in found) == ("model", 5, False)
    assert part["types"] == {"BF16": len(tensors("start"))}
    assert part["files"] == len(list(Path("start").glob("*.safetensors"))) > 1

    folder_of({"a": torch.zeros(2, 3), "b": torch.arange(4)})
    assert "model_type" in report("inspect", "in")["unusable"]
    assert report("inspect", "in/model.safetensors")["parts"][0]["elements"] == 10
    refused("inspect", "in/config.json", saying=["in/config.json", "safetensors"])


def test_diff_reports_the_first_and_the_largest_difference():
    train(WITH_EMA)
    shutil.copytree("out/latest/", "other")
    assert report("diff", "out", "other")["tensors"] == 4 * len(tensors())
    first, worst = "model.layers.1.input_layernorm.weight", "lm_head.weight"
    weights, moments = tensors(), tensors(stem="optimizer/exp_avg")
    weights[first][3] = weights[first][3].nextafter(torch.tensor(9.0))
    moments[worst][200, 7] += 2
    moments[worst][201, 0] -= 1
    save_file(weights, "other/model.safetensors")
    save_file(moments, "other/optimizer/exp_avg.safetensors")
    shutil.rmtree("other/ema")

    found = report("diff", "out", "other", status=1)
    assert (found["same"], found["differing"], found["not_compared"]) == (False, 2, [["ema"], []])
    assert (found["first"]["name"], found["first"]["at"]) == (first, [3])
    assert found["worst"]["name"] == f"optimizer/exp_avg/{worst}"
    assert (found["worst"]["at"], found["worst"]["differing_elements"]) == ([200, 7], 2)
    assert found["worst"]["largest_difference"] == pytest.approx(2)


ONE = torch.ones(2)
PAIRS = {
    "another dtype": (ONE, ONE.bfloat16(), None),
    "both NaN": (ONE * torch.nan, -(ONE * torch.nan).half(), None),
    "no elements": (torch.zeros(0, 3), torch.zeros(0, 3), None),
    "one NaN": (ONE, ONE * torch.nan, "values"),
    "signed zero": (ONE * 0, ONE * -0.0, "values"),
    "below fp32 precision": (ONE, ONE.double() + 1e-12, "values"),
    "a scalar": (torch.tensor(1.0), torch.tensor(2.0), "values"),
    "in a later chunk": (torch.zeros(200_001), torch.eye(1, 200_001)[0].flip(0).half(), "values"),
    "shape": (ONE, ONE[None], "shape"),
    "integers": (torch.arange(2), torch.arange(1, 3), "bytes"),
    "integer and float": (ONE.int(), ONE, "type"),
    "only in the first": (ONE, None, "missing"),
    "only in the second": (None, ONE, "missing"),
}


@pytest.mark.parametrize("case", PAIRS)
def test_what_counts_as_a_difference(case):
    *pair, how = PAIRS[case]
    for name, value in zip("ab", pair, strict=True):
        save_file({"same": torch.ones(1)} | ({} if value is None else {"x": value}), name)
    first = report("diff", "a", "b", status=int(bool(how)))["first"]
    assert (first and first["differs_in"]) == how


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_every_rounding_matches_pytorch(name):
    """Converts all values of the dtype, the ties between them, and each tie's fp32 neighbors."""
    exact = torch.arange(-(2**15), 2**15).short().view(TYPES[name]).double()
    finite = exact[exact.isfinite()].sort().values
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    near = [ties.nextafter(torch.tensor(towards)) for towards in (-torch.inf, torch.inf)]
    values = torch.cat([exact.float(), ties, *near, torch.tensor([1e-45, -1e-30])]).repeat(5)
    moiety("convert", folder_of({"x": values}), "out", "--dtype", name)
    got, want = tensors("out")["x"], values.to(TYPES[name])
    assert got.isnan().equal(want.isnan())
    assert got.view(torch.int16)[~want.isnan()].equal(want.view(torch.int16)[~want.isnan()])


def test_a_number_too_large_for_the_dtype_is_refused():
    folder_of({"fits": torch.tensor([65519.0]), "large": torch.tensor([1.0, 65520.0])})
    refused("convert", "in", "out", "--dtype=fp16", saying=["large holds 65520", "bf16"])
    assert [path.name for path in Path().iterdir()] == ["in"]


@pytest.mark.parametrize("name", TYPES)
def test_converted_weights_open_in_transformers_and_in_moiety(name):
    train(WITH_EMA, "data.tokenizer=bytes")
    made = report(
        "convert", "out", "deep/er/", f"--dtype={name}", "--shard-size=50kB", "--weights-only"
    )
    files = sorted(Path("deep/er").glob("*.safetensors"))
    assert made == {
        "path": "deep/er",
        "parts": ["weights"],
        "bytes": sum(f.stat().st_size for f in files),
    }
    assert len(files) > 2
    assert all(file.stat().st_size <= 50_000 for file in files)
    others = {
        "config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert digests("deep/er").keys() - {file.name for file in files} == others

    want = {key: value.to(TYPES[name]) for key, value in tensors().items()}
    model = AutoModelForCausalLM.from_pretrained("deep/er", dtype="auto")
    assert_same_tensors(reference.by_saved_name(model.named_parameters()), want)
    moiety("eval", "deep/er", "--data=ids.npy")
    assert report("diff", "out", "deep/er", status=int(name != "fp32"))["not_compared"][1] == []


def test_a_config_may_hold_nan_infinity_and_huge_integers():
    reference.save_model()
    nonstandard = {"bounds": [-float("inf"), float("inf")], "longest": int(1e30)}
    config = Path("start/config.json")
    config.write_text(
        json.dumps({**json.loads(config.read_text()), **nonstandard, "no": float("nan")})
    )
    assert "unusable" not in report("inspect", "start")
    moiety("convert", "start", "bf16-model", "--dtype=bf16")
    again = AutoConfig.from_pretrained("bf16-model")
    assert {key: getattr(again, key) for key in nonstandard} == nonstandard
    assert np.isnan(again.no)


def test_a_resharded_checkpoint_resumes_with_the_same_bits():
    train(WITH_EMA, "output.dir=unbroken")
    train(WITH_EMA, "output.dir=first", "train.stop_at=2")
    moiety("convert", "first", "out/step-000002", "--shard-size=1")
    assert len(list(Path("out/step-000002/ema").glob("*.safetensors"))) == len(
        tensors("first/latest")
    )
    moiety("convert", "out/step-000002", "back")
    assert digests("back") == digests("first/step-000002")
    assert "resuming" in train_on(3, WITH_EMA).stderr
    assert results()[0] == results("unbroken")[0]


def test_bf16_weights_keep_their_moments_and_resume():
    train(WITH_EMA, "output.dir=first", "train.stop_at=2")
    assert "--weights-only" in moiety("convert", "first", "out/step-000002", "--dtype=bf16").stderr
    types = [list(part["types"]) for part in report("inspect", "out/step-000002")["parts"]]
    assert types == [["BF16"], ["F32"], ["F32"], ["BF16"]]
    assert "rounded to a narrower type" in train_on(3, WITH_EMA).stderr
    assert report("inspect", "out")["trainer"]["step"] == 3


def test_any_familys_tensors_and_files_are_copied():
    weights = {
        "odd": torch.rand(3),
        "ids": torch.arange(3).int(),
        "mask": torch.ones(3).bool(),
        "none": torch.zeros(0),
        "wide": torch.rand(5).double(),
    }
    folder_of(weights)
    for name in ("README.md", "pytorch_model.bin"):
        Path("in", name).write_bytes(np.random.default_rng(0).bytes(100_000))
    Path("out").mkdir()
    moiety("convert", "in", "out", "--dtype=fp16")
    want = {k: v.half() if v.is_floating_point() else v for k, v in weights.items()}
    assert_same_tensors(load_file("out/model.safetensors"), want)
    assert digests("out").keys() == {"config.json", "model.safetensors", "README.md"}
    assert digests("out")["README.md"] == digests("in")["README.md"]


@pytest.mark.parametrize("target", ["out", "out/latest", "out/latest/inside", "ids.npy", ".", ""])
def test_convert_overwrites_nothing(target):
    train()
    before = digests(".")
    refused("convert", "out", target, saying=[target])
    assert digests(".") == before


def test_convert_refuses_to_copy_a_damaged_file():
    train()
    flip("out/latest/optimizer/exp_avg.safetensors", -1)
    refused("convert", "out", "new", saying=["exp_avg.safetensors is damaged", "--weights-only"])
    moiety("convert", "out", "new", "--weights-only")


@pytest.mark.parametrize("kills", [False, True])
def test_a_conversion_that_is_interrupted_leaves_no_folder_and_can_be_repeated(kills):
    train()
    fault = {"LD_PRELOAD": str(FAULTS), "FAULT_UNDER": "optimizer/", "FAULT_AT": "3"}
    fault |= {"FAULT_KILLS": "1"} if kills else {}
    before = set(Path().iterdir())
    moiety(
        "convert", "out", "new", program=RELEASE, env=fault, status=-signal.SIGKILL if kills else 1
    )
    assert not Path("new").exists()
    moiety("convert", "out", "new")
    assert set(Path().iterdir()) - before == {Path("new")}


def test_the_tools_stream_a_tensor_that_exceeds_the_memory_limit():
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (64 << 20, 64 << 20))

    folder_of({"x": torch.zeros(50_000_000)})
    for command in ("inspect in", "convert in out --dtype=bf16", "diff in out"):
        moiety(*command.split(), program=RELEASE, preexec_fn=limit_memory)
    for folder in ("in", "out"):
        shutil.rmtree(folder)

"""Tests that frozen tensors are saved in their own dtype and hard-linked between checkpoints."""

import json
import os
import shutil
import signal
from fnmatch import fnmatchcase
from pathlib import Path

import moiety as package
import pytest
import reference
import torch
from compare import same
from launch import error_message_of, train_on
from safetensors.torch import load_file, save_file
from support import (
    FAULTS,
    RELEASE,
    assert_same_tensors,
    checkpoints,
    digests,
    flip,
    moiety,
    record,
    results,
    tensors,
    train,
    write_run,
)

GLOBS = ["*experts*", "*embed*", "*norm*"]
SETTINGS = {
    "model.config": None,
    "model.from": "start",
    "model.freeze": GLOBS,
    "train.steps": 4,
    "optimizer.ema": 0.5,
    "output.save_every": 1,
    "output.keep": 0,
}
FROZEN_FILE = "model-00001-of-00002.safetensors"


@pytest.fixture(autouse=True)
def bf16_model(in_empty_folder):
    reference.save_model(dtype=torch.bfloat16)


def matching(weights, globs=GLOBS):
    return {k: v for k, v in weights.items() if any(fnmatchcase(k, glob) for glob in globs)}


def inode(step, name=FROZEN_FILE):
    return Path(f"out/step-{step:06}", name).stat().st_ino


def assert_equals_an_unbroken_run():
    train(SETTINGS, "output.dir=unbroken", program=RELEASE)
    assert results() == results("unbroken")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_frozen_tensors_keep_their_dtype_and_transformers_loads_them(dtype):
    reference.save_model(dtype=dtype)
    train(SETTINGS, "train.stop_at=2")
    frozen = matching(tensors("start"))
    for folder in ("out/latest", "out/latest/ema"):
        assert_same_tensors(load_file(f"{folder}/{FROZEN_FILE}"), frozen)
        saved = tensors(folder)
        assert {value.dtype for name, value in saved.items() if name not in frozen} == {
            torch.float32
        }
        same(reference.by_saved_name(reference.load_model(folder).named_parameters()), saved)


def test_frozen_tensors_of_mixed_dtypes_are_aligned():
    """The embedding has an odd number of 2-byte elements, and precedes fp32 tensors."""
    weights = tensors(reference.save_model(hidden_size=39))
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].half()
    save_file(weights, "start/model.safetensors", {"format": "pt"})
    train(SETTINGS, "train.stop_at=1")
    data = Path("out/latest", FROZEN_FILE).read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    assert {t["data_offsets"][0] % 4 for t in header.values() if t.get("dtype") == "F32"} == {0}
    assert_same_tensors(matching(tensors()), matching(weights))


@pytest.mark.parametrize("async_save", [False, True])
def test_checkpoints_share_one_inode_across_a_resume(async_save):
    settings = {**SETTINGS, "output.async_save": async_save}
    train(settings, "train.stop_at=2")
    train(settings)
    assert len({inode(step) for step in (1, 2, 3, 4)}) == 1
    assert {inode(step, f"ema/{FROZEN_FILE}") for step in (2, 3, 4)} == {inode(1)}
    assert len({inode(step, "model-00002-of-00002.safetensors") for step in (1, 2, 3, 4)}) == 4
    assert_equals_an_unbroken_run()


def test_pruning_leaves_the_last_checkpoint_complete():
    train(SETTINGS, "output.keep=1")
    assert checkpoints() == ["step-000004"]
    assert not list(Path("out").glob("pruned-*"))
    assert Path("out/latest", FROZEN_FILE).stat().st_nlink == 2  # the weights and the EMA
    assert "all match" in moiety("inspect", "out").stdout
    assert_equals_an_unbroken_run()


@pytest.mark.parametrize("async_save", [False, True])
def test_without_hard_links_every_checkpoint_gets_a_copy(async_save):
    no_links = {"LD_PRELOAD": str(FAULTS), "FAULT_NO_HARD_LINKS": "1"}
    train(SETTINGS, f"output.async_save={json.dumps(async_save)}", program=RELEASE, env=no_links)
    assert len({inode(step) for step in (1, 2, 3, 4)}) == 4
    assert_equals_an_unbroken_run()


@pytest.mark.slow
@pytest.mark.parametrize("kills", [False, True], ids=["fails", "is killed"])
def test_a_fault_in_each_io_call_of_a_linking_save(kills):
    settings = {**SETTINGS, "train.steps": 2, "output.keep": 1}
    train(settings, "output.dir=unbroken", program=RELEASE)
    train(settings, "output.dir=first", "train.stop_at=1", program=RELEASE)
    faults = {"LD_PRELOAD": str(FAULTS), "FAULT_UNDER": "out/"}
    faults |= {"FAULT_KILLS": "1"} if kills else {}
    shutil.copytree("first", "out", symlinks=True)
    train(settings, program=RELEASE, env={**faults, "FAULT_LOG": "log"})
    calls = [line.split()[:2] for line in Path("log").read_text().splitlines()]
    assert [call for call, _ in calls].count("hardlink") == 2
    for number, (call, path) in enumerate(calls, 1):
        shutil.rmtree("out")
        shutil.copytree("first", "out", symlinks=True)
        falls_back_to_writing = call == "hardlink" or path == f"out/step-000001/{FROZEN_FILE}"
        if (
            not kills
            and not falls_back_to_writing
            and (call == "mkdir" or ".safetensors" not in path)
        ):
            continue  # test_crashes.py covers the calls that every save makes
        status = -signal.SIGKILL if kills else 0 if falls_back_to_writing else 1
        train(settings, program=RELEASE, env={**faults, "FAULT_AT": str(number)}, status=status)
        assert "damaged" not in train(settings, program=RELEASE).stderr
        assert results() == results("unbroken")


CHANGES = {
    "a bit in the data": lambda path: flip(path, -1),
    "a bit in the header": lambda path: flip(path, 20),
    "truncated": lambda path: os.truncate(path, 1000),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_while_the_job_runs_is_reported_and_written_again(change, caplog):
    run = write_run({**SETTINGS, "output.async_save": False})
    with package.Trainer(run) as trainer:
        for step in (1, 2, 3, 4):
            trainer.step()
            if step == 2:
                CHANGES[change](f"out/step-000002/{FROZEN_FILE}")
    reports = [
        note for note in caplog.messages if f"out/step-000002/{FROZEN_FILE} is damaged" in note
    ]
    assert len(reports) == (change != "deleted")
    assert inode(1) != inode(3) == inode(4)
    assert_equals_an_unbroken_run()


def test_damage_to_a_shared_file_stops_a_resume_until_the_documented_repair():
    train(SETTINGS, "train.stop_at=3")
    flip(f"out/step-000001/{FROZEN_FILE}", -1)
    before = digests("out")
    assert "the file has 5 hard links" in error_message_of(train(SETTINGS, status=2))
    assert digests("out") == before

    train(SETTINGS, "output.dir=repair", "train.stop_at=1")
    shutil.copyfile(f"repair/latest/{FROZEN_FILE}", f"out/latest/{FROZEN_FILE}")
    for name in checkpoints():
        assert "all match" in moiety("inspect", f"out/{name}").stdout
    assert "resuming from out/step-000003" in train(SETTINGS).stderr
    assert_equals_an_unbroken_run()


def test_a_replaced_file_damages_only_its_own_checkpoint():
    train(SETTINGS, "train.stop_at=3")
    path = Path("out/step-000003", FROZEN_FILE)
    edited = {name: 2 * value for name, value in load_file(path).items()}
    path.unlink()
    save_file(edited, path)
    assert "resuming from out/step-000002" in train(SETTINGS).stderr
    assert inode(4) == inode(1)
    assert_equals_an_unbroken_run()


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_links_and_bits_survive_changes_of_layout(family):
    reference.save_model(dtype=torch.bfloat16, family=family)
    settings = {**SETTINGS, "model.freeze": ["*embed*", "*norm*", "*.1.block_sparse_moe.*"]}
    train(settings, "output.dir=unbroken", program=RELEASE)
    train_on(3, settings, "parallel={ep: 3, zero: 3}", "train.stop_at=2", mpi="mpich")
    shutil.rmtree("start")
    train_on(4, settings, "parallel={pp: 2, zero: 3}", mpi="mpich")
    assert len({inode(step) for step in (1, 2, 3, 4)}) == 1
    for name in checkpoints():
        assert digests(f"out/{name}") == digests(f"unbroken/{name}")


def test_a_checkpoint_with_fp32_frozen_tensors_in_one_file_resumes():
    """Earlier releases saved every checkpoint in that form."""
    train(SETTINGS, "output.dir=unbroken", program=RELEASE)
    moiety("convert", "unbroken/step-000002", "out/step-000002", "--dtype=fp32")
    assert Path("out/step-000002/model.safetensors").exists()
    assert "resuming from out/step-000002\n" in train(SETTINGS).stderr
    assert {value.dtype for value in tensors().values()} == {torch.float32}
    assert inode(3) == inode(4)
    moiety("diff", "out", "unbroken")


@pytest.mark.parametrize("globs", [[], ["*embed*"], ["*_proj*"], [*GLOBS, "*_proj*"]], ids=str)
def test_changing_the_frozen_tensors_on_resume_loses_no_value(globs):
    train(SETTINGS, "train.stop_at=2")
    before = tensors()
    done = train({**SETTINGS, "model.freeze": globs}, "--accept-changes")
    assert "rounded" not in done.stderr
    assert record()["step"] == 4
    for folder in ("out/latest", "out/latest/ema"):
        saved = tensors(folder)
        frozen = matching(saved, globs)
        assert_same_tensors(frozen, matching(before, globs))
        assert all(saved[name].dtype == torch.float32 for name in saved.keys() - frozen.keys())
    assert not globs or inode(2) != inode(3) == inode(4)


def test_inspect_diff_and_convert_handle_mixed_dtypes():
    train(SETTINGS, "output.dir=unbroken", program=RELEASE)
    second = "unbroken/step-000002"
    weights = tensors(second)
    frozen = len(matching(weights))
    found = json.loads(moiety("inspect", second, "--json").stdout)
    assert found["parts"][0]["types"] == {"BF16": frozen, "F32": len(weights) - frozen}
    found = json.loads(moiety("diff", "start", second, "--json", status=1).stdout)
    assert found["differing"] == len(weights) - frozen

    moiety("convert", second, "out/step-000002")
    assert_same_tensors(tensors("out/step-000002"), weights)
    train(SETTINGS)
    assert results()[0] == results("unbroken")[0]

"""Tests the checkpoint format against its specification and against what earlier releases wrote.

Nothing in tests/formats may ever change: each folder is a run that a release saved."""

import ctypes
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from launch import launch
from support import (
    BUILD,
    ROOT,
    SANITIZED,
    digests,
    metrics,
    moiety,
    record,
    results,
    tensors,
    train,
    write_records,
)

STORED = sorted((ROOT / "tests" / "formats").glob("[0-9]*"))


def xxh3(data, seed=0):
    function = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
    function.restype = ctypes.c_uint64
    return function(data, ctypes.c_size_t(len(data)), ctypes.c_uint64(seed))


def block_sum(data, seed=0):
    """Returns the sum of block hashes that docs/checkpoint-format.md defines."""
    return sum(xxh3(data[at : at + 4096], seed + at // 4096) for at in range(0, len(data), 4096))


def checksum(data):
    return f"{block_sum(data) % 2**64:016x}"


def edit_trainer_json(folder, **changes):
    """Edits trainer.json and updates its checksum."""
    text = json.dumps({**record(folder), **changes, "own_checksum": "0" * 16})
    Path(folder, "trainer.json").write_text(text.replace("0" * 16, checksum(text.encode()), 1))


def test_trainer_json_is_as_specified():
    train({"optimizer.ema": 0.5, "data.tokenizer": "bytes"}, "model.config.vocab_size=20011")
    folder, saved = Path("out/latest/"), record()
    contents = {name: (folder / name).read_bytes() for name in digests(folder)}
    own = contents.pop("trainer.json")
    assert saved["own_checksum"] == checksum(
        own.replace(saved["own_checksum"].encode(), b"0" * 16, 1)
    )
    assert saved["checksums"] == {
        k: {"bytes": len(v), "sum": checksum(v)} for k, v in contents.items()
    }
    specification = (ROOT / "docs" / "checkpoint-format.md").read_text()
    assert [key for key in saved if f"| `{key}` |" not in specification] == []


def polynomial(values):
    prime, base = 2**61 - 1, 0x1E3779B97F4A7C15
    return sum(int(value) % 2**32 * pow(base, i, prime) for i, value in enumerate(values)) % prime


PAIRS = [("a question", "yes"), ("", "no prompt"), ("x" * 30, "no target"), ("q", "a" * 40)]


def train_on_pairs(*overrides):
    write_records("pairs.jsonl", [{"prompt": a, "completion": b} for a, b in PAIRS])
    return train({"data.train": ["ids.npy", "pairs.jsonl"]}, *overrides)


def test_the_fingerprint_of_examples_is_as_specified():
    train_on_pairs()
    ids = [i for a, b in PAIRS for i in [*(~byte for byte in a.encode()), *b.encode()]]
    starts = [i == 0 for a, b in PAIRS for i in range(len(a + b))]
    both = xxh3(np.array([polynomial(ids), polynomial(starts)], "<u8").tobytes())
    assert record()["settings"]["data.train"].endswith(f"; 3 examples, checksum {both:016x}")


def test_unchanged_data_is_recognized_by_its_fingerprint_of_data_version_3():
    train_on_pairs("output.dir=expected")
    train_on_pairs("train.stop_at=1")
    stream = xxh3(np.load("ids.npy").astype("<i4").tobytes())
    ids = xxh3(np.array(list("".join(a + b for a, b in PAIRS).encode()), "<i4").tobytes())
    examples = xxh3(np.array([[0, 13, 10], [13, 9, 0], [61, 41, 1]], "<i8").tobytes(), ids)
    for checksum in (examples ^ 1, examples):
        old = f"2000 tokens, checksum {stream:016x}; 3 examples, checksum {checksum:016x}"
        settings = {**record()["settings"], "data.train": old}
        edit_trainer_json("out/latest", data_version=3, settings=settings)
        moiety("train", "run.yaml", "train.stop_at=0", status=0 if checksum == examples else 2)
    assert results() == results("expected")


def test_the_fingerprints_are_as_specified():
    reference.save_model(dtype=torch.bfloat16)
    tokenizer = json.dumps({"model": {"vocab": {"a": 0}}}).encode()
    Path("start/tokenizer.json").write_bytes(tokenizer)
    train({"model.config": None, "model.from": "start"})
    weights = sum(
        block_sum(value.float().numpy().tobytes(), xxh3(name.encode()))
        for name, value in tensors("start").items()
    )
    ids = polynomial(np.load("ids.npy"))
    settings = record()["settings"]
    assert settings["model.from"] == f"{weights % 2**64:016x}"
    assert settings["data.train"] == f"2000 tokens, checksum {ids:016x}"
    assert settings["data.tokenizer"] == f"{xxh3(tokenizer):016x}"


def test_another_numerics_version_resumes_and_says_so():
    train({}, "train.stop_at=1")
    edit_trainer_json("out/latest", numerics_version=0)
    assert "rounds differently" in train().stderr


def test_a_removed_setting_that_had_one_value_does_not_prevent_resuming():
    train({}, "train.stop_at=1")
    edit_trainer_json("out/latest", settings={**record()["settings"], "router.gate": "linear"})
    assert "resuming" in train().stderr


def test_trainer_json_cannot_point_outside_its_folder():
    train()
    edit_trainer_json("out/latest", checksums={"../../ids.npy": {"bytes": 0, "sum": ""}})
    assert "has a path outside the folder" in moiety("inspect", "out", status=1).stdout


@pytest.mark.parametrize(("ranks", "step"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_resumes(stored, ranks, step):
    """In format 1, the checkpoint of step 1 is sharded, and that of step 2 is not."""
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    if step == 1:
        shutil.rmtree("out/step-000002")
    resumed = record(f"out/step-00000{step}")
    assert "all match" in moiety("inspect", f"out/step-00000{step}").stdout
    command = [SANITIZED, "train", "run.yaml"]
    done = launch("openmpi", "-n", ranks, *command) if ranks > 1 else launch(None, *command)
    assert f"resuming from out/step-00000{step}" in done.stderr

    ending = json.loads(Path("ending.json").read_text())
    for line, want in zip(metrics(), ending["metrics"], strict=True):
        assert {key: line[key] for key in want} == pytest.approx(want, rel=1e-5)
    if record()["numerics_version"] == resumed["numerics_version"]:
        assert ending["sha256"].items() <= digests("out/latest/").items()


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_serialized_model_deserializes(stored):
    library, model = ctypes.CDLL(str(BUILD / "libmoiety.so")), ctypes.c_void_p()
    data, message = (stored / "serialised.bin").read_bytes(), ctypes.create_string_buffer(2048)
    size = ctypes.c_size_t(len(data))
    assert library.moiety_model_deserialize(ctypes.byref(model), data, size, 1, message) == 0, (
        message.value
    )
    weights = "adapter_model" if (stored / "base").exists() else "model"
    stems = {"": weights, "ema/": f"ema/{weights}", "optimizer/exp_avg/": "optimizer/exp_avg"}
    for prefix, stem in stems.items():
        for name, want in tensors(stored / "out/step-000002", stem).items():
            if "w3.lora_A" in name:  # It is a second copy of the A that it shares with w1.
                continue
            if "vision" in name:  # It is carried, and no weight of the model.
                continue
            got = torch.empty_like(want)
            pointer, capacity = ctypes.c_void_p(got.data_ptr()), ctypes.c_size_t(got.numel())
            assert (
                library.moiety_model_tensor(model, (prefix + name).encode(), pointer, capacity)
                == got.numel()
            )
            assert got.equal(want)
    library.moiety_model_free(model)

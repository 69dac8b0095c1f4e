"""The checkpoint format, held to its specification and to what earlier releases wrote.

Nothing in tests/formats may ever change: each is a run as a release of that format saved it."""

import ctypes
import json
import shutil
from pathlib import Path

import pytest
import torch
from launch import launch
from support import BUILD, ROOT, SANITIZED, digests, metrics, moiety, record, tensors, train

STORED = sorted((ROOT / "tests" / "formats").iterdir())


def checksum(data):
    """As docs/checkpoint-format.md defines it."""
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
    xxh3.argtypes, xxh3.restype = (
        [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64],
        ctypes.c_uint64,
    )
    blocks = [data[at : at + 4096] for at in range(0, len(data), 4096)]
    return f"{sum(xxh3(block, len(block), n) for n, block in enumerate(blocks)) % 2**64:016x}"


def seal(folder, **changes):
    text = json.dumps({**record(folder), **changes, "own_checksum": "0" * 16})
    Path(folder, "trainer.json").write_text(text.replace("0" * 16, checksum(text.encode()), 1))


def test_the_record_is_as_specified():
    train({"optimizer.ema": 0.5, "data.tokenizer": "bytes"}, "model.config.vocab_size=20011")
    folder, saved = Path("out/latest/"), record()
    contents = {name: (folder / name).read_bytes() for name in digests(folder)}
    own = contents.pop("trainer.json")
    assert saved["own_checksum"] == checksum(own.replace(saved["own_checksum"].encode(), b"0" * 16, 1))
    assert saved["checksums"] == {
        k: {"bytes": len(v), "sum": checksum(v)} for k, v in contents.items()
    }
    specification = (ROOT / "docs" / "checkpoint-format.md").read_text()
    assert [key for key in saved if f"| `{key}` |" not in specification] == []


def test_another_numerics_version_resumes_and_says_so():
    train({}, "train.stop_at=1")
    seal("out/latest", numerics_version=0)
    assert "rounds differently" in train().stderr


def test_a_record_cannot_point_outside_its_folder():
    train()
    seal("out/latest", checksums={"../../ids.npy": {"bytes": 0, "sum": ""}})
    assert "list of files is impossible" in moiety("inspect", "out", status=1).stdout


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_resumes(stored, ranks):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    then = record("out/step-000002")
    assert "all match" in moiety("inspect", "out/step-000002").stdout
    command = [SANITIZED, "train", "run.yaml"]
    done = launch("openmpi", "-n", ranks, *command) if ranks > 1 else launch(None, *command)
    assert "resuming from out/step-000002" in done.stderr

    ending = json.loads(Path("ending.json").read_text())
    for line, want in zip(metrics(), ending["metrics"], strict=True):
        assert {key: line[key] for key in want} == pytest.approx(want, rel=1e-5)
    if record()["numerics_version"] == then["numerics_version"]:
        assert ending["sha256"].items() <= digests("out/latest/").items()


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_stored_bytes_become_a_model(stored):
    library, model = ctypes.CDLL(str(BUILD / "libmoiety.so")), ctypes.c_void_p()
    data, message = (stored / "serialised.bin").read_bytes(), ctypes.create_string_buffer(2048)
    size = ctypes.c_size_t(len(data))
    assert library.moiety_model_deserialise(ctypes.byref(model), data, size, 1, message) == 0, (
        message.value
    )
    for prefix, stem in [
        ("", "model"),
        ("ema/", "ema/model"),
        ("optimizer/exp_avg/", "optimizer/exp_avg"),
    ]:
        for name, want in tensors(stored / "out/step-000002", stem).items():
            got = torch.empty_like(want)
            place, room = ctypes.c_void_p(got.data_ptr()), ctypes.c_size_t(got.numel())
            assert (
                library.moiety_model_tensor(model, (prefix + name).encode(), place, room)
                == got.numel()
            )
            assert got.equal(want)
    library.moiety_model_free(model)

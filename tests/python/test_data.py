"""Tests reading text and token files, and the order of their training sequences."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    ODD_MODEL,
    RELEASE,
    metrics,
    moiety,
    random_ids,
    refused,
    results,
    train,
    write_run,
)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", ">u2", "i4", ">i4", "u4", "u8"])
def test_ids_of_any_integer_type(dtype):
    train()
    np.save("typed.npy", np.load("ids.npy").astype(dtype)[None])
    train({"data.train": "typed.npy", "output.dir": "typed"})
    assert results("typed") == results()


def test_text_is_read_as_bytes_and_files_are_concatenated_in_bytewise_order():
    train({"data.tokenizer": "bytes"})
    raw = np.load("ids.npy").astype(np.uint8).tobytes()
    for name, piece in {
        "B é.txt": raw[:7],
        "a.txt": b"",
        "b10.txt": raw[7:900],
        "b9.txt": raw[900:],
    }.items():
        Path(name).write_bytes(piece)
    train({"data.tokenizer": "bytes"}, "data.train=*.txt", "output.dir=glob")
    assert results("glob") == results()

    np.save("tail.npy", np.load("ids.npy")[900:])
    train(
        {"data.train": ["B é.txt", "b1*", "tail.npy"], "output.dir": "list"}, "data.tokenizer=bytes"
    )
    assert results("list") == results()


def test_each_epoch_uses_every_sequence_once_in_a_new_order():
    """With a learning rate of zero, a step's loss identifies its sequence."""
    np.save("ids.npy", random_ids(19 * 12 + 5))
    settings = {"optimizer.lr": 0, "train.global_batch": 1, "train.steps": 24}
    train(settings, "data.shuffle=false", "output.dir=unshuffled")
    train(settings)
    unshuffled, shuffled = ([line["loss"] for line in metrics(f)] for f in ("unshuffled", "out"))
    assert len(set(unshuffled)) == 12
    assert unshuffled[:12] == unshuffled[12:]
    assert sorted(shuffled[:12]) == sorted(shuffled[12:]) == sorted(unshuffled[:12])
    assert len({tuple(unshuffled[:12]), tuple(shuffled[:12]), tuple(shuffled[12:])}) == 3


def with_id(value, dtype=np.int64):
    ids = random_ids(5000).astype(dtype)
    ids[4321] = value
    return ids


BAD_ARRAYS = {
    "too large": (with_id(259), ["id 259", "index 4321", "vocab"]),
    "negative": (with_id(-100, np.int16), ["id -100", "index 4321"]),
    "wraps to a valid id": (with_id(2**32 + 5), ["id 4294967301"]),
    "floats": (np.zeros(100), ["<f8", "astype"]),
    "two axes": (np.zeros((10, 20), int), ["(10, 20)", "reshape"]),
    "too few": (random_ids(19), ["too little data", "19", "20", "data.seq_len"]),
    "none": (np.zeros(0, int), ["too little data"]),
}


@pytest.mark.parametrize("case", BAD_ARRAYS)
def test_bad_ids_are_refused(case):
    array, message = BAD_ARRAYS[case]
    np.save("bad.npy", array)
    refused("train", write_run({"data.train": "bad.npy"}), saying=["bad.npy", *message])
    assert not Path("out").exists()


@pytest.mark.parametrize("size", [0, 9, 50, -1])
def test_a_truncated_array_is_refused(size):
    write_run({"data.valid": "cut.npy"})
    Path("cut.npy").write_bytes(Path("ids.npy").read_bytes()[:size])
    refused("train", "run.yaml", saying=["data.valid", "cut.npy", "truncated"])


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "int64"])
def test_raw_ids_of_a_stated_type(dtype):
    train()
    np.load("ids.npy").astype(dtype).tofile("ids.BIN")
    train({"data.train": "ids.BIN", "data.dtype": dtype, "output.dir": "raw"})
    assert results("raw") == results()
    raw = moiety("eval", "out", "--data", "ids.BIN", "--dtype", dtype)
    assert raw.stdout == moiety("eval", "out", "--data", "ids.npy").stdout


def test_raw_ids_of_no_type_or_the_wrong_one_are_refused():
    train()
    random_ids(1001).astype("uint16").tofile("ids.bin")
    write_run({"data.train": "ids.bin", "output.dir": "raw"})
    refused("train", "run.yaml", saying=["ids.bin", "data.dtype"])
    refused("train", "run.yaml", "data.dtype=int32", saying=["ids.bin", "2002 bytes"])
    refused("eval", "out", "--data", "ids.bin", saying=["ids.bin", "--dtype"])
    refused("eval", "out", "--data", "ids.bin", "--dtype", "float", saying=["float", "uint16"])


def test_a_path_that_is_not_a_data_file_is_refused():
    Path("table.PARQUET").write_text("PAR1" * 50)
    Path("folder").mkdir()
    os.mkfifo("pipe")
    refused("train", write_run(), "data.train=table.PARQUET", saying=["table.PARQUET", "damaged"])
    refused("train", "run.yaml", "data.train=folder", saying=["folder", "name a file"])
    refused("train", "run.yaml", "data.train=pipe", saying=["pipe"])
    refused("train", "run.yaml", "data.train=*.text", saying=["no file matches *.text"])


def test_a_byte_outside_a_small_vocabulary_is_refused():
    Path("text.txt").write_text("a" * 50 + "é")
    write_run({"model.config": {**ODD_MODEL, "vocab_size": 128}, "data.train": "text.txt"})
    refused("train", "run.yaml", saying=["text.txt", "byte 195", "offset 50"])


def peak_megabytes(settings):
    """Runs the command from a small helper process: a child inherits its parent's peak RSS."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, RELEASE, "train", write_run(settings)]
    return int(subprocess.check_output(command)) / 1024


def test_a_large_file_is_not_loaded():
    np.lib.format.open_memmap("huge.npy", "w+", np.int64, (2**27,))
    assert peak_megabytes({"data.train": "huge.npy"}) < 100


@pytest.mark.parametrize("model", [{"vocab_size": 50_000}, {}], ids=["logits", "scores"])
def test_a_long_sequence_materializes_neither_logits_nor_attention_scores(model):
    """All logits would take 1.6 GB, and one head's attention scores 268 MB."""
    np.save("ids.npy", random_ids(8193))
    settings = {"data.seq_len": 8192, "train.global_batch": 1, "train.steps": 1}
    assert peak_megabytes({**settings, "model.config": {**ODD_MODEL, **model}}) < 230

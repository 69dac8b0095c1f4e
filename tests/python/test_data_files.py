"""Tests token shards, folders and globs of data files, and the refusal of files that are not data.

tests/c/test_data_files.c has the finer cases."""

import gzip
import io
import json
import lzma
import pickle
import sqlite3
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import (
    RELEASE,
    metrics,
    moiety,
    random_ids,
    refused,
    results,
    train,
    write_records,
    write_run,
)

IDS = random_ids(400)
RECORDS = [{"text": f"Record {i} is a line of words."} for i in range(9)]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 12345\n"


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_llm_c(path, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, len(IDS)).ljust(1024, b"\0")
    return write(path, header + IDS.astype(dtype).tobytes())


def write_megatron(prefix, dtype="<i4", code=4):
    """Writes IDS as four sequences, of which the middle two are one document."""
    lengths = np.array([100, 50, 0, 250], "<i4")
    offsets = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.array([0, 1, 3, 4], "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(bounds))
    write(f"{prefix}.idx", header + lengths.tobytes() + offsets.tobytes() + bounds.tobytes())
    return write(f"{prefix}.bin", IDS.astype(dtype).tobytes())


def trained_on(data, folder, **settings):
    """Returns the losses of a short run, and its notes."""
    done = train({"data.train": data, "output.dir": folder, **settings})
    return [line["loss"] for line in results(folder)[1]], done.stderr


def assert_reads_like(data, plain, **settings):
    losses, notes = trained_on(data, "out", **settings)
    assert losses == trained_on(plain, "plain")[0]
    return notes


# Each form has a function that returns the entry of data.train, and the type that must be stated.
SHARDS = {
    "llm.c for GPT-2": (lambda: write_llm_c("a.bin"), None),
    "llm.c for Llama 3": (lambda: write_llm_c("a.bin", 20240801, 7, "<u4"), None),
    "Megatron": (lambda: write_megatron("a"), None),
    "Megatron's prefix": (lambda: write_megatron("a", "<u2", 8).removesuffix(".bin"), None),
    "Megatron in a glob": (lambda: write_megatron("shards/a") and "shards/*", None),
    "OLMo": (lambda: write("part-0.npy", IDS.astype("<u4").tobytes()), "uint32"),
}


@pytest.mark.parametrize("form", SHARDS)
def test_a_shard_gives_its_ids(form):
    np.save("plain.npy", IDS)
    make, dtype = SHARDS[form]
    data = make()
    assert_reads_like(data, "plain.npy", **{"data.dtype": dtype})
    got = moiety("eval", "out", "--data", data, *(["--dtype", dtype] if dtype else []), "--json")
    want = moiety("eval", "out", "--data", "plain.npy", "--json", program=RELEASE)
    assert json.loads(got.stdout)["loss"] == json.loads(want.stdout)["loss"]


def assert_run_refused(data, *saying, overrides=()):
    refused("train", write_run({"data.train": data}), *overrides, saying=saying)


def test_a_type_that_contradicts_a_header_is_refused():
    np.save("c.npy", IDS.astype("<u2"))
    for path in (write_llm_c("a.bin"), write_megatron("b", "<u2", 8), "c.npy"):
        assert_run_refused(path, path, "uint16", "uint32", overrides=["data.dtype=uint32"])
    # The type may be meant for a raw file of the same run.
    raw = write("d.bin", IDS.astype("<u4").tobytes())
    train({"data.train": ["c.npy", raw], "data.dtype": "uint32"})


def test_32_bit_ids_are_not_read_as_16_bit_ids():
    path = write("a.npy", np.arange(1000, dtype="<u4").clip(0, 255).tobytes())
    assert_run_refused(path, path, "give uint32", overrides=["data.dtype=uint16"])


def test_incomplete_shards_are_refused():
    for path in (write_llm_c("a.bin"), write_megatron("b")):
        write(path, Path(path).read_bytes()[:-4])
        assert_run_refused(path, path, "truncated")
    assert_run_refused("b.idx", "b.idx", "name the .bin")
    assert_run_refused(write("c.npy", IDS.astype("<u4").tobytes()), "no .npy header", "data.dtype")
    assert_run_refused(write("d.bin.gz", gzip.compress(bytes(99))), "token ids", "decompress")


def write_zip(path, member):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, "words " * 99)


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())


def write_database(path):
    connection = sqlite3.connect(path)
    connection.execute("create table records (text)")
    connection.close()


NOT_DATA = {
    "book.txt": (lambda path: write(path, LFS_POINTER), "git lfs pull"),
    "part.parquet": (lambda path: write(path, LFS_POINTER), "git lfs pull"),
    "paper.pdf": (lambda path: write(path, "%PDF-1.4\n" + "1 0 obj\n" * 99), "a PDF"),
    "letter.docx": (lambda path: write_zip(path, "word/document.xml"), "Word document"),
    "archive.txt": (lambda path: write_zip(path, "a.txt"), "zip archive"),
    "archive": (write_tar, "tar archive"),
    "packed.jsonl": (lambda path: write(path, lzma.compress(b"{}")), "xz"),
    "records.db": (write_database, "SQLite"),
    "records.pkl": (lambda path: write(path, pickle.dumps(RECORDS)), "pickle"),
    "weights.bin": (lambda path: torch.save(torch.ones(9), path), "PyTorch"),
    "weights": (lambda path: save_file({"a": torch.ones(9)}, path), "safetensors"),
    "noise.dat": (lambda path: write(path, IDS.astype("u1").tobytes()), "a binary file"),
}


@pytest.mark.parametrize("name", NOT_DATA)
def test_a_file_that_is_not_data_is_refused_by_name(name):
    make, saying = NOT_DATA[name]
    make(name)
    assert_run_refused(name, name, saying)


def test_naming_the_bytes_tokenizer_allows_any_bytes():
    np.save("plain.npy", IDS)
    noise = write("noise.dat", IDS.astype("u1").tobytes())
    assert_reads_like(noise, "plain.npy", **{"data.tokenizer": "bytes"})


@pytest.mark.parametrize(
    ("name", "content", "tokenizer"),
    [
        ("records.txt", lines(RECORDS).encode(), None),
        ("records.data.gz", gzip.compress(lines(RECORDS).encode("utf-16")), "bytes"),
        ("records", json.dumps(RECORDS, indent=2).encode(), None),
    ],
    ids=["lines", "compressed UTF-16", "array"],
)
def test_records_under_another_name_are_records(name, content, tokenizer):
    plain = write_records("plain.jsonl", RECORDS)
    assert_reads_like(write(name, content), plain, **{"data.tokenizer": tokenizer})


def test_text_that_starts_with_a_brace_is_text():
    text = '{"a": 1} is a JSON object, and this is caf\xe9 prose.\n'.encode("latin-1") * 9
    np.save("plain.npy", np.frombuffer(text, np.uint8))
    assert_reads_like(write("prose.txt", text), "plain.npy")


@pytest.mark.parametrize("data", ["set", "set/**", "set/**/*.json*"])
def test_files_are_found_at_any_depth(data):
    write("set/a.jsonl", lines(RECORDS[:3]))
    write("set/b/c/d.jsonl.gz", gzip.compress(lines(RECORDS[6:]).encode()))
    write("blobs/0123", lines(RECORDS[3:6]))
    Path("set/b/e.jsonl").symlink_to("../../blobs/0123")
    Path("set/b/c/loop").symlink_to("../..")
    for other in ("README.md", "b/load.py", ".cache/x.jsonl"):
        write(f"set/{other}", "This is not data.")
    notes = assert_reads_like(data, write_records("plain.jsonl", RECORDS))
    assert ("left out 2 files" in notes and "set/README.md" in notes) == ("json" not in data)


def test_a_run_on_its_working_directory_resumes():
    write("records.jsonl", lines(RECORDS))
    np.save("ids.npy", IDS)
    train({"data.train": ".", "output.dir": "whole"}, program=RELEASE)
    train({"data.train": "."}, "train.stop_at=1", program=RELEASE)
    assert "resuming" in train({"data.train": "."}).stderr
    assert results() == results("whole")


def test_a_folder_without_data():
    write("papers/a.pdf", "%PDF-1.4")
    assert_run_refused("papers", "no data files", "papers/a.pdf")


def test_each_key_takes_its_own_split_of_a_folder():
    train_file = write("set/train-00000.jsonl", lines(RECORDS))
    test_file = write("set/test-00000.jsonl", lines(RECORDS[::-2]))
    train({"data.train": train_file, "data.valid": test_file, "output.dir": "named"})
    notes = train({"data.train": "set", "data.valid": "set"}).stderr
    assert results() == results("named")
    assert f"only its training split is read; left out {test_file}" in notes
    assert f"only its test split is read; left out {train_file}" in notes
    result = json.loads(moiety("eval", "out", "--data", "set", "--json").stdout)
    assert result["loss"] == pytest.approx(metrics()[-1]["valid_loss"], rel=1e-8)

    preview = ["preview", "run.yaml", "data.train=set/*.jsonl"]
    assert "all of them are read" in moiety(*preview, "data.valid=null").stderr
    assert "all of them are read" not in moiety(*preview).stderr

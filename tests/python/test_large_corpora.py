"""Tests corpora that are large enough for stamps: what a start reads, and how ranks share it."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import texts
from launch import ENDLESS, error_message_of, launch, logged_steps, started, train_on, wait_until
from support import (
    ODD_MODEL,
    RELEASE,
    flip,
    moiety,
    random_ids,
    refused,
    results,
    train,
    write_records,
    write_run,
)
from sweeps import sweep
from test_data import peak_megabytes

MODEL = {**ODD_MODEL, "vocab_size": 1200, "eos_token_id": 2}
SETTINGS = {"model.config": MODEL, "data.tokenizer": "words", "data.document_mask": True}
# A shell's counters include those of the children that it has waited for.
COUNTING = ["sh", "-c", '"$@" && grep rchar /proc/$$/io', "rank"]


def words(size):
    piece = texts.awkward_text(5000)
    return "".join(f"{n} {piece}" for n in range(size // len(piece) + 1))


def write_corpus(path, size=1_500_000):
    text = words(size)
    pieces = [text[at : at + 700] for at in range(0, len(text), 700)]
    if path.endswith(".npy"):
        np.save(path, random_ids(size // 2, 900).astype("uint16"))
    elif path.endswith(".txt"):
        Path(path).write_bytes(text.encode())
    elif path.endswith(".parquet"):
        table = pyarrow.table({"text": pieces})
        pyarrow.parquet.write_table(table, path, row_group_size=500, compression="none")
    elif path.startswith("pairs"):
        write_records(path, [{"prompt": p[:9], "completion": p[9:]} for p in pieces])
    else:
        write_records(path, [{"text": piece} for piece in pieces])
    return path


CASES = [
    *(("a.txt", pipeline) for pipeline in texts.PIPELINES),
    *((path, "gpt2") for path in ("a.npy", "a.jsonl", "pairs.jsonl", "a.parquet")),
]


@sweep(("path", "pipeline"), CASES, quick=[("a.txt", "llama2"), ("pairs.jsonl", "gpt2")])
def test_a_file_that_ranks_divide_gives_the_ids_of_the_whole(path, pipeline):
    texts.save_tokenizer(pipeline)
    settings = {**SETTINGS, "data.train": write_corpus(path), "data.valid": 0.002}
    train(settings, "output.dir=alone", program=RELEASE)
    train_on(3, settings, "train.stop_at=2", program=RELEASE)
    assert len(list(Path("out/tokens").glob("*.ids"))) >= 3
    assert "tokenized" not in train(settings).stderr
    assert results() == results("alone")


def bytes_read(ranks, *overrides):
    done = launch("mpich", "-n", ranks, *COUNTING, RELEASE, "train", "run.yaml", *overrides)
    return [int(count) for count in re.findall(r"rchar: (\d+)", done.stdout)]


@sweep("path", ["a.npy", "a.jsonl", "pairs.jsonl", "a.txt"], quick=["a.npy"])
def test_ranks_share_the_first_reading_and_a_resumed_run_reads_little(path):
    texts.save_tokenizer("gpt2")
    size = os.path.getsize(write_corpus(path, 24_000_000))
    write_run({"model.config": MODEL, "data.tokenizer": "words", "data.train": path})
    passes = 1 if path.endswith(".npy") else 2  # Text is read for its checksum first.
    first, resumed = bytes_read(4, "train.stop_at=1"), bytes_read(2)
    assert all(0.2 < count / size / passes < 0.4 for count in first), first
    assert len(resumed) == 2
    assert max(resumed) < 0.3 * size


def rewrite(path, change):
    """Changes a file, which keeps its size and its time of modification."""
    times = os.stat(path)
    change()
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("path", ["a.npy", "a.jsonl"])
def test_a_stamp_hides_no_change(path):
    texts.save_tokenizer("gpt2")
    settings = {**SETTINGS, "data.train": write_corpus(path)}
    train(settings, "output.dir=alone", program=RELEASE)
    train(settings, "train.stop_at=1", program=RELEASE)
    shutil.copy(path, "original")
    at = Path(path).read_bytes().index(b"a", 700_000)
    rewrite(path, lambda: flip(Path(path), at))
    refused("train", "run.yaml", saying=["data.train was"], program=RELEASE)

    shutil.copy("original", path)
    assert "tokenized" not in train(settings, "train.stop_at=2", program=RELEASE).stderr
    for cached in Path("out/tokens").glob("*.ids"):
        rewrite(cached, lambda cached=cached: flip(cached, 100))
    train(settings)
    assert results() == results("alone")


def test_text_stays_cached_for_another_length_or_template_and_examples_do_not():
    texts.save_tokenizer("gpt2")
    Path("new.jinja").write_text("{{ messages }}")
    for path, is_reused in [("a.jsonl", True), ("pairs.jsonl", False)]:
        settings = {**SETTINGS, "data.train": write_corpus(path), "data.cache": "cache"}
        train(settings, f"output.dir=first-{path}", program=RELEASE)
        changes = ["data.seq_len=7", "data.chat_template=new.jinja", f"output.dir=second-{path}"]
        assert ("tokenized" in train(settings, *changes, program=RELEASE).stderr) != is_reused


def test_a_touched_file_keeps_its_parts():
    texts.save_tokenizer("gpt2")
    settings = {
        **SETTINGS,
        "data.train": [write_corpus(f"{n}.jsonl", 600_000 + n * 30_000) for n in range(3)],
    }
    train_on(3, settings, "train.stop_at=1", program=RELEASE)
    Path("0.jsonl").touch()
    assert "tokenized" not in train(settings, program=RELEASE).stderr


@pytest.mark.slow
def test_a_part_without_ids_changes_no_fingerprint():
    empty = [{"input_ids": [], "labels": [], "note": "x" * 300}] * 4000
    settings = {
        "data.train": write_records("a.jsonl", [*empty, {"input_ids": [1, 2], "labels": [1, 2]}])
    }
    train(settings, "output.dir=alone", program=RELEASE)
    train_on(2, settings, program=RELEASE)
    assert results() == results("alone")


def test_ranks_with_caches_of_their_own_each_fill_theirs():
    settings = {"data.train": write_corpus("a.npy"), "model.config": MODEL}
    train(settings, "output.dir=alone", program=RELEASE)
    ranks = [["-n", 2, RELEASE, "train", "run.yaml", f"data.cache={name}"] for name in "xy"]
    launch("mpich", *ranks[0], ":", *ranks[1])
    assert results() == results("alone")
    assert sorted(os.listdir("x")) == sorted(os.listdir("y"))


def test_an_error_in_a_later_part_names_its_line():
    texts.save_tokenizer("gpt2")
    lines = Path(write_corpus("a.jsonl")).read_text().splitlines()
    lines[-5] = json.dumps({"txt": "a"})
    Path("a.jsonl").write_text("\n".join(lines))
    done = train_on(3, {**SETTINGS, "data.train": "a.jsonl"}, status=2)
    assert f"a.jsonl:{len(lines) - 4}: " in error_message_of(done)


@pytest.mark.slow
@pytest.mark.parametrize("record", [{"text": "ab"}, {"prompt": "a", "completion": "b"}])
def test_memory_does_not_grow_with_the_number_of_records(record):
    """It uses one thread, because which of several does what moves the peak by up to 7 MB."""
    peaks = []
    for count in (300_000, 3_000_000):
        Path("many.jsonl").write_text((json.dumps(record) + "\n") * count)
        settings = {"data.train": "many.jsonl", "data.document_mask": True, "parallel.threads": 1}
        peaks.append(peak_megabytes({**settings, "output.dir": f"out-{count}"}))
    assert peaks[1] < peaks[0] + 5


@pytest.mark.slow
def test_a_damaged_index_of_examples_stops_every_pipeline_stage():
    texts.save_tokenizer("gpt2")
    write_records(
        "pairs.jsonl", [{"prompt": "a", "completion": "b " * (n % 9)} for n in range(50_000)]
    )
    run = write_run({**SETTINGS, **ENDLESS, "data.train": "pairs.jsonl", "parallel.pp": 2})
    with started("mpich", "-n", 2, RELEASE, "train", run) as job:
        wait_until(lambda: logged_steps() >= 3)
        for cached in Path("out/tokens").glob("*.ids"):
            os.truncate(cached, 100)
        stderr = job.communicate(timeout=60)[1]
    assert "was changed while it was in use" in stderr
    steps = f"train.steps={logged_steps() + 1}"
    assert "resuming" in moiety("train", run, steps, "parallel.pp=1").stderr

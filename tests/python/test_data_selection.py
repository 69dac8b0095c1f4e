"""Tests which files and examples a run trains on, and a data file that changes during a run."""

import fcntl
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from digest_cases import RUNS, write_data
from launch import ENDLESS, RECORD_PID, logged_steps, pid_of, started, wait_until
from support import (
    RELEASE,
    SANITIZED,
    checkpoints,
    metrics,
    moiety,
    random_ids,
    record,
    refused,
    results,
    train,
    write_records,
    write_run,
)
from test_format import edit_trainer_json


@pytest.fixture
def files():
    for name in ("a", "b", "held"):
        Path("set").mkdir(exist_ok=True)
        write_records(f"set/{name}.jsonl", [{"text": f"{name} {n} " * 9} for n in range(4)])
    os.symlink("set/held.jsonl", "link.jsonl")


A, B, HELD = (f"set/{name}.jsonl" for name in ("a", "b", "held"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("set/*.jsonl", HELD), ([A, B], [HELD])),
        (("set", "./set/../link.jsonl"), ([A, B], [HELD])),
        (("set/", "set/h*"), ([A, B], [HELD])),
        (([A, B], "set"), ([A, B], [HELD])),
        ((["set/[ab]*", "set/a*", "./set"], ["set/he*", "set/h*"]), ([A, B], [HELD])),
        (([A, "set/[ab]*", A], HELD), ([A, A, B, A], [HELD])),
    ],
)
@pytest.mark.usefixtures("files")
def test_a_matched_file_counts_once_and_in_one_split(given, expected):
    train({"data.train": given[0], "data.valid": given[1]})
    for split, paths in zip(("train", "valid"), expected, strict=True):
        Path(f"{split}.jsonl").write_text("".join(Path(path).read_text() for path in paths))
    train({"data.train": "train.jsonl", "data.valid": "valid.jsonl", "output.dir": "expected"})
    assert results() == results("expected")


@pytest.mark.usefixtures("files")
def test_a_file_that_is_left_out_is_reported():
    done = train({"data.train": "set", "data.valid": HELD})
    assert f"{HELD} is in data.valid, and so is left out of data.train" in done.stderr
    run = write_run({"data.train": "set", "data.valid": "set/*", "output.dir": "none"})
    refused("train", run, saying=["data.train", A, "is also in data.valid"])


@pytest.mark.usefixtures("files")
def test_eval_and_tokenize_count_a_matched_file_once():
    train({"data.train": A})
    twice = moiety("eval", "out", "--data", "set/[ab]*", "--data", "set/a*")
    assert twice.stdout == moiety("eval", "out", "--data", A, "--data", B).stdout
    moiety("tokenize", "--tokenizer", "bytes", "set/[ab]*", "set/a*", "-o", "twice.npy")
    moiety("tokenize", "--tokenizer", "bytes", A, B, "-o", "once.npy")
    assert np.load("twice.npy").tolist() == np.load("once.npy").tolist()


@pytest.mark.parametrize("names_labels", [False, True])
def test_validation_images_are_not_trained_on(names_labels):
    write_data()
    np.save("held-images.npy", np.load("images.npy")[:4])
    np.save("held-labels.npy", np.load("labels.npy")[:4])
    settings = {**RUNS["classifier"], "data.valid": "held-images.npy"}
    train(settings, "output.dir=expected")
    labels = {"data.train_labels": "*labels.npy", "data.valid_labels": "held-labels.npy"}
    train({**settings, "data.train": "*images.npy", **(labels if names_labels else {})})
    assert results() == results("expected")


def test_examples_without_a_target_are_left_out():
    """With a seq_len of 19, a prompt of 19 tokens still leaves one target."""
    useful = [{"prompt": "x" * n, "completion": "yes"} for n in (0, 5, 19)]
    useless = [{"prompt": "x" * n, "completion": "yes"} for n in (20, 80)]
    useless += [{"prompt": "abc", "completion": ""}]
    mixed = [record for pair in zip(useless, useful, strict=True) for record in pair]
    settings = {"train.steps": None, "train.epochs": 2, "train.global_batch": 1}
    done = train({**settings, "data.train": write_records("mixed.jsonl", mixed)})
    assert "3 of the 6 examples in data.train are left out" in done.stderr
    assert "1 of the 6 examples in data.train are longer" in done.stderr
    assert sorted(line["targets"] for line in metrics()) == [1, 1, 2, 2, 3, 3]
    train(
        {**settings, "data.train": write_records("useful.jsonl", useful), "output.dir": "expected"}
    )
    assert results()[0]["model.safetensors"] == results("expected")[0]["model.safetensors"]


def test_partial_files_of_killed_jobs_are_removed_from_the_cache():
    Path("cache").mkdir()
    stale, locked = (Path(f"cache/{'a' * 16}.ids-{digit * 16}.partial") for digit in "01")
    for path in (stale, locked, Path("cache/notes.partial")):
        path.write_text("ids")
    with locked.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        train({"data.cache": "cache"})
    assert sorted(os.listdir("cache")) == [locked.name, "notes.partial"]


def overwrite_in_place(path):
    """Reverses the values. The file keeps its size and times, and all ids stay valid."""
    before = os.stat(path)
    values = np.load(path, mmap_mode="r+")
    values[:] = values[::-1].copy()
    values.flush()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    np.save("new.npy", np.load(path)[::-1])
    os.rename("new.npy", path)


def rewrite_the_same(path):
    Path(path).write_bytes(Path(path).read_bytes())


def truncate(path):
    os.truncate(path, 200)


def fill_with_invalid_ids(path):
    np.save(path, np.load(path) + 10**9)


def run_while_changing(change, path, settings, ranks=1):
    """Stops every rank between two reads, changes the file, and lets the job run to its end."""
    shutil.copy(path, "original.npy")
    program = SANITIZED if ranks == 1 else RELEASE
    with started("mpich", "-n", ranks, *RECORD_PID, program, "train", write_run(settings)) as job:
        wait_until(lambda: logged_steps() >= 3)
        for rank in range(ranks):
            os.kill(pid_of(rank), signal.SIGSTOP)
        change(path)
        later = logged_steps() + 10
        for rank in range(ranks):
            os.kill(pid_of(rank), signal.SIGCONT)
        wait_until(lambda: job.poll() is not None or logged_steps() > later)
        if job.poll() is None:
            os.kill(pid_of(0), signal.SIGUSR1)
        stderr = job.communicate(timeout=60)[1]
    shutil.copy("original.npy", path)
    return job.returncode, stderr


def assert_resumes_as_if_unchanged(settings):
    assert checkpoints() == [f"step-{logged_steps():06}"]
    steps = f"train.steps={record()['step'] + 2}"
    train(settings, steps, program=RELEASE)
    train(settings, steps, "output.dir=unchanged", program=RELEASE)
    assert results() == results("unchanged")


@pytest.fixture
def large_files():
    np.save("ids.npy", random_ids(30_000))
    np.save("valid.npy", random_ids(4200, seed=1))
    return {**ENDLESS, "output.save_every": 0}


@pytest.mark.parametrize(
    ("change", "ranks"),
    [(overwrite_in_place, 1), (truncate, 1), (fill_with_invalid_ids, 1), (truncate, 4)],
)
def test_a_changed_file_ends_the_run_at_its_last_valid_step(large_files, change, ranks):
    settings = {**large_files, "parallel.pp": min(ranks, 2)}
    status, stderr = run_while_changing(change, "ids.npy", settings, ranks)
    assert status == 1, stderr
    assert "ids.npy was changed while it was in use" in stderr
    assert_resumes_as_if_unchanged(large_files)


@pytest.mark.parametrize("change", [replace, os.remove, os.utime, rewrite_the_same])
def test_a_change_that_keeps_the_open_files_bytes_does_not_stop_the_run(large_files, change):
    status, stderr = run_while_changing(change, "ids.npy", large_files)
    assert status == 0, stderr
    assert_resumes_as_if_unchanged(large_files)


def test_a_changed_validation_file_gives_no_wrong_loss(large_files):
    settings = {**large_files, "data.valid": "valid.npy", "train.eval_every": 2}
    status, stderr = run_while_changing(overwrite_in_place, "valid.npy", settings)
    assert status == 1, stderr
    assert "valid.npy was changed" in stderr
    assert_resumes_as_if_unchanged(settings)


@pytest.mark.parametrize("change", [overwrite_in_place, truncate])
def test_a_changed_image_file_ends_the_run(change):
    np.save("images.npy", random_ids(300 * 234).astype(np.uint8).reshape(300, 2, 9, 13))
    np.save("labels.npy", np.arange(300) % 7)
    settings = {**RUNS["classifier"], **ENDLESS, "output.save_every": 0, "data.valid": None}
    status, stderr = run_while_changing(change, "images.npy", settings)
    assert status == 1, stderr
    assert "images.npy was changed" in stderr
    assert_resumes_as_if_unchanged(settings)


def test_a_run_of_the_first_release_is_told_why_its_data_differs():
    shutil.copytree(Path(__file__).parents[1] / "formats/1", ".", dirs_exist_ok=True, symlinks=True)
    assert "data_version" not in json.loads(Path("out/step-000002/trainer.json").read_text())
    Path("text.txt").write_text(Path("text.txt").read_text()[1:])
    refused(
        "train", "run.yaml", saying=["data.train was", "An earlier version", "--accept-changes"]
    )
    moiety("train", "run.yaml", "--accept-changes", "train.stop_at=3")
    Path("text.txt").write_text(Path("text.txt").read_text()[1:])
    assert "An earlier version" not in refused("train", "run.yaml", saying=["data.train"]).stderr


@pytest.mark.parametrize("data_version", [1, 2])
def test_a_run_of_an_earlier_version_keeps_its_data_position(data_version):
    """The first release counted the ten examples without a target, and so had 20 in an epoch."""
    useful = [{"prompt": "q", "completion": "a" * n} for n in range(1, 11)]
    settings = {"data.train": "data.jsonl", "train.steps": None, "train.epochs": 2}
    write_records("data.jsonl", useful * 2)
    train({**settings, "train.global_batch": 2}, "train.stop_at=12")
    edit_trainer_json("out/latest", data_version=data_version)
    write_records("data.jsonl", useful + [{"prompt": "x" * 50, "completion": "a"}] * 10)
    moiety("train", "run.yaml", "--accept-changes")
    assert (record()["step"], record()["data_position"]) == (16, 20)


def test_validation_text_needs_a_tokenizer_if_the_training_ids_are_not_bytes():
    np.save("ids.npy", random_ids(2000, 259))
    Path("valid.txt").write_text("to be or not to be")
    run = write_run({"data.valid": "valid.txt"})
    refused("train", run, saying=["data.valid is text", "data.tokenizer"])
    np.save("ids.npy", random_ids(2000, 256))
    moiety("train", run)
    assert "valid_loss" in metrics()[-1]

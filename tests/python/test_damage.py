"""Tests that a damaged checkpoint is reported, renamed and skipped, and is never loaded."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from launch import MPIS, error_message_of, launch, train_on
from support import (
    ODD_MODEL,
    RELEASE,
    checkpoints,
    digests,
    flip,
    metrics,
    moiety,
    record,
    refused,
    results,
    train,
)

SETTINGS = {
    "model.config": {**ODD_MODEL, "vocab_size": 256, "tie_word_embeddings": True},
    "train.steps": 4,
    "optimizer.ema": 0.9,
    "output.save_every": 1,
}
NEWEST = Path("out/step-000003")
FILES = [
    "model.safetensors",
    "optimizer/exp_avg_sq.safetensors",
    "ema/model.safetensors",
    "config.json",
    "tokenizer.json",
    "trainer.json",
]
CORRUPTIONS = {
    "removed": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "early bit": lambda path: flip(path, 47),
    "late bit": lambda path: flip(path, -8),
}


@pytest.fixture
def run_stopped_at_step_3():
    train(SETTINGS, "output.dir=unbroken", program=RELEASE)
    train(SETTINGS, "train.stop_at=3", program=RELEASE)


pytestmark = pytest.mark.usefixtures("run_stopped_at_step_3")


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", FILES)
def test_the_run_resumes_from_the_previous_checkpoint(name, corruption):
    CORRUPTIONS[corruption](NEWEST / name)
    damaged = digests(NEWEST)
    stderr = train(SETTINGS).stderr
    assert f"{NEWEST / name} is " in stderr
    assert "resuming from out/step-000002" in stderr
    assert "was renamed to out/damaged-step-000003" in stderr
    assert digests("out/damaged-step-000003") == damaged
    assert results() == results("unbroken")


@pytest.mark.parametrize("seed", range(8))
def test_ranks_that_each_read_a_shard_detect_any_flipped_bit(seed):
    draw = random.Random(seed)
    path = NEWEST / FILES[seed % 3]
    flip(path, draw.randrange(2000 if seed < 2 else path.stat().st_size))
    ranks, pp = draw.choice([(2, 1), (3, 1), (4, 2), (6, 2)])
    layout = f"parallel={{pp: {pp}, zero: {seed % 4}}}"
    stderr = train_on(ranks, SETTINGS, layout, mpi=MPIS[seed % 2]).stderr
    assert stderr.count(f"{path} is damaged") == 1
    assert results() == results("unbroken")


def test_an_edited_trainer_json_counts_as_damage():
    path = NEWEST / "trainer.json"
    path.write_text(path.read_text().replace('"data_position": 15', '"data_position": 16'))
    assert "does not match its own checksum" in train(SETTINGS).stderr
    assert results() == results("unbroken")


def test_two_damaged_checkpoints_are_skipped_and_get_unique_names():
    for _ in range(2):
        flip(NEWEST / FILES[0], -1)
        flip(Path("out/step-000002") / FILES[1], -1)
        assert "resuming from out/step-000001" in train(SETTINGS, "train.stop_at=3").stderr
    train(SETTINGS, "output.keep=1")
    assert len(list(Path("out").glob("damaged-*"))) == 4
    assert results() == results("unbroken")


@pytest.mark.parametrize("ranks", [1, 3])
def test_without_an_intact_checkpoint_the_run_fails_and_changes_nothing(ranks):
    for name, file in zip(checkpoints(), ["trainer.json", FILES[1], FILES[0]], strict=True):
        flip(Path("out", name, file), -3)
    before = digests("out")
    for _ in range(2):
        message = error_message_of(train_on(ranks, SETTINGS, status=2))
        assert "every checkpoint in out is damaged" in message
        assert all(f"out/{name}/" in message for name in checkpoints())
        assert digests("out") == before


def test_deleted_checkpoints_are_reported():
    shutil.rmtree(NEWEST)
    assert f"{NEWEST}, which was the newest checkpoint, is gone" in train(SETTINGS).stderr
    assert results() == results("unbroken")
    for name in checkpoints():
        shutil.rmtree(f"out/{name}")
    refused("train", "run.yaml", saying=["out/latest", "is gone", "start a new run"])


def test_a_checkpoint_renamed_to_another_step_counts_as_damaged():
    shutil.copytree("out/step-000001", "out/step-000004")
    assert "it holds step 1" in train(SETTINGS).stderr
    assert results() == results("unbroken")


def test_a_newer_format_is_refused_but_not_treated_as_damage():
    (NEWEST / "trainer.json").write_text(json.dumps({**record(), "format_version": 5}))
    before = digests("out")
    refused("train", "run.yaml", saying=["format 5", "upgrade"])
    assert digests("out") == before


@pytest.mark.parametrize("folder", ["out/latest", "out/latest/ema"])
def test_every_command_that_loads_weights_refuses_damaged_ones(folder):
    flip(f"{folder}/model.safetensors", -1)
    commands = [
        ["eval", folder, "--data=ids.npy"],
        ["generate", folder, "--prompt=a"],
        ["convert", folder, "copy", "--weights-only"],
        ["train", "run.yaml", f"model.from={folder}", "output.dir=tuned"],
    ]
    for command in commands:
        refused(*command, saying=["model.safetensors is damaged", "without trainer.json"])
    (NEWEST / "trainer.json").unlink()
    for command in commands:
        moiety(*command)


def test_a_stray_file_that_hides_the_shards_is_damage_to_every_command():
    moiety("convert", "out", "sharded", "--shard-size=50kB")
    shutil.copy("out/step-000001/model.safetensors", "sharded")
    assert "hides the shards" in moiety("inspect", "sharded", status=1).stdout
    refused("eval", "sharded", "--data=ids.npy", saying=["sharded/model.safetensors is not"])
    refused("convert", "sharded", "copy", saying=["hides the shards"])


def test_the_log_is_truncated_even_if_no_step_is_left_to_train():
    flip(NEWEST / FILES[0], -1)
    train(SETTINGS, "train.stop_at=2")
    assert len(metrics()) == 2


@pytest.mark.parametrize("sees_a_copy", [False, True])
def test_a_rank_with_a_different_output_folder_marks_no_checkpoint_as_damaged(sees_a_copy):
    Path("elsewhere").mkdir()
    if sees_a_copy:
        shutil.copytree("out", "elsewhere/out", symlinks=True)
        flip("elsewhere" / NEWEST / FILES[0], -1)
    before = digests("out")
    command = [
        "-n",
        1,
        RELEASE,
        "train",
        Path("run.yaml").resolve(),
        f"data.train={Path('ids.npy').resolve()}",
    ]
    done = launch("openmpi", *command, ":", "-wdir", "elsewhere", *command, status=2)
    assert "not the folder that rank 0 writes in" in error_message_of(done)
    assert digests("out") == before


def test_other_commands_report_a_dangling_latest_link():
    NEWEST.rename("best")
    for command in (["inspect", "out"], ["eval", "out", "--data=ids.npy"]):
        refused(*command, saying=["out/latest is missing", "out/step-000002"])

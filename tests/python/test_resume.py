"""Tests that a run resumes on any layout, and only with settings that give the same results."""

import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
from launch import MPIS, launch, train_on
from support import (
    ODD_MODEL,
    RELEASE,
    SANITIZED,
    assert_same_tensors,
    digests,
    metrics,
    random_ids,
    record,
    refused,
    results,
    tensors,
    train,
)
from sweeps import sweep

OPTIMIZERS = [{}, {"optimizer.name": "sgd"}, {"optimizer.name": "sgd", "optimizer.momentum": 0.9}]
OPTIMIZERS += [{"optimizer.name": "muon"}] * 2


def draw_layout(draw, model):
    ranks = draw.randint(1, 8)
    meshes = itertools.product(
        range(1, model["num_local_experts"] + 1), range(1, model["num_hidden_layers"] + 1)
    )
    ep, pp = draw.choice([(ep, pp) for ep, pp in meshes if ranks % (ep * pp) == 0])
    return ranks, {"ep": ep, "pp": pp, "zero": draw.randrange(4), "recompute": draw.random() < 0.3}


@sweep("seed", range(12), quick=[0, 2, 3])
def test_stopping_and_resuming_through_drawn_layouts(seed):
    draw = random.Random(seed)
    model = {
        **ODD_MODEL,
        "hidden_size": draw.randint(5, 70),
        "num_hidden_layers": draw.randint(2, 4),
        "num_local_experts": draw.randint(2, 8),
        "tie_word_embeddings": draw.random() < 0.5,
    }
    np.save("ids.npy", random_ids(draw.randint(300, 900)))  # so that the run spans several epochs
    np.save("valid.npy", random_ids(60))
    settings = {
        "model.config": model,
        "data.valid": "valid.npy",
        "train.steps": 9,
        "train.global_batch": draw.randint(2, 11),
        "train.seed": seed,
        "train.eval_every": 2,
        "optimizer.warmup": 3,
        "optimizer.ema": [0.9, 0, 0.5, 0.99][seed % 4],
        **OPTIMIZERS[seed % 5],
    }
    train(settings, "output.dir=unbroken", program=RELEASE)
    jobs = [(stop, *draw_layout(draw, model)) for stop in [*sorted(draw.sample(range(1, 9), 3)), 0]]
    for job, (stop, ranks, layout) in enumerate(jobs):
        overrides = [f"train.stop_at={stop}", f"parallel={json.dumps(layout)}"]
        program = SANITIZED if job == seed % 4 else RELEASE
        done = train_on(ranks, settings, *overrides, mpi=draw.choice(MPIS), program=program)
        assert ("resuming from" in done.stderr) == (job > 0)
    assert results() == results("unbroken"), jobs


def test_more_steps_continue_a_finished_run():
    constant = {"optimizer.schedule": "constant"}
    train(constant, "train.steps=6", "output.dir=unbroken")
    train(constant)
    assert "train.steps was" not in train(constant, "train.steps=6").stderr
    assert results() == results("unbroken")


def test_more_steps_stretch_the_lr_schedule_and_say_so():
    train({}, "train.steps=6", "output.dir=longer")
    train()
    assert "train.steps was 3 and is now 6" in train({}, "train.steps=6").stderr
    assert [line["lr"] for line in metrics()[3:]] == [line["lr"] for line in metrics("longer")[3:]]


def write_tokenizer(path, word):
    Path(path).write_text(json.dumps({"model": {"type": "WordLevel", "vocab": {word: 0}}}))


def test_files_may_move_and_output_settings_may_change():
    write_tokenizer("words.json", "a")
    settings = {"data.tokenizer": "words.json"}
    train(settings, "output.dir=unbroken")
    train(settings, "train.stop_at=1")
    ids = np.load("ids.npy")
    np.save("first.npy", ids[:700].astype(np.uint8))
    np.save("second.npy", ids[700:])
    Path("folder").mkdir()
    Path("words.json").rename("folder/tokenizer.json")
    shutil.copytree("out", "moved", symlinks=True, ignore=shutil.ignore_patterns(".*"))
    moves = ["data.train=[first.npy, second.npy]", "data.tokenizer=folder"]
    assert (
        "resuming" in train(settings, *moves, "output={dir: moved, save_every: 1, keep: 1}").stderr
    )
    assert results("moved") == results("unbroken")


CHANGES = {
    "model.config.num_experts_per_tok=1": "model.num_experts_per_tok was 2 and is now 1",
    "model.config.rope_theta=50": "model.rope_theta was",
    "train.global_batch=4": "train.global_batch was 5 and is now 4",
    "train.micro_batch=1": "train.micro_batch was 2",
    "train.seed=1": "train.seed was 0",
    "optimizer.betas=[0.5, 0.5]": "optimizer.betas was",
    "optimizer.ema=0.5": "optimizer.ema was 0.0",
    "optimizer.name=sgd": 'optimizer.name was "adamw"',
    "router.balance=none": "router.balance was",
    "data.seq_len=7": "data.seq_len was 19",
    "data.train=other.npy": "data.train was",
    "data.tokenizer=other.json": "data.tokenizer was",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_affects_results_is_refused_until_it_is_accepted(change):
    write_tokenizer("words.json", "a")
    write_tokenizer("other.json", "b")
    settings = {"data.tokenizer": "words.json", "train.steps": 4}
    train(settings, "train.stop_at=1")
    ids = np.load("ids.npy")
    ids[-1] ^= 1
    np.save("other.npy", ids)
    before = digests("out")
    done = refused("train", "run.yaml", change, saying=[CHANGES[change], "--accept-changes"])
    assert done.stderr.count(" was ") == 1
    assert digests("out") == before

    done = train(settings, change, "train.stop_at=2", "--accept-changes")
    assert f"accepted: {CHANGES[change]}" in done.stderr
    train(settings, change)
    assert [line["step"] for line in metrics()] == [1, 2, 3, 4]


def test_a_change_of_tensor_shapes_cannot_be_accepted():
    train({}, "train.stop_at=1")
    arguments = ["model.config.num_local_experts=6", "--accept-changes"]
    refused("train", "run.yaml", *arguments, saying=["do not fit", "num_local_experts was 5"])


def test_state_that_an_accepted_change_turns_on_starts_as_in_a_new_run():
    """The data is a single batch, so the position in the data does not matter."""
    np.save("ids.npy", random_ids(5 * 19 + 1))
    settings = {"data.shuffle": False, "optimizer.schedule": "constant"}
    train(settings, "optimizer={name: sgd, momentum: 0.5}")
    train(settings, "model.from=out", "optimizer.ema=0.5", "output.dir=new")
    changes = ["optimizer.ema=0.5", "train.steps=6", "--accept-changes"]
    train_on(2, settings, *changes, "parallel={ep: 1, zero: 0}")
    assert (record()["step"], record()["updates"]) == (6, 3)
    for stem in ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq", "ema/model"):
        assert_same_tensors(tensors(stem=stem), tensors("new/latest", stem))
    reference.load_model("out/latest/ema")


def test_a_run_file_without_a_model_uses_the_checkpoints_model():
    train({}, "output.dir=unbroken")
    train({}, "train.stop_at=1")
    train({"model.config": None})
    assert results() == results("unbroken")


def test_a_rank_reads_only_its_own_shards():
    settings = {"model.config": {**ODD_MODEL, "hidden_size": 512, "intermediate_size": 512}}
    train(settings, program=RELEASE)
    size = sum(path.stat().st_size for path in Path("out/latest/").rglob("*.safetensors"))
    counted = ["sh", "-c", '"$@" && cat /proc/$$/io >io.$OMPI_COMM_WORLD_RANK', "rank"]
    launch("openmpi", "-n", 4, *counted, RELEASE, "train", "run.yaml", "parallel={ep: 1, zero: 0}")
    fractions = [int(Path(f"io.{rank}").read_text().split()[1]) / size for rank in range(4)]
    assert fractions == pytest.approx([0.25] * 4, abs=0.02)

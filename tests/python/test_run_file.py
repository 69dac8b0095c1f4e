"""Tests the run file and its command-line overrides."""

import os
import re
from pathlib import Path

import pytest
from support import FAMILIES, ODD_MODEL, ROOT, metrics, moiety, refused, results, train, write_run

BAD_OVERRIDES = {
    "train.setps=5": ["override", "train.setps", "did you mean train.steps"],
    "train.lr=1": ["did you mean optimizer.lr"],
    "optimiser.lr=1": ["did you mean optimizer.lr"],
    "train.steps": ["key=value"],
    "train=5": ["section", "steps"],
    "train.steps=many": ["train.steps", "many", "whole number"],
    "train.steps=1.5": ["train.steps", "1.5"],
    "train.steps=-1": ["train.steps", "-1"],
    "train.steps=[1]": ["train.steps"],
    "train.steps=[1": ["train.steps=[1", "YAML"],
    "train.steps=null": ["train.steps is missing"],
    "train.global_batch=0": ["train.global_batch", "from 1"],
    "train.seed=99999999999999999999": ["train.seed"],
    "train.device=gpu": ["train.device", "cpu, cuda"],
    "train.precision=fp16": ["train.precision", "fp32, bf16"],
    "data.shuffle=maybe": ["data.shuffle", "true or false"],
    "data.tokenizer=gpt2": ["data.tokenizer", "gpt2", "bytes"],
    "optimizer.lr=nan": ["optimizer.lr"],
    "optimizer.lr=0,001": ["optimizer.lr", "0,001"],
    "optimizer.betas=[0.9]": ["optimizer.betas", "two numbers"],
    "optimizer.betas=[0.9, 1]": ["optimizer.betas", "below 1"],
    "optimizer.name=adam": ["adam", "adamw, sgd"],
    "optimizer.min_lr=1": ["optimizer.min_lr", "optimizer.lr"],
    "optimizer.momentum=0.9": ["optimizer.momentum", "sgd"],
    "router.jitter=1.25": ["router.jitter", "0 to 1"],
    "model.freeze=[head.*]": ["model.freeze"],
    "parallel.ep=2": ["parallel.ep"],
    "model.config=null": ["no model"],
    "model.config=absent.json": ["absent.json"],
    "model.config={hidden_size: 8}": ["model_type", "mixtral"],
    "model.config.hiden_size=8": ["hiden_size", "did you mean hidden_size"],
    "model.config.hidden_size=0": ["override: model.config.hidden_size is 0"],
    "model.config.hidden_size=wide": ["hidden_size", "wide"],
    "model.config.num_key_value_heads=4": ["num_key_value_heads", "does not divide"],
    "model.config.head_dim=9": ["head_dim", "even"],
    "model.config.num_experts_per_tok=6": ["num_experts_per_tok", "1 to 5"],
    "model.config.num_experts=4": ["num_experts", "num_local_experts"],
    "model.config.hidden_act=gelu": ["hidden_act", "silu"],
    "model.config.attention_dropout=1.1": ["attention_dropout", "0 to 1"],
    "model.config.router_jitter_noise=-0.1": ["router_jitter_noise"],
    "model.config.pad_token_id=259": ["pad_token_id"],
    "model.config.use_cache=flase": ["use_cache", "true or false"],
    "model.config.id2label=3": ["id2label"],
    "model.config.id2label=&a [*a]": ["id2label", "nests"],
    "model.config={model_type: mixtral, hidden_size: 65536}": ["too big for memory", "TB"],
    "train={global_batch: 40000000, micro_batch: 40000000}": ["train.micro_batch", "memory"],
    "train={global_batch: 900000000, micro_batch: 900000000}": ["train.micro_batch", "2^31"],
}


@pytest.mark.parametrize("override", BAD_OVERRIDES)
def test_a_bad_setting_is_refused_before_anything_is_written(override):
    refused("train", write_run(), override, saying=BAD_OVERRIDES[override])
    assert not Path("out").exists()


BAD_EDITS = {
    "mistyped key": ("  seq_len", "  seq_length", ["run.yaml:5", "did you mean data.seq_len"]),
    "mistyped section": ("optimizer:", "optimiser:", ["run.yaml:10", "did you mean optimizer"]),
    "bad value": ("steps: 3", "steps: three", ["run.yaml:7", "three"]),
    "bad size": ('"head_dim": 10', '"head_dim": 7', ["run.yaml:2", "head_dim"]),
    "repeated key": ("  steps: 3", "  steps: 3\n  steps: 4", ["run.yaml:8", "twice", "line 7"]),
    "missing key": ("  lr: 0.003\n", "", ["run.yaml", "optimizer.lr is missing"]),
    "tab": ("  steps", "\tsteps", ["run.yaml:7", "spaces"]),
    "no space": ("lr: 0.003", "lr:0.003", ["run.yaml:10", "space after"]),
    "two documents": ("output:", "---\noutput:", ["run.yaml:13", "second document"]),
    "missing data": ("ids.npy", "lost.npy", ["run.yaml:4", "data.train", "lost.npy"]),
}


@pytest.mark.parametrize("edit", BAD_EDITS)
def test_a_mistake_in_the_file_is_reported_with_its_line(edit):
    old, new, message = BAD_EDITS[edit]
    path = Path(write_run())
    path.write_text(path.read_text().replace(old, new))
    refused("train", path, saying=message)


ADVICE = {
    "learning_rate": "did you mean optimizer.lr?",
    "optimizer.learning_rate": "did you mean optimizer.lr?",
    "--learning-rate": "did you mean optimizer.lr?",
    "model.config.learning_rate": "did you mean optimizer.lr?",
    "optimizer.max_lr": "did you mean optimizer.lr?",
    "train.max_steps": "did you mean train.steps?",
    "training.steps": "did you mean train.steps?",
    "train.gradient_accumulation_steps": "train.global_batch to that times the accumulation steps",
    "per_device_train_batch_size": "did you mean train.micro_batch? Also set train.global_batch",
    "train.warmup_ratio": "did you mean optimizer.warmup? It counts steps",
    "train.save_steps": "did you mean output.save_every?",
    "checkpoint.interval": "did you mean output.save_every?",
    "train.dtype": "did you mean train.precision?",
    "model.name": "did you mean model.from?",
    "model.hidden_size": "did you mean model.config.hidden_size?",
    "model.config.n_layers": "did you mean num_hidden_layers?",
    "parallel.tp": "there is no tensor or context parallelism",
    "parallel.dp": "the ranks divided by parallel.ep and parallel.pp",
    "seed": "did you mean train.seed?",
    "Train.Global-Batch": "did you mean train.global_batch?",
    "model.confg": "did you mean model.config?",
    "train.foo": "docs/run-file.md lists the keys",
    "optimizer.nesterov": "docs/run-file.md lists the keys",
    "router.type": "docs/run-file.md lists the keys",
    "output.name": "docs/run-file.md lists the keys",
    "model.config.num_shared_experts": "config; remove it",
}


@pytest.mark.parametrize("key", ADVICE)
def test_an_unknown_key_gets_a_suggestion_only_if_one_fits(key):
    refused("train", write_run(), "--", f"{key}=1", saying=[ADVICE[key]])


def test_another_trainers_key_is_reported_with_its_line():
    run = write_run({"train.num_train_epochs": 2})
    refused("train", run, saying=["run.yaml:10", "did you mean train.epochs?"])


def test_no_expert_key_is_suggested_for_a_dense_model():
    run = write_run({"model.config": {**FAMILIES["llama"], "num_experts": 4}})
    refused("train", run, saying=["num_experts is not a key of this model's config; remove it"])


def test_advice_names_only_keys_that_exist():
    table = (ROOT / "src/config/foreign_keys.c").read_text()
    advice = re.sub(r'\{("[^"]*"\s*)+,', "", table)
    named = set(re.findall(r"\b(?:model|data|train|optimizer|router|parallel|output)\.\w+", advice))
    assert len(named) > 30
    assert named <= set(re.findall(r"`(\w+\.\w+)`", (ROOT / "docs/run-file.md").read_text()))


@pytest.mark.parametrize(
    ("key", "path", "part"),
    [
        ("output.dir", "$SCRATCH/run", "$SCRATCH"),
        ("output.dir", "runs/job-${SLURM_JOB_ID}", "${SLURM_JOB_ID}"),
        ("output.dir", "runs/$(date +%F)/a", "$(date +%F)"),
        ("output.dir", "~somebody/run", "~somebody"),
        ("output.dir", "runs/$1", "$1"),
        ("output.dir", "runs/job-$$", "$$"),
        ("data.cache", "$TMPDIR/ids", "$TMPDIR"),
        ("data.train", ["ids.npy", "$DATA/*.txt"], "$DATA"),
        ("model.from", "$MODELS/base", "$MODELS"),
        ("model.config", "$MODELS/config.json", "$MODELS"),
    ],
)
def test_a_path_that_no_shell_has_expanded_is_refused(key, path, part):
    run = write_run({key: path})
    refused("train", run, saying=["run.yaml:", key, f"has {part}, which only a shell expands"])
    assert sorted(os.listdir()) == ["ids.npy", "run.yaml"]


def test_other_dollars_and_tildes_are_part_of_the_name():
    write_run()
    Path("$real").mkdir()
    Path("ids.npy").rename("$real/ids.npy")
    train({"data.train": "$re*/*.npy", "output.dir": "$SCRATCH/run"}, "output.dir=$real/~a/5$")
    assert len(metrics("$real/~a/5$")) == 3
    train({"output.dir": "~/run"}, env={"HOME": "home"})
    assert len(metrics("home/run")) == 3


@pytest.mark.parametrize("content", [b"", b"just words", b"- a\n- list", b"\x00\xff\x01"])
def test_a_file_that_is_not_a_run_file_is_refused(content):
    Path("run.yaml").write_bytes(content)
    refused("train", "run.yaml", saying=["run.yaml"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_and_yaml_spellings_give_the_same_run(encoding):
    train()
    text = Path("run.yaml").read_text().replace("0.003", "3e-3  # résumé").replace("19", "1_9")
    text = text.replace("data:\n", "data:\n  shuffle: True\n  valid:\n")
    Path("other.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    moiety("train", "other.yaml", "output.dir=2024")
    assert results("2024") == results()


def test_later_overrides_win_and_config_keys_merge():
    train({"model.config": {**ODD_MODEL, "num_local_experts": 3}, "train.steps": 2})
    overrides = ["train.steps=9", "train.steps=2", "model.config.num_local_experts=3"]
    train({}, *overrides, "output.dir=other")
    assert results("other") == results()


def test_a_config_may_be_a_file():
    train()
    train({"model.config": "out/latest/config.json"}, "output.dir=other")
    assert results("other") == results()


def test_a_size_that_is_left_out_gets_a_note():
    config = {k: v for k, v in ODD_MODEL.items() if k not in ("num_local_experts", "vocab_size")}
    notes = train({"model.config": config}).stderr
    assert "leaves out num_local_experts" in notes
    assert "leaves out vocab_size" in notes


def test_the_documented_defaults_are_the_real_ones():
    table = re.findall(
        r"^\| `(\w+\.\w+)` \| `([^`]+)` \|", (ROOT / "docs/run-file.md").read_text(), re.M
    )
    assert len(table) > 20
    train()
    train({}, *(f"{key}={value}" for key, value in table), "output.dir=spelled")
    assert results("spelled") == results()


def test_the_run_file_in_the_help_trains():
    example = moiety("train", "--help").stdout.split("every key):\n")[1].split("\n\n")[0]
    Path("run.yaml").write_text(example)
    Path("corpus.txt").write_text("words " * 100)
    moiety("train", "run.yaml", "train={steps: 1, global_batch: 1}")
    assert len(metrics("runs/first")) == 1

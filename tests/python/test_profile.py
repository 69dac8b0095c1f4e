"""Tests that `train --profile` accounts for all of a step's time, and changes no result."""

import json

import pytest
from launch import train_on
from support import RELEASE, metrics, results, train

COMMON_SECTIONS = {
    "embedding",
    "norms",
    "attention: projections",
    "attention: scores",
    "routing and combining",
    "experts: forward",
    "experts: backward",
    "experts: weight gradients",
    "experts: activation",
    "head: GEMMs",
    "head: cross-entropy",
    "gradient norm",
    "optimizer",
    "data loading, logging, other",
}


def test_the_sections_cover_the_steps_after_the_first():
    settings = {"train.steps": 4, "data.valid": "ids.npy"}
    sections = json.loads(train(settings, "--profile", "--json").stdout)["profile"]
    assert set(sections) == COMMON_SECTIONS | {"validation", "saving"}
    logged = sum(line["tokens"] / line["tokens_per_s"] for line in metrics()[1:]) / 3
    untimed = ("saving", "validation", "data loading, logging, other")
    within = sum(seconds for name, seconds in sections.items() if name not in untimed)
    assert within <= logged <= within + sections["data loading, logging, other"]
    train(settings, "output.dir=unprofiled", program=RELEASE)
    assert results() == results("unprofiled")


@pytest.mark.parametrize(("steps", "heading"), [(1, "mean of 1 step "), (3, "mean of 2 steps")])
def test_the_table_is_printed_once_and_adds_up(steps, heading):
    done = train_on(2, {"train.steps": steps}, "--profile")
    _, _, first, *rows, last, besides = done.stdout.splitlines()
    assert besides.startswith("outside the steps, saving took")
    assert first.startswith(heading)
    percentages = {row.rsplit(None, 2)[0]: float(row.split()[-1][:-1]) for row in rows}
    assert set(percentages) == COMMON_SECTIONS | {
        "messages and waiting",
        "gradient reduction",
    }
    assert sum(percentages.values()) == pytest.approx(100, abs=0.05 * len(percentages))
    assert last.split()[::2] == ["all", "100.0%"]


def test_a_finished_run_has_no_profile():
    train(program=RELEASE)
    assert "no step was taken" in train(None, "--profile").stdout
    assert json.loads(train(None, "--profile", "--json").stdout)["profile"] == {}

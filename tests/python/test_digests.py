"""Tests that no bit changes within a numerics version. digest_cases.py says how to add a digest."""

import json

import pytest
from digest_cases import (
    MATRIX_UNITS,
    RUNS,
    bf16_digests,
    digest_file,
    operation_digests,
    run_digest,
)


@pytest.fixture
def stored():
    return json.loads(digest_file().read_text())


def test_every_operation_gives_the_stored_bits(stored):
    assert operation_digests() == stored["operations"]


@pytest.mark.parametrize("unit", MATRIX_UNITS)
def test_every_operation_in_bf16_gives_the_stored_bits(stored, unit):
    assert bf16_digests(unit) == stored[f"bf16 on {unit}"]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_stored_bits(stored, name):
    assert run_digest(name) == stored["runs"][name]


def test_every_stored_digest_has_a_run(stored):
    assert RUNS.keys() == stored["runs"].keys()

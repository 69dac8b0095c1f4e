"""Splits the cases of a long parametrized test between `make test` and `make test-slow`."""

import pytest


def sweep(names, cases, *, quick, **options):
    """Like pytest.mark.parametrize, but marks every case as slow that is not in `quick`.

    `names` is one name, or a tuple of names. If a test has several of these decorators, a
    combination of cases is quick only if each of its cases is quick."""
    cases, quick = list(cases), list(quick)
    assert all(case in cases for case in quick), f"{quick} is not a subset of {cases}"
    marked = [
        pytest.param(
            *((case,) if isinstance(names, str) else case),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]
    return pytest.mark.parametrize(names, marked, **options)

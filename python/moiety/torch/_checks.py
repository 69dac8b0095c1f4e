"""Checking arguments."""

import math
import numbers
from collections.abc import Sequence

MAX_SIZE = 2**31 - 1


def whole_number(name: str, value: object, least: int = 1, most: int = MAX_SIZE) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; use a whole number")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; use {least} to {most}")
    return int(value)


def real_number(name: str, value: object, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; use a number")
    if not math.isfinite(value) or float(value) < least:
        bound = f" of at least {least:g}" if math.isfinite(least) else ""
        raise ValueError(f"{name} is {value}; use a finite number{bound}")
    return float(value)


def one_of(name: str, value: object, choices: Sequence[str]) -> int:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")
    return choices.index(value)


def some_of(names: Sequence[str]) -> str:
    """For a message about a list that may be long."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more

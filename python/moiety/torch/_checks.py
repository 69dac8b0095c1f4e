"""Validates arguments, with messages that name the argument and the fix."""

import math
import numbers
from collections.abc import Sequence

MAX_SIZE = 2**31 - 1


def checked_int(name: str, value: object, minimum: int = 1, maximum: int = MAX_SIZE) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; use an integer")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} is {value}; use {minimum} to {maximum}")
    return int(value)


def checked_float(name: str, value: object, minimum: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; use a number")
    if not math.isfinite(value) or float(value) < minimum:
        bound = f" of at least {minimum:g}" if math.isfinite(minimum) else ""
        raise ValueError(f"{name} is {value}; use a finite number{bound}")
    return float(value)


def checked_choice(name: str, value: object, choices: Sequence[str]) -> int:
    """Returns the index of `value` in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")
    return choices.index(value)


def abbreviated(names: Sequence[str]) -> str:
    """Joins the first three names for a message, and counts the rest."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more

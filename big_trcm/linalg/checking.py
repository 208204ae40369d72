"""Checking the numbers that a user gives as options."""

import math
from numbers import Integral, Real
from typing import Any


def check_seed(seed: Any) -> None:
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise ValueError(f"seed={seed!r} must be a whole number, 0 or more.")


def is_count(value: Any, most: float = math.inf) -> bool:
    """Whether this is a whole number from 1 to ``most``. True is not."""
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 < int(value) <= most


def is_positive(value: Any) -> bool:
    """Whether this is a finite number above 0."""
    return isinstance(value, Real) and 0 < float(value) < math.inf

"""One covariance for each axis of an array.

The covariance of ``array.ravel()``, in C order, is ``kron(factors[0], factors[1], ...)``.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from big_trcm.linalg.operators import Covariance


def unfold(array: np.ndarray, axis: int) -> np.ndarray:
    """A matrix with one row for each position along ``axis``."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def along(act: Callable[[np.ndarray], np.ndarray], array: np.ndarray, axis: int) -> np.ndarray:
    """Apply an operator's method to every line that runs along ``axis``."""
    moved_shape = np.moveaxis(array, axis, 0).shape
    return np.moveaxis(act(unfold(array, axis)).reshape(moved_shape), 0, axis)


def solve_all(factors: Sequence[Covariance], array: np.ndarray) -> np.ndarray:
    """Multiply by the inverse of the Kronecker product."""
    for axis in reversed(range(len(factors))):
        array = along(factors[axis].solve, array, axis)
    return array


def whiten_others(factors: Sequence[Covariance], array: np.ndarray, axis: int) -> np.ndarray:
    """Whiten every axis but one, and unfold along that one."""
    for other, factor in enumerate(factors):
        if other != axis:
            array = along(factor.whiten, array, other)
    return unfold(array, axis)


def precision_diagonal(factors: Sequence[Covariance]) -> np.ndarray:
    """The diagonal of the inverse of the Kronecker product, flat."""
    return functools.reduce(np.kron, [factor.precision_diagonal() for factor in factors])

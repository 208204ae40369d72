"""One covariance for each axis of an array.

The covariance of ``array.ravel()``, in C order, is ``kron(factors[0], factors[1], ...)``.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from big_trcm.linalg.operators import Covariance, Dense, Identity, float_type


def unfold(array: np.ndarray, axis: int) -> np.ndarray:
    """A matrix with one row for each position along ``axis``."""
    return array.transpose(_moves(array.ndim, axis)[0]).reshape(array.shape[axis], -1)


def along(act: Callable[[np.ndarray], np.ndarray], array: np.ndarray, axis: int) -> np.ndarray:
    """Apply an operator's method to every line that runs along ``axis``."""
    there, back = _moves(array.ndim, axis)
    moved = array.transpose(there)
    return act(moved.reshape(len(moved), -1)).reshape(moved.shape).transpose(back)


def contract(array: np.ndarray, matrix: np.ndarray, axis: int) -> np.ndarray:
    """Sum ``axis`` against the rows of ``matrix``, without moving the array in memory."""
    order = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    stored, at = array.transpose(order), order.index(axis)
    before, after = stored.shape[:at], stored.shape[at + 1 :]
    if math.prod(after) == 1:
        product = stored.reshape(-1, len(matrix)) @ matrix
    else:
        product = matrix.T @ stored.reshape(math.prod(before), len(matrix), -1)
    return product.reshape(*before, -1, *after).transpose([*map(order.index, range(array.ndim))])


def solve_all(factors: Sequence[Covariance], array: np.ndarray) -> np.ndarray:
    """Multiply by the inverse of the Kronecker product."""
    for axis, factor in reversed([*enumerate(factors)]):
        if isinstance(factor, Dense) and array.ndim > 2:
            array = contract(array, np.asarray(factor.precision, float_type(array)), axis)
        else:
            array = along(factor.solve, array, axis)
    return array


def whiten_others(factors: Sequence[Covariance], array: np.ndarray, axis: int) -> np.ndarray:
    """Whiten every axis but one, and unfold along that one."""
    for other, factor in enumerate(factors):
        if other == axis or isinstance(factor, Identity):
            continue
        if isinstance(factor, Dense):
            array = contract(array, np.asarray(factor.inverse_root.T, float_type(array)), other)
        else:
            array = along(factor.whiten, array, other)
    return unfold(array, axis)


def precision_diagonal(factors: Sequence[Covariance]) -> np.ndarray:
    """The diagonal of the inverse of the Kronecker product, flat."""
    return flat_outer([factor.precision_diagonal() for factor in factors])


def flat_outer(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """The Kronecker product of vectors; of none, a single 1."""
    return functools.reduce(np.multiply.outer, vectors, np.ones(1)).ravel()


@functools.cache
def _moves(ndim: int, axis: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The transposes that bring an axis to the front, and back. `np.moveaxis` is far slower."""
    there = (axis % ndim, *(other for other in range(ndim) if other != axis % ndim))
    return there, tuple(map(there.index, range(ndim)))

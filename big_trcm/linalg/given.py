"""Covariances as a user gives them, checked and made into safe operators."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, LowRankPlusDiagonal
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision

_LARGEST_DENSIFIED = 10_000


def as_covariance(value: Any, size: int, name: str) -> Covariance:
    """An operator of this size, from an operator or from a dense or sparse covariance matrix."""
    operator = value if isinstance(value, Covariance) else _from_matrix(value, name)
    if operator.size != size:
        raise ValueError(
            f"{name} has size {operator.size}, but that axis of the data has length {size}. "
            "Give one covariance for each axis, in the order of the axes."
        )
    try:
        _check(operator, name)
    except (np.linalg.LinAlgError, RuntimeError) as error:
        raise ValueError(
            f"{name} is not positive definite. If it was estimated from few samples or "
            "thresholded, add a small multiple of the identity to it."
        ) from error
    return operator


def in_safe_units(covariance: Covariance) -> Covariance:
    """A multiple of the covariance, so far from overflow that products of several are too.

    Independent groups may get different multiples. A conditional mean is the same for any.
    """
    if isinstance(covariance, BlockDiagonal):
        return replace(covariance, blocks=tuple(map(in_safe_units, covariance.blocks)))
    log_variance = covariance.log_determinant() / covariance.size
    if abs(log_variance) < 30:
        return covariance
    return covariance.scaled(np.full(covariance.size, np.exp(-log_variance / 2)))


def _from_matrix(value: Any, name: str) -> Covariance:
    sparse = scipy.sparse.issparse(value)
    matrix: Any = value if sparse else np.asarray(value)
    if matrix.dtype.kind not in "biuf" or matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"{name} must be a covariance operator or a square matrix of real numbers, not an "
            f"array of shape {matrix.shape} and dtype {matrix.dtype}. For a vector of variances "
            "use big_trcm.Diagonal."
        )
    diagonal = matrix.diagonal().astype(float)
    if (matrix.count_nonzero() if sparse else np.count_nonzero(matrix)) == np.count_nonzero(
        diagonal
    ):
        return Diagonal(diagonal)
    if sparse and len(diagonal) > _LARGEST_DENSIFIED:
        raise ValueError(
            f"{name} is a sparse covariance of size {len(diagonal):,}, whose inverse is dense; "
            f"the limit is {_LARGEST_DENSIFIED:,}. Give a sparse inverse instead, as "
            "big_trcm.SparsePrecision."
        )
    return Dense((matrix.toarray() if sparse else matrix).astype(float, copy=False))


def _check(operator: Covariance, name: str) -> None:
    match operator:
        case BlockDiagonal():
            for members, block in operator.groups():
                as_covariance(block, len(members), f"A block of {name}")
            return
        case Dense(matrix) | SparsePrecision(matrix):
            _check_finite(matrix, name)
            if abs(matrix - matrix.T).max() > 1e-6 * abs(matrix).max():
                raise ValueError(f"{name} is not symmetric. Use (matrix + matrix.T) / 2.")
        case LowRankPlusDiagonal(matrix):
            _check_finite(matrix, name)
        case InverseCholesky(matrix, order):
            _check_finite(matrix, name)
            _check_triangular(matrix, order, name)
    with np.errstate(all="ignore"):
        if not np.isfinite(operator.log_determinant()):
            raise np.linalg.LinAlgError


def _check_finite(matrix: Any, name: str) -> None:
    if not np.isfinite(matrix.data if scipy.sparse.issparse(matrix) else matrix).all():
        raise ValueError(f"{name} holds NaN or infinity; a covariance must be finite.")


def _check_triangular(factor: scipy.sparse.csr_array, order: np.ndarray, name: str) -> None:
    ranks, (rows, columns) = np.argsort(order), factor.nonzero()
    complete = np.array_equal(np.sort(order), np.arange(factor.shape[0]))
    if not complete or (ranks[columns] > ranks[rows]).any():
        raise ValueError(
            f"The factor of {name} is not lower triangular in its order. Give an order that lists "
            "each line once, after the lines that its row of the factor uses."
        )

"""Regressing each row on a few vectors, over the cells that it has."""

import numpy as np

from big_trcm.linalg.compiled import compiled
from big_trcm.linalg.submatrices import solve_submatrices

# Gives a row with too few cells its shortest solution, and is too small to bias any other.
_LEAST_RIDGE = 1e-10
_WIDEST_PROJECTOR = 400


def regress(rows: np.ndarray, basis: np.ndarray, ridge: np.ndarray | float = 0.0) -> np.ndarray:
    """The coefficients, (rows, rank), with a ``ridge`` on each. An empty row gets NaN."""
    basis = np.require(basis, float, ["C", "W"])
    rows = np.array(rows, float, order="C")
    gaps = zero_gaps(rows)
    scores = rows @ basis
    solve_rows(gaps, basis, ridge, scores)
    scores[gaps.all(axis=1)] = np.nan
    return scores


def solve_rows(
    gaps: np.ndarray, basis: np.ndarray, ridge: np.ndarray | float, products: np.ndarray
) -> None:
    """Turn the products of zero-filled rows with the basis into coefficients, in place."""
    penalty = np.diag(np.zeros(basis.shape[1]) + ridge + _LEAST_RIDGE)
    full = basis.T @ basis + penalty
    width, rank = basis.shape
    if width > _WIDEST_PROJECTOR or gaps.mean() * width > 1.5 * rank:
        _solve_rows(gaps, basis, full, penalty, products)
        return
    # With few gaps to a row, it is cheaper to solve for the gaps than for the coefficients.
    inverse = np.linalg.inv(full)
    fills = products @ (inverse @ basis.T)
    solve_submatrices(np.eye(width) - basis @ inverse @ basis.T, gaps, fills)
    products[:] = (products + (fills * gaps) @ basis) @ inverse


# Gaps fall at random, so these loops select values where numpy's would mispredict branches.


@compiled
def zero_gaps(rows: np.ndarray) -> np.ndarray:
    """Set the gaps to zero in place, and return their mask."""
    gaps = np.empty(rows.shape, np.bool_)
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            value = rows[i, j]
            gaps[i, j], rows[i, j] = value != value, value if value == value else 0.0
    return gaps


@compiled
def fill_gaps(rows: np.ndarray, gaps: np.ndarray, fitted: np.ndarray) -> float:
    """Add a fit to the zeroed gaps in place, and return its squared error in the other cells."""
    residual = 0.0
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            rows[i, j] += gaps[i, j] * fitted[i, j]
            residual += (rows[i, j] - fitted[i, j]) ** 2
    return residual


@compiled
def _solve_rows(
    gaps: np.ndarray, basis: np.ndarray, full: np.ndarray, empty: np.ndarray, scores: np.ndarray
) -> None:
    width, rank = basis.shape
    chosen, factor = np.empty((width, rank)), np.empty((rank, rank))
    columns, factorized_full = np.empty(width + 1, np.uint64), False
    for row in range(len(gaps)):
        n_gaps = gaps[row].sum()
        if n_gaps or not factorized_full:
            # Take the gaps from the whole Gram matrix or add up the rest, whichever are fewer.
            subtract, count = 2 * n_gaps < width, 0
            for column in range(width):
                columns[count] = column
                count += gaps[row, column] == subtract
            for at in range(count):
                for a in range(rank):
                    chosen[at, a] = basis[columns[at], a]
            np.dot(chosen[:count].T, chosen[:count], factor)
            start, sign = (full, -1.0) if subtract else (empty, 1.0)
            for a in range(rank):
                for b in range(a + 1):
                    value = start[a, b] + sign * factor[a, b]
                    for c in range(b):
                        value -= factor[a, c] * factor[b, c]
                    # The diagonal holds reciprocals.
                    factor[a, b] = (
                        value * factor[b, b] if b < a else max(value, empty[a, a]) ** -0.5
                    )
            factorized_full = n_gaps == 0
        score = scores[row]
        for a in range(rank):
            value = score[a]
            for c in range(a):
                value -= factor[a, c] * score[c]
            score[a] = value * factor[a, a]
        for a in range(rank - 1, -1, -1):
            score[a] *= factor[a, a]
            for c in range(a):
                score[c] -= factor[a, c] * score[a]

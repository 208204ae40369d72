"""The exact graphical lasso of a dense matrix: screening, starting, stopping and certifying.

It maximizes log |Θ| − tr(SΘ) − α Σ|Θᵢⱼ|, the diagonal included.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import connected_components

from big_trcm.covariance.glasso_sweeps import sweep
from big_trcm.linalg.compiled import compiled

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]

# Changes below this are rounding, so further sweeps cannot help.
_ROUNDING = 1e-15


@dataclass(frozen=True, eq=False)
class Solution:
    """A precision matrix as rows, columns and values, and how the solver ended."""

    entries: Entries
    log_determinant: float
    residual: float
    n_iter: int

    def renumbered(self, numbers: np.ndarray) -> "Solution":
        rows, columns, values = self.entries
        entries = numbers[rows], numbers[columns], values
        return Solution(entries, self.log_determinant, self.residual, self.n_iter)

    def matrix(self, size: int) -> scipy.sparse.csr_array:
        rows, columns, values = self.entries
        return scipy.sparse.csr_array((values, (rows, columns)), shape=(size, size))


def joined(parts: Iterable[Solution]) -> Solution:
    """The solution for several independent groups of variables."""
    parts = list(parts)
    rows, columns, values = map(np.concatenate, zip(*(p.entries for p in parts), strict=True))
    return Solution(
        (rows, columns, values),
        sum(part.log_determinant for part in parts),
        max(part.residual for part in parts),
        max(part.n_iter for part in parts),
    )


def isolated(numbers: np.ndarray, variances: np.ndarray, alpha: float) -> Solution:
    """The solution for variables that have no edges."""
    values = 1 / (variances[numbers] + alpha)
    return Solution((numbers, numbers, values), float(np.log(values).sum()), 0.0, 0)


def split(labels: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The variables that are alone with their label, and the groups of the others."""
    counts = np.bincount(labels)
    order = np.argsort(labels, kind="stable")
    grouped = order[counts[labels[order]] > 1]
    groups = np.split(grouped, np.cumsum(counts[counts > 1]))[:-1]
    return np.flatnonzero(counts[labels] == 1), groups


def screen(moments: np.ndarray, alpha: float) -> np.ndarray:
    """Label the components of the graph |S| > α, which are those of the solution."""
    rows, columns = np.divmod(np.flatnonzero((moments > alpha) | (moments < -alpha)), len(moments))
    graph = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), moments.shape)
    return connected_components(graph, directed=False)[1]


def solve(
    moments: np.ndarray, alpha: float, start: np.ndarray | None, rtol: float, max_iter: int
) -> Solution:
    """Solve each component in turn. ``start`` is a dense precision matrix, or None."""
    alone, groups = split(screen(moments, alpha))
    parts = [isolated(alone, moments.diagonal(), alpha)]
    for group in groups:
        within = np.ix_(group, group)
        guess = None if start is None else start[within]
        parts.append(
            solve_component(moments[within], alpha, guess, rtol, max_iter).renumbered(group)
        )
    return joined(parts)


def solve_component(
    moments: np.ndarray, alpha: float, start: np.ndarray | None, rtol: float, max_iter: int
) -> Solution:
    """Sweep until the optimality conditions hold to ``rtol``. Overwrites both matrices.

    Works in units that give the fitted covariance a unit diagonal, and measures the residual
    there. The precision is positive definite even if ``max_iter`` comes first.
    """
    scales = 1 / np.sqrt(moments.diagonal() + alpha)
    weights = np.sqrt(alpha) * scales
    moments *= scales
    moments *= scales[:, None]
    if start is not None:
        start /= scales
        start /= scales[:, None]
    dual, coefficients = _starting_point(moments, weights, start)
    unexplained = np.ones(len(dual))
    # A regression that errs by a good part of the penalty could leave the next without a solution.
    loosest = 0.02 * float(weights.min()) ** 2
    change, goal = 1.0, rtol
    for n_iter in range(1, max_iter + 1):
        tolerance = max(min(0.01 * change, loosest), _ROUNDING)
        change = sweep(moments, dual, coefficients, unexplained, weights, tolerance)
        change = max(change, tolerance)
        last = n_iter == max_iter or change <= 10 * _ROUNDING
        if change <= goal or last:
            precision = _precision(coefficients, unexplained)
            entries = _nonzero(precision)
            log_determinant, residual = _certify(precision, entries, moments, weights)
            if residual <= rtol or last:
                break
            goal = change * max(0.5 * rtol / residual, 1e-3)
    if residual == np.inf:
        precision = dual.copy()
        _invert(precision)
        entries = _nonzero(precision)
        log_determinant, residual = _certify(precision, entries, moments, weights)
    rows, columns, values = entries
    entries = rows, columns, values * (scales[rows] * scales[columns])
    return Solution(entries, log_determinant + 2 * np.log(scales).sum(), residual, n_iter)


def is_definite(matrix: np.ndarray) -> bool:
    """Whether a symmetric matrix has a Cholesky factor, with which it is overwritten."""
    return not lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)[1]


def _starting_point(
    moments: np.ndarray, weights: np.ndarray, start: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """A positive definite dual within the box, and coefficients to go with it."""
    dual = moments * (1 - _free_shrinkage(moments, weights))
    np.fill_diagonal(dual, 1)
    if start is None:
        return dual, np.zeros(dual.shape)
    coefficients = start / -start.diagonal()[:, None]
    np.fill_diagonal(coefficients, 0)
    if _invert(start) is not None:
        _clip_to_box(start, moments, weights)
        # Clipping can spoil definiteness, and the cold start has some to spare.
        for _ in range(3):
            if is_definite(start.copy()):
                return start, coefficients
            start += dual
            start /= 2
    return dual, coefficients


def _invert(matrix: np.ndarray) -> float | None:
    """Invert in place and return the log-determinant, or None if it is not positive definite."""
    if not is_definite(matrix):
        return None
    log_determinant = 2 * float(np.log(matrix.diagonal()).sum())
    lapack.dpotri(matrix.T, lower=True, overwrite_c=True)
    _fill_lower(matrix)
    return log_determinant


def _nonzero(matrix: np.ndarray) -> Entries:
    rows, columns = np.divmod(np.flatnonzero(matrix != 0), len(matrix))
    return rows, columns, matrix[rows, columns]


def _certify(
    precision: np.ndarray, entries: Entries, moments: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """The log-determinant, and how far Θ⁻¹ − S is from a subgradient of the penalty."""
    log_determinant = _invert(precision)
    if log_determinant is None:
        return np.nan, np.inf
    rows, columns, values = entries
    pull = np.sign(values) * weights[rows] * weights[columns]
    on_edges = np.abs(precision[rows, columns] - moments[rows, columns] - pull).max()
    return log_determinant, max(float(on_edges), _clip_to_box(precision, moments, weights))


@compiled
def _precision(coefficients: np.ndarray, unexplained: np.ndarray) -> np.ndarray:
    """The mean of what the regressions at the two ends of each edge imply."""
    precision = np.zeros(coefficients.shape)
    for i in range(len(precision)):
        for j in range(len(precision)):
            if coefficients[i, j] != 0:
                half = coefficients[i, j] / unexplained[i] / 2
                precision[i, j] = precision[j, i] = precision[i, j] - half
        precision[i, i] = 1 / unexplained[i]
    return precision


@compiled
def _free_shrinkage(moments: np.ndarray, weights: np.ndarray) -> float:
    """The largest share by which all covariances can shrink and stay within the box."""
    share = 1.0
    for i in range(len(moments)):
        for j in range(i):
            if share * abs(moments[i, j]) > weights[i] * weights[j]:
                share = weights[i] * weights[j] / abs(moments[i, j])
    return share


@compiled
def _clip_to_box(dual: np.ndarray, moments: np.ndarray, weights: np.ndarray) -> float:
    """Clip in place and set the diagonal to one. Returns the largest move of the clipping."""
    largest = 0.0
    for i in range(len(dual)):
        for j in range(len(dual)):
            gap, penalty = dual[i, j] - moments[i, j], weights[i] * weights[j]
            if abs(gap) > penalty:
                largest = max(largest, abs(gap) - penalty)
                dual[i, j] = moments[i, j] + np.copysign(penalty, gap)
        dual[i, i] = 1.0
    return largest


@compiled
def _fill_lower(matrix: np.ndarray) -> None:
    for first in range(0, len(matrix), 16):
        for i in range(first, len(matrix)):
            for j in range(first, min(first + 16, i)):
                matrix[i, j] = matrix[j, i]

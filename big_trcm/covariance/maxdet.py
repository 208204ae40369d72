"""The approximation for a component that is too large to solve: a bounded-degree max-det factor.

Variables are put in a random order, which mixes coarse and fine scales. Each is regressed on the
few earlier ones that it is most correlated with, by the lasso that the exact solver would start
from. The standardized residuals form a triangular factor L, and Θ = LᵀL is positive definite.
"""

from dataclasses import dataclass

import numpy as np

from big_trcm.covariance.glasso_exact import cold_start, loosest_tolerance, to_unit_diagonal
from big_trcm.covariance.glasso_solution import Solution
from big_trcm.covariance.glasso_sweeps import lasso

N_NEIGHBORS = 47
# Only smooth fields gain from so many, so all but the first few must be clearly correlated.
_ALWAYS_KEPT, _CLEAR_CORRELATION = 15, 0.15
_TOLERANCE = 1e-10
_LEAST_UNEXPLAINED = 1e-12


@dataclass(frozen=True)
class LocalFit:
    """With a ``ridge`` there is no lasso, and α only rules out neighbors of smaller covariance."""

    alpha: float
    ridge: float | None = None


def no_neighbors(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The empty lists that `keep_strongest` fills: neighbors, and their strengths."""
    return np.full((size, N_NEIGHBORS), -1, np.int32), np.zeros((size, N_NEIGHBORS), np.float32)


def families(members: np.ndarray, neighbors: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """A row for each member: itself, then its ``neighbors``, which index the members, then −1s."""
    clear = (correlations > _CLEAR_CORRELATION) | (np.arange(N_NEIGHBORS) < _ALWAYS_KEPT)
    members = members.astype(np.int32)
    return np.column_stack([members, np.where(clear & (neighbors >= 0), members[neighbors], -1)])


def factor_rows(groups: np.ndarray, grams: np.ndarray, fit: LocalFit) -> Solution:
    """The rows of L for these families, from the covariance matrix of each."""
    rows = np.zeros(groups.shape)
    for row, gram, size in zip(rows, grams, (groups >= 0).sum(axis=1), strict=True):
        row[:size] = _regress(gram[:size, :size], fit)
    trace = float(np.vecdot(rows, np.vecdot(grams, rows[:, None])).sum())
    family, slot = np.nonzero(rows)
    entries = groups[family, 0], groups[family, slot], rows[family, slot]
    return Solution(entries, 2 * float(np.log(rows[:, 0]).sum()), trace)


def _regress(gram: np.ndarray, fit: LocalFit) -> np.ndarray:
    """The weights that give the standardized residual of the first variable."""
    moments = gram.copy()
    scales, weights = to_unit_diagonal(moments, fit.alpha)
    beta = np.zeros(len(moments) - 1)
    if fit.ridge is None:
        fitted = cold_start(moments, weights)
        tolerance = min(_TOLERANCE, loosest_tolerance(weights))
        lasso(fitted[1:, 1:].copy(), moments[0, 1:], weights[0] * weights[1:], beta, tolerance)
    else:
        fitted = moments + np.diag(fit.ridge * scales**2 + _LEAST_UNEXPLAINED)
        kept = 1 + np.flatnonzero(np.abs(gram[0, 1:]) > fit.alpha)
        beta[kept - 1] = np.linalg.solve(fitted[kept][:, kept], fitted[0, kept])
    unexplained = max(fitted[0, 0] - beta @ fitted[1:, 1:] @ beta, _LEAST_UNEXPLAINED)
    return np.concatenate([[1.0], -beta]) * scales / np.sqrt(unexplained)

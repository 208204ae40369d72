"""The covariance that maximizes log |Θ| − tr(SΘ) − α Σ|Θᵢⱼ| over its inverse Θ, as an operator."""

import numpy as np

from big_trcm.covariance.glasso_exact import solve
from big_trcm.covariance.glasso_solution import Stopping
from big_trcm.linalg.operators import Covariance
from big_trcm.linalg.sparse_operators import SparsePrecision


def l1_from_moments(
    moments: np.ndarray,
    alpha: float,
    start: Covariance | None = None,
    *,
    rtol: float = 1e-6,
    max_iter: int = 1000,
) -> SparsePrecision:
    """From a positive semidefinite matrix S, which may be singular if ``alpha`` is positive.

    ``start`` may be the estimate for any other matrix or penalty: it changes only the time.
    Entry (i, j) meets its optimality condition to ``rtol * sqrt((Sᵢᵢ + α)(Sⱼⱼ + α))``, unless
    ``max_iter`` sweeps come first. The precision is positive definite either way.
    """
    symmetric = np.add(moments, moments.T, dtype=float, order="C") / 2
    size = len(symmetric)
    guess = None if start is None else np.asarray(start.solve(np.eye(size)), float)
    return SparsePrecision(solve(symmetric, float(alpha), guess, Stopping(rtol, max_iter)).matrix(size))

"""The covariance that maximizes log |Θ| − tr(SΘ) − α Σ|Θᵢⱼ| over its inverse Θ, as an operator."""

import numpy as np
import scipy.sparse

from big_trcm.covariance.edge_search import as_bands
from big_trcm.covariance.glasso_data import StreamedMoments
from big_trcm.covariance.glasso_exact import solve
from big_trcm.covariance.glasso_fitting import Settings, fit_path
from big_trcm.covariance.glasso_solution import Stopping, as_operator, factor_order
from big_trcm.covariance.maxdet import N_NEIGHBORS
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Covariance
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision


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
    guess = (
        None if start is None else scipy.sparse.csr_array(start.solve(np.eye(size)), dtype=float)
    )
    return SparsePrecision(
        solve(symmetric, np.arange(size), float(alpha), guess, Stopping(rtol, max_iter)).matrix(
            size
        )
    )


def l1_from_blocks(
    engine: Engine,
    blocks: RowBlocks,
    alpha: float,
    *,
    transpose: bool = False,
    max_exact: int = 2000,
    seed: int = 0,
    rtol: float = 1e-6,
    max_iter: int = 1000,
) -> tuple[SparsePrecision | InverseCholesky, bool]:
    """From complete, centred blocks X, with S = XXᵀ / n_columns; also whether it is approximate.

    With ``transpose`` the columns are the variables, and S = XᵀX / n_rows. The blocks are read
    once, into a working copy. Components of more than ``max_exact`` variables get the max-det
    approximation.

    The lasso leaves correlated whatever has less variance than α, which in a smooth field is
    most of what sets neighbors apart. So the approximation uses α as a threshold, and as a ridge
    that fades as the samples come to outnumber the neighbors.
    """
    size = blocks.shape[transpose]
    moments = StreamedMoments.of_centred(
        engine, as_bands(engine, blocks, transpose=transpose), size
    )
    share = min(N_NEIGHBORS / len(moments.columns), 1) ** 2
    settings = Settings(Stopping(rtol, max_iter), max_exact, seed, share)
    (fit,) = fit_path(moments, [float(alpha)], settings)
    operator = as_operator(
        fit.exact.matrix(size), fit.factor.matrix(size), factor_order(size, seed)
    )
    return operator, isinstance(operator, InverseCholesky)

"""The conditional mean of the gaps of one block in memory.

Under a Kronecker covariance with precision P, the conditional mean is the completion R of the
residuals for which P·R is zero in every gap. Alternating conditional expectations (ACE) sweep
rows and columns towards that point; conjugate gradients reach the same one in far fewer steps.
"""

from collections.abc import Sequence

import numpy as np

from big_trcm.conditioning.products import GapProducts
from big_trcm.linalg.conjugate_gradients import Solution, conjugate_gradients
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity
from big_trcm.linalg.submatrices import solve_submatrices

_SLAB_CELLS = 2**17


def solve_gaps(
    residuals: np.ndarray,
    gaps: np.ndarray,
    factors: Sequence[Covariance],
    *,
    rtol: float,
    max_iter: int,
    uncertainty: np.ndarray | None = None,
) -> Solution[np.ndarray]:
    """The conditional mean of the cells at the flat positions ``gaps``.

    ``residuals`` is C-ordered, has one axis for each factor, and holds a first guess in the gaps.
    ``uncertainty`` is passed on to `solve_rows`, where that applies.
    """
    if _lines_are_independent(factors):
        rows = residuals.reshape(-1, factors[-1].size)
        value = solve_rows(rows, gaps, factors[-1], uncertainty)  # type: ignore[arg-type]
        return Solution(value, True, 1, 0.0)
    products = GapProducts.of(gaps, factors, residuals.dtype)
    step = conjugate_gradients(
        products.multiply,
        -products.pull(residuals),
        products.precondition,
        rtol=rtol,
        max_iter=max_iter,
        rough=products.rough,
    )
    return step.with_value(residuals.take(gaps) + step.value)


def rows_are_independent(factors: Sequence[Covariance]) -> bool:
    """Whether `solve_rows` applies."""
    return len(factors) == 2 and _lines_are_independent(factors)


def _lines_are_independent(factors: Sequence[Covariance]) -> bool:
    *leading, last = factors
    return isinstance(last, Dense) and all(isinstance(f, Identity | Diagonal) for f in leading)


def solve_rows(
    residuals: np.ndarray,
    gaps: np.ndarray,
    covariance: Dense,
    uncertainty: np.ndarray | None = None,
) -> np.ndarray:
    """Solve each row exactly, for independent rows with this covariance.

    The rows' conditional covariances are added into ``uncertainty``, if given. A row that is
    mostly missing is solved through its observed cells, as that is the smaller system.
    """
    n_rows, width = residuals.shape
    missing = np.zeros(residuals.shape, bool)
    missing.ravel()[gaps] = True
    mostly_missing = 2 * missing.sum(axis=1) > width
    sums = [None, None] if uncertainty is None else np.zeros((2, width, width))
    values = []
    step = max(_SLAB_CELLS // width, 256)
    for start in range(0, n_rows, step):
        holes, sparse = missing[start : start + step], mostly_missing[start : start + step]
        slab = np.where(holes, np.float64(0), residuals[start : start + step])
        if not sparse.all():
            pull = -slab[~sparse] @ covariance.precision
            solve_submatrices(covariance.precision, holes[~sparse], pull, sums[0])
            slab[~sparse] = pull
        if sparse.any():
            weights = slab[sparse]
            solve_submatrices(covariance.matrix, ~holes[sparse], weights, sums[1])
            slab[sparse] = weights @ covariance.matrix
        values.append(slab[holes].astype(residuals.dtype))
    if uncertainty is not None:
        of_missing, of_observed = (upper + np.triu(upper, 1).T for upper in np.asarray(sums))
        uncertainty += of_missing
        if mostly_missing.any():
            matrix = covariance.matrix
            uncertainty += mostly_missing.sum() * matrix - matrix @ of_observed @ matrix
    return np.concatenate(values)

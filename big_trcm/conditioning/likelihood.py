"""`log_likelihood`: the marginal density of the observed cells under known parameters.

With P the precision of all cells, m the gaps, and R the residuals completed by their conditional
mean, −2 log density = observed · log 2π − log|P| + log|P_mm| + RᵀPR.
"""

import math
import os
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from big_trcm.conditioning.blockwise import fill_residuals
from big_trcm.conditioning.determinants import scaled_log_determinant
from big_trcm.conditioning.known import Known
from big_trcm.conditioning.means import gap_mask
from big_trcm.conditioning.moments import QUADRATURE_RTOL
from big_trcm.conditioning.transforming import apply_along_axes
from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import Dim
from big_trcm.data.survey import Survey, survey
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.layout import row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.checking import check_seed
from big_trcm.linalg.kronecker import unfold
from big_trcm.linalg.operators import Covariance
from big_trcm.linalg.parts import components
from big_trcm.linalg.roots import whitening
from big_trcm.linalg.stopping import check_stopping, warn_unconverged


class LogLikelihood(float):
    """A float that knows its ``standard_error``, which is zero unless it had to be estimated."""

    standard_error: float

    def __new__(cls, value: float, standard_error: float = 0.0) -> Self:
        number = super().__new__(cls, value)
        number.standard_error = standard_error
        return number


def log_likelihood(
    x: Any,
    covariances: Sequence[Any],
    *,
    mean: Any = 0.0,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    seed: int = 0,
    rtol: float = 1e-8,
    max_iter: int = 10_000,
    progress: bool | None = None,
) -> LogLikelihood:
    """The log density of the observed cells under ``N(mean, kron(*covariances))``.

    Gaps, and cells whose mean is NaN, are integrated out. That is exact for each independent
    group of up to 3,000 gaps. For larger groups one term is estimated without bias, from probes
    that ``seed`` fixes. The other parameters are those of `conditional_mean`.

    Returns
    -------
    float
        With the attribute ``standard_error``.

    Examples
    --------
    >>> value = log_likelihood([[0.0, np.nan]], [[[1.0]], [[1.0, 0.5], [0.5, 1.0]]])
    >>> round(value, 4), value.standard_error
    (-0.9189, 0.0)
    """
    check_stopping(rtol, max_iter)
    check_seed(seed)
    data = as_labelled(x, variable=variable)
    known = Known.of(data, covariances, mean, dim)
    with Engine(memory, scratch, progress) as engine:
        residuals = known.mean.residuals(
            row_blocks(engine, data.values, known.layout, np.dtype(float))
        )
        found = survey(engine, residuals)
        observed = _observed_by_line(found, known.factors)
        kept = [*map(_lines_that_matter, known.factors, observed)]
        n_observed = int(found.column_counts.sum())
        n_gaps = math.prod(int(lines.sum()) for lines in kept) - n_observed
        residuals = _without_other_lines(residuals, kept)

        factors = known.safe_factors
        filled = fill_residuals(engine, residuals, n_gaps, factors, rtol=rtol, max_iter=max_iter)
        white = apply_along_axes(engine, filled.value, [*map(whitening, known.factors)])
        squares = white.map(engine, _sum_of_squares, label="adding up", cell_bytes=32)
        deviance = math.fsum(part for _, part in squares)
        of_gaps = scaled_log_determinant(
            engine, gap_mask(residuals), n_gaps, factors, seed=seed, max_iter=max_iter
        )
    for solution, target in (filled, rtol), (of_gaps, QUADRATURE_RTOL):
        if not solution.converged:
            warn_unconverged("The solver", solution.n_iter, solution.relative_residual, target, 2)
    deviance += n_observed * math.log(2 * math.pi) + of_gaps.value.value
    deviance += _log_scales(known.factors, observed, kept)
    return LogLikelihood(-deviance / 2, of_gaps.value.standard_error / 2)


def _observed_by_line(found: Survey, factors: Sequence[Covariance]) -> list[np.ndarray]:
    counts = found.column_counts.reshape([factor.size for factor in factors[1:]])
    return [found.row_counts, *(unfold(counts, axis).sum(axis=1) for axis in range(counts.ndim))]


def _lines_that_matter(factor: Covariance, observed: np.ndarray) -> np.ndarray:
    """All but the empty lines that are independent of the rest, such as land in a sea field."""
    if observed.all():
        return observed > 0
    labels = components(factor)
    return (observed > 0) | (np.bincount(labels)[labels] > 1)


def _without_other_lines(residuals: RowBlocks, kept: list[np.ndarray]) -> RowBlocks:
    """Zeros in the lines that do not matter, which then add nothing to any sum."""
    if all(lines.all() for lines in kept):
        return residuals
    columns = np.all(np.meshgrid(*kept[1:], indexing="ij"), axis=0)
    rows = [kept[0][at] for at in residuals.rows]
    return residuals.deferred(_zero_outside, rows, [columns.ravel()] * len(rows))


def _log_scales(
    factors: Sequence[Covariance], observed: list[np.ndarray], kept: list[np.ndarray]
) -> float:
    """−log|P| of the kept lines, plus the logarithm of P's diagonal in each of their gaps."""
    total, n_cells = 0.0, math.prod(int(lines.sum()) for lines in kept)
    for factor, counts, lines in zip(factors, observed, kept, strict=True):
        logarithms = np.log(factor.precision_diagonal(), dtype=float)
        length = n_cells // int(lines.sum())
        total += length * (factor.log_determinant() + logarithms.sum()) - counts @ logarithms
    return float(total)


def _zero_outside(block: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.where(rows[:, None] & columns, block, 0)


def _sum_of_squares(block: np.ndarray) -> float:
    return float(np.square(block).sum())

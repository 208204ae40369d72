"""Filling scattered gaps ahead of an SVD."""

from typing import Any

import numpy as np

from big_trcm.data.survey import survey
from big_trcm.decomposition.fraa_completion import RTOL, Settings, complete
from big_trcm.decomposition.fraa_selection import Validation, sample_rows
from big_trcm.decomposition.svd_matrix import Adjustment
from big_trcm.decomposition.svd_standardizing import Lines, Standardized, reciprocal
from big_trcm.engine.sweeps import Sweeper
from big_trcm.linalg.stopping import warn_unconverged


def complete_for_svd(
    data: Standardized, rank: float, seed: int, max_iter: int
) -> tuple[Sweeper, bool]:
    """The data with its gaps filled, and whether that converged.

    The fit is to the standardized data. Its means are only rough, so each centered
    side gets one more component to correct them. For a share of the energy, the rank is chosen on
    held-out cells.
    """
    engine, blocks = data.matrix.source.engine, data.matrix.source.as_blocks()
    by_column = Adjustment(*_adjustment(data.columns, blocks.shape[1]))
    # Rows are short, and taking out the mean of their few observed cells fills the gaps worse.
    row_means, row_factors = _adjustment(data.rows, blocks.shape[0])
    used = data.live_rows & (row_factors > 0)
    level = row_means[used].sum() / max(used.sum(), 1)
    by_row = Adjustment(np.where(row_factors > 0, level, row_means), row_factors)
    sides = [by_row[rows] for rows in blocks.rows], [by_column] * len(blocks.rows)
    adjusted = any(a is not None for side in (data.rows, data.columns) for a in vars(side).values())
    blocks = blocks.deferred(_apply, *sides) if adjusted else blocks
    found, settings = survey(engine, blocks), Settings(1.0, RTOL, max_iter, seed)
    if rank < 1:
        validation = Validation.of(engine, sample_rows(engine, blocks, found, seed), settings)
        rank = engine.stages.once("choosing the rank", validation.best_rank)
    else:
        rank += (data.rows.mean is not None) + (data.columns.mean is not None)
    fit = complete(engine, blocks, found, int(rank), settings)
    if not fit.converged:
        warn_unconverged("Filling the gaps", fit.n_iter, fit.change, RTOL, 4)
    filled = fit.filled(blocks)
    filled = filled.deferred(_undo, *sides) if adjusted else filled
    return Sweeper.of_blocks(engine, filled, keep=True), fit.converged


def _adjustment(lines: Lines, size: int) -> tuple[np.ndarray, np.ndarray]:
    shift = np.zeros(size) if lines.mean is None else lines.mean
    factor = (
        np.ones(size) if lines.weights is None else np.sqrt(lines.weights / lines.weights.max())
    )
    if lines.scale is not None:
        sizes = np.where(lines.scale > 0, lines.scale, np.abs(shift))
        factor = factor / np.where(sizes > 0, sizes, 1)
    return shift, factor


def _apply(block: np.ndarray, rows: Any, columns: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Arithmetic on a signalling NaN is harmless.
        values = block - rows.shift[:, None]
    values -= columns.shift
    values *= rows.factor[:, None]
    values *= columns.factor
    return values.astype(block.dtype, copy=False)


def _undo(block: np.ndarray, rows: Any, columns: Any) -> np.ndarray:
    """A line without weight comes back as its mean."""
    values = block * reciprocal(columns.factor)
    values *= reciprocal(rows.factor)[:, None]
    values += columns.shift
    values += rows.shift[:, None]
    return values.astype(block.dtype, copy=False)

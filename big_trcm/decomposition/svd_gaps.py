"""Filling scattered gaps ahead of an SVD."""

from itertools import repeat

import numpy as np

from big_trcm.data.survey import survey
from big_trcm.decomposition.fraa_completion import RTOL, Settings, complete
from big_trcm.decomposition.fraa_selection import Validation, sample_rows
from big_trcm.decomposition.svd_standardizing import Lines, Standardized
from big_trcm.engine.sweeps import Sweeper
from big_trcm.linalg.stopping import warn_unconverged


def complete_for_svd(
    data: Standardized, rank: float, seed: int, max_iter: int
) -> tuple[Sweeper, bool]:
    """The data with its gaps filled, and whether that converged.

    The fit is to the scaled data, with one more component for each side's means. For a share of
    the energy, its rank is chosen on held-out cells.
    """
    engine, blocks = data.matrix.source.engine, data.matrix.source.as_blocks()
    by_row, by_column = map(_divisors, (data.rows, data.columns), blocks.shape)
    scales = [by_row[rows] for rows in blocks.rows], list(repeat(by_column, len(blocks.rows)))
    scaled = data.rows.scale is not None or data.columns.scale is not None
    blocks = blocks.deferred(_divide, *scales) if scaled else blocks
    found, settings = survey(engine, blocks), Settings(1.0, RTOL, max_iter, seed)
    if rank < 1:
        rank = Validation.of(engine, sample_rows(engine, blocks, found, seed), settings).best_rank()
    else:
        rank += (data.rows.mean is not None) + (data.columns.mean is not None)
    fit = complete(engine, blocks, found, int(rank), settings)
    if not fit.converged:
        warn_unconverged("Filling the gaps", fit.n_iter, fit.change, RTOL, 3)
    filled = fit.filled(blocks)
    filled = filled.deferred(_multiply, *scales) if scaled else filled
    return Sweeper.of_blocks(engine, filled, keep=True), fit.converged


def _divisors(lines: Lines, size: int) -> np.ndarray:
    if lines.scale is None:
        return np.ones(size)
    sizes = np.where(lines.scale > 0, lines.scale, 0 if lines.mean is None else np.abs(lines.mean))
    return np.where(sizes > 0, sizes, 1)


def _divide(block: np.ndarray, by_row: np.ndarray, by_column: np.ndarray) -> np.ndarray:
    return (block / np.outer(by_row, by_column)).astype(block.dtype)


def _multiply(block: np.ndarray, by_row: np.ndarray, by_column: np.ndarray) -> np.ndarray:
    return (block * np.outer(by_row, by_column)).astype(block.dtype)

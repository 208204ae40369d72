"""The conditional mean of a matrix in blocks, by the cheapest route that its rows allow."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from big_trcm.conditioning.coupled import CELL_BYTES, Coupling, solve_coupled
from big_trcm.conditioning.gaps import solve_gaps
from big_trcm.conditioning.means import Mean
from big_trcm.engine.blocks import RowBlocks, regroup, split_rows
from big_trcm.engine.handles import Kept, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.operators import Covariance, Diagonal, Identity

# Below this, passes over several blocks cost more than the second core gains.
_LARGEST_SINGLE_TASK = 2**22
_JOB = "solving for the gaps"


def fill_blocks(
    engine: Engine,
    blocks: RowBlocks,
    n_gaps: int,
    mean: Mean,
    factors: Sequence[Covariance],
    *,
    rtol: float,
    max_iter: int,
) -> Solution[RowBlocks]:
    """Fill the gaps. The first factor describes the rows, and the rest the columns' axes."""
    row_covariance, *others = factors
    n_rows, width = blocks.shape
    rows_per_block = max(1, engine.plan.block_bytes // (8 * width))
    single_task = n_rows * width <= min(
        _LARGEST_SINGLE_TASK, engine.plan.budget // (2 * CELL_BYTES)
    )
    match row_covariance:
        case Identity() | Diagonal():
            # Scaling an independent row does not change its conditional mean.
            groups = _independent_rows(np.arange(n_rows), rows_per_block)
        case BlockDiagonal():
            alone = _independent_rows(row_covariance.ungrouped(), rows_per_block)
            groups = [*row_covariance.groups(), *alone]
        case _ if single_task:
            groups = [(np.arange(n_rows), row_covariance)]
        case _:
            coupling = Coupling.of(row_covariance)
            blocks = _regrouped(engine, blocks, split_rows(coupling.banded_order(), rows_per_block))
            residuals = _residuals(blocks, mean)
            vector = solve_coupled(
                engine, residuals, n_gaps, coupling, others, rtol=rtol, max_iter=max_iter
            )
            return vector.with_value(_filled(blocks, mean, vector.value.parts, vector.value.shelf))

    blocks = _regrouped(engine, blocks, [rows for rows, _ in groups])
    shelf = engine.shelf(8 * n_gaps)
    tasks = [
        (handle, [factor, *others], rtol, max_iter, shelf)
        for handle, (_, factor) in zip(_residuals(blocks, mean).handles, groups, strict=True)
    ]
    peak_bytes = CELL_BYTES * blocks.block_cells
    parts = Solution.joined(
        list(engine.map(_solve_alone, tasks, label=_JOB, peak_bytes=peak_bytes))
    )
    return parts.with_value(_filled(blocks, mean, parts.value, shelf))


def _independent_rows(rows: np.ndarray, most: int) -> list[tuple[np.ndarray, Covariance]]:
    return [(part, Identity(len(part))) for part in split_rows(rows, most) if len(part)]


def _regrouped(engine: Engine, blocks: RowBlocks, groups: list[np.ndarray]) -> RowBlocks:
    """Regroup, unless the new blocks would then be too large to solve."""
    engine.plan.concurrency(CELL_BYTES * max(map(len, groups)) * blocks.shape[1], _JOB)
    return regroup(engine, blocks, groups)


def _residuals(blocks: RowBlocks, mean: Mean) -> RowBlocks:
    residuals = blocks.deferred(_subtract, [mean.rows(rows) for rows in blocks.rows])
    return replace(residuals, dtype=np.dtype(float))


def _filled(blocks: RowBlocks, mean: Mean, parts: Sequence[Kept], shelf: Shelf) -> RowBlocks:
    filled = blocks.deferred(_insert, [mean.rows(rows) for rows in blocks.rows], parts)
    return replace(filled, shelves=(*blocks.shelves, shelf))


def _solve_alone(
    residuals: np.ndarray, factors: Sequence[Covariance], rtol: float, max_iter: int, shelf: Shelf
) -> Solution[Kept]:
    gaps = np.flatnonzero(np.isnan(residuals))
    start = np.nan_to_num(residuals).reshape([factor.size for factor in factors])
    solution = solve_gaps(start, gaps, factors, rtol=rtol, max_iter=max_iter)
    return solution.with_value(shelf.put(solution.value))


def _subtract(block: np.ndarray, mean: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A signalling NaN is a gap like any other.
        return block - mean


def _insert(block: np.ndarray, mean: np.ndarray, values: np.ndarray) -> np.ndarray:
    # A cell whose mean is unknown was solved for like a gap, but if observed it stays as it is.
    mean[np.isnan(_subtract(block, mean))] += values
    return np.where(np.isnan(block), mean.astype(block.dtype), block)

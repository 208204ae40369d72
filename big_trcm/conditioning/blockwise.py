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
    groups = _independent_groups(row_covariance, rows_per_block)
    if groups is None and n_rows * width <= min(
        _LARGEST_SINGLE_TASK, engine.plan.budget // (2 * CELL_BYTES)
    ):
        groups = [(np.arange(n_rows), row_covariance)]
    coupling = Coupling.of(row_covariance) if groups is None else None
    members = coupling.groups(rows_per_block) if coupling else [rows for rows, _ in groups or ()]
    peak_bytes = CELL_BYTES * max(map(len, members)) * width
    engine.plan.concurrency(peak_bytes, "solving for the gaps")

    blocks = regroup(engine, blocks, members)
    means = [mean.rows(rows) for rows in members]
    residuals = replace(blocks.deferred(_subtract, means), dtype=np.dtype(float))
    solution: Solution
    if coupling:
        solution = solve_coupled(
            engine, residuals, n_gaps, coupling, others, rtol=rtol, max_iter=max_iter
        )
        shelf, parts = solution.value.shelf, solution.value.parts
    else:
        shelf = engine.shelf(8 * n_gaps)
        tasks = [
            (handle, [factor, *others], rtol, max_iter, shelf)
            for handle, (_, factor) in zip(residuals.handles, groups or (), strict=True)
        ]
        solved = list(engine.map(_solve_alone, tasks, label="solving", peak_bytes=peak_bytes))
        solution = Solution.joined(solved)
        parts = solution.value
    filled = replace(blocks.deferred(_insert, means, parts), shelves=(*blocks.shelves, shelf))
    return replace(solution, value=filled)


def _independent_groups(
    covariance: Covariance, most: int
) -> list[tuple[np.ndarray, Covariance]] | None:
    match covariance:
        case Identity() | Diagonal():
            # Scaling an independent row does not change its conditional mean.
            groups, alone = [], np.arange(covariance.size)
        case BlockDiagonal():
            groups, alone = list(covariance.groups()), covariance.ungrouped()
        case _:
            return None
    return groups + [(rows, Identity(len(rows))) for rows in split_rows(alone, most) if len(rows)]


def _solve_alone(
    residuals: np.ndarray, factors: Sequence[Covariance], rtol: float, max_iter: int, shelf: Shelf
) -> Solution[Kept]:
    gaps = np.flatnonzero(np.isnan(residuals))
    start = np.nan_to_num(residuals).reshape([factor.size for factor in factors])
    solution: Solution = solve_gaps(start, gaps, factors, rtol=rtol, max_iter=max_iter)
    return replace(solution, value=shelf.put(solution.value))


def _subtract(block: np.ndarray, mean: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A signalling NaN is a gap like any other.
        return block - mean


def _insert(block: np.ndarray, mean: np.ndarray, values: np.ndarray) -> np.ndarray:
    # A cell whose mean is unknown was solved for like a gap, but if observed it stays as it is.
    mean[np.isnan(_subtract(block, mean))] += values
    return np.where(np.isnan(block), mean.astype(block.dtype), block)

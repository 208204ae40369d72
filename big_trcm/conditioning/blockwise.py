"""The conditional mean of a matrix in blocks, by the cheapest route that its rows allow."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from big_trcm.conditioning.coupled import solve_coupled
from big_trcm.conditioning.gaps import solve_gaps
from big_trcm.conditioning.means import Mean, subtract
from big_trcm.conditioning.routes import divide
from big_trcm.engine.batches import map_in_batches
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.handles import Kept, Shelf
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.operators import Covariance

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
    division = divide(engine, blocks, row_covariance, _JOB)
    blocks = division.blocks
    residuals = mean.residuals(blocks).handles
    solutions: list[Solution] = []
    parts: list[Kept] = []
    shelves: list[Shelf] = []
    if division.alone:
        tasks = [
            (handle, [factor, *others], rtol, max_iter)
            for handle, factor in zip(residuals, division.alone, strict=False)
        ]
        shelf, needed = engine.shelf(8 * n_gaps), division.peak_bytes
        solutions, shelves = map_in_batches(
            engine, _solve_alone, tasks, shelf, [Solution], label=_JOB, peak_bytes=needed
        )
        parts += [solution.value for solution in solutions]
    for each in division.coupled:
        handles = residuals[len(parts) : len(parts) + len(each.blocks.rows)]
        own = replace(each, blocks=replace(each.blocks, handles=handles))
        vector = solve_coupled(engine, own, n_gaps, others, rtol=rtol, max_iter=max_iter)
        solutions.append(vector)
        parts += vector.value.parts
        shelves.append(vector.value.shelf)
    filled = blocks.deferred(_insert, [mean.rows(rows) for rows in blocks.rows], parts)
    return Solution.joined(solutions).with_value(
        replace(filled, shelves=(*blocks.shelves, *shelves))
    )


def fill_residuals(
    engine: Engine,
    residuals: RowBlocks,
    n_gaps: int,
    factors: Sequence[Covariance],
    *,
    rtol: float,
    max_iter: int,
) -> Solution[RowBlocks]:
    """The same for a mean of zero, with no pass if there is no gap."""
    if not n_gaps:
        return Solution(residuals, True, 0, 0.0)
    zero = Mean(Layout(residuals.shape, (0,), (1,)), [])
    return fill_blocks(engine, residuals, n_gaps, zero, factors, rtol=rtol, max_iter=max_iter)


def _solve_alone(
    residuals: np.ndarray, factors: Sequence[Covariance], rtol: float, max_iter: int, shelf: Shelf
) -> Solution[Kept]:
    missing = np.isnan(residuals)
    start = np.where(missing, 0, residuals).reshape([factor.size for factor in factors])
    solution = solve_gaps(start, np.flatnonzero(missing), factors, rtol=rtol, max_iter=max_iter)
    return solution.with_value(shelf.put(solution.value))


def _insert(block: np.ndarray, mean: np.ndarray, values: np.ndarray) -> np.ndarray:
    # A cell whose mean is unknown was solved for like a gap, but if observed it stays as it is.
    mean[np.isnan(subtract(block, mean))] += values
    return np.where(np.isnan(block), mean.astype(block.dtype), block)

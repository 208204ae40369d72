"""The E step: data with gaps as complete data, plus what the fills' uncertainty adds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.conditioning.drawing import draw_blocks
from big_trcm.conditioning.gaps import solve_rows
from big_trcm.conditioning.known import Known
from big_trcm.conditioning.moments import e_step
from big_trcm.engine.blocks import take_rows
from big_trcm.engine.handles import Kept, Shelf, load
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Covariance, Dense
from big_trcm.models.likelihood.means import Terms
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.structures import LONGEST_DENSE, Structure

_LARGEST_IN_MEMORY = 2**22
# Each draw is a solve. The error of their average shrinks with the gaps as well as the draws.
_GAPS_DRAWN = 2**17
_STEPS = 10_000


@dataclass(frozen=True, eq=False)
class Expected:
    """Complete data whose Gram matrix, plus any ``correction``, is the expected one: exactly, or
    on average over the draws."""

    problem: Problem
    correction: np.ndarray | None = None
    exact: bool = True


def has_corrections(problem: Problem, structures: Sequence[Structure]) -> bool:
    """Whether the gaps are handled in memory, with a dense correction for each axis."""
    sides = zip(problem.shape, structures, strict=True)
    longest = max((size for size, each in sides if each.name != "identity"), default=0)
    return problem.n_gaps > 0 and problem.n_cells <= _LARGEST_IN_MEMORY and longest <= LONGEST_DENSE


def has_independent_rows(problem: Problem, structures: Sequence[Structure]) -> bool:
    """Whether the gaps are those of a marginal model, whose E step is exact for any number."""
    marginal = len(structures) == 2 and structures[0].name == "identity"
    return problem.n_gaps > 0 and marginal and problem.shape[1] <= LONGEST_DENSE


def gathered(engine: Engine, problem: Problem) -> Problem:
    """The problem as one block on the driver."""
    rows = np.arange(problem.shape[0])
    values = take_rows(engine, problem.blocks, rows)
    return replace(problem, blocks=replace(problem.blocks, rows=[rows], handles=[values]))


def expect_rows(engine: Engine, problem: Problem, mean: Terms, factor: Covariance) -> Expected:
    """For independent rows, in one pass."""
    blocks, center = problem.blocks, problem.mean(mean)
    shelf, covariance = engine.shelf(blocks.nbytes), Dense(factor.to_dense())
    tasks = [
        (handle, center.rows(rows), covariance, shelf)
        for handle, rows in zip(blocks.handles, blocks.rows, strict=True)
    ]
    peak_bytes = 48 * (blocks.block_cells + factor.size**2)
    handles, correction = engine.reduce(
        _fill_rows, tasks, _join, label="filling gaps", peak_bytes=peak_bytes
    )
    filled = replace(blocks, handles=handles, shelves=(shelf,))
    return Expected(problem.completed(filled), correction)


def expect_axis(
    problem: Problem,
    mean: Terms,
    factors: Sequence[Covariance],
    axis: int,
    before: Expected | None,
    rtol: float,
    seed: int,
    most_exact: int,
) -> Expected:
    """For a `gathered` problem. The solver starts from the fills of ``before``."""
    data = load(problem.blocks.handles[0])
    center, gaps = (
        load(problem.mean(mean).rows(problem.blocks.rows[0])),
        np.flatnonzero(np.isnan(data)),
    )
    guess = np.nan_to_num((load(before.problem.blocks.handles[0]) if before else data) - center)
    found = e_step(
        guess.reshape(problem.shape),
        gaps,
        factors,
        axis,
        seed=seed,
        n_draws=int(np.clip(_GAPS_DRAWN // len(gaps), 2, 8)),
        most_exact=most_exact,
        rtol=rtol,
    ).value
    blocks = replace(problem.blocks, handles=[found.completed.reshape(data.shape) + center])
    return Expected(problem.completed(blocks), found.correction, found.exact)


def expect_by_draw(
    engine: Engine,
    problem: Problem,
    mean: Terms,
    factors: Sequence[Covariance],
    rtol: float,
    seed: int,
) -> Expected:
    """One exact draw of the gaps, out of core, which serves every axis."""
    blocks, center = problem.blocks, problem.mean(mean)
    known = Known(center.layout, list(factors), center)
    drawn = draw_blocks(
        engine, blocks, problem.n_gaps, known, 1, seed, blocks.dtype, rtol=rtol, max_iter=_STEPS
    )
    return Expected(problem.completed(drawn.value), exact=False)


def _fill_rows(
    block: np.ndarray, mean: np.ndarray, covariance: Dense, shelf: Shelf
) -> tuple[list[Kept], np.ndarray]:
    residuals, gaps = block - mean, np.flatnonzero(np.isnan(block))
    uncertainty = np.zeros_like(covariance.matrix)
    residuals.ravel()[gaps] = solve_rows(residuals, gaps, covariance, uncertainty)
    return [shelf.put(residuals + mean)], uncertainty


def _join(
    left: tuple[list[Kept], np.ndarray], right: tuple[list[Kept], np.ndarray]
) -> tuple[list[Kept], np.ndarray]:
    return left[0] + right[0], left[1] + right[1]

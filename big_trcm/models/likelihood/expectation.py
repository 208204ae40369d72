"""The E step: data with gaps as complete data, plus what the fills' uncertainty adds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.conditioning.blockwise import fill_blocks
from big_trcm.conditioning.drawing import draw_blocks
from big_trcm.conditioning.gaps import solve_rows
from big_trcm.conditioning.known import Known
from big_trcm.conditioning.moments import e_step
from big_trcm.engine.handles import Kept, Shelf, load
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Covariance, Dense
from big_trcm.linalg.sums import add_each
from big_trcm.models.likelihood.means import Terms
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.structures import LONGEST_DENSE, Structure

_LARGEST_IN_MEMORY = 2**22
# Each draw is a solve. The error of their average shrinks with the gaps as well as the draws.
_GAPS_DRAWN = 2**17
_STEPS = 10_000


@dataclass(frozen=True, eq=False)
class Expected:
    """Complete data whose Gram matrix along an axis, plus ``correction`` and ``spread`` times the
    identity, stands for the expected one."""

    problem: Problem
    correction: np.ndarray | None = None
    spread: float = 0.0
    exact: bool = True

    @property
    def serves_every_axis(self) -> bool:
        return self.correction is None and not self.spread


@dataclass(frozen=True, eq=False)
class EStep:
    """Takes the cheapest route that the problem's size allows. Every draw is fresh, as a fit that
    met the same noise again would learn it."""

    engine: Engine
    problem: Problem
    structures: Sequence[Structure]
    rtol: float
    most_exact: int
    rng: np.random.Generator

    def __call__(
        self, mean: Terms, factors: Sequence[Covariance], axis: int, before: Expected | None
    ) -> Expected:
        """``before`` is the last E step. Within a sweep it may be returned again."""
        problem, structures = self.problem, self.structures
        if not problem.n_gaps:
            return before or Expected(problem)
        marginal = len(structures) == 2 and structures[0].name == "identity"
        if marginal and problem.shape[1] <= LONGEST_DENSE:
            return self._by_rows(mean, factors[1])
        if fits_in_memory(problem, structures):
            if len(structures) == 2 and structures[1].name == "identity":
                return self._by_columns(mean, factors[0])
            return self._in_memory(mean, factors, axis, before)
        size = problem.shape[axis]
        if structures[axis].is_spectral(size, problem.n_cells // size):
            return self._spread_evenly(mean, factors, axis)
        is_first = all(each.name == "identity" for each in structures[:axis])
        if before and before.serves_every_axis and not is_first:
            return before
        return self._by_draw(mean, factors)

    def _by_rows(self, mean: Terms, factor: Covariance) -> Expected:
        """Exact for any number of gaps, in one pass."""
        blocks, center = self.problem.blocks, self.problem.mean(mean)
        shelf, covariance = self.engine.shelf(blocks.nbytes), Dense(factor.to_dense())
        tasks = [
            (handle, center.rows(rows), covariance, shelf)
            for handle, rows in zip(blocks.handles, blocks.rows, strict=True)
        ]
        peak_bytes = 48 * (blocks.block_cells + factor.size**2)
        handles, correction = self.engine.reduce(
            _fill_rows, tasks, add_each, label="filling gaps", peak_bytes=peak_bytes
        )
        filled = replace(blocks, handles=handles, shelves=(shelf,))
        return Expected(self.problem.completed(filled), correction)

    def _by_columns(self, mean: Terms, factor: Covariance) -> Expected:
        """The same for independent columns, in memory."""
        problem = self.problem
        data = load(problem.blocks.handles[0])
        center = load(problem.mean(mean).rows(problem.blocks.rows[0]))
        (filled,), correction = _fill_rows(data.T, center.T, Dense(factor.to_dense()), Shelf())
        return Expected(problem.completed(Problem.in_memory(load(filled).T).blocks), correction)

    def _in_memory(
        self, mean: Terms, factors: Sequence[Covariance], axis: int, before: Expected | None
    ) -> Expected:
        problem = self.problem
        data = load(problem.blocks.handles[0])
        center = load(problem.mean(mean).rows(problem.blocks.rows[0]))
        guess = load(before.problem.blocks.handles[0]) if before else data
        found = e_step(
            np.nan_to_num(guess - center).reshape(problem.shape),
            np.flatnonzero(np.isnan(data)),
            factors,
            axis,
            seed=self._seed(),
            n_draws=int(np.clip(_GAPS_DRAWN // problem.n_gaps, 2, 8)),
            most_exact=self.most_exact,
            rtol=self.rtol,
        ).value
        blocks = replace(problem.blocks, handles=[found.completed.reshape(data.shape) + center])
        return Expected(problem.completed(blocks), found.correction, exact=found.exact)

    def _by_draw(self, mean: Terms, factors: Sequence[Covariance]) -> Expected:
        """One exact draw of the gaps, out of core, whose Gram matrices are unbiased."""
        problem, center = self.problem, self.problem.mean(mean)
        drawn = draw_blocks(
            self.engine,
            problem.blocks,
            problem.n_gaps,
            Known(center.layout, list(factors), center),
            1,
            self._seed(),
            problem.blocks.dtype,
            rtol=self.rtol,
            max_iter=_STEPS,
        )
        return Expected(problem.completed(drawn.value), exact=False)

    def _spread_evenly(self, mean: Terms, factors: Sequence[Covariance], axis: int) -> Expected:
        """A factor that spans its samples would reproduce a draw, noise and all. So it gets the
        conditional mean, and the multiple of I that shares tr(Σ⁻¹C) = gaps with the exact C."""
        problem = self.problem
        filled = fill_blocks(
            self.engine,
            problem.blocks,
            problem.n_gaps,
            problem.mean(mean),
            factors,
            rtol=self.rtol,
            max_iter=_STEPS,
        )
        spread = problem.n_gaps / factors[axis].precision_diagonal().sum()
        return Expected(problem.completed(filled.value), spread=spread, exact=False)

    def _seed(self) -> int:
        return int(self.rng.integers(2**31))


def fits_in_memory(problem: Problem, structures: Sequence[Structure]) -> bool:
    """Whether there are gaps to handle on the driver, with a dense correction for each axis."""
    sides = zip(problem.shape, structures, strict=True)
    longest = max((size for size, each in sides if each.name != "identity"), default=0)
    return problem.n_gaps > 0 and problem.n_cells <= _LARGEST_IN_MEMORY and longest <= LONGEST_DENSE


def gathered(engine: Engine, problem: Problem) -> Problem:
    """The problem as one block on the driver."""
    return replace(problem, blocks=Problem.in_memory(problem.gathered(engine)).blocks)


def _fill_rows(
    block: np.ndarray, mean: np.ndarray, covariance: Dense, shelf: Shelf
) -> tuple[list[Kept], np.ndarray]:
    residuals, gaps = np.ascontiguousarray(block - mean), np.flatnonzero(np.isnan(block))
    uncertainty = np.zeros_like(covariance.matrix)
    residuals.ravel()[gaps] = solve_rows(residuals, gaps, covariance, uncertainty)
    return [shelf.put(residuals + mean)], uncertainty

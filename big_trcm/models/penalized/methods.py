"""The ways to maximize the penalized likelihood of a matrix whose rows are its long side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from big_trcm.conditioning.blockwise import fill_blocks
from big_trcm.conditioning.moments import MOST_EXACT
from big_trcm.engine.blocks import RowBlocks, regroup, take_rows
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Identity
from big_trcm.models.likelihood.closed_form import closed_form
from big_trcm.models.likelihood.flipflop import Parameters, flipflop
from big_trcm.models.likelihood.means import MainEffects
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.spectrum import Spectrum
from big_trcm.models.likelihood.structures import Structure
from big_trcm.models.penalized.recipe import Recipe
from big_trcm.models.penalized.window import Trial, Window

Structures = tuple[Structure, ...]

# The row model learns a dense covariance of the long side, which pays only if that is short.
_LONGEST_ROW_MODEL = 512
_SOLVER_STEPS = 10_000


@dataclass(frozen=True, eq=False)
class Maximizer:
    engine: Engine
    rtol: float
    max_iter: int
    seed: int
    most_exact: int = MOST_EXACT

    def complete(
        self, problem: Problem, structures: Structures, start: Parameters | None = None
    ) -> Parameters:
        """For data without gaps. The means are plain averages."""
        means = _means(structures, weighted=False)
        if any(each.name != "l2" for each in structures):
            # L1 fits have several stationary points, so all begin from independence.
            return self._flipflop(problem, structures, means, None)
        mean = means.fit(self.engine, problem.blocks, [*map(Identity, problem.shape)])
        spectrum = Spectrum.of(self.engine, problem.residuals(mean), structures[0].rank, self.seed)
        factors = closed_form(spectrum, structures[0].penalty)
        return Parameters(mean, factors, approximate=spectrum.n_discarded > 0, n_iter=1)

    def em(
        self, problem: Problem, structures: Structures, start: Parameters | None = None
    ) -> Parameters:
        """Marginal EM if one side is the identity, and else multi-cycle ECM."""
        return self._flipflop(problem, structures, _means(structures, weighted=True), start)

    def filled(self, problem: Problem, found: Parameters) -> RowBlocks:
        solution = fill_blocks(
            self.engine,
            problem.blocks,
            problem.n_gaps,
            problem.mean(found.mean),
            found.factors,
            rtol=self.rtol / 10,
            max_iter=_SOLVER_STEPS,
        )
        return regroup(self.engine, solution.value, problem.blocks.rows)

    def _flipflop(
        self, problem: Problem, structures: Structures, means: MainEffects, start: Parameters | None
    ) -> Parameters:
        return flipflop(
            self.engine,
            problem,
            structures,
            means,
            rtol=self.rtol,
            max_iter=self.max_iter,
            seed=self.seed,
            start=start,
            most_exact=self.most_exact,
        )


@dataclass(frozen=True, eq=False)
class Outcome:
    """The fit of the whole matrix, and the trial on a window that chose its penalty."""

    found: Parameters
    trial: Trial
    window: Window


def maximize(
    engine: Engine, problem: Problem, recipe: Recipe, rtol: float, max_iter: int
) -> Outcome:
    """Choose the penalty on a window by the recipe's method, then apply that to the whole."""
    whole = Maximizer(engine, rtol, max_iter, recipe.seed)
    rough = Maximizer(engine.on_driver(), 0.03, 12, recipe.seed, most_exact=500)
    structures, penalty = recipe.structures, recipe.penalty
    window = Window.of(engine, problem, structures, recipe.seed)
    gappy = Problem.in_memory(window.values)
    if any(each.name == "identity" for each in structures):
        trial = window.choose(partial(rough.em, gappy), structures, penalty)
        return Outcome(whole.em(problem, trial.structures), trial, window)

    if not problem.n_gaps:
        start = Problem.in_memory(_filled_with_means(window.values))
        trial = window.choose(partial(rough.complete, start), structures, penalty)
        return Outcome(whole.complete(problem, trial.structures), trial, window)

    marginals = [
        window.choose(partial(rough.em, gappy), each, None) for each in _marginals(problem.shape)
    ]
    start = Problem.in_memory(np.mean([window.filled(each.found) for each in marginals], axis=0))

    def ecm(structures: Structures, _: Parameters | None) -> Parameters:
        return rough.em(gappy, structures, rough.complete(start, structures))

    fit = ecm if recipe.method == "ecm" else partial(rough.complete, start)
    trial = window.choose(fit, structures, penalty)
    best = min([trial, *marginals], key=lambda each: each.error)
    if recipe.may_be_marginal and best is not trial:
        return Outcome(whole.em(problem, best.structures), best, window)

    fills = [whole.filled(problem, whole.em(problem, each.structures)) for each in marginals]
    found = whole.complete(problem.completed(_averaged(fills)), trial.structures)
    if recipe.method == "ecm":
        found = whole.em(problem, trial.structures, found)
    return Outcome(found, trial, window)


def _means(structures: Sequence[Structure], weighted: bool) -> MainEffects:
    """A marginal model has no mean for each of its independent lines."""
    axes = (axis for axis, each in enumerate(structures) if each.name != "identity")
    return MainEffects(tuple(axes), weighted)


def _marginals(shape: tuple[int, ...]) -> list[Structures]:
    near_square = shape[0] <= min(3 * shape[1], _LONGEST_ROW_MODEL)
    column_model = Structure("identity"), Structure("l2")
    return [column_model, column_model[::-1]] if near_square else [column_model]


def _filled_with_means(values: np.ndarray) -> np.ndarray:
    columns = np.nanmean(values, axis=0)
    rows = np.nanmean(values - columns, axis=1, keepdims=True)
    return np.where(np.isnan(values), rows + columns, values)


def _averaged(fills: list[RowBlocks]) -> RowBlocks:
    first, last = fills[0], fills[-1]
    if first is last:
        return first
    return replace(first.deferred(_midway, last.handles), shelves=first.shelves + last.shelves)


def _midway(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first + second) / 2

"""The ways to maximize the penalized likelihood of a matrix whose rows are its long side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from big_trcm.conditioning.blockwise import fill_blocks
from big_trcm.conditioning.moments import MOST_EXACT
from big_trcm.engine.blocks import RowBlocks, regroup
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Identity
from big_trcm.models.likelihood.closed_form import closed_form
from big_trcm.models.likelihood.flipflop import Parameters, flipflop
from big_trcm.models.likelihood.means import MainEffects, Terms
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.spectrum import Spectrum
from big_trcm.models.likelihood.structures import Structure
from big_trcm.models.penalized.recipe import Recipe
from big_trcm.models.penalized.window import Trial, Window
from big_trcm.models.scaling import additive_means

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

    def complete(self, problem: Problem, structures: Structures) -> Parameters:
        """For data without gaps. The means are plain averages."""
        means = means_of(structures, weighted=False)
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
        return self._flipflop(problem, structures, means_of(structures, weighted=True), start)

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
class Plan:
    """A method with all its penalties chosen, and its ``trial`` on the window's held-out cells.

    ``marginals`` are the models whose average fill the fit starts from. ``iterate`` asks for EM
    after that, or in its place if there are none.
    """

    window: Window
    trial: Trial
    marginals: Sequence[Structures]
    iterate: bool

    @property
    def structures(self) -> Structures:
        return self.trial.structures

    @classmethod
    def chosen(cls, engine: Engine, problem: Problem, recipe: Recipe) -> "Plan":
        """Try the recipe's method on a window, along a line of penalties."""
        rough = Maximizer(engine.on_driver(), 0.03, 12, recipe.seed, most_exact=500)
        structures, penalty = recipe.structures, recipe.penalty
        window = Window.of(engine, problem, structures, recipe.seed)
        gappy = Problem.in_memory(window.values)
        # Stopping EM early regularizes it, and would flatter a penalty that is too weak.
        settled = partial(replace(rough, rtol=0.01, max_iter=100).em, gappy)
        if any(each.name == "identity" for each in structures):
            return cls(window, window.choose(settled, structures, penalty), [], True)

        marginals = [window.choose(settled, each, None) for each in _marginals(problem, structures)]
        fills = [window.filled(each.found) for each in marginals]
        start = np.mean(fills, axis=0) if fills else _filled_with_means(window.values)
        iterate = recipe.method == "ecm" and problem.n_gaps > 0

        def fit(structures: Structures, _: Parameters | None) -> Parameters:
            found = rough.complete(Problem.in_memory(start), structures)
            return rough.em(gappy, structures, found) if iterate else found

        trial = window.choose(fit, structures, penalty)
        best = min([trial, *marginals], key=lambda each: each.error)
        if recipe.may_be_marginal and best is not trial:
            return cls(window, best, [], True)
        return cls(window, trial, [m.structures for m in marginals], iterate)

    def fit(self, maximizer: Maximizer, problem: Problem) -> Parameters:
        if self.iterate and not self.marginals:
            return maximizer.em(problem, self.structures)
        fills = [maximizer.filled(problem, maximizer.em(problem, each)) for each in self.marginals]
        completed = problem.completed(_averaged(fills)) if fills else problem
        found = maximizer.complete(completed, self.structures)
        return maximizer.em(problem, self.structures, found) if self.iterate else found


PLAN_TYPES = (Plan, Window, Trial, Structure, Parameters)


def means_of(structures: Sequence[Structure], weighted: bool) -> MainEffects:
    """A marginal model has no mean for each of its independent lines."""
    axes = (at for at, each in enumerate(structures) if each.has_means and each.name != "identity")
    return MainEffects(tuple(axes), weighted)


def _marginals(problem: Problem, structures: Structures) -> list[Structures]:
    if not problem.n_gaps:
        return []
    column_model, (n_rows, n_columns) = (Structure("identity"), Structure("l2")), problem.shape
    both = structures[0].has_means and n_rows <= min(3 * n_columns, _LONGEST_ROW_MODEL)
    return [column_model, column_model[::-1]] if both else [column_model]


def plain_means(values: np.ndarray) -> Terms:
    """Row and column means over the observed cells."""
    observed = ~np.isnan(values)
    rows, columns = additive_means(np.where(observed, values, 0), observed.astype(float))
    return rows[:, None], columns[None]


def _filled_with_means(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), sum(plain_means(values)), values)


def _averaged(fills: list[RowBlocks]) -> RowBlocks:
    first, last = fills[0], fills[-1]
    if first is last:
        return first
    return replace(first.deferred(_midway, last.handles), shelves=first.shelves + last.shelves)


def _midway(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first + second) / 2

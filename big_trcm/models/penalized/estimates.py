"""Parameters, fills and error bars: at the maximum of the likelihood, or over its posterior."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from big_trcm.data.holdout import hold_out, validation_curve
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.models.error_bars.calibration import calibrate, standard_errors
from big_trcm.models.error_bars.evidence import Filling
from big_trcm.models.likelihood.flipflop import Parameters
from big_trcm.models.likelihood.posterior import SETTLED, Posterior, sample_posterior
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.penalized.matrix import Matrix
from big_trcm.models.penalized.methods import PLAN_TYPES, Maximizer, Plan, means_of, plain_means
from big_trcm.models.penalized.recipe import Recipe
from big_trcm.models.penalized.window import Window

_ENOUGH_HELD = 2000
_MOST_REHEARSALS = 4
_SWEEPS_PER_ITERATION = 4
_LEAST_SPREAD = 1e-8


@dataclass(frozen=True, eq=False)
class Maximum:
    """A matrix fitted by maximizing. Its blocks are in the units and numbering of the problem."""

    matrix: Matrix
    recipe: Recipe
    found: Parameters
    validation_rmse: float
    plan: Plan
    maximizer: Maximizer

    @classmethod
    def of(
        cls, engine: Engine, matrix: Matrix, recipe: Recipe, rtol: float, max_iter: int
    ) -> "Maximum":
        choose = partial(Plan.chosen, engine, matrix.problem, recipe)
        plan = engine.stages.once("choosing penalties", choose, PLAN_TYPES)
        maximizer = Maximizer(engine, rtol, max_iter, recipe.seed)
        found, chosen = plan.fit(maximizer, matrix.problem), plan.structures
        settled = replace(recipe, structures=chosen, penalty=chosen[0].penalty)
        rmse = matrix.rmse(plan.window, plan.trial.misses)
        return cls(matrix, settled, found, rmse, plan, maximizer)

    def validation_curve(self) -> pd.DataFrame | None:
        window, tried = self.plan.window, self.plan.trial.tried
        points = ((penalty, self.matrix.rmse(window, misses)) for penalty, misses in tried)
        return validation_curve("penalty", points)

    def fills(self) -> RowBlocks:
        problem = self.matrix.problem
        return self.maximizer.filled(problem, self.found) if problem.n_gaps else problem.blocks

    def spreads(self) -> RowBlocks:
        if not self.matrix.problem.n_gaps:  # No cell of these is used.
            return self.matrix.problem.blocks
        return Problem.in_memory(self.maximizer.engine.stages.once("rehearsing", self._std)).blocks

    def _std(self) -> np.ndarray:
        """Standard errors, from repeating the fit in memory with fresh cells hidden."""
        engine, seed = self.maximizer.engine, self.recipe.seed
        values, local = self.matrix.problem.gathered(engine), engine.on_driver()
        maximizer, missing = replace(self.maximizer, engine=local), np.isnan(values)

        def filling(gappy: np.ndarray, found: Parameters) -> tuple[Filling, np.ndarray]:
            problem = Problem.in_memory(gappy)
            filled = problem.completed(maximizer.filled(problem, found)).gathered(local)
            return Filling(filled - sum(found.mean), np.isnan(gappy), *found.factors), filled

        trials: list[tuple[Filling, np.ndarray]] = []
        n_held = 0
        while n_held < _ENOUGH_HELD and len(trials) < _MOST_REHEARSALS:
            held = hold_out(missing, seed + 1 + len(trials))
            gappy = np.where(held, np.nan, values)
            trial, filled = filling(gappy, self.plan.fit(maximizer, Problem.in_memory(gappy)))
            trials.append((trial, np.where(held, filled - values, np.nan)))
            n_held += held.sum()
        return standard_errors(filling(values, self.found)[0], trials, seed)


@dataclass(frozen=True, eq=False)
class Sampled:
    """The same by Gibbs sampling. ``found`` holds posterior means."""

    matrix: Matrix
    recipe: Recipe
    found: Parameters
    validation_rmse: float
    posterior: Posterior
    #: What makes the posterior's standard deviations hold on the window's held-out cells.
    multiple: float

    @classmethod
    def of(
        cls, engine: Engine, matrix: Matrix, recipe: Recipe, n_iter: int, n_kept: int
    ) -> "Sampled":
        def run(problem: Problem, n_sweeps: int, n_kept: int) -> Posterior:
            structures, burn_in = recipe.structures, n_sweeps // 4
            return sample_posterior(
                engine,
                problem,
                structures,
                means_of(structures, weighted=True),
                n_draws=n_sweeps - burn_in,
                burn_in=burn_in,
                seed=recipe.seed,
                n_kept=n_kept,
                # From a poorer start the covariances learn the fills' errors, and keep them.
                start=plain_means(problem.gathered(engine)),
            )

        window = Window.of(engine, matrix.problem, recipe.structures, recipe.seed)
        trial = run(Problem.in_memory(window.values), n_iter, 0)
        held = window.held.take(trial.gaps)
        misses = window.truth - trial.fills[held]
        claimed = np.log(np.maximum(trial.std[held], _LEAST_SPREAD))
        scale = calibrate(claimed, np.zeros((len(misses), 1)), misses, 1.0)
        posterior = run(matrix.problem, _SWEEPS_PER_ITERATION * n_iter, n_kept)
        shortfall = math.inf if posterior.r_hat > SETTLED else None
        found = replace(posterior.parameters, n_iter=n_iter, shortfall=shortfall)
        rmse = matrix.rmse(window, misses)
        return cls(matrix, recipe, found, rmse, posterior, float(np.exp(scale.offset)))

    def fills(self) -> RowBlocks:
        return self.in_gaps(self.posterior.fills)

    def spreads(self) -> RowBlocks:
        return self.in_gaps(self.multiple * self.posterior.std)

    def in_gaps(self, values: np.ndarray) -> RowBlocks:
        matrix = np.zeros(self.matrix.problem.shape)
        matrix.ravel()[self.posterior.gaps] = values
        return Problem.in_memory(matrix).blocks

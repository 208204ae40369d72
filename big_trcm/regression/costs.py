"""The costs of the regression paths."""

import math

import numpy as np

from big_trcm.data.matrix import tall_layout
from big_trcm.decomposition.svd_costs import svd_costs
from big_trcm.decomposition.svd_standardizing import Lines, Side
from big_trcm.engine.block_costs import book_sweeper
from big_trcm.engine.costs import Costs
from big_trcm.engine.memory import MemoryBudgetError
from big_trcm.regression.problem import Problem
from big_trcm.regression.tracing import Room


def sparse_path_costs(costs: Costs, problem: Problem, n_paths: int) -> None:
    """A path holds the predictors that have been active, until it has no room for more."""
    (n_samples, n_predictors), size = problem.layout.matrix_shape, problem.data.dtype.itemsize
    bands = book_sweeper(costs, problem.values, problem.layout.transposed, problem.data.dtype)
    with costs.checking():
        room = Room.within(costs.plan.budget, (n_predictors, n_samples), n_paths)
        share = min(n_predictors / room.n_held, 1)
        costs.borrow(costs.either(0, share * costs.plan.budget), "the active predictors")
        n_sent = costs.either(0, n_paths * min(2 * room.n_candidates, n_predictors))
        sent = n_sent * n_samples * size
        passes = costs.either(1, math.inf)
        bands.sweep(costs, "checking scores", 2 * sent, passes=passes, summand_bytes=sent)
        n_active = min(room.n_held, n_predictors, n_samples)
        costs.output_bytes += 8 * n_active * (n_samples + 4 * n_active)
    costs.hold(8 * n_predictors, "the labels of the predictors")


def ridge_costs(
    costs: Costs, problem: Problem, rank: int, scale: bool, n_penalties: int, max_iter: int
) -> None:
    """One check of the values, then an SVD in float64."""
    values, layout = problem.values, problem.layout
    n_samples, n_predictors = layout.matrix_shape
    with costs.checking():
        if (needed := 32 * min(n_samples, n_predictors) * rank) > (budget := costs.plan.budget):
            raise MemoryBudgetError(
                f"A ridge path on {rank:,} components needs about {needed / 1e6:,.1f} MB, but the "
                f"budget is {budget / 1e6:,.1f} MB. Raise memory=, or lower rank=."
            )
    costs.passes += 1
    sides = [Side(Lines()), Side(Lines(), True, scale)]
    costs.missing = 0.0  # Gaps are refused.
    svd_costs(costs, values, tall_layout(layout)[0], np.dtype(float), rank, sides, max_iter)
    costs.borrow(8 * n_samples * (2 * rank + 4 * n_penalties), "the residuals")

"""From a request to a fit by penalized likelihood, for the requests that call for one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from big_trcm.data.inputs import Labelled
from big_trcm.data.matrix import tall_layout
from big_trcm.data.ordering import checked_runs
from big_trcm.data.survey import Survey
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import LowRankPlusDiagonal
from big_trcm.models.likelihood.posterior import check_chain
from big_trcm.models.likelihood.structures import Structure
from big_trcm.models.penalized.estimates import Maximum, Sampled
from big_trcm.models.penalized.matrix import Matrix
from big_trcm.models.penalized.recipe import Recipe
from big_trcm.models.request import Request

_MOST_CELLS_WITH_ERRORS = 2**23
_FEWEST_ITERATIONS = 8


@dataclass(frozen=True, eq=False)
class PenalizedFit:
    """An estimate for the matrix that ``layout`` makes of the data, with its long side as rows."""

    estimate: Maximum | Sampled
    layout: Layout

    @property
    def seed(self) -> int:
        return self.estimate.recipe.seed

    @property
    def n_gaps(self) -> int:
        return self.estimate.matrix.problem.n_gaps

    @property
    def n_iter(self) -> int:
        return self.estimate.found.n_iter

    @property
    def shortfall(self) -> float | None:
        return self.estimate.found.shortfall

    @property
    def validation_rmse(self) -> float:
        return self.estimate.validation_rmse

    @property
    def validation_curve(self) -> pd.DataFrame | None:
        return self.estimate.validation_curve() if isinstance(self.estimate, Maximum) else None

    def settings(self) -> dict[str, Any]:
        recipe, found = self.estimate.recipe, self.estimate.found
        ranks = [
            factor.loadings.shape[1]
            for factor, each in zip(found.factors, recipe.structures, strict=True)
            if isinstance(factor, LowRankPlusDiagonal)
            and (each.name == "factor" or found.approximate)
        ]
        return {
            "penalty": recipe.penalty,
            "ridge": None,
            "n_neighbors": None,
            "rank": max(ranks, default=None),
            "approximate": found.approximate,
        }


def checked_recipe(
    x: Labelled, layout: Layout, request: Request, max_iter: int, std: bool, n_draws: int | None
) -> tuple[Layout, Recipe]:
    """The layout whose rows are the long side, and how to fit that. Nothing is read."""
    tall, turn = tall_layout(layout)
    asked = _asked(x, layout, request)[turn]
    recipe = Recipe.of(request.method, asked, tall.matrix_shape, request.penalty, request.seed)
    if recipe.method == "gibbs":
        _check_sampler(tall, recipe, max_iter, n_draws)
    if request.needs_likelihood:
        _check_errors(tall, std)
    return tall, recipe


def fit_penalized(
    engine: Engine,
    blocks: RowBlocks,
    found: Survey,
    recipe: Recipe,
    rtol: float,
    max_iter: int,
    n_draws: int | None,
) -> Maximum | Sampled:
    _check_time_points(found, recipe)
    matrix = Matrix.of(engine, blocks, found, recipe.may_rescale)
    if matrix.units:  # No one number can be added to cells in different units.
        recipe = recipe.without_row_means()
    if recipe.method == "gibbs":
        return Sampled.of(engine, matrix, recipe, max_iter, n_draws or 0)
    return Maximum.of(engine, matrix, recipe, rtol, max_iter)


def _asked(x: Labelled, layout: Layout, request: Request) -> tuple[Structure, ...]:
    return tuple(
        Structure(
            name,
            rank=request.rank if name == "factor" or request.is_l2_on_both_sides else None,
            order=request.order,
            runs=checked_runs(x, axes, request.runs) if name == "autoregressive" else None,
            shrunk=True,
        )
        for name, axes in zip(request.names, (layout.row_axes, layout.column_axes), strict=True)
    )


def _check_sampler(layout: Layout, recipe: Recipe, max_iter: int, n_draws: int | None) -> None:
    check_chain(layout.matrix_shape, [each.name for each in recipe.structures])
    least = max(_FEWEST_ITERATIONS, n_draws or 0)
    if max_iter < least:
        raise ValueError(
            f"max_iter={max_iter} is the length of the Gibbs sampler's chain, which must be at "
            f"least {_FEWEST_ITERATIONS}, and at least the number of draws. Raise it to {least}."
        )


def _check_errors(layout: Layout, std: bool) -> None:
    if std and math.prod(layout.shape) > _MOST_CELLS_WITH_ERRORS:
        raise ValueError(
            f"With 'l1', a named method or a truncated 'l2', std=True works in memory, on up to "
            f"{_MOST_CELLS_WITH_ERRORS:,} cells, but the data has {math.prod(layout.shape):,}. "
            "The default method gives error bars for any size."
        )


def _check_time_points(found: Survey, recipe: Recipe) -> None:
    for counts, each in zip(
        (found.row_counts, found.column_counts), recipe.structures, strict=True
    ):
        if each.name == "autoregressive" and not counts.all():
            raise ValueError(
                f"{np.count_nonzero(counts == 0):,} time points have no data, and only the default "
                "method without 'l1' fills those. Use that, or leave the other side 'auto'."
            )

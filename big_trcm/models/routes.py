"""Which of the two fits a matrix gets: over patches, or by penalized likelihood."""

import numpy as np

from big_trcm.data.labelled import Labelled
from big_trcm.data.survey import Survey, survey
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.models.fitting import Fit, fit
from big_trcm.models.penalized.fitting import PenalizedFit, checked_recipe, fit_penalized
from big_trcm.models.request import Request


def fit_matrix(
    engine: Engine,
    x: Labelled,
    layout: Layout,
    request: Request,
    rtol: float,
    max_iter: int,
    *,
    std: bool = False,
    n_draws: int | None = None,
) -> Fit | PenalizedFit:
    """By likelihood if the request needs that, or the data allows the closed form."""
    if not (request.needs_likelihood or request.is_l2_on_both_sides):
        return fit(engine, x, layout, request, rtol, max_iter, {})
    tall, recipe = checked_recipe(x, layout, request, max_iter, std, n_draws)
    blocks = row_blocks(engine, x.values, tall, x.dtype)
    found = survey(engine, blocks)
    if request.needs_likelihood or _has_closed_form(found):
        estimate = fit_penalized(engine, blocks, found, recipe, rtol, max_iter, n_draws)
        return PenalizedFit(estimate, tall)
    del blocks  # They may be a copy in scratch.
    return fit(engine, x, layout, request, rtol, max_iter, {tall: found})


def _has_closed_form(found: Survey) -> bool:
    """Whether the lines that are not empty have no gaps, and something to model."""
    n_rows, n_columns = np.count_nonzero(found.row_counts), np.count_nonzero(found.column_counts)
    varies = min(n_rows, n_columns) > 1 and found.lowest.min() < found.highest.max()
    return bool(varies and found.column_counts.sum() == n_rows * n_columns)

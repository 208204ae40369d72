"""The public form of each kind of fit. One that stopped short warns the caller's caller."""

from dataclasses import replace
from typing import Any

from big_trcm.data.holdout import validation_curve
from big_trcm.data.inputs import Labelled
from big_trcm.data.ratings.store import Ratings
from big_trcm.decomposition.template import Template
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.linalg.stopping import warn_unconverged
from big_trcm.models.assembly import Side, assemble, order_of
from big_trcm.models.components import marginals_of
from big_trcm.models.factors import OWNERS
from big_trcm.models.fitting import Fit
from big_trcm.models.penalized.fitting import PenalizedFit
from big_trcm.models.ratings.fitting import RatingsFit
from big_trcm.models.trcm import TRCM


def model_of(
    engine: Engine, fitted: Fit | PenalizedFit, x: Labelled, layout: Layout, rtol: float
) -> TRCM:
    if isinstance(fitted, Fit):
        (rows, columns), settings = assemble(engine, fitted, layout), _settings(fitted)
    else:
        (rows, columns), settings = _sides(engine, fitted, layout), fitted.settings()
    if fitted.shortfall is not None:
        warn_unconverged("The fit", fitted.n_iter, fitted.shortfall, rtol, 3)
    model = TRCM(
        rows=rows.structure,
        columns=columns.structure,
        row_mean=rows.mean,
        column_mean=columns.mean,
        row_covariance=rows.covariance,
        column_covariance=columns.covariance,
        row_labels=x.labels(layout.row_axes),
        column_labels=x.labels(layout.column_axes),
        shape=x.shape,
        dims=tuple(map(str, x.dims)),
        column_axes=layout.column_axes,
        seed=fitted.seed,
        validation_rmse=fitted.validation_rmse,
        converged=fitted.shortfall is None,
        n_iter=fitted.n_iter,
        n_passes=engine.n_passes,
        template=Template.of(x),
        order=order_of(rows, columns),
        new_rows=rows.new,
        new_columns=columns.new,
        validation_curve=fitted.validation_curve,
        **settings,
    )
    return model.read_from(x.sources)


def model_of_ratings(
    engine: Engine, fitted: RatingsFit, ratings: Ratings, seed: int, rtol: float
) -> TRCM:
    if fitted.shortfall is not None:
        warn_unconverged("The fit", fitted.n_iter, fitted.shortfall, rtol, 3)
    model = TRCM(
        "factor",
        "factor",
        *fitted.predictor.margins(),
        row_labels=ratings.row_labels,
        column_labels=ratings.column_labels,
        shape=ratings.shape,
        dims=("row", "column"),
        column_axes=(1,),
        penalty=None,
        ridge=None,
        n_neighbors=None,
        seed=int(seed),
        validation_rmse=fitted.validation_rmse,
        converged=fitted.shortfall is None,
        n_iter=fitted.n_iter,
        n_passes=engine.n_passes,
        predictor=fitted.predictor,
        validation_curve=validation_curve("iteration", enumerate(fitted.errors, 1)),
    )
    return model.read_from(ratings.sources)


def _sides(engine: Engine, fitted: PenalizedFit, layout: Layout) -> tuple[Side, Side]:
    estimate = fitted.estimate
    long, short = estimate.matrix.sides(estimate.found, estimate.recipe.structures)
    new = marginals_of(engine, estimate)
    long, short = replace(long, new=new[0]), replace(short, new=new[1])
    return (long, short) if layout == fitted.layout else (short, long)


def _settings(fitted: Fit) -> dict[str, Any]:
    """Each setting, or None if no structure uses it."""
    settings = fitted.settings
    return {
        name: getattr(settings, name) if owner in settings.structures else None
        for name, owner in OWNERS.items()
    }

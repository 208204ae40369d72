"""Fitted models: their error on held-out cells, and their correlations."""

from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from big_trcm import TRCM, ArrayNormal, ArrayPosterior, BlockDiagonal, Covariance, Ratings
from big_trcm.models.factors import INDEPENDENT
from big_trcm.plot.axes import (
    BLUE,
    Panels,
    Picture,
    draw_choice,
    in_rows,
    is_unnamed,
    label,
    penalty_scale,
    whole_ticks,
    with_units,
)
from big_trcm.plot.maps import draw_correlations, draw_map, position_text
from big_trcm.plot.reading import MOST_READ, as_dataarray

_MOST_LINES = 150
_FEWEST_LINES = 8
_MOST_RATED = 30
_BATCH_CELLS = 2**22


def of_trcm(model: TRCM) -> Picture:
    header = None if model.template is None else model.template.header
    panels = held_out_panel(model.validation_curve, model.validation_rmse, header)
    if model.predictor is not None:
        return [panels | {"columns": partial(_most_rated, model=model)}]
    sides = ["rows", "columns"]
    correlated = [side for side in sides if getattr(model, side) not in INDEPENDENT]
    return [panels | {side: partial(_side, model=model, side=side) for side in correlated or sides}]


def of_array_normal(model: ArrayNormal) -> Picture:
    def along(ax: Axes, at: int) -> None:
        name = f"axis {at}" if is_unnamed(model.dims[at]) else model.dims[at]
        _block(ax, model.covariances[at], model.labels[at], f"Along {name}")

    axes = range(len(model.dims))
    correlated = [at for at in axes if model.structures[at] not in INDEPENDENT]
    panels: Panels = {f"axis {at}": partial(along, at=at) for at in correlated or axes}
    return in_rows(panels | (of_posterior(model.posterior)[0] if model.posterior else {}))


def of_posterior(posterior: ArrayPosterior) -> Picture:
    def chain(ax: Axes) -> None:
        ax.plot(posterior.variance, color=BLUE, linewidth=0.8)
        title = f"R-hat {posterior.r_hat:.2f}, {posterior.effective_draws:,.0f} effective draws"
        label(ax, title, "draw", "variance of a cell")

    return [{"chain": chain}]


def of_operator(covariance: Covariance) -> Picture:
    labels, title = pd.RangeIndex(covariance.size), type(covariance).__name__
    return [{"correlation": partial(_block, covariance=covariance, labels=labels, title=title)}]


def of_ratings(ratings: Ratings) -> Picture:
    sides = {"row": ratings.row_counts, "column": ratings.column_counts}
    return [
        {f"{side}s": partial(_counts, counts=counts, side=side) for side, counts in sides.items()}
    ]


def held_out_panel(
    curve: pd.DataFrame | None, rmse: float | None, data: xr.DataArray | None, at: int | None = None
) -> Panels:
    """Mark the choice ``at`` a step, or else where the curve has this ``rmse``."""
    if curve is None or rmse is None:
        return {}

    def held_out(ax: Axes) -> None:
        errors, step = curve["rmse"], str(curve.index.name)
        chosen = at or (errors - rmse).abs()[::-1].idxmin()
        draw_choice(ax, errors.index, errors, (chosen, rmse), f"chosen: {rmse:.4g}")
        if step == "penalty":
            penalty_scale(ax, errors.index.to_numpy())
        else:
            whole_ticks(ax.xaxis)
        label(ax, "Error on held-out cells", step, with_units("RMSE", data))

    return {"held-out": held_out}


def _side(ax: Axes, model: TRCM, side: str) -> None:
    covariance, labels, mean = (
        getattr(model, f"{side[:-1]}_{part}") for part in ("covariance", "labels", "mean")
    )
    title, live = f"{side.capitalize()} ({getattr(model, side)})", ~np.isnan(mean)
    if isinstance(covariance, BlockDiagonal) and len(covariance.blocks) > 1:
        title += f" in {len(covariance.blocks):,} independent patches"
    others = [at for at in range(len(model.shape)) if (at in model.column_axes) == (side == "rows")]
    if len(model.shape) - len(others) == 1:
        return _block(ax, covariance, labels, title, np.flatnonzero(live))
    like = np.broadcast_to(0.0, model.shape)
    whole = as_dataarray(like if model.template is None else model.template.wrap(like))
    grid = whole.isel({whole.dims[at]: 0 for at in others}, drop=True)
    return _one_cell(ax, covariance, grid.copy(data=live.reshape(grid.shape)), title)


def _one_cell(ax: Axes, covariance: Covariance, live: xr.DataArray, title: str) -> None:
    """The regression of every cell on a central one, which takes a single product."""
    places = np.argwhere(live.values)
    cell = tuple(places[np.square(places - places.mean(axis=0)).sum(axis=1).argmin()])
    unit = np.zeros(live.shape)
    unit[cell] = 1
    column = covariance.matmul(unit.ravel()).reshape(live.shape)
    slopes = live.copy(data=np.where(live, column / column[cell], np.nan))
    at = list(zip(live.dims, cell, strict=True))
    legend = f"slope on the cell at {', '.join(position_text(live, *each) for each in at[-2:])}"
    draw_map(ax, slopes, dict(at[:-2]), title, legend, "correlation")


def _correlations(covariance: Covariance, lines: np.ndarray) -> np.ndarray:
    """Between some lines, without ever forming the whole matrix."""
    columns = []
    for batch in np.array_split(
        lines, min(1 + len(lines) * covariance.size // _BATCH_CELLS, len(lines))
    ):
        units = np.zeros((covariance.size, len(batch)))
        units[batch, np.arange(len(batch))] = 1
        columns.append(covariance.matmul(units)[lines])
    block = np.hstack(columns)
    spreads = np.sqrt(block.diagonal())
    return block / spreads / spreads[:, None]


def _block(
    ax: Axes, covariance: Covariance, labels: pd.Index, title: str, lines: np.ndarray | None = None
) -> None:
    lines = np.arange(covariance.size) if lines is None else lines
    shown = lines[: np.clip(MOST_READ // covariance.size, _FEWEST_LINES, _MOST_LINES)]
    part = f", first {len(shown)} of {len(lines):,}" if len(shown) < len(lines) else ""
    draw_correlations(ax, _correlations(covariance, shown), labels[shown], title + part)


def _most_rated(ax: Axes, model: TRCM) -> None:
    assert model.predictor is not None
    lines = np.argsort(-model.predictor.column_counts, kind="stable")[:_MOST_RATED]
    block = _correlations(model.column_covariance, lines)
    # Along the leading contrast, columns that go together lie together.
    order = np.argsort(np.linalg.svd(block - block.mean(axis=0))[0][:, 0])
    title = f"The {len(lines)} most rated columns"
    draw_correlations(ax, block[np.ix_(order, order)], model.column_labels[lines[order]], title)


def _counts(ax: Axes, counts: np.ndarray, side: str) -> None:
    falling = np.sort(counts[counts > 0])[::-1]
    ranks = np.unique(np.geomspace(1, max(len(falling), 1), 500).round().astype(int))[
        : len(falling)
    ]
    ax.plot(ranks, falling[ranks - 1], color=BLUE)
    if len(falling):
        ax.set(xscale="log", yscale="log")
    title = f"{len(counts):,} {side}s, with a median of {np.median(counts):,.0f} ratings"
    label(ax, title, f"{side}s, most rated first", "ratings")

"""Regression paths: the coefficients, and the criterion that chooses among them."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from big_trcm import RidgePath, SparsePath
from big_trcm.plot.axes import (
    BLUE,
    GRAY,
    RED,
    Picture,
    add_legend,
    draw_paths,
    label,
    penalty_scale,
)
from big_trcm.plot.reading import MOST_READ
from big_trcm.regression.result import Path

_MOST_DRAWN = 200


def of_sparse_path(path: SparsePath) -> Picture:
    """The first predictors to enter are drawn, and the largest at the end are named."""
    table = path.to_frame()
    title = _title(path.method, "earliest", min(table.shape[1], _MOST_DRAWN), len(path.predictors))
    # Straight between the knots, and so curved on a log scale.
    knots = path.gamma[::-1]
    positive = knots[knots > 0]
    between = np.geomspace(positive[0], positive[-1], 200) if len(positive) else positive
    gamma = np.union1d(knots, between)[::-1]
    drawn = table.iloc[::-1, :_MOST_DRAWN]
    values = np.array([np.interp(gamma, knots, each) for each in drawn.to_numpy().T])
    return _picture(
        path, pd.DataFrame(values.T.reshape(len(gamma), -1), gamma, drawn.columns), title
    )


def of_ridge_path(path: RidgePath) -> Picture:
    count = MOST_READ // 8 // max(len(path.gamma), len(path.s))
    first = replace(path, vt=path.vt[:, :count], inverse_norm=path.inverse_norm[:count])
    table = _largest_first(pd.DataFrame(first.coef, path.gamma, path.predictors[:count]))
    title = _title("ridge", "largest", min(table.shape[1], _MOST_DRAWN), len(path.predictors))
    part = f", among the first {count:,}" if count < len(path.predictors) else ""
    return _picture(path, table.iloc[:, :_MOST_DRAWN], title + part)


def _title(method: str, which: str, n_drawn: int, n_predictors: int) -> str:
    some = f"{which} {n_drawn:,} of " if n_drawn < n_predictors else ""
    return f"The {method} path: {some}{n_predictors:,} predictors"


def _largest_first(table: pd.DataFrame) -> pd.DataFrame:
    return table.iloc[:, np.argsort(-table.iloc[-1].abs().to_numpy(), kind="stable")]


def _picture(path: Path, table: pd.DataFrame, title: str) -> Picture:
    criterion = "bic" if path.cv is None else "cv"

    def coefficients(ax: Axes) -> None:
        ranked = _largest_first(table)
        draw_paths(ax, ranked.index.to_numpy(), ranked.to_numpy(), ranked.columns)
        _finish(ax, path, criterion)
        label(ax, title, "γ", "coefficient")

    return [{"path": coefficients, "criterion": partial(_criterion, path=path, name=criterion)}]


def _criterion(ax: Axes, path: Path, name: str) -> None:
    if path.cv is None:
        ax.plot(path.gamma, path.bic, color=BLUE, label="BIC")
        ax.plot(path.gamma, path.aic, color=GRAY, label="AIC")
        label(ax, "Information criteria", "γ", "criterion")
    else:
        gamma, mean, error = path.cv[["gamma", "deviance", "std_error"]].to_numpy().T
        low, high = mean - error, mean + error
        ax.plot(gamma, mean, color=BLUE)
        ax.fill_between(gamma, low, high, facecolor=BLUE, alpha=0.2, label="± 1 standard error")
        label(ax, "Cross-validation", "γ", "held-out deviance")
    _finish(ax, path, name)
    add_legend(ax)


def _finish(ax: Axes, path: Path, criterion: str) -> None:
    best = path.select(criterion)
    ax.axvline(best, color=RED, linestyle=":", label=f"best by {criterion.upper()}: {best:.3g}")
    penalty_scale(ax, path.gamma)

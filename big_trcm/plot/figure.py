"""Which picture each result gets, and laying its panels out."""

import inspect
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

import big_trcm as bt
from big_trcm.plot import decompositions, filled, graphs, inference, models, paths, plans
from big_trcm.plot.axes import Panels, Picture, in_rows

_PANEL_INCHES = 4.8, 3.7

_PICTURES: dict[type, Callable[..., Picture]] = {
    bt.SVD: decompositions.of_svd,
    bt.Tucker: decompositions.of_tucker,
    bt.CUR: decompositions.of_cur,
    bt.Imputation: filled.of_imputation,
    bt.Completion: filled.of_completion,
    bt.ConditionalMean: filled.of_conditional_mean,
    bt.TRCM: models.of_trcm,
    bt.ArrayNormal: models.of_array_normal,
    bt.ArrayPosterior: models.of_posterior,
    bt.Ratings: models.of_ratings,
    bt.SparseCovariance: graphs.of_sparse_covariance,
    bt.GraphicalLasso: graphs.of_graphical_lasso,
    bt.GraphicalLassoPath: graphs.of_graphical_lasso_path,
    bt.SparsePath: paths.of_sparse_path,
    bt.RidgePath: paths.of_ridge_path,
    bt.NullCheck: inference.of_null_check,
    bt.IdentityTest: inference.of_identity_test,
    bt.Plan: plans.of_plan,
    pd.DataFrame: inference.of_row_tests,
    bt.Covariance: models.of_operator,
}


def draw(result: Any, *panels: str, ax: Any = None, **options: Any) -> Figure:
    """Draw a result, as its ``plot`` method does.

    Parameters
    ----------
    result
        Any result, `Ratings`, a covariance operator, or a table from `row_tests`.
    *panels : str
        The names of the panels to draw, such as ``"scree"``. By default all are drawn.
    ax : matplotlib.axes.Axes or sequence of them, optional
        Where to draw. With fewer axes than panels, and no names, the first panels are drawn.
    **options
        ``modes``, how many of a decomposition's to show; ``at``, the slice of filled data to show,
        as a position for each axis by name or number; ``level``, the false discovery rate to mark.

    Returns
    -------
    matplotlib.figure.Figure
        Without ``ax``, a new pyplot figure. Its axes have the panels' names as their labels.

    Notes
    -----
    Of a large lazy array only the chunks in the middle are read, and the title says so.

    Examples
    --------
    >>> figure = draw(bt.svd([[3, 0], [0, 4], [1, 1]], rank=2))
    >>> [ax.get_label() for ax in figure.axes]
    ['scree', 'rows', 'columns']
    >>> plt.close(figure)
    """
    picture = _picture(result, options)
    offered = {name: panel for row in picture for name, panel in row.items()}
    if unknown := [name for name in panels if not (isinstance(name, str) and name in offered)]:
        raise ValueError(
            f"This {type(result).__name__} has no panel {unknown[0]!r}. Choose among "
            f"{list(offered)}, and pass axes as ax=."
        )
    chosen = {name: offered[name] for name in panels or offered}
    if ax is None:
        axes = _new_axes(in_rows(chosen) if panels else picture)
    else:
        axes = _given_axes(ax, chosen, named=bool(panels))
    for each, panel in zip(axes, chosen.values(), strict=False):
        each.spines[["top", "right"]].set_visible(False)
        panel(each)
    return axes[0].figure.figure


def _picture(result: Any, options: dict[str, Any]) -> Picture:
    name = type(result).__name__
    of = next((of for kind, of in _PICTURES.items() if isinstance(result, kind)), None)
    if of is None:
        raise TypeError(f"There is no picture of a {name}. Pass a result of big_trcm.")
    known = list(inspect.signature(of).parameters)[1:]
    if unknown := options.keys() - known:
        raise TypeError(
            f"The picture of a {name} has no option {min(unknown)}=. It takes "
            f"{' and '.join(f'{each}=' for each in ('ax', *known))}; style the figure it returns."
        )
    return [row for row in of(result, **options) if row]


def _new_axes(picture: Picture) -> list[Axes]:
    size = np.multiply(_PANEL_INCHES, (max(map(len, picture)), len(picture)))
    figure = plt.figure(figsize=tuple(size), layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.1))
    strips = figure.subfigures(len(picture), squeeze=False)[:, 0]
    return [
        strip.add_subplot(1, len(row), place, label=name)
        for strip, row in zip(strips, picture, strict=True)
        for place, name in enumerate(row, start=1)
    ]


def _given_axes(ax: Any, chosen: Panels, named: bool) -> list[Axes]:
    axes = np.ravel(ax).tolist()
    if not (axes and all(isinstance(each, Axes) for each in axes)):
        raise TypeError(f"ax={ax!r} must be matplotlib Axes, or a sequence of them.")
    if named and len(axes) < len(chosen):
        raise ValueError(f"The panels {list(chosen)} need one Axes each, but ax= has {len(axes)}.")
    return axes

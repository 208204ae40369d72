"""Graphs: thresholded covariances, the graphical lasso, and its path."""

from dataclasses import dataclass
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from big_trcm import GraphicalLasso, GraphicalLassoPath, SparseCovariance
from big_trcm.plot.axes import (
    BLUE,
    RED,
    Panels,
    Picture,
    add_legend,
    draw_choice,
    draw_paths,
    label,
    name_points,
    penalty_scale,
    text_of,
    whole_ticks,
)
from big_trcm.plot.maps import draw_map
from big_trcm.plot.reading import MOST_READ

_MOST_DRAWN = 300
_MOST_ON_A_CIRCLE = 20
_MOST_FOLLOWED = 100


@dataclass(frozen=True, eq=False)
class _Edges:
    """``ends`` is (edges, 2). There may be fewer than the graph's ``total``."""

    ends: np.ndarray
    weights: np.ndarray
    total: int

    @classmethod
    def of(cls, fit: GraphicalLasso) -> "_Edges":
        upper = scipy.sparse.triu(fit.precision, k=1, format="coo")
        ends = np.column_stack(upper.coords)
        return cls(ends, fit.partial_correlations(*upper.coords), len(ends))

    def strongest(self, count: int) -> "_Edges":
        sizes = np.abs(self.weights)
        kept = (
            np.argpartition(-sizes, count)[:count] if count < len(sizes) else np.arange(len(sizes))
        )
        kept = kept[np.lexsort((*self.ends[kept].T, -sizes[kept]))]
        return _Edges(self.ends[kept], self.weights[kept], self.total)


def of_sparse_covariance(result: SparseCovariance) -> Picture:
    parts = result.row, result.column, result.value
    row, column, value = (np.asarray(each[: MOST_READ // 8]) for each in parts)
    edges = _Edges(np.column_stack([row, column]), value, result.n_edges)
    return [_panels(edges, result.labels, "correlation" if result.correlation else "covariance")]


def of_graphical_lasso(fit: GraphicalLasso) -> Picture:
    panels = _panels(_Edges.of(fit), fit.labels, "partial correlation")
    if fit.selection is not None:
        panels["selection"] = partial(_selection, scores=fit.selection, alpha=fit.alpha)
    return [panels]


def of_graphical_lasso_path(path: GraphicalLassoPath) -> Picture:
    fits = sorted(path, key=lambda fit: -fit.alpha)
    alphas = np.array([fit.alpha for fit in fits])

    def paths(ax: Axes) -> None:
        edges, labels = _Edges.of(fits[-1]).strongest(_MOST_FOLLOWED), fits[-1].labels
        values = np.array([fit.partial_correlations(*edges.ends.T) for fit in fits])
        names = ["–".join(map(text_of, labels[pair])) for pair in edges.ends]
        draw_paths(ax, alphas, values, names)
        penalty_scale(ax, alphas)
        label(ax, _counted(edges), "penalty α", "partial correlation")

    def sizes(ax: Axes) -> None:
        ax.plot(alphas, [fit.n_edges for fit in fits], "o-", color=BLUE, markersize=4)
        penalty_scale(ax, alphas)
        whole_ticks(ax.yaxis)
        label(ax, f"Edges among {len(fits[0].labels):,} variables", "penalty α", "edges")

    return [{"path": paths, "edges": sizes}]


def _panels(edges: _Edges, labels: pd.Index, measure: str) -> Panels:
    """On a grid, a map of the degrees says more than a few edges between neighbors do."""
    degrees = np.bincount(edges.ends.ravel(), minlength=len(labels))
    whole = len(edges.ends) == edges.total
    part = "" if whole else f", of the first {len(edges.ends):,} edges"
    graph = partial(_graph, edges=edges, labels=labels, measure=measure, part=part)
    if len(labels) > _MOST_ON_A_CIRCLE and _is_grid(labels):
        grid = xr.DataArray.from_series(pd.Series(degrees, labels))
        show = partial(draw_map, array=grid, at={}, legend="edges", kind="size")
        weights = partial(_weights, edges=edges, measure=measure)
        return {"graph": partial(show, title=f"Edges at each cell{part}"), "weights": weights}
    return {"graph": graph, "degrees": partial(_degrees, degrees=degrees, part=part)}


def _is_grid(labels: pd.Index) -> bool:
    if not isinstance(labels, pd.MultiIndex) or labels.nlevels < 2:
        return False
    numeric = all(level.dtype.kind in "iuf" for level in labels.levels)
    return bool(numeric and np.prod(labels.levshape) == len(labels) and labels.is_unique)


def _counted(edges: _Edges) -> str:
    if len(edges.ends) == edges.total:
        return f"{edges.total:,} edges"
    return f"The strongest {len(edges.ends):,} of {edges.total:,} edges"


def _graph(ax: Axes, edges: _Edges, labels: pd.Index, measure: str, part: str) -> None:
    edges = edges.strongest(_MOST_DRAWN)
    label(ax, f"The strongest {len(edges.ends):,}{part}" if part else _counted(edges))
    ax.set_axis_off()
    is_small = len(labels) <= _MOST_ON_A_CIRCLE
    graph = nx.empty_graph(len(labels) if is_small else 0)
    graph.add_edges_from(edges.ends.tolist())
    if not graph:
        return
    if is_small:
        places = nx.circular_layout(list(nx.utils.reverse_cuthill_mckee_ordering(graph)))
    else:
        places = _side_by_side(graph)
    sizes = np.abs(edges.weights)
    lines = LineCollection(
        [(places[source], places[target]) for source, target in edges.ends.tolist()],
        colors=np.where(edges.weights > 0, RED, BLUE).tolist(),
        linewidths=(0.5 + 3.5 * is_small) * sizes / (sizes.max(initial=0) or 1) + 0.6,
        alpha=0.7,
    )
    ax.add_collection(lines)
    hubs = sorted(graph, key=graph.degree, reverse=True)
    points = np.array([places[node] for node in hubs])
    ax.scatter(
        points[:, 0], points[:, 1], s=40 if is_small else 9, c="#333333", linewidths=0, zorder=2
    )
    name_points(ax, points, labels[hubs], _MOST_ON_A_CIRCLE if is_small else 8)
    ax.margins(0.1 if is_small else 0.04)
    keys = [Line2D([], [], color=color) for color in (RED, BLUE)]
    where = {"loc": "upper center", "bbox_to_anchor": (0.5, 0.02), "ncols": 2}
    add_legend(ax, keys, [f"positive {measure}", "negative"], **where)


def _side_by_side(graph: nx.Graph) -> dict[int, np.ndarray]:
    """Each component in a square of its own, in rows. Laid out together, some would cross."""
    components = sorted(nx.connected_components(graph), key=len, reverse=True)
    sides = np.array([len(each) for each in components]) ** 0.6
    places: dict[int, np.ndarray] = {}
    width, left, top, bottom = 1.3 * np.linalg.norm(sides), 0.0, 0.0, 0.0
    for component, side in zip(components, sides, strict=True):
        if left + side > width:
            left, top = 0.0, bottom
        square = {"scale": side / 2 - 0.3, "center": (left + side / 2, top - side / 2)}
        places |= nx.spring_layout(graph.subgraph(component), method="energy", seed=0, **square)
        left, bottom = left + side, min(bottom, top - side)
    return places


def _degrees(ax: Axes, degrees: np.ndarray, part: str) -> None:
    step = 1 + degrees.max() // 60
    bins = np.arange(0, degrees.max() + step + 1, step) - 0.5
    ax.hist(degrees, list(bins), color=BLUE, rwidth=0.85, log=len(degrees) > 500)
    whole_ticks(ax.xaxis)
    if ax.get_yscale() == "linear":
        whole_ticks(ax.yaxis)
    label(ax, f"Degrees of {len(degrees):,} variables{part}", "edges", "variables")


def _weights(ax: Axes, edges: _Edges, measure: str) -> None:
    ax.hist(edges.weights.astype(float), 60, color=BLUE)
    ax.locator_params("x", nbins=5)
    first = "" if len(edges.ends) == edges.total else "The first "
    label(ax, f"{first}{len(edges.ends):,} edges", measure, "edges")


def _selection(ax: Axes, scores: pd.DataFrame, alpha: float) -> None:
    alphas, values = scores[["alpha", "score"]].to_numpy().T
    draw_choice(ax, alphas, values, (alpha, values.min()), f"chosen: {alpha:.3g}")
    penalty_scale(ax, alphas)
    label(ax, "Choice of the penalty", "penalty α", "score")

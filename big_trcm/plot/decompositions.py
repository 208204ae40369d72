"""Scree plots and modes. Pictures count modes from 1."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from big_trcm import CUR, SVD, Tucker
from big_trcm.decomposition.svd_labels import move_components
from big_trcm.linalg.checking import is_count
from big_trcm.plot.axes import (
    BLUE,
    GRAY,
    PLAIN,
    Panels,
    Picture,
    add_legend,
    in_rows,
    is_ordered,
    is_unnamed,
    label,
    name_of,
    name_points,
    place,
    text_of,
    whole_ticks,
    with_units,
)
from big_trcm.plot.maps import MODE, draw_map, is_map, is_time
from big_trcm.plot.reading import as_dataarray, read_part

_MOST_BARS = 64
_MOST_POINTS, _MOST_OUTLIERS = 20_000, 500
_MOST_MAPPED = 1024


def of_svd(result: SVD, modes: int = 3) -> Picture:
    shares = result.explained_variance_ratio
    titles = [f"Mode {k + 1} ({shares[k]:.1%})" for k in range(_count(modes, result.rank))]
    data = "" if result.template is None else name_of(result.template)
    sides = {"rows": result.u, "columns": move_components(result.vt, to_front=False)}
    first: Panels = {"scree": partial(_scree, shares=shares, data=data)}
    maps: Panels = {}
    for side, factor in sides.items():
        array = _factor(factor)
        if is_map(array, array.dims[:-1]):
            maps |= _maps(array, "mode" if not maps else "column mode", titles, "loading", "signed")
        else:
            draw = _scatter if len(titles) > 1 and _is_cloud(array) else _traces
            title = side.capitalize() if is_unnamed(array.dims[0]) else f"Along {array.dims[0]}"
            first[side] = partial(draw, array=array, names=titles, title=title)
    return [first, *in_rows(maps)]


def of_tucker(result: Tucker, modes: int = 3) -> Picture:
    core, factors = np.asarray(result.core, float), [_factor(each) for each in result.factors]
    names = [
        f"axis {at}" if is_unnamed(f.dims[0]) else str(f.dims[0]) for at, f in enumerate(factors)
    ]
    squares = np.square(core / (np.abs(core).max() or 1))
    squares *= (1 - result.relative_error**2) / (squares.sum() or 1)
    shares = [
        np.moveaxis(squares, at, 0).reshape(n, -1).sum(axis=1) for at, n in enumerate(core.shape)
    ]
    titles = [[f"Mode {k + 1} ({s[k]:.1%})" for k in range(_count(modes, len(s)))] for s in shares]
    panels: Panels = {"scree": partial(_screes, shares=dict(zip(names, shares, strict=True)))}
    grid = _grid_axes(factors)
    for at, (factor, name) in enumerate(zip(factors, names, strict=True)):
        if at not in grid:
            title = f"Along {name}"
            panels[f"axis {at}"] = partial(_traces, array=factor, names=titles[at], title=title)
    if not grid:
        return in_rows(panels)
    (time,) = {0, 1, 2} - set(grid)
    slices = np.moveaxis(core, time, -1)[..., : len(titles[time])]
    patterns = _patterns(slices, [factors[at] for at in grid])
    return [panels, *in_rows(_maps(patterns, "mode", titles[time], "loading", "signed"))]


def of_cur(result: CUR, modes: int = 3) -> Picture:
    header = result.template.header
    legend = "" if header is None else with_units(name_of(header), header)
    first: Panels = {"scree": partial(_singular_values, result=result)}
    maps: Panels = {}
    for side, factor, labels in [
        ("column", result.c, result.column_labels),
        ("row", move_components(result.r, to_front=False), result.row_labels),
    ]:
        array, names = _factor(factor), [*map(text_of, labels[: _count(modes, len(labels))])]
        if is_map(array, array.dims[:-1]):
            titles = [f"Chosen {side}: {name}" for name in names]
            maps |= _maps(array, side, titles, legend, "data")
        else:
            draw: Callable[..., None] = partial(_overlaid, y=legend)
            if len(names) > 1 and len(array) > _MOST_BARS and _is_cloud(array):
                draw, names = _scatter, [f"{side} {name}" for name in names[:2]]
            title = f"{len(names)} of the {len(labels):,} chosen {side}s"
            first[f"{side}s"] = partial(draw, array=array, names=names, title=title)
    return [first, *in_rows(maps)]


def _count(modes: Any, rank: int) -> int:
    if not is_count(modes):
        raise ValueError(f"modes={modes!r} must be a whole number, 1 or more.")
    return min(modes, rank)


def _factor(values: Any) -> xr.DataArray:
    """With its last axis, of components, under a name that no other has."""
    array = as_dataarray(values)
    along = [name for name, each in array.coords.items() if array.dims[-1] in each.dims]
    return array.drop_vars(along).rename({array.dims[-1]: MODE})


def _maps(array: xr.DataArray, name: str, titles: list[str], legend: str, kind: str) -> Panels:
    show = partial(draw_map, array=array, legend=legend, kind=kind)
    return {f"{name} {k + 1}": partial(show, at={MODE: k}, title=t) for k, t in enumerate(titles)}


def _grid_axes(factors: Sequence[xr.DataArray]) -> list[int]:
    """The two ordered axes of a field in time; none if the data was something else."""
    others = [at for at, each in enumerate(factors) if not is_time(each, each.dims[0])]
    ordered = all(is_ordered(factors[at].get_index(factors[at].dims[0])) for at in others)
    return others if (len(factors), len(others)) == (3, 2) and ordered else []


def _patterns(slices: np.ndarray, factors: list[xr.DataArray]) -> xr.DataArray:
    """The map, of unit length, that each slice of the core stands for."""
    dims = [each.dims[0] for each in factors]
    located = [
        each.assign_coords({dim: each[dim]}) for each, dim in zip(factors, dims, strict=True)
    ]
    down, across = (each[:: 1 + len(each) // _MOST_MAPPED] for each in located)
    norms = np.linalg.norm(slices, axis=(0, 1))
    values = np.einsum(
        "ia,abk,jb->ijk", down, slices / np.where(norms, norms, 1), across, optimize=True
    )
    return xr.DataArray(values, {dims[0]: down[dims[0]], dims[1]: across[dims[1]]}, [*dims, MODE])


def _scree(ax: Axes, shares: np.ndarray, data: str) -> None:
    modes = np.arange(1, len(shares) + 1)
    ax.bar(modes, 100 * shares, color=BLUE, label="each")
    marker = "o" if len(modes) <= 40 else ""
    ax.plot(modes, 100 * shares.cumsum(), color=GRAY, marker=marker, markersize=4, label="together")
    add_legend(ax, loc="center right")
    whole_ticks(ax.xaxis)
    label(ax, f"Modes of {data}" if data else "Modes", "mode", "share explained (%)")


def _screes(ax: Axes, shares: dict[str, np.ndarray]) -> None:
    lines = [
        ax.plot(np.arange(1, len(s) + 1), 100 * s, "o-", markersize=4)[0] for s in shares.values()
    ]
    add_legend(ax, lines, list(shares))
    ax.set_ylim(bottom=0)
    whole_ticks(ax.xaxis)
    label(ax, "Modes of each axis", "mode", "share explained (%)")


def _singular_values(ax: Axes, result: CUR) -> None:
    c, u, r = (np.nan_to_num(np.asarray(each, float)) for each in (result.c, result.u, result.r))
    tall = c.reshape(-1, len(u)), r.reshape(len(r), -1).T
    left, right = (np.asarray(np.linalg.qr(each, "r")) for each in tall)
    values = np.linalg.svdvals(left @ u @ right.T)
    ax.bar(np.arange(1, len(values) + 1), values, color=BLUE)
    whole_ticks(ax.xaxis)
    y = with_units("singular value", result.template.header)
    label(ax, f"C U R, with a relative error of {result.relative_error:.2g}", "mode", y)


def _is_cloud(array: xr.DataArray) -> bool:
    """Whether the lines come in no order that would make a trace worth following."""
    dim = array.dims[0]
    if is_unnamed(dim) and dim not in array.coords:
        return len(array) > 1000
    return array[dim].dtype.kind not in "iufM" and not is_time(array, dim)


def _read_modes(array: xr.DataArray, count: int, title: str) -> tuple[list[xr.DataArray], str]:
    parts, cropped = zip(*(read_part(array, {MODE: k}) for k in range(count)), strict=True)
    return list(parts), f"{title}, middle part" if any(cropped) else title


def _traces(ax: Axes, array: xr.DataArray, names: list[str], title: str) -> None:
    """One above the other, on one scale."""
    modes, title = _read_modes(array, len(names), title)
    coordinate = modes[0][array.dims[0]]
    x, values = place(ax.xaxis, coordinate), np.ma.masked_invalid(modes)
    spacing = 1.15 * (max(values.max(), 0) - min(values.min(), 0)) or 1
    baselines = -spacing * np.arange(len(names))
    as_bars = len(x) <= _MOST_BARS and not is_ordered(coordinate.to_index())
    for mode, baseline in zip(values, baselines, strict=True):
        ax.axhline(float(baseline), color=GRAY, linewidth=0.6)
        if as_bars:
            ax.bar(x, mode.filled(np.nan), bottom=baseline)
        else:
            ax.plot(x, mode + baseline, linewidth=1.3 if len(x) < 500 else 0.5)
    ax.set_yticks(baselines, [name.replace(" (", "\n(") for name in names], **PLAIN)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.margins(x=0.01)
    label(ax, title)


def _overlaid(ax: Axes, array: xr.DataArray, names: list[str], title: str, y: str) -> None:
    lines, title = _read_modes(array, len(names), title)
    x = place(ax.xaxis, lines[0][array.dims[0]])
    drawn = ax.plot(x, np.column_stack(lines), linewidth=1.2)
    low, high = ax.get_ylim()
    ax.set_ylim(top=high + 0.1 * min(len(names), 5) * (high - low))  # Room for the legend.
    add_legend(ax, drawn, names, loc="upper right")
    label(ax, title, None, y)


def _scatter(ax: Axes, array: xr.DataArray, names: list[str], title: str) -> None:
    """The first two modes against each other, with the outermost lines named."""
    modes, title = _read_modes(array, 2, title)
    points, dim = np.column_stack(modes), array.dims[0]
    live = np.flatnonzero(~np.isnan(points).any(axis=1))
    reach = np.linalg.norm(points[live] - points[live].mean(axis=0), axis=1)
    outermost = live[np.argsort(-reach)[:_MOST_OUTLIERS]]
    drawn = np.union1d(outermost, live[:: 1 + len(live) // _MOST_POINTS])
    size, alpha = (24, 0.9) if len(live) < 200 else (6, 0.4)
    x, y = points[drawn].T
    ax.scatter(x, y, size, BLUE, alpha=alpha, linewidths=0, rasterized=True)
    ax.locator_params(nbins=5)
    name_points(ax, points[outermost], modes[0][dim].to_index()[outermost], 8 if size < 24 else 25)
    ax.margins(0.12)
    label(ax, title, *names[:2])

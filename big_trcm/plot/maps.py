"""Values in color: on a grid, in a slice of a brain, or at scattered places."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes

from big_trcm.plot.axes import (
    GRAY,
    add_colorbar,
    is_ordered,
    is_unnamed,
    label,
    name_of,
    name_ticks,
    place,
    text_of,
    with_units,
)
from big_trcm.plot.reading import read_part

#: The name of an axis of components, which a title says nothing of.
MODE = "big_trcm_mode"

_MISSING = "#d9d9d9"
_MOST_POINTS = 50_000
_EAST = {"lon", "longitude", "degrees_east"}
_NORTH = {"lat", "latitude", "degrees_north"}


def is_map(array: xr.DataArray, dims: Sequence[Hashable]) -> bool:
    """Whether the cells along these axes have places in a plane."""
    return len(dims) > 1 or _is_brain(array, dims[0]) or _places(array, dims[0]) is not None


def is_time(array: xr.DataArray, dim: Hashable) -> bool:
    return str(dim).lower() == "time" or (dim in array.coords and array[dim].dtype.kind == "M")


def middle(array: xr.DataArray, dims: Sequence[Hashable]) -> dict[Hashable, int]:
    return {dim: array.sizes[dim] // 2 for dim in dims}


def draw_map(
    ax: Axes, array: xr.DataArray, at: Mapping[Hashable, int], title: str, legend: str, kind: str
) -> None:
    """Draw the slice at these positions. Of the axes that are left, the last two are shown.

    ``kind`` chooses the colors: "data", "signed", "size" or "correlation".
    """
    at = {**at, **middle(array, [dim for dim in array.dims if dim not in at][:-2])}
    part, cropped = read_part(array, at)
    notes = [position_text(array, dim, position) for dim, position in at.items()]
    if part.ndim == 1 and _is_brain(part, part.dims[0]):
        part, note = _fullest_slice(part)
        notes.append(note)
    colors = _colors(part.values, kind)
    drawn = _grid(ax, part, colors) if part.ndim == 2 else _points(ax, part, colors)
    add_colorbar(ax, drawn, legend)
    ax.spines[:].set_visible(False)
    label(ax, ", ".join(filter(None, [title, *notes, "middle part" if cropped else ""])))


def draw_correlations(ax: Axes, matrix: np.ndarray, labels: pd.Index, title: str) -> None:
    """The diagonal is left out, so that the colors can span the rest."""
    matrix = np.where(np.eye(len(matrix)), np.nan, matrix)
    least, reach = np.nanmin(matrix, initial=1), np.nanmax(np.abs(matrix), initial=0.1)
    colors = _colors(matrix, "correlation") | {"vmin": -reach, "vmax": reach}
    if reach / 2 < least < reach:  # A scale about zero would show them all in one red.
        colors |= {"cmap": colormaps["Reds"].with_extremes(bad=_MISSING), "vmin": least}
    drawn = ax.imshow(matrix, interpolation="nearest", **colors)
    name_ticks(ax.yaxis, labels)
    ax.set_xticks([])
    add_colorbar(ax, drawn, "correlation")
    ax.spines[:].set_visible(False)
    names = ", ".join(str(name) for name in labels.names if name is not None)
    label(ax, title, None, "" if title.endswith(f" {names}") else names)


def position_text(array: xr.DataArray, dim: Hashable, position: int) -> str:
    if dim == MODE:
        return ""
    value = array[dim][position : position + 1].to_index()[0] if dim in array.coords else position
    return f"{str(dim).replace('dim_', 'axis ') if is_unnamed(dim) else dim} = {text_of(value)}"


def _colors(values: np.ndarray, kind: str) -> dict[str, Any]:
    """The range leaves out the rarest extremes, which would wash out the rest."""
    shown = values[np.isfinite(values) & ((values != 0) | (kind != "size"))]
    low, high = np.percentile(shown, [0.5, 99.5]) if shown.size else (0, 1)
    reach = 1 if kind == "correlation" else max(-low, high) or 1
    if kind == "size":
        name, low = "gist_heat_r", 0
    elif kind != "data" or min(-low, high) > reach / 4:
        name, low, high = "RdBu_r", -reach, reach
    else:
        name = "viridis"
    return {"cmap": colormaps[name].with_extremes(bad=_MISSING), "vmin": low, "vmax": high}


def _grid(ax: Axes, part: xr.DataArray, colors: dict[str, Any]) -> Any:
    if _names(part[part.dims[0]]) & (_EAST | {"x"}):
        part = part.T
    down, across = (part[dim] for dim in part.dims)
    x, y = _edges(place(ax.xaxis, across)), _edges(place(ax.yaxis, down))
    drawn = ax.pcolormesh(x, y, part.values, rasterized=True, **colors)
    if is_unnamed(down.name) or not is_ordered(down.to_index()):
        ax.yaxis.set_inverted(True)  # As a matrix is read.
    if all(each.dtype.kind in "iuf" for each in (down, across)):
        _keep_shape(ax, x, y)
    return drawn


def _keep_shape(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Use one scale both ways, unless that would leave a sliver."""
    if 0.15 * np.ptp(x) < np.ptp(y) < 2 * np.ptp(x):
        ax.set_aspect("equal")


def _edges(centers: np.ndarray) -> np.ndarray:
    if len(centers) == 1:
        return centers + np.array([-0.5, 0.5])
    padded = np.pad(centers, 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def _points(ax: Axes, part: xr.DataArray, colors: dict[str, Any]) -> Any:
    part = part[:: 1 + part.size // _MOST_POINTS]
    places = _places(part, part.dims[0])
    assert places is not None
    label(ax, "", *(with_units(name_of(each), each) for each in places))
    size = np.clip(30_000 / part.size, 1, 40)
    east, north = places
    _keep_shape(ax, east.values, north.values)
    # A value near zero is as white as the page, so points that are large enough get a rim.
    rim: dict[str, Any] = {"edgecolors": GRAY, "linewidths": 0.4 if size > 10 else 0}
    return ax.scatter(east, north, size, part.values, rasterized=True, **rim, **colors)


def _names(coordinate: xr.DataArray) -> set[str]:
    attrs = coordinate.attrs
    names = coordinate.name, attrs.get("standard_name"), attrs.get("units")
    return {str(name).lower() for name in names}


def _places(array: xr.DataArray, dim: Hashable) -> list[xr.DataArray] | None:
    """The longitude and latitude of each entry along one axis, if it has them."""
    along = [c for c in array.coords.values() if c.dims == (dim,) and c.dtype.kind in "iuf"]
    found = [[each for each in along if _names(each) & names] for names in (_EAST, _NORTH)]
    return [each[0] for each in found] if all(found) else None


def _is_brain(array: xr.DataArray, dim: Hashable) -> bool:
    """Whether this is the axis of voxels that `read_nifti` made."""
    return {dim, *"ijk"} <= set(array.coords) and "grid_shape" in array[dim].attrs


def _fullest_slice(voxels: xr.DataArray) -> tuple[xr.DataArray, str]:
    """Across the thinnest direction."""
    indices = {name: voxels[name].values for name in "kji"}
    through = min(indices, key=lambda name: np.ptp(indices[name]))
    depth = np.bincount(indices[through]).argmax()
    inside = indices.pop(through) == depth
    spans = {name: np.arange(index.min(), index.max() + 1) for name, index in indices.items()}
    image = xr.DataArray(np.nan, spans, list(spans))
    cells = tuple(index[inside] - index.min() for index in indices.values())
    image.values[cells] = voxels.values[inside]
    return image, f"{through} = {depth}"

"""Which axes of a labelled array form the rows and the columns, and where its lines lie."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from big_trcm.data.inputs import Labelled
from big_trcm.engine.layout import Layout

Dim: TypeAlias = Hashable | Sequence[Hashable] | None


def matrix_layout(x: Labelled, dim: Dim = None) -> Layout:
    """``dim`` names or numbers the axes that form the columns; the others stack into rows.

    By default a matrix stays as it is, and with more axes time forms the columns.
    """
    ndim = len(x.shape)
    if dim is None:
        columns = [1] if ndim == 2 else [_time_axis(x)]
    else:
        names = dim if isinstance(dim, list | tuple) else [dim]
        columns = sorted({axis_number(x.dims, name, "dim") for name in names})
    if not 0 < len(columns) < ndim:
        raise ValueError(f"dim={dim!r} must name some of the axes {x.dims}, but not all of them.")
    rows = tuple(axis for axis in range(ndim) if axis not in columns)
    return Layout(x.shape, rows, tuple(columns))


def tall_layout(given: Layout) -> tuple[Layout, slice]:
    """The layout with its longer side as rows, and the slice that converts pairs either way."""
    n_rows, n_columns = given.matrix_shape
    return (
        (given, slice(None)) if n_rows >= n_columns else (given.transposed, slice(None, None, -1))
    )


def axis_number(dims: Sequence[Hashable], axis: Any, argument: str) -> int:
    """The position of an axis that the user gave, by name or by number, as ``argument``."""
    if isinstance(axis, Hashable) and axis in dims:
        return dims.index(axis)
    if isinstance(axis, Integral) and -len(dims) <= int(axis) < len(dims):
        return int(axis) % len(dims)
    raise ValueError(
        f"{argument} names {axis!r}, which is not an axis of the data. Give one of {tuple(dims)}, "
        f"or a number from 0 to {len(dims) - 1}."
    )


def _time_axis(x: Labelled) -> int:
    named = [axis for axis, name in enumerate(x.dims) if str(name).lower() == "time"]
    dated = [axis for axis, name in enumerate(x.dims) if _holds_time(x, name)]
    if len(named or dated) != 1:
        raise ValueError(
            f"The data has the axes {x.dims}, and no single one of them is time. Pass dim= the "
            "name or number of the axis that forms the columns; the others are stacked into rows."
        )
    return (named or dated)[0]


def _holds_time(x: Labelled, name: Hashable) -> bool:
    if name not in x.coords:
        return False
    coordinate = x.coords[name]
    units = coordinate.attrs.get("units")
    return (
        coordinate.dtype.kind == "M"
        or coordinate.attrs.get("axis") == "T"
        or " since " in str(units)
    )


@dataclass(frozen=True, eq=False)
class Positions:
    """Where the rows lie: at ``coordinates`` (rows, 1 to 3), or else on a grid of this shape."""

    shape: tuple[int, ...]
    coordinates: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if self.coordinates is not None:
            return self.coordinates[rows]
        return np.column_stack(np.unravel_index(rows, self.shape)).astype(np.float32)


def row_positions(x: Labelled, layout: Layout) -> Positions:
    """Rows on one axis lie at its latitude and longitude, or x, y and z, where it has them."""
    dims = tuple(x.dims[axis] for axis in layout.row_axes)
    along = {
        str(coordinate.attrs.get("standard_name", name)).lower(): np.asarray(coordinate, float)
        for name, coordinate in x.coords.items()
        if len(dims) == 1 and coordinate.dims == dims and coordinate.dtype.kind in "iuf"
    }
    latitude = along.get("latitude", along.get("lat"))
    longitude = along.get("longitude", along.get("lon"))
    if latitude is not None and longitude is not None:
        north, east = np.radians(latitude), np.radians(longitude)
        found = [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
    else:
        found = [along[name] for name in "xyz" if name in along]
    if not found or not np.isfinite(found).all():
        return Positions(layout.row_shape)
    coordinates = np.column_stack(found)
    coordinates -= coordinates.min(axis=0)
    return Positions(layout.row_shape, (coordinates / (coordinates.max() or 1)).astype(np.float32))

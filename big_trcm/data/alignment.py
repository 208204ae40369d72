"""Matching labelled arguments to the data by label, never by position."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from big_trcm.data.inputs import Labelled
from big_trcm.data.labelled import axis_index


def aligned_square(matrix: Any, x: Labelled, axes: tuple[int, ...], name: str) -> Any:
    """A labelled square matrix in the order of these axes of the data. Others pass as they are."""
    if isinstance(matrix, xr.DataArray) and matrix.ndim == 2:
        matrix = matrix.to_pandas()
    if not isinstance(matrix, pd.DataFrame):
        return matrix
    rows, columns = (_order(index, x.labels(axes), name) for index in matrix.axes)
    return matrix.to_numpy()[rows][:, columns]


def aligned_term(term: Any, x: Labelled, name: str) -> Any:
    """A labelled array as one that broadcasts against the data. Others pass as they are.

    As in pandas, a ``Series`` runs along the columns, unless only the rows have its labels.
    """
    if isinstance(term, xr.DataArray) and x.kind == "DataArray":
        if not set(term.dims) <= set(x.dims):
            raise ValueError(f"{name} has the axes {term.dims}, but the data has only {x.dims}.")
        axes = [x.dims.index(dim) for dim in term.dims]
        indexes = [axis_index(term, dim) for dim in term.dims]
    elif isinstance(term, pd.Series | pd.DataFrame) and x.kind == "DataFrame":
        indexes = list(term.axes)
        axes = [0, 1] if term.ndim == 2 else [_series_axis(term.index, x)]
    else:
        return term
    values = np.asarray(term)
    for position, (axis, index) in enumerate(zip(axes, indexes, strict=True)):
        values = values[(slice(None),) * position + (_order(index, x.indexes[axis], name),)]
    absent = [axis for axis in range(len(x.shape)) if axis not in axes]
    return np.expand_dims(values.transpose(np.argsort(axes)), absent)


def line_weights(weights: Any, x: Labelled, axes: tuple[int, ...], name: str) -> np.ndarray | None:
    """One weight for each line along ``axes``. Labelled weights are matched by label."""
    if weights is None:
        return None
    dims, shape = [x.dims[axis] for axis in axes], tuple(x.shape[axis] for axis in axes)
    if isinstance(weights, xr.DataArray) and x.kind == "DataFrame" and weights.indexes:
        weights = weights.to_pandas() if weights.ndim == 1 else weights
    if isinstance(weights, pd.Series) and x.kind != "array":
        weights = weights.iloc[positions(weights.index, x.labels(axes), name)]
    if isinstance(weights, xr.DataArray) and x.kind == "DataArray":
        if not set(weights.dims) <= set(dims):
            raise ValueError(
                f"{name} has the axes {weights.dims}, but may only have {tuple(dims)}."
            )
        for dim in weights.indexes.keys() & weights.dims & x.coords.keys():
            wanted = x.indexes[x.dims.index(dim)]
            weights = weights.isel({dim: positions(weights.indexes[dim], wanted, name)})
        weights = weights.variable.set_dims(dims)
    values = np.asarray(weights, float)
    if values.shape != (np.prod(shape),):
        try:
            values = np.broadcast_to(values, shape).ravel()
        except ValueError:
            raise ValueError(
                f"{name} has shape {values.shape}, but the lines that it weights have shape "
                f"{shape}. Give one weight for each, or an array that broadcasts to that."
            ) from None
    # The cosine of 90 degrees is slightly negative in float32.
    if not (np.isfinite(values).all() and values.min() > -1e-6 * values.max() and values.max() > 0):
        raise ValueError(f"{name} must be finite, not negative, and not all zero.")
    return np.maximum(values, 0)


def positions(given: pd.Index, wanted: pd.Index, name: str) -> np.ndarray:
    """Where each wanted label lies among the given ones."""
    if given.equals(wanted):
        return np.arange(len(wanted))
    if not given.is_unique:
        raise ValueError(f"{name} repeats the label {given[given.duplicated()][0]!r}; drop one.")
    found = given.get_indexer(wanted)
    if (found < 0).any():
        raise ValueError(f"{name} lacks the label {wanted[found.argmin()]!r}; add it.")
    return found


def _series_axis(index: pd.Index, x: Labelled) -> int:
    on_rows, on_columns = (set(index) == set(labels) for labels in x.indexes)
    return 0 if on_rows and not on_columns else 1


def _order(given: pd.Index | None, wanted: pd.Index, name: str) -> np.ndarray | slice:
    if given is None or given.equals(wanted):
        return slice(None)
    if given.is_unique and len(given) == len(wanted) and wanted.isin(given).all():
        return given.get_indexer(wanted)
    if any(isinstance(index, pd.RangeIndex) for index in (given, wanted)):
        return slice(None)  # One side has no labels to go by.
    raise ValueError(
        f"{name} is labelled {list(given[:3])}..., which does not match the data's "
        f"{list(wanted[:3])}... one to one. Reindex it, or pass a plain array in the data's order."
    )

"""Every kind of input, checked and brought to one form."""

import os
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
import zarr

from big_trcm.data.access import check_input
from big_trcm.data.conventions import PACKING, STALE, choose_variable, decode_values
from big_trcm.data.labelled import (
    Labelled,
    Values,
    axis_index,
    coordinates_of,
    default_dims,
    frame_dims,
    working_dtype,
)
from big_trcm.data.lazy import chunked, sources_of
from big_trcm.data.opening import open_array
from big_trcm.engine.sparse import dense_blocks, plain_block, plain_blocks
from big_trcm.storage.locations import resolve

__all__ = ["Labelled", "as_labelled", "open_matrix"]

_NOT_REAL = {
    "c": ("complex numbers", "Pass the real and imaginary parts, or the magnitude, instead."),
    **dict.fromkeys("Mm", ("dates or durations", "Convert them to numbers, such as seconds.")),
    **dict.fromkeys("SUT", ("text", "Convert it to numbers, with NaN for what is missing.")),
}
_NUMBERS = {"boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"}


def as_labelled(x: Any, *, variable: Hashable | None = None) -> Labelled:
    """Check an input and split it into numbers and labels, reading no lazy data.

    Parameters
    ----------
    x : path, URL or array-like
        Anything `open_array` opens; a Dask, numpy, masked or scipy sparse array; nested lists;
        a ``DataArray``, ``Dataset`` or ``DataFrame``. NaN, masked and ``pandas.NA`` cells are
        missing. An entry absent from a sparse array is zero.
    variable : hashable, optional
        The variable to take from a store, file or ``Dataset`` that holds several.

    Returns
    -------
    Labelled

    Raises
    ------
    TypeError
        If the values are not real numbers.
    ValueError
        If there are fewer than two axes, no cells, or chunks of unknown size.

    Examples
    --------
    >>> labelled = as_labelled(pd.DataFrame({"a": [1, 2], "b": [3, None]}, index=["x", "y"]))
    >>> list(labelled.labels((0,)))
    ['x', 'y']
    >>> labelled.wrap(2 * labelled.values)
         a    b
    x  2.0  6.0
    y  4.0  NaN
    """
    if isinstance(x, str | os.PathLike | zarr.Group):
        return _from_dataarray(open_array(x, variable))
    if isinstance(x, xr.Dataset):
        variables = {name: x.variables[name] for name in x.data_vars}
        return _from_dataarray(x[choose_variable(variables, variable, "the Dataset")])
    if variable is not None and variable != getattr(x, "name", None):
        raise ValueError(
            f"variable={variable!r} chooses among the variables of a store, file or Dataset, "
            f"but the data is of type {type(x).__name__}. Leave `variable` out."
        )
    if isinstance(x, zarr.Array):
        labelled = _from_dataarray(open_array(x))
        unnamed = labelled.dims == default_dims(x.ndim) and not labelled.coords
        return replace(labelled, kind="array") if unnamed else labelled
    if isinstance(x, xr.DataArray):
        return _from_dataarray(x)
    if isinstance(x, pd.DataFrame):
        return _from_dataframe(x)
    values = _checked_values(x)
    indexes = tuple(pd.RangeIndex(length) for length in values.shape)
    return Labelled(values, default_dims(values.ndim), indexes, sources=sources_of(values))


def open_matrix(x: Any, variable: Hashable | None) -> tuple[Labelled, Any]:
    """The labels, and the values to sweep. A sparse matrix without NaN stays sparse."""
    if scipy.sparse.issparse(x) and x.ndim == 2:
        x = scipy.sparse.csr_array(x)
        if not np.isnan(x.data).any():
            return as_labelled(
                np.broadcast_to(np.zeros((), x.dtype), x.shape), variable=variable
            ), x
    data = as_labelled(x, variable=variable)
    return data, data.values


def _from_dataarray(array: xr.DataArray) -> Labelled:
    _check_shape(array.shape)
    variable = array.variable
    if not variable._in_memory and variable.chunks is None:  # xarray has no public test for this
        variable = chunked(variable)
    if PACKING & variable.attrs.keys():  # opened without decoding
        variable = decode_values(variable)
    values = _checked_values(variable.data)
    opened = [resolve(array.encoding["source"])] if "source" in array.encoding else []
    return Labelled(
        values,
        array.dims,
        indexes=tuple(
            pd.RangeIndex(length, name=dim) if (index := axis_index(array, dim)) is None else index
            for dim, length in array.sizes.items()
        ),
        # A copy, since `array.coords` would keep the input's values alive.
        coords=array.coords.to_dataset().drop_encoding().coords,
        name=array.name,
        attrs={key: value for key, value in array.attrs.items() if key not in STALE},
        sources=tuple(dict.fromkeys([*opened, *sources_of(values)])),
        kind="DataArray",
    )


def _from_dataframe(frame: pd.DataFrame) -> Labelled:
    _check_shape(frame.shape)
    indexes = (frame.index, frame.columns)
    dims = frame_dims(indexes)
    coords = coordinates_of(dict(zip(dims, indexes, strict=True)))
    return Labelled(_frame_values(frame), dims, indexes, coords, kind="DataFrame")


def _frame_values(frame: pd.DataFrame) -> np.ndarray:
    dtypes = frame.dtypes
    for position in np.flatnonzero([dtype.kind not in "biuf" for dtype in dtypes]):
        column = frame.iloc[:, position]
        if column.dtype != object or not _all_numbers(column):
            raise TypeError(
                f"Column {column.name!r} has dtype {column.dtype}, but real numbers are needed. "
                "Convert it, move it to the index with `set_index`, or keep only the numeric "
                "columns with `select_dtypes('number')`."
            )
    distinct = set(dtypes)
    if len(distinct) == 1 and isinstance(dtypes.iloc[0], np.dtype) and dtypes.iloc[0].kind != "O":
        return frame.to_numpy()
    if any(dtype.kind == "O" for dtype in distinct):
        return _objects_to_floats(frame.to_numpy(dtype=object))
    dtype = np.result_type(*(working_dtype(np.dtype(each.type)) for each in distinct))
    return frame.to_numpy(dtype=dtype, na_value=np.nan)


def _checked_values(x: Any) -> Values:
    if not (isinstance(x, np.ndarray | da.Array) or scipy.sparse.issparse(x)):
        x = _to_array(x)
    _check_shape(x.shape)
    if isinstance(x, np.ndarray) and x.dtype == object and _all_numbers(np.ma.compressed(x)):
        x = _objects_to_floats(np.ma.filled(x, np.nan))
    if x.dtype.kind not in "biuf":
        what, remedy = _NOT_REAL.get(x.dtype.kind, ("text or other objects", _NOT_REAL["U"][1]))
        raise TypeError(
            f"The data holds {what} (dtype {x.dtype}), but real numbers are needed. {remedy}"
        )
    if isinstance(x, da.Array):
        check_input(x)
        return plain_blocks(x, working_dtype(x.dtype))
    if scipy.sparse.issparse(x):
        return dense_blocks(x)
    return plain_block(x, working_dtype(x.dtype)) if np.ma.is_masked(x) else np.asarray(x)


def _to_array(x: Any) -> np.ndarray:
    try:
        array = np.ma.asarray(x)  # keeps the masks in a list of masked rows
    except ValueError as error:
        raise ValueError(
            f"The {type(x).__name__} does not form an array. Give every row the same length, "
            "with NaN for what is missing."
        ) from error
    if array.ndim == 0 and array.dtype == object:
        raise TypeError(
            f"Cannot use an object of type {type(x).__name__} as data. Pass a path, a URL, a "
            "DataArray, a DataFrame, or a numpy, Dask, Zarr or scipy sparse array."
        )
    return array


def _all_numbers(objects: np.ndarray | pd.Series) -> bool:
    return pd.api.types.infer_dtype(objects[~pd.isna(objects)]) in _NUMBERS


def _objects_to_floats(objects: np.ndarray) -> np.ndarray:
    return np.where(pd.isna(objects), np.nan, objects).astype(np.float64)


def _check_shape(shape: tuple[int, ...]) -> None:
    if np.isnan(shape).any():
        raise ValueError(
            f"The data has chunks of unknown size (shape {shape}), as after boolean indexing. "
            "Call `compute_chunk_sizes()` on the Dask array first; that reads it once."
        )
    if len(shape) < 2:
        raise ValueError(
            f"The data has shape {shape}, but at least two axes are needed: rows and columns. "
            "For a single column, use `reshape(-1, 1)`."
        )
    if 0 in shape:
        raise ValueError(
            f"The data is empty (shape {shape}); every axis needs at least one entry. "
            "Check the selection that produced it."
        )

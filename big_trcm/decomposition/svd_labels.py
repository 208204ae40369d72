"""Labels on the way into and out of an SVD: weights, factors and reconstructions."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
from xarray.indexes import PandasIndex

from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.layout import Layout, to_lazy, to_numpy
from big_trcm.engine.passes import Engine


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


def deliver_factor(engine: Engine, x: Labelled, axes: tuple[int, ...], blocks: RowBlocks) -> Any:
    """A factor as ``(*axes, component)``: in memory if it is small or the input was, else lazy."""
    shape = (*(x.shape[axis] for axis in axes), blocks.shape[1])
    layout = Layout(shape, tuple(range(len(axes))), (len(axes),))
    small = engine.fits(blocks.nbytes) or type(x.values) is np.ndarray
    return (to_numpy if small else to_lazy)(engine, blocks, layout)


def label_factor(x: Labelled, axes: tuple[int, ...], values: Any) -> Any:
    """Values of shape ``(*axes, component)`` as the kind of object that came in."""
    components = pd.RangeIndex(values.shape[-1], name="component")
    if x.kind == "DataFrame":
        return pd.DataFrame(np.asarray(values), x.indexes[axes[0]], components)
    if x.kind == "array":
        return values
    dims, name = [x.dims[axis] for axis in axes], "component"
    while name in x.dims or name in x.coords:
        name += "_"
    # Given whole, the coordinates need none of the merging that would take longer than a small SVD.
    index = PandasIndex(pd.Index(np.asarray(components)), name)
    kept = {key: each for key, each in x.coords.variables.items() if set(each.dims) <= set(dims)}
    indexes = {key: each for key, each in x.coords.xindexes.items() if key in kept}
    coords = xr.Coordinates(kept | index.create_variables(), indexes | {name: index})
    array = xr.DataArray(values, coords, [*dims, name])
    array.name = None
    return array


def move_components(factor: Any, *, to_front: bool) -> Any:
    """Move the component axis of any kind of factor from one end to the other."""
    order = np.roll(np.arange(factor.ndim), 1 if to_front else -1).tolist()
    if isinstance(factor, xr.DataArray):
        return factor.transpose(*(factor.dims[axis] for axis in order))
    return factor.T if isinstance(factor, pd.DataFrame) else factor.transpose(order)

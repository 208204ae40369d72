"""Numbers, and what it takes to give results back in the form that they came in."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

Values: TypeAlias = np.ndarray | da.Array


def working_dtype(dtype: np.dtype) -> np.dtype:
    """Return the float type to compute in: float32 if it holds every value exactly."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


@dataclass(frozen=True, eq=False)
class Labelled:
    """An input, split into its numbers and its labels.

    Attributes
    ----------
    values : numpy.ndarray or dask.array.Array
        The numbers, of any real type and byte order. NaN is missing. They may be the caller's
        own memory, so never write to them.
    dims : tuple of hashable
        The name of each axis; ``dim_0``, ``dim_1``, ... where the input gave none.
    indexes : tuple of pandas.Index
        The labels along each axis; a range where the input gave none.
    coords : xarray.Coordinates
        Every coordinate, including those that index no axis.
    name, attrs
        Those of a ``DataArray``, less the attributes that describe its packing or range.
    sources : tuple of str
        The resolved locations that the values are known to be read from.
    kind : {"array", "DataArray", "DataFrame"}
        What `wrap` returns.
    """

    values: Values
    dims: tuple[Hashable, ...]
    indexes: tuple[pd.Index, ...]
    coords: xr.Coordinates = field(default_factory=xr.Coordinates)
    name: Hashable | None = None
    attrs: Mapping[Any, Any] = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    kind: Literal["array", "DataArray", "DataFrame"] = "array"

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        """The native float type to compute in."""
        return working_dtype(self.values.dtype)

    def labels(self, axes: tuple[int, ...]) -> pd.Index:
        """Return one label for each position of ``axes``, in C order.

        Several axes give a ``MultiIndex`` with a level for each axis, or for each of its levels.
        """
        if len(axes) == 1:
            return self.indexes[axes[0]]
        grid = pd.MultiIndex.from_product([range(self.shape[axis]) for axis in axes])
        levels, codes, names = [], [], []
        for axis, positions in zip(axes, grid.codes, strict=True):
            index = self.indexes[axis]
            if not isinstance(index, pd.MultiIndex):
                index = pd.MultiIndex.from_arrays([index], names=[self.dims[axis]])
            levels += index.levels
            codes += [level_codes[positions] for level_codes in index.codes]
            names += index.names
        return pd.MultiIndex(levels, codes, names=names, verify_integrity=False)

    def wrap(self, values: Values) -> Values | xr.DataArray | pd.DataFrame:
        """Return values of the input's shape as the kind of object that came in.

        Lazy values stay lazy, except in a ``DataFrame``, which cannot hold them.
        """
        if self.kind == "DataFrame":
            return pd.DataFrame(np.asarray(values), *self.indexes, copy=False)
        return self.to_dataarray(values) if self.kind == "DataArray" else values

    def to_dataarray(self, values: Values) -> xr.DataArray:
        """Return values of the input's shape with its coordinates, name and attributes."""
        array = xr.DataArray(values, self.coords, self.dims, attrs=dict(self.attrs))
        array.name = self.name  # the constructor would replace None by the name of a Dask graph
        return array


def default_dims(ndim: int) -> tuple[Hashable, ...]:
    """Return the names that xarray gives to unnamed axes."""
    return tuple(f"dim_{axis}" for axis in range(ndim))


def axis_index(array: xr.DataArray, dim: Hashable) -> pd.Index | None:
    """Return the labels along one axis of a ``DataArray``, or None if it has none."""
    labelled = dim in array.coords and array.coords[dim].dims == (dim,)
    return array.coords[dim].to_index() if labelled else None


def frame_dims(indexes: Sequence[pd.Index]) -> tuple[Hashable, ...]:
    """Name the axes of a ``DataFrame`` after its indexes, where their names allow it."""
    dims = tuple(
        f"dim_{axis}" if index.name is None else str(index.name)
        for axis, index in enumerate(indexes)
    )
    return dims if dims[0] != dims[1] else default_dims(2)


def coordinates_of(indexes: Mapping[Hashable, pd.Index | None]) -> xr.Coordinates:
    """Turn the index of each dimension into coordinates, giving every level a name of its own."""
    coords = xr.Coordinates()
    for dim, index in indexes.items():
        if isinstance(index, pd.MultiIndex):
            names: list[str] = []
            for level, name in enumerate(index.names):
                free = name is not None and str(name) not in {*indexes, *coords, *names}
                names.append(str(name) if free else f"{dim}_level_{level}")
            levels = xr.Coordinates.from_pandas_multiindex(index.set_names(names), dim)
            coords = coords.assign(levels)
        elif index is not None:
            coords = coords.assign({dim: xr.Variable([dim], index)})
    return coords

"""A Zarr array as a lazy, undecoded xarray variable.

xarray's own reader wants a whole group with named dimensions, and masks real zeros in format 2.
"""

import base64
import struct
from typing import Any

import numpy as np
import xarray as xr
import zarr
from xarray.backends import BackendArray
from xarray.core import indexing

from big_trcm.engine.reading import read_box
from big_trcm.storage.record import read_verified


def lazy_variable(array: zarr.Array, *, verify: bool = False) -> xr.Variable:
    """Wrap an array without reading it. With ``verify``, a lost or corrupt chunk is an error."""
    attrs: dict[str, Any] = array.attrs.asdict()
    xarray_dims = attrs.pop("_ARRAY_DIMENSIONS", None)
    names = getattr(array.metadata, "dimension_names", None) or xarray_dims or [None] * array.ndim
    dims = [name or f"dim_{axis}" for axis, name in enumerate(names)]
    if array.dtype.kind in "iuf":
        # In format 2 xarray keeps `_FillValue` as the fill value. But zero is Zarr's default,
        # and so says nothing about what is missing.
        if array.metadata.zarr_format == 2 and xarray_dims is not None and array.fill_value:
            attrs.setdefault("_FillValue", array.fill_value)
        for key in attrs.keys() & {"_FillValue", "missing_value"}:
            attrs[key] = _marker(attrs[key], array.dtype)
    encoding = {"preferred_chunks": dict(zip(dims, array.shards or array.chunks, strict=True))}
    return xr.Variable(dims, indexing.LazilyIndexedArray(_Reader(array, verify)), attrs, encoding)


def _marker(value: Any, dtype: np.dtype) -> Any:
    """Recover a missing-value marker from JSON, at the precision of the data it must equal."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:  # xarray's spelling in format 3
            (value,) = struct.unpack("<d", base64.b64decode(value))
    return np.asarray(value, dtype)[()] if dtype.kind == "f" else value


class _Reader(BackendArray):
    def __init__(self, array: zarr.Array, verify: bool) -> None:
        self._array, self._verify = array, verify
        self.shape, self.dtype = array.shape, array.dtype

    def get_array(self) -> zarr.Array:
        return self._array

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple) -> np.ndarray:
        if self._verify:
            return read_verified(self._array, key)
        return np.asarray(read_box(self._array, key), self.dtype)

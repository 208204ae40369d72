"""Lazy variables: reading them through Dask, and finding out where they read from."""

from collections.abc import Iterator
from typing import Any
from uuid import uuid4

import dask.array as da
import xarray as xr
import zarr

from big_trcm.storage.chunks import bounded_chunks
from big_trcm.storage.locations import locate


def chunked(variable: xr.Variable) -> xr.Variable:
    """Put a variable behind Dask, in whole multiples of the chunks that it is stored in."""
    encoding = variable.encoding
    stored = dict(encoding.get("preferred_chunks", {}))
    if shards := encoding.get("shards"):
        stored = dict(zip(stored, shards, strict=False))
    unit = [stored.get(dim, 1) for dim in variable.dims] if stored else None
    chunks = bounded_chunks(variable.shape, variable.dtype.itemsize, unit)
    # Dask would derive the name from the path, and take a rewritten store for the old one.
    return variable.chunk(dict(zip(variable.dims, chunks, strict=True)), name=f"read-{uuid4().hex}")


def sources_of(array: Any) -> tuple[str, ...]:
    """Return the resolved locations of the Zarr stores that a Dask array is seen to read.

    A task that opens a store by itself cannot be seen through.
    """
    if not isinstance(array, da.Array):
        return ()
    locations = (locate(source.store) for source in zarr_arrays(array))
    return tuple(dict.fromkeys(filter(None, locations)))


def zarr_arrays(array: da.Array) -> Iterator[zarr.Array]:
    """Yield the Zarr arrays that a Dask array is seen to read."""
    # `from_array`, which Dask's and xarray's openers end in, gives its source a layer of its own,
    # or with `inline_array` makes it an argument of every task.
    for name, layer in array.dask.layers.items():
        inlined = [argument for argument, _ in getattr(layer, "indices", ())]
        for source in [layer.get(name)] if str(name).startswith("original-") else inlined:
            while hasattr(source, "array"):
                source = source.array  # xarray's indexing and decoding wrappers
            if hasattr(source, "get_array"):
                source = source.get_array()
            if isinstance(source, zarr.Array):
                yield source

"""Checking, before any long work, that a job can get at its input and its output."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import dask.array as da
import zarr
from dask.utils import format_bytes

from big_trcm.data.lazy import zarr_arrays
from big_trcm.engine.workers import active_client, check_on_workers, check_writable
from big_trcm.storage import locations
from big_trcm.storage.locations import Location, StorageOptions
from big_trcm.storage.output import Output
from big_trcm.storage.record import check_in_sight, describe, is_in_sight

# A request takes tens of milliseconds, and about as much processor time as decoding a megabyte.
_MOST_REQUESTS = 20_000
_TINY_CHUNK = 2**16


def checked_output(
    location: Location | None,
    overwrite: bool,
    sources: Iterable[Location] = (),
    storage_options: StorageOptions = None,
) -> Output | None:
    """The `Output` at a location, if one is given, once every worker is known to reach it."""
    if location is None:
        return None
    output = Output(location, overwrite=overwrite, sources=sources, storage_options=storage_options)
    if client := active_client():
        check_writable(client, locations.split(output.location)[0], storage_options, "as output")
    return output


def check_input(values: Any) -> None:
    """Refuse lazy values whose store a worker cannot see, or could only read very slowly.

    Zarr would give such a worker the fill value for every cell.
    """
    if not isinstance(values, da.Array):
        return
    client = active_client()
    for array in zarr_arrays(values):
        location = locations.locate(array.store)
        if location and locations.is_url(location):
            _check_requests(
                array, int(values.size), max(len(client.nthreads()), 1) if client else 1
            )
        if location and client and is_in_sight(array):
            check_on_workers(
                client,
                functools.partial(check_in_sight, array),
                "read the input",
                "Put it on a shared file system or in an object store, or load it into memory.",
            )


def _check_requests(array: zarr.Array, n_cells: int, n_workers: int) -> None:
    shape = array.shards or array.chunks
    cells = math.prod(shape)
    count, nbytes = min(n_cells, array.size) // cells, cells * array.dtype.itemsize
    if nbytes < _TINY_CHUNK and count > _MOST_REQUESTS * n_workers:
        raise ValueError(
            f"{describe(array)} has about {count:,} chunks of shape {shape}, only "
            f"{format_bytes(nbytes)} each, and every read of it would take that many requests. "
            "Read it once: pass `big_trcm.open_array(url).compute()` if it fits in memory, or copy "
            "it to larger chunks with `big_trcm.open_array(url).to_zarr(new_url)`."
        )

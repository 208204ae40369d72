"""Mapping the blocks of an array to a store."""

import functools
import math

import dask.array as da
import numpy as np
import zarr

from big_trcm.engine.passes import Engine
from big_trcm.engine.workers import check_on_workers
from big_trcm.storage.record import check_in_sight

# A block, the copy that Zarr pads or casts, and its compressed form.
_COPIES = 3


def write_array(engine: Engine, values: np.ndarray | da.Array, target: zarr.Array) -> None:
    """Write ``values`` into a Zarr array of the same shape.

    Lazy values take one pass, with one task for each stored chunk or shard: two tasks that shared
    one would silently undo each other's work. Values in memory are written by this process,
    which is cheaper than sending them to workers.
    """
    if values.shape != target.shape:
        raise ValueError(f"Cannot write values of shape {values.shape} to shape {target.shape}.")
    if not values.size:
        return
    unit = target.shards or target.chunks
    regions = da.core.slices_from_chunks(da.core.normalize_chunks(unit, target.shape))
    if isinstance(values, np.ndarray):
        for region in regions:
            _write_block(target, region, values[region])
        return
    check_target(engine, target)
    blocks = values.rechunk(unit).to_delayed().ravel()
    tasks = [(target, region, block) for region, block in zip(regions, blocks, strict=True)]
    peak_bytes = _COPIES * math.prod(unit) * target.dtype.itemsize
    for _ in engine.map(_write_block, tasks, label="writing", peak_bytes=peak_bytes):
        pass


def check_target(engine: Engine, target: zarr.Array) -> None:
    """Refuse an array that a worker cannot see. Zarr would let it write to a disk of its own."""
    if engine.client:
        remedy = "Write to a shared file system or an object store."
        check = functools.partial(check_in_sight, target)
        check_on_workers(engine.client, check, "see the output", remedy)


def _write_block(target: zarr.Array, region: tuple[slice, ...], block: np.ndarray) -> None:
    target[region] = block

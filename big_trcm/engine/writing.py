"""Mapping the blocks of an array to a store."""

import math

import dask.array as da
import numpy as np
import zarr

from big_trcm.engine.passes import Engine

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
    blocks = values.rechunk(unit).to_delayed().ravel()
    tasks = [(target, region, block) for region, block in zip(regions, blocks, strict=True)]
    peak_bytes = _COPIES * math.prod(unit) * target.dtype.itemsize
    for _ in engine.map(_write_block, tasks, label="writing", peak_bytes=peak_bytes):
        pass


def _write_block(target: zarr.Array, region: tuple[slice, ...], block: np.ndarray) -> None:
    target[region] = block

"""A lazy array whose chunks are computed on demand."""

import uuid
from collections.abc import Callable
from typing import TypeAlias

import dask.array as da
import numpy as np

from big_trcm.engine.handles import opaque
from big_trcm.storage.chunks import bounded_chunks

Generator: TypeAlias = Callable[[tuple[slice, ...]], np.ndarray]


def generated(function: Generator, shape: tuple[int, ...], dtype: np.dtype) -> da.Array:
    """An array whose box ``cut`` is ``function(cut)``. The function is sent to workers once."""
    return da.map_blocks(
        _generate,
        opaque(function),
        name=f"generated-{uuid.uuid4().hex}",
        chunks=da.core.normalize_chunks(bounded_chunks(shape, dtype.itemsize), shape),
        meta=np.empty((0,) * len(shape), dtype),
    )


def placeholder(shape: tuple[int, ...]) -> da.Array:
    """Stands for values that do not exist yet, and takes no memory."""
    return da.empty(shape, chunks=-1)


def _generate(function: Generator, block_info: dict) -> np.ndarray:
    return function(tuple(slice(*span) for span in block_info[None]["array-location"]))

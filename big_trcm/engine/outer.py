"""The product of two thin factors as a lazy array."""

import math
import uuid

import dask.array as da
import numpy as np

from big_trcm.storage.chunks import bounded_chunks

_WIDEST = 2048


def lazy_product(left: np.ndarray | da.Array, right: np.ndarray | da.Array) -> da.Array:
    """Contract the last axis of each factor. A slice of the result computes only its own chunks."""
    right = _chunked(right, _WIDEST)
    left = _chunked(left, 2**20 // int(math.prod(right.chunksize[:-1])))
    rows, columns = range(left.ndim - 1), range(left.ndim, left.ndim + right.ndim - 1)
    meta = np.empty((0,) * (len(rows) + len(columns)), np.result_type(left.dtype, right.dtype))
    return da.blockwise(
        _product, (*rows, *columns), left, (*rows, -1), right, (*columns, -1), meta=meta
    )


def _chunked(factor: np.ndarray | da.Array, n_lines: int) -> da.Array:
    chunks = (*bounded_chunks(factor.shape[:-1], itemsize=8 * 2**20 // n_lines), -1)
    if isinstance(factor, da.Array):
        return factor.rechunk(chunks)
    return da.from_array(factor, chunks, name=f"factor-{uuid.uuid4().hex}")


def _product(left: list[np.ndarray], right: list[np.ndarray]) -> np.ndarray:
    return np.tensordot(left[0], right[0], axes=(-1, -1))

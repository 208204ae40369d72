"""Sparse and masked data as lazy arrays of plain dense blocks."""

from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse

from big_trcm.storage.chunks import bounded_chunks


def dense_blocks(matrix: scipy.sparse.sparray | scipy.sparse.spmatrix) -> da.Array:
    """View a sparse matrix as dense blocks of bounded size; an absent entry is zero."""
    if matrix.ndim != 2:
        raise ValueError(
            f"A sparse array needs exactly two axes, but this one has shape {matrix.shape}. "
            "Reshape it to rows and columns."
        )
    chunks = da.core.normalize_chunks(bounded_chunks(matrix.shape, itemsize=8), matrix.shape)
    shared = dask.delayed(scipy.sparse.csr_array(matrix), traverse=False)
    return da.map_blocks(_cut_block, shared, chunks=chunks, meta=np.empty((0, 0), matrix.dtype))


def plain_blocks(array: da.Array, dtype: np.dtype) -> da.Array:
    """Turn masked or sparse blocks into plain ones of a float ``dtype``; masked becomes NaN."""
    if type(array._meta) is np.ndarray:
        return array
    return array.map_blocks(plain_block, dtype, meta=np.empty((0,) * array.ndim, dtype))


def plain_block(block: Any, dtype: np.dtype) -> np.ndarray:
    """Copy a masked or sparse block into a plain array of a float ``dtype``."""
    if scipy.sparse.issparse(block):
        return block.astype(dtype).toarray()
    plain = np.array(block, dtype=dtype)
    np.copyto(plain, np.nan, where=np.ma.getmask(block))
    return plain


def _cut_block(matrix: scipy.sparse.csr_array, block_info: dict) -> np.ndarray:
    rows, columns = block_info[None]["array-location"]
    return matrix[slice(*rows), slice(*columns)].toarray()

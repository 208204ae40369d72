"""Small dense steps that the decompositions share. Vectors are columns."""

import numpy as np
import scipy.linalg
from numpy.typing import DTypeLike

_TIE = 1e-3


def stable_signs(vectors: np.ndarray) -> np.ndarray:
    """The factor, 1 or -1, that makes the largest entry of each vector positive.

    Of entries that nearly tie, as in an antisymmetric pattern, the first decides.
    """
    sizes = np.abs(vectors)
    deciding = np.argmax(sizes >= (1 - _TIE) * sizes.max(axis=0), axis=0)
    negative = vectors[deciding, np.arange(vectors.shape[1])] < 0
    return np.where(negative, -1, 1).astype(vectors.dtype)


def orthonormalize(vectors: np.ndarray) -> np.ndarray:
    """As many orthonormal vectors that span these, even if these are dependent."""
    return scipy.linalg.qr(vectors, mode="economic", check_finite=False)[0]


def leading_eigenpairs(
    gram: np.ndarray, rank: int, dtype: DTypeLike = np.float64
) -> tuple[np.ndarray, np.ndarray]:
    """The largest eigenvalues of a Gram matrix, descending, and their vectors, in ``dtype``.

    Only the lower triangle is read. The signs are stable, and no value is negative.
    """
    size = len(gram)
    gram = np.asarray(gram, dtype)
    if 8 * rank < size:
        values, vectors = scipy.linalg.eigh(gram, subset_by_index=(size - rank, size - 1))
    # LAPACK's subset driver can come back short when eigenvalues are tied.
    if 8 * rank >= size or len(values) < rank:
        values, vectors = np.linalg.eigh(gram)
    vectors = vectors[:, ::-1][:, :rank]
    return np.maximum(values[::-1][:rank], 0), vectors * stable_signs(vectors)

"""Square roots of covariance operators: maps between correlated and white noise."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse

from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.maps import General, Grouped, LowRankUpdate, Map, Scaling
from big_trcm.linalg.operators import (
    Covariance,
    Dense,
    Diagonal,
    Identity,
    LowRankPlusDiagonal,
    product,
)
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision


def whitening(covariance: Covariance) -> Map:
    """The operator's own ``whiten``: a W with WᵀW = Σ⁻¹."""
    match covariance:
        case Identity() | Diagonal():
            return Scaling(np.sqrt(covariance.precision_diagonal()))
        case Dense():
            return matrix_map(covariance.inverse_root)
        case LowRankPlusDiagonal():
            vectors, values = covariance.spectrum
            weights = np.power(covariance.noise, -0.5, dtype=float)
            return LowRankUpdate(weights, vectors * (values**-0.5 - 1), vectors * weights[:, None])
        case SparsePrecision():
            return whitening(covariance.cholesky)
        case InverseCholesky():
            return General(covariance.size, covariance.whiten, _sparse_bytes(covariance.factor))
        case BlockDiagonal():
            return _by_group(whitening, covariance)
    return General(covariance.size, covariance.whiten)


def coloring(covariance: Covariance) -> Map:
    """The inverse of `whitening`, which gives white noise the covariance Σ."""
    match covariance:
        case Identity() | Diagonal():
            return Scaling(covariance.precision_diagonal() ** -0.5)
        case Dense():
            return matrix_map(np.linalg.cholesky(np.asarray(covariance.matrix, float)))
        case LowRankPlusDiagonal():
            vectors, values = covariance.spectrum
            weights = np.sqrt(covariance.noise, dtype=float)
            return LowRankUpdate(weights, vectors * weights[:, None] * (values**0.5 - 1), vectors)
        case SparsePrecision():
            return coloring(covariance.cholesky)
        case InverseCholesky():
            return General(covariance.size, covariance.color, _sparse_bytes(covariance.factor))
        case BlockDiagonal():
            return _by_group(coloring, covariance)
    return matrix_map(scipy.linalg.inv(covariance.whiten(np.eye(covariance.size))))


def matrix_map(matrix: np.ndarray) -> General:
    # Half as much again for the copy that meets float32 data.
    return General(len(matrix), partial(product, matrix), 12 * matrix.size)


def _sparse_bytes(factor: scipy.sparse.csr_array) -> int:
    return 32 * factor.nnz


def _by_group(root: Callable[[Covariance], Map], covariance: BlockDiagonal) -> Grouped:
    return Grouped(covariance.size, covariance.members, [*map(root, covariance.blocks)])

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
from big_trcm.linalg.parts import independent_parts
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision

# The symmetric root of a structured operator is dense: the most lines in one, and cells in all.
_LARGEST_SYMMETRIC = 2000
_SYMMETRIC_CELLS = 8_000_000
_BUNDLE = 32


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
            return matrix_map(covariance.root())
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


def sphering(covariance: Covariance) -> Map:
    """The symmetric Σ^(-1/2) for each component that can afford it, and else its `whitening`."""
    parts = independent_parts(covariance, _BUNDLE)
    limit = _affordable([part.size for _, part in parts if not _has_cheap_root(part)])
    maps = [_sphering(part, limit) for _, part in parts]
    if len(parts) == 1 and not isinstance(covariance, BlockDiagonal):
        return maps[0]
    return Grouped(covariance.size, [members for members, _ in parts], maps)


def matrix_map(matrix: np.ndarray) -> General:
    # Half as much again for the copy that meets float32 data.
    return General(len(matrix), partial(product, matrix), 12 * matrix.size)


def _sparse_bytes(factor: scipy.sparse.csr_array) -> int:
    return 32 * factor.nnz


def _by_group(root: Callable[[Covariance], Map], covariance: BlockDiagonal) -> Grouped:
    return Grouped(covariance.size, covariance.members, [*map(root, covariance.blocks)])


def _has_cheap_root(covariance: Covariance) -> bool:
    """Whether the symmetric root takes no more room than the operator."""
    if isinstance(covariance, LowRankPlusDiagonal):
        return bool(np.ptp(covariance.noise) == 0)
    return isinstance(covariance, Identity | Diagonal | Dense)


def _affordable(sizes: list[int]) -> int:
    """The size up to which components get a dense root. Those of one size are treated alike."""
    distinct, counts = np.unique([size for size in sizes if size > _BUNDLE], return_counts=True)
    within = (distinct <= _LARGEST_SYMMETRIC) & (
        np.cumsum(counts * distinct**2) <= _SYMMETRIC_CELLS
    )
    return int(distinct[within].max(initial=_BUNDLE))


def _sphering(covariance: Covariance, limit: int) -> Map:
    if isinstance(covariance, Dense):
        root = covariance.inverse_root
    elif _has_cheap_root(covariance) or covariance.size > limit:
        return whitening(covariance)
    else:
        root = covariance.whiten(np.eye(covariance.size))
    # Rotating a root keeps it exact, where eigenvalues of Σ would be lost to unequal variances.
    left, _, right = scipy.linalg.svd(root)
    return matrix_map((left @ right).T @ root)

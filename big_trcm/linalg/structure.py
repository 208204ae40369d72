"""Finding the structure that a dense covariance holds but for rounding.

Factor models are low rank plus diagonal, Markov processes have a sparse inverse, and groups may be
independent. Looking costs less than one product with a matrix of the covariance's size.
"""

import numpy as np
import scipy.sparse

from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Covariance, Dense, LowRankPlusDiagonal
from big_trcm.linalg.parts import independent_parts
from big_trcm.linalg.sparse_operators import SparsePrecision

#: A correlation or partial correlation this small is within the error of factorizing.
ROUNDING = 256 * np.finfo(float).eps
#: The rank, or the entries a line, from which a structure no longer pays.
WIDEST = 32
_SMALLEST = 4 * WIDEST


def simplified(covariance: Covariance) -> Covariance:
    """The same matrix in a form with a faster ``solve``, if it has one. Its root may differ."""
    if not isinstance(covariance, Dense) or covariance.size < _SMALLEST:
        return covariance
    return _as_low_rank(covariance) or _as_groups(covariance) or _as_sparse(covariance)


def _as_low_rank(covariance: Dense) -> LowRankPlusDiagonal | None:
    """A block that misses the diagonal sees the low-rank term alone, and determines the rest."""
    matrix = np.asarray(covariance.matrix, float)
    scales = np.sqrt(matrix.diagonal())
    probes = np.random.default_rng(0).permutation(len(matrix))[:_SMALLEST].reshape(2, 2, WIDEST)
    shared = np.empty(len(matrix))
    for rows, columns in probes:
        to_rows, to_columns = (matrix[at] / scales[at, None] / scales for at in (rows, columns))
        left, values, right = np.linalg.svd(to_rows[:, columns])
        rank = np.count_nonzero(values > WIDEST * ROUNDING)
        if not 0 < rank < WIDEST:
            return None
        basis = left[:, :rank].T @ to_rows / values[:rank, None]
        unprobed = np.setdiff1d(np.arange(len(matrix)), [rows, columns])
        shared[unprobed] = (basis * (right[:rank] @ to_columns)).sum(axis=0)[unprobed]
    if not (shared < 1).all():
        return None
    to_rows[np.arange(WIDEST), rows] = shared[rows]
    values, vectors = np.linalg.eigh(to_rows[:, rows])
    if not values[-rank] > 0:
        return None
    loadings = to_rows.T @ (vectors[:, -rank:] / np.sqrt(values[-rank:])) * scales[:, None]
    found = LowRankPlusDiagonal(loadings, (1 - shared) * matrix.diagonal())
    spreads = np.sqrt(found.noise)
    agrees = abs(found.to_dense() - matrix) <= np.outer(ROUNDING * spreads, spreads)
    return found if agrees.all() else None


def _as_groups(covariance: Dense) -> BlockDiagonal | None:
    members, blocks = zip(*independent_parts(covariance, _SMALLEST), strict=True)
    if 2 * max(map(len, members)) > covariance.size:
        return None
    return BlockDiagonal(covariance.size, members, tuple(map(_as_sparse, blocks)))


def _as_sparse(covariance: Dense) -> Covariance:
    precision = covariance.precision
    scales = np.sqrt(precision.diagonal())
    linked = abs(precision) > np.outer(ROUNDING * scales, scales)
    if np.count_nonzero(linked) > WIDEST * len(precision):
        return covariance
    at = np.divmod(np.flatnonzero(linked), len(precision))
    return SparsePrecision(scipy.sparse.csr_array((precision[at], at), precision.shape))

"""What a fit knows about a line that it has not seen."""

from dataclasses import dataclass

import numpy as np

from big_trcm.linalg.operators import Covariance

# For new columns the model keeps the rows' loadings: about this many numbers, within these ranks.
_LOADINGS_KEPT = 2**22
_RANKS_KEPT = (8, 128)


@dataclass(frozen=True, eq=False)
class Marginal:
    """A new line is ``N(mean, variance * (covariance + loadings @ loadings.T))`` plus a level,
    which is the same in all its cells and has mean zero.

    The mean is NaN where there was no data. A covariance of None is the model's own.
    """

    mean: np.ndarray
    covariance: Covariance | None
    level_variance: float
    variance: float = 1.0
    loadings: np.ndarray | None = None


def rank_kept(n_rows: int, width: int) -> int:
    return min(int(np.clip(_LOADINGS_KEPT // n_rows, *_RANKS_KEPT)), width - 1)


def leading_contrasts(covariance: Covariance, rank: int) -> np.ndarray:
    """Orthonormal directions of large variance that each sum to zero, by subspace iteration."""
    basis = np.random.default_rng(0).normal(size=(covariance.size, rank))
    ones = np.ones((covariance.size, 1))
    for _ in range(3):
        basis = np.linalg.qr(np.hstack([ones, covariance.matmul(basis)]))[0][:, 1:]
    return basis.astype(np.float32)

"""The structures that a covariance factor can have, and how each is estimated."""

from dataclasses import dataclass

import numpy as np
from scipy.special import polygamma

from big_trcm.covariance.factor import factor_from_covariance, factor_from_data
from big_trcm.covariance.l2 import l2_from_moments, l2_from_samples
from big_trcm.covariance.neighbors import neighbor_covariance
from big_trcm.linalg.operators import Covariance, Diagonal, Identity, LowRankPlusDiagonal

#: The structures that "auto" chooses among, and all that can be asked for.
AUTOMATIC = ("identity", "diagonal", "l2", "neighbors")
STRUCTURES = (*AUTOMATIC, "autoregressive", "factor")
INDEPENDENT = ("identity", "diagonal")
LOW_RANK = ("l2", "factor")
FEW_PARAMETERS = (*INDEPENDENT, "autoregressive")
#: The structure that each setting belongs to, the most important setting first.
OWNERS = {"rank": "factor", "ridge": "neighbors", "penalty": "l2", "n_neighbors": "neighbors"}

# A line with no variance would have all the weight in the mean.
_LEAST_RATIO = 1e-4
# The next fill moves the moments anyway.
_FACTOR_RTOL = 1e-5


@dataclass(frozen=True)
class Settings:
    """A model to fit: a structure for each side, and the strength of its regularization."""

    structures: tuple[str, str]
    penalty: float
    ridge: float
    n_neighbors: int
    rank: int = 1
    #: Added to a dense factor before it whitens rows for the neighbor search or the
    #: autoregression. Whitening in full would give directions that hold only noise as much
    #: say as the signal.
    damping: float = 1.0
    #: Take the first factor from the rows' positions, in place of the data.
    by_position: bool = False

    @property
    def has_row_means(self) -> bool:
        """A low-rank covariance between columns accounts for row means by itself."""
        return self.structures[0] in LOW_RANK or self.structures[1] not in LOW_RANK

    @property
    def has_free_scale(self) -> bool:
        """Whether no penalty settles how scale is shared between the factors, so it is pinned."""
        if self.structures[0] == "identity":
            return self.structures[1] == "identity"
        return not set(self.structures) <= {"l2", "identity"}


def factor_from_samples(
    samples: np.ndarray, n_observed: np.ndarray, settings: Settings, max_rank: int
) -> Covariance:
    """The rows' factor, from rows that are white across the columns."""
    structure = settings.structures[0]
    if structure == "l2":
        return l2_from_samples(samples, settings.penalty, max_rank)
    if structure == "factor":
        fitted = factor_from_data(samples, settings.rank, rtol=_FACTOR_RTOL)
        return _with_shrunk_noise(fitted, samples.shape[1], n_observed)
    # Filled cells add nothing to the whitened energy of a row, so only observed ones count.
    variances = shrunk_variances(np.vecdot(samples, samples), n_observed)
    if structure == "diagonal":
        return Diagonal(variances)
    return neighbor_covariance(samples, variances, settings.n_neighbors, settings.ridge)


def factor_from_moments(
    moments: np.ndarray, n_samples: int, settings: Settings, previous: Covariance
) -> Covariance:
    """The columns' factor, from their sample covariance, or its diagonal if that is enough."""
    structure = settings.structures[1]
    if structure == "factor":
        start = previous if isinstance(previous, LowRankPlusDiagonal) else None
        fitted = factor_from_covariance(moments, n_samples, settings.rank, start, rtol=_FACTOR_RTOL)
        return _with_shrunk_noise(fitted, n_samples, np.full(len(moments), n_samples))
    if structure == "identity":
        return Identity(len(moments))
    if structure == "l2":
        return l2_from_moments(moments, n_samples, settings.penalty)
    diagonal = moments if structure == "diagonal" else np.diag(moments)
    variances = shrunk_variances(n_samples * diagonal, np.full(len(moments), n_samples))
    if structure == "diagonal":
        return Diagonal(variances)
    values, vectors = np.linalg.eigh(moments)
    root = vectors * np.sqrt(np.maximum(values, 0))
    return neighbor_covariance(root, variances, settings.n_neighbors, settings.ridge)


def _with_shrunk_noise(
    fitted: LowRankPlusDiagonal, n_samples: int, counts: np.ndarray
) -> LowRankPlusDiagonal:
    """Of the ``counts`` of cells that tell of each line's noise, the loadings have used some up."""
    spare = np.maximum(counts - fitted.loadings.shape[1], 1)
    return LowRankPlusDiagonal(fitted.loadings, shrunk_variances(fitted.noise * n_samples, spare))


def shrunk_variances(energies: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Empirical Bayes on the log scale: lines keep as much of their difference from the typical
    variance as chance does not explain."""
    raw = energies / counts
    # Constant lines, however many, must not drag the typical variance to zero.
    varies = raw > 1e-10 * raw.mean()
    if not varies.any():
        return np.ones(len(raw))
    typical = np.median(raw[varies])
    logs = np.log(np.maximum(raw / typical, _LEAST_RATIO))
    by_chance = polygamma(1, counts / 2)
    real = max(logs[varies].var() - by_chance[varies].mean(), 0)
    variances = np.exp(logs * real / (real + by_chance))
    return variances * np.mean(raw / variances)

"""The empirical null: how much wider than theory says the statistics of null rows are.

The statistics are a mixture of a scaled t distribution at zero and of copies shifted by two
scales or more. Many mixtures fit about equally well, so the widest null that fits is taken.
"""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
from scipy.special import ndtri

_STEPS = np.array([2, 2.7, 3.5, 4.4, 5.4, 6.5, 8, 9.5])
_SHIFTS = np.r_[0, _STEPS, -_STEPS]
_REACH = 11.0
_N_BINS = 110
#: Losses of log likelihood, for independent rows: the one at which a wider null is given up,
#: and the one at which the theoretical null is.
_WIDER, _AGAINST_THEORY = 0.7, 4.0
#: The prior is worth this many independent null rows. Without it a narrow null with many shifts
#: imitates a wide one, and wins by fitting the histogram's noise.
_PRIOR_NULLS = 15.0
_N_PROBES = 128
_SIGNIFICANT = 15.0


@dataclass(frozen=True, eq=False)
class Mixture:
    """``weights`` are those of the null, of each shift, and of what lies beyond them."""

    scale: float
    weights: np.ndarray
    df: float

    def posterior(self, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's probability of being null, and its statistic less its expected shift."""
        grid = np.linspace(-_REACH, _REACH, 8 * _N_BINS + 1)
        shares = _densities(grid, self.df) * (self.weights + 1e-12)
        shares /= shares.sum(axis=1, keepdims=True)
        noise = np.vecdot(shares[:, :-1], grid[:, None] - _SHIFTS) * (np.abs(grid) < _REACH)
        at = statistics / self.scale
        return np.interp(at, grid, shares[:, 0]), self.scale * np.interp(at, grid, noise)


@dataclass(frozen=True, eq=False)
class Profile:
    """The best mixture at each scale from the theoretical one up, and its loss of likelihood."""

    scales: np.ndarray
    weights: np.ndarray
    losses: np.ndarray
    df: float

    @classmethod
    def of(cls, statistics: np.ndarray, df: float, step: float, n_iter: int) -> "Profile":
        """``step`` is the relative distance between scales."""
        widest = 1.4 * max(np.quantile(np.abs(statistics), 0.6) / ndtri(0.8), 1)
        narrowest = max(widest / 12, 1)
        scales = np.exp(np.arange(np.log(narrowest), np.log(widest) + step, step))
        # Bins widen away from zero, so that one histogram serves every scale.
        squeezed = np.arcsinh(statistics / (2 * narrowest))
        limit = np.arcsinh(_REACH * widest / (2 * narrowest))
        counts, edges = np.histogram(squeezed.clip(-limit, limit), _N_BINS, (-limit, limit))
        centers = 2 * narrowest * np.sinh((edges[1:] + edges[:-1]) / 2)[counts > 0]
        counts = counts[counts > 0]
        densities = _densities(centers / scales[:, None], df) / scales[:, None, None]
        weights = np.tile(np.r_[0.8, np.full(len(_SHIFTS), 0.2 / len(_SHIFTS))], (len(scales), 1))
        shares = counts / counts.sum()
        for iteration in range(n_iter):
            fitted = (densities @ weights[:, :, None])[:, :, 0]
            gains = ((shares / fitted)[:, None, :] @ densities)[:, 0]
            # EM, with every other step doubled.
            weights *= gains if iteration % 2 or iteration < 4 else gains**2
            weights = np.maximum(weights / weights.sum(axis=1, keepdims=True), 1e-30)
        likelihoods = np.log((densities @ weights[:, :, None])[:, :, 0]) @ counts
        return cls(scales, weights, likelihoods.max() - likelihoods, df)

    def widest(self, redundancy: float) -> Mixture:
        """``redundancy`` is the number of rows that are worth one independent row."""
        allowed = _WIDER * redundancy
        losses = self.losses - _PRIOR_NULLS * redundancy * np.log(self.weights[:, 0])
        losses -= losses.min()
        at = np.flatnonzero(losses <= allowed)[-1]
        pair = slice(at, at + 2)
        scale = np.interp(np.sqrt(allowed), np.sqrt(losses[pair]), self.scales[pair])
        return Mixture(float(scale), self.weights[at], self.df)

    def choose(self, redundancy: float, least_null_share: float | None) -> Mixture:
        """Given a share, the theoretical null stands if it fits with that many null rows."""
        fits = self.scales[0] == 1 and self.losses[0] <= _AGAINST_THEORY * redundancy
        if least_null_share is not None and fits and self.weights[0, 0] >= least_null_share:
            return Mixture(1.0, self.weights[0], self.df)
        return self.widest(redundancy)


def _densities(at: np.ndarray, df: float) -> np.ndarray:
    """Up to a constant, along a new last axis. The last is a slow tail for the largest effects."""
    shifted = np.exp(-(df + 1) / 2 * np.log1p((at[..., None] - _SHIFTS) ** 2 / df))
    beyond = np.where(np.abs(at) > _STEPS[-1], _STEPS[-1] / np.maximum(at**2, 1), 1e-100)
    return np.concatenate([shifted, beyond[..., None]], axis=-1)


def redundancy(scores: np.ndarray) -> float:
    """How many rows are worth one independent row, from their uncorrelated residual scores.

    Whitening fixes the sum of the rows' squared correlations, so fourth powers are used.
    """
    n_rows, width = scores.shape
    if width < 2:
        return 1.0
    lengths = np.linalg.norm(scores, axis=1)
    units = (scores / np.maximum(lengths, 1e-300)[:, None]).astype(np.float32)
    probes = np.argsort(lengths)[:: max(n_rows // _N_PROBES, 1)]
    squares = np.square(units[probes] @ units.T)
    # The Gegenbauer polynomial of degree 4, whose mean is zero between unrelated rows.
    linear, constant = 6 / (width + 4), 3 / ((width + 4) * (width + 2))
    total = np.vecdot(squares, squares).mean() - linear * squares.sum(axis=1).mean()
    return max(1.0, float(total + n_rows * constant) / (1 - linear + constant))


def reshaped_variances(
    contrasts: np.ndarray, base: np.ndarray, others: np.ndarray, null: Mixture, redundancy: float
) -> np.ndarray | None:
    """Null variances as a sum of ``base`` and the columns of ``others``, if that clearly beats a
    multiple of ``base``: a batch effect need not be in proportion to the rest of a row's noise."""
    features = np.column_stack([base, others])
    variances = null.scale**2 * base
    for round_ in range(4):
        roots = np.sqrt(null.posterior(contrasts * null.scale / np.sqrt(variances))[0]) / variances
        scaled, target = features * roots[:, None], contrasts**2 * roots
        lengths = np.linalg.norm(scaled, axis=0) + 1e-300
        weights, misfit = scipy.optimize.nnls(scaled / lengths, target)
        if round_ == 0:
            gain = target @ target - (target @ scaled[:, 0] / lengths[0]) ** 2 - misfit**2
            if gain * len(base) <= _SIGNIFICANT * redundancy * misfit**2:
                return None
        variances = np.maximum(features @ (weights / lengths), base)
    return variances

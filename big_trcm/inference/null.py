"""The empirical null: how much wider than theory says the statistics of null rows are.

The statistics are a mixture of a scaled t distribution at zero and of copies shifted by two
scales or more. The scale has a posterior, whose doubt is charged to the degrees of freedom.
"""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
from scipy.interpolate import CubicSpline
from scipy.special import ndtri

_STEPS = np.array([2, 2.7, 3.5, 4.4, 5.4, 6.5, 8, 9.5])
_SHIFTS = np.r_[0, _STEPS, -_STEPS]
_REACH = 11.0
_N_BINS = 140
_SCALE_STEP = 0.05
_N_ITER = 60
_N_POINTS = 400
_LEAST_DOUBT, _BELL_REACH = 0.004, 4
#: What a share of rows at each shift costs the log prior. Without it a narrow null with small
#: shifts imitates a wide one, and wins by fitting the histogram's noise. It costs more where
#: theory no longer says how wide the null is.
_NEAR_COSTS = np.r_[0, np.full(2 * len(_STEPS), 15.0), 0]
_WIDE_COSTS = np.r_[0, 140 / _SHIFTS[1:] ** 2, 0]
#: No histogram is worth more independent rows, since small faults of the model would then decide.
_MOST_EVIDENCE = 3000
#: At this many independent rows the scale's variance is doubled, as their number is itself a guess.
_SCANT_EVIDENCE = 100
#: The prior density of a log scale above the theoretical one; near theory the mass is one.
_WIDE_DENSITY = 0.6
#: The loss of log likelihood at which a trusted theoretical null is given up.
_AGAINST_THEORY = 4.0
_LEAST_NULL_SHARE = 0.7
#: In posterior standard deviations, as measured on normal statistics.
_BOUNDARY_BIAS = 0.8
#: How fast that bias fades, per squared standard error of the small shifts' weight.
_BIAS_DECAY = 4.0
_N_PROBES = 128
_SIGNIFICANT = 15.0


@dataclass(frozen=True, eq=False)
class Mixture:
    """``weights`` are those of the null, of each shift, and of what lies beyond them."""

    scale: float
    weights: np.ndarray
    df: float
    #: The posterior variance of the scale's logarithm.
    variance: float = 0.0

    def posterior(self, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's probability of being null, and its statistic less its expected shift."""
        grid = np.linspace(-_REACH, _REACH, 8 * _N_BINS + 1)
        shares = _densities(grid, self.df) * (self.weights + 1e-12)
        shares /= shares.sum(axis=1, keepdims=True)
        noise = np.vecdot(shares[:, :-1], grid[:, None] - _SHIFTS) * (np.abs(grid) < _REACH)
        at = statistics / self.scale
        return np.interp(at, grid, shares[:, 0]), self.scale * np.interp(at, grid, noise)


@dataclass(frozen=True)
class Belief:
    """What is known of the null before the statistics are seen."""

    #: How many rows are worth one independent row.
    redundancy: float = 1.0
    #: The spread of the log scale about zero, unless the contrast lines up with the noise.
    doubt: float = 0.0
    #: Whether the theoretical null stands for as long as it fits.
    trusted: bool = False
    #: Whether effects of one sign may fill most rows, as in a one-sample test.
    one_sided: bool = False
    #: The largest scale that the null may have.
    ceiling: float = np.inf


def fit_null(statistics: np.ndarray, df: float, belief: Belief) -> Mixture:
    """The mixture at the posterior mean of its scale."""
    evidence = min(len(statistics) / belief.redundancy, _MOST_EVIDENCE)
    # Effects of one sign cannot imitate a wide null, so they may be free.
    charged = np.r_[_SHIFTS * statistics.clip(-5, 5).sum() <= 0, 0] if belief.one_sided else 1
    near_costs, wide_costs = charged * _NEAR_COSTS, charged * _WIDE_COSTS
    spread = np.quantile(np.abs(statistics), 0.6) / ndtri(0.8)
    widest = np.log(max(min(1.5 * spread, belief.ceiling), 1.2))
    near = max(belief.doubt, _LEAST_DOUBT) * np.arange(-_BELL_REACH, _BELL_REACH + 1)
    wide = np.arange(max(widest - 2.5, 0), widest + _SCALE_STEP, _SCALE_STEP)
    # The last mixture has the theoretical scale, and no costs.
    logs = np.r_[near, wide, 0]
    costs = np.repeat([near_costs, wide_costs, 0 * wide_costs], [len(near), len(wide), 1], 0)
    weights, likelihoods = _best_mixtures(statistics, df, np.exp(logs), costs / evidence)
    if belief.trusted:
        loss = evidence * (likelihoods.max() - likelihoods[-1])
        if loss <= _AGAINST_THEORY and weights[-1, 0] >= _LEAST_NULL_SHARE:
            return Mixture(1.0, weights[-1], df)

    fits = evidence * likelihoods - np.vecdot(costs, weights)
    # Whether theory holds is judged at equal costs.
    strict = evidence * likelihoods - weights @ wide_costs
    near_fits, wide_fits = np.split(fits[:-1], [len(near)])
    near_fits += strict[: len(near)].max() - near_fits.max()
    mean, variance = _posterior_moments(near, near_fits, wide, wide_fits)
    best = weights[np.abs(logs - mean).argmin()]
    # Within chance of zero, the weight of small shifts can err only upwards, and narrows the null.
    small = best[:-1] @ ((_SHIFTS != 0) & (np.abs(_SHIFTS) < 3))
    mean += _BOUNDARY_BIAS * np.sqrt(variance) * np.exp(-_BIAS_DECAY * evidence * small**2)
    return Mixture(float(np.exp(mean)), best, df, variance * (1 + _SCANT_EVIDENCE / evidence))


def _posterior_moments(
    near: np.ndarray, near_fits: np.ndarray, wide: np.ndarray, wide_fits: np.ndarray
) -> tuple[float, float]:
    """The log scale's mean and variance, under a prior that is a bell over the scales ``near``
    theory and flat over the ``wide`` ones."""
    near_grid, wide_grid = (np.linspace(each[0], each[-1], _N_POINTS) for each in (near, wide))
    fits = np.r_[CubicSpline(near, near_fits)(near_grid), CubicSpline(wide, wide_fits)(wide_grid)]
    bell = np.exp(-(np.linspace(-_BELL_REACH, _BELL_REACH, _N_POINTS) ** 2) / 2)
    prior = np.r_[bell / bell.sum(), np.full(_N_POINTS, _WIDE_DENSITY * np.ptp(wide) / _N_POINTS)]
    grid, posterior = np.r_[near_grid, wide_grid], prior * np.exp(fits - fits.max())
    posterior /= posterior.sum()
    mean = float(posterior @ grid)
    return mean, float(posterior @ (grid - mean) ** 2)


def _best_mixtures(
    statistics: np.ndarray, df: float, scales: np.ndarray, costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """At each scale, the weights that maximize the mean log likelihood less their costs, and that
    likelihood."""
    # Bins widen away from zero, so that one histogram serves every scale.
    squeezed = np.arcsinh(statistics / 2)
    limit = np.arcsinh(_REACH * scales.max() / 2)
    counts, edges = np.histogram(squeezed.clip(-limit, limit), _N_BINS, (-limit, limit))
    centers = 2 * np.sinh((edges[1:] + edges[:-1]) / 2)[counts > 0]
    shares = counts[counts > 0] / len(statistics)
    densities = _densities(centers / scales[:, None], df) / scales[:, None, None]
    weights = np.tile(np.r_[0.8, np.full(len(_SHIFTS), 0.2 / len(_SHIFTS))], (len(scales), 1))
    for iteration in range(_N_ITER):
        fitted = (densities @ weights[:, :, None])[:, :, 0]
        gains = ((shares / fitted)[:, None, :] @ densities)[:, 0]
        gains = (gains + np.vecdot(costs, weights)[:, None]) / (1 + costs)
        # EM, with every other step doubled.
        weights *= gains if iteration % 2 or iteration < 4 else gains**2
        weights = np.maximum(weights / weights.sum(axis=1, keepdims=True), 1e-30)
    return weights, np.log((densities @ weights[:, :, None])[:, :, 0]) @ shares


def _densities(at: np.ndarray, df: float) -> np.ndarray:
    """Up to a constant, along a new last axis. The last is a slow tail for the largest effects."""
    shifted = np.exp(-(df + 1) / 2 * np.log1p((at[..., None] - _SHIFTS) ** 2 / df))
    beyond = np.where(np.abs(at) > _STEPS[-1], _STEPS[-1] / np.maximum(at**2, 1), 1e-100)
    return np.concatenate([shifted, beyond[..., None]], axis=-1)


def redundancy(scores: np.ndarray) -> float:
    """How many rows are worth one independent row, from their uncorrelated residual scores.

    Whitening fixes the sum of the rows' squared correlations, so fourth powers are used. They are
    doubled, since a decaying correlation has about twice as much in its squares.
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
    return 1 + 2 * max(0, float(total + n_rows * constant) / (1 - linear + constant) - 1)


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

"""Learning the columns' covariance from a sample of rows.

Residuals give all of it but the part along the contrast. That comes from regressing the rows'
contrasts on their residuals, while a mixture keeps true effects out of the regression.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtri

from big_trcm.inference.estimator import Estimator, completed, summarize
from big_trcm.inference.null import Belief, fit_null, redundancy
from big_trcm.inference.tails import excess_tail
from big_trcm.inference.variances import VariancePrior

_MOST_VECTORS = 128
# A row's prediction leans on similar rows, and must not take on their effects.
_MOST_MEAN_LEVERAGE = 0.1
_FEWEST_ROBUST_DF = 15
_WORTH_DAMPING = 0.99
_TRIAL_CELLS = 2**16
_HEADROOM = 1.1
# Multiples of the median precision: beyond which a direction is an accident, and what it then gets.
_ACCIDENTAL, _CAPPED = 5, 2
# The mode of all rows' contrasts is too coarse for a row this many times more precise than most.
_FINEST_ROW = 30
_MOST_FILLS, _SETTLED = 8, 0.95
_ROUNDS = 3
_STEPS_IN_ROUND = 3


@dataclass(frozen=True, eq=False)
class Learned:
    """A model, and what the empirical null needs to know about it."""

    model: Estimator
    #: The share of their degrees of freedom that the rows' variances are worth.
    efficiency: float = 1.0
    belief: Belief = field(default_factory=Belief)
    #: What takes each sampled row out of its own prediction: a shift, and a factor for variances.
    shifts: np.ndarray = field(default_factory=lambda: np.zeros(1))
    factors: np.ndarray = field(default_factory=lambda: np.ones(1))
    #: From the variance of a row's whitened residuals to that of its contrast, in theory.
    to_contrast: float = 1.0
    #: What the noise's own tails add to the reciprocal of the degrees of freedom.
    tail: float = 0.0


def learn_columns(sample: np.ndarray, ordinary: Estimator, seed: int) -> Learned:
    """``sample`` holds rows that can be tested."""
    gaps, learned = np.isnan(sample), Learned(ordinary)
    level = np.inf
    for n_fills in range(_MOST_FILLS if gaps.any() else 1):
        model = learned.model
        rows = completed(sample, model)[0] + model.offsets
        if gaps.any():
            # Without the noise that a gap would have had, gappy columns would look precise.
            spreads = np.sqrt(summarize(sample, model)["variance"] / model.mean_precision)
            previous, level = level, np.median(spreads)
            if level > _SETTLED * previous and n_fills > 1:
                break
            noise = np.random.default_rng(seed).standard_normal(gaps.sum())
            rows[gaps] += noise * spreads[np.nonzero(gaps)[0]]
        learned = _learn(rows, ordinary, seed)
    model = _robust_if_better(sample, learned.model)
    tail = excess_tail(completed(sample, model)[0], model, learned.belief.redundancy, seed)
    return replace(learned, model=model, tail=tail)


def _robust_if_better(sample: np.ndarray, model: Estimator) -> Estimator:
    """Damp outliers if the residuals say that it pays. Under skewed noise that would change what
    a one-sample test is about."""
    if not model.design.is_comparison or model.design.df < _FEWEST_ROBUST_DF:
        return model
    robust, few = replace(model, robust=True), sample[:: max(sample.size // _TRIAL_CELLS, 1)]
    plain, damped = (summarize(few, each)["variance"] for each in (model, robust))
    return robust if np.mean(damped / (plain + 1e-300)) < _WORTH_DAMPING else model


def _learn(rows: np.ndarray, ordinary: Estimator, seed: int) -> Learned:
    design, n_rows, df = ordinary.design, len(rows), ordinary.design.df
    residuals, contrasts = design.residuals(rows), rows @ design.direction
    spreads = _moderated_spreads(np.vecdot(residuals, residuals) / df, df)
    if design.is_comparison:
        spreads = _own_spreads(residuals, spreads, df)
    # The columns' own means are noise in a comparison, but are what a one-sample test looks for.
    constant = design.is_comparison / spreads / np.linalg.norm(1 / spreads)
    to_mean = constant / spreads / np.linalg.norm(1 / spreads)
    offsets = to_mean @ residuals
    residuals, contrasts = (residuals - offsets) / spreads[:, None], contrasts / spreads
    levels, vectors = _principal_axes(residuals, df)
    if len(levels) < min(df, n_rows) / 4 or levels.sum() < 1e-12:
        # A few rows in many copies, or a few columns that swamp the rest, teach nothing.
        return Learned(ordinary)
    vectors = design.residuals(vectors.T).T  # Rounding would let a row's large level leak in.
    unevenness = df * (levels @ levels) / levels.sum() ** 2 - 1
    chance = (df + 1 + 2 * 3) / n_rows  # John's statistic for sphericity, and three of its errors
    scores = residuals @ vectors
    overlap = redundancy(_whitened_sketch(scores, seed))
    shrinkage, trust = _best_shrinkage(levels, df, n_rows / overlap)
    width, spherical = vectors.shape[1], bool(unevenness <= chance)
    if spherical:
        shrinkage[:] = trust[:] = 0
    if not design.is_comparison:
        # A factor that lines up with the mean better than chance allows is the signal itself.
        signal = np.flatnonzero(np.abs(contrasts @ scores) * np.sqrt(df) > 2 * levels[:width])
        shrinkage[signal] = trust[signal] = 0
    kept = levels * (1 - shrinkage)
    gains = trust[:width] / levels[:width]
    precisions = np.r_[1 - shrinkage, np.ones(df - len(levels))]
    doubt = precisions.std() / precisions.mean() / np.sqrt(2 * df)
    emphasis = (levels[:width] * df / levels.sum() - 1).clip(0)
    model = replace(ordinary, vectors=vectors, shrinkage=shrinkage[:width], emphasis=emphasis)

    squares = scores**2
    leverages = squares @ gains + constant**2
    white = (np.vecdot(residuals, residuals) - squares @ model.shrinkage) / (1 - leverages)
    # A random contrast's variance is that of the residuals times the precision.
    energy = np.vecdot(residuals, residuals) - squares @ (model.shrinkage * (2 - model.shrinkage))
    to_contrast = (energy / (1 - leverages) ** 2).sum() / white.sum() / model.mean_precision**2
    # Leaving a row out of its prediction leaves in the rows that are correlated with it.
    to_contrast *= ((n_rows - trust.sum()) / (n_rows - overlap * trust.sum())) ** 2
    variances = to_contrast * white / df * spreads**2
    errors = _moderated_spreads(variances, df) / spreads

    def predict(noise: np.ndarray) -> np.ndarray:
        """From the other rows."""
        fitted = scores @ (gains * (noise @ scores)) + constant * (constant @ noise)
        return (fitted - leverages * noise) / (1 - leverages)

    center = np.median(contrasts)
    reach = 6 * np.median(np.abs(contrasts - center))
    noise = contrasts.clip(center - reach, center + reach)
    predicted = predict(noise)
    if design.is_comparison and np.median(spreads) < _FINEST_ROW * spreads.min():
        mean = constant * (constant @ noise)
        predicted += _null_mode((contrasts - predicted + mean) * spreads) / spreads - mean
    total_df = df + VariancePrior.of(variances, np.full(n_rows, df)).df
    belief = Belief(overlap, doubt)
    if not design.is_comparison:
        # What exceeds the noisiest residual direction is taken for signal.
        ceiling = _HEADROOM * np.sqrt(levels[0] * df / kept.sum() / to_contrast)
        belief = replace(belief, one_sided=True, ceiling=ceiling)
    for _ in range(_ROUNDS):
        mixture = fit_null((contrasts - predicted) / errors, total_df, belief)
        for _ in range(_STEPS_IN_ROUND):
            noise = predicted + errors * mixture.posterior((contrasts - predicted) / errors)[1]
            predicted = predict(noise)
    slopes, intercept = gains * (noise @ scores), to_mean @ (noise * spreads)
    in_sample = scores @ slopes + intercept / spreads
    return Learned(
        replace(model, offsets=offsets + intercept * design.direction, slopes=slopes),
        min(1.0, kept.sum() ** 2 / (kept @ kept) * (1 / df + 1 / n_rows)),
        replace(belief, trusted=spherical),
        (in_sample - predicted) * spreads,
        1 / (1 - leverages),
        to_contrast,
    )


def _own_spreads(residuals: np.ndarray, spreads: np.ndarray, df: int) -> np.ndarray:
    """Without most of the noise that columns share. A row that has much of that is the best
    witness of it, and its plain spread would take its weight away."""
    centered = residuals - np.average(residuals, axis=0, weights=(spreads.min() / spreads) ** 2)
    levels, vectors = _principal_axes(centered / spreads[:, None], df)
    shares = (levels / (levels + levels.sum() / df))[: vectors.shape[1]]
    energies = np.vecdot(centered, centered) - (centered @ vectors) ** 2 @ shares
    return _moderated_spreads(energies / df, df)


def _moderated_spreads(variances: np.ndarray, df: int) -> np.ndarray:
    variances = np.maximum(variances, 1e-20 * np.median(variances) + 1e-200)
    dfs = np.full(len(variances), df)
    return np.sqrt(VariancePrior.of(variances, dfs).moderate(variances, dfs)) + 1e-150


def _principal_axes(residuals: np.ndarray, df: int) -> tuple[np.ndarray, np.ndarray]:
    """The nonzero eigenvalues of the columns' Gram matrix, falling, and its leading vectors."""
    tall = len(residuals) >= residuals.shape[1]
    levels, vectors = np.linalg.eigh(residuals.T @ residuals if tall else residuals @ residuals.T)
    count = min(df, np.count_nonzero(levels > 1e-12 * levels[-1]))
    levels, vectors = levels[::-1][:count], vectors[:, ::-1][:, : min(count, _MOST_VECTORS)]
    return levels, vectors if tall else residuals.T @ vectors / np.sqrt(levels[:_MOST_VECTORS])


def _whitened_sketch(scores: np.ndarray, seed: int) -> np.ndarray:
    """So few random directions that whitening them leaves the rows' correlations alone."""
    n_rows, width = scores.shape
    mixing = np.random.default_rng(seed).standard_normal((width, min(width, max(n_rows // 25, 8))))
    signs = np.copysign(1, np.vecdot(scores.T**2, scores.T))  # Rounding decides an axis's own sign.
    return np.linalg.qr(scores @ (signs[:, None] * mixing))[0]


def _best_shrinkage(levels: np.ndarray, df: int, n_rows: float) -> tuple[np.ndarray, np.ndarray]:
    """What the precision takes from each principal axis, and the weight of its regression slope.

    The candidates are ridges, for a smooth spectrum, and a few factors above an even floor. The
    one wins that best predicts a residual direction from the others, by generalized
    cross-validation over both rows and directions. The contrast has no say in it.
    """
    ranks = np.arange(len(levels))
    ridges = levels / (levels + levels.mean() * np.geomspace(1e-4, 1e3, 50)[:, None])
    counts = ranks[: min(_MOST_VECTORS + 1, max(len(levels) // 2, 1)), None]
    floors = np.cumsum(levels[::-1])[::-1][counts] / (df - counts)
    distinct = levels > floors * (1 + np.sqrt(df / n_rows)) ** 2  # Marchenko and Pastur's edge
    factors = (1 - floors / levels) * distinct * (ranks < counts)
    choices = np.r_[factors, ridges * (ranks < _MOST_VECTORS)]
    trusts = np.r_[factors > 0, choices[len(factors) :]]
    used = trusts.sum(axis=1)
    unused = (1 - choices.sum(axis=1) / df) * (1 - used / n_rows)
    errors = (1 - choices) ** 2 @ levels / unused**2
    errors[used > _MOST_MEAN_LEVERAGE * n_rows] = np.inf
    return _capped(choices[errors.argmin()], df), trusts[errors.argmin()]


def _capped(shrinkage: np.ndarray, df: int) -> np.ndarray:
    """A duplicated or dead column leaves a direction with next to no noise. It says nothing of
    the noise along the contrast, and must not take all the weight."""
    precisions = 1 - shrinkage
    usual, most = np.median(precisions), precisions.max() if len(precisions) == df else 1
    if most <= _ACCIDENTAL * usual:
        return shrinkage
    return 1 - np.minimum(precisions / (_CAPPED * usual), 1)


def _null_mode(values: np.ndarray) -> float:
    """Of the main peaks of their density, the one nearest zero."""
    low, lower, upper, high = np.quantile(values, [0.02, 0.25, 0.75, 0.98])
    spread = (upper - lower) / (2 * ndtri(0.75))
    if not spread > 0:
        return float(lower)
    span = max(low, lower - 3 * spread), min(high, upper + 3 * spread)
    counts, edges = np.histogram(values, 200, span)
    bandwidth = 1.2 * spread * len(values) ** -0.2 / (edges[1] - edges[0])
    density = gaussian_filter1d(counts.astype(float), bandwidth)
    padded = np.pad(density, 1)
    peaks = (density >= np.maximum(padded[2:], padded[:-2])) & (density > 0.6 * density.max())
    return float(min((edges[1:] + edges[:-1])[peaks] / 2, key=abs))

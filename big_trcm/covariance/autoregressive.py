"""A stationary autoregression along an ordered axis, which starts afresh at each run.

Partial autocorrelations come from Burg's recursion, which keeps each inside (−1, 1) and so the
covariance positive definite. The variance and the choice of order use the exact likelihood.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from big_trcm.linalg.sparse_operators import InverseCholesky

# Keeps a perfectly predictable series invertible: the least share of its variance left to noise.
_LEAST_INNOVATION = 1e-10


@dataclass(frozen=True, eq=False)
class LagMoments:
    """All that the likelihood needs from some samples. Those of two groups of samples add.

    ``depths[t]`` counts the entries before ``t`` in its run, up to the largest order.
    ``products[d, i, j]`` sums ``x[t - i] * x[t - j]`` over the ``counts[d]`` cells of depth ``d``.
    Stretches of one axis add too, but the sum's ``depths`` then describe the first.
    """

    products: np.ndarray
    counts: np.ndarray
    depths: np.ndarray

    def __add__(self, other: "LagMoments") -> "LagMoments":
        return LagMoments(self.products + other.products, self.counts + other.counts, self.depths)

    def weighted(self, weight: float) -> "LagMoments":
        """With each cell counting for this much."""
        return replace(self, products=weight * self.products, counts=weight * self.counts)


@dataclass(frozen=True, eq=False)
class Autoregression:
    """A stationary process, by its variance and its partial autocorrelations at lags 1, 2, ..."""

    variance: float
    partial: np.ndarray

    def filters(self) -> np.ndarray:
        """Row ``d`` turns ``x[t], ..., x[t - d]`` into the standardized error of prediction."""
        order = len(self.partial)
        filters = np.zeros((order + 1, order + 1))
        filters[:, 0] = 1
        for depth, partial in enumerate(self.partial, start=1):
            shorter = filters[depth - 1, : depth + 1]
            filters[depth, : depth + 1] = shorter - partial * shorter[::-1]
        innovations = self.variance * np.cumprod(np.r_[1, 1 - self.partial**2])
        return filters / np.sqrt(innovations)[:, None]

    def operator(self, depths: np.ndarray) -> InverseCholesky:
        """The covariance of entries that have ``depths`` others before them in their runs."""
        size, depths = len(depths), np.minimum(depths, len(self.partial))
        entries, lags = np.nonzero(np.arange(len(self.partial) + 1) <= depths[:, None])
        weights = self.filters()[depths[entries], lags]
        factor = scipy.sparse.csr_array((weights, (entries, entries - lags)), shape=(size, size))
        return InverseCholesky(factor, np.arange(size))


def run_depths(size: int, runs: np.ndarray | None = None) -> np.ndarray:
    """How many entries precede each in its run, a stretch of equal labels."""
    places = np.arange(size)
    if runs is None:
        return places
    labels = np.asarray(runs)
    if labels.shape != (size,):
        raise ValueError(
            f"runs has shape {labels.shape}, but the ordered axis has length {size}. "
            "Give one label for each of its entries."
        )
    return places - np.maximum.accumulate(places * np.r_[True, labels[1:] != labels[:-1]])


def lag_moments(
    samples: np.ndarray,
    max_order: int,
    runs: np.ndarray | None = None,
    *,
    added: np.ndarray | float = 0.0,
) -> LagMoments:
    """From a matrix with a sample of mean zero in each column. Each entry's sum of squares may
    have something ``added``, for noise that is independent of the rest."""
    samples = np.asarray(samples, float)
    size, n_samples = samples.shape
    lags = range(min(max_order + 1, size))
    bands = [np.einsum("ts,ts->t", samples[lag:], samples[: size - lag]) for lag in lags]
    bands[0] += added
    return _from_bands(bands, n_samples, max_order, runs)


def lag_moments_of(
    moments: np.ndarray, n_samples: int, max_order: int, runs: np.ndarray | None = None
) -> LagMoments:
    """From a sample covariance: the mean of ``x xᵀ`` over ``n_samples``."""
    lags = range(min(max_order + 1, len(moments)))
    bands = [n_samples * np.diagonal(moments, lag) for lag in lags]
    return _from_bands(bands, n_samples, max_order, runs)


def autoregressive_covariance(lags: LagMoments, order: int | None = None) -> InverseCholesky:
    """The banded operator of that order, or of the order with the least BIC."""
    return fit_autoregression(lags, order).operator(lags.depths)


def fit_autoregression(lags: LagMoments, order: int | None = None) -> Autoregression:
    """The order is at most that of ``lags``."""
    partial = _burg(lags.products)
    variances, deviances = _profile(partial, lags)
    if order is None:
        price = np.log(max(lags.counts.sum(), 2))
        order = int(np.argmin(deviances + price * np.arange(len(deviances))))
    return Autoregression(float(variances[min(order, len(partial))]), partial[:order])


def _from_bands(
    bands: list[np.ndarray], n_samples: int, max_order: int, runs: np.ndarray | None
) -> LagMoments:
    """``bands[lag][t]`` sums ``x[t] * x[t + lag]`` over the samples."""
    depths, width = np.minimum(run_depths(len(bands[0]), runs), max_order), max_order + 1
    padded = np.zeros((len(depths), width))
    for lag, band in enumerate(bands):
        padded[lag:, lag] = band
    products = np.zeros((width, width, width))
    entries = np.arange(len(depths))
    by_depth = scipy.sparse.csc_array(
        (np.ones(len(depths)), (depths, entries)), (width, len(depths))
    )
    for back in range(depths.max() + 1):
        sums = by_depth[:, back:] @ padded[: len(depths) - back, : width - back]
        products[:, back, back:] = products[:, back:, back] = sums
    within = np.tri(width, dtype=bool)
    products *= within[:, :, None] & within[:, None, :]
    return LagMoments(products, n_samples * np.bincount(depths, minlength=width), depths)


def _burg(products: np.ndarray) -> np.ndarray:
    """Each partial autocorrelation minimizes the forward and backward errors together."""
    windows = np.cumsum(products[::-1], axis=0)[::-1]
    forward, left = np.ones(1), 1.0
    partial = np.zeros(len(products) - 1)
    for lag in range(1, len(products)):
        window = windows[lag, : lag + 1, : lag + 1]
        forward = np.r_[forward, 0]
        backward = forward[::-1]
        energy = forward @ window @ forward + backward @ window @ backward
        if energy <= 0 or left <= 2 * _LEAST_INNOVATION:
            break
        limit = np.sqrt(1 - _LEAST_INNOVATION / left)
        partial[lag - 1] = np.clip(2 * (forward @ window @ backward) / energy, -limit, limit)
        forward = forward - partial[lag - 1] * backward
        left *= 1 - partial[lag - 1] ** 2
    return partial


def _profile(partial: np.ndarray, lags: LagMoments) -> tuple[np.ndarray, np.ndarray]:
    """For each order, the best variance, and −2 times the log likelihood up to a constant."""
    filters, orders = Autoregression(1.0, partial).filters(), np.arange(len(partial) + 1)
    # An entry is predicted from as many earlier ones as both its depth and the order allow.
    used = np.minimum.outer(orders, orders)
    energies = np.take_along_axis(np.vecdot(filters @ lags.products, filters), used, 1).sum(axis=0)
    least = _LEAST_INNOVATION * lags.products[:, 0, 0].sum()
    variances = np.maximum(energies, least) / lags.counts.sum() if least else np.ones(len(orders))
    return variances, lags.counts @ (np.log(variances) - 2 * np.log(filters[used, 0]))

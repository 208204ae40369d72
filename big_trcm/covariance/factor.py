"""Maximum-likelihood factor analysis: a covariance of low rank plus a diagonal.

An iteration multiplies the sample covariance by one thin matrix. It takes the best loadings
within that subspace and then an EM step, so the likelihood never falls.
"""

from collections.abc import Callable

import numpy as np

from big_trcm.linalg.operators import LowRankPlusDiagonal

MAX_CHOSEN_RANK = 64
# The likelihood can rise all the way to a noise of zero (a Heywood case), so every entry keeps
# this share of its variance.
_LEAST_NOISE = 1e-3
_SPARE_DIRECTIONS = 8
_STEPS_BETWEEN_RANKS = 4
_MAX_STEPS = 500

Product = Callable[[np.ndarray], np.ndarray]


def factor_from_covariance(
    moments: np.ndarray,
    n_samples: int,
    rank: int | None = None,
    start: LowRankPlusDiagonal | None = None,
    *,
    rtol: float = 1e-9,
) -> LowRankPlusDiagonal:
    """From a sample covariance: the mean of ``x xᵀ`` over ``n_samples``.

    Without a ``rank``, factors are kept while they stand above what noise would give. Iteration
    ends when the log likelihood of a cell gains less than ``rtol``.
    """
    return _fit(moments.__matmul__, np.diag(moments), n_samples, rank, start, rtol)


def factor_from_data(
    samples: np.ndarray,
    rank: int | None = None,
    start: LowRankPlusDiagonal | None = None,
    *,
    rtol: float = 1e-9,
) -> LowRankPlusDiagonal:
    """The same from a matrix with a sample of mean zero in each column, in linear memory."""
    samples = np.asarray(samples, float)
    n_samples = samples.shape[1]

    def times(basis: np.ndarray) -> np.ndarray:
        return samples @ (samples.T @ basis / n_samples)

    variances = np.einsum("is,is->i", samples, samples) / n_samples
    return _fit(times, variances, n_samples, rank, start, rtol)


def largest_rank(size: int, n_samples: int) -> int:
    """Beyond this, there are more parameters than moments, or too few samples left for noise."""
    ledermann = int(size + (1 - np.sqrt(8 * size + 1)) / 2)
    return max(1, min(ledermann, n_samples // 2))


def _fit(
    times: Product,
    variances: np.ndarray,
    n_samples: int,
    rank: int | None,
    start: LowRankPlusDiagonal | None,
    rtol: float,
) -> LowRankPlusDiagonal:
    size = len(variances)
    varying = variances > 0
    least = _LEAST_NOISE * np.where(varying, variances, variances.mean() or 1.0)
    most = min(rank or min(MAX_CHOSEN_RANK, largest_rank(size, n_samples)), size)
    noise = np.maximum(variances if start is None else start.noise, least)
    width = min(most + _SPARE_DIRECTIONS, size)
    basis = np.sqrt(noise)[:, None] * np.random.default_rng(0).normal(size=(size, width))
    if start is None:
        basis = times(basis / noise[:, None])
    else:
        basis[:, : start.loadings.shape[1]] = start.loadings[:, :width]
    choosing, kept, previous = rank is None, 1 if rank is None else most, np.inf
    for step in range(1, _MAX_STEPS + 1):
        values, basis = _ritz_step(times, basis, noise)
        if choosing and step % _STEPS_BETWEEN_RANKS == 0:
            # Taking out strong factors lowers the noise, which may uncover weaker ones.
            clear = min(int((values > _noise_edge(size, n_samples, kept)).sum()), most)
            choosing, kept = clear > kept, max(clear, kept)
            basis = basis if choosing else basis[:, : kept + _SPARE_DIRECTIONS]
        signal = np.maximum(values[:kept], 1)
        misfit = (np.log(noise) + variances / noise).sum() + (np.log(signal) - signal + 1).sum()
        loadings = basis[:, :kept] * (np.sqrt(signal - 1) / signal)
        noise = np.maximum(variances - np.square(loadings).sum(axis=1), least)
        if not choosing and abs(previous - misfit) < 2 * rtol * size:
            break
        previous = misfit
    return LowRankPlusDiagonal(loadings, noise)


def _ritz_step(
    times: Product, basis: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Ritz values of the covariance in units of the noise, largest first, and the next basis."""
    spread = np.sqrt(noise)[:, None]
    directions = np.linalg.qr(basis / spread)[0] / spread
    image = times(directions)
    values, rotation = np.linalg.eigh(directions.T @ image)
    return values[::-1], image @ rotation[:, ::-1]


def _noise_edge(size: int, n_samples: int, rank: int) -> float:
    """What the top eigenvalue of unit noise seldom passes, once ``rank`` factors are fitted."""
    roots = np.sqrt([size, n_samples])
    fluctuation = roots.sum() * (1 / roots).sum() ** (1 / 3)
    return float((roots.sum() ** 2 + 2 * fluctuation) / max(n_samples - rank, 1))

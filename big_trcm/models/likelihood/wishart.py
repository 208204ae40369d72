"""The conjugate prior of one axis' covariance, and draws from its conditional posterior."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.special import gammaln

from big_trcm.linalg.operators import Covariance, Dense, Diagonal
from big_trcm.models.likelihood.contrasts import Contrasts
from big_trcm.models.likelihood.structures import Structure

# The hyperprior: independent normal laws of log(strength), log(level) and artanh(correlation).
_CENTER, _SPREAD = np.array([3.0, 0.0, 0.0]), np.array([2.0, 4.0, 1.0])
_METROPOLIS_STEPS = 12
# Moving the correlation takes new eigenvalues, so only some steps do.
_CORRELATION_STEPS = 2
# A learned prior fades away if some lines are copies or sums of others. This much noise remains.
_JITTER = 1e-9


@dataclass(frozen=True)
class Prior:
    """Σ ~ IW(size + 1 + strength, strength · C), whose mean is C = scale · correlation^|i − j|.

    The defaults are Hoff's, for data of unit variance. Each variance of a "diagonal" structure has
    this prior with size 1. If ``learned``, the three numbers only start a chain of their own.
    """

    strength: float = 1.0
    scale: float = 1.0
    correlation: float = 0.0
    learned: bool = False


def draw_factor(
    structure: Structure, samples: np.ndarray, prior: Prior, rng: np.random.Generator
) -> tuple[Covariance, Prior]:
    """A covariance given the ``samples`` in the columns, and the prior that it was drawn under."""
    if isinstance(structure, Contrasts):
        matrix, prior = _draw_full(structure.basis.T @ samples, prior, False, rng)
        return structure.extended(matrix), prior
    if structure.name == "full":
        matrix, prior = _draw_full(samples, prior, True, rng)
        return Dense(matrix), prior
    groups = samples.reshape(1, -1) if structure.name == "spherical" else samples
    squares, n_samples = np.vecdot(groups, groups), groups.shape[1]
    if prior.learned:
        prior = _relearned(prior, lambda _: squares, 1, n_samples, 0, rng)
    divisors = rng.chisquare(2 + prior.strength + n_samples, len(squares))
    variances = (squares + prior.strength * prior.scale) / divisors
    return Diagonal(variances * np.ones(len(samples))), prior


def _draw_full(
    samples: np.ndarray, prior: Prior, ordered: bool, rng: np.random.Generator
) -> tuple[np.ndarray, Prior]:
    size, n_samples = samples.shape
    gram = samples @ samples.T
    gram.flat[:: size + 1] *= 1 + _JITTER

    @functools.cache
    def eigenvalues(correlation: float) -> np.ndarray:
        if size <= n_samples:
            white = _innovations(_innovations(gram, correlation).T, correlation)
        else:
            white = (lines := _innovations(samples, correlation)).T @ lines
        return np.r_[np.linalg.eigvalsh(white).clip(0), np.zeros(size - len(white))]

    if prior.learned:
        prior = _relearned(prior, eigenvalues, size, n_samples, ordered * _CORRELATION_STEPS, rng)
    center = scipy.linalg.toeplitz(prior.scale * prior.correlation ** np.arange(size))
    upper = np.linalg.cholesky(gram + prior.strength * center).T
    # Bartlett's triangle is the root of a Wishart draw with scale I.
    triangle = np.tril(rng.standard_normal((size, size)), -1)
    freedom = size + 1 + prior.strength + n_samples
    triangle.flat[:: size + 1] = np.sqrt(rng.chisquare(freedom - np.arange(size)))
    root = scipy.linalg.solve_triangular(triangle, upper, lower=True)
    return root.T @ root, prior


def _innovations(lines: np.ndarray, correlation: float) -> np.ndarray:
    """Whiten by the prior's correlation matrix."""
    later = (lines[1:] - correlation * lines[:-1]) / np.sqrt(1 - correlation**2)
    return np.concatenate([lines[:1], later])


def _relearned(
    prior: Prior,
    eigenvalues: Callable[[float], np.ndarray],
    size: int,
    n_samples: int,
    n_correlation_steps: int,
    rng: np.random.Generator,
) -> Prior:
    """Metropolis steps with the covariance integrated out.

    ``eigenvalues`` are those of the whitened Gram matrices of independent groups of this ``size``.
    The level is the prior's variance of an innovation, which the data fix whatever the rest.
    """
    offsets = np.arange(size)

    def unpack(point: np.ndarray) -> tuple[float, float, float]:
        strength, correlation = np.exp(point[0]), np.tanh(point[2])
        return (
            strength,
            (size + 1 + strength) * np.exp(point[1]) / (1 - correlation**2),
            correlation,
        )

    def log_density(point: np.ndarray) -> float:
        strength, ridge, correlation = unpack(point)
        squares, freedom = eigenvalues(correlation), size + 1 + strength
        halves = (freedom - offsets) / 2
        log_determinant = len(squares) * np.log(ridge) + (size - 1) * np.log1p(-(correlation**2))
        return (
            len(squares) // size * (gammaln(halves + n_samples / 2) - gammaln(halves)).sum()
            - (freedom + n_samples) / 2 * np.log1p(squares / ridge).sum()
            - n_samples / 2 * log_determinant
            - np.square((point - _CENTER) / _SPREAD).sum() / 2
        )

    strength, correlation = prior.strength, prior.correlation
    level = strength * prior.scale * (1 - correlation**2) / (size + 1 + strength)
    point = np.array([np.log(strength), np.log(level), np.arctanh(correlation)])
    current = log_density(point)
    # Steps of many lengths need no tuning.
    shape = (_METROPOLIS_STEPS, 3)
    steps = rng.normal(size=shape) * np.exp(rng.uniform([-3, -4, -3], [0.5, 0, -1], shape))
    steps[n_correlation_steps:, 2] = steps[:n_correlation_steps, :2] = 0
    for step, slack in zip(steps, rng.exponential(size=len(steps)), strict=True):
        if (proposed := log_density(point + step)) > current - slack:
            point, current = point + step, proposed
    strength, ridge, correlation = unpack(point)
    return Prior(strength, ridge / strength, correlation, learned=True)

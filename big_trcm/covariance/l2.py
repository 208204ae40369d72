"""The covariance that maximizes a Gaussian likelihood less ρ‖Σ⁻¹‖² (Frobenius).

With ``n`` samples it keeps the eigenvectors of the sample covariance, and lifts each eigenvalue
``s`` to ``(s + sqrt(s² + 4 floor²)) / 2``, where ``floor = sqrt(4ρ / n)``.
"""

import numpy as np

from big_trcm.linalg.operators import Dense, LowRankPlusDiagonal

# Keeps the estimate invertible in float64 however small the penalty.
_LEAST_RELATIVE_FLOOR = 1e-12


def penalty_for_floor(floor: float, n_samples: int) -> float:
    """The penalty under which no eigenvalue is below ``floor``."""
    return n_samples * floor**2 / 4


def lifted_variances(values: np.ndarray, n_samples: int, penalty: float) -> np.ndarray:
    """The estimate's eigenvalues, from those of the sample covariance."""
    return _lift(values, _floor(values, n_samples, penalty))


def l2_from_moments(moments: np.ndarray, n_samples: int, penalty: float) -> Dense:
    """From a sample covariance, which may even be indefinite."""
    values, vectors = np.linalg.eigh(moments)
    root = vectors * np.sqrt(lifted_variances(values, n_samples, penalty))
    return Dense(root @ root.T)


def l2_from_samples(samples: np.ndarray, penalty: float, max_rank: int) -> LowRankPlusDiagonal:
    """From a matrix with a sample in each column, through the smaller of its Gram matrices.

    What lies beyond ``max_rank`` is spread evenly over the diagonal.
    """
    size, n_samples = samples.shape
    scaled = samples.astype(float) / np.sqrt(n_samples)
    tall = size > n_samples
    values, vectors = np.linalg.eigh(scaled.T @ scaled if tall else scaled @ scaled.T)
    floor = _floor(values, n_samples, penalty)
    lifted = _lift(values, floor)
    rank = min(max_rank, int((values > _LEAST_RELATIVE_FLOOR * values[-1]).sum()))
    cut = len(values) - rank
    leading = scaled @ vectors[:, cut:] / np.sqrt(values[cut:]) if tall else vectors[:, cut:]
    return evenly_completed(leading, lifted[cut:], floor, (lifted[:cut] - floor).sum())


def evenly_completed(
    vectors: np.ndarray, variances: np.ndarray, floor: float, excess: float
) -> LowRankPlusDiagonal:
    """These variances along the vectors. Other directions have ``floor``, and share ``excess``."""
    size, rank = vectors.shape
    noise = floor + excess / max(size - rank, 1)
    loadings = vectors * np.sqrt(np.maximum(variances - noise, 0))
    return LowRankPlusDiagonal(loadings, np.full(size, noise))


def _floor(values: np.ndarray, n_samples: int, penalty: float) -> float:
    return max(np.sqrt(4 * penalty / n_samples), _LEAST_RELATIVE_FLOOR * max(values.max(), 1))


def _lift(values: np.ndarray, floor: float) -> np.ndarray:
    larger = (np.abs(values) + np.hypot(values, 2 * floor)) / 2
    return np.where(values >= 0, larger, floor**2 / larger)

"""The prior of one side's lines, and its M step: a regression of the lines on their features."""

from dataclasses import dataclass

import numpy as np

from big_trcm.models.ratings.sketching import N_COUNT_FEATURES

# A line with few ratings mostly repeats its prior, so plain EM moves the weights slowly.
MOMENTUM = 0.7
# The ridge on the weights, as a number of lines that show no effect.
_RIDGE = 150.0
_LEAST_VARIANCE = 1e-7


@dataclass(frozen=True, eq=False)
class Totals:
    """Sums over lines of ffᵀ, fmᵀ, mmᵀ and C, for features f and posteriors N(m, C)."""

    features: np.ndarray
    cross: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> "Totals":
        both = np.concatenate([features, means], axis=1, dtype=float)
        gram, n = both.T @ both, features.shape[1]
        return cls(gram[:n, :n], gram[:n, n:], gram[n:, n:], covariances)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(np.add, vars(self).values(), vars(other).values()))

    @property
    def n_lines(self) -> float:
        return self.features[0, 0]

    @property
    def as_partner(self) -> np.ndarray:
        """The average of xxᵀ, for x = (1, loadings): what the other side is multiplied by."""
        moment = self.means.copy()
        moment[0] = moment[:, 0] = self.cross[0]
        moment[0, 0] = self.n_lines
        return moment / self.n_lines

    @property
    def penalties(self) -> np.ndarray:
        """The ridge on each feature. Footprints have no natural unit, so they take their own."""
        squares = np.diag(self.features)[N_COUNT_FEATURES:]
        typical = squares.sum() / max(len(squares), 1) / self.n_lines or 1.0
        return _RIDGE * np.concatenate([[1e-6, 1.0], np.full(len(squares), typical)])


@dataclass(frozen=True, eq=False)
class Prior:
    """``(bias, loadings) ~ N(features @ weights, covariance)``. ``step`` is the last change."""

    weights: np.ndarray
    covariance: np.ndarray
    step: np.ndarray

    @classmethod
    def centered(cls, n_features: int, variances: list[float]) -> "Prior":
        weights = np.zeros((n_features, len(variances)))
        return cls(weights, np.diag(variances), weights)

    def updated(self, totals: Totals) -> "Prior":
        best = np.linalg.solve(totals.features + np.diag(totals.penalties), totals.cross)
        scatter = totals.means - totals.cross.T @ best + totals.covariances
        covariance = (scatter + scatter.T) / (2 * totals.n_lines)
        covariance += _LEAST_VARIANCE * np.eye(len(covariance))
        weights = best + MOMENTUM * self.step
        return Prior(weights, covariance, weights - self.weights)

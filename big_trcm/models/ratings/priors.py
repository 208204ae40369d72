"""The prior of one side's lines, and its M step: a regression of the lines on their features."""

from dataclasses import dataclass

import numpy as np

from big_trcm.models.ratings.sketching import N_COUNT_FEATURES

# A line with few ratings mostly repeats its prior, so plain EM moves the weights slowly.
MOMENTUM = 0.7
# The ridge on the weights, as a number of lines that show no effect.
_RIDGE = 150.0
_LEAST_VARIANCE = 1e-7
# A direction that the data hardly resolves still keeps part of its variance for the next step.
_INERTIA = 0.1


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
        scatter = (totals.means - totals.cross.T @ best) / totals.n_lines
        # EM adds the posterior covariance to the scatter, which crawls where the data says little.
        # Dividing by the share of the prior that the data resolved has the same fixed points.
        root = np.linalg.cholesky(self.covariance)
        whiten = np.linalg.inv(root)
        unresolved, axes = np.linalg.eigh(whiten @ totals.covariances @ whiten.T / totals.n_lines)
        stretch = root @ (axes / np.sqrt(1 - unresolved.clip(0, 1) + _INERTIA)) @ axes.T @ whiten
        covariance = stretch @ (scatter + _INERTIA * self.covariance) @ stretch.T
        covariance = (covariance + covariance.T) / 2
        covariance += _LEAST_VARIANCE * np.eye(len(covariance))
        weights = best + MOMENTUM * self.step
        return Prior(weights, covariance, weights - self.weights)

"""A full covariance along an axis on which every cell has a regression of its own.

The residuals are then orthogonal to the design, so the data tell only the covariance of the
contrasts, and a free covariance would collapse along the design. Here the design's directions are
uncorrelated with the contrasts, and have the geometric mean of their variances.
"""

from dataclasses import dataclass, field

import numpy as np

from big_trcm.linalg.operators import Covariance, Dense
from big_trcm.models.likelihood.lines import Lines
from big_trcm.models.likelihood.structures import Estimate, Structure


@dataclass(frozen=True, eq=False)
class Contrasts(Structure):
    """The columns of ``basis`` are orthonormal, and span all that is orthogonal to the design."""

    basis: np.ndarray = field(kw_only=True)

    def estimate(self, lines: Lines, previous: Covariance, rtol: float, seed: int) -> Estimate:
        moments = lines.moments()
        shape = self.extended(self.basis.T @ moments @ self.basis)
        return Estimate(Dense(shape.matrix * np.vdot(shape.precision, moments) / shape.size))

    def extended(self, covariance: np.ndarray) -> Dense:
        """From the covariance of the contrasts."""
        level = np.exp(Dense(covariance).log_determinant() / len(covariance))
        excess = self.basis @ (covariance - level * np.eye(len(covariance))) @ self.basis.T
        return Dense((excess + excess.T) / 2 + level * np.eye(len(excess)))

"""What a fit knows about a line that it has not seen."""

from dataclasses import dataclass

import numpy as np

from big_trcm.linalg.operators import Covariance


@dataclass(frozen=True, eq=False)
class Marginal:
    """A new line is ``N(mean, variance * (covariance + loadings @ loadings.T))`` plus a level,
    which is the same in all its cells and has mean zero.

    The mean is NaN where there was no data. A covariance of None is the model's own.
    """

    mean: np.ndarray
    covariance: Covariance | None
    level_variance: float
    variance: float = 1.0
    loadings: np.ndarray | None = None

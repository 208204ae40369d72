"""Shrinking the rows' variances towards a common one, by empirical Bayes."""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
from scipy.special import chdtri, digamma, polygamma

_FEWEST_ROWS = 10
_LEAST_DF, _MOST_DF = 1, 1e4


@dataclass(frozen=True)
class VariancePrior:
    """A scaled inverse chi-squared distribution, learned from ``n_rows`` rows."""

    variance: float = 0.0
    df: float = 0.0
    n_rows: int = 1

    @classmethod
    def of(cls, variances: np.ndarray, df: np.ndarray) -> "VariancePrior":
        """By the first two moments of the logarithms, as limma does."""
        n_rows = len(variances)
        if n_rows < _FEWEST_ROWS:
            return cls()
        halves, at = np.unique(df / 2, return_inverse=True)
        logs = np.log(variances) - (digamma(halves) - np.log(halves))[at]
        # One standard error more spread than is seen, as too little would shrink too far.
        spread = logs.var(ddof=1) * (1 + np.sqrt(2 / n_rows)) - polygamma(1, halves)[at].mean()
        if spread > polygamma(1, _LEAST_DF / 2):
            return cls()  # Rows in different units: a common variance would only swamp the least.
        spread = max(spread, 2 / _MOST_DF)
        half = scipy.optimize.brentq(lambda a: polygamma(1, a) - spread, 1e-4, _MOST_DF, rtol=1e-12)
        return cls(float(np.exp(logs.mean() + digamma(half) - np.log(half))), 2 * half, n_rows)

    def moderate(self, variances: np.ndarray, df: np.ndarray) -> np.ndarray:
        """No row is shrunk further than chance could have raised the largest of them."""
        if not self.df:
            return variances
        distinct, at = np.unique(df, return_inverse=True)
        least = variances * (distinct / chdtri(distinct, 1 / self.n_rows))[at]
        return np.maximum((self.df * self.variance + df * variances) / (self.df + df), least)

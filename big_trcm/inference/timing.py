"""When each column was observed, and one autoregression that whitens all rows.

Runs are independent. Within one, a volume is predicted from the last few that were kept, at their
true distances, so a censored volume weakens the link between its neighbors but does not cut it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse.linalg import spsolve_triangular

from big_trcm.inference.design import Design, by_label

_LONGEST_LAG = 4
_DF_FOR_EACH_LAG = 30
_LARGEST_PARTIAL = 0.98
# A share of white noise in the model. Without it, all weight would go to frequencies that an
# earlier filter had emptied of noise, and of signal too.
_FLOOR = 0.03
_MOST_CORRECTIONS, _SMALL_CORRECTION = 30, 0.003
# A run's scale is shrunk to the common one as if by this many volumes.
_PRIOR_DF = 10


@dataclass(frozen=True, eq=False)
class Timing:
    """Each column's run and its moment within that run, both numbered from 0."""

    runs: np.ndarray
    moments: np.ndarray

    @property
    def members(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.runs == run) for run in range(self.runs.max() + 1)]

    def windows(self, order: int) -> np.ndarray:
        """Each column and the ``order`` before it in its run, or -1 where there are none."""
        windows = np.full((len(self.runs), order + 1), -1)
        for at in self.members:
            for back in range(min(order + 1, len(at))):
                windows[at[back:], back] = at[: len(at) - back]
        return windows


def read_timing(runs: Any, labels: pd.Index, coordinates: dict[Any, np.ndarray]) -> Timing | None:
    """None unless the columns are a time series. Runs of one volume each are not."""
    if runs is None:
        runs = coordinates["run"] if {"run", "volume"} <= coordinates.keys() else False
    if runs is False:
        return None
    table = by_label(np.zeros(len(labels)) if runs is True else runs, labels, "runs")
    codes = pd.factorize(table.iloc[:, 0], use_na_sentinel=False)[0]
    counted = pd.Series(codes).groupby(codes).cumcount().to_numpy()
    if not counted.any():
        return None
    volumes = coordinates.get("volume", counted)
    if volumes.dtype.kind not in "iu" or not pd.MultiIndex.from_arrays([codes, volumes]).is_unique:
        volumes = counted
    moments = (volumes - volumes.min()).astype(int)
    return Timing(codes, moments // np.gcd.reduce(moments))


def learn_whitening(
    residuals: np.ndarray, design: Design, timing: Timing
) -> scipy.sparse.csr_array:
    """A lower triangular factor of the noise's precision, from rows of residuals of one size."""
    windows = timing.windows(min(_LONGEST_LAG, 1 + design.df // _DF_FOR_EACH_LAG))
    series, basis = np.ascontiguousarray(residuals.T), design.basis
    seen = _lagged_products(series, series, windows, timing)
    seen /= seen[0]
    correlations, factor = seen, _factor(seen, windows, timing)
    # Residuals are less correlated than the noise. Add back what the fit would take from a
    # process of unit variance with the correlations found so far.
    for _ in range(_MOST_CORRECTIONS):
        spread = spsolve_triangular(factor, spsolve_triangular(factor.T, basis, lower=False))
        spread -= basis @ (basis.T @ spread) / 2
        taken = _lagged_products(basis, spread, windows, timing)
        taken += _lagged_products(spread, basis, windows, timing)
        previous, correlations = correlations, seen * (1 - taken[0]) + taken
        factor = _factor(correlations, windows, timing)
        if np.abs(correlations - previous).max() < _SMALL_CORRECTION:
            break

    energies = np.bincount(timing.runs, np.vecdot(series, series))
    dfs = np.bincount(timing.runs, 1 - np.vecdot(basis, basis))
    variances = (energies * design.df / energies.sum() + _PRIOR_DF) / (dfs + _PRIOR_DF)
    return scipy.sparse.csr_array(factor / np.sqrt(variances)[timing.runs])


def _lagged_products(
    first: np.ndarray, second: np.ndarray, windows: np.ndarray, timing: Timing
) -> np.ndarray:
    """The mean of ``first @ second.T`` over the pairs of volumes at each lag."""
    products = np.column_stack([np.vecdot(first, second[at]) for at in windows.T])
    lags, width = np.abs(timing.moments[:, None] - timing.moments[windows]), windows.shape[1]
    near = (windows >= 0) & (lags < width)
    counts = np.bincount(lags[near], minlength=width)
    return np.bincount(lags[near], products[near], width) / np.maximum(counts, 1)


def _factor(
    correlations: np.ndarray, windows: np.ndarray, timing: Timing
) -> scipy.sparse.csr_array:
    """Row ``t`` gives the standardized error of predicting volume ``t`` from its window."""
    present, moments = windows >= 0, timing.moments[windows]
    pairs = present[:, :, None] & present[:, None, :]
    lags = np.abs(moments[:, :, None] - moments[:, None, :]) * pairs
    identity = np.eye(windows.shape[1])
    local = np.where(pairs, _continued(correlations, lags.max())[lags], identity)
    weights = np.linalg.solve((1 - _FLOOR) * local + _FLOOR * identity, identity[0])
    weights /= np.sqrt(weights[:, :1])
    # Older SciPy solves only with 32-bit indices.
    entries = (weights[present], np.array([np.nonzero(present)[0], windows[present]], np.intc))
    return scipy.sparse.csr_array(entries, shape=(len(windows),) * 2)


def _continued(correlations: np.ndarray, longest: int) -> np.ndarray:
    """Those of the stationary autoregression that starts like these, by Levinson's recursion."""
    found, weights, left = np.ones(max(longest + 1, len(correlations))), np.zeros(0), 1.0
    for lag in range(1, len(found)):
        found[lag] = weights @ found[lag - len(weights) : lag][::-1]
        if lag < len(correlations):
            partial = (correlations[lag] - found[lag]) / left
            partial = np.clip(partial, -_LARGEST_PARTIAL, _LARGEST_PARTIAL)
            found[lag] += partial * left
            weights, left = (
                np.r_[weights - partial * weights[::-1], partial],
                left * (1 - partial**2),
            )
    return found

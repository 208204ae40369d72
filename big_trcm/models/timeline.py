"""An ordered axis, whose wholly missing time points are bridged by an autoregression.

Under a Kronecker covariance such a point depends on its own line alone, whatever the other axis'
covariance. So it needs no iteration: one sparse solve serves every line.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from big_trcm.covariance.autoregressive import (
    Autoregression,
    LagMoments,
    fit_autoregression,
    lag_moments,
)
from big_trcm.linalg.operators import Covariance
from big_trcm.linalg.sparse_operators import InverseCholesky

#: Where estimation starts. Independence would be a fixed point if every other time were missing.
FIRST_GUESS = Autoregression(1.0, np.array([0.7]))

# Enough for three years of months, or a day and a half of hours.
_LONGEST_ORDER = 40
# The driver holds the factor, which has this many entries at most unless an order is given.
_MOST_ENTRIES = 2**25
# This share of white noise keeps a smooth series within the reach of float32.
_NUGGET = 1e-6
_HELD_SHARE = 0.08
_LONGEST_HELD = 256
_MEAN_STEPS = 3


@dataclass(frozen=True, eq=False)
class Timeline:
    """``depths`` counts the entries before each in its run; the ``empty`` ones have no data."""

    depths: np.ndarray
    empty: np.ndarray
    #: The order of the autoregression, or the largest to choose from.
    order: int
    order_is_given: bool

    @classmethod
    def of(cls, depths: np.ndarray, empty: np.ndarray, order: int | None) -> "Timeline":
        longest = int(depths.max())
        most = min(_LONGEST_ORDER, (longest + 1) // 2, max(_MOST_ENTRIES // len(depths), 4))
        return cls(depths, empty, min(order or most, longest), order is not None)

    def within(self, entries: np.ndarray) -> "Timeline":
        """These entries, starting afresh wherever they skip some."""
        places = np.arange(len(entries))
        starts = np.maximum.accumulate(places * np.r_[True, np.diff(entries) != 1])
        depths = np.minimum(self.depths[entries], places - starts)
        return replace(self, depths=depths, empty=self.empty[entries])

    def hiding(self, held: np.ndarray) -> "Timeline":
        return replace(self, empty=self.empty | held)

    def fit(self, lags: LagMoments) -> Autoregression:
        return fit_autoregression(lags, self.order if self.order_is_given else None)

    def hold_out(self, rng: np.random.Generator) -> np.ndarray:
        """Time points to hide: copies of the empty stretches, spread along the axis."""
        held = np.zeros_like(self.empty)
        known = np.flatnonzero(~self.empty)
        if not self.empty.any() or len(known) < 4:
            return held
        edges = np.flatnonzero(np.diff(self.empty, prepend=False, append=False))
        wanted = max(int(_HELD_SHARE * len(known)), 1)
        lengths = np.minimum(edges[1::2] - edges[::2], min(wanted, _LONGEST_HELD))
        lengths = rng.choice(lengths, max(1, round(wanted / lengths.mean())))
        room = len(known) / len(lengths)
        starts = room * np.arange(len(lengths)) + rng.random(len(lengths)) * (room - lengths).clip(
            0
        )
        for start, length in zip(starts.astype(int), lengths, strict=True):
            held[known[start : start + length]] = True
        return held

    def bridge_means(self, means: np.ndarray, factor: Covariance) -> np.ndarray:
        """The time points' means, with those of the empty ones interpolated.

        They follow the data's autoregression, unless one of their own is worth its parameters.
        """
        if not self.empty.any():
            return means
        level, n_known = means[~self.empty].mean(), (~self.empty).sum()
        centered = np.where(self.empty, 0, means - level)[:, None]
        if not centered.any():
            return np.full(len(means), level)
        shared = own = bridged(factor, self)
        # One long series gives a few noisy draws of the gaps, and a short one needs many.
        copies = np.repeat(centered, np.clip(2**12 // len(means), 1, 32), axis=1)
        for _ in range(_MEAN_STEPS):
            lags = own.expected_lags(own.bridge(copies), np.zeros(len(means)))
            process = fit_autoregression(lags.weighted(n_known / copies.size))
            own = Bridged(process.operator(self.depths), self)
        price = np.log(n_known) * len(process.partial)
        best = own if own.deviance(centered) + price < shared.deviance(centered) else shared
        return np.where(self.empty, level + best.bridge(centered)[:, 0], means)


@dataclass(frozen=True, eq=False)
class Bridged:
    """A covariance along a timeline. `solve` acts as its marginal on the time points with data."""

    factor: InverseCholesky
    timeline: Timeline

    @property
    def size(self) -> int:
        return self.factor.size

    def precision_diagonal(self) -> np.ndarray:
        return self.factor.precision_diagonal()

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        return self.factor.solve(self.bridge(rhs.copy()))

    def bridge(self, lines: np.ndarray) -> np.ndarray:
        """Set the empty time points of each column to their conditional mean, in place."""
        if self.timeline.empty.any():
            lines[self.timeline.empty] = 0
            lines[self.timeline.empty] = -self._inner.solve(self._pull @ lines)
        return lines

    def deviance(self, lines: np.ndarray) -> float:
        """−2 times the log likelihood of a line's data at its best scale, up to a constant."""
        energy = np.square(self.factor.whiten(self.bridge(lines))).sum()
        log_determinant = self.factor.log_determinant() + np.log(self._inner.U.diagonal()).sum()
        return float((~self.timeline.empty).sum() * np.log(energy) + log_determinant)

    def expected_lags(self, lines: np.ndarray, n_gaps: np.ndarray) -> LagMoments:
        """The moments of completed, independent lines, with the variance that filling took out.

        That is drawn for the empty time points, and bounded from below for the ``n_gaps`` other
        gaps at each.
        """
        empty, factor, lines = self.timeline.empty, self.factor, lines.astype(float)
        n_observed = (lines.shape[1] - n_gaps)[~empty].sum()
        scale = np.square(factor.whiten(lines)).sum() / max(n_observed, 1)
        if empty.any():
            noise = np.random.default_rng(0).standard_normal(lines.shape, np.float32)
            lines[empty] += np.sqrt(scale) * self._inner.solve(self._touching.T @ noise)
        lost = scale * n_gaps * ~empty / factor.precision_diagonal()
        lost += _NUGGET * np.vdot(lines, lines) / len(lines)
        runs = np.cumsum(self.timeline.depths == 0)
        return lag_moments(lines, self.timeline.order, runs, added=lost)

    @cached_property
    def _touching(self) -> scipy.sparse.csr_array:
        return self.factor.factor[:, np.flatnonzero(self.timeline.empty)].astype(float)

    @cached_property
    def _pull(self) -> scipy.sparse.csr_array:
        """The empty time points' rows of the precision."""
        return scipy.sparse.csr_array(self._touching.T @ self.factor.factor)

    @cached_property
    def _inner(self) -> Any:
        among = scipy.sparse.csc_array(self._pull[:, np.flatnonzero(self.timeline.empty)])
        return splu(among, permc_spec="NATURAL", diag_pivot_thresh=0)


def bridged(factor: Covariance, timeline: Timeline | None) -> Any:
    """The factor as the solver should see it."""
    return factor if timeline is None else Bridged(factor, timeline)  # type: ignore[arg-type]

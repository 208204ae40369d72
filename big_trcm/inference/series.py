"""Columns that are time points in runs.

One autoregression whitens all rows. Rows still differ in their spectra, so each row's variance
is taken from its own residuals at the frequencies that the contrast occupies.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d

from big_trcm.covariance.autoregressive import fit_autoregression, lag_moments
from big_trcm.inference.design import Design, by_label
from big_trcm.inference.estimator import Estimator, completed
from big_trcm.inference.learning import Learned
from big_trcm.inference.null import redundancy

_LONGEST_LAG = 4
_MOST_COSINES = 96
# The contrast's spectrum is smoothed over about this many cosines of the whole series.
_SMOOTHING = 12


@dataclass(frozen=True, eq=False)
class Timing:
    """Each column's run, numbered from 0, and its number within that run."""

    runs: np.ndarray
    volumes: np.ndarray

    @property
    def stretches(self) -> np.ndarray:
        """A label for each unbroken stretch of time."""
        return np.r_[0, np.cumsum((np.diff(self.runs) != 0) | (np.diff(self.volumes) != 1))]

    @property
    def members(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.runs == run) for run in range(self.runs.max() + 1)]


def read_timing(runs: Any, labels: pd.Index, coordinates: dict[Any, np.ndarray]) -> Timing | None:
    """None unless the columns are a time series. Runs of one volume each are not."""
    if runs is None:
        runs = coordinates["run"] if {"run", "volume"} <= coordinates.keys() else False
    if runs is False:
        return None
    table = by_label(np.zeros(len(labels)) if runs is True else runs, labels, "runs")
    codes = pd.factorize(table.iloc[:, 0], use_na_sentinel=False)[0]
    counted = pd.Series(codes).groupby(codes).cumcount().to_numpy()
    return Timing(codes, coordinates.get("volume", counted)) if counted.any() else None


def learn_series(sample: np.ndarray, ordinary: Estimator, timing: Timing) -> Learned:
    design = ordinary.design
    residuals = design.residuals(completed(sample, ordinary)[0])
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True)
    lags = lag_moments(residuals.T, _LONGEST_LAG, timing.stretches)
    whitening = replace(fit_autoregression(lags), variance=1.0).operator(lags.depths).factor
    tested = whitening @ design.direction / design.size
    white = Design.of(whitening @ design.nuisance, tested, design.name)

    band = white.residuals(_band(white.direction, timing)).T
    levels, axes = np.linalg.eigh(band.T @ band)
    useful = levels > 1e-6 * levels[-1]
    levels, vectors = levels[useful], band @ axes[:, useful] * np.sqrt(white.df / levels.sum())
    none = np.zeros(len(levels))
    model = Estimator(white, ordinary.unit, ordinary.offsets, vectors, none, none, none, whitening)
    scores = residuals @ (whitening.T @ vectors) / np.sqrt(levels)
    efficiency = levels.sum() ** 2 / (levels @ levels) / white.df
    return Learned(model, redundancy(scores), efficiency, least_null_share=0.2)


def _band(direction: np.ndarray, timing: Timing) -> np.ndarray:
    """Cosines within runs, as rows, each scaled to the direction's amplitude near its frequency."""
    members, candidates = timing.members, []
    for run, at in enumerate(members):
        places = timing.volumes[at] - timing.volumes[at].min()
        padded = np.bincount(places, direction[at])
        length = len(padded)
        power = np.abs(np.fft.rfft(padded, 2 * length)[:length]) ** 2
        power = gaussian_filter1d(power, max(_SMOOTHING / len(members), 1), mode="mirror") / length
        candidates += [(value, run, k, length) for k, value in enumerate(power)]
    # Drawn in proportion to power, so that the few that are kept span the whole spectrum.
    powers = np.array([each[0] for each in candidates])
    order = np.argsort([k / length for _, _, k, length in candidates], kind="stable")
    threshold = powers.sum() / _MOST_COSINES
    for _ in range(20):
        threshold *= np.minimum(powers / threshold, 1).sum() / min(_MOST_COSINES, len(powers))
    steps = np.floor(np.cumsum(np.minimum(powers[order] / threshold, 1)) + 0.5)
    chosen = order[np.diff(steps, prepend=0) > 0]
    band = np.zeros((len(chosen), len(direction)))
    for cosine, index in zip(band, chosen, strict=True):
        power, run, k, length = candidates[index]
        places = timing.volumes[members[run]] - timing.volumes[members[run]].min()
        amplitude = np.sqrt(max(power, threshold) / length)
        cosine[members[run]] = amplitude * np.cos(np.pi * k * (places + 0.5) / length)
    return band

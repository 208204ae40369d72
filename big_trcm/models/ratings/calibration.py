"""Correcting predictions and their variances by what held-out ratings showed."""

from dataclasses import dataclass

import numpy as np

_QUANTILES = (0.002, 0.05, 0.25, 0.5, 0.75, 0.95, 0.998)
# Each knot is held to no correction as if by this many ratings.
_PSEUDO_COUNT = 100.0
_PSEUDO_COUNT_OVERALL = 20.0


@dataclass(frozen=True, eq=False)
class Calibration:
    """Piecewise linear functions of a raw prediction: a shift, and a factor on its variance.

    Near the end of a scale, ratings saturate and vary less. A linear model knows neither.
    """

    knots: np.ndarray
    shifts: np.ndarray
    factors: np.ndarray

    @classmethod
    def none(cls) -> "Calibration":
        return cls(np.zeros(1), np.zeros(1), np.ones(1))

    @classmethod
    def learned(cls, raw: np.ndarray, variances: np.ndarray, values: np.ndarray) -> "Calibration":
        if not len(raw):
            return cls.none()
        knots = np.unique(np.quantile(raw.astype(float), _QUANTILES))
        hats = np.array([np.interp(raw, knots, unit) for unit in np.eye(len(knots))])
        shifts = np.linalg.solve(
            hats @ hats.T + _PSEUDO_COUNT * np.eye(len(knots)), hats @ (values - raw)
        )
        # The order of the predictions must stay, so that ranking needs only the raw ones.
        shifts = np.maximum.accumulate(knots + shifts) - knots
        ratios = (values - raw - shifts @ hats) ** 2 / variances
        overall = (ratios.sum() + _PSEUDO_COUNT_OVERALL) / (len(raw) + _PSEUDO_COUNT_OVERALL)
        factors = (hats @ ratios + _PSEUDO_COUNT * overall) / (hats.sum(axis=1) + _PSEUDO_COUNT)
        return cls(knots, shifts, factors)

    def mean(self, raw: np.ndarray) -> np.ndarray:
        return raw + np.interp(raw, self.knots, self.shifts)

    def variance(self, raw: np.ndarray, variances: np.ndarray) -> np.ndarray:
        return variances * np.interp(raw, self.knots, self.factors)

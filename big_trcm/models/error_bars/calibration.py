"""Turning a model's own variances into standard errors that hold on held-out cells.

The 90% quantile of the absolute error is regressed on features, on the log scale, with the model's
own answer as the prior. Heavy tails and exact zeros do not sway it, and few cells move it little.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.optimize
from scipy.special import expit, ndtri

from big_trcm.models.error_bars.evidence import Filling, evidence, least_std

COVERAGE = 0.9
#: A new error exceeds the largest of n with a chance of 1 / (n + 1).
FEWEST_ERRORS = 9

_HALF_WIDTH = float(ndtri((1 + COVERAGE) / 2))
# This many times the check loss is about a log likelihood, if errors are normal.
_LOSS_WEIGHT = 3.8
_SMOOTHING = 0.1
_PRIOR_SPREAD = 0.2
_FEW_CELLS = 1000
_N_FOLDS = 4
# Errors below this share of the data's spread are rounding.
_LEAST_ERROR = 1e-8


@dataclass(frozen=True, eq=False)
class Calibration:
    """``log std = raw + offset + slopes @ features``, with those kept to the range it has seen."""

    offset: float
    slopes: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray

    def log_std(self, raw: np.ndarray, features: np.ndarray) -> np.ndarray:
        bounded = np.clip(features, self.lowest, self.highest, dtype=np.float32)
        return raw + np.float32(self.offset) + bounded @ self.slopes.astype(np.float32)


def calibrate(
    raw: np.ndarray, features: np.ndarray, errors: np.ndarray, spread: float
) -> Calibration:
    """From held-out cells: logs of their uncalibrated standard errors, features, and errors.

    ``spread``, that of the data, stands in for the errors if they are too few to have a quantile.
    """
    scores = np.log(np.maximum(np.abs(errors), _LEAST_ERROR * spread) / _HALF_WIDTH) - raw
    if len(scores) < FEWEST_ERRORS:
        none = np.zeros(features.shape[1])
        return Calibration(float(scores.max(initial=math.log(spread))), none, none, none)
    lowest, highest = np.quantile(features, [0.002, 0.998], axis=0)
    bounded = np.clip(features, lowest, highest)
    slopes = _quantile_slopes(bounded, scores)
    left = scores - bounded @ slopes
    if len(scores) < _FEW_CELLS:  # The slopes flatter the cells that they were fitted to.
        for held in np.arange(len(scores)) % _N_FOLDS == np.arange(_N_FOLDS)[:, None]:
            others = _quantile_slopes(bounded[~held], scores[~held])
            left[held] -= (bounded[held] - bounded.mean(axis=0)) @ (others - slopes)
    offset = np.quantile(left, COVERAGE, method="weibull")
    return Calibration(float(offset), slopes, lowest, highest)


def standard_errors(
    final: Filling, trials: Sequence[tuple[Filling, np.ndarray]], seed: int = 0
) -> np.ndarray:
    """Calibrated standard errors for a matrix in memory, however it was fitted: 0 where observed.

    Each trial is the same kind of fit made with more cells hidden, and a matrix that has the
    errors of its fills in those cells and NaN in all others.
    """
    found = [evidence(trial, ~np.isnan(errors), final.missing, seed) for trial, errors in trials]
    about_gaps = evidence(final, final.missing, final.missing, seed)
    calibration = calibrate(
        np.concatenate([about_gaps.raw[:0], *(each.raw for each in found)]),
        np.concatenate([about_gaps.features[:0], *(each.features for each in found)]),
        np.concatenate([[], *(errors[~np.isnan(errors)] for _, errors in trials)]),
        float(np.sqrt(np.mean(np.square(final.residuals[~final.missing])))) or 1.0,
    )
    std = np.zeros(final.missing.shape)
    std[final.missing] = np.exp(
        calibration.log_std(about_gaps.raw, about_gaps.features), dtype=float
    )
    return np.maximum(std, final.missing * least_std(final))


def _quantile_slopes(features: np.ndarray, scores: np.ndarray) -> np.ndarray:
    design = np.column_stack([np.ones(len(scores)), features - features.mean(axis=0)])
    scores = scores - np.quantile(scores, COVERAGE)
    firmness = np.r_[0, np.full(features.shape[1], _PRIOR_SPREAD**-2)] / _LOSS_WEIGHT

    def loss(slopes: np.ndarray) -> tuple[float, np.ndarray]:
        left = (scores - design @ slopes) / _SMOOTHING
        check = _SMOOTHING * (np.logaddexp(0, left) - (1 - COVERAGE) * left).sum()
        pull = (1 - COVERAGE - expit(left)) @ design + firmness * slopes
        return (check + firmness @ slopes**2 / 2) / len(scores), pull / len(scores)

    start = np.zeros(design.shape[1])
    return scipy.optimize.minimize(loss, start, jac=True, options={"gtol": 1e-6}).x[1:]

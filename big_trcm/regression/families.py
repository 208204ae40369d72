"""The response distributions, each with its link: weights, deviance and likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, gammaln, logit, xlogy


class Weights(NamedTuple):
    """One value for each sample, at a linear predictor η."""

    score: np.ndarray  # the derivative of the log-likelihood by η
    curvature: np.ndarray  # minus the derivative of that
    information: np.ndarray  # the expected curvature
    drift: np.ndarray  # the derivative of that


@dataclass(frozen=True)
class Family:
    """A distribution and its link. Functions of two arrays take ``y`` and then η."""

    name: str
    link: str
    needs: str
    accepts: Callable[[np.ndarray], np.ndarray]
    to_link: Callable[[np.ndarray], np.ndarray]
    to_mean: Callable[[np.ndarray], np.ndarray]
    weights: Callable[[np.ndarray, np.ndarray], Weights]
    deviances: Callable[[np.ndarray, np.ndarray], np.ndarray]
    #: Minus twice the log-likelihood, from ``y`` and the total deviance of each fit.
    misfit: Callable[[np.ndarray, np.ndarray], np.ndarray]

    @property
    def is_linear(self) -> bool:
        """Whether the path is straight between its knots."""
        return self.name == "gaussian"

    @property
    def has_dispersion(self) -> bool:
        return self.name in ("gaussian", "gamma")


def _gaussian_weights(y: np.ndarray, eta: np.ndarray) -> Weights:
    ones = np.ones(len(y))
    return Weights(y - eta, ones, ones, np.zeros(len(y)))


def _binomial_weights(y: np.ndarray, eta: np.ndarray) -> Weights:
    yes, no = expit(eta), expit(-eta)  # `1 - yes` would lose every digit near separation.
    variance = yes * no
    return Weights(y * no - (1 - y) * yes, variance, variance, variance * (no - yes))


def _poisson_weights(y: np.ndarray, eta: np.ndarray) -> Weights:
    mean = np.exp(eta)
    return Weights(y - mean, mean, mean, mean)


def _gamma_inverse_weights(y: np.ndarray, eta: np.ndarray) -> Weights:
    mean = _positive_inverse(eta)
    variance = mean * mean
    return Weights(mean - y, variance, variance, -2 * variance * mean)


def _gamma_log_weights(y: np.ndarray, eta: np.ndarray) -> Weights:
    ratio = y * np.exp(-eta)
    return Weights(ratio - 1, ratio, np.ones(len(y)), np.zeros(len(y)))


def _positive_inverse(eta: np.ndarray) -> np.ndarray:
    return 1 / np.where(eta > 0, eta, np.nan)


def _gamma_deviances(ratio: np.ndarray) -> np.ndarray:
    return np.where(ratio > 0, 2 * (ratio - 1 - np.log(ratio)), np.inf)


def _gamma_misfit(y: np.ndarray, deviance: np.ndarray) -> np.ndarray:
    shape = len(y) / deviance
    # For a close fit the exact terms cancel, and Stirling's series has more digits.
    stirling = np.log(2 * np.pi / shape) / 2 + 1 / (12 * shape)
    each = np.where(shape > 1e4, stirling, gammaln(shape) - shape * np.log(shape) + shape)
    return len(y) * (2 * each + 1) + 2 * np.log(y).sum()


_FAMILIES = (
    Family(
        "gaussian",
        "identity",
        "finite numbers",
        np.isfinite,
        np.asarray,
        np.asarray,
        _gaussian_weights,
        lambda y, eta: (y - eta) ** 2,
        lambda y, deviance: len(y) * (np.log(2 * np.pi * deviance / len(y)) + 1),
    ),
    Family(
        "binomial",
        "logit",
        "0 or 1",
        lambda y: (y == 0) | (y == 1),
        logit,
        expit,
        _binomial_weights,
        lambda y, eta: 2 * np.logaddexp(0, (1 - 2 * y) * eta),
        lambda y, deviance: deviance,
    ),
    Family(
        "poisson",
        "log",
        "counts: whole numbers, 0 or more",
        lambda y: (y >= 0) & (y == np.floor(y)),
        np.log,
        np.exp,
        _poisson_weights,
        lambda y, eta: 2 * (xlogy(y, y) - y * eta - y + np.exp(eta)),
        lambda y, deviance: deviance + 2 * np.sum(gammaln(y + 1) + y - xlogy(y, y)),
    ),
    Family(
        "gamma",
        "inverse",
        "positive numbers",
        lambda y: y > 0,
        np.reciprocal,
        _positive_inverse,
        _gamma_inverse_weights,
        lambda y, eta: _gamma_deviances(y * eta),
        _gamma_misfit,
    ),
    Family(
        "gamma",
        "log",
        "positive numbers",
        lambda y: y > 0,
        np.log,
        np.exp,
        _gamma_log_weights,
        lambda y, eta: _gamma_deviances(y * np.exp(-eta)),
        _gamma_misfit,
    ),
)


def family_named(name: str, link: str | None = None) -> Family:
    """The family with this link, or with its canonical one."""
    links = {each.link: each for each in _FAMILIES if each.name == str(name).lower()}
    if not links:
        raise ValueError(f"family={name!r} must be 'gaussian', 'binomial', 'poisson' or 'gamma'.")
    if link not in (None, *links):
        raise ValueError(f"link={link!r} does not go with family={name!r}; use one of {[*links]}.")
    return links[link or next(iter(links))]

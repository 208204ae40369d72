"""How heavy the null's tails are, from contrasts between shuffled samples.

Real noise is skewed, tied and uneven, most tellingly in a small group, so that its statistics
have longer tails than their degrees of freedom say. A mixture would take those for effects.
"""

import numpy as np

from big_trcm.inference.estimator import Estimator
from big_trcm.inference.outliers import damped
from big_trcm.inference.variances import VariancePrior

_MOST_CELLS = 2**18
_N_STATISTICS, _MOST_SHUFFLES = 30_000, 24
_FEWEST_DF = 4


def excess_tail(rows: np.ndarray, model: Estimator, redundancy: float, seed: int) -> float:
    """What to add to the reciprocal of the degrees of freedom. ``rows`` are `completed` ones."""
    design, rng = model.design, np.random.default_rng(seed)
    if design.df < _FEWEST_DF:
        return 0.0
    rows = design.residuals(rows[:: max(rows.size // _MOST_CELLS, 1)])
    innovations = model.innovations(rows)
    energies, df = np.vecdot(rows, innovations), design.df - 1
    prior, kurtoses = None, []
    for _ in range(min(_N_STATISTICS // len(rows) + 1, _MOST_SHUFFLES)):
        # Signs stand in for order where every sample has the same weight.
        signs = 1 if design.is_comparison else rng.choice([-1, 1], rows.shape[1])
        direction = design.residuals(rng.permutation(design.direction) * signs)
        pull = model.innovations(direction)
        if (precision := direction @ pull) < 1e-6:
            continue
        contrasts = innovations @ direction / precision
        variances = np.maximum(energies - precision * contrasts**2, 1e-9 * energies + 1e-300) / df
        if model.robust:
            left = innovations - np.outer(contrasts, pull)
            pulls, factors = damped(left, model.precisions - pull**2 / precision, variances, 0)
            contrasts, variances = contrasts + pulls @ direction / precision, variances * factors
        dfs = np.full(len(rows), df)
        prior = prior or VariancePrior.of(variances, dfs)
        kurtoses.append(_kurtosis(contrasts**2 / prior.moderate(variances, dfs), df + prior.df))
    if not kurtoses:
        return 0.0
    chance = np.sqrt(24 * redundancy / (len(kurtoses) * len(rows)))
    kurtosis = float(np.mean(kurtoses))
    return kurtosis / 6 if kurtosis > chance else 0.0


def _kurtosis(squares: np.ndarray, df: float) -> float:
    """The excess kurtosis of t statistics of any scale, once they are turned into normal ones."""
    for _ in range(3):
        normal = (df - 0.5) * np.log1p(squares / df)  # Wallace's approximation, squared
        squares = squares / (normal.mean() + 1e-300)
    return float(np.mean(normal**2) / (normal.mean() ** 2 + 1e-300) - 3)

"""The equations of one stretch of the path: each active Rao score equals its sign times γ."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, norm

from big_trcm.regression.columns import Columns
from big_trcm.regression.families import Family, Weights

_NEWTON_STEPS = 10
# Errors in a score, relative to the largest that it could be at the start of the path.
_SOLVED, _STAGNANT = 1e-13, 1e-9
# A step is trusted if the correction is at most this share of it.
_BEND = 0.2


class Solution(NamedTuple):
    """A point on the path, with the derivative of the coefficients by γ."""

    gamma: float
    beta: np.ndarray
    tangent: np.ndarray
    weights: Weights


def null_fit(family: Family, y: np.ndarray) -> tuple[np.ndarray, Weights]:
    """The coefficient of a unit-length intercept that stands alone, and the weights there."""
    level = family.to_link(np.mean(y, keepdims=True))
    return level * np.sqrt(len(y)), family.weights(y, np.repeat(level, len(y)))


def score_bounds(columns: Columns, null: Weights) -> np.ndarray:
    """The largest that each score could be at the start. Tolerances are multiples of this."""
    return columns.factors(null.information) * norm(null.score)


@dataclass(frozen=True, eq=False)
class Equations:
    """The active predictors come after the intercept, whose sign is zero.

    ``root`` is the lower Cholesky factor of their Gram matrix; only a linear path uses it.
    """

    family: Family
    y: np.ndarray
    columns: Columns
    signs: np.ndarray
    bounds: np.ndarray
    root: np.ndarray | None = None

    def at(self, gamma: float, beta: np.ndarray) -> Solution:
        """Add the tangent to coefficients that solve the equations."""
        weights, factors, scores = self._scores(beta)
        if self.root is None:
            tangent = -_solve(self._jacobian(weights, factors, scores), self.signs)
        else:
            # Aiming the scores as they are at zero keeps rounding errors from adding up.
            aim = scores / gamma if gamma > 0 else self.signs
            tangent = -lapack.dpotrs(self.root, aim / factors, lower=True)[0]
        return Solution(gamma, beta, tangent, weights)

    def step(self, start: Solution, gamma: float, pinned: int | None = None) -> Solution | None:
        """Predict along the tangent and correct by Newton's method. None if that is too far.

        With ``pinned``, that coefficient is held at zero and γ is solved for in its place, which
        lands exactly on the knot where its predictor enters or leaves.
        """
        guess = start.beta + (gamma - start.gamma) * start.tangent
        beta, previous = guess.copy(), np.inf
        if pinned is not None:
            beta[pinned] = 0
        for _ in range(_NEWTON_STEPS):
            weights, factors, scores = self._scores(beta)
            excess = scores - gamma * self.signs
            error = np.abs(excess / self.bounds).max()
            if error <= _SOLVED or previous / 4 < error <= _STAGNANT:
                break
            if not error < 2 * previous:
                return None
            jacobian, previous = self._jacobian(weights, factors, scores), error
            if pinned is not None:
                jacobian[:, pinned] = self.signs
            change = _solve(jacobian, excess)
            if pinned is not None:
                gamma, change[pinned] = gamma + change[pinned], 0
            beta += change
        else:
            return None
        # A large correction may have jumped to another branch of solutions.
        straight = start.beta + (gamma - start.gamma) * start.tangent
        moves = np.array([beta - straight, beta - start.beta]) @ self.columns.unit
        correction, length = np.sqrt(moves**2 @ weights.curvature)
        if correction > _BEND * length and start.gamma - gamma > 1e-7 * start.gamma:
            return None
        return Solution(gamma, beta, np.empty(0), weights)

    def descend(self, start: Solution, gamma: float) -> Solution:
        """The solution at a γ that the path is known to reach with these predictors."""
        reach = start.gamma - gamma
        while start.gamma > gamma:
            end = self.step(start, max(gamma, start.gamma - reach))
            if end is None and reach < 1e-15 * start.gamma:
                raise ArithmeticError(f"The path is singular near gamma={gamma:g}; use a knot.")
            if end is not None:
                start = self.at(end.gamma, end.beta)
            reach *= 0.5 if end is None else 1.5
        return start

    def _scores(self, beta: np.ndarray) -> tuple[Weights, np.ndarray, np.ndarray]:
        weights = self.family.weights(self.y, beta @ self.columns.unit)
        factors = self.columns.factors(weights.information)
        return weights, factors, factors * (self.columns.unit @ weights.score)

    def _jacobian(self, weights: Weights, factors: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Minus the derivative of the scores by the coefficients. It is not symmetric."""
        assert self.columns.squares is not None
        rows = self.columns.squares * weights.drift
        rows *= (scores * factors / 2)[:, None]
        rows += self.columns.unit * weights.curvature
        return factors[:, None] * (rows @ self.columns.unit.T)


def _solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    *_, solution, singular = lapack.dgesv(matrix, right)
    return np.full(len(right), np.nan) if singular else solution

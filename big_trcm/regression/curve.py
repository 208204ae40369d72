"""A finished path, with all that it takes to solve for the fit between its knots."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse

from big_trcm.regression.columns import Columns, Convention
from big_trcm.regression.equations import Equations, null_fit, score_bounds
from big_trcm.regression.families import Family
from big_trcm.regression.tracing import Trace


@dataclass(frozen=True, eq=False)
class Curve:
    """The knots of a path, over the intercept and the predictors that were ever active.

    ``beta`` is (knots, 1 + predictors), for unit-length columns. ``signs`` marks the active ones
    on the way to each knot. Without training ``values``, it is straight between them.
    """

    gamma: np.ndarray
    beta: np.ndarray
    signs: np.ndarray
    numbers: np.ndarray
    mean: np.ndarray
    norm: np.ndarray
    origin: float
    center: bool
    values: np.ndarray | None

    @classmethod
    def of(cls, trace: Trace) -> Self:
        points, convention = trace.points, trace.course.convention
        later = [point.step for point in points[1:]] + [-1]
        knots = [point for point, step in zip(points, later, strict=True) if point.step != step]
        numbers = np.array([-1, *sorted(trace.used)])
        beta = np.zeros((len(knots), len(numbers)))
        signs = np.zeros(beta.shape, np.int8)
        for row, knot in enumerate(knots):
            at = np.searchsorted(numbers, knot.numbers)
            beta[row, at], signs[row, at] = knot.beta, knot.signs
        # A predictor that leaves in a tie gets there only to rounding.
        beta[:-1, 1:] *= signs[1:, 1:] != 0
        values = trace.values_used()[:, trace.samples]
        columns = Columns.of(values, convention).with_intercept()
        return cls(
            np.array([knot.gamma for knot in knots]),
            beta,
            signs,
            numbers[1:],
            columns.mean,
            columns.norm,
            trace.origin,
            convention.center,
            None if convention.linear else values,
        )

    def in_data_units(self, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Intercepts, and coefficients of the predictors as they were given."""
        coefficients = beta / self.norm
        intercept = self.origin + coefficients[..., 0] - coefficients @ self.mean
        return intercept, coefficients[..., 1:]

    def sparse(self, n_predictors: int) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """The intercepts and coefficients at the knots, among all the predictors."""
        intercept, coefficients = self.in_data_units(self.beta)
        rows, at = np.nonzero(coefficients)
        entries = coefficients[rows, at], (rows, self.numbers[at])
        return intercept, scipy.sparse.csr_array(entries, shape=(len(self.gamma), n_predictors))

    def solve(self, family: Family, y: np.ndarray, gammas: Iterable[float]) -> Iterator[np.ndarray]:
        """Yield ``beta`` at each γ. Beyond either end it is that end's."""
        if self.values is not None:
            columns = Columns.of(self.values, Convention(self.center, True, False)).with_intercept()
            bounds = score_bounds(columns, null_fit(family, y)[1])
        for gamma in gammas:
            below = min(int(np.searchsorted(-self.gamma, -gamma)), len(self.gamma) - 1)
            if below == 0 or gamma <= self.gamma[below]:
                yield self.beta[below]
                continue
            top, bottom = self.gamma[below - 1 : below + 1]
            start, end = self.beta[below - 1 : below + 1]
            if self.values is None:
                yield end + (gamma - bottom) / (top - bottom) * (start - end)
                continue
            active = np.append(0, np.flatnonzero(self.signs[below]))
            signs = self.signs[below, active].astype(float)
            equations = Equations(family, y, columns[active], signs, bounds[active])
            beta = np.zeros(len(start))
            with np.errstate(all="ignore"):
                beta[active] = equations.descend(equations.at(top, start[active]), gamma).beta
            # After a tie a predictor can be active, yet stay at zero but for rounding.
            yield np.where(np.abs(beta) > 1e-12 * np.abs(beta[1:]).max(), beta, 0)

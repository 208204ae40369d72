"""The one path follower: predict, correct and pivot, over a pool of predictors in memory.

Every way for a stretch to end is a *gap* that closes: γ − r or γ + r for an inactive score r, and,
in a lasso, an active coefficient times its sign. Gaps are flat arrays, twice the pool.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from big_trcm.regression.columns import Columns, Convention
from big_trcm.regression.endings import Ending
from big_trcm.regression.equations import Equations, Solution, null_fit, score_bounds
from big_trcm.regression.families import Family, Weights
from big_trcm.regression.gaps import (
    Active,
    both_products,
    first_to_close,
    score_gaps,
    straight_knots,
)

#: Gaps below this share of a score's bound are closed.
TIE = 1e-11
# A unit vector this near the span of the active ones adds nothing that their Gram matrix can hold.
_DEPENDENT = 1e-6
_INSIDE = np.linspace(0, 1, 9)[1:-1, None]
_HERMITE = np.hstack(
    [
        (1 + 2 * _INSIDE) * (1 - _INSIDE) ** 2,
        _INSIDE**2 * (3 - 2 * _INSIDE),
        -_INSIDE * (1 - _INSIDE) ** 2,
        _INSIDE**2 * (1 - _INSIDE),
    ]
)


@dataclass(frozen=True, eq=False)
class Course:
    """Which path to follow, and how far."""

    family: Family
    convention: Convention
    lasso: bool
    gamma_min: float
    max_iter: float
    max_variables: float


@dataclass(frozen=True, eq=False)
class Point:
    """A solution, with the predictors of the stretch that led to it. The intercept is number -1."""

    gamma: float
    numbers: np.ndarray
    signs: np.ndarray
    beta: np.ndarray
    #: The number of that stretch. The last point of each is a knot.
    step: int


class _State(NamedTuple):
    solution: Solution
    gaps: np.ndarray  # flat, and infinite where nothing can happen
    rates: np.ndarray  # their derivatives by γ


class Follower:
    """Follows the path from ``start`` as if the pool held every predictor.

    ``numbers`` is sorted, and both it and ``pool`` begin with the intercept.
    """

    def __init__(
        self, course: Course, y: np.ndarray, pool: Columns, numbers: np.ndarray, start: Point
    ) -> None:
        self._course, self._y, self._pool, self._numbers = course, y, pool, numbers
        null = null_fit(course.family, y)[1]
        self._bounds = score_bounds(pool, null)
        self._tolerance = np.tile(TIE * self._bounds, 2)
        self._first_gamma = np.abs(pool.factors(null.information) * (pool.unit @ null.score)).max()
        # This gives a coefficient the units of its score, so that one tolerance serves both.
        self._stiffness = pool.factors(null.information) * null.curvature.mean()
        # How far a predictor in the span of the active ones may pass γ without ending the path.
        self._slack = np.zeros(len(numbers))
        self._step, self._reach = start.step, start.gamma / 4
        members = np.searchsorted(numbers, start.numbers)
        self._activate(members, start.signs, self._factorize(members))
        self._state = self._measure(start.gamma, start.beta)

    def advance(self) -> tuple[Point, Weights] | Ending:
        """Move to the next knot, or toward it on a curved path; or say why the path ends."""
        course, (gamma, *_) = self._course, self._state.solution
        if gamma <= course.gamma_min:
            return Ending.COMPLETE if gamma == 0 else Ending.GAMMA_MIN
        if self._is_separated():
            return Ending.SEPARATION
        before, tried = self._signature(), set()
        while True:
            distance, event = self._next_event()
            if distance > 1e-11 * gamma and self._state.gaps[event] > self._tolerance[event]:
                break
            if distance == np.inf:
                break
            if (ending := self._pivot(event)) is not None:
                return ending
            if (attempt := (self._signature(), event)) in tried:
                return Ending.TURNS_BACK
            tried.add(attempt)
        if self._signature() != before:
            if self._step >= course.max_iter:
                return Ending.MAX_ITER
            self._step += 1
        end = self._move(distance, event)
        if end is None:
            return Ending.TURNS_BACK
        self._state = end
        gamma, beta, _, weights = end.solution
        return self._point(gamma, self._members, self._signs, beta), weights

    def run(self, most: int, floor: float) -> list[tuple[Point, Weights]]:
        """What so many calls of `advance` would give down to ``floor``, while all is plain."""
        course, (gamma, beta, _, weights) = self._course, self._state.solution
        # Each knot takes room for two vectors of samples, and the budget allows for the pool's.
        most = int(min(most, course.max_iter - self._step, len(self._numbers) - 1))
        if not course.family.is_linear or most < 1 or self._slack.any():
            return []
        distance, event = self._next_event()
        if distance:
            return []
        pool, k, n = self._pool, len(self._members), len(self._y)
        members, signs, beta = (np.pad(a, (0, most)) for a in (self._members, self._signs, beta))
        rows = np.pad(self._equations.columns.unit, [(0, most), (0, 0)])
        root = np.pad(np.ascontiguousarray(self._root), (0, most))
        active = Active(members, signs, beta, rows, root)
        parts = [np.empty((most, k + most), part.dtype) for part in active[:3]]
        knots = (np.empty(most), np.empty(most, int), *parts, np.zeros((most, n)))
        limits = course.lasso, course.gamma_min, floor, int(min(n, course.max_variables + 1))
        watched = pool.unit, pool.gain, self._stiffness, self._tolerance, self._slack
        count = straight_knots(watched, self._y, active, (k, gamma, event), limits, knots)
        reached = []
        for gamma, k, *parts, residuals in zip(*(part[:count] for part in knots), strict=True):
            members, signs, beta = (part[:k] for part in parts)
            self._step += 1
            point = self._point(gamma, members, signs, beta)
            reached.append((point, Weights(residuals, *weights[1:])))
        if reached:
            self._activate(members, signs, self._factorize(members))
            self._state = self._measure(gamma, beta)
        return reached

    def _point(
        self, gamma: float, members: np.ndarray, signs: np.ndarray, beta: np.ndarray
    ) -> Point:
        idle = np.abs(beta) * self._stiffness[members] <= 1e-3 * self._tolerance[members]
        return Point(gamma, self._numbers[members], signs, np.where(idle, 0, beta), self._step)

    def _next_event(self) -> tuple[float, int]:
        """How far γ falls, along the tangent, until a gap closes; and which one that is."""
        solution, gaps, rates = self._state
        return first_to_close(gaps, rates, self._tolerance, solution.gamma - self._course.gamma_min)

    def _pivot(self, event: int) -> Ending | None:
        """Let the predictor of a closed gap leave or enter, or set it aside if it adds nothing."""
        side, position = divmod(event, len(self._numbers))
        (gamma, beta, *_), members = self._state.solution, self._members
        if position in members:
            stay = members != position
            self._slack[:] = 0
            self._activate(members[stay], self._signs[stay], self._factorize(members[stay]))
            self._state = self._measure(gamma, beta[stay])
            return None
        if self._slack[position]:
            return Ending.SATURATED if len(members) == len(self._y) else Ending.COLLINEAR
        active, new = self._equations.columns.unit, self._pool.unit[position]
        row = lapack.dtrtrs(self._root, active @ new, lower=True)[0]
        fitted = lapack.dtrtrs(self._root, row, lower=True, trans=1)[0] @ active
        distance = float(np.linalg.norm(new - fitted))
        if distance < _DEPENDENT or len(members) == len(self._y):
            self._slack[position] = (min(distance, _DEPENDENT) + 1e-9) * self._bounds[position]
            self._state.gaps[position :: len(self._numbers)] += self._slack[position]
            return None
        if len(members) > self._course.max_variables:
            return Ending.MAX_VARIABLES
        root = np.zeros((len(members) + 1,) * 2, order="F")
        root[:-1, :-1], root[-1, :-1], root[-1, -1] = self._root, row, distance
        self._activate(np.append(members, position), np.append(self._signs, 1 - 2 * side), root)
        self._state = self._measure(gamma, np.append(beta, 0))
        return None

    def _move(self, distance: float, event: int) -> _State | None:
        start, gamma_min = self._state.solution, self._course.gamma_min
        if self._course.family.is_linear:
            gamma = max(start.gamma - distance, gamma_min)
            beta = start.beta + (gamma - start.gamma) * start.tangent
            if gamma > gamma_min:
                beta[self._members == event % len(self._numbers)] = 0
            weights = self._course.family.weights(self._y, beta @ self._equations.columns.unit)
            _, gaps, rates = self._state  # These move in step; the next pivot measures afresh.
            end = Solution(gamma, beta, start.tangent, weights)
            return _State(end, gaps + (gamma - start.gamma) * rates, rates)
        while self._reach > 1e-10 * start.gamma:
            length = min(distance, self._reach, start.gamma - gamma_min)
            if reached := self._try(length, event if length == distance else None):
                self._reach = max(self._reach, 1.5 * length)
                return reached
            self._reach = length / 2
        return None

    def _try(self, length: float, event: int | None) -> _State | None:
        """A step along a curved path, cut short at the first gap that closes on the way."""
        start, gamma_min = self._state, self._course.gamma_min
        top, floor = start.solution.gamma, np.minimum(start.gaps, 0) - self._tolerance
        gamma = gamma_min if length == top - gamma_min else top - length
        lowest = max(gamma_min, top - 2 * self._reach)
        for _ in range(4):
            end = self._land(gamma, event)
            if end is None and event is not None:
                end = self._land(gamma, None)  # The gap may only have seemed to close.
            if end is None or not lowest <= end.solution.gamma < top:
                return None
            lowest = end.solution.gamma
            passed = np.flatnonzero(end.gaps < floor)
            if not len(passed):
                return None if self._dips(end, floor) else end
            shares = start.gaps[passed] / (start.gaps[passed] - end.gaps[passed])
            gamma, event = top - shares.min() * (top - lowest), passed[shares.argmin()]
            if start.gaps[event] <= self._tolerance[event]:
                return None
        return None

    def _land(self, gamma: float, event: int | None) -> _State | None:
        """The solution at γ, or at the knot near it where the gap ``event`` closes."""
        start, equations, pinned = self._state.solution, self._equations, None
        if event is not None:
            side, position = divmod(event, len(self._numbers))
            members = self._members
            if position not in members:
                members = np.append(members, position)
                sign = (1 - 2 * side) * (1 + self._slack[position] / gamma)
                equations = self._equations_of(members, np.append(self._signs, sign))
                beta, tangent = np.append(start.beta, 0), np.append(start.tangent, 0)
                start = start._replace(beta=beta, tangent=tangent)
            pinned = int(np.argmax(members == position))
        end = equations.step(start, gamma, pinned)
        if end is None:
            return None
        state = self._measure(end.gamma, end.beta[: len(self._members)])
        return state if np.isfinite(state.rates).all() else None

    def _dips(self, end: _State, floor: np.ndarray) -> bool:
        """Whether, on the cubic through both ends, a gap closes and opens again within a step."""
        start = self._state
        length = start.solution.gamma - end.solution.gamma
        ends = np.array([start.gaps, end.gaps, length * start.rates, length * end.rates])
        return bool((_HERMITE @ ends < 10 * floor).any())

    def _measure(self, gamma: float, beta: np.ndarray) -> _State:
        pool, members = self._pool, self._members
        solution = self._equations.at(gamma, beta)
        weights, motion = solution.weights, solution.tangent @ self._equations.columns.unit
        factors = pool.factors(weights.information)
        scores, slopes = both_products(
            pool.unit, weights.score, -weights.curvature * motion, factors
        )
        if pool.squares is not None:
            slopes -= scores * factors * factors / 2 * (pool.squares @ (weights.drift * motion))
        gaps, rates = score_gaps(gamma, scores, slopes, self._slack, members)
        if self._course.lasso:
            toward_zero = (self._signs * self._stiffness[members])[1:]
            gaps[members[1:]] = toward_zero * beta[1:]
            rates[members[1:]] = toward_zero * solution.tangent[1:]
        return _State(solution, gaps, rates)

    def _is_separated(self) -> bool:
        """Whether γ has all but vanished while the fit still runs off, like its logarithm."""
        gamma, _, tangent, _ = self._state.solution
        if self._course.family.has_dispersion or gamma > 1e-4 * self._first_gamma:
            return False
        speed = np.abs(gamma * tangent @ self._equations.columns.unit)
        certain = self._state.solution.weights.information < 1e-6
        return bool((speed[certain] > 0.5).any())

    def _activate(self, members: np.ndarray, signs: np.ndarray, root: np.ndarray) -> None:
        self._members, self._signs, self._root = members, signs, root
        linear = self._course.family.is_linear
        self._equations = self._equations_of(members, signs, root if linear else None)

    def _equations_of(
        self, members: np.ndarray, signs: np.ndarray, root: np.ndarray | None = None
    ) -> Equations:
        columns, bounds = self._pool[members], self._bounds[members]
        return Equations(self._course.family, self._y, columns, signs, bounds, root)

    def _factorize(self, members: np.ndarray) -> np.ndarray:
        active = self._pool.unit[members]
        root, failed = lapack.dpotrf(active @ active.T, lower=True)
        return np.transpose(np.linalg.qr(active.T, mode="r")) if failed else root

    def _signature(self) -> bytes:
        return np.sort(self._members * self._signs).tobytes()

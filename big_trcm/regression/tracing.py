"""Exact paths from few passes: follow ahead on a pool of candidates, then check every predictor.

The part of a path before the first breach is exact, and is kept. The part after it is thrown away,
but it resembles the true path, so the scores along it tell which predictors to watch next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
from scipy.linalg import norm

from big_trcm.engine.memory import MemoryBudgetError
from big_trcm.engine.sweeps import Sweeper
from big_trcm.regression.columns import Columns
from big_trcm.regression.endings import Ending
from big_trcm.regression.equations import null_fit
from big_trcm.regression.families import Weights
from big_trcm.regression.following import TIE, Course, Follower, Point
from big_trcm.regression.scoring import Probe
from big_trcm.regression.screening import Candidates, screen

_MOST_CANDIDATES, _FEWEST_CANDIDATES = 768, 4
# The first pool is chosen from a single point, so its path is trusted least far.
_FIRST_HORIZON, _LONGEST_HORIZON = 56, 256
# A run updates the scores step by step, and they are measured afresh after it.
_LONGEST_RUN = 48
# Watching this many values costs a linear path less than the steps that a pool would throw away.
_FEW_CELLS = 2**19
# A pool's values, in three forms and while they are being replaced.
_BYTES_PER_CELL = 48


@dataclass(frozen=True)
class Room:
    """How many predictors of each kind one path may hold."""

    n_candidates: int
    n_held: int

    @classmethod
    def within(cls, budget: int, shape: tuple[int, int], n_paths: int) -> "Room":
        n_predictors, n_samples = shape
        each = 2 * _BYTES_PER_CELL * n_samples * n_paths
        if budget < (needed := each * min(n_predictors, 4 * _FEWEST_CANDIDATES)):
            raise MemoryBudgetError(
                f"Holding even a few predictors of {n_samples:,} samples needs about "
                f"{needed / 1e6:,.1f} MB, but the budget is {budget / 1e6:,.1f} MB. "
                "Raise memory=."
            )
        n_held = budget // each
        return cls(min(_MOST_CANDIDATES, max(n_held // 3, _FEWEST_CANDIDATES)), n_held)


class Trace:
    """One path, on all samples or on a fold's. ``points`` is the part known to be exact."""

    def __init__(
        self, course: Course, y: np.ndarray, samples: np.ndarray | slice, room: Room
    ) -> None:
        self.course, self.samples, self._room = course, samples, room
        self._n_samples = len(y)
        # Taking out the mean first spares the residuals of a response with a large offset.
        self.origin = float(y[samples].mean()) if course.family.is_linear else 0.0
        self.y = y[samples] - self.origin
        beta, self._null = null_fit(course.family, self.y)
        self.points = [Point(np.inf, np.array([-1]), np.zeros(1, int), beta, 0)]
        self.ending: Ending | None = None
        #: The values, on every sample, of each predictor that has been active.
        self.used: dict[int, np.ndarray] = {}
        self._pool: dict[int, np.ndarray] = {}
        self._ahead: list[tuple[Point, Weights]] = [(self.points[0], self._null)]
        self._ending_ahead: Ending | None = None
        self._horizon = _FIRST_HORIZON

    @property
    def gamma_ahead(self) -> float:
        return self._ahead[-1][0].gamma if self._ahead else self.points[-1].gamma

    @property
    def is_unchecked(self) -> bool:
        return bool(self._ahead)

    def widen(self, n_candidates: int) -> None:
        """Watch this many candidates, if there is room."""
        if 3 * n_candidates <= self._room.n_held:
            self._room = replace(self._room, n_candidates=n_candidates)

    def begin(self, found: Candidates) -> float:
        """Take the first candidates, and return the γ at which the path starts."""
        self._pool, self._ahead = dict(zip(found.numbers.tolist(), found.values, strict=True)), []
        columns = self._columns()[0][1:]
        cosines = np.abs(columns.unit @ self._null.score)
        gamma = float((cosines * columns.factors(self._null.information)).max())
        if cosines.max() <= 10 * TIE * norm(self._null.score):
            gamma, self.ending = 0.0, Ending.NO_SIGNAL
        self.points = [replace(self.points[0], gamma=gamma)]
        return gamma

    def look_ahead(self, floor: float, *, sees_all: bool) -> None:
        """Follow the pool's path for a while, or until it has passed ``floor``."""
        if self.ending or self.points[-1].gamma < floor:
            return
        follower = Follower(self.course, self.y, *self._columns(), self.points[-1])
        self._ending_ahead = None
        horizon = min(self._horizon, self._room.n_held // 2)
        while (sees_all or len(self._ahead) < horizon) and self.gamma_ahead >= floor:
            reached = follower.advance()
            if isinstance(reached, Ending):
                self._ending_ahead = reached
                break
            self._ahead.append(reached)
            most = _LONGEST_RUN if sees_all else min(_LONGEST_RUN, horizon - len(self._ahead))
            self._ahead += follower.run(most, floor)
            if sees_all:
                self._accept(len(self._ahead))
        if not self._ahead:
            self.ending = self._ending_ahead

    def probe(self) -> Probe:
        """The question for the next pass."""
        points, weights = zip(*self._ahead, strict=True)
        linear = self.course.family.is_linear
        spread = [norm(each.score) / np.sqrt(each.information.mean()) for each in weights]
        size = norm(self._null.score) / np.sqrt(self._null.information.mean())
        return Probe(
            self.samples,
            self.course.convention,
            np.array([point.gamma for point in points]),
            np.array([each.score for each in weights]),
            np.array([each.information for each in weights[: 1 if linear else None]]),
            np.maximum(spread, 1e-6 * size),
            TIE * size,
            np.array(list(self._pool), int),
            self._room.n_candidates,
        )

    def learn(self, found: Candidates) -> None:
        """Keep the points before the first breach, and renew the pool."""
        breach = found.first_breach
        n_exact = len(self._ahead) if breach is None else breach
        likely = np.concatenate([self.points[-1].numbers, *(p.numbers for p, _ in self._ahead)])
        self._accept(n_exact)
        self._ahead = []
        self._horizon = min(max(2 * _FIRST_HORIZON, 4 * n_exact), _LONGEST_HORIZON)
        if n_exact:  # Otherwise the pool only grows, so that the same breach cannot return.
            self._pool = {number: self._pool[number] for number in np.unique(likely)[1:].tolist()}
        self._pool.update(zip(found.numbers.tolist(), map(np.copy, found.values), strict=True))
        if breach is None:
            self.ending = self._ending_ahead
        if not self.ending and len(self.used) > self._room.n_held:
            self.ending = Ending.MEMORY

    def values_used(self) -> np.ndarray:
        """The predictors that have been active, in order, as (predictors, all samples)."""
        values = [self.used[number] for number in sorted(self.used)]
        return np.array(values).reshape(len(values), self._n_samples)

    def _accept(self, count: int) -> None:
        for point, _ in self._ahead[:count]:
            self.points.append(point)
            for number in set(point.numbers[1:].tolist()) - self.used.keys():
                self.used[number] = self._pool[number].copy()
        del self._ahead[:count]

    def _columns(self) -> tuple[Columns, np.ndarray]:
        numbers = sorted(self._pool)
        values = np.array([self._pool[number][self.samples] for number in numbers])
        return Columns.of(values, self.course.convention).with_intercept(), np.array([-1, *numbers])


def trace_paths(
    source: Sweeper,
    traces: Sequence[Trace],
    shrinkage: Sequence[float],
    gamma_min: Callable[[float], float],
    refuse: Callable[[int], NoReturn],
) -> None:
    """Complete the first trace, and take the others as far, all in the same passes.

    γ on the first matches ``shrinkage`` times γ on each. ``gamma_min`` maps the first γ to the
    last. ``refuse`` is called with a predictor that has a gap.
    """
    main, (n_predictors, n_samples) = traces[0], source.tiles.shape
    if main.course.family.is_linear and n_predictors * n_samples <= _FEW_CELLS:
        for trace in traces:
            trace.widen(n_predictors)
    findings = screen(source, [trace.probe() for trace in traces])
    if findings.unusable is not None:
        refuse(findings.unusable)
    sees_all = all(len(found.numbers) == n_predictors for found in findings.candidates)
    with np.errstate(all="ignore"):  # The follower rejects steps that overflow.
        first, *_ = map(Trace.begin, traces, findings.candidates)
        last = gamma_min(first)
        for trace, factor in zip(traces, shrinkage, strict=True):
            trace.course = replace(trace.course, gamma_min=factor * last)
        while True:
            for trace, factor in zip(traces, shrinkage, strict=True):
                floor = -np.inf if trace is main else factor * main.gamma_ahead
                trace.look_ahead(floor, sees_all=sees_all)
            unchecked = [trace for trace in traces if trace.is_unchecked]
            if not unchecked:
                return
            findings = screen(source, [trace.probe() for trace in unchecked])
            for trace, found in zip(unchecked, findings.candidates, strict=True):
                trace.learn(found)

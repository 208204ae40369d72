"""Choosing a model and its settings on the held-out cells of a sample.

The marginal model comes first, with independent or autoregressive rows. Models that estimate each
row's ties then start from its fill, and are refined round by round while the held-out error falls.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.covariance.factor import factor_from_data, largest_rank
from big_trcm.covariance.l2 import penalty_for_floor
from big_trcm.covariance.positions import adjacent_correlation
from big_trcm.engine.passes import Engine
from big_trcm.models import patchwise
from big_trcm.models.factors import FEW_PARAMETERS, Settings
from big_trcm.models.patch_steps import anomalies
from big_trcm.models.patchwise import State
from big_trcm.models.request import Request
from big_trcm.models.validation import Validation

#: The solver's tolerance in every round but the last, as the next round moves the fill anyway.
ROUND_RTOL = 0.05
USUAL_NEIGHBORS = 12

_FIRST_FLOOR = 0.1
_FIRM_FLOOR = 0.3
_FIRST_RIDGE = 0.2
_STEPS = {"penalty": 6.0, "ridge": 4.0, "n_neighbors": 2.0, "damping": 5.0, "rank": 1.4}
LIMITS = {
    "penalty": (1e-14, 1e8),
    "ridge": (1e-3, 100.0),
    "n_neighbors": (6, 24),
    "damping": (0.01, 30.0),
    "rank": (1, 128),
}
_IN_TURN = ("damping", "penalty", "ridge", "n_neighbors")
_MOST_ITERATIONS = 60
_MOST_ROUNDS = 12
# Smaller relative gains than these do not pay for another iteration, or another round.
_LEAST_GAIN = 1e-3
_LEAST_ROUND_GAIN = 5e-3


@dataclass(frozen=True, eq=False)
class Trial:
    """A state, its standardized held-out error, and the rounds since the marginal fill."""

    settings: Settings
    state: State
    error: float
    rounds: tuple[Settings, ...] = ()
    #: The marginal model's way here: each setting that it passed through, and for how many steps.
    legs: tuple[tuple[Settings, int], ...] = ()
    #: The held-out error in the data's units, after each step that led here.
    curve: tuple[float, ...] = ()

    @property
    def n_iter(self) -> int:
        return sum(count for _, count in self.legs)

    def beats(self, other: "Trial", gain: float) -> bool:
        return self.error < (1 - gain) * other.error - 1e-6


class Search:
    """Tries settings on one sample, two at a time."""

    def __init__(self, engine: Engine, sample: Validation, request: Request) -> None:
        self.engine, self.sample, self.request = engine, sample, request
        self.patches = sample.patches
        #: The settings of every step taken. Threads may append at the same time.
        self.steps: list[Settings] = []
        most = largest_rank(*sorted([self.patches.n_rows[0], self.patches.n_columns]))
        self.limits = LIMITS | {"rank": (1, min(most, LIMITS["rank"][1]))}

    def marginal(self) -> Trial:
        """The best model with few parameters between its rows."""
        request, n_rows = self.request, self.patches.n_rows[0]
        first = Settings(
            ("identity", request.columns[0]),
            request.penalty or penalty_for_floor(_FIRST_FLOOR, n_rows),
            request.ridge or _FIRST_RIDGE,
            request.n_neighbors or USUAL_NEIGHBORS,
            request.rank or self._first_rank(),
        )
        names = [name for name in request.rows if name in FEW_PARAMETERS] or ["diagonal"]
        start = Trial(first, patchwise.begin(self.patches), math.inf)
        trials = self._each(self._settle, start, [_with_rows(first, name) for name in names])
        best = min(trials, key=lambda trial: trial.error)
        for name in request.tunable(best.settings):
            # A fill remembers the rank that made it, so each rank starts from nothing.
            afresh = name == "rank"
            run = (lambda _, tried: self._settle(start, tried)) if afresh else self._settle
            best = self._line_search(run, best, name)
        return best

    def correlated(self, marginal: Trial) -> Trial | None:
        """The best model with correlated rows, if one was asked for or beats ``marginal``."""
        state = patchwise.begin(self.patches, marginal.state.shared)
        start = self._trial(marginal.settings, self._fill(state, marginal.settings))
        trials = [
            self._refine(start, _with_rows(marginal.settings, name))
            for name in self.request.rows
            if name not in FEW_PARAMETERS
        ]
        if not trials:
            return None
        best = min(trials, key=lambda trial: trial.error)
        forced = len(trials) == len(self.request.rows)
        return best if forced or self.sample.clearly_better(best.state, start.state) else None

    def _first_rank(self) -> int:
        if "factor" not in (*self.request.rows, *self.request.columns):
            return 1
        start = patchwise.begin(self.patches)
        piece = self.patches.pieces(start.shared, start.patches)[0].load()
        lines = min(piece.completed(), piece.completed().T, key=len)
        chosen = factor_from_data(lines, rtol=1e-3).loadings.shape[1]
        return min(chosen, int(self.limits["rank"][1]))

    def _refine(self, start: Trial, settings: Settings) -> Trial:
        """Add rounds while they pay, each with a search over one thing more."""
        # The marginal model's penalty may lie on a plateau, far below what suits this one.
        firm = self.request.penalty or penalty_for_floor(_FIRM_FLOOR, self.patches.n_rows[0])
        penalties = {settings.penalty, max(firm, settings.penalty)}
        openings = [replace(settings, penalty=penalty) for penalty in sorted(penalties)]
        if settings.structures[0] == "neighbors":
            start = self._from_positions(start, openings[-1])

        best = self._tuned_round(start, openings, "ridge")
        for name in itertools.islice(itertools.cycle(_IN_TURN), _MOST_ROUNDS - 1):
            settings = best.settings
            columns = self.request.columns if name == "damping" else settings.structures[1:]
            openings = [replace(settings, structures=(settings.structures[0], c)) for c in columns]
            trial = self._tuned_round(best, openings, name)
            if not trial.beats(best, _LEAST_ROUND_GAIN):
                break
            best = trial
        return best

    def _tuned_round(self, start: Trial, openings: list[Settings], name: str) -> Trial:
        best = min(self._each(self._round, start, openings), key=lambda trial: trial.error)
        tunable = self.request.tunable(best.settings)
        # A model without the setting whose turn it is searches its main one instead.
        for setting in [name] if name in tunable else tunable[:1]:
            best = self._line_search(lambda _, tried: self._round(start, tried), best, setting)
        return best

    def _from_positions(self, start: Trial, settings: Settings) -> Trial:
        """Start from interpolation between nearby rows, where that leads to a better round.

        It is never the last round, even if it scores best: it owes that to a solver that stops
        early, and solved in full it can be far worse than the next.
        """
        patch, positions = np.asarray(self.patches.handles[0]), self.patches.positions[0]
        if adjacent_correlation(positions, anomalies(patch, start.state.shared.mean)) < 0.3:
            return start
        interpolated = self._round(start, replace(settings, by_position=True))
        return interpolated if interpolated.beats(start, _LEAST_GAIN) else start

    def _settle(self, start: Trial, settings: Settings) -> Trial:
        """Iterate until the held-out error has not fallen for a while.

        The last state counts, not the best: an early dip would hide a penalty that is too weak.
        """
        share_missing = self.patches.share_missing
        patience = 1 + int(4 * share_missing)
        best, trial, state, idle = None, start, start.state, 0
        for turn in range(_MOST_ITERATIONS):
            push = patchwise.momentum(turn, share_missing)
            state = patchwise.estimate(self.engine, self.patches, state, settings, push)
            state = self._fill(state, settings)
            trial = self._trial(settings, state, trial.curve)
            if best is None or trial.beats(best, _LEAST_GAIN):
                best, idle = trial, 0
            elif (idle := idle + 1) >= patience:
                break
        return replace(trial, legs=(*start.legs, (settings, turn + 1)))

    def _round(self, start: Trial, settings: Settings) -> Trial:
        state = patchwise.estimate(self.engine, self.patches, start.state, settings)
        trial = self._trial(settings, self._fill(state, settings), start.curve)
        return replace(trial, rounds=(*start.rounds, settings))

    def _fill(self, state: State, settings: Settings) -> State:
        self.steps.append(settings)
        return patchwise.fill(self.engine, self.patches, state, settings, ROUND_RTOL)

    def _trial(self, settings: Settings, state: State, before: tuple[float, ...] = ()) -> Trial:
        curve = (*before, self.sample.rmse(state))
        return Trial(settings, state, self.sample.error(state), curve=curve)

    def _line_search(
        self, run: Callable[[Trial, Settings], Trial], best: Trial, name: str
    ) -> Trial:
        """Step one setting both ways, then on in the direction that helped."""
        low, high = self.limits[name]

        def steps(*powers: int) -> list[Trial]:
            value = getattr(best.settings, name)
            values = [type(value)(value * _STEPS[name] ** power) for power in powers]
            if name == "rank":  # Small ranks step by one.
                steps = zip(values, powers, strict=True)
                values = [(max if power > 0 else min)(v, value + power) for v, power in steps]
            tried = [replace(best.settings, **{name: v}) for v in values if low <= v <= high]
            return self._each(run, best, tried)

        first = min(steps(-1, 1), key=lambda trial: trial.error, default=best)
        direction = 1 if getattr(first.settings, name) > getattr(best.settings, name) else -1
        # A weak penalty sits on a plateau, which a threshold on the gain would never leave.
        gain = 0 if (name, direction) == ("penalty", 1) else _LEAST_GAIN
        if not first.beats(best, gain):
            return best
        best = first
        while further := steps(direction, 2 * direction):
            for trial in further:
                if not trial.beats(best, gain):
                    return best
                best = trial
        return best

    def _each(
        self, run: Callable[[Trial, Settings], Trial], start: Trial, tried: Sequence[Settings]
    ) -> list[Trial]:
        shape = self.patches.n_rows[0], self.patches.n_columns
        peak_bytes = self.request.peak_bytes(*shape, self.patches.share_missing)
        tasks = [(start, settings) for settings in tried]
        return list(self.engine.map(run, tasks, label="choosing a model", peak_bytes=peak_bytes))


def _with_rows(settings: Settings, structure: str) -> Settings:
    return replace(settings, structures=(structure, settings.structures[1]))

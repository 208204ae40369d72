"""Choosing a penalty on the held-out cells of a window of the matrix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.conditioning.gaps import solve_gaps
from big_trcm.conditioning.moments import draw_gaps
from big_trcm.data.holdout import hold_out
from big_trcm.engine.blocks import take_cells
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Covariance
from big_trcm.linalg.sparse_operators import SparsePrecision
from big_trcm.models.likelihood.flipflop import Parameters
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.structures import POWERS, Structure

_MOST_CELLS = 2**19
_MOST_ROWS = 8192
_MOST_COLUMNS = 512
_MOST_IN_A_GRAPH = 256
_N_STRETCHES = 4
_LEAST_GAIN = 1e-3
_MOST_STEPS = 8
_FEW_ENTRIES = 4096
_CELLS_DRAWN = 4000
_MOST_DRAWS = 64
# A few held-out cells may be predicted well by luck.
_FEWEST_TO_NARROW = 30

#: Fits the window with these structures, starting from another fit if there is one.
Fitter = Callable[[tuple[Structure, ...], Parameters | None], Parameters]


@dataclass(frozen=True, eq=False)
class Trial:
    """Structures with their penalty for the whole matrix, and how they did on the window."""

    structures: tuple[Structure, ...]
    found: Parameters
    #: The held-out cells' values, less their fills.
    misses: np.ndarray
    #: Each penalty that was tried, with its misses.
    tried: tuple[tuple[float, np.ndarray], ...] = ()

    @property
    def error(self) -> float:
        return float(np.sqrt(np.mean(self.misses**2))) if len(self.misses) else math.nan


@dataclass(frozen=True, eq=False)
class Window:
    """Some ``lines`` of each axis. The cells ``held`` are among the gaps of ``values``."""

    values: np.ndarray
    held: np.ndarray
    truth: np.ndarray
    lines: tuple[np.ndarray, np.ndarray]
    whole_shape: tuple[int, ...]

    @classmethod
    def of(
        cls, engine: Engine, problem: Problem, structures: Sequence[Structure], seed: int
    ) -> "Window":
        """A few stretches of consecutive lines, so that ordered data keeps its neighbors."""
        in_graph = [each.name == "l1" for each in structures]
        columns = _stretches(problem.shape[1], _MOST_IN_A_GRAPH if in_graph[1] else _MOST_COLUMNS)
        most_rows = (
            _MOST_IN_A_GRAPH if in_graph[0] else min(_MOST_CELLS // len(columns), _MOST_ROWS)
        )
        rows = _stretches(problem.shape[0], most_rows)
        values = take_cells(engine, problem.blocks, rows, columns)
        seen = ~np.isnan(values)
        live = seen.any(axis=1), seen.any(axis=0)
        values = values[np.ix_(*live)]
        if min(values.shape) < 2:
            raise ValueError(
                "Too few cells are observed to choose a penalty on a part of the matrix. For data "
                "this sparse, use `read_ratings` and `fit_trcm`."
            )
        held = hold_out(np.isnan(values), seed)
        lines = rows[live[0]], columns[live[1]]
        return cls(np.where(held, np.nan, values), held, values[held], lines, problem.shape)

    def filled(self, found: Parameters) -> np.ndarray:
        mean, gaps = sum(found.mean), np.flatnonzero(np.isnan(self.values))
        residuals = np.ascontiguousarray(np.nan_to_num(self.values - mean))
        if len(gaps):
            solution = solve_gaps(residuals, gaps, found.factors, rtol=1e-3, max_iter=500)
            residuals.ravel()[gaps] = solution.value
        return residuals + mean

    def calibration(self, trial: Trial, factors: Sequence[Covariance], seed: int) -> float:
        """The multiple of the whole matrix's covariance, with these ``factors``, that makes its
        draws as wide as the trial's errors."""
        n_held = len(trial.misses)
        if not n_held:
            return 1.0
        gaps, rng = np.flatnonzero(np.isnan(self.values)), np.random.default_rng([seed, 5])
        own, n_draws = trial.found.factors, min(math.ceil(_CELLS_DRAWN / n_held), _MOST_DRAWS)
        draws = draw_gaps(np.zeros(self.values.shape), gaps, own, rng, n_draws, rtol=1e-4).value
        claimed = np.mean(draws[:, self.held.take(gaps)] ** 2)
        multiple = trial.error**2 / claimed * _lone_variance(own) / _lone_variance(factors)
        return float(multiple if n_held >= _FEWEST_TO_NARROW and multiple else max(multiple, 1))

    def choose(self, fit: Fitter, structures: Sequence[Structure], penalty: float | None) -> Trial:
        """Walk a line of penalties for as long as the error falls, unless one is given."""
        shrink = _noise(structures, self.values.shape) / _noise(structures, self.whole_shape)
        own_unit = _unit(structures, self.values.shape)
        whole_unit = _unit(structures, self.whole_shape) / shrink
        tried: list[tuple[float, np.ndarray]] = []

        def attempt(strength: float, start: Parameters | None) -> Trial:
            found = fit(self._cut(_with_penalty(structures, strength * own_unit)), start)
            misses = self.truth - self.filled(found)[self.held]
            whole = penalty or strength * whole_unit
            tried.append((whole, misses))
            return Trial(_with_penalty(structures, whole), found, misses)

        if penalty is not None:
            return attempt(penalty / whole_unit, None)
        strength, step = (0.3, 1.6) if any(s.name == "l1" for s in structures) else (0.1, 4.0)
        best = attempt(strength, None)
        # A warm start gains from its further sweeps whichever way it goes, so both ways are tried.
        ways = {factor: attempt(strength * factor, best.found) for factor in (1 / step, step)}
        factor = min(ways, key=lambda way: ways[way].error)
        trial = ways[factor]
        for n_steps in range(1, _MOST_STEPS + 1):
            if not trial.error < (1 - _LEAST_GAIN) * best.error:
                break
            best = trial
            if n_steps == _MOST_STEPS or (factor < 1 and _is_saturated(best.found.factors)):
                break
            trial = attempt(strength * factor ** (n_steps + 1), best.found)
        return replace(best, tried=tuple(tried))

    def _cut(self, structures: tuple[Structure, ...]) -> tuple[Structure, ...]:
        """The structures of the window's lines: an autoregression restarts at every jump."""
        cut = []
        for each, lines in zip(structures, self.lines, strict=True):
            starts = np.diff(lines) > 1
            if each.runs is not None:
                starts |= each.runs[lines[1:]] != each.runs[lines[:-1]]
            cut.append(replace(each, runs=np.r_[0, np.cumsum(starts)]))
        return tuple(cut)


def _is_saturated(factors: Sequence[Covariance]) -> bool:
    """Whether a graph's lines have a neighbor for every other sample. Past that it learns its own
    fills, and each step down in the penalty doubles the time."""
    n_cells = math.prod(factor.size for factor in factors)
    return any(
        isinstance(factor, SparsePrecision)
        and factor.precision.nnz > max(n_cells / 2, _FEW_ENTRIES)
        for factor in factors
    )


def _lone_variance(factors: Sequence[Covariance]) -> float:
    """The average variance of a cell given all the others."""
    return math.prod(float(np.mean(1 / factor.precision_diagonal())) for factor in factors)


def _stretches(size: int, most: int) -> np.ndarray:
    if size <= most:
        return np.arange(size)
    length = most // _N_STRETCHES
    starts = ((np.arange(_N_STRETCHES) + 0.5) * size / _N_STRETCHES - length / 2).astype(int)
    return (starts[:, None] + np.arange(length)).ravel()


def _with_penalty(structures: Sequence[Structure], penalty: float) -> tuple[Structure, ...]:
    return tuple(replace(each, penalty=float(penalty)) for each in structures)


def _penalized(structures: Sequence[Structure], shape: Sequence[int]) -> np.ndarray:
    """Rows of the power, the size and the number of samples, with a column for each penalty."""
    sides = zip(structures, shape, shape[::-1], strict=True)
    return np.array([(POWERS[s.name], *counts) for s, *counts in sides if s.name in POWERS]).T


def _unit(structures: Sequence[Structure], shape: Sequence[int]) -> float:
    """The penalty that would by itself give each cell unit variance."""
    powers, _, n_samples = _penalized(structures, shape)
    return float(np.exp(np.average(np.log(n_samples / (2 * powers)), weights=1 / powers)))


def _noise(structures: Sequence[Structure], shape: Sequence[int]) -> float:
    """How the penalty that offsets sampling error grows with the shape."""
    powers, sizes, n_samples = _penalized(structures, shape)
    if (powers == 1).any():
        return float(np.sqrt(np.log(sizes) / n_samples)[powers == 1].max())
    return float((sizes / n_samples).max())

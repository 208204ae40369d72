"""The flip-flop: maximizing over one axis' covariance at a time, for any number of axes.

With gaps it is multi-cycle ECM: an E step comes before each axis.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.conditioning.moments import MOST_EXACT
from big_trcm.conditioning.transforming import apply_along_rows
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.handles import load
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.operators import Covariance, Identity, times
from big_trcm.linalg.roots import whitening
from big_trcm.models.change import relative_change
from big_trcm.models.likelihood.expectation import EStep, Expected, fits_in_memory, gathered
from big_trcm.models.likelihood.lines import Lines
from big_trcm.models.likelihood.means import MeanModel, Terms
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.structures import POWERS, Structure

# With draws in the E step, the change stops falling at their noise.
_SWEEPS_AT_NOISE = 3


@dataclass(frozen=True, eq=False)
class Parameters:
    """A mean and a factor for each axis, in the problem's units, and how they were reached."""

    mean: Terms
    factors: tuple[Covariance, ...]
    #: Whether a factor was too large to be estimated exactly.
    approximate: bool = False
    #: Whether the last E steps needed no draws.
    exact_gaps: bool = True
    n_iter: int = 0
    #: The relative change that was left, if the fit stopped short of the tolerance.
    shortfall: float | None = None


@dataclass(frozen=True, eq=False)
class _Progress:
    """All that one sweep leaves for the next."""

    state: Parameters
    rng: np.random.Generator
    finished: bool = False
    #: The least change so far, and the sweeps since then.
    lowest: float = math.inf
    idle: int = 0
    #: The last fill, from which an E step in memory starts.
    guess: np.ndarray | None = None

    def after(self, state: Parameters, is_final: bool, rtol: float, max_iter: int) -> "_Progress":
        change = 0.0 if is_final else relative_change(self.state.factors, state.factors)
        idle, n_iter = 0 if change < self.lowest else self.idle + 1, self.state.n_iter + 1
        noisy = state.approximate or not state.exact_gaps
        settled = change <= rtol or (noisy and idle >= _SWEEPS_AT_NOISE)
        state = replace(state, n_iter=n_iter, shortfall=None if settled else change)
        finished = bool(settled or n_iter == max_iter)
        return _Progress(state, self.rng, finished, min(change, self.lowest), idle)


def flipflop(
    engine: Engine,
    problem: Problem,
    structures: Sequence[Structure],
    mean_model: MeanModel,
    *,
    rtol: float,
    max_iter: int,
    seed: int,
    start: Parameters | None = None,
    most_exact: int = MOST_EXACT,
) -> Parameters:
    """Sweep the axes until the factors change by less than ``rtol``.

    Complete data gets one sweep if an estimate is final.
    The E step turns to draws when more than ``most_exact`` gaps depend on each other.
    """
    start = start or Parameters((), tuple(map(Identity, problem.shape)))
    start = replace(start, factors=balanced(start.factors, structures), n_iter=0)
    # NumPy's and SciPy's BLAS take turns here, and their idle threads spin against each other.
    with serial_blas(), engine.stages.stage("sweeping the axes", (_Progress, Parameters)) as stage:
        done = stage.restore(_Progress(start, np.random.default_rng([seed, 4])))
        if done.finished:
            return done.state
        if in_memory := fits_in_memory(problem, structures):
            problem, engine = gathered(engine, problem), engine.on_driver()
        e_step = EStep(engine, problem, structures, rtol / 10, most_exact, done.rng)
        expected = None if done.guess is None else Expected(Problem.in_memory(done.guess))
        while not done.finished:
            state, expected, final = _sweep(e_step, mean_model, done.state, expected, rtol, seed)
            done = done.after(state, final and not problem.n_gaps, rtol, max_iter)
            if in_memory and expected and not done.finished:
                done = replace(done, guess=load(expected.problem.blocks.handles[0]))
            stage.keep(done, last=done.finished)
    return done.state


def balanced(
    factors: Sequence[Covariance], structures: Sequence[Structure]
) -> tuple[Covariance, ...]:
    """Share the scale among the penalized factors so that the penalties are least.

    The Kronecker product stays as it is, so this never lowers the objective.
    """
    axes = [axis for axis, each in enumerate(structures) if each.name in POWERS]
    if len(axes) < 2:
        return tuple(factors)
    powers = np.array([POWERS[structures[axis].name] for axis in axes])
    logs = np.log(powers * [structures[axis].cost(factors[axis]) for axis in axes])
    steps = dict(zip(axes, (logs - np.average(logs, weights=1 / powers)) / powers, strict=True))
    return tuple(
        times(factor, np.exp(steps[axis])) if axis in steps else factor
        for axis, factor in enumerate(factors)
    )


def _sweep(
    e_step: EStep,
    mean_model: MeanModel,
    state: Parameters,
    expected: Expected | None,
    rtol: float,
    seed: int,
) -> tuple[Parameters, Expected | None, bool]:
    """The new parameters, the last E step, and whether an estimate was final."""
    engine, structures = e_step.engine, e_step.structures
    mean, factors = state.mean, list(state.factors)
    approximate, exact, final = False, True, False
    penalized = any(each.name in POWERS for each in structures)
    axes = [axis for axis, each in enumerate(structures) if each.name != "identity"]
    white: RowBlocks | None = None
    for axis in axes:
        before, expected = expected, e_step(mean, factors, axis, expected)
        if axis == axes[0] or expected is not before:
            mean, white = mean_model.fit(engine, expected.problem.blocks, factors), None
        blocks = expected.problem.residuals(mean)
        if axis:
            blocks = white = white or apply_along_rows(engine, blocks, whitening(factors[0]))
        lines = Lines(engine, blocks, factors, axis, expected.correction, expected.spread)
        estimate = structures[axis].estimate(lines, factors[axis], rtol, seed)
        factors[axis] = factor = estimate.factor
        approximate, exact = approximate or estimate.approximate, exact and expected.exact
        final = final or estimate.final
        # A free factor beside a penalized one would take all the scale, and void the penalty.
        if penalized and structures[axis].name not in POWERS:
            factors[axis] = times(factor, np.exp(-factor.log_determinant() / factor.size))
    return Parameters(mean, balanced(factors, structures), approximate, exact), expected, final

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
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Covariance, Identity
from big_trcm.linalg.roots import whitening
from big_trcm.models.change import relative_change
from big_trcm.models.likelihood.expectation import (
    Expected,
    expect_axis,
    expect_by_draw,
    expect_rows,
    gathered,
    has_corrections,
    has_independent_rows,
)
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

    An approximate "l1" factor gets one sweep, as more would not bring it to a maximum.
    The E step turns to draws when more than ``most_exact`` gaps depend on each other.
    """
    if has_corrections(problem, structures):
        problem, engine = gathered(engine, problem), engine.on_driver()
    start = start or Parameters((), tuple(map(Identity, problem.shape)))
    state, expected = replace(start, factors=balanced(start.factors, structures)), None
    lowest, idle = math.inf, 0
    for n_iter in range(1, max_iter + 1):
        before = state.factors
        state, expected = _sweep(
            engine, problem, structures, mean_model, state, expected, rtol, seed, most_exact
        )
        if state.approximate and not problem.n_gaps and "l2" not in {s.name for s in structures}:
            return replace(state, n_iter=n_iter)
        change = relative_change(before, state.factors)
        lowest, idle = min(change, lowest), 0 if change < lowest else idle + 1
        noisy = state.approximate or not state.exact_gaps
        if change <= rtol or (noisy and idle >= _SWEEPS_AT_NOISE):
            return replace(state, n_iter=n_iter)
    return replace(state, n_iter=max_iter, shortfall=change)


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


def times(factor: Covariance, multiple: float) -> Covariance:
    return factor.scaled(np.full(factor.size, np.sqrt(multiple)))


def _sweep(
    engine: Engine,
    problem: Problem,
    structures: Sequence[Structure],
    mean_model: MeanModel,
    state: Parameters,
    expected: Expected | None,
    rtol: float,
    seed: int,
    most_exact: int,
) -> tuple[Parameters, Expected | None]:
    mean, factors, approximate = state.mean, list(state.factors), False
    penalized = any(each.name in POWERS for each in structures)
    in_memory, solver_rtol = has_corrections(problem, structures), rtol / 10
    by_rows = has_independent_rows(problem, structures)
    axes = [axis for axis, each in enumerate(structures) if each.name != "identity"]
    white: RowBlocks | None = None
    for axis in axes:
        if by_rows:
            expected = expect_rows(engine, problem, mean, factors[1])
        elif in_memory:
            expected = expect_axis(
                problem, mean, factors, axis, expected, solver_rtol, seed, most_exact
            )
        elif axis == axes[0] and problem.n_gaps:
            expected = expect_by_draw(engine, problem, mean, factors, solver_rtol, seed)
        expected = expected or Expected(problem)
        if in_memory or axis == axes[0]:
            mean, white = mean_model.fit(engine, expected.problem.blocks, factors), None
        blocks = expected.problem.residuals(mean)
        if axis:
            blocks = white = white or apply_along_rows(engine, blocks, whitening(factors[0]))
        lines = Lines(engine, blocks, factors, axis, expected.correction)
        estimate = structures[axis].estimate(lines, factors[axis], rtol, seed)
        factors[axis], approximate = estimate.factor, approximate or estimate.approximate
        # A free factor beside a penalized one would take all the scale, and void the penalty.
        if penalized and structures[axis].name not in POWERS:
            size = factors[axis].size
            factors[axis] = times(factors[axis], np.exp(-factors[axis].log_determinant() / size))
    exact = expected is None or expected.exact
    return Parameters(mean, balanced(factors, structures), approximate, exact), expected

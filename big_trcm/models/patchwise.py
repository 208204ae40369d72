"""The flip-flop: estimating each axis' covariance in turn, and the gaps, for any number of axes.

The first axis is cut into patches, each with a covariance of its own between its rows. The other
axes' covariances are shared, and come from moments summed over the patches. Every step is a pass.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from big_trcm.engine.handles import Handle, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.operators import Covariance, Identity
from big_trcm.models.change import relative_change
from big_trcm.models.factors import INDEPENDENT, Settings, factor_from_moments
from big_trcm.models.patch_steps import Local, Shared, Sums, estimate_patch, fill_patch

T = TypeVar("T")

_CELL_BYTES = 24
_GAP_BYTES = 48
_SQUARE_BYTES = 64


@dataclass(frozen=True, eq=False)
class Patches:
    """Standardized float32 blocks of shape (rows, cells of the other axes), NaN in the gaps."""

    handles: Sequence[Handle]
    positions: Sequence[Any]
    n_rows: Sequence[int]
    other_shape: tuple[int, ...]
    n_gaps: int
    #: What a unit row mean adds to each cell of a row, once standardized.
    level: np.ndarray
    seed: int
    #: Whether to fit a mean to each cell of a row.
    has_mean: bool = True

    @property
    def share_missing(self) -> float:
        return self.n_gaps / (sum(self.n_rows) * len(self.level))


@dataclass(frozen=True, eq=False)
class State:
    """The parameters and fills so far."""

    shared: Shared
    patches: Sequence[Local]
    shelf: Shelf
    #: The conditional covariance of the gaps, summed over rows, if it is known exactly.
    uncertainty: np.ndarray | None = None
    #: The last moments of the second axis, and the multiple of the factors that fits the data.
    moments: np.ndarray | float = 0.0
    variance: float = 1.0
    solver: Solution | None = None


def peak_bytes(
    n_rows: int, other_shape: Sequence[int], structures: Sequence[str], share_missing: float
) -> int:
    """What a step needs for one patch."""
    width = math.prod(other_shape)
    sides = [
        size
        for size, name in zip(other_shape, structures[1:], strict=True)
        if name not in INDEPENDENT
    ]
    if structures[0] == "l2":
        sides.append(min(n_rows, width))
    local = {"neighbors": 2048 * n_rows, "l2": 32 * n_rows * width}.get(structures[0], 0)
    cells = int((_CELL_BYTES + _GAP_BYTES * share_missing) * n_rows * width)
    return cells + _SQUARE_BYTES * sum(side**2 for side in sides) + local


def begin(patches: Patches, shared: Shared | None = None) -> State:
    """The state before any step: these shared parameters or none, and independent rows."""
    factors = tuple(Identity(size) for size in patches.other_shape)
    shared = shared or Shared(np.zeros(len(patches.level)), factors)
    return State(shared, [Local(Identity(n_rows)) for n_rows in patches.n_rows], Shelf())


def without_factors(state: State) -> State:
    """The state less what `estimate` replaces."""
    local = [Local(Identity(each.factor.size), values=each.values) for each in state.patches]
    return replace(state, patches=local)


def estimate(
    engine: Engine, patches: Patches, state: State, settings: Settings, push: float = 0.0
) -> State:
    """Update the means and every factor, in one pass for each shared axis.

    ``push`` extrapolates the moments of a matrix, as EM is slow when most cells are missing.
    """
    for axis in range(1, len(patches.other_shape) + 1):
        context = (
            state.shared,
            patches.level,
            settings,
            axis,
            len(patches.n_rows) > 1,
            patches.seed,
        )
        tasks = [
            (handle, local.values, None if axis == 1 else local, positions, *context)
            for handle, local, positions in zip(
                patches.handles, state.patches, patches.positions, strict=True
            )
        ]
        sums = _sum_over(engine, estimate_patch, tasks, "estimating covariances", patches, settings)
        if not patches.has_mean:
            sums = replace(sums, mean_shift=0 * sums.mean_shift)
        state = _updated(state, sums, settings, axis, push)
    return state


def fill(
    engine: Engine,
    patches: Patches,
    state: State,
    settings: Settings,
    rtol: float,
    *,
    with_uncertainty: bool = True,
) -> State:
    """Replace the gaps by their conditional means, in one pass."""
    if not patches.n_gaps:
        return state
    shelf = engine.shelf(4 * patches.n_gaps) if len(patches.handles) > 1 else Shelf()
    tasks = [
        (
            handle,
            local.values,
            replace(local, values=None),
            state.shared,
            patches.level,
            rtol,
            with_uncertainty,
            shelf,
        )
        for handle, local in zip(patches.handles, state.patches, strict=True)
    ]
    fills = _sum_over(engine, fill_patch, tasks, "filling gaps", patches, settings)
    solver = Solution.joined(fills.solutions)
    kept = [
        replace(old, values=values) for old, values in zip(state.patches, solver.value, strict=True)
    ]
    return replace(state, patches=kept, shelf=shelf, uncertainty=fills.uncertainty, solver=solver)


def converge(
    engine: Engine, patches: Patches, state: State, settings: Settings, rtol: float, max_iter: int
) -> tuple[State, int, float]:
    """Alternate the two steps until the parameters settle. Also returns the number of
    iterations and the last relative change."""
    n_iter, change, since_restart = 0, math.inf, 0
    while change > rtol and n_iter < max_iter:
        n_iter += 1
        before, previous = state.shared.factors, change
        push = momentum(since_restart, patches.share_missing)
        state = fill(
            engine, patches, estimate(engine, patches, state, settings, push), settings, rtol
        )
        change = relative_change(before, state.shared.factors)
        since_restart = 0 if change > 1.5 * previous else since_restart + 1
    return state, n_iter, change


def momentum(turn: int, share_missing: float) -> float:
    """Nesterov's schedule, capped lower where EM is fast anyway."""
    return min(turn / (turn + 3), share_missing**0.5 * 0.95)


def _sum_over(
    engine: Engine,
    kernel: Callable[..., T],
    tasks: list[tuple[Any, ...]],
    label: str,
    patches: Patches,
    settings: Settings,
) -> T:
    needed = peak_bytes(
        max(patches.n_rows), patches.other_shape, settings.structures, patches.share_missing
    )
    return engine.reduce(kernel, tasks, operator.add, label=label, peak_bytes=needed)


def _updated(state: State, sums: Sums, settings: Settings, axis: int, push: float) -> State:
    """The state with a new mean, new patch factors, and a new factor for this axis."""
    factors = list(state.shared.factors)
    n_cells = len(state.shared.mean) * sum(local.factor.size for local in state.patches)
    n_samples = n_cells // factors[axis - 1].size

    # Fills vary less than data, so their conditional covariance is added to the squares.
    independent = settings.structures[0] in INDEPENDENT
    if state.uncertainty is not None and independent and sums.squares.ndim == 2:
        uncertainty = state.uncertainty
    else:
        uncertainty = _least_uncertainty(sums, factors[axis - 1], n_cells, independent)
    moments = (sums.squares + uncertainty) / n_samples
    variance = _typical_variance(moments) if settings.has_free_scale else 1.0
    moments /= variance

    target = (
        moments + push * (moments - state.moments)
        if push and len(factors) == 1 and settings.structures[1] == "l2"
        else moments
    )
    factors[axis - 1] = factor_from_moments(target, n_samples, settings.structures[axis], settings)
    shared = Shared(state.shared.mean + sums.mean_shift / sums.mean_weight, tuple(factors))
    local = [
        replace(new, values=old.values)
        for new, old in zip(sums.patches, state.patches, strict=True)
    ]
    return replace(state, shared=shared, patches=local, moments=moments, variance=variance)


def _least_uncertainty(
    sums: Sums, factor: Covariance, n_cells: int, independent: bool
) -> np.ndarray:
    """The variance of each gap given all other cells: a cheap lower bound."""
    precisions = factor.precision_diagonal()
    if sums.squares.ndim == 1:
        return sums.n_gaps / precisions
    # Correlated rows are not whitened to quite unit variance, so measure what is left.
    energy = 1.0 if independent else np.trace(factor.solve(sums.squares)) / n_cells
    return np.diag(energy * sums.n_gaps / precisions)


def _typical_variance(moments: np.ndarray) -> float:
    """The mean variance, less the part that row means explain."""
    whole = moments.mean() if moments.ndim == 1 else np.diag(moments).mean()
    common = 0.0 if moments.ndim == 1 else moments.mean()
    return float(max(whole - common, 1e-3 * whole, 1e-10))

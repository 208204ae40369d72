"""The flip-flop: estimating the rows' and the columns' covariance in turn, and the gaps.

The rows are cut into patches, each with a covariance of its own unless they share an
autoregression. The columns' comes from moments summed over the patches. Every step is a pass.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from big_trcm.covariance.autoregressive import Autoregression
from big_trcm.engine.handles import Shelf
from big_trcm.engine.passes import Engine
from big_trcm.engine.stages import UNKEPT, Stage
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.operators import Covariance, Identity
from big_trcm.models.change import relative_change
from big_trcm.models.factors import FEW_PARAMETERS, INDEPENDENT, Settings, factor_from_moments
from big_trcm.models.patch_steps import Sums, estimate_patch, fill_patch, row_lags
from big_trcm.models.pieces import Local, Patches, Shared
from big_trcm.models.timeline import FIRST_GUESS

T = TypeVar("T")

_CELL_BYTES = 24
_GAP_BYTES = 48
_SQUARE_BYTES = 64


@dataclass(frozen=True, eq=False)
class State:
    """The parameters and fills so far."""

    shared: Shared
    patches: Sequence[Local]
    shelf: Shelf
    #: The conditional covariance of the gaps, summed over rows, if it is known exactly.
    uncertainty: np.ndarray | None = None
    #: The last moments of the columns, and the multiple of the factors that fits the data.
    moments: np.ndarray | float = 0.0
    variance: float = 1.0
    solver: Solution | None = None


@dataclass(frozen=True, eq=False)
class Progress:
    """A state after ``n_iter`` iterations, the last of which moved it by ``change``."""

    state: State
    n_iter: int = 0
    change: float = math.inf
    since_restart: int = 0


#: What a checkpoint rebuilds them from.
STATE_TYPES = (Progress, State, Shared, Local, Autoregression, Solution)


def peak_bytes(n_rows: int, n_columns: int, structures: Sequence[str], share_missing: float) -> int:
    """What a step needs for one patch."""
    rows, columns = structures
    n_cells = n_rows * n_columns
    squares = n_columns**2 * (columns not in FEW_PARAMETERS)
    squares += min(n_rows, n_columns) ** 2 * (rows == "l2")
    of_rows = {
        "neighbors": 2048 * n_rows,
        "l2": 32 * n_cells,
        "factor": 8 * n_cells + 4096 * n_rows,
        "autoregressive": 48 * n_cells + 4096 * n_rows,
    }
    of_columns = 24 * n_cells + 4096 * n_columns if columns == "autoregressive" else 0
    cells = int((_CELL_BYTES + _GAP_BYTES * share_missing) * n_cells)
    return cells + _SQUARE_BYTES * squares + of_rows.get(rows, 0) + of_columns


def begin(patches: Patches, shared: Shared | None = None) -> State:
    """The state before any step: these shared parameters or none, and no patch's own."""
    if shared is None:
        rows, columns = patches.frame.rows, patches.frame.columns
        factor = FIRST_GUESS.operator(columns.depths) if columns else Identity(patches.n_columns)
        shared = Shared(np.zeros(patches.n_columns), factor, FIRST_GUESS if rows else None)
    state = State(shared, [Local(Identity(n_rows)) for n_rows in patches.n_rows], Shelf())
    return _with_bridged_means(patches, state)


def without_factors(state: State) -> State:
    """The state less what `estimate` replaces."""
    local = [Local(Identity(each.factor.size), values=each.values) for each in state.patches]
    return replace(state, patches=local)


def estimate(
    engine: Engine, patches: Patches, state: State, settings: Settings, push: float = 0.0
) -> State:
    """Update the means and both factors, in one pass; or two, if the rows are ordered.

    ``push`` extrapolates the moments, as EM is slow when most cells are missing.
    """
    label = "estimating covariances"
    if (timeline := patches.frame.rows) is not None:
        tasks: list[Any] = [
            (each, settings, timeline.empty.any())
            for each in patches.pieces(state.shared, state.patches)
        ]
        process = timeline.fit(_sum_over(engine, row_lags, tasks, label, patches, settings))
        state = replace(state, shared=replace(state.shared, process=process))
    pieces = patches.pieces(state.shared, state.patches)
    tasks = [
        (piece, positions, settings, len(pieces) > 1)
        for piece, positions in zip(pieces, patches.positions, strict=True)
    ]
    sums = _sum_over(engine, estimate_patch, tasks, label, patches, settings)
    return _with_bridged_means(patches, _updated(patches, state, sums, settings, push))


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
    pieces = patches.overlapping(state.shared, state.patches)
    tasks = [(piece, rtol, with_uncertainty, shelf) for piece in pieces]
    fills = _sum_over(engine, fill_patch, tasks, "filling gaps", patches, settings)
    solver = Solution.joined(fills.solutions)
    kept = [
        replace(old, values=values) for old, values in zip(state.patches, solver.value, strict=True)
    ]
    return replace(state, patches=kept, shelf=shelf, uncertainty=fills.uncertainty, solver=solver)


def converge(
    engine: Engine,
    patches: Patches,
    done: Progress,
    settings: Settings,
    rtol: float,
    max_iter: int,
    stage: Stage = UNKEPT,
) -> Progress:
    """Alternate the two steps until the parameters settle."""
    while done.change > rtol and done.n_iter < max_iter:
        push = momentum(done.since_restart, patches.share_missing)
        state = estimate(engine, patches, done.state, settings, push)
        state = fill(engine, patches, state, settings, rtol)
        change = relative_change(_shared_factors(done.state.shared), _shared_factors(state.shared))
        since_restart = 0 if change > 1.5 * done.change else done.since_restart + 1
        done = Progress(state, done.n_iter + 1, change, since_restart)
        stage.keep(done, last=change <= rtol or done.n_iter == max_iter)
    return done


def iterate(
    engine: Engine, patches: Patches, state: State, settings: Settings, rtol: float, count: int
) -> State:
    """Alternate the two steps this many times."""
    for turn in range(count):
        state = estimate(engine, patches, state, settings, momentum(turn, patches.share_missing))
        state = fill(engine, patches, state, settings, rtol)
    return state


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
        max(patches.n_rows), patches.n_columns, settings.structures, patches.share_missing
    )
    return engine.reduce(kernel, tasks, operator.add, label=label, peak_bytes=needed)


def _shared_factors(shared: Shared) -> list[Covariance]:
    """Those that tell whether the fit has settled: a stretch of an autoregression stands for it."""
    return [shared.factor, *([shared.process.operator(np.arange(128))] if shared.process else [])]


def _updated(patches: Patches, state: State, sums: Sums, settings: Settings, push: float) -> State:
    """The state with a new mean, new patch factors, and a new factor for the columns."""
    if (timeline := patches.frame.columns) is not None:
        process = timeline.fit(sums.squares)
        moments, variance = state.moments, process.variance
        factor: Covariance = replace(process, variance=1.0).operator(timeline.depths)
    else:
        moments = (sums.squares + _uncertainty(state, sums, settings)) / sums.n_rows
        variance = _typical_variance(moments) if settings.has_free_scale else 1.0
        moments /= variance
        pushed = push and settings.structures[1] == "l2"
        target = moments + push * (moments - state.moments) if pushed else moments
        factor = factor_from_moments(target, sums.n_rows, settings, state.shared.factor)
    shift = 0 if patches.baseline is None else sums.mean_shift / sums.mean_weight
    shared = replace(state.shared, mean=state.shared.mean + shift, factor=factor)
    local = [
        replace(new, values=old.values)
        for new, old in zip(sums.patches, state.patches, strict=True)
    ]
    return replace(state, shared=shared, patches=local, moments=moments, variance=variance)


def _with_bridged_means(patches: Patches, state: State) -> State:
    """Give each empty time point a mean, from those of the others."""
    rows, columns, shared = patches.frame.rows, patches.frame.columns, state.shared
    if columns and patches.baseline is not None:
        whole = columns.bridge_means(patches.baseline + shared.mean, shared.factor)
        state = replace(state, shared=replace(shared, mean=whole - patches.baseline))
    if rows and shared.process and state.patches[0].row_means is not None:
        whole = np.concatenate([local.row_means for local in state.patches])
        whole = rows.bridge_means(whole, shared.process.operator(rows.depths))
        parts = zip(state.patches, np.split(whole, np.cumsum(patches.n_rows[:-1])), strict=True)
        state = replace(state, patches=[replace(old, row_means=part) for old, part in parts])
    return state


def _uncertainty(state: State, sums: Sums, settings: Settings) -> np.ndarray:
    """What to add to the squares, as fills vary less than data: their conditional covariance,
    or as a cheap lower bound, the variance of each gap given all other cells."""
    independent, factor = settings.structures[0] in INDEPENDENT, state.shared.factor
    if sums.squares.ndim == 1:
        return sums.n_gaps / factor.precision_diagonal()
    if independent and state.uncertainty is not None:
        return state.uncertainty
    # Correlated rows are not whitened to quite unit variance, so measure what is left.
    n_cells = sums.n_rows * factor.size
    energy = 1.0 if independent else np.trace(factor.solve(sums.squares)) / n_cells
    return np.diag(energy * sums.n_gaps / factor.precision_diagonal())


def _typical_variance(moments: np.ndarray) -> float:
    """The mean variance, less the part that row means explain."""
    whole = moments.mean() if moments.ndim == 1 else np.diag(moments).mean()
    common = 0.0 if moments.ndim == 1 else moments.mean()
    return float(max(whole - common, 1e-3 * whole, 1e-10))

"""Reading an array once, checking its slices, and bringing it to unit noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from big_trcm.data.inputs import Labelled
from big_trcm.data.survey import check_finite, check_observed
from big_trcm.engine.blocks import RowBlocks, cache, regroup, split_rows
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Identity
from big_trcm.models.array_normal.existence import CURE
from big_trcm.models.array_normal.means import CellRegression, mean_model
from big_trcm.models.array_normal.request import Request
from big_trcm.models.likelihood.means import Terms
from big_trcm.models.likelihood.problem import Problem, standardized, working_dtype

_CELL_BYTES = 32
_MOST_ROUNDS = 100
# Residuals this small beside the data's range are rounding errors.
_ROUNDING = 1e-14
_MOST_DIGITS = 150


@dataclass(frozen=True, eq=False)
class Prepared:
    """Axes are in the request's ``order``. The residuals from ``mean`` have unit variance."""

    problem: Problem
    mean: Terms
    #: The cells that no replicate has, if each cell has its own mean and there are such.
    unseen: np.ndarray | None


def prepare(engine: Engine, x: Labelled, request: Request, has_prior: bool) -> Prepared:
    order = request.order
    shape = tuple(x.shape[axis] for axis in order)
    blocks = row_blocks(engine, x.values, Layout(x.shape, order[:1], order[1:]), x.dtype)
    height = max(engine.plan.block_bytes // (8 * blocks.shape[1]), 1)
    if max(map(len, blocks.rows)) > height:
        blocks = regroup(engine, blocks, split_rows(np.arange(shape[0]), height))
    elif not (blocks.shelves or isinstance(x.values, np.ndarray)):
        blocks = cache(engine, blocks)
    counts, lowest, highest = _by_slice(engine, blocks, shape, _extent, [np.add, np.fmin, np.fmax])
    check_observed(counts[0])
    low, high = np.fmin.reduce(lowest[0]), np.fmax.reduce(highest[0])
    check_finite(max(-low, high))
    _check_filled(x, request, counts)

    # Working in units of the range keeps squares from overflowing or vanishing.
    origin = 0.0 if request.mean == "zero" else low / 2 + high / 2
    reach = max(high - origin, origin - low) or 1.0
    n_gaps = math.prod(shape) - int(counts[0].sum())
    problem = Problem(standardized(blocks, origin, reach), shape, n_gaps)
    mean, squares = _least_squares(engine, problem, request)
    noise = math.sqrt(squares[0].sum() / counts[0].sum())
    if low == high or noise <= _ROUNDING:
        raise ValueError(
            f"mean={request.mean!r} matches every observed cell, so there is no variance to model."
        )
    if not has_prior:
        flat = [
            (a == b) | (total <= count * _ROUNDING**2)
            for a, b, total, count in zip(lowest, highest, squares, counts, strict=True)
        ]
        _check_varying(x, request, flat)

    dtype = working_dtype(blocks)
    unit = reach * noise
    if abs(math.log10(unit)) > _MOST_DIGITS:
        raise ValueError(
            f"The data varies by about {unit:.0e}, and its variance cannot be held in a float. "
            "Change its units."
        )
    problem = Problem(standardized(blocks, origin, unit), shape, n_gaps, origin, unit, dtype)
    mean = tuple(term / noise for term in mean)
    return Prepared(problem, mean, _unseen(engine, problem, request))


def _least_squares(
    engine: Engine, problem: Problem, request: Request
) -> tuple[Terms, list[np.ndarray]]:
    """The mean of independent cells, by EM, and the sum of squares that it leaves in each slice."""
    model, blocks = mean_model(request, weighted=False), problem.blocks
    factors = [*map(Identity, problem.shape)]
    mean: Terms = ()
    before = math.inf
    for _ in range(_MOST_ROUNDS if problem.n_gaps else 1):
        means = [problem.mean(mean).rows(rows) for rows in blocks.rows]
        filled = blocks.deferred(_filled, means) if problem.n_gaps else blocks
        mean = model.fit(engine, filled, factors)
        (squares,) = _by_slice(engine, problem.residuals(mean), problem.shape, _squares, [np.add])
        if squares[0].sum() >= 0.999 * before:
            break
        before = squares[0].sum()
    return mean, squares


def _unseen(engine: Engine, problem: Problem, request: Request) -> np.ndarray | None:
    if not (problem.n_gaps and request.design):
        return None
    average = CellRegression(request.order.index(request.replicates), request.design.span[:, :1])
    observed = problem.blocks.deferred(np.isfinite)
    unseen = average.fit(engine, observed, [*map(Identity, problem.shape)])[0] == 0
    return unseen if unseen.any() else None


def _check_filled(x: Labelled, request: Request, counts: list[np.ndarray]) -> None:
    for axis, count in zip(request.order, counts, strict=True):
        shared = request.names[axis] in ("identity", "autoregressive")
        if not count.all() and (axis in request.mean_axes or not shared):
            raise ValueError(
                f"{_slices(x, axis, count == 0)} no data to tell a mean or a covariance. Drop such "
                "slices, as with DataArray.dropna(dim, how='all')."
            )


def _check_varying(x: Labelled, request: Request, flat: list[np.ndarray]) -> None:
    for axis, found in zip(request.order, flat, strict=True):
        if found.any() and request.names[axis] in ("full", "diagonal"):
            raise ValueError(
                f"{_slices(x, axis, found)} zero variance, so the likelihood has no maximum. "
                f"{CURE}. Or drop such slices."
            )


def _slices(x: Labelled, axis: int, chosen: np.ndarray) -> str:
    first, more = x.indexes[axis][chosen][:1].tolist()[0], chosen.sum() - 1
    verb = f"and {more:,} more have" if more else "has"
    return f"Along the axis {x.dims[axis]!r}, the slice {first!r} {verb}"


def _by_slice(
    engine: Engine,
    blocks: RowBlocks,
    shape: tuple[int, ...],
    cells: Callable[[np.ndarray], list[np.ndarray]],
    reductions: Sequence[np.ufunc],
) -> list[list[np.ndarray]]:
    """For each array that ``cells`` makes of the data, its reduction over each axis' slices."""
    shared = (shape[1:], cells, reductions)
    label = "checking the data"
    rows, found = zip(
        *blocks.map(engine, _margins, *shared, label=label, cell_bytes=_CELL_BYTES), strict=True
    )
    back = np.argsort(np.concatenate(rows))
    results = []
    for reduction, parts in zip(reductions, zip(*found, strict=True), strict=True):
        own, *others = zip(*parts, strict=True)
        joined = [np.concatenate(own)[back], *(reduction.reduce(each) for each in others)]
        results.append([margin.astype(float) for margin in joined])
    return results


def _margins(
    block: np.ndarray,
    shape: tuple[int, ...],
    cells: Callable[[np.ndarray], list[np.ndarray]],
    reductions: Sequence[np.ufunc],
) -> list[list[np.ndarray]]:
    results = []
    for values, reduction in zip(cells(block), reductions, strict=True):
        # Each axis is folded away once its margin is known, so the array shrinks as it goes.
        margins = []
        for size in (len(block), *shape):
            values = values.reshape(size, -1)
            margins.append(reduction.reduce(values, axis=1))
            values = reduction.reduce(values, axis=0) if size > 1 else values
        results.append(margins)
    return results


def _extent(block: np.ndarray) -> list[np.ndarray]:
    with np.errstate(invalid="ignore"):
        quiet = block + 0  # fmin and fmax skip only quiet NaNs.
    return [~np.isnan(quiet), quiet, quiet]


def _squares(block: np.ndarray) -> list[np.ndarray]:
    return [np.fmax(np.square(block), 0)]


def _filled(block: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(block), mean, block)

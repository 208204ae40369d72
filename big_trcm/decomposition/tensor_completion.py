"""Fixed-rank completion of an array with any number of axes.

Two steps alternate: improve the subspaces of the filled array by HOOI, and choose the gaps that
leave the least energy outside those subspaces. The gaps are never stored: each task computes its
own from the model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from big_trcm.data.labelled import working_dtype
from big_trcm.data.survey import check_finite, check_observed
from big_trcm.decomposition.hooi import ROUNDING, Fit, Search, check_not_zero
from big_trcm.decomposition.multilinear import (
    Bases,
    Model,
    energy,
    expand,
    project,
    project_all_but_one,
    safe_norm,
)
from big_trcm.decomposition.projections import Pieces, Projections, read_projections
from big_trcm.decomposition.truncation import feasible, lift, truncate
from big_trcm.engine.boxes import Boxes
from big_trcm.engine.passes import Engine
from big_trcm.engine.stages import Stage
from big_trcm.linalg.compiled import compiled
from big_trcm.linalg.conjugate_gradients import conjugate_gradients

# Gram matrices resolve the subspaces no finer than this, relative to the data.
_SMALLEST_STEP = 1e-9
# The gaps keep moving, so the steps within an iteration need not be exact.
_INNER_RTOL = 0.1
MOST_CORE_STEPS = 10
WARM_UP = (0.25, 0.5, 0.75)
COMPARING_BYTES = 24


@dataclass(frozen=True, eq=False)
class Census:
    """The observed cells: their number and sum in each slice of each axis, and their norm."""

    counts: list[np.ndarray]
    sums: list[np.ndarray]
    norm: float


def take_census(engine: Engine, boxes: Boxes) -> Census:
    """Read the boxes once. Refuses infinities, and data with nothing but gaps and zeros."""
    counts = [np.zeros(length, np.int64) for length in boxes.shape]
    sums, norm = [np.zeros(length) for length in boxes.shape], 0.0
    for position, found in boxes.map(engine, _census, label="checking the data", cell_bytes=17):
        norm = math.hypot(norm, found.norm)
        check_finite(norm)
        for axis, span in enumerate(boxes.cut(position)):
            counts[axis][span] += found.counts[axis]
            sums[axis][span] += found.sums[axis]
    check_observed(counts[0])
    check_not_zero(norm)
    return Census(counts, sums, norm)


def fit_gappy(
    engine: Engine,
    boxes: Boxes,
    census: Census,
    rank: Sequence[int],
    seed: int,
    rtol: float,
    max_iter: int,
    stage: Stage,
) -> Fit:
    """Minimize the error over the observed cells, starting with slice means in the gaps."""
    search = Search.random(boxes.shape, rank, seed)

    def read(fill: Model) -> Projections:
        shared = (_project_filled, fill.core, 1 / census.norm)
        seen = read_projections(
            engine, boxes, search.bases, search.sketches, *shared, along=[fill.factors]
        )
        assert seen is not None
        return seen

    def warm_up() -> Model:
        fill = _start(census)
        search.explore(read(fill))
        # Weak components fitted at once would describe the crude fill, and can stay stuck there.
        for share in WARM_UP:
            seen, lower = read(fill), feasible([math.ceil(share * count) for count in rank])
            fill = lift(truncate(seen.core, lower, _INNER_RTOL), search.bases)
            search.explore(seen)
        return fill

    search, fill, model, error, streak, first = stage.restore() or (
        search,
        (start := warm_up()),
        start,
        math.inf,
        0,
        1,
    )
    for n_iter in range(first, max_iter + 1):
        stage.keep((search, fill, model, error, streak, n_iter))
        bases, sketches, seen = search.bases, search.sketches, read(fill)
        inner = search.best_within(seen.core, _INNER_RTOL)
        gain = max(search.refine(seen, inner, 1.0) - ROUNDING, 0.0)
        # The gaps change before the next read, so move into the new bases now.
        known = _known_core(seen, bases, sketches, search.bases)
        inner, bases = search.best_within(known, _INNER_RTOL), search.bases
        new = expand(inner.core, inner.factors)
        step = new - model.within(bases)
        search.model = model = lift(inner, bases)
        # Refilling the gaps is a gradient step, so it gains from momentum until it overshoots.
        streak = streak + 1 if seen.norm < error and n_iter > 1 else 0
        error = seen.norm
        fill = Model(new + streak / (streak + 3) * step, bases)
        remaining = _share(energy(step) + gain, error)
        if remaining <= rtol or n_iter == max_iter:
            model, error, gain = fit_core(engine, boxes, model, census.norm)
            search.model, fill, streak = model, model, 0
            remaining = max(remaining, _share(gain, error))
            if remaining <= rtol:
                break
    return Fit(model, census.norm, error, remaining, n_iter)


def fit_core(
    engine: Engine, boxes: Boxes, model: Model, scale: float
) -> tuple[Model, float, float]:
    """Fit the core to the observed cells by least squares, which gives the best gaps for these
    factors. Returns the model, its error, and the energy gained."""

    def multiply(core: np.ndarray) -> np.ndarray:
        direction = Model(core.reshape(model.core.shape), model.factors)
        return -residual(engine, boxes, direction, math.inf)[1].ravel()

    error, gradient = residual(engine, boxes, model, scale)
    change = conjugate_gradients(
        multiply, gradient.ravel(), lambda core: core, rtol=_INNER_RTOL, max_iter=MOST_CORE_STEPS
    ).value.reshape(gradient.shape)
    gain = float(np.vdot(change, gradient))
    return Model(model.core + change, model.factors), math.sqrt(max(error**2 - gain, 0.0)), gain


def residual(engine: Engine, boxes: Boxes, model: Model, scale: float) -> tuple[float, np.ndarray]:
    """``data / scale - model`` on the observed cells: its norm, and its core in the factors."""
    results = boxes.map(
        engine,
        _project_residual,
        model.core,
        1 / scale,
        along=[model.factors],
        label="comparing",
        cell_bytes=COMPARING_BYTES,
        extra_bytes=2 * model.core.nbytes,
    )
    squares, core = 0.0, np.zeros(model.core.shape)
    for _, (box_squares, piece) in results:
        squares += box_squares
        core += piece
    return math.sqrt(squares), core


def _known_core(
    seen: Projections, bases: Sequence[np.ndarray], sketches: Bases, new: Sequence[np.ndarray]
) -> np.ndarray:
    """The core in new bases, as far as a read saw it: outside the old ones on one axis at most."""
    turns = [a.T @ b for a, b in zip(bases, new, strict=True)]
    inside = project(seen.core, turns)
    return inside + sum(
        project(lines, [*turns[:axis], new[axis], *turns[axis + 1 :]]) - inside
        for axis, lines in enumerate(seen.lines)
        if sketches[axis] is None
    )


def _share(gain: float, error: float) -> float:
    return max(gain - _SMALLEST_STEP**2, 0.0) / (2 * error**2 + _SMALLEST_STEP**2)


def _start(census: Census) -> Model:
    """Each slice's mean, along the axis where they differ most. Empty slices get zero, and so stay
    out of the factors.

    Where one variable is far larger than the others, the overall mean would put outliers in the
    gaps, which the fit then keeps.
    """
    counts, sums = census.counts, [each / census.norm for each in census.sums]
    mean = sums[0].sum() / counts[0].sum()
    means = [total / np.maximum(count, 1) for total, count in zip(sums, counts, strict=True)]
    between = [count @ (each - mean) ** 2 for count, each in zip(counts, means, strict=True)]
    lines, axis = [(count > 0).astype(float) for count in counts], int(np.argmax(between))
    if between[axis] > _SMALLEST_STEP**2:
        lines[axis], mean = means[axis], 1.0
    sizes = [np.linalg.norm(line) for line in lines]
    factors = [line[:, None] / size for line, size in zip(lines, sizes, strict=True)]
    return Model(np.full([1] * len(sizes), mean * math.prod(sizes)), factors)


def _census(box: np.ndarray) -> Census:
    observed, axes = box == box, range(box.ndim)
    others = [tuple(other for other in axes if other != axis) for axis in axes]
    values = np.where(observed, box, 0).astype(np.float64, copy=False)
    with np.errstate(all="ignore"):  # The caller refuses infinities.
        sums = [values.sum(each) for each in others]
    counts = [observed.sum(each, np.int32) for each in others]
    return Census(counts, sums, safe_norm(values.ravel("K")))


def _project_filled(
    box: np.ndarray, bases: Bases, factors: Sequence[np.ndarray], core: np.ndarray, weight: float
) -> Pieces:
    squares, filled = _compare(box, factors, core, weight, 1.0)
    return math.sqrt(squares), project_all_but_one(filled, bases)


def _project_residual(
    box: np.ndarray, factors: Sequence[np.ndarray], core: np.ndarray, weight: float
) -> tuple[float, np.ndarray]:
    squares, difference = _compare(box, factors, core, weight, 0.0)
    return squares, project(difference, factors)


def _compare(
    box: np.ndarray, factors: Sequence[np.ndarray], core: np.ndarray, weight: float, keep: float
) -> tuple[float, np.ndarray]:
    """With ``d = weight * box - model``, zero in the gaps: its energy, and ``keep * model + d``."""
    if not box.flags.c_contiguous and box.flags.f_contiguous:
        squares, values = _compare(box.T, factors[::-1], core.T, weight, keep)
        return squares, values.T
    values = np.ascontiguousarray(expand(np.ascontiguousarray(core), factors))
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN is harmless.
        cells = np.ascontiguousarray(box, working_dtype(box.dtype)).reshape(-1)
    cells.flags.writeable = False  # One compiled version then serves every box.
    return _add_difference(values.reshape(-1), cells, weight, keep), values


@compiled
def _add_difference(values: np.ndarray, cells: np.ndarray, weight: float, keep: float) -> float:
    squares = 0.0
    for at in range(len(values)):
        difference = weight * cells[at] - values[at]
        difference = difference if difference == difference else 0.0
        squares += difference * difference
        values[at] = keep * values[at] + difference
    return squares

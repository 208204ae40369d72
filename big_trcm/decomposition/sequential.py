"""Sequential truncation and HOOI for an array that is small once one axis is truncated.

Passes alternate between that axis and all the others, which are then solved in memory. A pass costs
half the arithmetic of one that updates every axis, and usually gains more.
"""

import math
from collections.abc import Sequence

import numpy as np

from big_trcm.decomposition.hooi import OVERSAMPLING, Fit, check_not_zero, share_of_error
from big_trcm.decomposition.multilinear import Bases, Model, energy, leading_vectors
from big_trcm.decomposition.projections import read_projection
from big_trcm.decomposition.truncation import truncate
from big_trcm.engine.boxes import Boxes
from big_trcm.engine.passes import Engine
from big_trcm.engine.stages import Stage
from big_trcm.linalg.kronecker import contract, unfold

_MOST_CELLS = 2**23


def first_axis(shape: Sequence[int], rank: Sequence[int]) -> int | None:
    """The axis that shrinks the most, if that is enough. Only the shape and the rank decide."""
    axis = min(reversed(range(len(shape))), key=lambda at: (rank[at] + OVERSAMPLING) / shape[at])
    widths = [min(length, count + OVERSAMPLING) for length, count in zip(shape, rank, strict=True)]
    cells = max(
        math.prod(shape) // shape[axis] * widths[axis],
        math.prod(widths) // widths[axis] * shape[axis],
    )
    # Without spare columns, as in a matrix, a HOOI step is only a step of the power method.
    has_spare = math.prod(rank) // rank[axis] >= rank[axis] + OVERSAMPLING
    return axis if cells <= _MOST_CELLS and has_spare else None


def fit_sequentially(
    engine: Engine,
    boxes: Boxes,
    rank: Sequence[int],
    axis: int,
    seed: int,
    rtol: float,
    max_iter: int,
    stage: Stage,
) -> Fit | None:
    """Decompose, truncating ``axis`` first. None if some cell is not finite."""
    everything = range(len(rank))
    if (state := stage.restore()) is None:
        scale, lines = read_projection(
            engine, boxes, _sketches(boxes, rank, axis, seed), measure=True
        )
        if not math.isfinite(scale):
            return None
        check_not_zero(scale)
        lines /= scale
        stage.keep(state := (scale, lines, [], 0.0, 0))
    scale, lines, factors, kept, n_iter = state
    del state
    while True:
        basis = leading_vectors(unfold(lines, axis), rank[axis] + OVERSAMPLING)
        if factors:
            factors[axis] = basis[:, : rank[axis]]
            core = contract(lines, factors[axis], axis)
            remaining, kept = share_of_error(energy(core) - kept, 1 - kept), energy(core)
            if remaining <= rtol or n_iter == max_iter:
                break
            factors[axis] = np.eye(basis.shape[1], rank[axis])
        n_iter += 1
        only = [basis / scale if at == axis else None for at in everything]
        inner = truncate(read_projection(engine, boxes, only)[1], rank, rtol, factors, 1.0)
        core, factors = inner.core, list(inner.factors)
        factors[axis] = basis @ factors[axis]
        remaining, kept = share_of_error(energy(core) - kept, 1 - kept), energy(core)
        if remaining <= rtol and n_iter > 1:
            break
        others = [None if at == axis else factors[at] for at in everything]
        lines = read_projection(engine, boxes, others)[1] / scale
        stage.keep((scale, lines, factors, kept, n_iter))
    return Fit(Model(core, factors), scale, math.sqrt(max(1 - kept, 0.0)), remaining, n_iter)


def _sketches(boxes: Boxes, rank: Sequence[int], axis: int, seed: int) -> Bases:
    rng = np.random.default_rng(seed)
    return [
        None if at == axis or length <= width else rng.standard_normal((length, width))
        for at, (length, width) in enumerate(
            zip(boxes.shape, np.add(rank, OVERSAMPLING), strict=True)
        )
    ]

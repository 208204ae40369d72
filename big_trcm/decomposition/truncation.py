"""Lowering the ranks of a core that is small enough to hold."""

import math
from collections.abc import Sequence

import numpy as np

from big_trcm.decomposition.multilinear import (
    Model,
    energy,
    leading_vectors,
    project,
)
from big_trcm.linalg.kronecker import contract, unfold

_MOST_SWEEPS = 10


def truncate(
    core: np.ndarray,
    rank: Sequence[int],
    rtol: float,
    start: Sequence[np.ndarray] = (),
    total: float | None = None,
) -> Model:
    """HOOI from the factors ``start``, or else from sequential truncation.

    It stops when a sweep removes less than ``rtol`` of what is left of the ``total`` energy, by
    default the core's own.
    """
    factors = list(start or _sequential(core, rank).factors)
    total, kept = total or energy(core), energy(project(core, factors))
    for _ in range(_MOST_SWEEPS):
        small = core
        for axis, count in enumerate(rank):
            later = [factor if other > axis else None for other, factor in enumerate(factors)]
            factors[axis] = leading_vectors(unfold(project(small, later), axis), count)
            small = contract(small, factors[axis], axis)
        previous, kept = kept, energy(small)
        if kept - previous <= rtol * (total - kept) + 1e-15 * total:
            break
    return Model(small, factors)


def shrink(model: Model, allowance: float) -> Model:
    """Drop at most ``allowance`` of the energy, always where it frees the most numbers."""
    model = principal(model)
    lengths = [len(factor) for factor in model.factors]
    squares = np.square(model.core)
    while True:
        losses = {
            axis: np.moveaxis(squares, axis, 0)[-1].sum()
            for axis, count in enumerate(squares.shape)
            if count > 1
        }
        prices = {
            axis: loss / (lengths[axis] + squares.size / squares.shape[axis])
            for axis, loss in losses.items()
            if loss <= allowance
        }
        if not prices:
            break
        axis = min(prices, key=prices.__getitem__)
        allowance -= losses[axis]
        squares = squares[(slice(None),) * axis + (slice(-1),)]
    factors = [
        factor[:, :count] for factor, count in zip(model.factors, squares.shape, strict=True)
    ]
    return principal(Model(model.core[tuple(map(slice, squares.shape))], factors))


def principal(model: Model) -> Model:
    """The same array, with the slices of the core orthogonal and descending along every axis."""
    return lift(_sequential(model.core, model.core.shape), model.factors)


def lift(inner: Model, bases: Sequence[np.ndarray]) -> Model:
    """The model of an array, given a model of its core in these bases."""
    return Model(inner.core, [a @ b for a, b in zip(bases, inner.factors, strict=True)])


def feasible(rank: Sequence[int]) -> tuple[int, ...]:
    """Lower a rank that exceeds the product of the others, which loses nothing."""
    return tuple(min(count, math.prod(rank) // count) for count in rank)


def _sequential(core: np.ndarray, rank: Sequence[int]) -> Model:
    factors = []
    for axis, count in enumerate(rank):
        factors.append(leading_vectors(unfold(core, axis), count))
        core = contract(core, factors[-1], axis)
    return Model(core, factors)

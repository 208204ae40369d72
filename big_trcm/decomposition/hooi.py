"""Higher-order orthogonal iteration that updates every axis from one read.

A read projects the array on bases that are wider than the ranks. The best model within those
bases is found in memory, and the next bases are its factors joined by the vectors that a plain
HOOI step would move to. Since they contain the model, the error cannot rise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from big_trcm.decomposition.multilinear import Model, energy, leading_vectors, project
from big_trcm.decomposition.projections import Projections, read_projections
from big_trcm.decomposition.truncation import feasible, lift, shrink, truncate
from big_trcm.engine.boxes import Boxes
from big_trcm.engine.passes import Engine
from big_trcm.engine.stages import Stage
from big_trcm.linalg.kronecker import unfold
from big_trcm.linalg.subspaces import leading_eigenpairs, orthonormalize

#: The share of the energy that rounding can hide in a difference of sums of squares.
ROUNDING = 1e-14

OVERSAMPLING = 5
FIRST_GUESS = 8
_SHARE_OF_MOVE = 0.99
MOST_LINE_CELLS = 2**23


@dataclass(frozen=True, eq=False)
class Fit:
    """A model of the data divided by ``scale``, and how the iteration ended.

    ``remaining`` is the share of the error that one more step promised to remove.
    """

    model: Model
    scale: float
    error: float
    remaining: float
    n_iter: int


@dataclass(eq=False)
class Search:
    """The bases of the next read, and the model that they contain, if there is one yet."""

    shape: Sequence[int]
    rank: Sequence[int]
    rng: np.random.Generator
    model: Model | None = None
    bases: list[np.ndarray] = field(default_factory=list)
    sketches: list[np.ndarray | None] = field(default_factory=list)

    @classmethod
    def random(cls, shape: Sequence[int], rank: Sequence[int], seed: int) -> "Search":
        search = cls(shape, rank, np.random.default_rng(seed))
        search._set([np.empty((length, 0)) for length in shape], [OVERSAMPLING + r for r in rank])
        return search

    @property
    def is_sketched(self) -> bool:
        return any(sketch is not None for sketch in self.sketches)

    def explore(self, seen: Projections, widths: Sequence[int] | None = None) -> None:
        """Move to the leading vectors of each axis, with no regard to a model."""
        widths = widths or seen.core.shape
        vectors = [leading_vectors(self._matrix(seen, a), w) for a, w in enumerate(widths)]
        self.model = None
        self._set(vectors, widths)

    def best_within(self, core: np.ndarray, rtol: float) -> Model:
        """The best model of a core in the current bases."""
        if self.model is None:
            return truncate(core, self.rank, rtol)
        start = [basis.T @ f for basis, f in zip(self.bases, self.model.factors, strict=True)]
        return truncate(core, self.rank, rtol, start)

    def refine(self, seen: Projections, inner: Model, share: float) -> float:
        """Adopt a model of the core. Returns the energy that a plain HOOI sweep would add.

        The next bases follow this ``share`` of the sweep's move, in as few directions as they can.
        """
        self.model, self.rank = lift(inner, self.bases), inner.core.shape
        gain, joined, widths = 0.0, [], []
        for axis, (factor, count) in enumerate(zip(self.model.factors, self.rank, strict=True)):
            matrix = self._matrix(seen, axis, inner)
            better = leading_vectors(matrix, count + OVERSAMPLING)
            move = better[:, :count] * np.linalg.norm(better[:, :count].T @ matrix, axis=1)
            gain += energy(move) - energy(factor.T @ matrix)
            move -= factor @ (factor.T @ move)
            sizes, turn = leading_eigenpairs(move.T @ move, count)
            n_needed = np.searchsorted(np.cumsum(sizes), share * sizes.sum()) + 1
            widths.append(count + max(min(int(n_needed), count), OVERSAMPLING))
            joined.append(np.hstack([factor, move @ turn, better[:, count:]]))
        self._set(joined, widths)
        return gain

    def _matrix(self, seen: Projections, axis: int, inner: Model | None = None) -> np.ndarray:
        lines = seen.lines[axis]
        if self.sketches[axis] is not None:
            return lines
        if inner is not None:
            lines = project(lines, [None if a == axis else f for a, f in enumerate(inner.factors)])
        return unfold(lines, axis)

    def _set(self, vectors: Sequence[np.ndarray], widths: Sequence[int]) -> None:
        self.bases = [self._basis(*pair) for pair in zip(vectors, widths, strict=True)]
        self.sketches = [self._sketch(axis) for axis in range(len(self.shape))]

    def _basis(self, vectors: np.ndarray, width: int) -> np.ndarray:
        length, count = vectors.shape
        if width >= length:
            return np.eye(length)
        padding = self.rng.standard_normal((length, max(width - count, 0)))
        return orthonormalize(np.hstack([vectors[:, :width], padding]))

    def _sketch(self, axis: int) -> np.ndarray | None:
        """For an axis too long to keep its whole projection: the directions to keep of it."""
        widths = [basis.shape[1] for basis in self.bases]
        others = math.prod(widths) // widths[axis]
        small = self.shape[axis] * others <= MOST_LINE_CELLS or others <= 2 * widths[axis]
        if small or axis == np.argmin(np.divide(self.shape, widths)):
            return None
        if self.model is None:
            return self._basis(np.empty((others, 0)), widths[axis])
        return orthonormalize(unfold(self.model.within(self.bases), axis).T)


SEARCH_TYPES = (Search, Model)


def fit_complete(
    engine: Engine,
    boxes: Boxes,
    rank: Sequence[int] | None,
    max_error: float | None,
    seed: int,
    rtol: float,
    max_iter: int,
    stage: Stage,
) -> Fit | None:
    """Decompose to ``rank`` or else to ``max_error``. None if some cell is not finite."""
    search = Search.random(boxes.shape, rank or [FIRST_GUESS] * len(boxes.shape), seed)
    # Random bases only serve to find better ones, unless they are complete.
    is_random = tuple(basis.shape[1] for basis in search.bases) != boxes.shape
    search, is_random, n_iter, left = stage.restore((search, is_random, 0, 1.0))
    while True:
        raw = read_projections(engine, boxes, search.bases, search.sketches)
        if raw is None:
            return None
        seen = _normalized(raw)
        if is_random:
            search.explore(seen)
            is_random = False
            stage.keep((search, is_random, n_iter, left))
            continue
        if max_error is None or search.model is not None:
            inner = search.best_within(seen.core, rtol)
        elif 1 - energy(seen.core) > max_error**2 - ROUNDING and seen.core.shape != boxes.shape:
            search.explore(seen, _wider(seen, search))
            stage.keep((search, is_random, n_iter, left))
            continue
        else:
            inner = Model(seen.core, [np.eye(width) for width in seen.core.shape])
        if max_error is not None:
            inner = shrink(inner, max_error**2 - ROUNDING - (1 - energy(inner.core)))
            search.rank = feasible(inner.core.shape)
            inner = truncate(seen.core, search.rank, rtol, inner.factors)
        n_iter += 1
        previous, left = left, max(1 - energy(inner.core), 0.0)
        was_sketched, gain = search.is_sketched, search.refine(seen, inner, _SHARE_OF_MOVE)
        if was_sketched:  # A sketch can hide a gain, so wait for the error to settle too.
            gain = max(gain, abs(previous - left))
        remaining = share_of_error(gain, left)
        if remaining <= rtol or n_iter >= max_iter:
            assert search.model is not None
            return Fit(search.model, raw.norm, math.sqrt(left), remaining, n_iter)
        if n_iter == 1 and max_error is None and not (was_sketched or search.is_sketched):
            # Factors from a sketch are off in every direction, and not worth doubling the bases.
            search.explore(seen)
        stage.keep((search, is_random, n_iter, left))


def share_of_error(gain: float, left: float) -> float:
    """The share of the error that a gain removes. Both arguments are shares of the energy."""
    return max(gain - ROUNDING, 0.0) / (2 * max(left, 0.0) + ROUNDING)


def check_not_zero(norm: float) -> None:
    if norm == 0:
        raise ValueError(
            "Every observed cell of the data is zero, so there is nothing to decompose. Check the "
            "variable and the selection that produced it."
        )


def _normalized(seen: Projections) -> Projections:
    check_not_zero(seen.norm)
    return Projections(1.0, seen.core / seen.norm, [lines / seen.norm for lines in seen.lines])


def _wider(seen: Projections, search: Search) -> list[int]:
    """Double the bases that miss the most energy. What a sketched axis misses is unknown."""
    losses = {
        axis: max(energy(lines) - energy(seen.core), 0.0)
        for axis, lines in enumerate(seen.lines)
        if search.sketches[axis] is None and seen.core.shape[axis] < search.shape[axis]
    }
    enough = max(losses.values(), default=0.0) / 4
    return [
        min(2 * width, search.shape[axis]) if losses.get(axis, enough) >= enough else width
        for axis, width in enumerate(seen.core.shape)
    ]

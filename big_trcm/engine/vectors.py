"""A long vector in parts, for solvers that run over blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from big_trcm.engine.handles import Kept, Shelf
from big_trcm.engine.passes import Engine


@dataclass(frozen=True, eq=False)
class BlockVector:
    """``factor`` times the concatenation of ``parts``, in float64.

    Scaling is free. Other arithmetic is a pass if the parts are in scratch, and otherwise is
    done on the spot.
    """

    engine: Engine
    shelf: Shelf
    parts: Sequence[Kept]
    factor: float = 1.0

    @property
    def nbytes(self) -> int:
        return 8 * sum(part.shape[0] for part in self.parts)

    def __mul__(self, factor: float) -> "BlockVector":
        return replace(self, factor=self.factor * factor)

    def __add__(self, other: "BlockVector") -> "BlockVector":
        return self._new(_add, other)

    def __matmul__(self, other: "BlockVector") -> float:
        return self.factor * other.factor * sum(self._map(np.dot, other))

    def divide(self, other: "BlockVector") -> "BlockVector":
        """The quotient, entry by entry."""
        return self._new(_divide, other)

    def fresh_shelf(self) -> Shelf:
        """Room for another such vector, which is freed when that vector is."""
        return self.engine.scratch_shelf(self.nbytes) if self.shelf.directory else Shelf()

    def _new(self, kernel: Callable[..., Kept], other: "BlockVector") -> "BlockVector":
        shelf = self.fresh_shelf()
        parts = self._map(kernel, other, self.factor, other.factor, shelf)
        return BlockVector(self.engine, shelf, parts)

    def _map(self, kernel: Callable[..., Any], other: "BlockVector", *shared: Any) -> list[Any]:
        tasks = [(*pair, *shared) for pair in zip(self.parts, other.parts, strict=True)]
        if self.shelf.directory is None:
            return [kernel(*task) for task in tasks]
        peak_bytes = 5 * 8 * max(part.shape[0] for part in self.parts)
        return list(self.engine.map(kernel, tasks, label="solving", peak_bytes=peak_bytes))


def _add(left: np.ndarray, right: np.ndarray, a: float, b: float, shelf: Shelf) -> Kept:
    return shelf.put(a * left + b * right)


def _divide(left: np.ndarray, right: np.ndarray, a: float, b: float, shelf: Shelf) -> Kept:
    return shelf.put(a / b * left / right)

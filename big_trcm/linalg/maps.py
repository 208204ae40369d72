"""Square matrices that keep their structure, so that each can be applied in its cheapest way.

A map is called on a vector, or on the columns of a matrix, and answers float32 with float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from big_trcm.linalg.kronecker import along
from big_trcm.linalg.operators import float_type, product, scale_rows


@dataclass(frozen=True, eq=False)
class Scaling:
    """``diag(weights)``."""

    weights: np.ndarray

    @property
    def size(self) -> int:
        return len(self.weights)

    def __call__(self, rhs: np.ndarray) -> np.ndarray:
        return scale_rows(self.weights, rhs)


@dataclass(frozen=True, eq=False)
class LowRankUpdate:
    """``diag(weights) + left @ right.T``."""

    weights: np.ndarray
    left: np.ndarray
    right: np.ndarray

    @property
    def size(self) -> int:
        return len(self.weights)

    def __call__(self, rhs: np.ndarray) -> np.ndarray:
        return scale_rows(self.weights, rhs) + product(self.left, product(self.right.T, rhs))


@dataclass(frozen=True, eq=False)
class General:
    """Any matrix, given as its action. ``nbytes`` is the memory that this takes."""

    size: int
    act: Callable[[np.ndarray], np.ndarray]
    nbytes: int = 0

    def __call__(self, rhs: np.ndarray) -> np.ndarray:
        return self.act(rhs)


@dataclass(frozen=True, eq=False)
class Grouped:
    """``maps[i]`` acts on the entries ``members[i]``. Entries in no group stay as they are."""

    size: int
    members: Sequence[np.ndarray]
    maps: Sequence["Map"]

    def __call__(self, rhs: np.ndarray) -> np.ndarray:
        out = rhs.astype(float_type(rhs), order="C")
        for members, act in zip(self.members, self.maps, strict=True):
            out[members] = act(out[members])
        return out


Map: TypeAlias = Scaling | LowRankUpdate | General | Grouped


def footprint(act: Map) -> int:
    """The bytes that a task needs to hold the map."""
    match act:
        case Grouped():
            return sum(map(footprint, act.maps))
        case General():
            return act.nbytes
        case LowRankUpdate():
            return act.left.nbytes + act.right.nbytes
    return 0


def apply_all(array: np.ndarray, maps: Sequence[Map]) -> np.ndarray:
    """Multiply by the Kronecker product of the maps, each run of its size in a C-ordered array."""
    cube = array.reshape(-1, *(act.size for act in maps))
    for axis in range(len(maps), 0, -1):
        cube = along(maps[axis - 1], cube, axis)
    return np.ascontiguousarray(cube).reshape(array.shape)

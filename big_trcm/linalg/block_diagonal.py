"""A covariance made of independent groups."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.linalg.operators import Covariance, float_type


@dataclass(frozen=True, eq=False)
class BlockDiagonal:
    """``blocks[i]`` is the covariance of the entries numbered ``members[i]``.

    Groups are disjoint and independent. An entry in none of them has unit variance.

    Examples
    --------
    >>> from big_trcm import Dense
    >>> pair = Dense(np.array([[2.0, 1.0], [1.0, 2.0]]))
    >>> BlockDiagonal(3, (np.array([0, 2]),), (pair,)).to_dense()
    array([[2., 0., 1.],
           [0., 1., 0.],
           [1., 0., 2.]])
    """

    size: int
    members: tuple[np.ndarray, ...]
    blocks: tuple[Covariance, ...]

    def __repr__(self) -> str:
        return f"BlockDiagonal(size={self.size:,}, {len(self.blocks):,} blocks)"

    def groups(self) -> Iterator[tuple[np.ndarray, Covariance]]:
        return zip(self.members, self.blocks, strict=True)

    def matmul(self, rhs: np.ndarray) -> np.ndarray:
        return self._apply("matmul", rhs)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        return self._apply("solve", rhs)

    def whiten(self, rhs: np.ndarray) -> np.ndarray:
        return self._apply("whiten", rhs)

    def precision_diagonal(self) -> np.ndarray:
        diagonal = np.ones(self.size)
        for members, block in self.groups():
            diagonal[members] = block.precision_diagonal()
        return diagonal

    def log_determinant(self) -> float:
        return sum(block.log_determinant() for block in self.blocks)

    def scaled(self, scales: np.ndarray) -> "BlockDiagonal":
        if (scales[self.ungrouped()] != 1).any():
            raise ValueError("An entry that is in no group keeps its unit variance; scale it by 1.")
        return replace(self, blocks=tuple(block.scaled(scales[at]) for at, block in self.groups()))

    def to_dense(self) -> np.ndarray:
        return self.matmul(np.eye(self.size))

    def ungrouped(self) -> np.ndarray:
        """The numbers of the entries that are in no group."""
        alone = np.ones(self.size, bool)
        for members in self.members:
            alone[members] = False
        return np.flatnonzero(alone)

    def _apply(self, method: str, rhs: np.ndarray) -> np.ndarray:
        out = rhs.astype(float_type(rhs))
        for members, block in self.groups():
            out[members] = getattr(block, method)(rhs[members])
        return out

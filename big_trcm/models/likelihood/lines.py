"""One axis of the residuals with all the others white: samples of that axis' covariance."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from big_trcm.engine.blocks import RowBlocks, Tiles, regroup, split_rows
from big_trcm.engine.handles import Handle, defer
from big_trcm.engine.passes import Engine
from big_trcm.linalg.kronecker import whiten_others
from big_trcm.linalg.operators import Covariance, Identity

T = TypeVar("T")

_JOB = "estimating covariances"
_CELL_BYTES = 48


@dataclass(frozen=True, eq=False)
class Lines:
    """A matrix with a row for each position along ``axis``, and a sample in each column.

    ``blocks`` are cut along the first axis, and are white along it unless it is ``axis``.
    """

    engine: Engine
    blocks: RowBlocks
    factors: Sequence[Covariance]
    axis: int
    #: What the uncertainty of filled gaps adds to the matrix times its transpose. A spectral
    #: estimate gets it as a multiple of the identity, ``spread``.
    correction: np.ndarray | None = None
    spread: float = 0.0

    @property
    def size(self) -> int:
        return self.factors[self.axis].size

    @property
    def n_samples(self) -> int:
        return math.prod(self.blocks.shape) // self.size

    def moments(self) -> np.ndarray:
        """The sample covariance."""
        gram = self.sum(_gram, extra_bytes=24 * self.size**2)
        return (gram if self.correction is None else gram + self.correction) / self.n_samples

    def variances(self) -> np.ndarray:
        """The diagonal of the sample covariance."""
        if self.axis:
            squares = self.sum(_squares)
        else:
            squares, rows = np.empty(self.size), self.by_line()
            for at, part in rows.map(self.engine, _squares, label=_JOB, cell_bytes=_CELL_BYTES):
                squares[at] = part
        extra = 0 if self.correction is None else self.correction.diagonal()
        return (squares + extra) / self.n_samples

    def sum(self, kernel: Callable[..., T], *shared: Any, extra_bytes: int = 0) -> T:
        """Add up ``kernel(some columns, *shared)`` over all columns."""
        if self.axis or len(self.blocks.rows) == 1:
            source, pieces = self.blocks, self._pieces()
        else:
            rows = self.by_line()
            source = self._stacked([defer(np.transpose, h) for h in rows.handles], rows.rows)
            pieces = [defer(np.transpose, handle) for handle in source.handles]
        tasks = [(piece, *shared) for piece in pieces]
        peak_bytes = _CELL_BYTES * source.block_cells + extra_bytes
        return self.engine.reduce(kernel, tasks, operator.add, label=_JOB, peak_bytes=peak_bytes)

    def by_line(self) -> RowBlocks:
        """The matrix in blocks of whole rows."""
        shape, blocks = (self.size, self.n_samples), self.blocks
        if self.axis == 0:
            return RowBlocks(shape, blocks.dtype, blocks.rows, self._pieces(), blocks.shelves)
        each = self.n_samples // blocks.shape[0]
        samples = [(rows[:, None] * each + np.arange(each)).ravel() for rows in blocks.rows]
        return self._stacked(self._pieces(), samples)

    def _pieces(self) -> list[Handle]:
        return [
            defer(_unfold_white, handle, self.factors[1:], self.axis)
            for handle in self.blocks.handles
        ]

    def _stacked(self, pieces: list[Handle], columns: Sequence[np.ndarray]) -> RowBlocks:
        """Blocks of whole rows, from pieces that hold these whole columns."""
        width, dtype = sum(map(len, columns)), self.blocks.dtype
        rows = np.arange(math.prod(self.blocks.shape) // width)
        tiles = Tiles((len(rows), width), dtype, [rows], columns, [pieces])
        height = self.engine.plan.block_bytes // (8 * width)
        return regroup(self.engine, tiles, split_rows(rows, height))


def _unfold_white(block: np.ndarray, others: Sequence[Covariance], axis: int) -> np.ndarray:
    factors = [Identity(len(block)), *others]
    return whiten_others(factors, block.reshape([factor.size for factor in factors]), axis)


def _gram(samples: np.ndarray) -> np.ndarray:
    samples = np.asarray(samples, float)
    return samples @ samples.T


def _squares(samples: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", samples, samples, dtype=float)

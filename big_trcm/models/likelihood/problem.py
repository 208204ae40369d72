"""Data made ready for the flip-flop: checked, decoded once, and brought to unit noise."""

import math
import operator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from big_trcm.conditioning.means import Mean
from big_trcm.data.survey import Survey
from big_trcm.engine.blocks import RowBlocks, regroup, split_rows, take_rows
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.models.likelihood.means import Terms

# Up to this many cells, float32 data is worked on in float64 too.
_LARGEST_UPCAST = 2**24
_CELL_BYTES = 40
_DOUBLE = np.dtype(float)


@dataclass(frozen=True, eq=False)
class Problem:
    """``blocks`` hold ``(data - origin) / unit`` in float64, with the first axis as their rows.

    Residuals, which passes may have to store, have the type ``dtype``.
    """

    blocks: RowBlocks
    shape: tuple[int, ...]
    n_gaps: int
    origin: float = 0.0
    unit: float = 1.0
    dtype: np.dtype = _DOUBLE

    @classmethod
    def of(
        cls, engine: Engine, blocks: RowBlocks, shape: tuple[int, ...], found: Survey
    ) -> "Problem":
        """From blocks in which every row has data. The unit is the spread that row and column
        means leave."""
        n_rows, width = blocks.shape
        height = engine.plan.block_bytes // (8 * width)
        blocks = regroup(engine, blocks, split_rows(np.arange(n_rows), height))
        lowest, highest = found.lowest.min(), found.highest.max()
        if lowest == highest:
            raise ValueError(
                f"Every observed cell is {lowest:g}, so there is no variance to model."
            )
        # Working in units of the range keeps squares from overflowing or vanishing.
        half_range = highest / 2 - lowest / 2
        origin = lowest + half_range
        center, noise = _center_and_noise(engine, standardized(blocks, origin, half_range), found)
        origin, unit = origin + half_range * center, half_range * noise
        dtype = working_dtype(blocks)
        return cls(standardized(blocks, origin, unit), shape, found.n_missing, origin, unit, dtype)

    @classmethod
    def in_memory(cls, values: np.ndarray) -> "Problem":
        """From an array that has its final units already."""
        matrix = np.asarray(values, float).reshape(len(values), -1)
        blocks = RowBlocks(matrix.shape, matrix.dtype, [np.arange(len(matrix))], [matrix])
        return cls(blocks, values.shape, int(np.isnan(matrix).sum()))

    @property
    def n_cells(self) -> int:
        return math.prod(self.shape)

    def mean(self, terms: Terms) -> Mean:
        return Mean.of(terms, Layout(self.shape, (0,), tuple(range(1, len(self.shape)))))

    def gathered(self, engine: Engine) -> np.ndarray:
        """The whole array, on the driver."""
        return take_rows(engine, self.blocks, np.arange(self.shape[0])).reshape(self.shape)

    def completed(self, blocks: RowBlocks) -> "Problem":
        """The same problem with these blocks, which have no gaps."""
        return replace(self, blocks=blocks, n_gaps=0)

    def residuals(self, terms: Terms) -> RowBlocks:
        return self.mean(terms).residuals(self.blocks, self.dtype)


def working_dtype(blocks: RowBlocks) -> np.dtype:
    """The type in which to keep the residuals of this data."""
    return _DOUBLE if math.prod(blocks.shape) <= _LARGEST_UPCAST else blocks.dtype


def standardized(blocks: RowBlocks, origin: ArrayLike, unit: ArrayLike) -> RowBlocks:
    """``(blocks - origin) / unit`` in float64. Each is one number, or one for each column."""
    count = len(blocks.rows)
    scaled = blocks.deferred(_standardize, [origin] * count, [unit] * count)
    return replace(scaled, dtype=np.dtype(float))


def _center_and_noise(engine: Engine, blocks: RowBlocks, found: Survey) -> tuple[float, float]:
    def total(*shared: np.ndarray) -> np.ndarray:
        tasks = [(handle, *shared) for handle in blocks.handles]
        peak_bytes = _CELL_BYTES * blocks.block_cells
        return engine.reduce(_sums, tasks, operator.add, label="scaling", peak_bytes=peak_bytes)

    counts = np.maximum(found.column_counts, 1)
    means = total()[0] / counts
    sums, squares = total(means)
    noise = np.sqrt(max((squares - sums**2 / counts).sum(), 0) / counts.sum())
    # Means alone may explain the data, down to its rounding.
    return float(means @ counts / counts.sum()), float(noise if noise > 1e-14 else 1)


def _sums(block: np.ndarray, column_means: np.ndarray | None = None) -> np.ndarray:
    """Each column's sum and sum of squares, after removing column and row means if given."""
    observed = ~np.isnan(block)
    values = np.where(observed, block if column_means is None else block - column_means, 0)
    if column_means is not None:
        values -= observed * (values.sum(axis=1) / observed.sum(axis=1))[:, None]
    return np.array([values.sum(axis=0), np.einsum("ij,ij->j", values, values)])


def _standardize(block: np.ndarray, origin: ArrayLike, unit: ArrayLike) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A signalling NaN is a gap like any other.
        values = np.subtract(block, origin, dtype=float)
    values /= unit
    return values

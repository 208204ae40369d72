"""The first pass over a matrix: where it has data, and whether that is finite."""

from dataclasses import dataclass

import numpy as np

from big_trcm.engine.blocks import RowBlocks, index_dtype
from big_trcm.engine.passes import Engine
from big_trcm.linalg.compiled import compiled


@dataclass(frozen=True, eq=False)
class Survey:
    """Observed cells in each row and column, and each column's range. Chunking changes none."""

    row_counts: np.ndarray
    column_counts: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray

    @property
    def n_missing(self) -> int:
        return len(self.row_counts) * len(self.column_counts) - int(self.column_counts.sum())


def survey(engine: Engine, blocks: RowBlocks) -> Survey:
    """Read the blocks once. Refuses infinities, and data with nothing observed."""
    n_rows, n_columns = blocks.shape
    row_counts = np.zeros(n_rows, index_dtype(n_columns))
    counts = np.zeros(n_columns, np.int64)
    lowest, highest = np.full(n_columns, np.inf), np.full(n_columns, -np.inf)
    cell_bytes = 3 * blocks.dtype.itemsize
    for rows, found in blocks.map(
        engine, _survey, label="checking the data", cell_bytes=cell_bytes
    ):
        row_counts[rows] = found.row_counts
        counts += found.column_counts
        lowest, highest = np.minimum(lowest, found.lowest), np.maximum(highest, found.highest)
        check_finite(max(-lowest.min(), highest.max()))
    check_observed(counts)
    return Survey(row_counts, counts, lowest, highest)


def check_finite(largest: float) -> None:
    """Refuse data whose largest magnitude, or norm, is infinite."""
    if largest == np.inf:
        raise ValueError(
            "The data holds infinite values, but only finite numbers and NaN are allowed. "
            "If they mark gaps, replace them with NaN."
        )


def check_observed(counts: np.ndarray) -> None:
    """Refuse data whose counts of observed cells are all zero."""
    if not counts.any():
        raise ValueError(
            "Nothing is observed: every cell of the data is missing. Check the variable, its "
            "fill value, and any mask."
        )


def _survey(block: np.ndarray) -> Survey:
    n_rows, n_columns = block.shape
    found = Survey(
        np.zeros(n_rows, np.int64),
        np.zeros(n_columns, np.int64),
        np.full(n_columns, np.inf, block.dtype),
        np.full(n_columns, -np.inf, block.dtype),
    )
    readable = np.ascontiguousarray(block).view()
    readable.flags.writeable = False  # One compiled version then serves every block.
    _count(readable, found.row_counts, found.column_counts, found.lowest, found.highest)
    return found


@compiled
def _count(
    block: np.ndarray,
    row_counts: np.ndarray,
    column_counts: np.ndarray,
    lowest: np.ndarray,
    highest: np.ndarray,
) -> None:
    for row in range(block.shape[0]):
        count = 0
        for column in range(block.shape[1]):
            value = block[row, column]
            observed = value == value
            count += observed
            column_counts[column] += observed
            lowest[column] = value if value < lowest[column] else lowest[column]
            highest[column] = value if value > highest[column] else highest[column]
        row_counts[row] = count

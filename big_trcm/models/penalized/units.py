"""Columns in units of their own, which one penalty and one mean for each row cannot serve."""

import operator
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.data.survey import Survey
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.models.likelihood.problem import standardized

# Columns whose spreads are within this factor of each other are taken to share their units.
_SAME_UNITS = 30
_FEWEST_CELLS = 5
_CELL_BYTES = 32


@dataclass(frozen=True, eq=False)
class Units:
    """A column is its center, plus its scale times its standardized values."""

    centers: np.ndarray
    scales: np.ndarray

    @classmethod
    def if_mixed(cls, engine: Engine, blocks: RowBlocks, found: Survey) -> "Units | None":
        """Takes a pass, unless the ranges already agree. Every column must have data."""
        half_ranges, counts = found.highest / 2 - found.lowest / 2, found.column_counts
        varies = half_ranges > 0
        telling = varies & (counts >= _FEWEST_CELLS)
        if not _differ(half_ranges[telling]):
            return None
        middles, half_ranges = found.lowest + half_ranges, np.where(varies, half_ranges, 1)
        totals = engine.reduce(
            _sums,
            [(handle,) for handle in standardized(blocks, middles, half_ranges).handles],
            operator.add,
            label="scaling",
            peak_bytes=_CELL_BYTES * blocks.block_cells,
        )
        means, squares = totals / counts
        spreads = half_ranges * np.sqrt(np.maximum(squares - means**2, 0))
        if not _differ(spreads[telling]):
            return None
        return cls(middles + half_ranges * means, np.where(varies, spreads, spreads[telling].min()))

    def standardized(self, blocks: RowBlocks, found: Survey) -> tuple[RowBlocks, Survey]:
        lowest, highest = (np.array([found.lowest, found.highest]) - self.centers) / self.scales
        return (
            standardized(blocks, self.centers, self.scales),
            replace(found, lowest=lowest, highest=highest),
        )


def _differ(spreads: np.ndarray) -> bool:
    return bool(len(spreads) and spreads.max() / _SAME_UNITS > spreads.min())


def _sums(block: np.ndarray) -> np.ndarray:
    return np.array([np.nansum(block, axis=0), np.nansum(block**2, axis=0)])

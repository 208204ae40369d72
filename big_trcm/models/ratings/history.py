"""Who rated what, which a model keeps so that it never recommends what a row has rated."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from big_trcm.engine.pieces import in_memory

_SCAN = 2**24


@dataclass(frozen=True, eq=False)
class History:
    """The partners of each line of the long side in turn, in an array that is lazy if large."""

    partners: Any
    by_rows: bool

    def columns_of(self, row: int, row_counts: np.ndarray, column_counts: np.ndarray) -> np.ndarray:
        """The positions of the columns that the row at this position has rated."""
        if self.by_rows:
            start = int(row_counts[:row].sum())
            return in_memory(self.partners[start : start + int(row_counts[row])])
        entries = [
            start + np.flatnonzero(in_memory(self.partners[start : start + _SCAN]) == int(row))
            for start in range(0, len(self.partners), _SCAN)
        ]
        return np.searchsorted(np.cumsum(column_counts), np.concatenate(entries), "right")

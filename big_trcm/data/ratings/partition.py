"""A partition of ratings, and the narrow types in which it is kept."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from big_trcm.engine.handles import Deferred, Shelf


@dataclass(frozen=True, eq=False)
class Partition:
    """The ratings of consecutive lines of the long side, in CSR form.

    Attributes
    ----------
    indptr : int64 array
        Line ``i`` of the partition has the ratings ``indptr[i]:indptr[i + 1]``.
    indices : int32 array
        Positions on the short side, increasing within a line.
    values : float32 or float64 array
    times : datetime64, int64 or float64 array, or None
    """

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    times: np.ndarray | None = None

    def lines(self) -> np.ndarray:
        """The line of each rating, counted from the partition's first."""
        return np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))

    def pairs(self, first: int, by_rows: bool) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each rating, given the number of the first line."""
        lines = self.lines() + first
        return (lines, self.indices) if by_rows else (self.indices, lines)

    def select(self, wanted: np.ndarray) -> "Partition":
        """The same lines with only the ratings where ``wanted`` is true."""
        kept = np.flatnonzero(wanted)
        times = None if self.times is None else self.times[kept]
        return Partition(
            np.searchsorted(kept, self.indptr), self.indices[kept], self.values[kept], times
        )


@dataclass(frozen=True, eq=False)
class Packing:
    """The narrowest types that lose nothing. Netflix's ratings take five bytes each.

    ``time_range`` holds the first and last time, in the type that times are loaded as.
    """

    n_short: int
    value_type: np.dtype
    time_range: np.ndarray | None

    @property
    def types(self) -> dict[str, np.dtype]:
        """The type of each stored field."""
        index_type = np.dtype(np.uint16 if self.n_short <= 2**16 else np.int32)
        types = {"indices": index_type, "values": self.value_type}
        if self.time_range is not None:
            types["times"] = tick_type(self.time_range)
        return types

    @property
    def itemsize(self) -> int:
        return sum(dtype.itemsize for dtype in self.types.values())

    @property
    def dtype(self) -> np.dtype:
        """The type that values are loaded as."""
        return np.result_type(self.value_type, np.float32)

    def without_times(self) -> "Packing":
        return replace(self, time_range=None)

    def pack(self, partition: Partition) -> dict[str, np.ndarray]:
        return {
            name: getattr(partition, name).astype(dtype, copy=False)
            for name, dtype in self.types.items()
        }

    def handle(self, counts: np.ndarray, fields: dict[str, Any], shelf: Shelf | None) -> Deferred:
        """A handle to a partition from those to its packed fields. It keeps their shelf alive."""
        return Deferred(self._unpack, (shelf, counts, *(fields[name] for name in self.types)))

    def _unpack(
        self,
        _: Shelf | None,
        counts: np.ndarray,
        indices: np.ndarray,
        values: np.ndarray,
        ticks: Any = None,
    ) -> Partition:
        return Partition(
            np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]),
            indices.astype(np.int32, copy=False),
            values.astype(self.dtype, copy=False),
            None if self.time_range is None else ticks.astype(self.time_range.dtype, copy=False),
        )


def narrowest(values: np.ndarray, types: tuple[str, ...]) -> np.ndarray:
    """The values in the first of ``types`` that holds them exactly, or else in the last."""
    with np.errstate(over="ignore", invalid="ignore"):
        for dtype in types[:-1]:
            if values.dtype == dtype or np.array_equal(values.astype(dtype), values):
                return values.astype(dtype, copy=False)
    return values.astype(types[-1], copy=False)


def tick_type(time_range: np.ndarray) -> np.dtype:
    """The type in which times within this range are kept."""
    if time_range.dtype.kind == "f":
        return time_range.dtype
    return narrowest(time_range.astype(np.int64), ("int16", "int32", "int64")).dtype

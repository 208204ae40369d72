"""A smooth spatial field of any size, with shuffled rows, that can be made a block at a time."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import scipy.sparse
import zarr
from scipy.signal import lfilter


@dataclass(frozen=True)
class Field:
    """Each row is a random place in the unit square, and each column a time.

    The values are a cubic spline through ``knots``² independent AR(0.5) series, of about unit
    variance, plus noise of 0.1.
    """

    n_rows: int
    n_columns: int
    knots: int = 64
    missing: float = 0.1
    block_rows: int = 10_000

    @cached_property
    def series(self) -> np.ndarray:
        shocks = np.random.default_rng(0).normal(size=((self.knots + 3) ** 2, self.n_columns))
        return (1.8 * lfilter([1], [1, -0.5], shocks)).astype(np.float32)

    def starts(self) -> range:
        return range(0, self.n_rows, self.block_rows)

    def block(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        """The true values of a block of rows, and which of them are hidden."""
        size = min(self.block_rows, self.n_rows - start)
        rng = np.random.default_rng([1, start])
        within, cell = np.modf(rng.random((2, size, 1)) * self.knots)
        distance = np.abs(within + 1 - np.arange(4))
        spline = (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
        knot = cell.astype(int) + np.arange(4)
        weights = spline[0][:, :, None] * spline[1][:, None, :]
        knots = knot[0][:, :, None] * (self.knots + 3) + knot[1][:, None, :]
        parts = weights.astype(np.float32).ravel(), knots.ravel(), 16 * np.arange(size + 1)
        truth = scipy.sparse.csr_array(parts, shape=(size, len(self.series))) @ self.series
        truth += 0.1 * rng.standard_normal(truth.shape, np.float32)
        return truth, rng.random(truth.shape, np.float32) < self.missing

    def with_gaps(self) -> np.ndarray:
        blocks = map(self.block, self.starts())
        return np.vstack([np.where(hidden, np.nan, truth) for truth, hidden in blocks])

    def write(self, path: Path) -> Path:
        shape, chunks = (self.n_rows, self.n_columns), (self.block_rows, self.n_columns)
        store = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4", fill_value=np.nan)
        for start in self.starts():
            truth, hidden = self.block(start)
            store[start : start + len(truth)] = np.where(hidden, np.nan, truth)
        return path

    def rmse(self, filled: object) -> float:
        total, count = 0.0, 0
        for start in self.starts():
            truth, hidden = self.block(start)
            misses = (np.asarray(filled[start : start + len(truth)]) - truth)[hidden]
            total, count = total + np.square(misses, dtype=float).sum(), count + len(misses)
        return float(np.sqrt(total / count))

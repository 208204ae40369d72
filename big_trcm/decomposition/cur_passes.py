"""The passes behind `cur`, over a matrix with its longer side as rows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from big_trcm.decomposition.cur_selection import best_core, cheap_core, largest_volume, pivots
from big_trcm.decomposition.hooi import check_not_zero
from big_trcm.decomposition.multilinear import energy
from big_trcm.decomposition.svd_matrix import Band, Matrix
from big_trcm.decomposition.svd_solving import Solver
from big_trcm.decomposition.svd_standardizing import Lines, Side, Standardized, standardize
from big_trcm.engine.sweeps import Sweeper

POOL_PER_LINE = 10
#: What a band needs for each cell of the thin matrices that it returns.
PROJECTING_BYTES = 24


@dataclass(frozen=True, eq=False)
class Live:
    """The ``rows`` and ``columns`` that are not empty, divided by ``unit``, a power of two."""

    raw: Matrix
    ready: Standardized
    rows: np.ndarray
    columns: np.ndarray
    unit: float

    @classmethod
    def of(cls, source: Sweeper) -> "Live":
        ready = standardize(source, Side(Lines()), Side(Lines()))
        if ready.n_gaps:
            raise ValueError(
                f"The data has {ready.n_gaps} missing cells outside wholly missing rows and "
                "columns, but CUR needs complete lines. Fill the gaps first, with `impute` or "
                "`fraa`."
            )
        check_not_zero(ready.largest)
        rows, columns = np.flatnonzero(ready.live_rows), np.flatnonzero(ready.live_columns)
        unit = math.ldexp(0.5, math.frexp(ready.largest)[1])
        return cls(Matrix(source), ready, rows, columns, unit)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), len(self.columns)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Some of the rows, which are given in ascending order."""
        wanted = np.zeros(self.raw.shape[0], bool)
        wanted[self.rows[rows]] = True
        _, parts = self.raw.sweep(_take, by_row=[wanted], label="taking rows")
        found = np.concatenate([at[wanted[at]] for at in self.raw.source.tiles.rows])
        return _scaled(np.vstack(parts)[np.argsort(found)], self.columns, self.unit)

    def project(self, basis: np.ndarray, columns: Any) -> tuple[np.ndarray, np.ndarray, float]:
        """One pass: the product with a basis, some columns, and the energy outside the basis."""
        height, width = max(map(len, self.raw.source.tiles.rows)), basis.shape[1]
        outside, parts = self.raw.sweep(
            _project,
            *(self.columns, self.unit, basis, columns),
            label="projecting",
            extra_bytes=PROJECTING_BYTES * height * (width + len(columns)),
        )
        kept = self.raw.in_row_order(parts).T[self.rows]
        return kept[:, :width], kept[:, width:], outside


def _scaled(block: np.ndarray, live: np.ndarray, unit: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN is harmless.
        return np.divide(
            block if len(live) == block.shape[1] else block[:, live], unit, dtype=float
        )


def _take(band: Band, wanted: np.ndarray) -> tuple[int, np.ndarray]:
    return 0, band.dense(np.flatnonzero(wanted))


def _project(
    band: Band, live: np.ndarray, unit: float, basis: np.ndarray, columns: np.ndarray
) -> tuple[float, np.ndarray]:
    outside, kept = 0.0, []
    height = max(band.height // (4 * len(band.tiles)), 1)  # Two copies then stay in cache.
    for panel in replace(band, height=height).panels():
        rows = _scaled(band.dense(panel), live, unit)
        rows[np.isnan(rows[:, 0])] = 0
        product = rows @ basis
        kept.append(np.hstack([product, rows[:, columns]]))
        if len(columns):  # Only the last pass reports an error.
            rows -= np.matmul(product, basis.T, out=np.empty_like(rows))
            outside += energy(rows)
    return outside, np.vstack(kept).T


def by_singular_vectors(
    matrix: Live, counts: tuple[int, ...], seed: int, rtol: float, max_iter: int
) -> tuple[np.ndarray, np.ndarray, float, int]:
    """Pivot on the best approximation of about the same rank, from which noise is gone."""
    rank = min(max(counts), *matrix.shape)
    found = Solver(matrix.ready, rank, rtol, max_iter, seed).solve()
    scores = matrix.project(found.vectors, np.arange(0))[0]
    loadings = found.vectors * np.linalg.norm(scores, axis=0)
    return pivots(scores, counts[0]), pivots(loadings, counts[1]), found.error, found.n_iter


def by_volume(
    matrix: Live, counts: tuple[int, ...], n_trials: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    rng, height = np.random.default_rng(seed), matrix.shape[0]
    pool = np.sort(rng.choice(height, min(height, POOL_PER_LINE * max(counts)), replace=False))
    rows, columns = largest_volume(matrix.take(pool), counts[0], counts[1], n_trials, rng)
    return pool[rows], columns


def join(
    matrix: Live, rows: np.ndarray, columns: np.ndarray, core: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """``C``, the core, ``R`` and the error, all worked out in orthonormal bases of the lines."""
    r = matrix.take(rows)
    row_basis, right = np.linalg.qr(r.T)
    product, c, outside = matrix.project(row_basis, columns)
    column_basis, left = np.linalg.qr(c)
    target = column_basis.T @ product
    problem = (left, target, right.T)
    u = best_core(*problem) if core == "best" else cheap_core(c[rows], *problem)
    missed = energy(product - column_basis @ (left @ u @ right.T))
    whole_c = np.full((matrix.raw.shape[0], len(columns)), np.nan, matrix.raw.dtype)
    whole_r = np.full((len(rows), matrix.raw.shape[1]), np.nan, matrix.raw.dtype)
    whole_c[matrix.rows], whole_r[:, matrix.columns] = c * matrix.unit, r * matrix.unit
    error = math.sqrt((outside + missed) / (outside + energy(product)))
    return whole_c, u / matrix.unit, whole_r, error

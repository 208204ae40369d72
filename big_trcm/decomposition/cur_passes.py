"""The passes behind `cur`, over a matrix with its longer side as rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from big_trcm.data.survey import survey
from big_trcm.decomposition.cur_selection import best_core, cheap_core, largest_volume, pivots
from big_trcm.decomposition.hooi import check_not_zero
from big_trcm.decomposition.multilinear import energy
from big_trcm.decomposition.svd_solving import Solver
from big_trcm.decomposition.svd_standardizing import Lines, Side, standardize
from big_trcm.engine.blocks import RowBlocks, take_rows
from big_trcm.engine.passes import Engine
from big_trcm.engine.sweeps import Sweeper

POOL_PER_LINE = 10
PROJECTING_BYTES = 32


@dataclass(frozen=True, eq=False)
class Matrix:
    """The ``rows`` and ``columns`` that are not empty, divided by ``unit``, a power of two."""

    engine: Engine
    blocks: RowBlocks
    rows: np.ndarray
    columns: np.ndarray
    unit: float

    @classmethod
    def of(cls, engine: Engine, blocks: RowBlocks) -> "Matrix":
        found = survey(engine, blocks)
        rows, columns = np.flatnonzero(found.row_counts), np.flatnonzero(found.column_counts)
        if n_gaps := len(rows) * len(columns) - found.column_counts.sum():
            raise ValueError(
                f"The data has {n_gaps} missing cells outside wholly missing rows and columns, but "
                "CUR needs complete lines. Fill the gaps first, with `impute` or `fraa`."
            )
        largest = max(-found.lowest.min(), found.highest.max())
        check_not_zero(largest)
        return cls(engine, blocks, rows, columns, math.ldexp(0.5, math.frexp(largest)[1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), len(self.columns)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return _scaled(
            take_rows(self.engine, self.blocks, self.rows[rows]), self.columns, self.unit
        )

    def project(self, basis: np.ndarray, columns: Any) -> tuple[np.ndarray, np.ndarray, float]:
        """One pass: the product with a basis, some columns, and the energy outside the basis."""
        shared = (self.columns, self.unit, basis, columns)
        kept, outside = np.empty((self.blocks.shape[0], basis.shape[1] + len(columns))), 0.0
        for rows, (part, missed) in self.blocks.map(
            self.engine, _project, *shared, label="projecting", cell_bytes=PROJECTING_BYTES
        ):
            kept[rows] = part
            outside += missed
        return kept[self.rows, : basis.shape[1]], kept[self.rows, basis.shape[1] :], outside


def _scaled(block: np.ndarray, live: np.ndarray, unit: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN is harmless.
        return np.divide(
            block if len(live) == block.shape[1] else block[:, live], unit, dtype=float
        )


def _project(
    block: np.ndarray, live: np.ndarray, unit: float, basis: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, float]:
    block = _scaled(block, live, unit)
    block[np.isnan(block[:, 0])] = 0
    product = block @ basis
    kept = np.hstack([product, block[:, columns]])
    if len(columns):  # Only the last pass reports an error.
        block -= product @ basis.T
    return kept, energy(block)


def by_singular_vectors(
    matrix: Matrix, counts: tuple[int, ...], seed: int, rtol: float, max_iter: int
) -> tuple[np.ndarray, np.ndarray, float, int]:
    """Pivot on the best approximation of about the same rank, from which noise is gone."""
    ready = standardize(Sweeper.of_blocks(matrix.engine, matrix.blocks), *[Side(Lines())] * 2)
    rank = min(max(counts), *matrix.shape)
    found = Solver(ready, rank, rtol, max_iter, seed).solve()
    scores = matrix.project(found.vectors, np.arange(0))[0]
    loadings = found.vectors * np.linalg.norm(scores, axis=0)
    return pivots(scores, counts[0]), pivots(loadings, counts[1]), found.error, found.n_iter


def by_volume(
    matrix: Matrix, counts: tuple[int, ...], n_trials: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    rng, height = np.random.default_rng(seed), matrix.shape[0]
    pool = np.sort(rng.choice(height, min(height, POOL_PER_LINE * max(counts)), replace=False))
    rows, columns = largest_volume(matrix.take(pool), counts[0], counts[1], n_trials, rng)
    return pool[rows], columns


def join(
    matrix: Matrix, rows: np.ndarray, columns: np.ndarray, core: str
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
    whole_c = np.full((matrix.blocks.shape[0], len(columns)), np.nan, matrix.blocks.dtype)
    whole_r = np.full((len(rows), matrix.blocks.shape[1]), np.nan, matrix.blocks.dtype)
    whole_c[matrix.rows], whole_r[:, matrix.columns] = c * matrix.unit, r * matrix.unit
    error = math.sqrt((outside + missed) / (outside + energy(product)))
    return whole_c, u / matrix.unit, whole_r, error

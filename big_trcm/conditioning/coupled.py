"""The conditional mean when the rows of different blocks are correlated.

Solving blocks on their own and repeating can diverge, so this is one conjugate-gradient solve
over all blocks. Its vectors hold only the gaps.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.conditioning.products import gap_precisions
from big_trcm.conditioning.routes import CELL_BYTES, Coupled
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.halos import halos, mean_halo
from big_trcm.engine.handles import Deferred, Handle, Kept, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.engine.strips import map_columns
from big_trcm.engine.vectors import BlockVector
from big_trcm.linalg.conjugate_gradients import Iterate, Solution, conjugate_gradients
from big_trcm.linalg.kronecker import solve_all
from big_trcm.linalg.maps import footprint
from big_trcm.linalg.operators import Covariance, Identity
from big_trcm.linalg.roots import whitening
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision

_VECTORS_ALIVE = 9
# Reading this many blocks for each costs as much as cutting them into columns and back.
_WIDEST_HALO = 8


@dataclass(frozen=True, eq=False)
class Shelved:
    """A `BlockVector` without its engine."""

    shelf: Shelf
    parts: Sequence[Kept]
    factor: float

    @classmethod
    def of(cls, vector: BlockVector) -> "Shelved":
        return cls(vector.shelf, vector.parts, vector.factor)


class GapSystem:
    """The precision among the NaN cells of some blocks. Its vectors have a part for each block."""

    def __init__(
        self, engine: Engine, part: Coupled, n_gaps: int, others: Sequence[Covariance]
    ) -> None:
        blocks, coupling = part.blocks, part.coupling
        self._engine, self._part, self._others = engine, part, others
        self._peak_bytes = CELL_BYTES * blocks.block_cells
        in_memory = engine.fits(_VECTORS_ALIVE * 8 * n_gaps)
        shelf = Shelf() if in_memory else engine.scratch_shelf(_VECTORS_ALIVE * 8 * n_gaps)
        row_precisions = coupling.diagonal()
        tasks = [
            (handle, row_precisions[rows], others, shelf)
            for rows, handle in zip(blocks.rows, blocks.handles, strict=True)
        ]
        found = engine.map(_find_gaps, tasks, label="finding gaps", peak_bytes=self._peak_bytes)
        self.gaps, precisions = zip(*found, strict=True)
        self.diagonal = BlockVector(engine, shelf, precisions)
        self._halos = None if _prefers_strips(engine, part) else halos(coupling.direct, blocks.rows)
        self._loadings = [coupling.loadings[rows] for rows in blocks.rows]
        self._shapes = [(len(rows), blocks.shape[1]) for rows in blocks.rows]

    def adopt(self, vector: Shelved) -> BlockVector:
        """An earlier run's vector, moved to memory or to scratch to be with this run's."""
        shelf = self.diagonal.fresh_shelf()
        tasks = [(shelf, part) for part in vector.parts]
        parts = self._engine.map(Shelf.put, tasks, label="resuming", peak_bytes=self._peak_bytes)
        return BlockVector(self._engine, shelf, list(parts), vector.factor)

    def precondition(self, vector: BlockVector) -> BlockVector:
        return vector.divide(self.diagonal)

    def multiply(self, vector: BlockVector) -> BlockVector:
        parts = zip(vector.parts, self.gaps, self._shapes, strict=True)
        return self.pull([Deferred(_spread, args) for args in parts]) * vector.factor

    def pull(self, blocks: Sequence[Handle]) -> BlockVector:
        """The precision of all cells times these blocks, read in the gaps."""
        engine, peak_bytes, scores = self._engine, self._peak_bytes, None
        if self._loadings[0].size:
            pairs = [(part.T, block) for part, block in zip(self._loadings, blocks, strict=True)]
            scores = engine.reduce(
                np.matmul, pairs, operator.add, label="solving", peak_bytes=peak_bytes
            )
        direct, target = self._along_rows(blocks), self.diagonal.fresh_shelf()
        tasks = [
            (handle, part, scores, self._others, at, target)
            for handle, part, at in zip(direct.handles, self._loadings, self.gaps, strict=True)
        ]
        parts = engine.map(_finish_product, tasks, label="solving", peak_bytes=peak_bytes)
        return BlockVector(engine, target, list(parts))

    def _along_rows(self, handles: Sequence[Handle]) -> RowBlocks:
        blocks = replace(self._part.blocks, dtype=np.dtype(float), handles=handles)
        if self._halos is not None:
            return replace(blocks, handles=[halo.product(handles) for halo in self._halos])
        covariance = self._part.covariance
        held = footprint(whitening(covariance))
        return map_columns(
            self._engine, blocks, covariance.solve, label="solving", extra_bytes=held
        )


def solve_coupled(
    engine: Engine,
    part: Coupled,
    n_gaps: int,
    others: Sequence[Covariance],
    *,
    rtol: float,
    max_iter: int,
) -> Solution[Shelved]:
    """The conditional mean of the NaN cells of the part's residuals: a vector over its blocks."""
    with engine.stages.stage("solving", (Iterate, Solution, Shelved)) as stage:
        if isinstance(kept := stage.restore(), Solution):
            return kept
        system = GapSystem(engine, part, n_gaps, others)
        kept = kept and replace(kept, vectors=tuple(map(system.adopt, kept.vectors)))
        found = conjugate_gradients(
            system.multiply,
            system.pull(part.blocks.deferred(np.nan_to_num).handles) * -1.0,
            system.precondition,
            rtol=rtol,
            max_iter=max_iter,
            resume=kept,
            report=lambda at: stage.keep(replace(at, vectors=tuple(map(Shelved.of, at.vectors)))),
        )
        solution = found.with_value(Shelved.of(found.value))
        stage.keep(solution, last=True)
    return solution


def _prefers_strips(engine: Engine, part: Coupled) -> bool:
    """Whether halos would read each block many times, and a task has room for whole columns."""
    if not isinstance(part.covariance, InverseCholesky | SparsePrecision):
        return False
    needed = footprint(whitening(part.covariance)) + CELL_BYTES * part.covariance.size
    wide = mean_halo(part.coupling.direct, part.blocks.rows) > _WIDEST_HALO
    return wide and needed <= engine.plan.budget // 2


def _find_gaps(
    block: np.ndarray, row_precisions: np.ndarray, others: Sequence[Covariance], shelf: Shelf
) -> tuple[Kept, Kept]:
    gaps = np.flatnonzero(np.isnan(block))
    return shelf.put(gaps), shelf.put(gap_precisions(row_precisions, others, gaps))


def _spread(values: np.ndarray, gaps: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    block = np.zeros(shape)
    block.ravel()[gaps] = values
    return block


def _finish_product(
    direct: np.ndarray,
    loadings: np.ndarray,
    scores: np.ndarray | None,
    others: Sequence[Covariance],
    gaps: np.ndarray,
    shelf: Shelf,
) -> Kept:
    block = direct if scores is None else direct - loadings @ scores
    factors = [Identity(len(block)), *others]
    return shelf.put(solve_all(factors, block.reshape([f.size for f in factors])).take(gaps))

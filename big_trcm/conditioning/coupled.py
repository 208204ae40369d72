"""The conditional mean when the rows of different blocks are correlated.

Solving blocks on their own and repeating can diverge, so this is one conjugate-gradient solve
over all blocks. Its vectors hold only the gaps.
"""

import operator
from collections.abc import Sequence

import numpy as np

from big_trcm.conditioning.products import gap_precisions
from big_trcm.conditioning.routes import CELL_BYTES
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.halos import halos
from big_trcm.engine.handles import Deferred, Handle, Kept, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.engine.vectors import BlockVector
from big_trcm.linalg.conjugate_gradients import Solution, conjugate_gradients
from big_trcm.linalg.coupling import Coupling
from big_trcm.linalg.kronecker import solve_all
from big_trcm.linalg.operators import Covariance, Identity

_VECTORS_ALIVE = 9


class GapSystem:
    """The precision among the NaN cells of some blocks. Its vectors have a part for each block."""

    def __init__(
        self,
        engine: Engine,
        blocks: RowBlocks,
        n_gaps: int,
        coupling: Coupling,
        others: Sequence[Covariance],
    ) -> None:
        self._engine, self._others = engine, others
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
        self._halos = halos(coupling.direct, blocks.rows)
        self._loadings = [coupling.loadings[rows] for rows in blocks.rows]
        self._shapes = [(len(rows), blocks.shape[1]) for rows in blocks.rows]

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
        target = self.diagonal.fresh_shelf()
        tasks = [
            (halo.product(blocks), part, scores, self._others, at, target)
            for halo, part, at in zip(self._halos, self._loadings, self.gaps, strict=True)
        ]
        parts = engine.map(_finish_product, tasks, label="solving", peak_bytes=peak_bytes)
        return BlockVector(engine, target, list(parts))


def solve_coupled(
    engine: Engine,
    residuals: RowBlocks,
    n_gaps: int,
    coupling: Coupling,
    others: Sequence[Covariance],
    *,
    rtol: float,
    max_iter: int,
) -> Solution[BlockVector]:
    """The conditional mean of the NaN cells of ``residuals``: one part for each block."""
    system = GapSystem(engine, residuals, n_gaps, coupling, others)
    rhs = system.pull(residuals.deferred(np.nan_to_num).handles) * -1.0
    return conjugate_gradients(
        system.multiply, rhs, system.precondition, rtol=rtol, max_iter=max_iter
    )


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

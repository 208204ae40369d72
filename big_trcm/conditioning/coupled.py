"""The conditional mean when the rows of different blocks are correlated.

Solving blocks on their own and repeating can diverge, so this is one conjugate-gradient solve
over all blocks. Its vectors hold only the gaps.
"""

import operator
from collections.abc import Sequence

import numpy as np

from big_trcm.conditioning.gaps import gap_precisions
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.halos import halos
from big_trcm.engine.handles import Deferred, Handle, Kept, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.engine.vectors import BlockVector
from big_trcm.linalg.conjugate_gradients import Solution, conjugate_gradients
from big_trcm.linalg.coupling import Coupling
from big_trcm.linalg.kronecker import solve_all
from big_trcm.linalg.operators import Covariance, Identity

CELL_BYTES = 48
_VECTORS_ALIVE = 9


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
    peak_bytes = CELL_BYTES * residuals.block_cells
    in_memory = engine.fits(_VECTORS_ALIVE * 8 * n_gaps)
    shelf = Shelf() if in_memory else engine.scratch_shelf(_VECTORS_ALIVE * 8 * n_gaps)
    row_precisions = coupling.diagonal()
    tasks = [
        (handle, row_precisions[rows], others, shelf)
        for rows, handle in zip(residuals.rows, residuals.handles, strict=True)
    ]
    found = engine.map(_find_gaps, tasks, label="finding gaps", peak_bytes=peak_bytes)
    gaps, precisions = zip(*found, strict=True)
    diagonal = BlockVector(engine, shelf, precisions)
    block_halos = halos(coupling.direct, residuals.rows)
    loadings = [coupling.loadings[rows] for rows in residuals.rows]
    shapes = [(len(rows), residuals.shape[1]) for rows in residuals.rows]

    def precision_in_gaps(blocks: Sequence[Handle]) -> BlockVector:
        scores = None
        if coupling.loadings.size:
            pairs = [(part.T, block) for part, block in zip(loadings, blocks, strict=True)]
            scores = engine.reduce(
                np.matmul, pairs, operator.add, label="solving", peak_bytes=peak_bytes
            )
        target = diagonal.fresh_shelf()
        tasks = [
            (halo.product(blocks), part, scores, others, at, target)
            for halo, part, at in zip(block_halos, loadings, gaps, strict=True)
        ]
        parts = engine.map(_finish_product, tasks, label="solving", peak_bytes=peak_bytes)
        return BlockVector(engine, target, list(parts))

    def multiply(vector: BlockVector) -> BlockVector:
        blocks = [Deferred(_spread, args) for args in zip(vector.parts, gaps, shapes, strict=True)]
        return precision_in_gaps(blocks) * vector.factor

    rhs = precision_in_gaps(residuals.deferred(np.nan_to_num).handles) * -1.0
    return conjugate_gradients(
        multiply, rhs, lambda vector: vector.divide(diagonal), rtol=rtol, max_iter=max_iter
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

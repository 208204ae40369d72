"""The singular triplets of a matrix in blocks: all if it is small, else the leading ones."""

from dataclasses import dataclass

import numpy as np

from big_trcm.decomposition.svd_solving import Solver, triplets
from big_trcm.decomposition.svd_standardizing import Standardized
from big_trcm.engine.blocks import RowBlocks, take_rows
from big_trcm.engine.passes import Engine
from big_trcm.engine.sweeps import Sweeper

# The vectors are held by the driver, so they may have this many cells.
_MOST_CELLS = 2**23
_LONGEST_SHORT_SIDE = 2048
_USUAL_RANK = 64
_RTOL = 1e-3
_MOST_PASSES = 20


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The matrix is ``u @ diag(sqrt(squares)) @ v.T``, and ``n_discarded`` more components whose
    squares average ``discarded``."""

    u: np.ndarray
    squares: np.ndarray
    v: np.ndarray
    discarded: float = 0.0
    n_discarded: int = 0

    @classmethod
    def of(cls, engine: Engine, blocks: RowBlocks, rank: int | None, seed: int) -> "Spectrum":
        short, long = sorted(blocks.shape)
        small = short * long <= _MOST_CELLS and short <= _LONGEST_SHORT_SIDE
        if small:
            matrix = take_rows(engine, blocks, np.arange(blocks.shape[0]))
            u, values, vt = np.linalg.svd(np.asarray(matrix, float), full_matrices=False)
            energy, rank = np.vdot(values, values), min(rank or short, short)
            u, squares, v = u[:, :rank], values[:rank] ** 2, vt[:rank].T
        else:
            rank = min(rank or min(_USUAL_RANK, max(_MOST_CELLS // long, 8)), short)
            data = Standardized.plain(Sweeper.of_blocks(engine, blocks))
            solver = Solver(data, rank, _RTOL, _MOST_PASSES, seed)
            tall, values, v = triplets(data, solver.solve().vectors)
            u = take_rows(engine, tall, np.arange(blocks.shape[0])).astype(float)
            energy, squares = solver.energy, values**2
        n_discarded = short - rank
        discarded = max(energy - squares.sum(), 0) / n_discarded if n_discarded else 0.0
        return cls(u, squares, v, float(discarded), n_discarded)

    @property
    def levels(self) -> np.ndarray:
        """The squares, then the typical discarded one, then zero."""
        return np.r_[self.squares, self.discarded, 0]

"""The costs of `conditional_mean`."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

import scipy.sparse

from big_trcm.conditioning.known import Known
from big_trcm.conditioning.routes import CELL_BYTES
from big_trcm.data.costs import book_delivery, book_survey
from big_trcm.data.labelled import Labelled
from big_trcm.engine.block_costs import Cut, book_blocks, book_regroup
from big_trcm.engine.costs import Costs
from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Diagonal, Identity
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision

# A covariance in safe units, inverted or multiplied out, reordered, and cut into halos.
_FACTOR_COPIES = 8
# The solver's vectors over the gaps, and their places.
_GAP_BYTES = 96


def conditional_mean_costs(
    costs: Costs, x: Labelled, known: Known, draws: int | None, written: bool
) -> None:
    blocks = book_blocks(costs, x.values, known.layout, x.dtype)
    book_survey(costs, blocks)
    (n_rows, width), long = blocks.shape, known.factors[0]
    parts = long.blocks if isinstance(long, BlockDiagonal) else [long]
    if draws or any(isinstance(part, SparsePrecision) for part in parts):
        costs.unbounded = "draws= and a SparsePrecision may need factors of unknown size"
    n_gaps, held = costs.missing * n_rows * width, sum(map(_nbytes, known.factors))
    costs.hold(costs.either(0, _FACTOR_COPIES * held + 64 * n_rows), "the covariances")
    solved = Cut.even(blocks.shape, x.dtype, costs.plan.block_bytes // (8 * width))
    if costs.at_worst and not isinstance(long, Identity | Diagonal):
        # Rows that depend on each other are solved in one task, as far as the budget allows.
        height = max(min(costs.plan.budget // (CELL_BYTES * width), n_rows), 1)
        solved = Cut(blocks.shape, x.dtype, height, solved.n_bands)
        costs.shelf(_GAP_BYTES * n_gaps, certain=False)
        if any(isinstance(part, InverseCholesky) for part in parts):
            costs.shelf(16 * n_rows * width, certain=False)
        costs.passes = math.inf
    solved = book_regroup(costs, blocks, solved, shuffled=costs.at_worst)
    costs.shelf(8 * n_gaps, certain=False)
    if costs.at_worst:
        used_bytes = (CELL_BYTES + _GAP_BYTES * costs.missing / 2) * solved.cells
        solved.run(costs, "solving for the gaps", CELL_BYTES, used_bytes=used_bytes)
    book_delivery(costs, x, solved, written, CELL_BYTES)


def _nbytes(value: Any) -> int:
    """The size of the arrays in an operator."""
    if isinstance(value, tuple):
        return sum(map(_nbytes, value))
    if is_dataclass(value):
        return sum(_nbytes(getattr(value, field.name)) for field in fields(value))
    return 12 * value.nnz if scipy.sparse.issparse(value) else getattr(value, "nbytes", 0)

"""The costs of `svd`, and of the completion that it shares with `fraa`."""

from typing import Any

import numpy as np
import scipy.sparse

from big_trcm.data.costs import book_survey
from big_trcm.decomposition.fraa_completion import SPARE_VECTORS, START_PASSES, STEP_COPIES
from big_trcm.decomposition.fraa_selection import SAMPLE_COPIES, sample_size
from big_trcm.decomposition.svd_krylov import basis_width, block_width
from big_trcm.decomposition.svd_matrix import gram_bytes
from big_trcm.decomposition.svd_solving import FIRST_RANK, QR_BYTES, USUAL_PASSES, gram_cost
from big_trcm.decomposition.svd_standardizing import Side
from big_trcm.engine.block_costs import (
    Cut,
    book_blocks_of,
    book_gathering,
    book_lazy,
    book_sample,
    book_sweeper,
)
from big_trcm.engine.costs import Costs
from big_trcm.engine.layout import Layout

# Each line's counts, weights and sums, as they arrive, joined, and in order.
_LINE_BYTES = 112
# A block, its image, what lies outside the basis, and the copies that orthonormalizing makes.
_BLOCKS_ALIVE = 8


def svd_costs(
    costs: Costs,
    values: Any,
    layout: Layout,
    dtype: np.dtype,
    wanted: float,
    sides: list[Side],
    max_iter: int,
) -> None:
    """For the tall matrix of ``layout``. ``wanted`` is a rank, or a share of the energy."""
    (n_rows, n_columns), sparse = layout.matrix_shape, scipy.sparse.issparse(values)
    rank = int(wanted) if wanted >= 1 else costs.either(min(FIRST_RANK, n_columns), n_columns)
    bands = book_sweeper(costs, values, layout, dtype)
    plain, n_sweeps = all(side.is_plain for side in sides), 1 + sum(side.scale for side in sides)
    if costs.at_worst or not plain:  # Plain data in extreme units is standardized too.
        book_standardizing(costs, bands, n_sweeps + plain)
    if costs.at_worst and costs.missing and values.dtype.kind == "f" and not sparse:
        blocks = book_blocks_of(costs, bands)
        costs.hold(40 * n_rows, "the means of the rows")
        book_survey(costs, blocks)
        if wanted < 1:
            book_validation(costs, blocks)
        book_completion(costs, blocks, rank + 2, max_iter)
        blocks.run(costs, "filling gaps", 24, passes=0)
        costs.shelf(blocks.nbytes)
        book_standardizing(costs, blocks, n_sweeps)
        book_solver(costs, blocks, rank, max_iter, sparse, passes=False)
    book_solver(costs, bands, rank, max_iter, sparse)

    rank = rank if wanted >= 1 or costs.at_worst else 1
    factor = Cut((n_rows, rank), dtype, bands.height, bands.n_bands)
    costs.shelf(factor.nbytes)
    bands.sweep(costs, "projecting", QR_BYTES * rank * bands.height)
    costs.borrow(
        5 * 8 * rank * (bands.n_bands * min(rank, bands.height) + n_columns), "the factors"
    )
    if costs.fits(factor.nbytes) or type(values) is np.ndarray:
        book_gathering(costs, factor)
    else:
        book_lazy(costs, factor)
    costs.passes -= 1  # The result does not count a pass over a factor.
    costs.output_bytes += (n_rows + n_columns + 1) * rank * dtype.itemsize


def book_standardizing(costs: Costs, bands: Cut, passes: int) -> None:
    costs.borrow(_LINE_BYTES * sum(bands.shape), "the means of the rows")
    bands.sweep(costs, "finding the means", passes=passes, summand_bytes=24 * bands.shape[1])


def book_solver(
    costs: Costs, bands: Cut, rank: int, max_iter: int, sparse: bool, passes: bool = True
) -> None:
    """Book a `Solver`. Lanczos gives way to the Gram matrix once it has spent as much."""
    size, before = bands.shape[1], costs.passes
    width = block_width(rank, size)
    price = gram_cost(bands.shape, width, 0 if sparse else costs.plan.budget - bands.band_bytes)
    if price <= costs.either(USUAL_PASSES, max(max_iter, USUAL_PASSES)):
        # The task's bytes allow for the partial sums of a few tasks, but not for a deep tree.
        sums = costs.either(0, 4 * size**2)
        bands.sweep(costs, "forming the Gram matrix", gram_bytes(size), summand_bytes=sums)
        costs.borrow(32 * size**2, "the Gram matrix")
    if costs.at_worst or price > USUAL_PASSES:
        block_bytes, room = 8 * size * width, basis_width(size, width, costs.plan.budget // 2)
        reached = costs.either(min(room, 2 * width), room)
        nbytes = 16 * size * reached + 40 * reached**2 + _BLOCKS_ALIVE * block_bytes
        costs.borrow(nbytes, "the Krylov basis")
        sent = size * width * bands.dtype.itemsize
        count = costs.either(1 if width == size else min(2, max_iter), max_iter + 1)
        sizes = {"summand_bytes": sent, "operand_bytes": sent}
        bands.sweep(costs, "refining the subspace", 2 * block_bytes, passes=count, **sizes)
    costs.passes = costs.passes if passes else before


def book_completion(costs: Costs, blocks: Cut, rank: int, max_iter: int) -> None:
    """Book `complete`."""
    basis_bytes = 8 * blocks.shape[1] * min(rank + SPARE_VECTORS, blocks.shape[1])
    costs.borrow(_BLOCKS_ALIVE * basis_bytes, "the basis")
    blocks.run(
        costs,
        "completing",
        STEP_COPIES * blocks.dtype.itemsize,
        passes=1 + START_PASSES + costs.either(1, max_iter),
        summand_bytes=basis_bytes,
        operand_bytes=2 * basis_bytes,
    )


def book_validation(costs: Costs, blocks: Cut) -> int:
    """Book `sample_rows`, and the search for a rank on them. Returns their number."""
    n_rows = min(sample_size(blocks.shape[1]), blocks.shape[0])
    book_sample(costs, blocks, n_rows)
    cells = n_rows * blocks.shape[1]
    costs.borrow(SAMPLE_COPIES * cells * costs.either(1, blocks.dtype.itemsize), "a sample")
    return n_rows

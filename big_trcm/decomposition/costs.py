"""The costs of `cur`, `fraa` and `ifraa`."""

import math

from big_trcm.data.costs import book_delivery, book_survey
from big_trcm.data.labelled import Labelled
from big_trcm.decomposition.cur_passes import POOL_PER_LINE, PROJECTING_BYTES
from big_trcm.decomposition.svd_costs import (
    book_completion,
    book_solver,
    book_standardizing,
    book_validation,
)
from big_trcm.engine.block_costs import book_blocks, book_cache, book_regroup, book_sweeper
from big_trcm.engine.costs import Costs
from big_trcm.engine.layout import Layout

# The long factors as they are gathered, without their empty lines, and orthonormalized.
_FACTORS_ALIVE = 3


def cur_costs(
    costs: Costs, x: Labelled, layout: Layout, counts: tuple[int, int], core: str, max_iter: int
) -> None:
    """For the tall matrix of ``layout``, of which ``counts`` rows and columns are chosen."""
    bands = book_sweeper(costs, x.values, layout, x.dtype)
    (n_rows, n_columns), rank = bands.shape, min(max(counts), bands.shape[1])
    book_standardizing(costs, bands, passes=1)
    if core == "best":
        book_solver(costs, bands, rank, max_iter, sparse=False)
    else:
        pool = min(POOL_PER_LINE * max(counts), n_rows)
        costs.borrow(32 * pool * n_columns, "a sample of the rows")
    # Each core takes two passes of one kind and one of the other: for rows, and for products.
    bands.sweep(costs, "projecting", PROJECTING_BYTES * bands.height * sum(counts), passes=3)
    costs.borrow(8 * _FACTORS_ALIVE * (n_rows + n_columns) * sum(counts), "the factors")
    cells = n_rows * counts[1] + counts[0] * n_columns
    costs.output_bytes += x.dtype.itemsize * cells + 8 * math.prod(counts)


def fraa_costs(
    costs: Costs,
    x: Labelled,
    layout: Layout,
    rank: int | None,
    n_clusters: int | None,
    max_iter: int,
    written: bool,
) -> None:
    """For the tall matrix of ``layout``. A rank or a number of clusters of None is chosen."""
    blocks = book_cache(costs, book_blocks(costs, x.values, layout, x.dtype))
    book_survey(costs, blocks)
    n_sampled = book_validation(costs, blocks) if rank is None or n_clusters != 1 else 0
    rank = rank or costs.either(1, min(n_sampled, blocks.shape[1]))
    book_completion(costs, blocks, rank, max_iter)
    if n_clusters != 1 and costs.at_worst:
        book_regroup(costs, blocks, blocks, shuffled=True)
        costs.passes = math.inf  # Each batch of clusters is completed in passes of its own.
        bases = 8 * blocks.shape[1] * min(rank * (n_clusters or n_sampled), blocks.shape[0])
        costs.hold(bases + 24 * blocks.shape[0], "the bases of the clusters")
    book_delivery(costs, x, blocks, written, 4 * x.dtype.itemsize)

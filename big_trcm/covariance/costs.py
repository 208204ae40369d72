"""The costs of `sparse_covariance`."""

import math
from typing import NamedTuple

from big_trcm.covariance.edge_search import (
    EDGE_BYTES,
    PAIR_BYTES,
    REMEDY,
    reads_columns,
    tile_plan,
    too_many_edges,
)
from big_trcm.covariance.thresholding import edge_dtype
from big_trcm.data.labelled import Labelled
from big_trcm.engine.block_costs import book_blocks
from big_trcm.engine.blocks import index_dtype
from big_trcm.engine.costs import Costs
from big_trcm.engine.layout import Layout

# A line's moments and scale, in the job and in its panel; a pair of panels in a list and a task.
_LINE_BYTES, _PANEL_PAIR_BYTES, _TILE_BYTES = 200, 200, 1000
# The driver's peak for each edge while `top_k` are ranked, and while pieces are gathered.
_RANKED_BYTES, _GATHERED_COPIES = 240, 2
# Without gaps, a task holds float32 scores and products, and more only for the edges.
_SCREENED_PAIR_BYTES, _SCREENED_CELL_BYTES = 10, 32
# Each round for `top_k` turns up about that many edges at either end; this leaves a margin.
_FOUND_PER_ROUND = 4


class Panels(NamedTuple):
    """The shape of a tile, the number of panels, and the peak bytes of a task."""

    height: int
    width: int
    n_panels: int
    peak_bytes: int

    @property
    def n_pairs(self) -> int:
        return math.comb(self.n_panels + 1, 2)


def book_bands(costs: Costs, x: Labelled, layout: Layout) -> Panels:
    """Book `read_bands`, and the moments of the lines."""
    n_lines, length = layout.matrix_shape
    (height, width), peak_bytes = tile_plan(costs.plan, n_lines, length)
    with costs.checking():
        costs.plan.concurrency(peak_bytes, "comparing lines")
    turned = reads_columns(costs.plan, layout)
    blocks = book_blocks(costs, x.values, layout.transposed if turned else layout, x.dtype)
    costs.shelf(blocks.nbytes)
    blocks.run(costs, "reading", 4 * x.dtype.itemsize)
    costs.release(blocks.booking)
    costs.passes += 1  # The moments take less than any pair.

    # Blocks are joined into panels, which may then be only half full.
    n_panels = min(costs.either(1, 2) * math.ceil(n_lines / height), n_lines)
    n_tiles = (blocks.n_bands + n_panels) * math.ceil((n_lines if turned else length) / width)
    panels = Panels(height, width, n_panels, peak_bytes)
    nbytes = _LINE_BYTES * n_lines + _TILE_BYTES * n_tiles + _PANEL_PAIR_BYTES * panels.n_pairs
    costs.hold(nbytes, "the pairs of panels")
    return panels


def sparse_covariance_costs(
    costs: Costs, x: Labelled, layout: Layout, top_k: int | None, written: bool
) -> None:
    (n_lines, length), budget = layout.matrix_shape, costs.plan.budget
    panels, n_pairs = book_bands(costs, x, layout), math.comb(n_lines, 2)
    (height, width, n_panels, peak_bytes), n_panel_pairs = panels, panels.n_pairs
    size, n_rounds = edge_dtype(index_dtype(n_lines)).itemsize, 1
    n_edges = n_found = int(min(costs.edges, n_pairs))
    if top_k and top_k < n_lines - 1:
        n_edges, n_rounds = n_lines * top_k, 1 + n_panels.bit_length()
        n_found = costs.either(0, min(_FOUND_PER_ROUND * n_rounds * n_edges, n_pairs))
        with costs.checking():
            if _RANKED_BYTES * n_edges > budget:
                nbytes = _RANKED_BYTES * n_edges
                raise too_many_edges(f"up to {n_edges:,}", nbytes, budget, "Lower top_k")
        costs.borrow(_RANKED_BYTES * n_edges, "the edges")
    elif not written and EDGE_BYTES * n_edges > budget:
        with costs.checking():
            raise too_many_edges(f"up to {n_edges:,}", EDGE_BYTES * n_edges, budget, REMEDY)
        n_edges = budget // EDGE_BYTES  # The job stops there.
    costs.shelf(size * n_found, in_scratch=not costs.fits(size * n_pairs))
    if written:
        costs.borrow(4 * min(costs.plan.block_bytes, size * n_edges), "the edges")
    else:
        costs.borrow(_GATHERED_COPIES * size * n_edges, "the edges")
    costs.output_bytes += size * n_edges + 8 * n_lines

    n_threads = costs.plan.threads * costs.plan.workers
    few = n_panel_pairs < 4 * n_threads and length > width  # Threads share a pair's exact sums.
    used_bytes = peak_bytes
    if not (costs.missing or few):
        screened = height * (height * _SCREENED_PAIR_BYTES + width * _SCREENED_CELL_BYTES)
        kept = PAIR_BYTES * n_found + (16 * height**2 if top_k else 0)
        used_bytes = min(peak_bytes, screened + kept)
    estimates = costs.either(0, n_threads if few else 1)
    passes = costs.either(0, n_rounds * (n_threads if few else 1)) + estimates
    costs.run(
        "comparing lines",
        peak_bytes,
        n_threads if few else n_panel_pairs,
        passes=passes,
        used_bytes=used_bytes,
    )
    if few:
        costs.borrow(PAIR_BYTES * height**2, "the sums of a pair of panels")

"""The costs of `tucker`."""

import math
from collections.abc import Sequence

import numpy as np

from big_trcm.data.labelled import Labelled
from big_trcm.decomposition.hooi import FIRST_GUESS, MOST_LINE_CELLS, OVERSAMPLING
from big_trcm.decomposition.projections import PROJECTING_BYTES, piece_bytes, reading_sizes
from big_trcm.decomposition.sequential import first_axis
from big_trcm.decomposition.tensor_completion import COMPARING_BYTES, MOST_CORE_STEPS, WARM_UP
from big_trcm.engine.block_costs import Grid, book_boxes
from big_trcm.engine.costs import Costs

# At best and at worst: those of the last read and of this one, scaled, unfolded and joined.
_PROJECTIONS_ALIVE, _BASES_ALIVE = (2, 4), (3, 10)


def tucker_costs(costs: Costs, x: Labelled, rank: Sequence[int] | None, max_iter: int) -> None:
    """Without a ``rank``, at worst nothing can be truncated."""
    grid, shape = book_boxes(costs, x.values), x.shape
    ranks = rank or costs.either([min(FIRST_GUESS, length) for length in shape], shape)
    gappy = bool(costs.missing and rank and x.values.dtype.kind == "f")
    # The first gap ends the attempt that takes the data for complete.
    before = costs.passes
    if rank and (axis := first_axis(shape, rank)) is not None:
        _book_sequential(costs, grid, shape, rank, axis, max_iter)
    else:
        _book_reads(costs, grid, shape, ranks, 0, costs.either(1, max_iter + 1))
        costs.passes += 0 if rank else costs.either(0, len(shape) * max(shape).bit_length())
    if gappy:
        costs.passes = costs.either(before + 1, costs.passes)
        grid = grid.kept(costs)
        reads = 2 + len(WARM_UP) + costs.either(2, max_iter * (3 + MOST_CORE_STEPS))
        _book_reads(costs, grid, shape, ranks, 1, reads)
    if gappy or costs.at_worst:
        grid.run(costs, "comparing", COMPARING_BYTES, passes=costs.either(0, 1))
    ranks = rank or costs.either([1] * len(shape), shape)
    costs.output_bytes += x.dtype.itemsize * (math.prod(ranks) + _cells_of_bases(shape, ranks))


def _book_sequential(
    costs: Costs, grid: Grid, shape: Sequence[int], rank: Sequence[int], axis: int, max_iter: int
) -> None:
    widths = [min(length, count + OVERSAMPLING) for length, count in zip(shape, rank, strict=True)]
    for alone in (False, True):
        bases = [width if (at == axis) == alone else None for at, width in enumerate(widths)]
        cells = math.prod(width or length for width, length in zip(bases, shape, strict=True))
        results = piece_bytes(grid.box_shape, bases)
        count = costs.either(2 - alone, max_iter + 1)
        grid.run(costs, "projecting", PROJECTING_BYTES, passes=count, result_bytes=results)
        _book_driver(costs, cells, _cells_of_bases(shape, widths))


def _book_reads(
    costs: Costs, grid: Grid, shape: Sequence[int], rank: Sequence[int], n_along: int, passes: int
) -> None:
    """Book `read_projections`. A basis holds the factor, and up to as many vectors again."""
    spare = [costs.either(OVERSAMPLING, max(count, OVERSAMPLING)) for count in rank]
    widths = [min(n, count + more) for n, count, more in zip(shape, rank, spare, strict=True)]
    narrow = [min(n, count + OVERSAMPLING) for n, count in zip(shape, rank, strict=True)]
    for each in narrow, widths:
        cell_bytes, results = reading_sizes(grid.box_shape, each, n_along)
        grid.run(costs, "projecting", cell_bytes, passes=0, result_bytes=results)
    costs.passes += passes
    # A long projection is sketched, but never that of the axis that shrinks the least.
    cells, exempt = 0, {int(np.argmin(np.divide(shape, each))) for each in (narrow, widths)}
    for axis, (length, width) in enumerate(zip(shape, widths, strict=True)):
        whole, sketched = length * math.prod(widths) // width, length * width
        most = costs.either(sketched, max(MOST_LINE_CELLS, 2 * sketched))
        cells += whole if axis in exempt else min(whole, most)
    _book_driver(costs, cells + math.prod(widths), _cells_of_bases(shape, widths))


def _book_driver(costs: Costs, projected_cells: int, basis_cells: int) -> None:
    cells = costs.either(*_PROJECTIONS_ALIVE) * projected_cells
    costs.borrow(8 * (cells + costs.either(*_BASES_ALIVE) * basis_cells), "the projections")


def _cells_of_bases(shape: Sequence[int], widths: Sequence[int]) -> int:
    return sum(length * width for length, width in zip(shape, widths, strict=True))

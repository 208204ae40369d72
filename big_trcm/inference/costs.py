"""The costs of `row_tests` and `decorrelate`."""

from big_trcm.data.costs import book_delivery
from big_trcm.data.labelled import Labelled
from big_trcm.engine.block_costs import Cut, book_blocks, book_regroup
from big_trcm.engine.costs import Costs
from big_trcm.engine.layout import Layout
from big_trcm.inference.permutation import PERMUTING_BYTES
from big_trcm.inference.sphered import GROUP_ROWS
from big_trcm.inference.testing import SAMPLING_COPIES, TESTING_BYTES, sample_size

# A row's summary, the vectors that the null and the q-values are found from, and its table row.
_ROW_BYTES, _TABLE_BYTES = 200, 49
# Learning holds the sample as residuals and scores, in float64; a time series, at several lags.
_LEARNING_BYTES, _GAPPY_BYTES, _SERIES_BYTES = 42, 60, 160
# A sampled row's correlations with the probes, and their squares.
_SAMPLED_ROW_BYTES = 1200


def row_tests_costs(
    costs: Costs, x: Labelled, layout: Layout, method: str, is_series: bool, permutes: bool
) -> None:
    n_rows, width = layout.matrix_shape
    blocks = book_blocks(costs, x.values, layout, x.dtype)
    count = _book_sample(costs, blocks, small=method != "gls" or is_series)
    if method == "gls":
        cell_bytes = _GAPPY_BYTES if costs.missing else _LEARNING_BYTES
        learning = (_SERIES_BYTES if is_series else cell_bytes) * count * width
        squares = width**2 if is_series else min(count, width) ** 2
        costs.borrow(
            costs.either(0, learning + _SAMPLED_ROW_BYTES * count + 40 * squares),
            "a sample of the rows",
        )
    if method == "sphered":
        blocks = _book_sphering(costs, blocks)
    blocks.run(costs, "testing", TESTING_BYTES)
    if permutes:
        blocks.run(costs, "permuting", PERMUTING_BYTES, passes=costs.either(0, 1))
    costs.borrow(costs.either(2 * _TABLE_BYTES, _ROW_BYTES) * n_rows, "the table")
    costs.output_bytes += _TABLE_BYTES * n_rows


def decorrelate_costs(costs: Costs, x: Labelled, layout: Layout, written: bool) -> None:
    blocks = book_blocks(costs, x.values, layout, x.dtype)
    _book_sample(costs, blocks, small=True)
    book_delivery(costs, x, _book_sphering(costs, blocks), written)


def _book_sample(costs: Costs, blocks: Cut, small: bool) -> int:
    count, size = sample_size(blocks.shape, small), blocks.dtype.itemsize
    nbytes = count * blocks.shape[1] * size
    peak_bytes = SAMPLING_COPIES * (size * blocks.cells + nbytes)
    # A block yields no more than its own rows, so the lowest level of the tree holds less.
    summand_bytes = (min(blocks.band_bytes, nbytes) + 2 * nbytes) / 3
    sizes = {"summand_bytes": summand_bytes, "used_bytes": 3 * blocks.band_bytes + nbytes}
    passes = costs.either(1, 1 + (count < blocks.shape[0]))  # Many constant rows cost another.
    costs.run("sampling rows", peak_bytes, blocks.n_bands, passes=passes, **sizes)
    costs.hold(nbytes, "a sample of the rows")
    costs.borrow(2 * nbytes, "a sample of the rows")
    return count


def _book_sphering(costs: Costs, blocks: Cut) -> Cut:
    groups = book_regroup(costs, blocks, Cut.even(blocks.shape, blocks.dtype, GROUP_ROWS))
    costs.shelf(2 * groups.nbytes)
    groups.run(costs, "sphering", 32, result_bytes=groups.band_bytes)
    squares = groups.height**2 + groups.shape[1] ** 2
    costs.borrow(costs.either(0, 200 * groups.cells + 120 * squares), "two graphical lassos")
    return groups

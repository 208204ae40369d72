"""The costs of the first pass over a matrix, and of handing a finished one back."""

from big_trcm.data.delivery import is_in_memory
from big_trcm.data.labelled import Labelled
from big_trcm.engine.block_costs import Cut, book_gathering, book_lazy
from big_trcm.engine.costs import Costs


def book_survey(costs: Costs, blocks: Cut) -> None:
    n_rows, n_columns = blocks.shape
    costs.hold(4 * n_rows + 24 * n_columns, "the counts of the rows")
    blocks.run(costs, "checking the data")


def book_delivery(
    costs: Costs, x: Labelled, blocks: Cut, written: bool, cell_bytes: float = 0
) -> None:
    """Book `deliver`, for blocks that take ``cell_bytes`` a cell to work out when they are read."""
    costs.output_bytes += blocks.nbytes
    if costs.at_worst:
        blocks.run(costs, "forming the result", cell_bytes, passes=0)
    if not written and (costs.fits(blocks.nbytes) or is_in_memory(x.values)):
        book_gathering(costs, blocks)
        return
    if not written and costs.at_worst and blocks.nbytes <= costs.plan.room(0):
        costs.borrow(blocks.nbytes, "the result")  # With less on the shelves, it is gathered.
    lazy = book_lazy(costs, blocks, shuffled=costs.at_worst)
    if written:
        lazy.run(costs, "writing", costs.either(0, 5 * blocks.dtype.itemsize))

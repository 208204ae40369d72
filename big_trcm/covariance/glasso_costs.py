"""The costs of `graphical_lasso`."""

import math

from big_trcm.covariance.costs import book_bands
from big_trcm.covariance.glasso_data import GAPPY_BYTES
from big_trcm.covariance.glasso_fitting import SOLVER_BYTES
from big_trcm.covariance.glasso_matrix import check_square, matrix_bytes
from big_trcm.data.labelled import Labelled
from big_trcm.engine.costs import Costs
from big_trcm.engine.layout import Layout

# An entry of a precision as tasks return it, joined, and in the CSR array.
_ENTRY_BYTES = 80
# What the approximation of a large component keeps for each variable: neighbors and weights.
_VARIABLE_BYTES, _APPROXIMATE_ENTRIES = 4000, 64


def graphical_lasso_costs(
    costs: Costs, given: Labelled, layout: Layout | None, n_alphas: int, max_exact: int
) -> None:
    """``layout`` has the variables as rows, or is None for a covariance. With ``n_alphas`` of 0,
    the penalty is chosen."""
    size = given.shape[0] if layout is None else layout.matrix_shape[0]
    largest = costs.either(1, min(size, max_exact))
    if layout is None:
        check_square(given)
        with costs.checking():
            costs.borrow(matrix_bytes(costs.plan, given), "the covariance")
        costs.hold(costs.either(0, 12 * size**2), "the covariance")
        costs.run_on_driver("solving a component", SOLVER_BYTES * largest**2, -(-size // largest))
        costs.passes = costs.either(0, math.inf)
    else:
        panels = book_bands(costs, given, layout)
        costs.shelf(2 * math.prod(layout.shape), certain=False)  # A quarter of the lines, gathered.
        costs.run("comparing lines", panels.peak_bytes, panels.n_pairs, passes=0)
        cell_bytes = GAPPY_BYTES if costs.missing else SOLVER_BYTES
        passes = costs.either(0, math.inf)
        costs.run(
            "solving a component", cell_bytes * largest**2, size // largest + 1, passes=passes
        )
    if not n_alphas:
        costs.unbounded = "the search for alpha has no estimate; plan a sequence of penalties"
    n_entries = size + min(2 * costs.edges, size * largest)
    if costs.at_worst and size > max_exact:
        costs.hold(_VARIABLE_BYTES * size, "the neighbors of the variables")
        n_entries += _APPROXIMATE_ENTRIES * size
    costs.borrow(_ENTRY_BYTES * n_entries * n_alphas, "the precision")
    costs.output_bytes += int(12 * n_entries * n_alphas)

"""The costs of fitting a matrix."""

from big_trcm.data.costs import book_survey
from big_trcm.data.labelled import Labelled
from big_trcm.data.matrix import tall_layout
from big_trcm.engine.block_costs import Cut, book_blocks, book_regroup, book_sample
from big_trcm.engine.costs import Costs
from big_trcm.engine.layout import Layout
from big_trcm.models.factors import FEW_PARAMETERS
from big_trcm.models.marginals import rank_kept
from big_trcm.models.patch_steps import RANK_AMONG_PATCHES
from big_trcm.models.prepared import patch_shape
from big_trcm.models.request import Request
from big_trcm.models.selection import LIMITS, USUAL_NEIGHBORS

# A row's numbers in each grouping, its position, its mean and scale, and its label.
_ROW_BYTES = 80
# Its ties to landmarks and its coordinates among them, while the rows are grouped.
_GROUPING_BYTES = 130
# The search holds two samples, raw and standardized, with masks; and the fills of a few trials.
_SAMPLE_BYTES, _TRIALS_ALIVE = 28, 6
# The search hides about this share of the sample's cells.
_HELD_OUT = 0.1
# Factors are made among a task's temporaries, and keep the pages around them from being returned.
_SCATTERED = 1.75


def fit_costs(
    costs: Costs, x: Labelled, layout: Layout, request: Request, max_iter: int
) -> tuple[Cut, Request | None]:
    """Returns how the data is cut when the fit ends, and what was fitted if those are patches."""
    request.check_rank(layout.matrix_shape)
    request.depths(x, layout)
    if request.needs_likelihood or request.is_l2_on_both_sides:
        return _book_penalized(costs, x, layout), None
    (transposed, narrowed), *others = request.orientations(layout.matrix_shape)
    for turned, other in others if costs.at_worst else ():
        _book_patchwise(costs, x, layout.transposed if turned else layout, other, 0)
    layout = layout.transposed if transposed else layout
    return _book_patchwise(costs, x, layout, narrowed, max_iter), narrowed


def _book_penalized(costs: Costs, x: Labelled, layout: Layout) -> Cut:
    """What every such fit needs."""
    costs.unbounded = (
        "the data decides how large the factors and solves of 'l1', of 'l2' on both sides and of "
        "the named methods are"
    )
    blocks = book_blocks(costs, x.values, tall_layout(layout)[0], x.dtype)
    book_survey(costs, blocks)
    return book_regroup(costs, blocks, blocks)


def _book_patchwise(
    costs: Costs, x: Labelled, layout: Layout, request: Request, max_iter: int
) -> Cut:
    (n_rows, width), (size, _) = layout.matrix_shape, patch_shape(layout)
    job = f"fitting {size:,} lines of {width:,} cells at a time"
    share = min(costs.missing + costs.either(0, _HELD_OUT), 1)
    costs.run_on_driver(job, request.peak_bytes(size, width, share), n_tasks=2)

    blocks = book_blocks(costs, x.values, layout, x.dtype)
    book_survey(costs, blocks)
    patches = book_regroup(costs, blocks, Cut.even(blocks.shape, x.dtype, size))
    costs.release(blocks.booking)
    book_sample(costs, patches, size)
    dense = width**2 * any(name not in FEW_PARAMETERS for name in request.columns)
    trial = 4 * share * size * width + 32 * dense + size * _factor_bytes(request, size, 1)
    costs.hold(_ROW_BYTES * n_rows + _SAMPLE_BYTES * size * width, "the means of the rows")
    costs.borrow(_TRIALS_ALIVE * trial, "the models that are being compared")
    if patches.n_bands > 1 and any(name not in FEW_PARAMETERS for name in request.rows):
        costs.passes += 1  # It needs less than a step of the fit.
        costs.borrow(_GROUPING_BYTES * n_rows, "grouping the rows")
        book_sample(costs, patches, size)
        if costs.at_worst:
            before, patches = patches, book_regroup(costs, patches, patches, shuffled=True)
            costs.release(before.booking)

    factors = n_rows * _factor_bytes(request, min(size, width), patches.n_bands)
    factors = costs.either(0, factors + 4 * n_rows * (rank_kept(n_rows, width) + 1) + 32 * dense)
    costs.hold(_SCATTERED * factors, "the covariance between the rows")
    fills = 4 * costs.missing * n_rows * width
    last, _ = costs.shelf(fills, certain=False), costs.shelf(fills, certain=False)
    steps = 2 + ("autoregressive" in request.rows)
    costs.run(
        job,
        request.peak_bytes(size, width, costs.missing),
        patches.n_bands,
        passes=costs.either(1, 3 + steps * max_iter),
        result_bytes=factors / patches.n_bands if costs.plan.on_cluster else 0,
        summand_bytes=8 * dense,
        operand_bytes=16 * dense,
    )
    costs.release(last)
    costs.output_bytes += factors + 16 * (n_rows + width)
    return patches


def _factor_bytes(request: Request, most_rank: int, n_patches: int) -> int:
    """What the costliest structure between rows keeps for each of them."""
    n_neighbors = USUAL_NEIGHBORS if n_patches > 1 else LIMITS["n_neighbors"][1]
    sizes = {
        "neighbors": 8 * (request.n_neighbors or n_neighbors) + 24,
        "l2": 16 * (min(most_rank, RANK_AMONG_PATCHES) if n_patches > 1 else most_rank),
        "factor": 16 * (request.rank or min(most_rank, LIMITS["rank"][1])),
        "autoregressive": 32 * (request.order or 24) + 64,
    }
    return int(max(sizes.get(name, 16) for name in request.rows))

"""The costs of `fit_array_normal`."""

import math

import numpy as np

from big_trcm.conditioning.routes import CELL_BYTES
from big_trcm.data.labelled import Labelled
from big_trcm.engine.block_costs import Cut, book_blocks, book_cache, book_regroup
from big_trcm.engine.costs import Costs
from big_trcm.engine.layout import Layout
from big_trcm.engine.memory import MemoryBudgetError, MemoryPlan
from big_trcm.models.array_normal.request import Request
from big_trcm.models.factors import INDEPENDENT
from big_trcm.models.likelihood.structures import LONGEST_DENSE

_LONGEST_FULL = 8192
_DENSE_COPIES = 8
_MEAN_COPIES = 4


def array_normal_costs(costs: Costs, x: Labelled, request: Request, sampling: bool) -> None:
    with costs.checking():
        _check_room(costs.plan, request)
    order = request.order
    blocks = book_blocks(costs, x.values, Layout(x.shape, order[:1], order[1:]), x.dtype)
    cut = Cut.even(blocks.shape, x.dtype, costs.plan.block_bytes // (8 * blocks.shape[1]))
    if blocks.height > max(costs.plan.block_bytes // (8 * blocks.shape[1]), 1):
        blocks = book_regroup(costs, blocks, cut)
    else:
        blocks = book_cache(costs, blocks)
    costs.passes += costs.either(2, math.inf)
    if not costs.at_worst:
        return

    dense = [n for n, name in zip(x.shape, request.names, strict=True) if name not in INDEPENDENT]
    long = [n for n, name in zip(x.shape, request.names, strict=True) if name != "full"]
    if sampling or any(n > LONGEST_DENSE for n in set(dense) & set(long)):
        costs.unbounded = "the sampler, and a structure on a long axis, have no estimate"
    elif costs.missing and x.values.dtype.kind == "f":
        costs.unbounded = "a fit with gaps has no estimate; if there are none, pass missing=0"
    squares, means = sum(n**2 for n in dense), _mean_cells(request)
    costs.hold(8 * (2 * _DENSE_COPIES * squares + _MEAN_COPIES * means), "the covariances")
    costs.hold(160 * sum(x.shape) + 64 * blocks.shape[1], "the means")
    if request.names[order[0]] not in INDEPENDENT:
        for _ in range(3):  # The data whitened along the first axis, and cut the other way.
            costs.shelf(8 * math.prod(x.shape), certain=False)
    largest = 8 * max(dense, default=0) ** 2
    peak_bytes = CELL_BYTES * max(blocks.cells, cut.cells) + 3 * largest
    summand_bytes = max(largest, 8 * means)
    costs.run("estimating covariances", peak_bytes, blocks.n_bands, summand_bytes=summand_bytes)
    costs.output_bytes += 8 * (squares + means + int(np.sum(x.shape)))


def _mean_cells(request: Request) -> int:
    """The size of a mean that has a number for each cell of a replicate."""
    if not request.design:
        return 0
    axes = request.mean_axes if request.covariates is None else range(len(request.shape))
    return math.prod(request.shape[axis] for axis in axes)


def _check_room(plan: MemoryPlan, request: Request) -> None:
    for dim, size, name in zip(request.dims, request.shape, request.names, strict=True):
        needed = 8 * _DENSE_COPIES * size**2
        if name == "full" and (needed > plan.budget or size > _LONGEST_FULL):
            raise MemoryBudgetError(
                f"A 'full' covariance for the {size:,} lines of the axis {dim!r} needs about "
                f"{needed / 1e6:,.0f} MB; the limits are {_LONGEST_FULL:,} lines and a budget of "
                f"{plan.budget / 1e6:,.0f} MB. Give that axis the structure 'l2', 'l1', 'factor', "
                "'autoregressive' or 'diagonal', or make it the replicates."
            )
    plan.concurrency(8 * _MEAN_COPIES * _mean_cells(request), f"holding a {request.mean!r} mean")

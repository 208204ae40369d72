"""The costs of `impute`: those of the fit, of the error bars, and of handing both back."""

import math

from big_trcm.data.costs import book_delivery
from big_trcm.data.labelled import Labelled
from big_trcm.engine.costs import Costs
from big_trcm.engine.layout import Layout
from big_trcm.models.costs import fit_costs
from big_trcm.models.error_bars.rehearsal import MOST_PATCHES, evidence_bytes
from big_trcm.models.request import Request

# Merging holds a patch twice with masks, and for each gap its place, origin and scale.
_CELL_COPIES, _GAP_BYTES = 4, 72


def impute_costs(
    costs: Costs,
    x: Labelled,
    layout: Layout,
    request: Request,
    max_iter: int,
    std: bool,
    draws: int | None,
    written: bool,
) -> None:
    patches, fitted = fit_costs(costs, x, layout, request, max_iter)
    if draws:
        costs.unbounded = "the cost of draws= depends on the model that is chosen"
    if std and fitted and costs.at_worst and costs.missing:
        shape, share = (patches.height, patches.shape[1]), min(costs.missing + 0.1, 1)
        peak_bytes = fitted.peak_bytes(*shape, share) + evidence_bytes(shape, share)
        costs.shelf(4 * costs.missing * math.prod(patches.shape), certain=False)
        costs.shelf(8 * share * min(patches.n_bands, MOST_PATCHES) * patches.cells, certain=False)
        costs.run("sizing errors", peak_bytes, patches.n_bands, passes=math.inf)
        if patches.n_bands == 1:
            costs.run_on_driver("rehearsing", peak_bytes, n_tasks=10)
    cell_bytes = _CELL_COPIES * x.dtype.itemsize + _GAP_BYTES * costs.missing
    for _ in range(1 + bool(std)):
        book_delivery(costs, x, patches, written, cell_bytes)

"""Multiple imputations that are as wide as the errors on held-out cells.

A model that predicts well can still have conditional variances that are wrong many times over.
Scaling its covariance mends their width, and leaves the fills as they are.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from big_trcm.conditioning.ace import ConditionalMean
from big_trcm.data.inputs import as_labelled
from big_trcm.linalg.operators import times
from big_trcm.models.fitting import Fit
from big_trcm.models.penalized.estimates import Maximum
from big_trcm.models.penalized.fitting import PenalizedFit
from big_trcm.models.trcm import TRCM

_GAPS_TO_MEASURE = 500
_MOST_CELLS_TO_MEASURE = 2**22


def calibrated_draws(
    x: Any, model: TRCM, fit: Fit | PenalizedFit, filled: Any, n: int, **options: Any
) -> ConditionalMean:
    """``options`` are those of `TRCM.draw`."""
    multiple, n_passes = 1.0, 0
    if isinstance(fit, PenalizedFit) and isinstance(fit.estimate, Maximum):
        plan = fit.estimate.plan
        multiple = plan.window.calibration(plan.trial, fit.estimate.found.factors, fit.seed)
    elif isinstance(fit, Fit) and fit.data.n_gaps and model.validation_rmse > 0:
        affordable = max(_MOST_CELLS_TO_MEASURE // math.prod(model.shape), 1)
        count = min(math.ceil(_GAPS_TO_MEASURE / fit.data.n_gaps), affordable)
        trial = model.draw(x, count, **options)
        departures = as_labelled(trial.filled).values - as_labelled(filled).values
        claimed = float(np.nansum((departures / model.validation_rmse) ** 2, dtype=float))
        multiple, n_passes = count * fit.data.n_gaps / claimed if claimed else 1.0, trial.n_passes
    side = "row_covariance" if model.columns == "identity" else "column_covariance"
    changes: dict[str, Any] = {side: times(getattr(model, side), multiple)}
    done = replace(model, **changes).draw(x, n, **options)
    return replace(done, n_passes=done.n_passes + n_passes)

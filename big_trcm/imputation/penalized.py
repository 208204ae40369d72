"""Handing back the fills, error bars and draws of a fit by penalized likelihood."""

from typing import Any

import numpy as np

from big_trcm.conditioning.drawing import with_draws
from big_trcm.data.delivery import deliver, deliver_with_std
from big_trcm.data.labelled import Labelled
from big_trcm.engine.layout import to_numpy
from big_trcm.engine.passes import Engine
from big_trcm.models.penalized.estimates import Sampled
from big_trcm.models.penalized.fitting import PenalizedFit
from big_trcm.storage.output import Output


def delivered_by_method(
    engine: Engine, x: Labelled, fit: PenalizedFit, output: Output | None, std: bool
) -> tuple[Any, Any]:
    """The filled data and, if asked for, its standard errors, both in the form of ``x``."""
    estimate = fit.estimate
    filled = estimate.matrix.with_gaps_from(engine, estimate.fills(), are_spreads=False)
    if not std:
        return deliver(engine, x, filled, fit.layout, output), None
    spreads = estimate.matrix.with_gaps_from(engine, estimate.spreads(), are_spreads=True)
    return deliver_with_std(engine, x, filled, spreads, fit.layout, output)


def posterior_draws(engine: Engine, x: Labelled, fit: PenalizedFit) -> Any:
    """The completions that a Gibbs sampler kept, if any."""
    estimate = fit.estimate
    if not (isinstance(estimate, Sampled) and estimate.posterior.draws):
        return None
    completions = [
        estimate.matrix.with_gaps_from(engine, estimate.in_gaps(draw.fills), are_spreads=False)
        for draw in estimate.posterior.draws
    ]
    stacked = np.stack([to_numpy(engine, blocks, fit.layout) for blocks in completions])
    return with_draws(x, fit.layout, len(stacked))[0].wrap(stacked)

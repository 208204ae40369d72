"""Putting a fit's values, or their standard errors, into the gaps of the raw data."""

from dataclasses import replace
from typing import Any

import numpy as np

from big_trcm.data.delivery import deliver, deliver_with_std
from big_trcm.data.labelled import Labelled
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.models.error_bars.rehearsal import error_bars
from big_trcm.models.fitting import Fit
from big_trcm.models.scaling import Scaling
from big_trcm.storage.output import Output

# A line that shows one value this many times, and no other, is taken to be constant.
_ENOUGH_TO_BE_CONSTANT = 8


def delivered(
    engine: Engine, x: Labelled, fit: Fit, output: Output | None, std: bool
) -> tuple[Any, Any]:
    """The filled data and, if asked for, its standard errors, both in the form of ``x``."""
    filled, layout = filled_blocks(fit), fit.data.layout
    if not std:
        return deliver(engine, x, filled, layout, output), None
    return deliver_with_std(engine, x, filled, std_blocks(engine, fit), layout, output)


def filled_blocks(fit: Fit) -> RowBlocks:
    """The patches in the data's units with their gaps filled, worked out when they are read."""
    blocks, survey = fit.data.blocks, fit.data.survey
    if fit.state.solver is None:
        return blocks
    constant = (survey.lowest == survey.highest) & (survey.column_counts >= _ENOUGH_TO_BE_CONSTANT)
    constants = np.where(constant, survey.lowest, np.nan)
    values = [local.values for local in fit.state.patches]
    shared = [[each] * len(values) for each in (fit.data.scaling, constants)]
    filled = blocks.deferred(_merge, values, *shared)
    return replace(filled, shelves=(*blocks.shelves, fit.state.shelf))


def std_blocks(engine: Engine, fit: Fit) -> RowBlocks:
    """The patches' standard errors in the data's units: 0 where observed, NaN where not filled."""
    blocks = fit.data.blocks
    scalings = [fit.data.scaling] * len(blocks.rows)
    if fit.state.solver is None:
        return blocks.deferred(_zero_where_observed)
    bars = error_bars(engine, fit)
    std = blocks.deferred(_spread, bars.values, bars.multiples, scalings)
    return replace(std, shelves=(*blocks.shelves, *bars.shelves))


def _zero_where_observed(raw: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(raw), raw.dtype.type(np.nan), raw.dtype.type(0))


def _spread(raw: np.ndarray, values: np.ndarray, multiple: float, scaling: Scaling) -> np.ndarray:
    rows, kept = np.nonzero(np.isnan(raw)[:, scaling.columns])
    std = _zero_where_observed(raw)
    std[rows, scaling.columns[kept]] = scaling.cell_terms(raw, rows, kept)[1] * multiple * values
    return std


def _merge(
    raw: np.ndarray, values: np.ndarray, scaling: Scaling, constants: np.ndarray
) -> np.ndarray:
    missing = np.isnan(raw)
    rows, kept = np.nonzero(missing[:, scaling.columns])
    columns = scaling.columns[kept]
    origins, scales = scaling.cell_terms(raw, rows, kept)
    fills = origins + scales * values

    first = raw[np.arange(len(raw)), missing.argmin(axis=1)]
    n_observed = raw.shape[1] - missing.sum(axis=1)
    with np.errstate(invalid="ignore"):
        constant = (raw == first[:, None]).sum(axis=1) >= np.maximum(
            n_observed, _ENOUGH_TO_BE_CONSTANT
        )
    fills = np.where(constant[rows], first[rows], fills)
    fills = np.where(np.isnan(constants[columns]), fills, constants[columns])

    filled = raw.copy()
    filled[rows, columns] = fills
    return filled

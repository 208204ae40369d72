"""Putting a fit's values into the gaps of the raw data."""

from dataclasses import replace

import numpy as np

from big_trcm.engine.blocks import RowBlocks
from big_trcm.models.fitting import Fit
from big_trcm.models.scaling import Scaling

# A line that shows one value this many times, and no other, is taken to be constant.
_ENOUGH_TO_BE_CONSTANT = 8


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

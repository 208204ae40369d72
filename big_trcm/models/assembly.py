"""A fit's parameters in the data's own units, orientation and numbering."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Covariance, Diagonal, Identity
from big_trcm.models import patchwise
from big_trcm.models.factors import FEW_PARAMETERS
from big_trcm.models.fitting import Fit
from big_trcm.models.marginals import Marginal, leading_contrasts, rank_kept
from big_trcm.models.pieces import Piece


@dataclass(frozen=True, eq=False)
class Side:
    """The rows' or the columns' share of a model. The mean is NaN where a line has no data."""

    structure: str
    mean: np.ndarray
    covariance: Covariance
    #: What to expect of a new line of this side, where the rest of the model does not tell.
    new: Marginal | None


def assemble(engine: Engine, fit: Fit, layout: Layout) -> tuple[Side, Side]:
    """The side of the data's rows, then that of its columns."""
    blocks, state, scaling = fit.data.blocks, fit.state, fit.data.scaling
    n_rows, n_columns = blocks.shape

    offsets, sizes = np.zeros(n_rows), np.ones(n_rows)
    if scaling.row_share or scaling.by_row:
        for rows, terms in blocks.map(
            engine, scaling.row_terms, label="averaging rows", cell_bytes=40
        ):
            offsets[rows], sizes[rows] = terms
    row_mean, row_factors = np.full(n_rows, np.nan), []
    for rows, local in zip(blocks.rows, state.patches, strict=True):
        fitted = 0 if local.row_means is None else local.row_means * np.median(scaling.scale)
        row_mean[rows] = offsets[rows] + sizes[rows] * fitted
        row_factors.append(local.factor.scaled(sizes[rows]) if scaling.by_row else local.factor)
    column_mean = np.full(n_columns, np.nan)
    column_mean[scaling.columns] = scaling.center + scaling.scale * state.shared.mean

    # The columns carry the units, as the rows may be too many to copy.
    with np.errstate(over="ignore", under="ignore"):
        column_factor = state.shared.factor.scaled(scaling.scale * np.sqrt(state.variance))
    first, second = fit.settings.structures
    first = "diagonal" if scaling.by_row and first == "identity" else first
    process, timeline = state.shared.process, fit.data.timelines[0]
    if process and timeline:
        row_factor: Covariance = process.operator(timeline.depths)
    else:
        row_factor = joined(n_rows, blocks.rows, row_factors)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        new_rows = _new_rows(fit, offsets[fit.data.rows])
        new_columns = _new_columns(engine, fit, row_mean, column_mean, sizes)
    sides = (
        Side(first, row_mean, row_factor, new_rows),
        Side(
            second, column_mean, joined(n_columns, [scaling.columns], [column_factor]), new_columns
        ),
    )
    return sides if fit.data.layout == layout else (sides[1], sides[0])


def order_of(*sides: Side) -> int | None:
    """The highest order of an autoregression among the sides."""
    factors: list[Any] = [side.covariance for side in sides if side.structure == "autoregressive"]
    return max((int(np.diff(each.factor.indptr).max()) - 1 for each in factors), default=None)


def _new_rows(fit: Fit, offsets: np.ndarray) -> Marginal | None:
    """Where rows are correlated, the columns' covariance describes what a row's neighbors leave
    unexplained. A new row has no neighbors, so it needs that of the marginal model."""
    if fit.settings.structures[0] in FEW_PARAMETERS:
        return None
    state, scaling, size = fit.choice.marginal.state, fit.data.scaling, fit.data.blocks.shape[1]
    local = state.patches[0]
    levels = np.zeros(1) if local.row_means is None else local.row_means * np.median(scaling.scale)
    mean = np.full(size, np.nan)
    mean[scaling.columns] = scaling.center + scaling.scale * state.shared.mean
    variance = state.variance * np.mean(1 / local.factor.precision_diagonal())
    factor = state.shared.factor.scaled(scaling.scale * np.sqrt(variance))
    return Marginal(
        mean + offsets.mean() + levels.mean(),
        joined(size, [scaling.columns], [factor]),
        float(offsets.var() + levels.var()),
    )


def _new_columns(
    engine: Engine,
    fit: Fit,
    row_mean: np.ndarray,
    column_mean: np.ndarray,
    sizes: np.ndarray,
) -> Marginal | None:
    """Where columns are correlated, a new one is an unknown blend of the fitted ones plus noise
    with the rows' covariance. The blend is kept to their leading components. That takes a pass."""
    state, marginal, data = fit.state, fit.choice.marginal.state.shared.factor, fit.data
    if isinstance(marginal, Identity | Diagonal):
        return None
    n_rows, width = len(row_mean), marginal.size
    rank = rank_kept(n_rows, width)
    directions = leading_contrasts(marginal, rank)
    patches = data.patches(fit.seed)
    tasks = [(piece, directions) for piece in patches.pieces(state.shared, state.patches)]
    needed = patchwise.peak_bytes(max(patches.n_rows), width, fit.settings.structures, 0)
    found = engine.map(_scores, tasks, label="summarizing rows", peak_bytes=needed)
    unit = np.median(data.scaling.scale)
    loadings, left = np.zeros((n_rows, rank + 1), np.float32), 0.0
    for rows, (scores, energy) in zip(data.blocks.rows, found, strict=True):
        loadings[rows], left = scores * sizes[rows, None], left + energy
    # The noise is what the fitted columns leave unexplained, and what was cut from them.
    variance = state.variance * np.median(1 / state.shared.factor.precision_diagonal())
    variance += left / (len(data.rows) * width)
    # The rows' means are a loading too, as a new column may have more or less of that pattern.
    mean = row_mean + np.nanmean(column_mean) + unit * loadings[:, 0].astype(float)
    loadings /= np.float32(np.sqrt(variance))
    return Marginal(mean, None, float(np.nanvar(column_mean)), float(unit**2 * variance), loadings)


def _scores(piece: Piece, directions: np.ndarray) -> tuple[np.ndarray, float]:
    """Each row's mean and loadings, and the whitened energy that those leave."""
    residuals = piece.residuals(piece.local.row_means)
    means, scores = residuals.mean(axis=1, keepdims=True), residuals @ directions
    residuals -= means
    residuals -= scores @ directions.T
    left = float(np.square(piece.row_factor.whiten(residuals)).sum(dtype=float))
    return np.hstack([means, scores / np.float32(np.sqrt(len(directions)))]), left


def joined(size: int, members: Sequence[np.ndarray], factors: Sequence[Any]) -> Covariance:
    """One operator from factors of one structure. Other lines are independent, of variance 1."""
    if isinstance(factors[0], Identity):
        return Identity(size)
    if isinstance(factors[0], Diagonal):
        variances = np.ones(size)
        for at, factor in zip(members, factors, strict=True):
            variances[at] = factor.variances
        return Diagonal(variances)
    if len(members[0]) == size:
        return factors[0]
    return BlockDiagonal(size, tuple(members), tuple(factors))

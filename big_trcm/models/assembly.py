"""A fit's parameters in the data's own units, orientation and numbering."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Covariance, Diagonal, Identity
from big_trcm.models.fitting import Fit


@dataclass(frozen=True, eq=False)
class Side:
    """The rows' or the columns' share of a model. The mean is NaN where a line has no data."""

    structure: str
    mean: np.ndarray
    covariance: Covariance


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
        column_factor = state.shared.factors[0].scaled(scaling.scale * np.sqrt(state.variance))
    first, second = fit.settings.structures
    first = "diagonal" if scaling.by_row and first == "identity" else first
    sides = (
        Side(first, row_mean, _joined(n_rows, blocks.rows, row_factors)),
        Side(second, column_mean, _joined(n_columns, [scaling.columns], [column_factor])),
    )
    return sides if fit.data.layout == layout else (sides[1], sides[0])


def _joined(size: int, members: Sequence[np.ndarray], factors: Sequence[Covariance]) -> Covariance:
    if isinstance(factors[0], Identity):
        return Identity(size)
    if isinstance(factors[0], Diagonal):
        variances = np.ones(size)
        for at, factor in zip(members, factors, strict=True):
            variances[at] = 1 / factor.precision_diagonal()
        return Diagonal(variances)
    if len(members[0]) == size:
        return factors[0]
    return BlockDiagonal(size, tuple(members), tuple(factors))

"""A matrix made ready for fitting: checked, sampled, and cut up regardless of its chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.data.inputs import Labelled
from big_trcm.data.matrix import Positions, row_positions
from big_trcm.data.survey import Survey, survey
from big_trcm.engine.blocks import RowBlocks, index_dtype, regroup, split_rows, take_rows
from big_trcm.engine.handles import Handle, defer
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.models.pieces import Frame, Patches
from big_trcm.models.request import Request
from big_trcm.models.scaling import Scaling
from big_trcm.models.timeline import Timeline

_N_STRETCHES = 8


@dataclass(frozen=True, eq=False)
class Prepared:
    """``blocks`` hold the ``rows`` that have data, a patch each. ``sample`` is a random patch.

    A side that is ordered has a timeline, and keeps its empty lines.
    """

    layout: Layout
    blocks: RowBlocks
    rows: np.ndarray
    survey: Survey
    positions: Positions
    sample_rows: np.ndarray
    sample: np.ndarray
    scaling: Scaling
    timelines: tuple[Timeline | None, Timeline | None]
    #: The missing cells, other than those of lines that were left out.
    n_gaps: int

    def regrouped(self, engine: Engine, groups: Sequence[np.ndarray]) -> "Prepared":
        return replace(self, blocks=regroup(engine, self.blocks, groups))

    def patches(self, seed: int) -> Patches:
        handles = [defer(self.scaling.standardize, handle) for handle in self.blocks.handles]
        return self.as_patches(handles, self.blocks.rows, self.n_gaps, seed)

    def as_patches(
        self, handles: Sequence[Handle], groups: Sequence[np.ndarray], n_gaps: int, seed: int
    ) -> Patches:
        """From standardized blocks that hold these groups of rows."""
        (of_rows, of_columns), scaling = self.timelines, self.scaling
        of_rows = of_rows and of_rows.within(np.concatenate(groups))
        return Patches(
            handles,
            [self.positions[rows] for rows in groups],
            [len(rows) for rows in groups],
            n_gaps,
            Frame(scaling.level, seed, of_rows, of_columns),
            None if scaling.by_row else (scaling.center - scaling.center[0]) / scaling.scale,
        )


def patch_shape(layout: Layout) -> tuple[int, int]:
    """The largest patch. The neighbor search costs each row a product with the rest of it."""
    n_rows, n_columns = layout.matrix_shape
    most = max(min(2**21 // n_columns, 8192), min(2**23 // n_columns, 2048), 128)
    return min(n_rows, most), n_columns


def prepare(
    engine: Engine, x: Labelled, layout: Layout, size: int, request: Request, found: Survey | None
) -> Prepared:
    """Survey the input unless ``found`` has, and keep it in patches of at most ``size`` rows."""
    depths = request.depths(x, layout)
    blocks = row_blocks(engine, x.values, layout, x.dtype)
    found = found or survey(engine, blocks)
    of_rows, of_columns = (
        None if each is None else Timeline.of(each, counts == 0, request.order)
        for each, counts in zip(depths, (found.row_counts, found.column_counts), strict=True)
    )
    rows = np.flatnonzero(found.row_counts + bool(of_rows)).astype(index_dtype(blocks.shape[0]))
    blocks = regroup(engine, blocks, split_rows(rows, size))
    if of_rows:
        sample_rows = _stretches(of_rows.empty, size)
    else:
        rng = np.random.default_rng([request.seed, 0])
        sample_rows = np.sort(rng.choice(rows, min(len(rows), size), replace=False))
    sample = take_rows(engine, blocks, sample_rows)
    scaling = Scaling.learn(
        sample[~of_rows.empty[sample_rows]] if of_rows else sample,
        found,
        request.lets_row_variances_differ,
        ordered=(bool(of_rows), bool(of_columns)),
    )
    n_gaps = len(rows) * len(scaling.columns) - int(found.column_counts.sum())
    positions, timelines = row_positions(x, layout), (of_rows, of_columns)
    return Prepared(
        layout, blocks, rows, found, positions, sample_rows, sample, scaling, timelines, n_gaps
    )


def _stretches(empty: np.ndarray, size: int) -> np.ndarray:
    """At most ``size`` time points, in a few unbroken stretches from where there is data."""
    if len(empty) <= size:
        return np.arange(len(empty))
    known, length = np.flatnonzero(~empty), size // _N_STRETCHES
    starts = known[np.arange(_N_STRETCHES) * len(known) // _N_STRETCHES]
    return np.unique(np.add.outer(np.minimum(starts, len(empty) - length), np.arange(length)))

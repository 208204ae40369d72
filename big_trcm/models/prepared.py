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
from big_trcm.models.patchwise import Patches
from big_trcm.models.request import Request
from big_trcm.models.scaling import Scaling


@dataclass(frozen=True, eq=False)
class Prepared:
    """``blocks`` hold the ``rows`` that have data, a patch each. ``sample`` is a random patch."""

    layout: Layout
    blocks: RowBlocks
    rows: np.ndarray
    survey: Survey
    positions: Positions
    sample_rows: np.ndarray
    sample: np.ndarray
    scaling: Scaling

    @property
    def n_gaps(self) -> int:
        """The missing cells outside empty rows and columns."""
        return len(self.rows) * len(self.scaling.columns) - int(self.survey.column_counts.sum())

    def regrouped(self, engine: Engine, groups: Sequence[np.ndarray]) -> "Prepared":
        return replace(self, blocks=regroup(engine, self.blocks, groups))

    def patches(self, seed: int) -> Patches:
        handles = [defer(self.scaling.standardize, handle) for handle in self.blocks.handles]
        return self.as_patches(handles, self.blocks.rows, self.n_gaps, seed)

    def as_patches(
        self, handles: Sequence[Handle], groups: Sequence[np.ndarray], n_gaps: int, seed: int
    ) -> Patches:
        """From standardized blocks that hold these groups of rows."""
        return Patches(
            handles,
            [self.positions[rows] for rows in groups],
            [len(rows) for rows in groups],
            (len(self.scaling.columns),),
            n_gaps,
            self.scaling.level,
            seed,
            has_mean=not self.scaling.by_row,
        )


def patch_shape(layout: Layout) -> tuple[int, int]:
    """The largest patch. The neighbor search costs each row a product with the rest of it."""
    n_rows, n_columns = layout.matrix_shape
    most = max(min(2**21 // n_columns, 8192), min(2**23 // n_columns, 2048), 128)
    return min(n_rows, most), n_columns


def prepare(engine: Engine, x: Labelled, layout: Layout, size: int, request: Request) -> Prepared:
    """Read the input twice, and keep it in patches of at most ``size`` consecutive rows."""
    blocks = row_blocks(engine, x.values, layout, x.dtype)
    found = survey(engine, blocks)
    rows = np.flatnonzero(found.row_counts).astype(index_dtype(blocks.shape[0]))
    blocks = regroup(engine, blocks, split_rows(rows, size))
    rng = np.random.default_rng([request.seed, 0])
    sample_rows = np.sort(rng.choice(rows, min(len(rows), size), replace=False))
    sample = take_rows(engine, blocks, sample_rows)
    scaling = Scaling.learn(sample, found, allow_by_row=request.lets_row_variances_differ)
    positions = row_positions(x, layout)
    return Prepared(layout, blocks, rows, found, positions, sample_rows, sample, scaling)

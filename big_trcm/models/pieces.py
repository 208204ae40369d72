"""The standardized data in patches, the parameters fitted to it, and what one task is given."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from big_trcm.covariance.autoregressive import Autoregression
from big_trcm.engine.handles import Deferred, Handle, Kept
from big_trcm.linalg.operators import Covariance, Identity
from big_trcm.models.timeline import Timeline, bridged

# A patch of time points is solved together with this many that have data on either side.
_MARGIN = 256


@dataclass(frozen=True, eq=False)
class Frame:
    """What is known of a patch besides its cells. A side that is ordered has a timeline."""

    #: What a unit row mean adds to each cell of a row, once standardized.
    level: np.ndarray
    seed: int
    rows: Timeline | None = None
    columns: Timeline | None = None


@dataclass(frozen=True, eq=False)
class Shared:
    """What all patches have in common: the mean of a row, the covariance between columns, and
    the autoregression between rows if they have one."""

    mean: np.ndarray
    factor: Covariance
    process: Autoregression | None = None


@dataclass(frozen=True, eq=False)
class Local:
    """One patch's factor and row means, and the values now in its gaps."""

    factor: Covariance
    row_means: np.ndarray | None = None
    values: Kept | None = None


@dataclass(frozen=True, eq=False)
class Piece:
    """A patch with NaN in its gaps, as a kernel gets it. Only the ``own`` gaps are its to fill."""

    patch: np.ndarray
    values: np.ndarray | None
    local: Local
    shared: Shared
    frame: Frame
    margins: tuple[int, int] = (0, 0)

    @cached_property
    def missing(self) -> np.ndarray:
        return np.isnan(self.patch)

    @property
    def own(self) -> slice:
        before, after = self.margins
        counts = self.missing.sum(axis=1)
        return slice(counts[:before].sum(), counts[: len(counts) - after].sum())

    @cached_property
    def row_factor(self) -> Covariance:
        process, timeline = self.shared.process, self.frame.rows
        return process.operator(timeline.depths) if process and timeline else self.local.factor

    @cached_property
    def sides(self) -> tuple[Any, Any]:
        """Both factors, as `Bridged` where they have a timeline."""
        frame = self.frame
        return bridged(self.row_factor, frame.rows), bridged(self.shared.factor, frame.columns)

    def in_empty_time(self) -> np.ndarray:
        """The cells of the time points that have no data."""
        cells = np.zeros(self.patch.shape, bool)
        for timeline, lines in (self.frame.rows, cells), (self.frame.columns, cells.T):
            if timeline is not None:
                lines[timeline.empty] = True
        return cells

    def completed(self) -> np.ndarray:
        """The patch less the mean, with ``values`` in its gaps, or at first each row's mean."""
        residuals, gaps = np.array(self.patch, order="C"), np.flatnonzero(self.missing)
        if self.values is not None:
            residuals.ravel()[gaps] = self.values
        residuals -= self.shared.mean.astype(np.float32)
        if self.values is None:
            residuals.ravel()[gaps] = 0
            n_observed = (~self.missing).sum(axis=1)
            means = residuals.sum(axis=1) / np.maximum(n_observed, 1) * (n_observed > 1)
            residuals.ravel()[gaps] = means[gaps // residuals.shape[1]]
        return residuals

    def residuals(self, row_means: np.ndarray | None) -> np.ndarray:
        return self.centered(self.completed(), row_means)

    def centered(self, completed: np.ndarray, row_means: np.ndarray | None) -> np.ndarray:
        """Take out these row means and bridge the empty time points, in place."""
        if row_means is not None:
            completed -= self.row_effects(row_means)
        if self.frame.rows is not None:
            self.sides[0].bridge(completed)
        if self.frame.columns is not None:
            self.sides[1].bridge(completed.T)
        return completed

    def row_effects(self, row_means: np.ndarray) -> np.ndarray:
        return np.outer(row_means.astype(np.float32), self.frame.level.astype(np.float32))


@dataclass(frozen=True, eq=False)
class Patches:
    """Standardized float32 blocks of whole rows, NaN in the gaps.

    The rows' timeline in ``frame`` runs through all of them in turn.
    """

    handles: Sequence[Handle]
    positions: Sequence[Any]
    n_rows: Sequence[int]
    n_gaps: int
    frame: Frame
    #: What standardizing took from each column, in its new units. None if they have no means.
    baseline: np.ndarray | None

    @property
    def n_columns(self) -> int:
        return len(self.frame.level)

    @property
    def share_missing(self) -> float:
        return self.n_gaps / (sum(self.n_rows) * self.n_columns)

    def pieces(self, shared: Shared, fitted: Sequence[Local]) -> list[Deferred]:
        return [
            Deferred(Piece, (handle, local.values, replace(local, values=None), shared, frame))
            for handle, local, frame in zip(self.handles, fitted, self._frames[0], strict=True)
        ]

    def overlapping(self, shared: Shared, fitted: Sequence[Local]) -> list[Deferred]:
        """The pieces, widened into their neighbors if the rows are ordered."""
        pieces = self.pieces(shared, fitted)
        if self.frame.rows is None or len(pieces) == 1:
            return pieces
        return [
            Deferred(_widened, (frame, margins, at > 0, *pieces[max(at - 1, 0) : at + 2]))
            for at, (frame, margins) in enumerate(self._frames[1])
        ]

    @cached_property
    def _frames(self) -> tuple[list[Frame], list[tuple[Frame, tuple[int, int]]]]:
        """Each patch's frame; and its widened one, with the numbers of rows added."""
        timeline, edges = self.frame.rows, np.cumsum([0, *self.n_rows])
        if timeline is None:
            return [self.frame] * len(self.n_rows), []

        def between(start: int, stop: int) -> Frame:
            return replace(self.frame, rows=timeline.within(np.arange(start, stop)))

        def reach(empty: np.ndarray) -> int:
            return min(int(np.searchsorted(np.cumsum(~empty), _MARGIN)) + 1, len(empty))

        plain, wide = [], []
        for at, (start, stop) in enumerate(itertools.pairwise(edges)):
            before = reach(timeline.empty[edges[max(at - 1, 0)] : start][::-1])
            after = reach(timeline.empty[stop : edges[min(at + 2, len(edges) - 1)]])
            plain.append(between(start, stop))
            wide.append((between(start - before, stop + after), (before, after)))
        return plain, wide


def _widened(frame: Frame, margins: tuple[int, int], has_previous: bool, *pieces: Piece) -> Piece:
    first = len(pieces[0].patch) - margins[0] if has_previous else 0
    rows = slice(first, sum(len(piece.patch) for piece in pieces[: 1 + has_previous]) + margins[1])
    whole = np.concatenate([piece.patch for piece in pieces])
    values = row_means = None
    if pieces[0].values is not None:
        skipped, kept = (np.isnan(part).sum() for part in (whole[:first], whole[rows]))
        values = np.concatenate([piece.values for piece in pieces])[skipped : skipped + kept]
    if pieces[0].local.row_means is not None:
        row_means = np.concatenate([piece.local.row_means for piece in pieces])[rows]
    local = Local(Identity(len(whole[rows])), row_means)
    return Piece(whole[rows].copy(), values, local, pieces[0].shared, frame, margins)

"""A sample of rows with some observed cells hidden, and the error on those cells."""

import math
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.data.holdout import hold_out
from big_trcm.models.patchwise import State
from big_trcm.models.pieces import Patches
from big_trcm.models.prepared import Prepared
from big_trcm.models.scaling import Scaling


@dataclass(frozen=True, eq=False)
class Hiding:
    """How to hide cells in any patch: whole time points, and other cells shaped like the gaps."""

    columns: np.ndarray
    #: For the rows and the columns, the lines that are empty time points, and those to hide.
    empty: tuple[np.ndarray, np.ndarray]
    lines: tuple[np.ndarray, np.ndarray]
    seed: int

    @classmethod
    def of(cls, data: Prepared, seed: int) -> "Hiding":
        rng, sizes = (
            np.random.default_rng([seed, 2]),
            (data.blocks.shape[0], len(data.scaling.columns)),
        )
        empty, lines = (
            [np.zeros(size, bool) for size in sizes],
            [np.zeros(size, bool) for size in sizes],
        )
        for side, timeline in enumerate(data.timelines):
            if timeline is not None:
                empty[side], lines[side] = timeline.empty, timeline.hold_out(rng)
        return cls(data.scaling.columns, (empty[0], empty[1]), (lines[0], lines[1]), seed)

    def of_rows(self, rows: np.ndarray) -> "Hiding":
        empty, lines = ((of_rows[rows], rest) for of_rows, rest in (self.empty, self.lines))
        return replace(self, empty=empty, lines=lines)

    def applied_to(self, data: Prepared) -> Prepared:
        """With the hidden time points counted as empty."""
        of_rows, of_columns = (
            timeline and timeline.hiding(lines)
            for timeline, lines in zip(data.timelines, self.lines, strict=True)
        )
        return replace(data, timelines=(of_rows, of_columns))

    def cells(self, raw: np.ndarray) -> np.ndarray:
        """The mask of held-out cells, over ``columns``."""
        missing = np.isnan(raw[:, self.columns])
        if not any(lines.any() for lines in (*self.empty, *self.lines)):
            return hold_out(missing, self.seed)
        held = np.logical_or.outer(*self.lines) & ~missing
        # A row that is no time point has to keep some of its data.
        held[~self.lines[0] & (held | missing).all(axis=1)] = False
        rest = np.ix_(
            *(~empty & ~lines for empty, lines in zip(self.empty, self.lines, strict=True))
        )
        if missing[rest].any() and not missing[rest].all():
            held[rest] = hold_out(missing[rest], self.seed)
        return held

    def weights(self, raw: np.ndarray, held: np.ndarray) -> np.ndarray:
        """For each held-out cell, so that whole time points count as they do among the gaps."""
        whole = np.logical_or.outer(*self.lines)[held]
        if whole.all() or not whole.any():
            return np.ones(len(whole))
        share = np.logical_or.outer(*self.empty)[np.isnan(raw[:, self.columns])].mean()
        return np.where(whole, share / whole.mean(), (1 - share) / (1 - whole.mean()))


def hide(raw: np.ndarray, held: np.ndarray, scaling: Scaling) -> tuple[np.ndarray, ...]:
    """The standardized patch without the ``held`` cells, their values in it, and their units."""
    lines, columns = np.nonzero(held)
    cells = lines, scaling.columns[columns]
    hidden = raw.copy()
    hidden[cells] = np.nan
    origins, scales = scaling.cell_terms(hidden, lines, columns)
    return scaling.standardize(hidden), (raw[cells] - origins) / scales, scales


@dataclass(frozen=True, eq=False)
class Validation:
    """One standardized patch. The cells ``held`` are among its gaps, with the values ``truth``."""

    patches: Patches
    held: np.ndarray
    among_gaps: np.ndarray
    truth: np.ndarray
    scales: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(
        cls,
        data: Prepared,
        rows: np.ndarray,
        raw: np.ndarray,
        seed: int,
        held: np.ndarray | None = None,
    ) -> "Validation":
        """From the ``raw`` values of these rows. Cells to hold out are chosen unless given."""
        hiding = Hiding.of(data, seed)
        data, hiding, scaling = hiding.applied_to(data), hiding.of_rows(rows), data.scaling
        if held is None:
            held = hiding.cells(raw)
        patch, truth, scales = hide(raw, held, scaling)
        missing = np.isnan(patch)
        patches = data.as_patches([patch], [rows], int(missing.sum()), seed)
        weights = hiding.weights(raw, held)
        return cls(patches, held, np.flatnonzero(held[missing]), truth, scales, weights)

    def error(self, state: State) -> float:
        """The standardized error, in which columns in different units count alike."""
        return self._weighted_error(state, 1.0)

    def rmse(self, state: State) -> float:
        """The error in the data's units. NaN if there was too little data to hold any out."""
        unit = float(self.scales.max(initial=0))
        return unit * self._weighted_error(state, self.scales / unit)

    def clearly_better(self, state: State, other: State) -> bool:
        """Whether the error is lower by two standard errors, which the best of many tries
        seldom is by chance."""
        if len(self.truth) < 2:
            return False
        gains = self._misses(other) ** 2 - self._misses(state) ** 2
        return bool(gains.mean() > 2 * gains.std() / np.sqrt(len(gains)) + 1e-12)

    def _weighted_error(self, state: State, weights: np.ndarray | float) -> float:
        if not len(self.truth):
            return math.nan
        return float(np.sqrt(np.mean(np.square(weights * self._misses(state)))))

    def _misses(self, state: State) -> np.ndarray:
        fills = np.asarray(state.patches[0].values)[self.among_gaps]
        return (fills - self.truth) * np.sqrt(self.weights)

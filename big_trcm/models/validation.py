"""A sample of rows with some observed cells hidden, and the error on those cells."""

import math
from dataclasses import dataclass

import numpy as np

from big_trcm.data.holdout import hold_out
from big_trcm.models.patchwise import Patches, State
from big_trcm.models.prepared import Prepared


@dataclass(frozen=True, eq=False)
class Validation:
    """One standardized patch. The cells ``held`` are among its gaps, with the values ``truth``."""

    patches: Patches
    held: np.ndarray
    among_gaps: np.ndarray
    truth: np.ndarray
    scales: np.ndarray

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
        scaling = data.scaling
        if held is None:
            held = hold_out(np.isnan(raw[:, scaling.columns]), seed)
        lines, columns = np.nonzero(held)
        cells = lines, scaling.columns[columns]
        hidden = raw.copy()
        hidden[cells] = np.nan
        patch = scaling.standardize(hidden)
        origins, scales = scaling.cell_terms(hidden, lines, columns)

        missing = np.isnan(patch)
        patches = data.as_patches([patch], [rows], int(missing.sum()), seed)
        truth = (raw[cells] - origins) / scales
        return cls(patches, held, np.flatnonzero(held[missing]), truth, scales)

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
        return np.asarray(state.patches[0].values)[self.among_gaps] - self.truth

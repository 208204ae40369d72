"""Bringing data of any units and offsets to float32 values whose noise is about one."""

from dataclasses import dataclass

import numpy as np

from big_trcm.data.survey import Survey

# A covariance between columns learns row means better than subtracting them first would, so
# they are only reduced to this many times the noise, which float32 can carry.
_ROW_MEANS_KEPT = 10
# Columns within this factor of the typical spread are taken to share its units.
_SAME_UNITS = 3
_SLAB_CELLS = 2**16


@dataclass(frozen=True, eq=False)
class Scaling:
    """``x[i, columns] = center + row_offsets(x)[i] + scale * standardized[i]``.

    ``columns`` are those with any data. A row's offset is ``row_share`` of its observed mean.
    """

    columns: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    row_share: float

    @classmethod
    def learn(cls, sample: np.ndarray, survey: Survey) -> "Scaling":
        """From whole rows, none of them empty."""
        columns = np.flatnonzero(survey.column_counts)
        lowest, highest = (ends[columns] for ends in (survey.lowest, survey.highest))
        middle = lowest / 2 + highest / 2
        # Working in units of the range keeps squares from overflowing or vanishing.
        unit = (highest - middle).max() or 1.0
        observed = ~np.isnan(sample[:, columns])
        values = np.zeros(observed.shape)
        np.subtract(sample[:, columns], middle, out=values, where=observed)
        values /= unit

        row_means, noise = _additive_fit(values, observed)
        row_share = max(0.0, 1 - _ROW_MEANS_KEPT * noise / max(row_means.std(), 1e-150))
        values -= observed * (row_share * (row_means - row_means.mean()))[:, None]
        counts = np.maximum(observed.sum(axis=0), 1)
        center = values.sum(axis=0) / counts
        values -= observed * center

        spread = np.sqrt(np.vecdot(values.T, values.T) / counts)
        varies = spread > 1e-14 * (highest - middle) / unit
        ratio = np.ones(len(columns))
        if varies.any():
            ratio[varies] = spread[varies] / np.median(spread[varies])
            ratio /= np.clip(ratio, 1 / _SAME_UNITS, _SAME_UNITS)
        noise = max(_additive_fit(values / ratio, observed)[1], 1e-16)
        return cls(columns, middle + unit * center, unit * noise * ratio, row_share)

    @property
    def level(self) -> np.ndarray:
        """What a row mean adds to each standardized cell, for each ``median(scale)`` of it."""
        return np.median(self.scale) / self.scale

    def standardize(self, block: np.ndarray) -> np.ndarray:
        result = np.empty((len(block), len(self.columns)), np.float32)
        step = max(1, _SLAB_CELLS // block.shape[1])
        for start in range(0, len(block), step):
            centered = self._centered(block[start : start + step])
            centered -= self._offsets(centered)[:, None]
            np.divide(centered, self.scale, out=result[start : start + step], casting="same_kind")
        return result

    def row_offsets(self, block: np.ndarray) -> np.ndarray:
        return self._offsets(self._centered(block))

    def _centered(self, block: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # A signalling NaN is a gap like any other.
            whole = len(self.columns) == block.shape[1]
            return (block if whole else block[:, self.columns]) - self.center

    def _offsets(self, centered: np.ndarray) -> np.ndarray:
        if not self.row_share:
            return np.zeros(len(centered))
        return self.row_share * np.nanmean(centered, axis=1)


def _additive_fit(values: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit row plus column means to ``values``, which are zero in the gaps. Returns the row means
    and the root mean square of what is left."""
    weights = observed.astype(float)
    row_counts, column_counts = weights.sum(axis=1), np.maximum(weights.sum(axis=0), 1)
    row_sums, column_sums = values.sum(axis=1), values.sum(axis=0)
    column_means = column_sums / column_counts
    for _ in range(30):
        row_means = (row_sums - weights @ column_means) / row_counts
        column_means = (column_sums - row_means @ weights) / column_counts
    left = values - row_means[:, None]
    left -= column_means
    left *= weights
    return row_means, float(np.sqrt(np.vdot(left, left) / weights.sum()))

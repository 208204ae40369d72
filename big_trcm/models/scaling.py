"""Bringing data of any units and offsets to float32 values whose noise is about one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.data.survey import Survey

# A covariance between columns learns row means better than subtracting them first would, so
# they are only reduced to this many times the noise, which float32 can carry.
_ROW_MEANS_KEPT = 10
# Columns within this factor of the typical spread are taken to share its units.
_SAME_UNITS = 3
# Rows are in units of their own if their spreads differ this many times more than the columns'.
_OWN_UNITS = 50
_FEW_CELLS = 5
_BEYOND_PRECISION = 1e14
_SLAB_CELLS = 2**16


@dataclass(frozen=True, eq=False)
class Scaling:
    """``x[i, columns] = center + offsets[i] + sizes[i] * scale * standardized[i]``.

    ``columns`` are those with any data, or all if they are ordered. A row's offset and size come
    from its observed cells. Usually the size is one and the offset is ``row_share`` of their mean.
    If rows are in units of their own, each has its size, and a column has no center.
    """

    columns: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    row_share: float = 0.0
    by_row: bool = False

    @classmethod
    def learn(
        cls, sample: np.ndarray, survey: Survey, allow_by_row: bool, ordered: Sequence[bool]
    ) -> "Scaling":
        """From whole rows, none of them empty. The time points of a side that is ``ordered`` all
        have one unit, and the model finds the means of those that have no data."""
        scaling = cls._of_lines_with_data(sample, survey, allow_by_row, ordered)
        if not ordered[1]:
            return scaling
        columns = np.arange(sample.shape[1])
        center = np.interp(columns, scaling.columns, scaling.center)
        scale = np.full(len(columns), scaling.scale[0])
        return replace(scaling, columns=columns, center=center, scale=scale)

    @classmethod
    def _of_lines_with_data(
        cls, sample: np.ndarray, survey: Survey, allow_by_row: bool, ordered: Sequence[bool]
    ) -> "Scaling":
        columns = np.flatnonzero(survey.column_counts)
        observed = ~np.isnan(sample[:, columns])
        values = np.where(observed, sample[:, columns], 0).astype(float)
        lowest, highest = survey.lowest[columns], survey.highest[columns]
        if allow_by_row:
            of_rows, of_columns = _spreads(values, observed), _spreads(values.T, observed.T)
            # Sizes from few cells are noisy, so the evidence for them has to be overwhelming.
            plain = _disparity(of_rows) > _OWN_UNITS * _disparity(of_columns)
            if plain and 2 * len(of_rows) > len(values):
                typical = np.full(len(columns), np.median(of_rows))
                return cls(columns, np.zeros(len(columns)), typical, by_row=True)
        _refuse_markers(values, observed, lowest, highest)

        # Working in units of the range keeps squares from overflowing or vanishing.
        half_range, counts = highest / 2 - lowest / 2, observed.sum(axis=0)
        unit = half_range.max() or 1.0
        origin = values[observed.argmax(axis=0), np.arange(len(columns))]
        origin = np.where(counts > 0, origin, lowest + half_range)
        values = observed * ((values - origin) / unit)

        row_means, noise = _additive_fit(values, observed)
        row_share = max(0.0, 1 - _ROW_MEANS_KEPT * noise / max(row_means.std(), 1e-150))
        row_share *= not ordered[0]
        values -= observed * (row_share * (row_means - row_means.mean()))[:, None]
        center = values.sum(axis=0) / np.maximum(counts, 1)
        values -= observed * center

        spread = np.sqrt(np.vecdot(values.T, values.T) / np.maximum(counts, 1))
        spread = np.where(counts < _FEW_CELLS, (1 - row_share) * half_range / unit / 2, spread)
        varies, ratio = spread > 1e-14 * half_range / unit, np.ones(len(columns))
        if varies.any() and not ordered[1]:
            ratio[varies] = spread[varies] / np.median(spread[varies])
            ratio /= np.clip(ratio, 1 / _SAME_UNITS, _SAME_UNITS)
        noise = max(_additive_fit(values / ratio, observed)[1], 1e-16)
        return cls(columns, origin + unit * center, unit * noise * ratio, row_share)

    @property
    def level(self) -> np.ndarray:
        """What a row mean adds to each standardized cell, for each ``median(scale)`` of it."""
        return np.median(self.scale) / self.scale

    def standardize(self, block: np.ndarray) -> np.ndarray:
        result = np.empty((len(block), len(self.columns)), np.float32)
        step = max(1, _SLAB_CELLS // block.shape[1])
        for start in range(0, len(block), step):
            centered = self._centered(block[start : start + step])
            if self.row_share or self.by_row:
                offsets, sizes = self._terms(centered)
                centered = (centered - offsets[:, None]) / sizes[:, None]
            np.divide(centered, self.scale, out=result[start : start + step], casting="same_kind")
        return result

    def row_terms(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' offsets and sizes."""
        if self.row_share or self.by_row:
            return self._terms(self._centered(block))
        return np.zeros(len(block)), np.ones(len(block))

    def cell_terms(
        self, block: np.ndarray, rows: np.ndarray, kept: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The origin and the unit of the standardized cells at ``rows`` and ``columns[kept]``."""
        offsets, sizes = self.row_terms(block)
        return self.center[kept] + offsets[rows], self.scale[kept] * sizes[rows]

    def _centered(self, block: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # A signalling NaN is a gap like any other.
            whole = len(self.columns) == block.shape[1]
            return (block if whole else block[:, self.columns]) - self.center

    def _terms(self, centered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.by_row:
            return self.row_share * np.nanmean(centered, axis=1), np.ones(len(centered))
        values = centered / self.scale
        means, sizes = np.nanmean(values, axis=1), np.nanstd(values, axis=1)
        # The spread of one or two cells says little, but their magnitude hints at the units.
        doubtful = (np.isfinite(values).sum(axis=1) < 3) | (sizes == 0)
        sizes = np.where(doubtful, np.maximum(sizes, np.abs(means) / _ROW_MEANS_KEPT), sizes)
        sizes[sizes == 0] = 1 / _OWN_UNITS**2
        kept = np.clip(means, -_ROW_MEANS_KEPT * sizes, _ROW_MEANS_KEPT * sizes)
        return (means - kept) * self.scale[0], sizes


def _spreads(values: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The mean absolute deviations of the rows that have several cells, and vary."""
    counts = np.maximum(observed.sum(axis=1), 1)
    means = values.sum(axis=1) / counts
    spreads = np.abs(values - means[:, None]).sum(axis=1, where=observed) / counts
    return spreads[(counts > _FEW_CELLS) & (spreads > 1e-12 * np.abs(means))]


def _disparity(spreads: np.ndarray) -> float:
    """The ratio of the ninth decile to the first."""
    return float(np.divide(*np.quantile(spreads, [0.9, 0.1]))) if len(spreads) else 1.0


def _refuse_markers(
    values: np.ndarray, observed: np.ndarray, lowest: np.ndarray, highest: np.ndarray
) -> None:
    """Refuse a value beside which the rest of its column is lost to rounding."""
    extremes = np.where(-lowest > highest, lowest, highest)
    others = np.abs(values).max(axis=0, where=observed & (values != extremes), initial=0)
    column = np.abs(extremes).argmax()
    if abs(extremes[column]) / _BEYOND_PRECISION > np.median(others) > 0 and (
        abs(extremes[column]) / _BEYOND_PRECISION > others[column]
    ):
        raise ValueError(
            f"The data holds the value {extremes[column]:g}, vastly larger than the rest. If it "
            "marks gaps, replace it with NaN, or open the store with open_array(missing_value=...)."
        )


def additive_means(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Row and column means by least squares. ``values`` and ``weights`` are zero in the gaps."""
    row_counts, column_counts = weights.sum(axis=1), np.maximum(weights.sum(axis=0), 1)
    row_sums, column_sums = values.sum(axis=1), values.sum(axis=0)
    column_means = column_sums / column_counts
    for _ in range(30):
        row_means = (row_sums - weights @ column_means) / row_counts
        column_means = (column_sums - row_means @ weights) / column_counts
    return row_means, column_means


def _additive_fit(values: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, float]:
    """The row means of `additive_means`, and the root mean square of what is left."""
    if observed.sum(axis=1).max() == 1:  # Row means would explain everything, and predict nothing.
        return np.zeros(len(values)), float(np.sqrt(np.vdot(values, values) / len(values)))
    weights = observed.astype(float)
    row_means, column_means = additive_means(values, weights)
    left = values - row_means[:, None]
    left -= column_means
    left *= weights
    return row_means, float(np.sqrt(np.vdot(left, left) / weights.sum()))

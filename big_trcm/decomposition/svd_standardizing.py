"""Finding the means, the scales and the missing lines of a matrix."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from big_trcm.data.survey import check_finite, check_observed
from big_trcm.decomposition.svd_matrix import Adjustment, Band, Matrix, SparsePiece
from big_trcm.engine.sweeps import Sweeper


@dataclass(frozen=True, eq=False)
class Lines:
    """What was done to the rows, or to the columns: one number for each, or None.

    Attributes
    ----------
    mean : numpy.ndarray
        Subtracted first.
    scale : numpy.ndarray
        The divisor. It is zero for a constant line, which then takes no part.
    weights : numpy.ndarray
        The line is multiplied by the square root.
    """

    mean: np.ndarray | None = None
    scale: np.ndarray | None = None
    weights: np.ndarray | None = None

    @property
    def factor(self) -> np.ndarray | None:
        roots = None if self.weights is None else np.sqrt(self.weights)
        if self.scale is None:
            return roots
        return reciprocal(self.scale) * (1 if roots is None else roots)


@dataclass(frozen=True, eq=False)
class Side:
    """What is asked for the rows or the columns. Whatever ``lines`` already holds is kept."""

    lines: Lines
    center: bool = False
    scale: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.center or self.scale) and self.lines.weights is None


@dataclass(frozen=True, eq=False)
class Standardized:
    """The matrix that is decomposed is ``unit`` times ``matrix``, whose squares cannot overflow."""

    matrix: Matrix
    rows: Lines
    columns: Lines
    live_rows: np.ndarray
    live_columns: np.ndarray
    unit: float = 1.0
    #: The missing cells outside wholly missing lines.
    n_gaps: int = 0
    #: The largest magnitude in the data as it came, where a sweep has looked for it.
    largest: float = math.nan

    @classmethod
    def plain(cls, source: Sweeper) -> "Standardized":
        live_rows, live_columns = (np.ones(size, bool) for size in source.tiles.shape)
        return cls(Matrix(source), Lines(), Lines(), live_rows, live_columns)


def standardize(source: Sweeper, rows: Side, columns: Side) -> Standardized:
    """One sweep for the means and the gaps, and one more for scales. Moments are weighted."""
    raw, sides = Matrix(source), (rows, columns)
    weights = [
        np.ones(size)
        if side.lines.weights is None
        else side.lines.weights / side.lines.weights.max()
        for side, size in zip(sides, raw.shape, strict=True)
    ]
    by_column, notes = raw.sweep(_sums, weights[1], by_row=weights[:1], label="finding the means")
    by_row = raw.in_row_order([sums for sums, _ in notes])
    largest = max(size for _, size in notes)
    check_finite(largest)
    check_observed(by_row[0])
    counts, masses, sums = zip(by_row, by_column, strict=True)
    live = [count > 0 for count in counts]
    n_observed = counts[0].sum()

    lines = [side.lines for side in sides]
    for own, other in ((0, 1), (1, 0)):
        if sides[own].center:
            mean = sums[own] * reciprocal(masses[own])
            if (removed := lines[other].mean) is not None:  # The grand mean goes only once.
                mean -= np.average(removed, weights=weights[other] * live[other])
            lines[own] = replace(lines[own], mean=mean)
    masked = bool(n_observed < raw.shape[0] * raw.shape[1])
    for own, other in ((0, 1), (1, 0)):
        if sides[own].scale:
            parts = [Adjustment(each.mean) for each in lines]
            parts[other] = Adjustment(lines[other].mean, np.sqrt(weights[other]) / (largest or 1))
            squares = _squares(Matrix(source, parts[0], parts[1], masked), axis=other)
            scale = np.sqrt(squares * reciprocal(masses[own])) * largest
            lines[own] = replace(
                lines[own], scale=_zero_if_constant(scale, lines[own].mean, source)
            )

    factors = [each.factor for each in lines]
    unit = 1.0 if any(each.scale is not None for each in lines) else largest or 1.0
    for each in lines:
        unit *= 1 if each.weights is None else float(np.sqrt(each.weights.max()))
    if 1e-6 < unit < 1e6:
        unit = 1.0
    else:
        factors[1] = (np.ones(raw.shape[1]) if factors[1] is None else factors[1]) / unit
    parts = [Adjustment(each.mean, factor) for each, factor in zip(lines, factors, strict=True)]
    n_gaps = int(live[0].sum() * live[1].sum() - n_observed)
    matrix = Matrix(source, parts[0], parts[1], masked)
    return Standardized(matrix, lines[0], lines[1], live[0], live[1], unit, n_gaps, largest)


def reciprocal(values: np.ndarray) -> np.ndarray:
    """One over each value, and zero for zero."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values != 0)


def _zero_if_constant(scale: np.ndarray, mean: np.ndarray | None, source: Sweeper) -> np.ndarray:
    # What is left of a constant line is the rounding error of its mean.
    rounding = max(np.finfo(source.tiles.dtype).eps / 2, 1e-14)
    return scale if mean is None else np.where(scale > rounding * np.abs(mean), scale, 0)


def _sums(
    band: Band, row_weights: np.ndarray, column_weights: np.ndarray
) -> tuple[np.ndarray, tuple[np.ndarray, float]]:
    """Each line's number of observed cells, their weight and weighted sum; the largest size."""
    by_row, by_column, largest = np.zeros((3, len(band))), np.zeros((3, len(column_weights))), 0.0
    for panel in band.panels():
        for place, tile in zip(band.places, band.tiles, strict=True):
            down, across = row_weights[panel], column_weights[place]
            values: Any = tile if scipy.sparse.issparse(tile) else tile[panel]
            size = max(values.max(), -values.min())
            by_row[:2, panel] += [[len(across)], [across.sum()]]
            by_column[:2, place] += [[len(down)], [down.sum()]]
            if np.isnan(size):
                gaps = np.isnan(values)
                values = np.where(gaps, 0, values)
                size = max(values.max(), -values.min())
                observed = (~gaps).astype(float)
                by_row[0, panel] -= gaps.sum(axis=1)
                by_column[0, place] -= gaps.sum(axis=0)
                by_row[1, panel] += observed @ across - across.sum()
                by_column[1, place] += down @ observed - down.sum()
            values = values.astype(float, copy=False)
            by_row[2, panel] += values @ across
            by_column[2, place] += down @ values
            largest = max(largest, float(size))
    return by_column, (by_row, largest)


def _squares(matrix: Matrix, axis: int) -> np.ndarray:
    by_column, by_row = matrix.sweep(_band_squares, axis, label="finding the scales")
    return matrix.in_row_order(by_row) if axis else by_column


def _band_squares(band: Band, axis: int) -> tuple[Any, np.ndarray | None]:
    total = np.zeros(len(band) if axis else sum(map(len, band.places)))
    for panel in band.panels():
        for place, piece in band.pieces(panel):
            total[panel if axis else place] += (
                piece.squares(axis)
                if isinstance(piece, SparsePiece)
                else np.einsum(piece, [0, 1], piece, [0, 1], [1 - axis], dtype=float)
            )
    return (0, total) if axis else (total, None)

"""What the model and the observed cells say about the size of each gap's error."""

from dataclasses import dataclass, replace

import numpy as np

from big_trcm.linalg.kronecker import solve_all
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity, LowRankPlusDiagonal
from big_trcm.linalg.sparse_operators import InverseCholesky
from big_trcm.models.error_bars.inflation import inflation
from big_trcm.models.factors import shrunk_variances

# The mean of n absolute normal values is as precise as a variance on 3.5 n degrees of freedom.
_FREEDOM_PER_CELL = 3.5
_REFERENCE_CELLS = 2**13
_REFERENCE_LINES = 8
_CELLS_TO_PLACE_A_LINE = 4


@dataclass(frozen=True, eq=False)
class Filling:
    """A matrix less its mean, with conditional means in the ``missing`` cells, and its model."""

    residuals: np.ndarray
    missing: np.ndarray
    row_covariance: Covariance
    column_covariance: Covariance


@dataclass(frozen=True, eq=False)
class Evidence:
    """About some gaps. Everything is a logarithm, or is on that scale."""

    #: Each gap's standard deviation, relative to the ``level``.
    raw: np.ndarray
    #: (gaps, features): the parts of ``raw``, and other things that errors may grow with.
    features: np.ndarray
    #: What the model takes the error of a typical gap to be.
    level: float


def evidence(filling: Filling, wanted: np.ndarray, typical: np.ndarray, seed: int = 0) -> Evidence:
    """For the gaps in the mask ``wanted``, in C order.

    A gap's variance given all other cells is inflated once for the gaps in its row and once for
    those in its column. That is exact if either side is independent, or the gaps form a rectangle.
    Leave-one-out errors of the observed cells then tell which rows and columns are noisier than
    the model has them.

    Everything is relative to the ``typical`` gaps, as they would be with no others. Those should be
    the same cells in all fits that are compared: how sure of itself an overfitted model is says
    little, and varies widely between fits that err alike.
    """
    factors = filling.row_covariance, filling.column_covariance
    observed, (rows, columns) = ~filling.missing, np.nonzero(wanted)
    units = [factor.precision_diagonal() ** -0.5 for factor in factors]
    surprises = np.abs(solve_all(factors, filling.residuals)) * observed
    surprises *= np.outer(*(unit.astype(surprises.dtype) for unit in units))
    noise, level = _line_scales(surprises, observed)
    spreads, spread = _line_scales(np.abs(filling.residuals) * observed, observed)
    fills = filling.residuals[wanted] / (spread * spreads[0][rows] * spreads[1][columns])

    parts, others = [], [np.tanh(fills / 2), np.log1p(np.abs(fills))]
    # The rows' covariance acts along each column, so there the lines are the columns.
    for side, (at, axes) in enumerate([(rows, (1, 0)), (columns, (0, 1))]):
        seen, asked, sizes = (each.transpose(axes) for each in (observed, wanted, surprises))
        inflated = inflation(factors[side], ~seen & asked.any(axis=1, keepdims=True), seed)
        nearby = _nearby(factors[side], sizes.T, seen.T).T
        inflated, nearby = (each.transpose(axes)[wanted] for each in (inflated, nearby))
        log_units = np.log(units[side], dtype=np.float32)
        usual = _mean_log_inflation(factors[side], typical.transpose(axes), seed)
        level *= np.exp(log_units.mean() + usual / 2)
        parts += [
            (log_units - log_units.mean())[at],
            (np.log(inflated) - usual) / 2,
            np.log(noise[side])[at],
        ]
        others += [np.log(spreads[side])[at], nearby]
    features = np.stack([*parts, *others], axis=1, dtype=np.float32)
    return Evidence(features[:, : len(parts)].sum(axis=1), features, float(np.log(level)))


def least_std(filling: Filling) -> np.ndarray:
    """A floor for each cell, which is zero but in lines that are nearly empty.

    Their mean takes up their few cells, so a covariance learned from those finds them quiet, and
    no cell can be held out to show otherwise. An independent other side does not make up for that.
    """
    observed, floor = ~filling.missing, np.zeros((1, 1), np.float32)
    factors = filling.row_covariance, filling.column_covariance
    for side, (own, other) in enumerate([factors, factors[::-1]]):
        if isinstance(own, Dense | LowRankPlusDiagonal) and isinstance(other, Identity | Diagonal):
            counts = observed.sum(axis=1 - side, keepdims=True)
            variance = np.mean(np.square(filling.residuals), where=observed, dtype=float)
            doubt = (1 + 1 / np.maximum(counts, 1)) * (counts < _CELLS_TO_PLACE_A_LINE)
            # Where all lines are that short, the held-out cells are from such lines too.
            floor = np.sqrt(variance * doubt * (np.median(counts) > 2 * _CELLS_TO_PLACE_A_LINE))
    return np.broadcast_to(floor, observed.shape)


def _mean_log_inflation(covariance: Covariance, gaps: np.ndarray, seed: int) -> float:
    lines = gaps[gaps.any(axis=1)]
    lines = lines[:: max(min(lines.size // _REFERENCE_CELLS, len(lines) // _REFERENCE_LINES), 1)]
    return float(np.log(inflation(covariance, lines, seed)).sum(dtype=float) / max(lines.sum(), 1))


def _line_scales(sizes: np.ndarray, observed: np.ndarray) -> tuple[list[np.ndarray], float]:
    """Fit ``sizes ≈ level * row scale * column scale``, with the scales shrunk towards 1.

    ``sizes`` is zero in the gaps, and is divided by that product in place.
    """
    level, scales = float(sizes.sum(dtype=float) / max(observed.sum(), 1)) or 1.0, []
    sizes /= level
    for axis in (1, 0):
        freedom, scale = _FREEDOM_PER_CELL * observed.sum(axis=axis), np.ones(sizes.shape[1 - axis])
        totals, seen = _FREEDOM_PER_CELL * sizes.sum(axis=axis, dtype=float), freedom > 0
        if seen.any():
            scale[seen] = shrunk_variances(totals[seen], freedom[seen])
        scales.append(scale.astype(np.float32))
        sizes /= np.expand_dims(scales[-1], axis)
    return scales, level


def _nearby(covariance: Covariance, surprises: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """How surprising the cells are that each is predicted from, if a sparse factor names them."""
    if not isinstance(covariance, InverseCholesky):
        return np.zeros(surprises.shape, np.float32)
    unit = covariance.scaled(np.sqrt(covariance.precision_diagonal()))
    ties = replace(unit, factor=abs(unit.factor))
    # Half a cell of the usual size stands in where the neighbors are missing.
    return np.log((ties.solve(surprises) + 0.5) / (ties.solve(observed.astype(np.float32)) + 0.5))

"""Covariances between two panels of lines, over the observations that each pair shares."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from big_trcm.covariance.standardizing import paired_products, standardize
from big_trcm.engine.pairs import Band, Workspace
from big_trcm.linalg.compiled import compiled

Sums = tuple[np.ndarray, ...]

_STRIP = 256


@dataclass(frozen=True, eq=False)
class Panel:
    """A band of lines, with what is known of each.

    The covariance of two lines' scores times both their ``scale`` is the value wanted; a line
    that can have no edges has scale zero. A line has no use for an edge weaker than its ``floor``.
    """

    band: Band
    moments: np.ndarray
    scale: np.ndarray
    floor: np.ndarray
    has_gaps: bool


def rough_products(
    left: Panel, right: Panel, workspace: Workspace, *, upper: bool
) -> tuple[np.ndarray, float]:
    """The products of the scores in float32, and a bound on the error of any of them.

    If only the ``upper`` triangle is wanted, entries below the diagonal may be zero.
    """
    multiply = _upper_product if upper else np.matmul
    empty = partial(workspace.empty, dtype=np.float32)
    total = empty("products", (len(left.scale), len(right.scale)))
    widths: list[int] = []
    for x, y in _side_by_side(left, right):
        x_scores = standardize(x, left.moments, empty("x", x.shape))
        y_scores = x_scores if y is x else standardize(y, right.moments, empty("y", y.shape))
        if widths:
            total += multiply(x_scores, y_scores.T, empty("term", total.shape))
        else:
            multiply(x_scores, y_scores.T, total)
        widths.append(x.shape[1])
    # Each rounding errs by at most 2⁻²⁴ of the sum of the terms' sizes, which for scores of unit
    # variance is below their number.
    return total, (max(widths) + len(widths) + 4) * 2.0**-24 * sum(widths)


def exact_products(left: Panel, right: Panel, pairs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Chosen products of the scores in float64, for panels without gaps."""
    total = np.zeros(len(pairs[0]))
    if len(total):
        for x, y in _side_by_side(left, right):
            total += paired_products(x, left.moments, y, right.moments, pairs)
    return total


def shared_sums(left: Panel, right: Panel, correlation: bool) -> Sums:
    """Sums of the scores in float64: Σxy, and with gaps Σ1, Σx, Σy and for correlations Σx², Σy².

    Each runs over the observations that a pair shares. Those of separate tiles add up.
    """
    total: list[np.ndarray] = []
    for x, y in _side_by_side(left, right):
        x_scores = standardize(x, left.moments, np.empty(x.shape))
        y_scores = x_scores if y is x else standardize(y, right.moments, np.empty(y.shape))
        sums = [x_scores @ y_scores.T]
        if left.has_gaps or right.has_gaps:
            x_seen, y_seen = _seen(x, left), _seen(y, right)
            sums.append(_sum_where(x_seen.astype(np.float32), y_seen).astype(np.float64))
            for power in (1, 2) if correlation else (1,):
                sums.append(_sum_where(x_scores**power, y_seen))
                sums.append((sums[-1] if y is x else _sum_where(y_scores**power, x_seen)).T.copy())
        total = (
            [np.add(*both, out=both[1]) for both in zip(total, sums, strict=True)]
            if total
            else sums
        )
    return tuple(total)


def from_sums(sums: Sums, n_observations: int, min_periods: int) -> np.ndarray:
    """The covariances or correlations of the scores. Those that are not defined are zero."""
    if len(sums) == 1:
        return sums[0] / (n_observations - 1)
    xy, count, x, y, *squares = sums
    if squares:
        return _correlations(xy, count, x, y, squares[0], squares[1], min_periods)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(count >= min_periods, (xy - x * y / count) / (count - 1), 0)


def _upper_product(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> np.ndarray:
    """By strips, as numpy would spend a third of the time mirroring the whole triangle."""
    for top in range(0, len(x), _STRIP):
        rows, rest = slice(top, top + _STRIP), top + _STRIP
        out[rows, :top] = 0
        np.matmul(x[rows], y[:, rows], out[rows, rows])
        np.matmul(x[rows], y[:, rest:], out[rows, rest:])
    return out


def _side_by_side(left: Panel, right: Panel) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if left is right:
        return ((tile, tile) for tile in left.band)
    return zip(left.band, right.band, strict=True)


def _seen(tile: np.ndarray, panel: Panel) -> np.ndarray:
    """Where the cells are observed. Gaps in lines that have no edges are not worth paying for."""
    return ~np.isnan(tile) | (panel.scale == 0)[:, None]


def _sum_where(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """``values @ seen.T``, multiplying only by the lines that have gaps."""
    gappy = ~seen.all(axis=1)
    products = values @ seen[gappy].astype(values.dtype).T
    if gappy.all():
        return products
    sums = np.repeat(values.sum(axis=1, keepdims=True), len(seen), axis=1)
    sums[:, gappy] = products
    return sums


@compiled
def _correlations(
    xy: np.ndarray,
    count: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    xx: np.ndarray,
    yy: np.ndarray,
    min_periods: int,
) -> np.ndarray:
    result = np.empty(xy.shape)
    for i in range(xy.shape[0]):
        for j in range(xy.shape[1]):
            n = count[i, j]
            x_spread, y_spread = n * xx[i, j] - x[i, j] ** 2, n * yy[i, j] - y[i, j] ** 2
            # A line that is constant on the shared observations leaves only rounding error.
            noise = 4 * n * n * 2.0**-52
            varies = (x_spread > noise * xx[i, j]) & (y_spread > noise * yy[i, j])
            value = (n * xy[i, j] - x[i, j] * y[i, j]) / np.sqrt(x_spread * y_spread)
            result[i, j] = value if varies & (n >= min_periods) else 0.0
    return result

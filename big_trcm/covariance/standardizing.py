"""Each line's count, mean and spread, and tiles centred and scaled by them.

A line is a row of the bands: one of the things whose covariances are wanted.
"""

from collections.abc import Sequence

import numpy as np

from big_trcm.engine.pairs import Band
from big_trcm.engine.passes import Engine
from big_trcm.linalg.compiled import compiled

# The mean is origin + shift, with an observed value as the origin, so that a huge offset costs
# no digits. The norm of the deviations is kept unsquared, so that extreme units cost none either.
MOMENTS = np.dtype([("count", "i8"), ("origin", "f8"), ("shift", "f8"), ("norm", "f8")])


def line_moments(engine: Engine, bands: Sequence[Band], peak_bytes: int) -> np.ndarray:
    """The `MOMENTS` of every line's observed cells, in one pass."""
    parts = [
        band.part(start, len(band.tiles)) for band in bands for start in range(len(band.tiles))
    ]
    results = engine.map(_describe, list(zip(parts)), label="centring", peak_bytes=peak_bytes)
    moments = np.zeros(1 + max(band.rows.max() for band in bands), MOMENTS)
    for part, found in zip(parts, results, strict=True):
        infinite = part.rows[~np.isfinite(found["norm"])]
        if len(infinite):
            raise ValueError(
                f"The data holds infinite values, or values that overflow, in the line at position "
                f"{infinite[0]}. Replace them with NaN to treat them as missing."
            )
        moments[part.rows] = _merge(moments[part.rows], found)
    return moments


def deviations(moments: np.ndarray) -> np.ndarray:
    """The standard deviations, with one degree of freedom taken by the mean."""
    return moments["norm"] / np.sqrt(np.maximum(moments["count"] - 1, 1))


def standardize(tile: np.ndarray, moments: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Scores of unit variance, formed in float64. Gaps and constant lines become zero."""
    _standardize(tile, moments, _gains(moments), out)
    return out


def paired_products(
    left: np.ndarray,
    left_moments: np.ndarray,
    right: np.ndarray,
    right_moments: np.ndarray,
    pairs: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    """Chosen entries of the product of two tiles' scores, in float64. Gaps count as zero."""
    return _paired_products(
        left,
        left_moments,
        _gains(left_moments),
        right,
        right_moments,
        _gains(right_moments),
        *pairs,
    )


def about_zero(moments: np.ndarray) -> np.ndarray:
    """The moments of the same lines if their mean is known to be zero."""
    known = np.zeros_like(moments)
    mean = moments["origin"] + moments["shift"]
    known["count"] = moments["count"]
    known["norm"] = np.hypot(moments["norm"], mean * np.sqrt(moments["count"]))
    return known


def add_local_products(
    tile: np.ndarray, moments: np.ndarray, groups: np.ndarray, products: np.ndarray
) -> None:
    """Add the Gram matrix of the scores of each group of lines. A group ends at its first −1."""
    _add_local_products(tile, moments, _gains(moments), groups, products)


def _gains(moments: np.ndarray) -> np.ndarray:
    spread = deviations(moments)
    return 1 / np.where(spread > 0, spread, np.inf)


def _describe(part: Band) -> np.ndarray:
    (tile,) = part
    moments = np.zeros(len(tile), MOMENTS)
    _fill_moments(tile, moments)
    return moments


def _merge(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Chan's update for two sets of cells of the same lines."""
    merged = np.where(first["count"] > 0, first, second)
    merged["count"] = first["count"] + second["count"]
    both = (first["count"] > 0) & (second["count"] > 0)
    share = both * second["count"] / np.maximum(merged["count"], 1)
    step = (second["origin"] - first["origin"]) + (second["shift"] - first["shift"])
    merged["shift"] += share * step
    between = step * np.sqrt(share * first["count"])
    merged["norm"] = np.hypot(np.hypot(first["norm"], second["norm"]), between)
    return merged


@compiled
def _fill_moments(tile: np.ndarray, moments: np.ndarray) -> None:
    width = tile.shape[1]
    steps = np.empty(width)
    for i in range(len(tile)):
        line, first = tile[i], 0
        while first < width and np.isnan(line[first]):
            first += 1
        if first == width:
            continue
        origin = np.float64(line[first])
        for k in range(width):
            steps[k] = line[k] - origin if line[k] == line[k] else 0.0
        count, total, size = 0, 0.0, 0.0
        for k in range(width):
            count += line[k] == line[k]
            total += steps[k]
            size += abs(steps[k])
        shift, squares = total / count, 0.0
        for k in range(width):
            steps[k] = (steps[k] - shift) / size if line[k] == line[k] else 0.0
        for k in range(width):
            squares += steps[k] * steps[k]
        record = moments[i]
        record["count"], record["origin"], record["shift"] = count, origin, shift
        record["norm"] = 0.0 if size == 0 else size * np.sqrt(squares)


@compiled
def _score(value: float, origin: float, shift: float, gain: float) -> float:
    step = value - origin
    # The test for NaN also keeps the compiler from reordering these steps, which would lose
    # the digits of data with a huge offset or extreme units.
    return (step - shift) * gain if step == step else 0.0


@compiled
def _standardize(
    tile: np.ndarray, moments: np.ndarray, gains: np.ndarray, scores: np.ndarray
) -> None:
    for i in range(len(tile)):
        origin, shift, gain = moments[i]["origin"], moments[i]["shift"], gains[i]
        for k in range(tile.shape[1]):
            scores[i, k] = _score(tile[i, k], origin, shift, gain)


@compiled
def _add_local_products(
    tile: np.ndarray,
    moments: np.ndarray,
    gains: np.ndarray,
    groups: np.ndarray,
    products: np.ndarray,
) -> None:
    scores = np.empty((groups.shape[1], tile.shape[1]))
    for group in range(len(groups)):
        size = 0
        for i in groups[group]:
            if i < 0:
                break
            origin, shift, gain = moments[i]["origin"], moments[i]["shift"], gains[i]
            line, out = tile[i], scores[size]
            for k in range(len(line)):
                out[k] = _score(line[k], origin, shift, gain)
            size += 1
        gram = np.dot(scores[:size], scores[:size].T)
        for a in range(size):
            for b in range(size):
                products[group, a, b] += gram[a, b]


@compiled
def _paired_products(
    left: np.ndarray,
    left_moments: np.ndarray,
    left_gains: np.ndarray,
    right: np.ndarray,
    right_moments: np.ndarray,
    right_gains: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    products, x = np.empty(len(rows)), np.empty(left.shape[1])
    for pair in range(len(rows)):
        i, j = rows[pair], columns[pair]
        if pair == 0 or i != rows[pair - 1]:
            origin, shift, line = left_moments[i]["origin"], left_moments[i]["shift"], left[i]
            for k in range(len(x)):
                x[k] = _score(line[k], origin, shift, left_gains[i])
        origin, shift, gain = right_moments[j]["origin"], right_moments[j]["shift"], right_gains[j]
        total, line = 0.0, right[j]
        for k in range(len(x)):
            total += x[k] * _score(line[k], origin, shift, gain)
        products[pair] = total
    return products

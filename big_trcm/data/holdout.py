"""Choosing observed cells to hide, shaped like the real gaps.

Scattered cells are easier to fill than the middle of a cloud, so where the gaps are clumped the
held-out cells are copies of real gaps, moved to other columns.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from big_trcm.linalg.norms import unit_rows

_SHARE = 0.1
_ENOUGH_CELLS = 3000
_CLUMPED = 0.15
_N_PROBES = 64
_ENOUGH_BANDS = 8


def hold_out(missing: np.ndarray, seed: int) -> np.ndarray:
    """A mask of observed cells to hide. Every row and column keeps some of its data."""
    rng = np.random.default_rng([seed, 1])
    # Each cell held out makes the others harder to fill than the real gaps are.
    plenty = min(_SHARE / 2 * (~missing).sum(), missing.sum() / 4)
    wanted = min(_SHARE * (~missing).sum(), max(plenty, _ENOUGH_CELLS))
    surprise = _surprise(missing)
    adjacent_rows = _lag_correlation(surprise) > _CLUMPED
    across_rows = adjacent_rows or _has_twin_rows(missing, rng)
    along_rows = _lag_correlation(surprise.T) > _CLUMPED
    held = np.zeros_like(missing)
    if across_rows or along_rows:
        held = _moved_gaps(missing, rng)
        share = wanted / max(held.sum(), 1)
        # Thin the copies by whole lines, in the direction that cuts the fewest gaps apart.
        if across_rows:
            band = _band_width(missing) if along_rows else 1
            held &= _some_columns(missing.shape, share, band, adjacent_rows, rng)
        else:
            held &= rng.random((len(missing), 1)) < share
        held = _spare_lines(held, missing)
    # Rare gaps, or ones that always fall in the same place, give too few copies to choose by.
    if held.sum() < min(wanted / 4, 200):
        held = _spare_lines(held | _scatter(missing, wanted, rng), missing)
    return held


def _surprise(missing: np.ndarray) -> np.ndarray:
    """The mask, less what the rows' and the columns' shares of gaps explain."""
    by_row, by_column = (missing.mean(axis=axis, dtype=np.float32) for axis in (1, 0))
    return missing - np.outer(by_row, by_column / max(by_row.mean(), 1e-9))


def _lag_correlation(surprise: np.ndarray) -> float:
    return float((surprise[1:] * surprise[:-1]).sum() / max(np.square(surprise).sum(), 1e-9))


def _has_twin_rows(missing: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether rows that are not adjacent share their gaps more than chance allows."""
    probes = rng.permutation(len(missing))[:_N_PROBES]

    def likeness(mask: np.ndarray) -> float:
        directions = unit_rows(_surprise(mask))
        correlations = directions[probes] @ directions.T
        correlations[np.arange(len(probes)), probes] = 0
        return float(correlations.max(axis=1).mean())

    # Shuffling each column keeps its share of gaps, and parts any twins.
    return likeness(missing) - likeness(rng.permuted(missing, axis=0)) > _CLUMPED


def _scatter(missing: np.ndarray, wanted: float, rng: np.random.Generator) -> np.ndarray:
    """Single cells, more of them in the rows and columns that have more gaps."""
    rates = [(missing.sum(axis=axis) + 1).astype(np.float32) for axis in (1, 0)]
    weights = np.outer(*rates) * ~missing
    chances = np.minimum(weights * np.float32(wanted / weights.sum()), 3 * _SHARE)
    return rng.random(missing.shape, np.float32) < chances


def _moved_gaps(missing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    shift = 1 + int(rng.uniform(0.25, 0.75) * (missing.shape[1] - 1))
    return np.roll(missing, shift, axis=1) & ~missing


def _band_width(missing: np.ndarray) -> int:
    """A number of adjacent columns that few gaps run across."""
    run_length = missing.sum() / max((missing & ~np.roll(missing, 1, axis=1)).sum(), 1)
    return max(1, min(int(3 * run_length), missing.shape[1] // 8))


def _some_columns(
    shape: tuple[int, ...], share: float, band: int, in_strips: bool, rng: np.random.Generator
) -> np.ndarray:
    """Evenly spread bands of columns. If they are few, each strip of rows can have its own."""
    n_rows, n_columns = shape
    n_strips = int(np.clip(_ENOUGH_BANDS * band / (share * n_columns), 1, 8)) if in_strips else 1
    strips = np.arange(n_rows)[:, None] * n_strips // n_rows
    return (np.arange(n_columns) // band * share + strips / n_strips + rng.random()) % 1 < share


def _spare_lines(held: np.ndarray, missing: np.ndarray) -> np.ndarray:
    for axis in (1, 0):
        emptied = (held | missing).all(axis=axis, keepdims=True)
        held = held & ~emptied
    return held


def validation_curve(name: str, points: Iterable[tuple[float, float]]) -> pd.DataFrame | None:
    """The held-out ``rmse`` by the value of ``name``; None if no cell could be held out."""
    known = dict(sorted((at, error) for at, error in points if np.isfinite(error)))
    index = pd.Index(list(known), name=name)
    return pd.DataFrame({"rmse": list(known.values())}, index) if known else None

"""Choosing observed cells to hide, shaped like the real gaps.

Scattered cells are easier to fill than the middle of a cloud, so where the gaps are clumped the
held-out cells are copies of real gaps, moved to other columns.
"""

import numpy as np

from big_trcm.linalg.norms import unit_rows

_SHARE = 0.1
_ENOUGH_CELLS = 4000
_CLUMPED = 0.15
_N_PROBES = 64


def hold_out(missing: np.ndarray, seed: int) -> np.ndarray:
    """A mask of observed cells to hide. Every row and column keeps some of its data."""
    rng = np.random.default_rng([seed, 1])
    # Each cell held out makes the others harder to fill than the real gaps are.
    plenty = min(_SHARE / 2 * (~missing).sum(), missing.sum() / 4)
    wanted = min(_SHARE * (~missing).sum(), max(plenty, _ENOUGH_CELLS))
    by_row, by_column = (missing.mean(axis=axis, dtype=np.float32) for axis in (1, 0))
    surprise = missing - np.outer(by_row, by_column / max(by_row.mean(), 1e-9))
    across_rows = _lag_correlation(surprise) > _CLUMPED or _has_twin_rows(surprise, rng)
    along_rows = _lag_correlation(surprise.T) > _CLUMPED
    held = np.zeros_like(missing)
    if across_rows or along_rows:
        held = _spare_lines(_transplant(missing, wanted, across_rows, along_rows, rng), missing)
    # Rare gaps, or ones that always fall in the same place, give too few copies to choose by.
    if held.sum() < min(wanted / 4, 200):
        held = _spare_lines(held | _scatter(missing, wanted, rng), missing)
    return held


def _lag_correlation(surprise: np.ndarray) -> float:
    return float((surprise[1:] * surprise[:-1]).sum() / max(np.square(surprise).sum(), 1e-9))


def _has_twin_rows(surprise: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether rows that are not adjacent share their gaps more than chance allows."""
    directions = unit_rows(surprise)
    probes = rng.permutation(len(directions))[:_N_PROBES]
    real = directions[probes] @ directions.T
    real[np.arange(len(probes)), probes] = 0
    # Shuffling each column keeps its share of gaps, and parts any twins.
    chance = unit_rows(rng.permuted(surprise, axis=0)[probes]) @ directions.T
    return bool((real.max(axis=1) - chance.max(axis=1)).mean() > _CLUMPED)


def _scatter(missing: np.ndarray, wanted: float, rng: np.random.Generator) -> np.ndarray:
    """Single cells, more of them in the rows and columns that have more gaps."""
    rates = [(missing.sum(axis=axis) + 1).astype(np.float32) for axis in (1, 0)]
    weights = np.outer(*rates) * ~missing
    chances = np.minimum(weights * np.float32(wanted / weights.sum()), 3 * _SHARE)
    return rng.random(missing.shape, np.float32) < chances


def _transplant(
    missing: np.ndarray,
    wanted: float,
    across_rows: bool,
    along_rows: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    n_rows, n_columns = missing.shape
    shift = rng.integers(n_columns // 4, max(3 * n_columns // 4, n_columns // 4 + 1)) + 1
    copies = np.roll(missing, shift, axis=1) & ~missing
    share = wanted / max(copies.sum(), 1)
    # Thin the copies by whole lines, in the direction that cuts the fewest gaps apart.
    if not across_rows:
        return copies & (rng.random((n_rows, 1)) < share)
    run_length = missing.sum() / max((missing & ~np.roll(missing, 1, axis=1)).sum(), 1)
    band = max(1, min(int(3 * run_length), n_columns // 8)) if along_rows else 1
    bands = np.arange(n_columns) // band
    evenly_spread = (bands * share + rng.random()) % 1 < share
    return copies & evenly_spread


def _spare_lines(held: np.ndarray, missing: np.ndarray) -> np.ndarray:
    for axis in (1, 0):
        emptied = (held | missing).all(axis=axis, keepdims=True)
        held = held & ~emptied
    return held

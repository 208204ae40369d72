"""Keeping to the bands that a job began with, as its progress is counted in pairs of them."""

from collections.abc import Sequence

import numpy as np

from big_trcm.engine.handles import Deferred
from big_trcm.engine.pairs import Band, select_rows
from big_trcm.engine.passes import Engine


def fixed_bands(engine: Engine, bands: list[Band]) -> list[Band]:
    """These bands, or their rows in the groups that the first run had. Reads nothing."""
    own = [band.rows for band in bands]
    groups = engine.stages.fixed("bands", own)
    if groups is own or (len(groups) == len(own) and all(map(np.array_equal, groups, own))):
        return bands
    group_of = np.empty(1 + max(rows.max() for rows in own), np.int32)
    for number, rows in enumerate(groups):
        group_of[rows] = number
    return [_stacked(select_rows(bands, group_of == number)) for number in range(len(groups))]


def _stacked(bands: Sequence[Band]) -> Band:
    stacks = zip(*(band.tiles for band in bands), strict=True)
    rows = np.concatenate([band.rows for band in bands])
    return Band(rows, [Deferred(_stack, tiles) for tiles in stacks], bands[0].shelf)


def _stack(*tiles: np.ndarray) -> np.ndarray:
    return np.concatenate(tiles)

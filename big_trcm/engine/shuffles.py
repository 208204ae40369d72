"""Planning a shuffle in stages, so that its reads grow with the blocks, not with their square."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

#: How many tiles a stage takes each new tile from.
FAN_IN = 32


@dataclass(frozen=True, eq=False)
class Cuts:
    """New tiles: the rows of each band, and how many old columns of tiles join into one."""

    bands: Sequence[np.ndarray]
    joined: int


def count_reads(
    bands: Sequence[np.ndarray], width: int, groups: Sequence[np.ndarray], n_rows: int
) -> int:
    """The pieces that ``groups`` would be read in, from bands of ``width`` tiles each."""
    return _reads(bands, width, _group_of(groups, n_rows))


def stages(
    bands: Sequence[np.ndarray], width: int, groups: Sequence[np.ndarray], n_rows: int
) -> Iterator[Cuts]:
    """The tiles to go through on the way to ``groups``. They are no larger than the first.

    A stage sorts the rows of a few bands by their group, or joins a few columns of tiles. Either
    divides the reads that are left by up to `FAN_IN`.
    """
    group_of = _group_of(groups, n_rows)
    reads = _reads(bands, width, group_of)
    while reads > FAN_IN * max(len(bands) * width, len(groups)):
        wanted = [rows for band in bands if len(rows := band[group_of[band] >= 0])]
        wanted.sort(key=lambda rows: float(np.mean(group_of[rows])))
        batches = [wanted[start : start + FAN_IN] for start in range(0, len(wanted), FAN_IN)]
        joined = min(width, FAN_IN)
        options = [
            Cuts([part for each in batches for part in _dealt(each, len(each), group_of)], 1),
            Cuts([part for rows in wanted for part in _dealt([rows], joined, group_of)], joined),
        ]
        left = [_reads(cuts.bands, -(-width // cuts.joined), group_of) for cuts in options]
        if min(left) > reads / 2:
            return
        best, reads = options[np.argmin(left)], min(left)
        yield best
        bands, width = best.bands, -(-width // best.joined)


def _group_of(groups: Sequence[np.ndarray], n_rows: int) -> np.ndarray:
    group_of = np.full(n_rows, -1, np.int32)
    for number, rows in enumerate(groups):
        group_of[rows] = number
    return group_of


def _reads(bands: Sequence[np.ndarray], width: int, group_of: np.ndarray) -> int:
    return width * sum(int((np.unique(group_of[rows]) >= 0).sum()) for rows in bands)


def _dealt(bands: list[np.ndarray], count: int, group_of: np.ndarray) -> list[np.ndarray]:
    """The rows of some bands in the order of their groups, in ``count`` equal parts."""
    rows = np.concatenate(bands)
    return np.array_split(rows[np.argsort(group_of[rows], kind="stable")], min(count, len(rows)))

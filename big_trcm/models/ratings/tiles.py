"""The ratings as the fit reads them: standardized, cut into tiles, and sorted both ways.

Lines without ratings are left out here, so positions count only those that have some.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from big_trcm.data.ratings.partition import Partition
from big_trcm.data.ratings.store import Ratings
from big_trcm.engine.handles import Kept, Shelf, load
from big_trcm.engine.passes import Engine
from big_trcm.engine.pieces import joined
from big_trcm.models.ratings.kernels import add_totals, writable

# The moments of this many lines stay in the last cache while the short side gathers them.
_TILE_LINES = 4096
# Solving a line costs about as much as this many ratings.
_LINE_WORK = 40
# A task loads and returns a table of the short side, which must be a small part of its work.
_WORK_PER_SHORT_LINE, _LEAST_WORK = 128, 200_000
_PROBE_STRIDE, LARGEST_PROBE = 20, 50_000
LARGEST_HISTORY_IN_MEMORY = 2**26
BYTES_PER_RATING, CUTTING_BYTES = 16, 64


@dataclass(frozen=True, eq=False)
class Sheet:
    """A CSR matrix, or handles to one."""

    starts: Any
    partners: Any
    values: Any

    def put(self, shelf: Shelf) -> "Sheet":
        return Sheet(*map(shelf.put, vars(self).values()))

    def load(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return (
            writable(load(self.starts)),
            writable(load(self.partners)),
            writable(load(self.values)),
        )


@dataclass(frozen=True, eq=False)
class Tile:
    """Consecutive long lines, with their ratings by long and by short line.

    Each comes as two sheets: the training ratings, then those of the probe.
    """

    lines: slice
    by_long: tuple[Sheet, ...]
    by_short: tuple[Sheet, ...]
    features: Kept | None = None


@dataclass(frozen=True, eq=False)
class Probe:
    """Ratings that only the last iteration learns from. The others are judged on them."""

    long: np.ndarray
    short: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Units:
    """The mean, spread and range of the ratings. The fit sees ``(rating - offset) / scale``."""

    offset: float
    scale: float
    lowest: float
    highest: float

    def standardized(self, values: np.ndarray) -> np.ndarray:
        centered = np.subtract(values, self.offset, dtype=float)
        return (centered / (self.scale or 1.0)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Tiling:
    """``bands`` are the tiles of each task. ``counts`` are by long and then by short line.

    ``history`` lists the short partners of each long line, as positions among all the labels.
    """

    bands: list[list[Tile]]
    counts: tuple[np.ndarray, np.ndarray]
    units: Units
    probe: Probe
    short_totals: np.ndarray
    history: Any
    shelves: tuple[Shelf, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """Where tiles and tasks begin, in long lines, and the ``ends`` of each line's ratings."""

    counts: tuple[np.ndarray, np.ndarray]
    ends: np.ndarray
    partition_edges: np.ndarray
    tile_edges: np.ndarray
    band_edges: np.ndarray

    @classmethod
    def of(cls, ratings: Ratings) -> "Plan":
        """The plan depends on the counts alone, so that rounding does not depend on workers."""
        all_long, all_short = long_first(ratings, ratings.row_counts, ratings.column_counts)
        long, short = all_long[all_long > 0], all_short[all_short > 0]
        ends = np.append(0, np.cumsum(long))
        work = ends + _LINE_WORK * np.arange(len(ends))
        room = max(1, work[-1] // max(_LEAST_WORK, _WORK_PER_SHORT_LINE * len(short)))
        n_bands = 1 << (int(room).bit_length() - 1)
        bands = np.unique(np.searchsorted(work, np.linspace(0, work[-1], n_bands + 1)))
        firsts = [lines.start for lines, _ in ratings.partitions]
        partitions = np.append(0, np.cumsum(all_long > 0))[[*firsts, len(all_long)]]
        # A tile has a pointer for every short line, so it must not have far fewer long ones.
        longest = max(_TILE_LINES, len(short) // 4)
        tiles = [
            np.linspace(start, stop, 1 - (start - stop) // longest).astype(int)
            for start, stop in itertools.pairwise(np.union1d(bands, partitions))
        ]
        return cls((long, short), ends, partitions, np.unique(np.concatenate(tiles)), bands)

    def task_bytes(self, floats_per_line: int) -> int:
        """What a task needs to hold a tile, and this many floats for each line that it meets."""
        n_lines = np.diff(self.tile_edges).max() + len(self.counts[1])
        n_ratings = np.diff(self.ends[self.tile_edges]).max()
        return int(4 * floats_per_line * n_lines + 2 * BYTES_PER_RATING * n_ratings)


def long_first(ratings: Ratings, of_rows: Any, of_columns: Any) -> tuple[Any, Any]:
    """A pair as (long side, short side). Applied again, it gives (rows, columns)."""
    return (of_rows, of_columns) if ratings.by_rows else (of_columns, of_rows)


def history_bytes(ratings: Ratings) -> int:
    return ratings.n_ratings * np.min_scalar_type(min(ratings.shape)).itemsize


def cut_tiles(engine: Engine, ratings: Ratings, plan: Plan, seed: int) -> Tiling:
    """Read the ratings twice: for their units, and to leave the tiles on a shelf."""
    n_ratings, handles = ratings.n_ratings, [h for _, h in ratings.without_times().partitions]
    peak_bytes = CUTTING_BYTES * int(ratings.partition_sizes.max())
    shelf = engine.shelf(BYTES_PER_RATING * n_ratings)
    small = history_bytes(ratings) <= LARGEST_HISTORY_IN_MEMORY
    history_shelf = Shelf() if small else engine.scratch_shelf(history_bytes(ratings))

    tasks: list[tuple] = [(handle,) for handle in handles]
    units = _units(engine.map(_survey, tasks, label="reading ratings", peak_bytes=peak_bytes))
    n_held = min(n_ratings // _PROBE_STRIDE, LARGEST_PROBE)
    held = np.sort(np.random.default_rng(seed).choice(n_ratings, n_held, replace=False))
    is_rated = long_first(ratings, ratings.row_counts, ratings.column_counts)[1] > 0
    tasks = []
    for handle, span in zip(handles, itertools.pairwise(plan.partition_edges), strict=True):
        edges = plan.tile_edges[(span[0] <= plan.tile_edges) & (plan.tile_edges <= span[1])]
        first, last = plan.ends[list(span)]
        own = held[(first <= held) & (held < last)] - first
        if last > first:
            tasks.append((handle, edges, own, is_rated, units, shelf, history_shelf))

    tiles, probes, history, totals = [], [], [], np.zeros(len(plan.counts[1]))
    for cut in engine.map(_cut, tasks, label="sorting ratings", peak_bytes=peak_bytes):
        tiles += cut[0]
        probes.append(cut[1])
        history.append(cut[2])
        totals += cut[3]
    firsts = np.searchsorted(plan.tile_edges, plan.band_edges)
    bands = [tiles[start:stop] for start, stop in itertools.pairwise(firsts)]
    probe = Probe(*map(np.concatenate, zip(*probes, strict=True)))
    rated = joined(engine, history, history_shelf)
    return Tiling(bands, plan.counts, units, probe, totals, rated, (shelf,))


def with_features(tiling: Tiling, features: Iterator[Kept], shelf: Shelf) -> Tiling:
    bands = [[replace(tile, features=next(features)) for tile in band] for band in tiling.bands]
    return replace(tiling, bands=bands, shelves=(*tiling.shelves, shelf))


def span_of(band: list[Tile]) -> slice:
    return slice(band[0].lines.start, band[-1].lines.stop)


def within(band: list[Tile]) -> Iterator[tuple[Tile, slice]]:
    """Each tile with its lines, counted from the band's first."""
    first = band[0].lines.start
    return ((tile, slice(tile.lines.start - first, tile.lines.stop - first)) for tile in band)


def _survey(partition: Partition) -> tuple[float, ...]:
    """The count, mean, standard deviation, least and greatest of the values."""
    values = partition.values
    if not len(values):
        return 0, 0.0, 0.0, np.inf, -np.inf
    lowest, highest = float(values.min()), float(values.max())
    # Within their range, values have squares that neither overflow nor vanish.
    width = highest - lowest or 1.0
    unit = np.subtract(values, lowest, dtype=float)
    unit /= width
    mean = unit.mean()
    unit -= mean
    return (
        len(unit),
        lowest + width * mean,
        width * np.sqrt(unit @ unit / len(unit)),
        lowest,
        highest,
    )


def _units(surveys: Iterator[tuple[float, ...]]) -> Units:
    counts, means, deviations, lowest, highest = np.array([s for s in surveys if s[0]]).T
    shares, width = counts / counts.sum(), highest.max() - lowest.min()
    offset = lowest.min() + shares @ (means - lowest.min())
    variance = shares @ (np.hypot(deviations, means - offset) / (width or 1.0)) ** 2
    return Units(*map(float, (offset, width * np.sqrt(variance), lowest.min(), highest.max())))


def _cut(
    partition: Partition,
    edges: np.ndarray,
    held: np.ndarray,
    is_rated: np.ndarray,
    units: Units,
    shelf: Shelf,
    history_shelf: Shelf,
) -> tuple[list[Tile], tuple[np.ndarray, ...], Kept, np.ndarray]:
    """One partition's tiles, probe, history, and training totals by short line."""
    starts, partners = np.unique(partition.indptr), partition.indices
    if not is_rated.all():
        partners = (np.cumsum(is_rated, dtype=np.int32) - 1)[partners]
    values = units.standardized(partition.values)
    held_starts = np.searchsorted(held, starts)
    matrices = [
        (starts - held_starts, np.delete(partners, held), np.delete(values, held)),
        (held_starts, partners[held], values[held]),
    ]
    tiles, totals = [], np.zeros(np.count_nonzero(is_rated))
    for start, stop in itertools.pairwise(edges.tolist()):
        by_long = [_lines(*matrix, start - edges[0], stop - edges[0]) for matrix in matrices]
        by_short = [_transposed(sheet, len(totals)) for sheet in by_long]
        add_totals(by_short[0].starts, by_short[0].values, totals)
        long, short = (tuple(sheet.put(shelf) for sheet in side) for side in (by_long, by_short))
        tiles.append(Tile(slice(start, stop), long, short))
    lines = edges[0] + np.searchsorted(starts, held, "right") - 1
    history = history_shelf.put(partition.indices.astype(np.min_scalar_type(len(is_rated))))
    return tiles, (lines, *matrices[1][1:]), history, totals


def _lines(
    starts: np.ndarray, partners: np.ndarray, values: np.ndarray, start: int, stop: int
) -> Sheet:
    entries = slice(starts[start], starts[stop])
    own_starts = (starts[start : stop + 1] - starts[start]).astype(np.int32)
    return Sheet(own_starts, partners[entries], values[entries])


def _transposed(sheet: Sheet, n_partners: int) -> Sheet:
    shape = (len(sheet.starts) - 1, n_partners)
    turned = scipy.sparse.csr_array((sheet.values, sheet.partners, sheet.starts), shape).tocsc()
    return Sheet(turned.indptr, turned.indices, turned.data)

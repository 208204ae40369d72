"""A matrix as blocks of whole rows, and regrouping its rows in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from big_trcm.engine.handles import Deferred, Handle, Kept, Shelf, defer, load, load_each
from big_trcm.engine.passes import Engine
from big_trcm.engine.shuffles import Cuts, count_reads, stages

T = TypeVar("T")

# In an object store, a block of more pieces is put together once rather than in every pass.
_FEW_READS = 4


@dataclass(frozen=True, eq=False)
class RowBlocks:
    """Block ``i`` holds the rows numbered ``rows[i]`` of a matrix, in that order.

    A row that is in no block is missing. ``shelves`` keeps the handles' scratch alive.
    """

    shape: tuple[int, int]
    dtype: np.dtype
    rows: Sequence[np.ndarray]
    handles: Sequence[Handle]
    shelves: tuple[Shelf, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.rows)) * self.shape[1] * self.dtype.itemsize

    @property
    def block_cells(self) -> int:
        """The size of the largest block."""
        return max(map(len, self.rows)) * self.shape[1]

    def map(
        self,
        engine: Engine,
        kernel: Callable[..., T],
        *shared: Any,
        label: str,
        cell_bytes: int,
        result_bytes: int = 0,
    ) -> Iterator[tuple[np.ndarray, T]]:
        """Yield each block's row numbers with ``kernel(block, *shared)``.

        ``cell_bytes`` is the kernel's peak memory for each cell of its block.
        """
        tasks = [(handle, *shared) for handle in self.handles]
        peak_bytes = cell_bytes * self.block_cells
        results = engine.map(
            kernel, tasks, label=label, peak_bytes=peak_bytes, result_bytes=result_bytes
        )
        return zip(self.rows, results, strict=True)

    def deferred(self, function: Callable[..., np.ndarray], *extras: Sequence[Any]) -> "RowBlocks":
        """Blocks of the same shape that become ``function(block, *its extras)`` when read."""
        tasks = zip(self.handles, *extras, strict=True)
        return replace(self, handles=[defer(function, *task) for task in tasks])


@dataclass(frozen=True, eq=False)
class Tiles:
    """A matrix cut both ways: ``handles[i][j]`` holds the cells ``rows[i]`` × ``columns[j]``."""

    shape: tuple[int, int]
    dtype: np.dtype
    rows: Sequence[np.ndarray]
    columns: Sequence[np.ndarray]
    handles: Sequence[Sequence[Handle]]
    shelves: tuple[Shelf, ...] = ()


def split_rows(rows: np.ndarray, most: int) -> list[np.ndarray]:
    """Consecutive groups of nearly equal size, at most ``most`` each."""
    return np.array_split(rows, max(1, math.ceil(len(rows) / max(most, 1))))


def index_dtype(count: int) -> np.dtype:
    """The narrowest type for numbering this many things, as the driver holds one for each row."""
    return np.dtype(np.int32 if count < 2**31 else np.int64)


def cache(engine: Engine, blocks: RowBlocks) -> RowBlocks:
    """Decode the blocks once and keep them, in memory if they fit and else in scratch."""
    shelf = engine.shelf(blocks.nbytes)
    cell_bytes = 3 * blocks.dtype.itemsize
    kept = blocks.map(engine, _keep, shelf, None, label="reading", cell_bytes=cell_bytes)
    return replace(blocks, handles=[handle for _, handle in kept], shelves=(shelf,))


def take_rows(engine: Engine, blocks: RowBlocks, rows: np.ndarray) -> np.ndarray:
    """Bring a few distinct rows to the driver, reading only the blocks that hold them."""
    sample = regroup(engine, blocks, [rows], shelf=Shelf())
    return load(sample.handles[0])


def take_cells(
    engine: Engine, blocks: RowBlocks, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """The same for the part of those rows that lies in ``columns``."""
    count = len(blocks.rows)
    narrow = blocks.deferred(np.take, [columns] * count, [1] * count)
    return take_rows(engine, replace(narrow, shape=(blocks.shape[0], len(columns))), rows)


def regroup(
    engine: Engine,
    source: RowBlocks | Tiles,
    groups: Sequence[np.ndarray],
    *,
    shelf: Shelf | None = None,
    read_once: bool = False,
) -> RowBlocks:
    """Rechunk or permute: make a block of each of the disjoint ``groups`` of row numbers.

    Each tile is read once and shelved with its rows sorted by group, so that a new block is one
    run of bytes from each tile that it meets. Rows in no group are dropped. In an object store
    each run is a request, so there a thorough shuffle goes by stages and ends in whole blocks,
    unless they will be ``read_once``.
    """
    tiles = source if isinstance(source, Tiles) else _as_tiles(source)
    nbytes = sum(map(len, groups)) * tiles.shape[1] * tiles.dtype.itemsize
    by_request = shelf is None and engine.scratch.is_remote and not engine.fits(nbytes)
    if by_request:
        for cuts in stages(tiles.rows, len(tiles.columns), groups, tiles.shape[0]):
            tiles = _recut(engine, tiles, cuts, engine.shelf(nbytes))
    whole = _recut(engine, tiles, Cuts(groups, len(tiles.columns)), shelf or engine.shelf(nbytes))
    handles = [handle for (handle,) in whole.handles]
    blocks = RowBlocks(tiles.shape, tiles.dtype, groups, handles, whole.shelves)
    if by_request and not read_once:
        n_reads = count_reads(tiles.rows, len(tiles.columns), groups, tiles.shape[0])
        return cache(engine, blocks) if n_reads > _FEW_READS * len(groups) else blocks
    return blocks


def _recut(engine: Engine, tiles: Tiles, cuts: Cuts, shelf: Shelf) -> Tiles:
    """Shelve the tiles in one pass, and describe the new ones as runs of those."""
    groups, n_rows = cuts.bands, tiles.shape[0]
    edges = np.cumsum([0, *map(len, groups)])
    place = np.full(n_rows, -1, index_dtype(n_rows))
    place[np.concatenate(groups)] = np.arange(edges[-1])

    tasks, places = [], []
    for rows, band in zip(tiles.rows, tiles.handles, strict=True):
        wanted = np.flatnonzero(place[rows] >= 0)
        if len(wanted):
            order = wanted[np.argsort(place[rows[wanted]], kind="stable")].astype(place.dtype)
            tasks += [(handle, shelf, order) for handle in band]
            places.append(place[rows[order]])
    cells = max(map(len, tiles.rows)) * max(map(len, tiles.columns))
    peak_bytes = 3 * cells * tiles.dtype.itemsize
    kept = list(engine.map(_keep, tasks, label="regrouping rows", peak_bytes=peak_bytes))
    width = len(tiles.columns)
    bands = [kept[start : start + width] for start in range(0, len(kept), width)]

    batches = [slice(start, start + cuts.joined) for start in range(0, width, cuts.joined)]
    columns = [np.sort(np.concatenate(tiles.columns[batch])) for batch in batches]
    sides = [
        (
            len(joined),
            [band[batch] for band in bands],
            [_as_slice(np.searchsorted(joined, part)) for part in tiles.columns[batch]],
        )
        for batch, joined in zip(batches, columns, strict=True)
    ]
    handles = []
    for rows, start, runs in zip(groups, edges, _runs(places, edges, place.dtype), strict=False):
        group_runs = runs.tolist()
        within = [
            places[band][first:last] - place.dtype.type(start) for band, first, last in group_runs
        ]
        shared = (tiles.dtype, runs[:, 1:], np.concatenate(within or [place[:0]]))
        handles.append(
            [
                Deferred(
                    _assemble, ((len(rows), n), *shared, [of[at] for at, *_ in group_runs], to)
                )
                for n, of, to in sides
            ]
        )
    return Tiles(tiles.shape, tiles.dtype, groups, columns, handles, (shelf,))


def _runs(places: list[np.ndarray], edges: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
    """For each group, the bands that it meets, with where its run starts and ends in each.

    After a shuffle there can be as many runs as rows, so they are held in arrays.
    """
    found = [np.empty((0, 4), dtype)]
    for band, band_places in enumerate(places):
        ends = np.searchsorted(band_places, edges)
        met = np.flatnonzero(np.diff(ends))
        columns = met, np.full(len(met), band), ends[met], ends[met + 1]
        found.append(np.stack(columns, axis=1, dtype=dtype))
    table = np.concatenate(found)
    table = table[np.argsort(table[:, 0], kind="stable")]
    return np.split(table[:, 1:], np.searchsorted(table[:, 0], np.arange(1, len(edges) - 1)))


def _as_tiles(blocks: RowBlocks) -> Tiles:
    handles = [[handle] for handle in blocks.handles]
    return Tiles(blocks.shape, blocks.dtype, blocks.rows, [np.arange(blocks.shape[1])], handles)


def _as_slice(numbers: np.ndarray) -> slice | np.ndarray:
    consecutive = len(numbers) and np.all(np.diff(numbers) == 1)
    return slice(numbers[0], numbers[-1] + 1) if consecutive else numbers


def _keep(tile: np.ndarray, shelf: Shelf, order: np.ndarray | None) -> Kept:
    in_order = order is None or (
        tile.flags.c_contiguous and np.array_equal(order, np.arange(len(tile)))
    )
    return shelf.put(tile if in_order else tile[order])


def _assemble(
    shape: tuple[int, int],
    dtype: np.dtype,
    runs: np.ndarray,
    positions: np.ndarray,
    bands: list[list[Kept]],
    columns: list[slice | np.ndarray],
) -> np.ndarray:
    block = np.empty(shape, dtype) if len(positions) == shape[0] else np.full(shape, np.nan, dtype)
    pieces, targets, done = [], [], 0
    for band, (first, last) in zip(bands, runs.tolist(), strict=True):
        rows = positions[done : done + last - first]
        done += last - first
        pieces += [piece[first:last] for piece in band]
        targets += [(rows if isinstance(part, slice) else rows[:, None], part) for part in columns]
    for piece, target in zip(load_each(pieces), targets, strict=True):
        block[target] = piece
    return block

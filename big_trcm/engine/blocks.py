"""A matrix as blocks of whole rows, and regrouping its rows in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from big_trcm.engine.handles import Deferred, Handle, Kept, Shelf, defer, load
from big_trcm.engine.passes import Engine

T = TypeVar("T")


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
) -> RowBlocks:
    """Rechunk or permute: make a block of each of the disjoint ``groups`` of row numbers.

    Each tile is read once and shelved with its rows sorted by group, so that a new block is one
    run of bytes from each tile that it meets. Rows in no group are dropped.
    """
    tiles = source if isinstance(source, Tiles) else _as_tiles(source)
    n_rows, n_columns = tiles.shape
    edges = np.cumsum([0, *map(len, groups)])
    shelf = shelf or engine.shelf(int(edges[-1]) * n_columns * tiles.dtype.itemsize)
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

    runs: list[list[tuple[int, int, int]]] = [[] for _ in groups]
    for band_index, band_places in enumerate(places):
        cuts = np.searchsorted(band_places, edges)
        for group in np.flatnonzero(np.diff(cuts)):
            runs[group].append((band_index, cuts[group], cuts[group + 1]))
    columns = [_as_slice(part) for part in tiles.columns]
    handles = []
    for rows, start, group_runs in zip(groups, edges, runs, strict=False):
        within = [
            places[band][first:last] - place.dtype.type(start) for band, first, last in group_runs
        ]
        args = (
            (len(rows), n_columns),
            tiles.dtype,
            [bands[band] for band, _, _ in group_runs],
            np.array(group_runs, dtype=place.dtype).reshape(-1, 3)[:, 1:],
            np.concatenate(within or [place[:0]]),
            columns,
        )
        handles.append(Deferred(_assemble, args))
    return RowBlocks(tiles.shape, tiles.dtype, groups, handles, (shelf,))


def _as_tiles(blocks: RowBlocks) -> Tiles:
    handles = [[handle] for handle in blocks.handles]
    return Tiles(blocks.shape, blocks.dtype, blocks.rows, [np.arange(blocks.shape[1])], handles)


def _as_slice(numbers: np.ndarray) -> slice | np.ndarray:
    consecutive = len(numbers) and np.all(np.diff(numbers) == 1)
    return slice(numbers[0], numbers[-1] + 1) if consecutive else numbers


def _keep(tile: np.ndarray, shelf: Shelf, order: np.ndarray | None) -> Kept:
    return shelf.put(tile if order is None else tile[order])


def _assemble(
    shape: tuple[int, int],
    dtype: np.dtype,
    bands: list[list[Kept]],
    runs: np.ndarray,
    positions: np.ndarray,
    columns: list[slice | np.ndarray],
) -> np.ndarray:
    block = np.empty(shape, dtype) if len(positions) == shape[0] else np.full(shape, np.nan, dtype)
    done = 0
    for band, (first, last) in zip(bands, runs.tolist(), strict=True):
        rows = positions[done : done + last - first]
        done += last - first
        for piece, part in zip(band, columns, strict=True):
            block[rows if isinstance(part, slice) else rows[:, None], part] = load(
                piece[first:last]
            )
    return block

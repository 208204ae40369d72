"""A matrix as bands of tiles, and running a kernel over pairs of bands."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from big_trcm.engine.blocks import RowBlocks, index_dtype, split_rows
from big_trcm.engine.handles import Deferred, Handle, Shelf, load
from big_trcm.engine.passes import Engine

T = TypeVar("T")

_MOST_TASKS = 1024
_TASKS_PER_THREAD = 16
_PAIRS_PER_TASK = 16


@dataclass(frozen=True, eq=False)
class Band:
    """The rows numbered ``rows``, as tiles that lie side by side.

    All bands of a matrix are cut at the same columns. ``shelf`` keeps the tiles' scratch alive.
    """

    rows: np.ndarray
    tiles: Sequence[Handle]
    shelf: Shelf

    def __iter__(self) -> Iterator[np.ndarray]:
        """Load the tiles one at a time."""
        return (_plain(load(tile)) for tile in self.tiles)

    def part(self, start: int, step: int) -> "Band":
        """The same rows with every ``step``-th tile."""
        return replace(self, tiles=self.tiles[start::step])


class Workspace:
    """Arrays that a task reuses from pair to pair.

    Dask's workers return freed memory to the system at once, and faulting fresh pages in can
    take as long as multiplying the tiles.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def empty(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """An array that is valid until the next request for the same name."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < nbytes:
            self._buffers[name] = np.empty(nbytes, np.uint8)
        return self._buffers[name][:nbytes].view(dtype).reshape(shape)


def cut_into_bands(
    engine: Engine, blocks: RowBlocks, tile_shape: tuple[int, int], *, transpose: bool = False
) -> list[Band]:
    """Read the blocks once and keep them, or their transpose, as tiles of at most this shape."""
    height, width = tile_shape[::-1] if transpose else tile_shape
    n_columns = blocks.shape[1]
    shelf = engine.shelf(blocks.nbytes)
    cell_bytes = 4 * blocks.dtype.itemsize
    rows, pieces = [], []
    for block_rows, block_pieces in blocks.map(
        engine, _cut, height, width, transpose, shelf, label="reading", cell_bytes=cell_bytes
    ):
        rows += split_rows(block_rows, height)
        pieces += block_pieces
    rows, tiles = _join(rows, pieces, height, axis=int(transpose))
    if transpose:
        rows = split_rows(np.arange(n_columns, dtype=index_dtype(n_columns)), width)
        tiles = list(zip(*tiles, strict=True))
    return [Band(*band, shelf) for band in zip(rows, tiles, strict=True)]


def select_rows(bands: Sequence[Band], wanted: np.ndarray) -> list[Band]:
    """Bands, no taller than these, of the rows where the mask is true. Reads nothing."""
    rows, pieces = [], []
    for band in bands:
        within = np.flatnonzero(wanted[band.rows])
        if len(within):
            rows.append(band.rows[within])
            pieces.append([_taken(tile, within) for tile in band.tiles])
    joined = _join(rows, pieces, max(len(band.rows) for band in bands), axis=0)
    return [Band(*band, bands[0].shelf) for band in zip(*joined, strict=True)]


def map_pairs(
    engine: Engine,
    kernel: Callable[..., T],
    items: Sequence[Any],
    pairs: np.ndarray,
    *shared: Any,
    label: str,
    peak_bytes: int,
) -> Iterator[T]:
    """Yield ``kernel(items[i], items[j], workspace, *shared)`` for each ``(i, j)`` in ``pairs``.

    Where ``i == j`` the kernel gets the same object twice. A task takes a run of pairs, so the
    graph stays small however many there are; results should be small too, or left on a shelf.
    """
    fewest = _TASKS_PER_THREAD * engine.plan.threads * engine.plan.workers
    n_tasks = max(fewest, min(len(pairs) // _PAIRS_PER_TASK, _MOST_TASKS))
    tasks = []
    for run in np.array_split(pairs, min(n_tasks, len(pairs))):
        needed, renumbered = np.unique(run, return_inverse=True)
        tasks.append((kernel, renumbered, shared, *(items[index] for index in needed)))
    for results in engine.map(_run_pairs, tasks, label=label, peak_bytes=peak_bytes):
        yield from results


def _run_pairs(
    kernel: Callable[..., T], pairs: np.ndarray, shared: tuple[Any, ...], *items: Any
) -> list[T]:
    workspace = Workspace()
    return [kernel(items[i], items[j], workspace, *shared) for i, j in pairs]


def _cut(
    block: np.ndarray, height: int, width: int, transpose: bool, shelf: Shelf
) -> list[list[Handle]]:
    return [
        [
            shelf.put_for_many_reads(_plain(piece.T if transpose else piece))
            for piece in np.array_split(rows, math.ceil(block.shape[1] / width), axis=1)
        ]
        for rows in split_rows(block, height)
    ]


def _join(
    rows: list[np.ndarray], pieces: Sequence[Sequence[Handle]], most: int, axis: int
) -> tuple[list[np.ndarray], list[Sequence[Handle]]]:
    """Join consecutive rows of pieces for as long as they hold no more than ``most`` rows."""
    starts, size = [], most
    for index, part in enumerate(rows):
        if size + len(part) > most:
            starts.append(index)
            size = 0
        size += len(part)
    runs = list(map(slice, starts, [*starts[1:], None]))
    return [np.concatenate(rows[run]) for run in runs], [
        [Deferred(_concatenate, (axis, *stack)) for stack in zip(*pieces[run], strict=True)]
        for run in runs
    ]


def _taken(tile: Handle, rows: np.ndarray) -> Deferred:
    """Some rows of a tile, in ascending order, without joining all its pieces first."""
    if isinstance(tile, Deferred) and tile.function is _concatenate:
        return Deferred(_take, (rows, *tile.args))
    return Deferred(_take, (rows, 0, tile))


def _take(rows: np.ndarray, axis: int, *pieces: np.ndarray) -> np.ndarray:
    if axis:
        return _concatenate(axis, *(piece[rows] for piece in pieces))
    starts = np.cumsum([0, *map(len, pieces[:-1])])
    parts = np.split(rows, np.searchsorted(rows, starts[1:]))
    return _concatenate(0, *(p[at - top] for p, at, top in zip(pieces, parts, starts, strict=True)))


def _concatenate(axis: int, *pieces: np.ndarray) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)


def _plain(tile: np.ndarray) -> np.ndarray:
    """Compiled kernels would compile again for a strided or a read-only array."""
    return np.require(tile, requirements=["C", "A", "W", "E"])

"""Viewing an array of any number of axes and any chunking as blocks of rows, and back."""

import itertools
import math
import operator
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from dask.utils import format_bytes

from big_trcm.engine.blocks import RowBlocks, Tiles, index_dtype, regroup, split_rows
from big_trcm.engine.handles import Deferred, Handle, Shelf, defer, load
from big_trcm.engine.lifetime import Anchor
from big_trcm.engine.memory import MemoryBudgetError, MemoryPlan
from big_trcm.engine.passes import Engine
from big_trcm.engine.reading import read_box, stored_source

# Threads mostly come in twos and fours, and would idle beside the last of an odd number of blocks.
_BLOCKS_IN_STEP = 4

Edges = list[np.ndarray]
Cut = tuple[slice, ...]
Fold = Callable[[np.ndarray, np.dtype], np.ndarray]


@dataclass(frozen=True)
class Layout:
    """Which axes of an array are stacked, in C order, into the rows and into the columns."""

    shape: tuple[int, ...]
    row_axes: tuple[int, ...]
    column_axes: tuple[int, ...]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.row_axes)

    @property
    def column_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.column_axes)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.row_shape), math.prod(self.column_shape)

    @property
    def transposed(self) -> "Layout":
        return Layout(self.shape, self.column_axes, self.row_axes)

    def fold(self, piece: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """A rectangular piece of the array as a C-ordered matrix."""
        return np.ascontiguousarray(self.view(piece, dtype))

    def view(self, piece: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The same in whichever order saves a copy, for kernels that only multiply."""
        n_rows = math.prod(piece.shape[axis] for axis in self.row_axes)
        moved = piece.transpose(self.row_axes + self.column_axes)
        with np.errstate(invalid="ignore"):  # Casting a signalling NaN is harmless.
            return np.asarray(moved, dtype).reshape(n_rows, -1)

    def unfold(self, block: np.ndarray, row_shape: tuple[int, ...]) -> np.ndarray:
        """Whole rows that form a box of ``row_shape``, as a piece of the array."""
        piece = block.reshape(row_shape + self.column_shape)
        return piece.transpose(np.argsort(self.row_axes + self.column_axes))


def row_blocks(
    engine: Engine, values: np.ndarray | da.Array, layout: Layout, dtype: np.dtype
) -> RowBlocks:
    """The array as blocks of whole rows, of a size that suits the memory plan.

    Nothing is read if its chunks already allow that. Otherwise it is regrouped, in one read.
    """
    if isinstance(values, np.ndarray):
        return blocks_of_numpy(engine, values, layout, dtype, layout.fold)
    return blocks_of_tiles(engine, tiles_of_lazy(engine, values, layout, dtype, layout.fold))


def blocks_of_tiles(engine: Engine, tiles: Tiles, shelves: tuple[Shelf, ...] = ()) -> RowBlocks:
    """The tiles themselves if they are small blocks of whole rows, and else a regrouped copy."""
    height, tallest = block_heights(engine.plan, tiles.shape, tiles.dtype)
    if len(tiles.columns) == 1 and max(map(len, tiles.rows)) <= tallest:
        return RowBlocks(
            tiles.shape, tiles.dtype, tiles.rows, [band[0] for band in tiles.handles], shelves
        )
    return regroup(engine, tiles, split_rows(np.concatenate(tiles.rows), height))


def block_heights(plan: MemoryPlan, shape: tuple[int, int], dtype: np.dtype) -> tuple[int, int]:
    """The rows in a block that is made anew, and the most in one that is used as it comes."""
    n_rows, most = shape[0], plan.block_bytes / dtype.itemsize / shape[1]
    count = math.ceil(n_rows / max(1, int(most)))
    if count > 2:
        count += -count % _BLOCKS_IN_STEP
    return math.ceil(n_rows / count), max(1, int(2 * most))


def tile_edges(plan: MemoryPlan, values: da.Array, layout: Layout, dtype: np.dtype) -> Edges:
    """Where `tiles_of_lazy` cuts each axis. Refuses chunks that are too large to read."""
    check_chunks(plan, values, dtype)
    edges = [np.unique(np.cumsum([0, *sizes])) for sizes in values.chunks]
    return _merge(edges, layout.row_axes + layout.column_axes, plan.block_bytes // dtype.itemsize)


def tiles_of_lazy(
    engine: Engine, values: da.Array, layout: Layout, dtype: np.dtype, fold: Fold
) -> Tiles:
    """The array's chunks as tiles, small ones joined. ``fold`` is the layout's fold or view."""
    axes = layout.row_axes + layout.column_axes
    edges = tile_edges(engine.plan, values, layout, dtype)
    rows = [_numbers(cut, layout.row_shape) for cut in _cuts(edges, layout.row_axes)]
    columns = [_numbers(cut, layout.column_shape) for cut in _cuts(edges, layout.column_axes)]
    if (source := stored_source(values)) is not None:
        boxes = (tuple(cut[at] for at in np.argsort(axes)) for cut in _cuts(edges, axes))
        chunks = [Deferred(read_box, (source, box)) for box in boxes]
    else:
        sizes = tuple(tuple(np.diff(cuts).tolist()) for cuts in edges)
        chunks = list(values.rechunk(sizes, method="tasks").to_delayed().transpose(axes).flat)
    handles = [defer(fold, chunk, dtype) for chunk in chunks]
    bands = [handles[at : at + len(columns)] for at in range(0, len(handles), len(columns))]
    return Tiles(layout.matrix_shape, dtype, rows, columns, bands)


def to_numpy(engine: Engine, blocks: RowBlocks, layout: Layout) -> np.ndarray:
    """The blocks as one array in the driver's memory."""
    matrix = np.empty(blocks.shape, blocks.dtype)
    if blocks.nbytes < matrix.nbytes:
        matrix[:] = np.nan
    size = blocks.dtype.itemsize
    if engine.client:
        sizes = {"cell_bytes": 4 * size, "result_bytes": size * blocks.block_cells}
        for rows, block in blocks.map(engine, np.asarray, label="gathering", **sizes):
            matrix[rows] = block
    else:  # Threads write in place, so that no block waits and they share the page faults.
        tasks = [(matrix, *each) for each in zip(blocks.rows, blocks.handles, strict=True)]
        peak_bytes = 4 * size * blocks.block_cells
        list(engine.map(operator.setitem, tasks, label="gathering", peak_bytes=peak_bytes))
    return layout.unfold(matrix, layout.row_shape)


def to_lazy(
    engine: Engine, blocks: RowBlocks, layout: Layout, *, for_user: bool = True
) -> da.Array:
    """The blocks as a Dask array with regular chunks, which keeps its own scratch alive."""
    edges = _whole_row_edges(layout, engine.plan.block_bytes // blocks.dtype.itemsize)
    cuts = _cuts(edges, layout.row_axes)
    groups = [_numbers(cut, layout.row_shape) for cut in cuts]
    boxes = regroup(engine, blocks, groups, read_once=not for_user)
    name = f"blocks-{uuid.uuid4().hex}"
    anchor = Anchor(boxes.shelves, engine.client if for_user else None)
    graph: dict[Any, Any] = {anchor.key: DataNode(anchor.key, anchor)}
    positions = itertools.product(*(range(len(edges[axis]) - 1) for axis in layout.row_axes))
    for position, cut, handle in zip(positions, cuts, boxes.handles, strict=True):
        index = dict(zip(layout.row_axes, position, strict=True))
        key = (name, *(index.get(axis, 0) for axis in range(len(edges))))
        piece = Deferred(layout.unfold, (handle, tuple(part.stop - part.start for part in cut)))
        graph[key] = Task(key, _read_piece, piece, TaskRef(anchor.key))
    chunks = tuple(tuple(np.diff(cuts).tolist()) for cuts in edges)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(edges), blocks.dtype))


def _read_piece(piece: Handle, _keep_alive: Anchor) -> np.ndarray:
    return load(piece)


def blocks_of_numpy(
    engine: Engine, values: np.ndarray, layout: Layout, dtype: np.dtype, fold: Fold
) -> RowBlocks:
    """Slices of an array in memory. ``fold`` is the layout's fold or view."""
    height, _ = block_heights(engine.plan, layout.matrix_shape, dtype)
    edges = _whole_row_edges(layout, height * layout.matrix_shape[1])
    # Workers read a large array from scratch, so that it stays out of the scheduler.
    shelf = engine.shelf(values.nbytes) if engine.client else Shelf()
    rows, handles = [], []
    for cut in _cuts(edges, layout.row_axes):
        index = dict(zip(layout.row_axes, cut, strict=True))
        piece = values[tuple(index.get(axis, slice(None)) for axis in range(values.ndim))]
        rows.append(_numbers(cut, layout.row_shape))
        handles.append(defer(fold, shelf.put(piece), dtype))
    return RowBlocks(layout.matrix_shape, dtype, rows, handles, (shelf,))


def check_chunks(plan: MemoryPlan, values: da.Array, dtype: np.dtype) -> None:
    """Refuse chunks that are too large to decode."""
    needed = 3 * int(math.prod(values.chunksize)) * dtype.itemsize
    if needed > plan.budget:
        raise MemoryBudgetError(
            f"Reading one chunk of shape {values.chunksize} needs about {format_bytes(needed)}, "
            f"but the budget is {format_bytes(plan.budget)}. Raise memory=, or store the "
            "array in smaller chunks."
        )


def _whole_row_edges(layout: Layout, cells: int) -> Edges:
    edges = [
        np.array([0, size]) if axis in layout.column_axes else np.arange(size + 1)
        for axis, size in enumerate(layout.shape)
    ]
    return _merge(edges, layout.row_axes, cells)


def _merge(edges: Edges, axes: tuple[int, ...], cells: int) -> Edges:
    """Join neighboring chunks, along the last of ``axes`` first, up to ``cells`` each."""
    edges = list(edges)
    for axis in reversed(axes):
        factor = max(1, cells // math.prod(int(np.diff(cuts).max()) for cuts in edges))
        edges[axis] = np.append(edges[axis][:-1:factor], edges[axis][-1])
    return edges


def _cuts(edges: Edges, axes: tuple[int, ...]) -> list[Cut]:
    spans = [itertools.starmap(slice, itertools.pairwise(edges[axis].tolist())) for axis in axes]
    return list(itertools.product(*spans))


def _numbers(cut: Cut, shape: tuple[int, ...]) -> np.ndarray:
    """The C-order positions of a box within an array of this shape."""
    box = np.ix_(*(np.arange(part.start, part.stop) for part in cut))
    return np.ravel_multi_index(box, shape).ravel().astype(index_dtype(math.prod(shape)))

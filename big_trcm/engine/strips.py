"""Applying a function to whole columns of a matrix that is held in blocks of rows."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.handles import Deferred, Kept, Shelf, load_each
from big_trcm.engine.passes import Engine

Function = Callable[[np.ndarray], np.ndarray]

# A strip, its image, a temporary of the function's, and the image in the blocks' order.
_COPIES = 4


def map_columns(
    engine: Engine,
    blocks: RowBlocks,
    on_columns: Function,
    on_rows: Function = np.asarray,
    *,
    label: str,
    extra_bytes: int = 0,
) -> RowBlocks:
    """Apply ``on_rows`` to each block, then ``on_columns`` to strips of whole columns.

    Both keep the shape and type, and need ``extra_bytes`` besides. This takes two passes, and
    room for the matrix twice. The result has the same blocks. A row in no block counts as zero.
    """
    n_rows, n_columns = blocks.shape
    column_bytes = n_rows * blocks.dtype.itemsize
    strip_bytes = min(2 * engine.plan.block_bytes, (engine.plan.budget - extra_bytes) // _COPIES)
    width = int(np.clip(strip_bytes // column_bytes, 1, n_columns))
    strip_peak = _COPIES * width * column_bytes + extra_bytes
    engine.plan.concurrency(strip_peak, label)
    engine.check_scratch(2 * blocks.nbytes)
    columns = [*range(0, n_columns, width), n_columns]

    cut = engine.shelf(blocks.nbytes)
    tasks: list[tuple] = [(handle, on_rows, columns, cut) for handle in blocks.handles]
    block_peak = (_COPIES + 1) * blocks.block_cells * blocks.dtype.itemsize + extra_bytes
    runs = list(engine.map(_cut, tasks, label=label, peak_bytes=block_peak))

    shelf = engine.shelf(blocks.nbytes)
    tasks = [
        (runs, blocks.rows, n_rows, first, last, on_columns, shelf)
        for first, last in itertools.pairwise(columns)
    ]
    strips = list(engine.map(_on_strip, tasks, label=label, peak_bytes=strip_peak))
    edges = np.cumsum([0, *map(len, blocks.rows)]).tolist()
    handles = [Deferred(_join, (strips, *span)) for span in itertools.pairwise(edges)]
    return replace(blocks, handles=handles, shelves=(shelf,))


def _cut(block: np.ndarray, on_rows: Function, columns: list[int], shelf: Shelf) -> Kept:
    """The block, laid out so that its share of each strip is one run of bytes."""
    block = on_rows(block)
    runs = np.empty(block.size, block.dtype)
    for first, last in itertools.pairwise(columns):
        run = runs[first * len(block) : last * len(block)]
        run.reshape(len(block), last - first)[:] = block[:, first:last]
    return shelf.put(runs)


def _on_strip(
    runs: list[Kept],
    groups: list[np.ndarray],
    n_rows: int,
    first: int,
    last: int,
    on_columns: Function,
    shelf: Shelf,
) -> Kept:
    strip = np.zeros((n_rows, last - first), runs[0].dtype)
    pieces = [run[first * len(at) : last * len(at)] for run, at in zip(runs, groups, strict=True)]
    for piece, rows in zip(load_each(pieces), groups, strict=True):
        strip[rows] = piece.reshape(-1, last - first)
    return shelf.put(on_columns(strip)[np.concatenate(groups)])


def _join(strips: list[Kept], first: int, last: int) -> np.ndarray:
    return np.hstack(list(load_each([strip[first:last] for strip in strips])))

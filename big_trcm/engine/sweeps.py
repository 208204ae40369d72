"""Sweeping a matrix again and again, a band of whole rows at a time, decoding it only once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse

from big_trcm.engine.blocks import RowBlocks, Tiles, split_rows
from big_trcm.engine.handles import Deferred, Handle, Shelf
from big_trcm.engine.layout import Layout, blocks_of_numpy, blocks_of_tiles, tiles_of_lazy
from big_trcm.engine.memory import MemoryPlan
from big_trcm.engine.passes import Engine

_PIECE_CELLS = 2**20
_PIECE_BYTES_PER_CELL = 24


@dataclass(eq=False)
class Sweeper:
    """A matrix whose bands of tiles each fit in one task. Tiles are dense in any order, or CSR.

    If ``keep`` is set, the next sweep leaves the decoded tiles in memory or in scratch for the
    later ones. Where neither has room, every sweep reads the source.
    """

    engine: Engine
    tiles: Tiles
    band_bytes: int
    shelves: tuple[Shelf, ...] = ()
    keep: bool = False
    sparse: bool = False

    @classmethod
    def of(cls, engine: Engine, values: Any, layout: Layout, dtype: np.dtype) -> Self:
        """Sweep a numpy, Dask or sparse array. Chunks are regrouped only if a band is too large."""
        if scipy.sparse.issparse(values):
            return cls._of_sparse(engine, values.T if layout.row_axes == (1,) else values)
        if isinstance(values, np.ndarray):
            return cls.of_blocks(
                engine, blocks_of_numpy(engine, values, layout, dtype, layout.view)
            )
        tiles = tiles_of_lazy(engine, values, layout, dtype, layout.view)
        band_bytes = max(map(len, tiles.rows)) * tiles.shape[1] * dtype.itemsize
        if bands_will_do(engine.plan, (len(tiles.rows), len(tiles.columns)), band_bytes):
            return cls(engine, tiles, band_bytes, keep=True)
        return cls.of_blocks(engine, blocks_of_tiles(engine, tiles))

    @classmethod
    def of_blocks(cls, engine: Engine, blocks: RowBlocks, *, keep: bool = False) -> Self:
        bands = [[handle] for handle in blocks.handles]
        tiles = Tiles(blocks.shape, blocks.dtype, blocks.rows, [np.arange(blocks.shape[1])], bands)
        return cls(engine, tiles, blocks.block_cells * blocks.dtype.itemsize, blocks.shelves, keep)

    @classmethod
    def _of_sparse(cls, engine: Engine, values: Any) -> Self:
        matrix = scipy.sparse.csr_array(values)
        n_rows, n_columns = matrix.shape
        nbytes = 12 * matrix.nnz
        shelf = engine.shelf(nbytes) if engine.client else Shelf()
        # A row also costs the vectors that come out of it, however few entries it has.
        most = engine.plan.block_bytes * n_rows // (nbytes + 128 * n_rows)
        rows, bands = split_rows(np.arange(n_rows), most), []
        for numbers in rows:
            band = matrix[numbers[0] : numbers[-1] + 1].astype(np.float64)
            band.sum_duplicates()
            parts = map(shelf.put, (band.data, band.indices, band.indptr))
            bands.append([Deferred(_csr, (*parts, band.shape))])
        tiles = Tiles((n_rows, n_columns), np.dtype(float), rows, [np.arange(n_columns)], bands)
        return cls(engine, tiles, engine.plan.block_bytes, (shelf,), sparse=True)

    def as_blocks(self) -> RowBlocks:
        """A dense matrix as blocks of the usual size, in any order."""
        return blocks_of_tiles(self.engine, self.tiles, self.shelves)

    @property
    def piece_height(self) -> int:
        """How many rows of a tile a kernel may work on at once."""
        if self.sparse:
            return self.tiles.shape[0]
        cells = min(_PIECE_CELLS, self.engine.plan.block_bytes // 8)
        return max(1, cells // max(map(len, self.tiles.columns)))

    def sweep(
        self,
        kernel: Callable[..., tuple[Any, Any]],
        extras: Sequence[Any],
        shared: Any,
        *,
        label: str,
        extra_bytes: int,
    ) -> tuple[Any, list[Any]]:
        """Run ``kernel(a band's tiles, its extra, shared)``, which returns a summand and a note.

        Returns the sum over the bands, and the list of their notes.
        """
        tiles, shelf = self.tiles, None
        if self.keep:
            with suppress(OSError):
                shelf = self.engine.shelf(tiles.shape[0] * tiles.shape[1] * tiles.dtype.itemsize)
        tasks = [
            (kernel, extra, shared, shelf, *band)
            for extra, band in zip(extras, tiles.handles, strict=True)
        ]
        peak_bytes = self.band_bytes + piece_bytes(self.engine.plan) + extra_bytes
        total, notes, kept = self.engine.reduce(
            _visit, tasks, _combine, label=label, peak_bytes=peak_bytes
        )
        self.keep = False
        if shelf is not None:
            self.tiles = Tiles(tiles.shape, tiles.dtype, tiles.rows, tiles.columns, kept)
            self.shelves = (shelf,)
        return total, notes


def bands_will_do(plan: MemoryPlan, grid: tuple[int, int], band_bytes: int) -> bool:
    """Whether the bands of this grid of tiles keep every thread busy, within the budget."""
    parallel = grid[0] >= min(plan.threads * plan.workers, grid[1])
    return parallel and band_bytes <= 0.8 * plan.budget / plan.threads


def piece_bytes(plan: MemoryPlan) -> int:
    """What a kernel needs for the piece of its band that it is working on."""
    return min(_PIECE_BYTES_PER_CELL * _PIECE_CELLS, 3 * plan.block_bytes)


def _visit(
    kernel: Callable[..., tuple[Any, Any]],
    extra: Any,
    shared: Any,
    shelf: Shelf | None,
    *tiles: np.ndarray,
) -> tuple[Any, list[Any], list[list[Handle]]]:
    summand, note = kernel(tiles, extra, shared)
    return summand, [note], [list(map(shelf.put_for_many_reads, tiles))] if shelf else []


def _combine(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    with np.errstate(all="ignore"):  # Callers look for overflow in the total.
        return tuple(a + b for a, b in zip(left, right, strict=True))


def _csr(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, int]) -> Any:
    return scipy.sparse.csr_array((data, indices, indptr), shape=shape)

"""The costs of cutting an array into blocks and of regrouping them, from its chunks alone."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from big_trcm.engine.boxes import box_spans, task_bytes
from big_trcm.engine.costs import Booking, Costs
from big_trcm.engine.layout import Layout, block_heights, tile_edges
from big_trcm.engine.sweeps import bands_will_do, piece_bytes

#: Reading a chunk holds it encoded, decoded, and in the order and type that a kernel wants.
READING_COPIES = 3
# A handle with its task; the numbers of a row, and what regrouping derives from them.
_HANDLE_BYTES, _ROW_BYTES, _REGROUPED_ROW_BYTES = 2000, 8, 32
_RUN_BYTES = 64


@dataclass(frozen=True)
class Cut:
    """How a matrix will be cut: into bands of at most ``height`` rows, of ``n_across`` tiles."""

    shape: tuple[int, int]
    dtype: np.dtype
    height: int
    n_bands: int
    n_across: int = 1
    tile_width: int | None = None
    #: The shelf that holds it, unless every pass reads the source.
    booking: Booking | None = None

    @classmethod
    def even(cls, shape: tuple[int, int], dtype: np.dtype, most: int) -> "Cut":
        """As by `split_rows`."""
        n_bands = math.ceil(shape[0] / max(most, 1))
        return cls(shape, dtype, math.ceil(shape[0] / n_bands), n_bands)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def cells(self) -> int:
        """Those of the largest tile."""
        return self.height * (self.tile_width or self.shape[1])

    @property
    def band_bytes(self) -> int:
        return min(self.n_across * self.cells, self.height * self.shape[1]) * self.dtype.itemsize

    def run(self, costs: Costs, label: str, cell_bytes: float = 0, **more: float) -> None:
        """Book passes over the tiles, for a kernel that needs ``cell_bytes`` for each cell."""
        peak_bytes = max(cell_bytes, READING_COPIES * self.dtype.itemsize) * self.cells
        costs.run(label, peak_bytes, self.n_bands * self.n_across, **more)

    def sweep(self, costs: Costs, label: str, extra_bytes: float = 0, **more: float) -> None:
        """Book passes of a `Sweeper`."""
        held, pieces = self.band_bytes + extra_bytes, piece_bytes(costs.plan)
        decoding = (READING_COPIES - 1) * self.cells * self.dtype.itemsize
        # Half of what is reserved for a piece is for the masks of its gaps.
        used_bytes = held + max(decoding, pieces if costs.missing else pieces // 2)
        costs.run(label, held + pieces, self.n_bands, used_bytes=used_bytes, **more)


def usual_blocks(costs: Costs, shape: tuple[int, int], dtype: np.dtype) -> Cut:
    return Cut.even(shape, dtype, block_heights(costs.plan, shape, dtype)[0])


def book_blocks(costs: Costs, values: Any, layout: Layout, dtype: np.dtype) -> Cut:
    """Book `row_blocks`."""
    return book_blocks_of(costs, _book_tiles(costs, values, layout, dtype))


def book_blocks_of(costs: Costs, tiles: Cut, *, certain: bool = True) -> Cut:
    """Book `blocks_of_tiles`."""
    tallest = block_heights(costs.plan, tiles.shape, tiles.dtype)[1]
    if tiles.n_across == 1 and tiles.height <= tallest:
        return tiles
    return book_regroup(
        costs, tiles, usual_blocks(costs, tiles.shape, tiles.dtype), certain=certain
    )


def book_regroup(
    costs: Costs, source: Cut, target: Cut, *, certain: bool = True, shuffled: bool = False
) -> Cut:
    """Book `regroup`. If ``shuffled``, any new block may take rows from any old one."""
    booking = costs.shelf(target.nbytes, certain=certain)
    if certain or costs.at_worst:
        n_rows, n_bands = source.shape[0], (source.n_bands, target.n_bands)
        n_runs = min(math.prod(n_bands), n_rows) if shuffled else sum(n_bands)
        costs.borrow(_REGROUPED_ROW_BYTES * n_rows + _RUN_BYTES * n_runs, "the order of the rows")
        source.run(costs, "regrouping rows")
    if costs.at_worst and costs.is_remote and booking.scratch:
        # There it goes in stages, each of which at least halves the requests, and is put together.
        n_stages = (source.n_bands * source.n_across).bit_length() + 1
        target.run(costs, "regrouping rows", passes=n_stages)
        costs.release(costs.shelf(2 * target.nbytes, in_scratch=True))
    return replace(target, booking=booking)


def book_cache(costs: Costs, blocks: Cut) -> Cut:
    """Book `cache`, for blocks that are on no shelf."""
    if blocks.booking is not None:
        return blocks
    booking = costs.shelf(blocks.nbytes)
    blocks.run(costs, "reading")
    return replace(blocks, booking=booking)


def book_sample(costs: Costs, blocks: Cut, n_rows: int) -> None:
    """Book `take_rows`."""
    blocks.run(costs, "regrouping rows")
    nbytes = n_rows * blocks.shape[1] * blocks.dtype.itemsize
    costs.borrow(3 * nbytes + _REGROUPED_ROW_BYTES * blocks.shape[0], "a sample of the rows")


def book_sweeper(costs: Costs, values: Any, layout: Layout, dtype: np.dtype) -> Cut:
    """Book `Sweeper.of`, and the copy that its first sweep keeps if there is room."""
    shape = layout.matrix_shape
    if scipy.sparse.issparse(values):
        nbytes = 12 * values.nnz + 8 * sum(shape)
        costs.hold(3 * nbytes, "a copy of the sparse matrix")
        booking = costs.shelf(nbytes) if costs.plan.on_cluster else Booking()
        most = costs.plan.block_bytes * shape[0] // (12 * values.nnz + 128 * shape[0])
        bands = Cut.even(shape, np.dtype(float), most)
        # The entries of a band fill about a block, as this many dense columns would.
        width = max(costs.plan.block_bytes // (8 * bands.height), 1)
        return replace(bands, tile_width=min(width, shape[1]), booking=booking)
    tiles = _book_tiles(costs, values, layout, dtype)
    if tiles.booking is not None:
        return tiles
    if not bands_will_do(costs.plan, (tiles.n_bands, tiles.n_across), tiles.band_bytes):
        return book_blocks_of(costs, tiles)
    needed = costs.at_worst or costs.fits(tiles.nbytes)
    return replace(tiles, booking=costs.shelf(tiles.nbytes) if needed else Booking())


def book_gathering(costs: Costs, blocks: Cut) -> None:
    """Book `to_numpy`."""
    costs.hold(blocks.nbytes, "the result")
    result_bytes = blocks.band_bytes if costs.plan.on_cluster else 0
    blocks.run(costs, "gathering", 4 * blocks.dtype.itemsize, result_bytes=result_bytes)


def book_lazy(costs: Costs, blocks: Cut, *, shuffled: bool = False) -> Cut:
    """Book `to_lazy`."""
    target = usual_blocks(costs, blocks.shape, blocks.dtype)
    return book_regroup(costs, blocks, target, shuffled=shuffled)


@dataclass(frozen=True)
class Grid:
    """How an array will be cut into boxes."""

    box_shape: tuple[int, ...]
    n_boxes: int
    dtype: np.dtype
    nbytes: int
    is_kept: bool

    def run(self, costs: Costs, label: str, cell_bytes: float, **more: float) -> None:
        costs.run(label, task_bytes(self.box_shape, self.dtype, cell_bytes), self.n_boxes, **more)

    def kept(self, costs: Costs) -> "Grid":
        if not self.is_kept:
            costs.shelf(self.nbytes)
            self.run(costs, "reading", 0)
        return replace(self, is_kept=True)


def book_boxes(costs: Costs, values: Any) -> Grid:
    """Book `boxes_of`."""
    in_memory = isinstance(values, np.ndarray)
    sizes = () if in_memory else values.chunks
    with costs.checking():
        sizes = [[cut.stop - cut.start for cut in each] for each in box_spans(costs.plan, values)]
    shape, n_boxes = tuple(map(max, sizes)), math.prod(map(len, sizes))
    grid = Grid(shape, n_boxes, values.dtype, int(values.nbytes), in_memory)
    costs.hold(_HANDLE_BYTES * grid.n_boxes, "the list of chunks")
    if in_memory and costs.plan.on_cluster:
        costs.shelf(grid.nbytes)
    return grid.kept(costs) if costs.fits(grid.nbytes) else grid


def _book_tiles(costs: Costs, values: Any, layout: Layout, dtype: np.dtype) -> Cut:
    shape = layout.matrix_shape
    if isinstance(values, np.ndarray):
        booking = costs.shelf(values.nbytes) if costs.plan.on_cluster else Booking()
        tiles = replace(usual_blocks(costs, shape, dtype), booking=booking)
    else:
        sizes = values.chunks
        with costs.checking():
            sizes = [np.diff(cuts) for cuts in tile_edges(costs.plan, values, layout, dtype)]
        (height, n_bands), (width, n_across) = (
            (
                math.prod(int(max(sizes[at])) for at in axes),
                math.prod(len(sizes[at]) for at in axes),
            )
            for axes in (layout.row_axes, layout.column_axes)
        )
        tiles = Cut(shape, dtype, height, n_bands, n_across, width)
    handles = _HANDLE_BYTES * tiles.n_bands * tiles.n_across
    costs.hold(_ROW_BYTES * sum(shape) + handles, "the numbers of the rows")
    return tiles

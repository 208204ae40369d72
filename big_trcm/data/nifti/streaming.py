"""From files of whole volumes to rows of whole time series, in bounded memory.

One pass decodes each file and shelves *tiles*: all masked voxels × some volumes. A block of rows
is then one run of bytes from each tile.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.data.nifti.cleaning import clean
from big_trcm.data.nifti.files import VolumeFile
from big_trcm.engine.allocator import return_freed_memory
from big_trcm.engine.handles import Kept, Shelf, load
from big_trcm.engine.passes import Engine
from big_trcm.storage.chunks import CHUNK_BYTES

# Files are grouped into tasks of up to this many decoded bytes.
_TASK_BYTES = 32 * 2**20
# With more tiles than this, a block would be put together from very many very short reads.
_MOST_TILES = 256


@dataclass(frozen=True, eq=False)
class _Stretch:
    """Consecutive volumes of a file, and whether each is kept."""

    file: VolumeFile
    numbers: range
    kept: np.ndarray


@dataclass(frozen=True, eq=False)
class VoxelSeries:
    """A (voxel, time) matrix as bands of ``height`` rows, each a list of tiles in time order."""

    shape: tuple[int, int]
    dtype: np.dtype
    height: int
    bands: list[list[Kept]]
    shelf: Shelf
    #: What to remove from each run as it is read.
    bases: Sequence[np.ndarray] = ()

    def __call__(self, cut: tuple[slice, ...]) -> np.ndarray:
        start, stop, _ = cut[0].indices(self.shape[0])
        block = np.empty((stop - start, self.shape[1]), self.dtype)
        for band in range(start // self.height, math.ceil(stop / self.height)):
            top = band * self.height
            first, last = max(start, top), min(stop, top + self.height)
            pieces = [tile[first - top : last - top] for tile in self.bands[band]]
            np.concatenate(list(map(load, pieces)), axis=1, out=block[first - start : last - start])
        clean(block, self.bases)
        return block[:, cut[1]]


def tile_bytes(engine: Engine) -> int:
    return min(CHUNK_BYTES, engine.plan.block_bytes)


def read_series(
    engine: Engine,
    files: Sequence[VolumeFile],
    kept: np.ndarray,
    positions: np.ndarray,
    dtype: np.dtype,
    to_store: bool,
) -> VoxelSeries:
    """Decode each file once, keeping ``positions`` of each volume that ``kept`` flags."""
    shape = (len(positions), int(kept.sum()))
    nbytes, column_bytes = math.prod(shape) * dtype.itemsize, shape[0] * dtype.itemsize
    width = max(1, min(shape[1], tile_bytes(engine) // column_bytes))
    if shape[1] > _MOST_TILES * width:
        engine.check_scratch(2 * nbytes)
    # On the way to a store, memory must not grow with the study.
    in_memory = nbytes <= tile_bytes(engine) or (not to_store and engine.fits(2 * nbytes))
    shelf = Shelf() if in_memory else engine.scratch_shelf(nbytes)
    groups = _grouped(_stretches(files, kept, width), width)
    # Only decoding proves a gzip file whole, so doubtful ones go first and fail early.
    doubts = [any(stretch.file.looks_truncated() for stretch in group) for group in groups]
    order = np.argsort(np.logical_not(doubts), kind="stable")
    tasks = [(groups[k], positions, width, dtype, shelf) for k in order]
    largest = max(file.volume_bytes for file in files)
    peak_bytes = 2 * width * column_bytes + 2 * largest + 32 * len(positions)
    results = engine.map(_shelve, tasks, label="reading volumes", peak_bytes=peak_bytes)
    shelved = dict(zip(order, results, strict=True))
    tiles = [tile for k in range(len(groups)) for tile in shelved[k]]
    series = VoxelSeries(shape, dtype, shape[0], [tiles], shelf)
    return _widened(engine, series) if shelf.directory and len(tiles) > _MOST_TILES else series


def _stretches(files: Sequence[VolumeFile], kept: np.ndarray, width: int) -> Iterator[_Stretch]:
    """A compressed file must be read from its start. A plain one is shared among tasks."""
    flags = np.split(kept, np.cumsum([file.n_volumes for file in files])[:-1])
    for file, own in zip(files, flags, strict=True):
        step = file.n_volumes if file.is_compressed else width
        for start in range(0, file.n_volumes, step):
            numbers = range(file.n_volumes)[start : start + step]
            yield _Stretch(file, numbers, own[start : start + step])


def _grouped(stretches: Iterator[_Stretch], width: int) -> list[list[_Stretch]]:
    """Join short stretches, such as single volumes, while they fit one tile."""
    groups: list[list[_Stretch]] = []
    count = 0
    for stretch in stretches:
        count += len(stretch.numbers)
        if not groups or count > min(width, _TASK_BYTES // stretch.file.volume_bytes):
            groups.append([])
            count = len(stretch.numbers)
        groups[-1].append(stretch)
    return groups


def _shelve(
    group: list[_Stretch], positions: np.ndarray, width: int, dtype: np.dtype, shelf: Shelf
) -> list[Kept]:
    n_kept = sum(int(stretch.kept.sum()) for stretch in group)
    n_tiles = max(1, math.ceil(n_kept / width))
    pending = np.empty((math.ceil(n_kept / n_tiles), len(positions)), dtype)
    tiles, done = [], 0
    for stretch in group:
        for volume, keep in zip(stretch.file.volumes(stretch.numbers), stretch.kept, strict=True):
            if not keep:
                continue
            row, done = done % len(pending), done + 1
            with np.errstate(invalid="ignore"):  # Casting a signalling NaN is harmless.
                pending[row] = stretch.file.scaled(volume.take(positions))
            if row + 1 == len(pending) or done == n_kept:
                tiles.append(shelf.put(pending[: row + 1].T.copy()))
    return tiles


def _widened(engine: Engine, series: VoxelSeries) -> VoxelSeries:
    """Trade n tall tiles for √n bands of √n wide ones, which keeps every read long."""
    (tiles,) = series.bands
    step = math.isqrt(len(tiles))
    height = math.ceil(series.shape[0] / step)
    tops, starts = range(0, series.shape[0], height), range(0, len(tiles), step)
    shelf = engine.scratch_shelf(math.prod(series.shape) * series.dtype.itemsize)
    groups = [tiles[start : start + step] for start in starts]
    tasks = [(group, slice(top, top + height), shelf) for top in tops for group in groups]
    peak_bytes = 2 * height * step * max(tile.shape[1] for tile in tiles) * series.dtype.itemsize
    joined = engine.map(_join, tasks, label="regrouping volumes", peak_bytes=peak_bytes)
    wide = list(joined)
    return_freed_memory()  # The next pass has arrays of other sizes, and would not reuse it.
    edges = range(0, len(wide) + 1, len(groups))
    bands = [wide[start:stop] for start, stop in itertools.pairwise(edges)]
    return replace(series, height=height, bands=bands, shelf=shelf)


def _join(tiles: list[Kept], rows: slice, shelf: Shelf) -> Kept:
    return shelf.put(np.hstack([load(tile[rows]) for tile in tiles]))

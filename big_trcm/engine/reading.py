"""Reading stored chunks inside the task that needs them, with as few copies as possible."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.array as da
import numcodecs
import numpy as np
import zarr
from xarray.backends.zarr import ZarrArrayWrapper
from xarray.core import indexing
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, ZstdCodec
from zarr.storage import FsspecStore, LocalStore, StorePath

from big_trcm.storage.encoded import EncodedChunks, has_usual_shards
from big_trcm.storage.locations import is_url, locate
from big_trcm.storage.record import check_in_sight

_SMALL_CHUNK = 2**18
_CODECS = {ZstdCodec: numcodecs.Zstd, BloscCodec: numcodecs.Blosc, GzipCodec: numcodecs.GZip}


def stored_source(values: da.Array) -> Any:
    """The stored array of which ``values`` is a plain view, or None.

    A task can read such an array itself, so no chunk waits in memory or moves between workers.
    """
    layers = getattr(values.dask, "layers", {})
    key = f"original-{values.name}"
    if layers.keys() != {key, values.name}:
        return None
    source = layers[key].get(key)
    if isinstance(source, indexing.ImplicitToExplicitIndexingAdapter):
        return _unwrapped(source)
    return _on_local_store(source) if isinstance(source, zarr.Array) else None


def _on_local_store(array: Any) -> zarr.Array:
    """Dask opens even a local path through fsspec, which the direct way of reading cannot use."""
    location = locate(array.store) if type(array.store) is FsspecStore else None
    if location is None or is_url(location):
        return array
    path = StorePath(LocalStore(location, read_only=True), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, path))


def _unwrapped(source: Any) -> Any:
    """The Zarr array that xarray opened, if it neither selects nor decodes; else ``source``."""
    inner = source.array
    while type(inner) in (indexing.MemoryCachedArray, indexing.CopyOnWriteArray) or (
        type(inner) is indexing.LazilyIndexedArray
        and all(isinstance(part, slice) and part == slice(None) for part in inner.key.tuple)
    ):
        inner = inner.array
    # A store may have grown since xarray opened it.
    is_plain = type(inner) is ZarrArrayWrapper and inner.get_array().shape == source.shape
    return inner.get_array() if is_plain else source


def read_box(source: Any, box: tuple[Any, ...]) -> np.ndarray:
    """``source[box]``. Whole chunks on a local disk are decoded here, if they are small or zstd.

    Zarr's pipeline copies each chunk twice, and spends longer on a small one than on reading it.
    """
    if isinstance(source, zarr.Array) and type(source.store) is LocalStore:
        if not Path(source.store.root, source.path).is_dir():  # as on a worker that joined late
            check_in_sight(source)
        if source.ndim and (decode := _box_decoder(source)):
            # Zarr deals with any other box, and gives its own account of broken chunks.
            with suppress(OSError, RuntimeError, ValueError):
                return decode(source, _spans(source, box))
    return np.asarray(source[box])


def _box_decoder(array: zarr.Array) -> Callable[[zarr.Array, list[range]], np.ndarray] | None:
    if array.filters or array.dtype.kind not in "iuf" or not array.dtype.isnative:
        return None
    if array.shards and not has_usual_shards(array):
        return None
    if array.metadata.zarr_format == 2:
        is_plain = array.metadata.order == "C"
    else:
        native = array.serializer == BytesCodec() or array.dtype.itemsize == 1
        is_plain = isinstance(array.serializer, BytesCodec) and native
    codecs = _codecs(array)
    if not is_plain or codecs not in [[], *([codec] for codec in _CODECS.values())]:
        return None
    if math.prod(array.chunks) * array.dtype.itemsize < _SMALL_CHUNK:
        return _decode_small_chunks
    return _decode_large_chunks if codecs == [numcodecs.Zstd] else None


def _codecs(array: zarr.Array) -> list[type]:
    return [_CODECS.get(type(codec), type(codec)) for codec in array.compressors]


def _spans(array: zarr.Array, box: tuple[Any, ...]) -> list[range]:
    spans = []
    for part, length, size in zip(box, array.shape, array.chunks, strict=True):
        span = range(length)[part]
        if not (isinstance(span, range) and span and span.step == 1 and span.start % size == 0):
            raise ValueError("The box does not start at a chunk.")
        spans.append(span)
    return spans


def _decode_small_chunks(array: Any, spans: list[range]) -> np.ndarray:
    """Lay the chunks end to end, and put their cells in order in one step."""
    sizes = array.chunks
    grid = [range(at.start // n, -(-at.stop // n)) for at, n in zip(spans, sizes, strict=True)]
    chunks = np.full((math.prod(map(len, grid)), *sizes), array.fill_value or 0, array.dtype)
    decode = next((codec().decode for codec in _codecs(array)), bytes)
    encoded = EncodedChunks(array)
    for position, chunk in zip(itertools.product(*grid), chunks, strict=True):
        try:
            chunk.data.cast("B")[:] = decode(encoded.read(position))  # refuses any other length
        except FileNotFoundError:
            continue
    interleaved = np.arange(2 * len(sizes)).reshape(2, -1).T.ravel()
    cells = chunks.reshape(*map(len, grid), *sizes).transpose(interleaved)
    padded = cells.reshape([len(along) * n for along, n in zip(grid, sizes, strict=True)])
    return np.ascontiguousarray(padded[tuple(slice(len(span)) for span in spans)])


def _decode_large_chunks(array: zarr.Array, spans: list[range]) -> np.ndarray:
    """Decode straight into the result."""
    values = np.empty([len(span) for span in spans], array.dtype)
    encoded = EncodedChunks(array)
    starts = (range(0, len(span), size) for span, size in zip(spans, array.chunks, strict=True))
    for corner in itertools.product(*starts):
        target = values[tuple(map(slice, corner, np.add(corner, array.chunks)))]
        position = np.add(corner, [span.start for span in spans]) // array.chunks
        frame = encoded.mapped(tuple(position.tolist()))
        if target.shape == array.chunks and target.flags.c_contiguous:
            _decode_chunk(frame, target)
        else:
            chunk = _decode_chunk(frame, np.empty(array.chunks, array.dtype))
            target[...] = chunk[tuple(map(slice, target.shape))]
    return values


def _decode_chunk(encoded: memoryview, out: np.ndarray) -> np.ndarray:
    # The decoder would accept a chunk that is too short, and leave the rest of `out` as it was.
    if _declared_size(bytes(encoded[:18])) != out.nbytes:
        raise ValueError("The chunk does not declare the expected size.")
    numcodecs.Zstd().decode(encoded, out)
    return out


def _declared_size(header: bytes) -> int:
    """The content size in the header of a zstd frame (RFC 8878), or 0 if it is small or absent."""
    flags = int.from_bytes(header[4:5])
    start = 5 + (not flags & 0x20) + (0, 1, 2, 4)[flags & 3]
    return int.from_bytes(header[start : start + (0, 0, 4, 8)[flags >> 6]], "little")

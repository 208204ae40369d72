"""Reading stored chunks inside the task that needs them, with as few copies as possible."""

import itertools
import mmap
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.array as da
import numcodecs
import numpy as np
import zarr
from xarray.core.indexing import ImplicitToExplicitIndexingAdapter
from zarr.codecs import BytesCodec, ZstdCodec
from zarr.storage import LocalStore

_SMALLEST_CHUNK = 2**18


def stored_source(values: da.Array) -> Any:
    """The stored array of which ``values`` is a plain view, or None.

    A task can read such an array itself, so no chunk waits in memory or moves between workers.
    """
    layers = getattr(values.dask, "layers", {})
    key = f"original-{values.name}"
    if layers.keys() != {key, values.name}:
        return None
    source = layers[key].get(key)
    return source if isinstance(source, zarr.Array | ImplicitToExplicitIndexingAdapter) else None


def read_box(source: Any, box: tuple[Any, ...]) -> np.ndarray:
    """``source[box]``. Whole zstd chunks on a local disk are decoded straight into the result.

    That takes half the time of Zarr's pipeline, which copies each chunk twice.
    """
    if isinstance(source, zarr.Array) and _is_local_zstd(source):
        # Zarr deals with absent chunks, and gives its own account of broken ones.
        with suppress(OSError, RuntimeError, ValueError):
            return _decode_box(source, box)
    return np.asarray(source[box])


def _is_local_zstd(array: zarr.Array) -> bool:
    if type(array.store) is not LocalStore or array.shards or array.filters:
        return False
    if array.dtype.kind not in "iuf" or not array.dtype.isnative:
        return False
    if np.prod(array.chunks) * array.dtype.itemsize < _SMALLEST_CHUNK:
        return False
    codecs = [type(codec) for codec in array.compressors]
    if array.metadata.zarr_format == 2:
        return codecs == [numcodecs.Zstd] and array.metadata.order == "C"
    native = array.serializer == BytesCodec() or array.dtype.itemsize == 1
    return codecs == [ZstdCodec] and isinstance(array.serializer, BytesCodec) and native


def _decode_box(array: zarr.Array, box: tuple[Any, ...]) -> np.ndarray:
    spans = []
    for part, length, size in zip(box, array.shape, array.chunks, strict=True):
        span = range(length)[part]
        if not (isinstance(span, range) and span and span.step == 1 and span.start % size == 0):
            raise ValueError("The box does not start at a chunk.")
        spans.append(span)
    values = np.empty([len(span) for span in spans], array.dtype)
    starts = (range(0, len(span), size) for span, size in zip(spans, array.chunks, strict=True))
    for corner in itertools.product(*starts):
        target = values[tuple(map(slice, corner, np.add(corner, array.chunks)))]
        position = np.add(corner, [span.start for span in spans]) // array.chunks
        if target.shape == array.chunks and target.flags.c_contiguous:
            _decode_chunk(array, position, target)
        else:
            chunk = _decode_chunk(array, position, np.empty(array.chunks, array.dtype))
            target[...] = chunk[tuple(map(slice, target.shape))]
    return values


def _decode_chunk(array: Any, position: np.ndarray, out: np.ndarray) -> np.ndarray:
    key = array.metadata.encode_chunk_key(tuple(position.tolist()))
    with Path(array.store.root, array.path, key).open("rb") as file:
        encoded = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # The decoder would accept a chunk that is too short, and leave the rest of `out` as it was.
    if _declared_size(encoded[:18]) != out.nbytes:
        raise ValueError("The chunk does not declare the expected size.")
    numcodecs.Zstd().decode(encoded, out)
    return out


def _declared_size(header: bytes) -> int:
    """The content size in the header of a zstd frame (RFC 8878), or 0 if it is small or absent."""
    flags = int.from_bytes(header[4:5])
    start = 5 + (not flags & 0x20) + (0, 1, 2, 4)[flags & 3]
    return int.from_bytes(header[start : start + (0, 0, 4, 8)[flags >> 6]], "little")

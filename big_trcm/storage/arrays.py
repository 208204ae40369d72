"""The arrays of an output: every chunk stored, and checksummed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import zarr
from numpy.typing import ArrayLike, DTypeLike
from zarr.codecs import ZstdCodec

from big_trcm.storage.chunks import CHUNK_BYTES, bounded_chunks


def create_array(
    group: zarr.Group,
    name: str,
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    chunks: Sequence[int] | None = None,
    dims: Sequence[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> zarr.Array:
    """Create an array in the group that `Output.open` yields.

    Every chunk must be written before the output is committed, each by one task, and through the
    object returned here: an array looked up again in the group skips chunks of nothing but NaN.
    """
    dtype = np.dtype(dtype)
    return group.create_array(
        name,
        shape=tuple(shape),
        dtype=dtype if dtype.isnative else dtype.newbyteorder(),
        chunks=tuple(chunks or bounded_chunks(shape, dtype.itemsize)),
        fill_value=np.nan if dtype.kind == "f" else None,
        compressors=ZstdCodec(level=1, checksum=True),
        dimension_names=dims or [f"{name}.dim_{axis}" for axis in range(len(shape))],
        attributes=dict(attrs or {}),
        config={"write_empty_chunks": True},
    )


class Appender:
    """Writes a one-dimensional array of unknown length, holding about one chunk in memory.

    Examples
    --------
    >>> weights = Appender(zarr.create_group({}), "weight", "float32")
    >>> weights.append([0.5, 0.25])
    >>> weights.append([1.0])
    >>> weights.finish()[:]
    array([0.5 , 0.25, 1.  ], dtype=float32)
    """

    def __init__(
        self,
        group: zarr.Group,
        name: str,
        dtype: DTypeLike,
        *,
        dim: str | None = None,
        chunk_length: int | None = None,
    ) -> None:
        length = chunk_length or CHUNK_BYTES // np.dtype(dtype).itemsize
        dims = [dim] if dim else None
        self._array = create_array(group, name, [0], dtype, chunks=[length], dims=dims)
        self._buffer = np.empty(length, dtype)
        self._used = 0

    def append(self, values: ArrayLike) -> None:
        """Add values at the end."""
        rest = np.ravel(values)
        while rest.size:
            room = self._buffer[self._used :][: rest.size]
            room[:], rest = rest[: room.size], rest[room.size :]
            self._used += room.size
            if self._used == self._buffer.size:
                self._flush()

    def finish(self) -> zarr.Array:
        """Write what is left, and return the array."""
        self._flush()
        return self._array

    def _flush(self) -> None:
        if self._used:
            self._array.append(self._buffer[: self._used])
            self._used = 0

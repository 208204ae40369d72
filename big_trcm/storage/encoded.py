"""The encoded bytes of the chunks of an array on a local disk, in files of their own or shards."""

import math
import mmap
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
from zarr.codecs import BytesCodec, Crc32cCodec

Position = tuple[int, ...]

_ABSENT = 2**64 - 1


def has_usual_shards(array: Any) -> bool:
    """Whether each shard is its chunks and then a checksummed index, as Zarr writes by default."""
    sharding, *others = array.metadata.codecs
    return (
        not others
        and sharding.index_codecs == (BytesCodec(), Crc32cCodec())
        and sharding.to_dict()["configuration"]["index_location"] == "end"
    )


class EncodedChunks:
    """An absent chunk is a ``FileNotFoundError``, and a corrupt index a ``RuntimeError``."""

    def __init__(self, array: Any) -> None:
        self._folder = str(Path(array.store.root, array.path))
        self._key_of = array.metadata.encode_chunk_key
        self._grid = None
        if array.shards:
            self._grid = [whole // n for whole, n in zip(array.shards, array.chunks, strict=True)]
        self._shards: dict[Position, tuple[memoryview, np.ndarray]] = {}

    def read(self, position: Position) -> bytes | memoryview:
        """The faster way for a small chunk."""
        if self._grid:
            return self.mapped(position)
        with open(f"{self._folder}/{self._key_of(position)}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()

    def mapped(self, position: Position) -> memoryview:
        """Without a copy."""
        if not self._grid:
            return self._map(position)
        shard, within = zip(*map(divmod, position, self._grid), strict=True)
        if shard not in self._shards:
            whole = self._map(shard)
            index = numcodecs.CRC32C(location="end").decode(
                whole[-16 * math.prod(self._grid) - 4 :]
            )
            # Each mapping holds a file open, so only the last is kept.
            self._shards = {shard: (whole, np.frombuffer(index, "<u8").reshape(*self._grid, 2))}
        whole, index = self._shards[shard]
        start, length = index[within].tolist()
        if start == _ABSENT:
            raise FileNotFoundError(position)
        return whole[start : start + length]

    def _map(self, position: Position) -> memoryview:
        with Path(self._folder, self._key_of(position)).open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

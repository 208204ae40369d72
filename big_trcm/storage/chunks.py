"""Choosing the shape of a chunk."""

import math
from collections.abc import Sequence

CHUNK_BYTES = 8 * 2**20


def bounded_chunks(
    shape: Sequence[int], itemsize: int, stored: Sequence[int] | None = None
) -> tuple[int, ...]:
    """Return a chunk shape of bounded size that keeps the last axes whole where it can.

    Given the ``stored`` chunk shape, return a whole multiple of it, so that no chunk is decoded
    twice. Stored chunks are merged only when they are too small to be worth a task each.

    Examples
    --------
    >>> bounded_chunks((1_000_000, 512), itemsize=4)
    (4096, 512)
    >>> bounded_chunks((1_000_000, 512), itemsize=4, stored=(100_000, 1))
    (100000, 2)
    """
    cells = (CHUNK_BYTES // 8 if stored else CHUNK_BYTES) // max(itemsize, 1)
    chunks = list(stored or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        multiple = max(cells // math.prod(chunks), 1)
        chunks[axis] = max(min(chunks[axis] * multiple, shape[axis]), 1)
    return tuple(chunks)

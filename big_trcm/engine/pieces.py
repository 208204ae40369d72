"""Joining vectors that tasks left on a shelf."""

import uuid
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from big_trcm.engine.handles import Kept, Shelf, load
from big_trcm.engine.lifetime import Anchor
from big_trcm.engine.passes import Engine


def joined(engine: Engine, pieces: Sequence[Kept], shelf: Shelf) -> Any:
    """The pieces end to end: in memory if the shelf is, else lazy and keeping it alive."""
    if shelf.directory is None:
        return np.concatenate([load(piece) for piece in pieces])
    name, anchor = f"pieces-{uuid.uuid4().hex}", Anchor((shelf,), engine.client)
    graph: dict[Any, Any] = {anchor.key: DataNode(anchor.key, anchor)}
    for k, piece in enumerate(pieces):
        graph[name, k] = Task((name, k), _read, piece, TaskRef(anchor.key))
    chunks = (tuple(piece.shape[0] for piece in pieces),)
    return da.Array(graph, name, chunks, meta=np.empty(0, pieces[0].dtype))


def in_memory(values: Any) -> np.ndarray:
    """A small part of an array that may be lazy, read by this thread and by no cluster."""
    return values.compute(scheduler="synchronous") if isinstance(values, da.Array) else values


def _read(piece: Kept, _keep_alive: Anchor) -> np.ndarray:
    return load(piece)

"""Keeping scratch alive for a lazy result, also while only a cluster still refers to it."""

import contextlib
import threading
import time
import uuid
import weakref
from typing import Any

import distributed

from big_trcm.engine.handles import Shelf

_POLL_SECONDS = 1.0


class Anchor:
    """The value of the graph node ``key``, on which every chunk of a lazy result depends.

    After ``persist`` the driver holds no graph, so the scheduler is asked when it is done.
    """

    def __init__(self, shelves: tuple[Shelf, ...], client: distributed.Client | None) -> None:
        self.key, self.shelves = f"scratch-{uuid.uuid4().hex}", shelves
        if client and any(shelf.directory for shelf in shelves):
            holder = threading.Thread(target=_hold, args=(client, self.key, shelves), daemon=True)
            weakref.finalize(self, holder.start).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        return {"key": self.key}


def _hold(client: distributed.Client, key: str, _shelves: tuple[Shelf, ...]) -> None:
    with contextlib.suppress(Exception):  # However the client ends, its tasks end with it.
        time.sleep(_POLL_SECONDS)
        while client.status == "running" and client.run_on_scheduler(_knows, key):
            time.sleep(_POLL_SECONDS)


def _knows(key: str, dask_scheduler: distributed.Scheduler) -> bool:
    return key in dask_scheduler.tasks

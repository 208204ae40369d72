"""Running a pass's graphs on threads or on a cluster, and stopping them."""

import time
import warnings
from collections import deque
from collections.abc import Collection, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import dask.threaded
import distributed

from big_trcm.engine.allocator import return_freed_memory
from big_trcm.engine.graphs import Graph
from big_trcm.engine.threads import serial_blas

Run = Generator[Sequence[Any], None, None]

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 60


def run_on_threads(slots: int, graphs: Iterable[Graph]) -> Run:
    with ThreadPoolExecutor(slots) as pool:
        for graph, outputs in graphs:
            with serial_blas():
                results = dask.threaded.get(graph, outputs, pool=pool)
            yield results


def run_on_cluster(client: distributed.Client, graphs: Iterable[Graph]) -> Run:
    # The next wave is queued while this one runs, so that no worker waits for the slowest.
    running: deque[list[distributed.Future]] = deque()
    try:
        for graph, outputs in graphs:
            with warnings.catch_warnings():
                # Dask advises scattering, but scattered data is lost with its worker.
                warnings.filterwarnings("ignore", "Sending large graph")
                running.append(client.get(graph, outputs, sync=False))
            if len(running) > 1:
                return_freed_memory()  # Each wave leaves its pickled arguments and results.
                yield _gather_first(client, running)
        while running:
            yield _gather_first(client, running)
    finally:
        if unfinished := [future for wave in running for future in wave]:
            # Tasks that went on writing would undo the clean-up that follows.
            with suppress(OSError, RuntimeError):  # The cluster itself may be what failed.
                client.cancel(unfinished)
                _wait_until_stopped(client, [future.key for future in unfinished])


def _gather_first(client: distributed.Client, running: deque[list[distributed.Future]]) -> Any:
    """The results of the oldest wave, which stays in the queue if they do not come."""
    results = client.gather(running[0])
    running.popleft()
    return results


def _wait_until_stopped(client: distributed.Client, keys: Collection[Any]) -> None:
    """Wait for the cancelled graphs with these outputs. Dask cannot interrupt a running task."""
    names = {name for name, _ in keys}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if not client.run_on_scheduler(_are_scheduled, names) and not any(
            client.run(_are_running, names, on_error="ignore").values()
        ):
            return


def _are_scheduled(names: Collection[str], dask_scheduler: distributed.Scheduler) -> bool:
    return any(key[0] in names for key in dask_scheduler.tasks if isinstance(key, tuple))


def _are_running(names: Collection[str], dask_worker: distributed.Worker) -> bool:
    keys = (task.key for task in dask_worker.state.executing)
    return any(key[0] in names for key in keys if isinstance(key, tuple))

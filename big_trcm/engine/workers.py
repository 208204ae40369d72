"""Asking the workers of a cluster what they can reach, and what they are running."""

import asyncio
import time
from collections.abc import Callable, Collection
from typing import Any

import distributed

from big_trcm.storage.locations import StorageOptions, shown
from big_trcm.storage.probes import probe_in

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 60


def active_client() -> distributed.Client | None:
    try:
        return distributed.default_client()
    except ValueError:
        return None


def check_on_workers(
    client: distributed.Client, check: Callable[[], object], what: str, remedy: str
) -> None:
    """Raise an ``OSError`` that names a worker on which ``check`` raises.

    ``what`` completes "workers cannot". A worker that has just died has no say.
    """
    answers = client.run(_failure_of, check, on_error="ignore")
    if failures := {worker: why for worker, why in answers.items() if why}:
        worker, why = min(failures.items())
        raise OSError(
            f"{len(failures)} of {len(answers)} workers cannot {what} ({worker}: {why}). {remedy}"
        )


def check_writable(
    client: distributed.Client | None, directory: str, options: StorageOptions, keyword: str
) -> None:
    """Raise unless this process and every worker can write in one and the same directory."""
    with probe_in(directory, options) as probe:
        if client:
            remedy = (
                f"Pass {keyword} a place that they share with this process: a shared file system, "
                "or a URL such as s3://bucket/name."
            )
            check_on_workers(client, probe, f"write in {shown(directory)}", remedy)


def wait_until_stopped(client: distributed.Client, keys: Collection[Any]) -> None:
    """Wait for the cancelled graphs with these outputs. Dask cannot interrupt a running task."""
    names = {name for name, _ in keys}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if not client.run_on_scheduler(_are_scheduled, names) and not any(
            client.run(_are_running, names, on_error="ignore").values()
        ):
            return


async def _failure_of(check: Callable[[], object]) -> str | None:
    try:
        await asyncio.to_thread(check)  # The worker's event loop must go on sending heartbeats.
    except Exception as error:  # Each store has its own.
        return str(error) or type(error).__name__
    return None


def _are_scheduled(names: Collection[str], dask_scheduler: distributed.Scheduler) -> bool:
    return any(key[0] in names for key in dask_scheduler.tasks if isinstance(key, tuple))


def _are_running(names: Collection[str], dask_worker: distributed.Worker) -> bool:
    keys = (task.key for task in dask_worker.state.executing)
    return any(key[0] in names for key in keys if isinstance(key, tuple))

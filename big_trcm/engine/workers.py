"""Asking the workers of a cluster what they can reach."""

import asyncio
from collections.abc import Callable

import distributed

from big_trcm.storage.locations import StorageOptions, shown
from big_trcm.storage.probes import probe_in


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


async def _failure_of(check: Callable[[], object]) -> str | None:
    try:
        await asyncio.to_thread(check)  # The worker's event loop must go on sending heartbeats.
    except Exception as error:  # Each store has its own.
        return str(error) or type(error).__name__
    return None

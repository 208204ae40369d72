"""What the benchmarks share: a clock, tables, a loopback cluster and a memory monitor."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from distributed import Client, LocalCluster


def timed(function: Callable[[], object], repeats: int = 1) -> tuple[float, object]:
    """The best of ``repeats`` wall-clock times, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def table(title: str, *columns: str) -> None:
    """Start a Markdown table, whose rows are then printed as they are measured."""
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    texts = [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


@contextlib.contextmanager
def workers(
    memory_limit: str = "auto", n_workers: int = 2, processes: bool = True
) -> Iterator[LocalCluster]:
    """Single-threaded workers, which nothing uses until a client connects."""
    environment = dict(os.environ)
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    sizes = {"n_workers": n_workers, "threads_per_worker": 1, "memory_limit": memory_limit}
    with LocalCluster(processes=processes, **sizes, **loopback) as local:
        # Starting workers sets BLAS to one thread here too, which would slow later processes.
        os.environ.clear()
        os.environ.update(environment)
        yield local


@contextlib.contextmanager
def cluster(memory_limit: str = "auto", n_workers: int = 2) -> Iterator[Client]:
    """An active client of single-threaded worker processes."""
    with workers(memory_limit, n_workers) as local, Client(local) as client:
        yield client


@dataclass
class Usage:
    """Peak resident megabytes of this process and of the largest worker, and of scratch."""

    driver: float = 0.0
    worker: float = 0.0
    scratch: float = 0.0
    restarts: int = 0


@contextlib.contextmanager
def watched(
    client: Client | None = None, scratch: Path | None = None, every: float = 0.1
) -> Iterator[Usage]:
    """Sample memory ``every`` so many seconds, and the size of ``scratch`` a tenth as often."""
    usage, done = Usage(), threading.Event()
    pids = set(client.run(os.getpid).values()) if client else set()

    def sample() -> None:
        driver, workers = psutil.Process(), [psutil.Process(pid) for pid in pids]
        for tick in itertools.count():
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                usage.driver = max(usage.driver, driver.memory_info().rss / 1e6)
                usage.worker = max([usage.worker, *(w.memory_info().rss / 1e6 for w in workers)])
                if scratch and tick % 10 == 0:
                    size = sum(file.stat().st_size for file in scratch.rglob("*"))
                    usage.scratch = max(usage.scratch, size / 1e6)
            if done.wait(every):
                return

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield usage
    finally:
        done.set()
        thread.join()
    usage.restarts = len(pids - set(client.run(os.getpid).values())) if client else 0

"""The memory plan: what a worker may use, and whether a task fits."""

from dataclasses import dataclass

import dask
import psutil
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes
from distributed import Client
from distributed.system import MEMORY_LIMIT

# Workers spill at 60% of their limit, and Python with its libraries takes some of that.
_SHARE_OF_WORKER = 0.4
_SHARE_OF_MACHINE = 0.5
_LARGEST_BLOCK = 16 * 2**20


@dataclass(frozen=True)
class MemoryPlan:
    """The working budget of one worker in bytes, and the threads that share it."""

    budget: int
    threads: int
    workers: int

    @property
    def block_bytes(self) -> int:
        """A block size that leaves each thread room for a kernel's temporaries."""
        return min(_LARGEST_BLOCK, self.budget // (12 * self.threads))

    def concurrency(self, peak_bytes: int, job: str) -> int:
        """How many tasks of this size a worker may run at once. Refuses if not even one fits."""
        if peak_bytes > self.budget:
            raise MemoryBudgetError(
                f"{job.capitalize()} needs about {format_bytes(peak_bytes)} on each worker, but "
                f"the budget is {format_bytes(self.budget)}. Raise memory= to at least that, or "
                "use workers with more memory."
            )
        return min(self.threads, self.budget // max(peak_bytes, 1))


class MemoryBudgetError(ValueError, MemoryError):
    """A job was refused because it would not fit in ``memory``."""


def plan_memory(memory: int | str | None, client: Client | None) -> MemoryPlan:
    """The user's budget if given, else a safe share of what the workers or the machine have."""
    if client is None:
        threads, n_workers = dask.config.get("num_workers", None) or CPU_COUNT, 1
        budget = _SHARE_OF_MACHINE * min(MEMORY_LIMIT, psutil.virtual_memory().available)
    else:
        client.wait_for_workers(1)
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        threads, n_workers = max(worker["nthreads"] for worker in workers), len(workers)
        limits = [worker["memory_limit"] or MEMORY_LIMIT / n_workers for worker in workers]
        budget = _SHARE_OF_WORKER * min(limits)
    return MemoryPlan(int(budget) if memory is None else _parse(memory), threads, n_workers)


def _parse(memory: int | str) -> int:
    try:
        budget = parse_bytes(memory)
    except (ValueError, TypeError, AttributeError, OverflowError):
        budget = 0
    if budget <= 0:
        raise ValueError(f"memory={memory!r} is not a size; give bytes, or text such as '2GB'.")
    return budget

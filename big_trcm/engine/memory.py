"""The memory plan: what a worker may use, and whether a task fits."""

from contextvars import ContextVar
from dataclasses import dataclass

import dask
import psutil
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes
from distributed import Client
from distributed.system import MEMORY_LIMIT

from big_trcm.engine.graphs import FAN_IN

# Workers spill at 60% of their limit, and Python with its libraries takes some of that.
_SHARE_OF_WORKER = 0.4
_SHARE_OF_MACHINE = 0.5
_LARGEST_BLOCK = 16 * 2**20
# On a cluster, arrays kept in memory travel through the driver, so only small ones are.
_LARGEST_IN_TRANSIT = 8 * 2**20
_TASKS_PER_SLOT = 8
#: One wave's results are being used while the next one's are made.
WAVES_ALIVE = 2


@dataclass(frozen=True)
class MemoryPlan:
    """The working budget of one worker in bytes, and the threads that share it."""

    budget: int
    threads: int
    workers: int
    on_cluster: bool = False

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

    def room(self, cached: int) -> int:
        """How much more may stay in memory between passes, beside what is ``cached``."""
        room = self.budget // 2 - cached
        return min(room, _LARGEST_IN_TRANSIT) if self.on_cluster else room

    def pace(self, peak_bytes: int, result_bytes: int, cached: int) -> tuple[int, int]:
        """How many tasks a worker runs at once, and how many go out in a wave.

        Results that are too large for a full wave shorten it. Otherwise it is a whole branch of
        the tree that sums follow.
        """
        room, waiting = self.budget - cached, WAVES_ALIVE * result_bytes
        slots = max(1, min(self.threads, room // max(peak_bytes + waiting, 1)))
        size = FAN_IN
        while size < _TASKS_PER_SLOT * slots * self.workers:
            size *= FAN_IN
        if waiting:
            # All results pass through the driver, so a wave does not grow with the workers.
            spare = min(room - slots * peak_bytes, self.budget // 4)
            size = min(size, max(spare // waiting, slots * self.workers))
        return slots, size


@dataclass(frozen=True)
class Assumptions:
    """What a job that is only being planned takes for granted, in place of what it finds."""

    workers: int | None = None
    threads: int | None = None
    missing: float | None = None
    edges: float | None = None


ASSUMED: ContextVar[Assumptions | None] = ContextVar("assumed", default=None)


class MemoryBudgetError(ValueError, MemoryError):
    """A job was refused because it would not fit in ``memory``.

    Examples
    --------
    >>> import numpy as np
    >>> from big_trcm import impute
    >>> try:
    ...     impute(np.ones((300, 300)), memory="1MB")
    ... except MemoryBudgetError as error:
    ...     print("Raise memory=" in str(error))
    True
    """


def plan_memory(memory: int | str | None, client: Client | None) -> MemoryPlan:
    """The user's budget if given, else a safe share of what the workers or the machine have."""
    assumed = ASSUMED.get() or Assumptions()
    if assumed.workers:
        return MemoryPlan(_parse(memory), assumed.threads or 1, assumed.workers, on_cluster=True)
    if client is None:
        threads, n_workers = dask.config.get("num_workers", None) or CPU_COUNT, 1
        budget = _SHARE_OF_MACHINE * min(MEMORY_LIMIT, psutil.virtual_memory().available)
    else:
        client.wait_for_workers(1)
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        threads, n_workers = max(worker["nthreads"] for worker in workers), len(workers)
        limits = [worker["memory_limit"] or MEMORY_LIMIT / n_workers for worker in workers]
        budget = _SHARE_OF_WORKER * min(limits)
    budget = int(budget) if memory is None else _parse(memory)
    return MemoryPlan(budget, assumed.threads or threads, n_workers, client is not None)


def _parse(memory: int | str | None) -> int:
    try:
        budget = parse_bytes(memory or 0)
    except (ValueError, TypeError, AttributeError, OverflowError):
        budget = 0
    if budget <= 0:
        raise ValueError(f"memory={memory!r} is not a size; give bytes, or text such as '2GB'.")
    return budget

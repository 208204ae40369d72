"""What a job will cost, added up from shapes before it reads anything.

An *estimate* is a function that takes `Costs` and books on it what its job will do. The job hands
it to `admit`, which is also where a job that is only being planned stops.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dask.system import CPU_COUNT
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from big_trcm.engine.graphs import FAN_IN
from big_trcm.engine.memory import ASSUMED, WAVES_ALIVE, MemoryBudgetError, MemoryPlan
from big_trcm.engine.passes import Engine

T = TypeVar("T")

# Graphs, codecs' and BLAS's buffers, and what the allocator keeps of the memory that was freed.
_PROCESS_BYTES, _THREAD_BYTES = 8 * 2**20, 6 * 2**20
# An array that is sent exists pickled too, on both sides and in the scheduler.
_COPIES_IN_TRANSIT = 3
# What a client's connection keeps of its buffers, and a scheduler's if that shares the process.
_CLIENT_BYTES = 48 * 2**20
# Scratch also holds checksums and directories.
_STORED_SIZE, _FILE_BYTES = 1.01, 2**16


@dataclass(frozen=True, eq=False)
class Booking:
    """What a shelf takes of memory and of scratch."""

    cached: int = 0
    scratch: int = 0


@dataclass(eq=False)
class Costs:
    """The running totals of a job, at best or ``at_worst``, with their peaks.

    What the values decide is unknown until they are read, so an estimate gives both ends through
    `either`. Only the best case refuses a job. ``missing`` is the share of cells that are gaps,
    and ``is_remote`` tells that scratch is an object store.
    """

    plan: MemoryPlan
    at_worst: bool = False
    is_remote: bool = False
    missing: float = 0.0
    edges: float = 0
    passes: float = 0
    output_bytes: int = 0
    scratch_bytes: int = 0
    refusal: Exception | None = None
    #: Why no upper bound is known, if the estimate has none.
    unbounded: str | None = None
    _held: int = 0
    _bookings: list[Booking] = field(default_factory=list)
    _driver: int = 0
    _largest: tuple[float, str] = (0, "")
    _tasks: int = 0
    _driver_tasks: int = 0
    _in_transit: int = 0

    @property
    def worker_bytes(self) -> int:
        """The peak of a worker process, if there are any."""
        return self._tasks + _overhead(self.plan.threads) if self.plan.on_cluster else 0

    @property
    def driver_bytes(self) -> int:
        """Threads do not reuse what the main one has freed, so their peaks add up."""
        if self.plan.on_cluster:
            fixed = _overhead(1) + _CLIENT_BYTES
            return self._driver + self._driver_tasks + self._in_transit + fixed
        return self._driver + max(self._tasks, self._driver_tasks) + _overhead(self.plan.threads)

    @property
    def cached(self) -> int:
        return sum(booking.cached for booking in self._bookings)

    def either(self, best: T, worst: T) -> T:
        return worst if self.at_worst else best

    def fits(self, nbytes: float) -> bool:
        return nbytes <= self.plan.room(self.cached)

    def shelf(self, nbytes: float, *, certain: bool = True, in_scratch: bool = False) -> Booking:
        """Book an `Engine.shelf`. Unless ``certain``, it may be smaller, or not needed at all."""
        nbytes, room = int(nbytes), max(self.plan.room(self.cached), 0)
        if not (certain or self.at_worst):
            booking = Booking()
        elif in_scratch:
            booking = Booking(scratch=nbytes)
        elif nbytes <= room:
            booking = Booking(cached=nbytes)
        else:
            booking = Booking(0 if certain else room, nbytes)
        self.borrow(booking.cached, "what is kept in memory between passes")
        self._bookings.append(booking)
        if scratch := sum(each.scratch for each in self._bookings):
            self.scratch_bytes = max(self.scratch_bytes, int(_STORED_SIZE * scratch) + _FILE_BYTES)
        return booking

    def release(self, *bookings: Booking | None) -> None:
        self._bookings = [each for each in self._bookings if each not in bookings]

    def hold(self, nbytes: float, use: str) -> None:
        """Book memory that the driver keeps until the job ends."""
        self.borrow(nbytes, use)
        self._held += int(nbytes)

    def borrow(self, nbytes: float, use: str) -> None:
        """Book memory that the driver needs for a moment. ``use`` is as in "the factors"."""
        self._driver = max(self._driver, self._held + self.cached + int(nbytes))
        self._largest = max(self._largest, (nbytes, use))

    def run(
        self,
        label: str,
        peak_bytes: float,
        n_tasks: int,
        *,
        passes: float = 1,
        result_bytes: float = 0,
        summand_bytes: float = 0,
        operand_bytes: float = 0,
        used_bytes: float | None = None,
    ) -> None:
        """Book passes of `Engine.map`, with its results, or of `Engine.reduce`, with its summands.

        ``operand_bytes`` is what the driver sends to every task. ``used_bytes`` is what a task
        takes, where that is known to differ from the ``peak_bytes`` that it reserves.
        """
        self.passes += passes
        plan, peak_bytes, result_bytes = self.plan, int(peak_bytes), int(result_bytes)
        with self.checking():
            plan.concurrency(peak_bytes, label)
        # Tasks that turn out smaller go out in longer waves.
        _, wave = plan.pace(self.either(peak_bytes, 0), result_bytes, self.cached)
        results = min(n_tasks, WAVES_ALIVE * wave) * result_bytes
        sums = _waiting_sums(n_tasks) * summand_bytes
        running = self._running(peak_bytes, min(plan.threads, n_tasks))
        if used_bytes is not None:
            running = int(running * used_bytes / max(peak_bytes, 1))
        if plan.on_cluster:
            sent = _COPIES_IN_TRANSIT * WAVES_ALIVE * operand_bytes
            # What the driver keeps between passes goes out with the tasks.
            kept = self.either(0, _COPIES_IN_TRANSIT * self.cached)
            share = (results + kept) / plan.workers
            self._tasks = max(self._tasks, int(running + share + sums + sent))
            sums = (1 + _waiting_sums(-(-n_tasks // wave))) * summand_bytes
            received = self.either(1, _COPIES_IN_TRANSIT) * results
            self._in_transit = max(self._in_transit, int(received + sums + sent + kept))
        else:
            self._tasks = max(self._tasks, int(running + results + sums))

    def run_on_driver(self, label: str, peak_bytes: float, n_tasks: int) -> None:
        """Book the work of `Engine.on_driver`."""
        with self.checking():
            self.plan.concurrency(int(peak_bytes), label)
        threads = CPU_COUNT if self.plan.on_cluster else self.plan.threads
        running = self._running(int(peak_bytes), min(threads, n_tasks))
        self._driver_tasks = max(self._driver_tasks, running)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Note the first refusal and go on, so that a plan can tell what the job would need."""
        try:
            yield
        except (MemoryBudgetError, OSError) as error:
            self.refusal = self.refusal or error

    def check_machine(self, engine: Engine) -> None:
        """Compare the totals with the driver's memory and the free scratch space."""
        with self.checking():
            if self.driver_bytes > MEMORY_LIMIT:
                raise MemoryBudgetError(
                    f"This process would need about {format_bytes(self.driver_bytes)}, above all "
                    f"for {self._largest[1]}, but the machine has {format_bytes(MEMORY_LIMIT)}. "
                    "Ask for less, or start the job from a larger machine."
                )
            if self.scratch_bytes:
                engine.check_scratch(self.scratch_bytes)

    def _running(self, peak_bytes: int, n_threads: int) -> int:
        """Tasks that turn out smaller let more threads run, but only within the budget."""
        return max(peak_bytes, min(n_threads * peak_bytes, self.plan.budget - self.cached))


class Planned(BaseException):
    """Ends a job that is only being planned. No handler of errors may swallow it."""

    def __init__(self, best: Costs, worst: Costs) -> None:
        self.best, self.worst = best, worst


def admit(engine: Engine, estimate: Callable[..., object], *args: Any) -> None:
    """Refuse a job that cannot fit even at best, going by ``estimate(costs, *args)``.

    Call this before the first read.
    """

    def added_up(at_worst: bool, missing: float, edges: float) -> Costs:
        costs = Costs(engine.plan, at_worst, engine.scratch.is_remote, missing, edges)
        estimate(costs, *args)
        costs.check_machine(engine)
        return costs

    if (assumed := ASSUMED.get()) is not None:
        missing, edges = assumed.missing, assumed.edges
        best = added_up(False, missing or 0.0, edges or 0)
        most = 1.0 if missing is None else missing, math.inf if edges is None else edges
        raise Planned(best, added_up(True, *most))
    if (refusal := added_up(False, 0.0, 0).refusal) is not None:
        raise refusal


def _waiting_sums(n_tasks: int) -> int:
    """Each level of the tree holds a group that is not yet whole, and a sum is being formed."""
    return (
        0 if n_tasks < 2 else min(n_tasks, (FAN_IN - 1) * math.ceil(math.log(n_tasks, FAN_IN))) + 2
    )


def _overhead(n_threads: int) -> int:
    return _PROCESS_BYTES + n_threads * _THREAD_BYTES

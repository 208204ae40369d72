"""Timing one problem: through a door, in a new process, and by its peers."""

import contextlib
import gc
import pickle
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from distributed import Client
from doors_problems import Door, Peer, Problem, Timed
from harness import watched
from threadpoolctl import threadpool_limits

from big_trcm.engine.allocator import return_freed_memory

# The seconds in which R can start, load a package and fetch the data.
_R_START = 8
_FIRST_CALL = """
import pickle, sys, time
start = time.perf_counter()
import big_trcm
function = getattr(big_trcm, sys.argv[1])
arguments, options = pickle.load(sys.stdin.buffer)
ready = time.perf_counter()
function(*arguments, **options)
print(ready - start, time.perf_counter() - ready)
"""
_IMPORT = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


@dataclass(frozen=True)
class Clock:
    """Repeats a call until it has ``spent`` so many seconds, and keeps the best time."""

    now: Callable[[], float] = time.perf_counter
    spent: float = 0.25

    def once(self, call: Callable[[], Any]) -> Timed:
        start = self.now()
        answer = call()
        return answer if isinstance(answer, Timed) else Timed(self.now() - start, answer)

    def best(self, call: Callable[[], Any]) -> float:
        """A call that meets fresh memory can take several times as long, so most are made twice."""
        end = time.perf_counter() + self.spent
        times = [self.once(call).seconds]
        while time.perf_counter() < end or (len(times) == 1 and times[0] < 2.5 * self.spent):
            times.append(self.once(call).seconds)
        return min(times)


@dataclass(frozen=True)
class Visit:
    """Our run through a door. ``megabytes`` is the rise of the driver, or of a worker if more."""

    seconds: float
    read_seconds: float
    passes: int | None
    megabytes: float
    error: float | None


@dataclass(frozen=True)
class Rival:
    """A peer's run. One that was stopped has the time that it was given."""

    name: str
    seconds: float
    error: float | None = None
    accurate: bool = False
    stopped: bool = False


def visit(problem: Problem, door: Door, client: Client | None, clock: Clock, warm: bool) -> Visit:
    """The first call shows the memory. It is timed too only if it is long and ``warm``."""
    gc.collect()
    return_freed_memory()
    with watched(client) as before:
        pass
    with watched(client, every=0.01) as peak:
        seconds, (result, answer) = clock.once(lambda: problem.solve(door.source))
    if clock.spent and not (warm and seconds > 4 * clock.spent):
        seconds = min(seconds, clock.best(lambda: problem.solve(door.source)))
    return Visit(
        seconds,
        replace(clock, spent=clock.spent / 2).best(door.read) if door.read else 0.0,
        getattr(result, "n_passes", None) or getattr(result, "attrs", {}).get("n_passes"),
        max(peak.driver - before.driver, peak.worker - before.worker, 0),
        problem.error(answer) if problem.error else None,
    )


def best_rival(problem: Problem, ours: Visit, clock: Clock, patience: float) -> Rival | None:
    """The fastest peer that is as accurate; failing that, the one that comes closest."""
    limit = patience * ours.seconds + 2 * clock.spent + 0.5
    bound = max(1.001 * (ours.error or 0), problem.tolerance)
    with warnings.catch_warnings(action="ignore"):
        runs = [run for peer in problem.peers for run in _climb(peer, problem, bound, clock, limit)]
    # A peer that was stopped might yet have been accurate, and is charged only what it was given.
    hopeful = [run for run in runs if run.accurate or run.stopped]
    if hopeful:
        return min(hopeful, key=lambda run: run.seconds)
    return min(runs, key=lambda run: run.error, default=None)


def _climb(
    peer: Peer, problem: Problem, bound: float, clock: Clock, limit: float
) -> Iterator[Rival]:
    """A peer's runs, up to the first that is accurate, which gets its better BLAS thread count."""
    with contextlib.closing(peer):
        for name, call in peer:
            start, worked = time.perf_counter(), time.process_time()
            run = _within(limit, clock, call)
            if run is None and time.process_time() - worked > limit:  # So it is not in R.
                with threadpool_limits(1, "blas"):
                    run = _within(limit, clock, call)
            if run is None:
                yield Rival(name, limit, stopped=True)
                return
            error = problem.error(run.answer) if problem.error else None
            if error is not None and error > bound:
                yield Rival(name, run.seconds, error)
                continue
            seconds = run.seconds
            if clock.spent and time.perf_counter() - start < limit:
                with threadpool_limits(1, "blas"):
                    seconds = min(seconds, clock.best(call))
                if seconds < 4 * clock.spent:
                    seconds = min(seconds, clock.best(call))
            yield Rival(name, seconds, error, accurate=True)
            return


def _within(limit: float, clock: Clock, call: Callable[[], Any]) -> Timed | None:
    """None if the call takes longer than ``limit``, with time to spare if it waits for R."""
    start, worked = clock.now(), time.process_time()

    def check(*_: object) -> None:
        waiting = time.process_time() - worked < limit
        if clock.now() - start > limit + _R_START * waiting:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise TimeoutError

    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, limit, 0.05)
    with contextlib.suppress(TimeoutError):
        try:
            return clock.once(call)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    return None


def first_call(problem: Problem, door: Door) -> tuple[float, float]:
    """In a new process, the seconds until the function is imported, and those of its call."""
    command = [sys.executable, "-W", "ignore", "-c", _FIRST_CALL, problem.function]
    sent = pickle.dumps(problem.inputs(door.source))
    done = subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True)
    importing, calling = map(float, done.stdout.split())
    return importing, calling


def import_seconds(statement: str, repeats: int) -> float:
    command = [sys.executable, "-c", _IMPORT.format(statement)]
    return min(float(subprocess.check_output(command)) for _ in range(repeats))

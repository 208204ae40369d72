"""Running a kernel over many tasks, on Dask's threads or on the active cluster."""

import copy
import functools
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Self, TypeVar

import dask
from dask.utils import format_bytes
from tqdm.auto import tqdm

from big_trcm.engine import graphs
from big_trcm.engine.graphs import Arguments
from big_trcm.engine.handles import Shelf, load
from big_trcm.engine.memory import plan_memory
from big_trcm.engine.running import run_on_cluster, run_on_threads
from big_trcm.engine.stages import Stages
from big_trcm.engine.workers import active_client, check_writable
from big_trcm.storage.locations import Location
from big_trcm.storage.media import medium_at
from big_trcm.storage.scratch import ScratchDirectory

T = TypeVar("T")

# A pass of one small task takes less time than sending it to a worker would.
_LARGEST_ON_DRIVER = 2**28


class Engine:
    """One job's workers, memory plan, scratch space and progress bar.

    A task is a tuple of arguments for a module-level kernel. Handles among them arrive loaded,
    and an object that many tasks share is sent once. Use the engine as a context manager, so
    that a job that fails leaves no scratch behind.

    Parameters
    ----------
    memory : int or str, optional
        The working budget of each worker.
    scratch : path or URL, optional
        The directory or object store in which to make scratch space. Every worker must see it.
    progress : bool, optional
        Whether to show a bar. By default one appears on a terminal when a pass is slow.
    """

    def __init__(
        self,
        memory: int | str | None = None,
        scratch: Location | None = None,
        progress: bool | None = None,
    ) -> None:
        self.client = active_client()
        self.plan = plan_memory(memory, self.client)
        self.n_passes = 0
        self.stages = Stages()
        self._progress = progress
        default = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        self.scratch = medium_at(default if scratch is None else scratch)
        self._scratch_was_given = scratch is not None
        self._scratch_is_shared = not (self.client or self.scratch.is_remote)
        self._has_started = False
        self._runs: weakref.WeakSet[Generator] = weakref.WeakSet()
        self._directories: weakref.WeakSet[ScratchDirectory] = weakref.WeakSet()
        self._cached: weakref.WeakKeyDictionary[Shelf, int] = weakref.WeakKeyDictionary()

    def __enter__(self) -> Self:
        self._has_started = True
        if self._scratch_was_given:
            self._check_scratch_is_shared()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            return
        try:
            for run in list(self._runs):
                run.close()  # Waits for the tasks that have started.
        finally:
            for directory in list(self._directories):
                directory.remove()

    def on_driver(self) -> Self:
        """An engine on this process's threads, for work on a sample. It counts its own passes."""
        local = copy.copy(self)
        local.client = None
        local.plan = replace(plan_memory(None, None), budget=self.plan.budget)
        return local

    def fits(self, nbytes: int) -> bool:
        """Whether this much more may stay in memory between passes."""
        return nbytes <= self.plan.room(sum(self._cached.values()))

    def shelf(self, nbytes: int) -> Shelf:
        """Room for arrays of this total size: in memory if they fit, else in scratch."""
        if self.fits(nbytes):
            shelf = Shelf()
            self._cached[shelf] = nbytes
            return shelf
        return self.scratch_shelf(nbytes)

    def scratch_shelf(self, nbytes: int) -> Shelf:
        """Room in scratch, once it is known to exist and to be visible to every worker."""
        self.check_scratch(nbytes)
        self._check_scratch_is_shared()
        directory = ScratchDirectory(self.scratch)
        self._directories.add(directory)
        return Shelf(directory)

    def check_scratch(self, nbytes: int) -> None:
        """Refuse a job whose intermediate arrays fit neither in memory nor in scratch."""
        if self.fits(nbytes):
            return
        if nbytes > (free := self.scratch.free_bytes()):
            raise OSError(
                f"This job needs about {format_bytes(nbytes)} of scratch space, but "
                f"{self.scratch.location} has {format_bytes(int(free))} free. Pass scratch= a "
                "larger disk, or an object store."
            )
        if self._has_started:  # A job that is only being planned writes nothing.
            self._check_scratch_is_shared()

    def _check_scratch_is_shared(self) -> None:
        if not self._scratch_is_shared:
            check_writable(self.client, self.scratch.location, None, "as scratch=")
            self._scratch_is_shared = True

    def map(
        self,
        kernel: Callable[..., T],
        tasks: Sequence[Arguments],
        *,
        label: str,
        peak_bytes: int,
        result_bytes: int = 0,
    ) -> Iterator[T]:
        """Yield ``kernel(*task)`` in order, holding only a few results for each thread.

        ``peak_bytes`` is what one task needs, and ``result_bytes`` what it returns, if that is
        large. ``label`` names the work, as in "reading rows".
        """
        return self._run(kernel, tasks, None, label, peak_bytes, result_bytes)

    def reduce(
        self,
        kernel: Callable[..., T],
        tasks: Sequence[Arguments],
        combine: Callable[[T, T], T],
        *,
        label: str,
        peak_bytes: int,
    ) -> T:
        """Combine the results in a tree whose shape, and so rounding, depends only on their
        number."""
        partial = self._run(kernel, tasks, combine, label, peak_bytes)
        return graphs.tree(partial, functools.partial(graphs.fold, combine))

    def progress_bar(self, label: str, total: int | None) -> tqdm:
        hidden = None if self._progress is None else not self._progress
        return tqdm(
            desc=label, total=total, disable=hidden, leave=False, delay=0 if hidden is False else 2
        )

    def _run(
        self,
        kernel: Callable[..., T],
        tasks: Sequence[Arguments],
        combine: Callable[[T, T], T] | None,
        label: str,
        peak_bytes: int,
        result_bytes: int = 0,
    ) -> Iterator[T]:
        self.plan.concurrency(peak_bytes, label)
        slots, size = self.plan.pace(peak_bytes, result_bytes, sum(self._cached.values()))
        self.n_passes += 1
        # Once there is scratch, a task that needs little memory may still stream much data.
        is_local = not self.client or (peak_bytes < _LARGEST_ON_DRIVER and not self._directories)
        if len(tasks) == 1 and is_local and not any(map(dask.is_dask_collection, tasks[0])):
            return iter([kernel(*map(load, tasks[0]))])
        # Waves bound the graph and the results in flight.
        waves = [tasks[start : start + size] for start in range(0, len(tasks), size)]
        gate = slots if self.client else None
        built = (graphs.build(kernel, wave, combine, gate) for wave in waves)
        run = run_on_cluster(self.client, built) if self.client else run_on_threads(slots, built)
        self._runs.add(run)
        return self._report(label, waves, run)

    def _report(
        self, label: str, waves: list[Sequence[Arguments]], results: Iterator[Sequence[T]]
    ) -> Iterator[T]:
        with self.progress_bar(label, sum(map(len, waves))) as bar:
            for wave, finished in zip(waves, results, strict=True):
                bar.update(len(wave))
                yield from finished

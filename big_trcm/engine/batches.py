"""One long pass as several stages, so that a job can resume within it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from big_trcm.engine.graphs import Arguments
from big_trcm.engine.handles import Shelf
from big_trcm.engine.passes import Engine

T = TypeVar("T")

_MOST_BATCHES = 32
# Threads idle at the end of a batch, for half a task each.
_TASKS_PER_THREAD = 16


def batch_size(engine: Engine, total: int) -> int:
    """How many of a pass's tasks to run before keeping their results."""
    if not engine.stages.is_recording:
        return total
    return max(
        total // _MOST_BATCHES, _TASKS_PER_THREAD * engine.plan.threads * engine.plan.workers
    )


@contextmanager
def as_one_pass(engine: Engine) -> Iterator[None]:
    """With a checkpoint, count the batches within as one pass."""
    before = engine.n_passes
    yield
    if engine.stages.is_recording:
        engine.n_passes = min(engine.n_passes, before + 1)


def map_in_batches(
    engine: Engine,
    kernel: Callable[..., T],
    tasks: Sequence[Arguments],
    shelf: Shelf,
    types: Iterable[type] = (),
    *,
    label: str,
    peak_bytes: int,
) -> tuple[list[T], list[Shelf]]:
    """Each ``kernel(*task, shelf)``, and the shelves that the results are on.

    The tasks must be the same under any memory plan.
    """
    results: list[T] = []
    shelves, size = [], batch_size(engine, len(tasks))

    def run_batch() -> tuple[list[T], Shelf]:
        batch = tasks[len(results) :][:size]
        on_shelf = [(*task, shelf) for task in batch]
        return list(engine.map(kernel, on_shelf, label=label, peak_bytes=peak_bytes)), shelf

    with as_one_pass(engine):
        while len(results) < len(tasks):
            found, holder = engine.stages.once(label, run_batch, types)
            results += found
            shelves.append(holder)
    return results, shelves

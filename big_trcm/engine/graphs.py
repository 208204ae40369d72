"""Turning a wave of tasks into a Dask graph."""

import functools
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from big_trcm.engine.allocator import reused_memory
from big_trcm.engine.handles import load
from big_trcm.engine.threads import serial_blas

T = TypeVar("T")
Arguments = tuple[Any, ...]
Graph = tuple[HighLevelGraph, list[Any]]

FAN_IN = 4


# Dask logs the repr of a task that fails, and arguments may hold credentials.
@dataclass(frozen=True, eq=False, repr=False)
class _Call:
    """A kernel with the arguments that are one task's own. The graph supplies the rest."""

    kernel: Callable[..., Any]
    own: dict[int, Any]
    #: On a cluster, how many tasks a worker may run at once.
    slots: int | None

    def __call__(self, *supplied: Any) -> Any:
        rest = iter(supplied)
        count = len(self.own) + len(supplied)
        with serial_blas(), nullcontext() if self.slots is None else _on_worker(self.slots):
            return self.kernel(
                *(load(self.own[i] if i in self.own else next(rest)) for i in range(count))
            )


def build(
    kernel: Callable[..., T],
    tasks: Sequence[Arguments],
    combine: Callable[[T, T], T] | None,
    slots: int | None,
) -> Graph:
    """A graph and its output keys: one for each task, or one in all if they are combined."""
    name = f"{getattr(kernel, '__name__', 'kernel').strip('_')}-{uuid.uuid4().hex}"
    uses = Counter(id(value) for task in tasks for value in task)
    layer: dict[Any, Any] = {}
    upstream: list[Any] = []

    def add(function: Callable[..., Any], *inputs: Any, anywhere: bool = False) -> Any:
        key = (name, len(layer))
        layer[key] = Task(key, function, *map(TaskRef, inputs), _data_producer=anywhere)
        return key

    def key_of(value: Any) -> Any:
        if isinstance(value, Delayed):
            upstream.append(value)
            return value.key
        if uses[id(value)] == 1 or isinstance(value, int | float | str | None):
            return None
        # A node, unlike scattered data, is rebuilt if its worker dies.
        key = (f"shared-{name}", id(value))
        layer[key] = DataNode(key, value)
        return key

    outputs = []
    for task in tasks:
        keys = [key_of(value) for value in task]
        own = {i: value for i, value in enumerate(task) if keys[i] is None}
        inputs = [key for key in keys if key is not None]
        # The scheduler would otherwise use only the few workers that hold a shared argument.
        anywhere = not any(isinstance(value, Delayed) for value in task)
        outputs.append(add(_Call(kernel, own, slots), *inputs, anywhere=anywhere))
    if combine is not None:
        outputs = [tree(outputs, functools.partial(add, functools.partial(fold, combine)))]
    graph = HighLevelGraph.from_collections(name, layer, upstream)
    return graph.cull(outputs), outputs


def fold(combine: Callable[[T, T], T], *values: T) -> T:
    return functools.reduce(combine, values)


def tree(values: Iterable[T], join: Callable[..., T]) -> T:
    """Join values a few at a time, and then those results, until one is left.

    Each group is joined as soon as it is whole, so only a few values of each level are held.
    """
    levels: defaultdict[int, list[T]] = defaultdict(list)
    for value in values:
        level = 0
        levels[0].append(value)
        while len(levels[level]) == FAN_IN:
            levels[level + 1].append(join(*levels[level]))
            levels[level].clear()
            level += 1
    rest: list[T] = []
    for waiting in levels.values():
        rest = [*waiting, *rest]
        rest = [join(*rest)] if len(rest) > 1 else rest
    return rest[0]


@contextmanager
def _on_worker(slots: int) -> Iterator[None]:
    with _gate(slots), reused_memory():
        yield


@functools.cache
def _gate(slots: int) -> threading.Semaphore:
    """Holds back a worker's spare threads when the budget has no room for them."""
    return threading.Semaphore(slots)

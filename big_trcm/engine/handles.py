"""Handles: what the driver holds in place of an array that only a task should see."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask
import numpy as np
from dask.delayed import Delayed

from big_trcm.storage.scratch import ScratchArray, ScratchDirectory

_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class Deferred:
    """A call that is made inside each task that needs its result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def load(self) -> Any:
        return self.function(*map(load, self.args))


Kept: TypeAlias = np.ndarray | ScratchArray
Handle: TypeAlias = Kept | Deferred | Delayed


def load(value: Any) -> Any:
    """The array behind a handle. Anything else comes back as it is."""
    return value.load() if isinstance(value, ScratchArray | Deferred) else value


def load_each(pieces: Sequence[Kept]) -> Iterator[np.ndarray]:
    """Load many small pieces of one shelf. Requests to an object store wait side by side."""
    first = pieces[0] if len(pieces) > 1 else None
    if isinstance(first, ScratchArray) and first.file.medium.is_remote:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            yield from pool.map(load, pieces)
    else:
        yield from map(load, pieces)


def defer(function: Callable[..., Any], source: Handle, *args: Any) -> Handle:
    """A handle to ``function(source, *args)``. Only ``source`` may belong to a Dask graph."""
    if isinstance(source, Delayed):
        return dask.delayed(_call_on)(source, opaque(Deferred(function, args)))
    return Deferred(function, (source, *args))


def opaque(value: Any) -> Delayed:
    """One graph node that Dask neither searches nor hashes, and can rebuild on any worker."""
    return dask.delayed(value, traverse=False)


def _call_on(source: np.ndarray, rest: Deferred) -> Any:
    return rest.function(source, *map(load, rest.args))


@dataclass(frozen=True, eq=False)
class Shelf:
    """Where tasks leave arrays for later passes: in memory, or in scratch.

    Hold on to the shelf for as long as its handles are needed.
    """

    directory: ScratchDirectory | None = None

    def put(self, values: np.ndarray) -> Kept:
        return values if self.directory is None else self.directory.put(values)

    def put_for_many_reads(self, values: np.ndarray) -> Handle:
        """The same for a whole array that is then used where it lies in the page cache."""
        if self.directory is None:
            return values
        if values.flags.f_contiguous and not values.flags.c_contiguous:
            return Deferred(np.transpose, (self.put_for_many_reads(values.T),))
        return Deferred(self.directory.put(values).mapped, ())

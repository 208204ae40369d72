"""Handles: what the driver holds in place of an array that only a task should see."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask
import numpy as np
from dask.delayed import Delayed

from big_trcm.storage.scratch import ScratchArray, ScratchDirectory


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

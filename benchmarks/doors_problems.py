"""What a row of `doors.py` is made of: a problem, the ways in to its data, and its peers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
import zarr

import big_trcm as bt

SIZES = ("toy", "small", "large")
MEMORY, XARRAY, THREADS, CLUSTER = DOORS = ("numpy", "xarray", "threads", "cluster")

# A peer yields named calls of ever greater effort. What it does between them is not charged.
Peer = Iterator[tuple[str, Callable[[], Any]]]


class Timed(NamedTuple):
    """The answer of a peer that keeps its own time, so that starting R, say, is not charged."""

    seconds: float
    answer: Any


@dataclass(frozen=True)
class Setup:
    """``rscripts`` has, for each R package that was found, the program that can load it."""

    size: str
    folder: Path
    rscripts: dict[str, str]

    def pick(self, *one_for_each_size: Any) -> Any:
        return one_for_each_size[SIZES.index(self.size)]


@dataclass(frozen=True)
class Door:
    """An input, and one bare read of it. If ``charged``, a peer must make that read first."""

    source: Any
    read: Callable[[], Any] | None = None
    charged: bool = False


@dataclass(frozen=True)
class Problem:
    """A call of ``function(source, *arguments, **options)``, and how it is judged.

    The source goes by ``keyword`` if there is one. ``answer`` turns the result into what a peer
    returns, and is timed with the call. A peer is as accurate if its ``error`` is within 0.1% of
    ours, or under ``tolerance``. ``operations`` is the least arithmetic that the job needs.
    """

    function: str
    title: str
    doors: dict[str, Door]
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    keyword: str | None = None
    answer: Callable[[Any], Any] = lambda result: result
    error: Callable[[Any], float] | None = None
    tolerance: float = 0.0
    peers: Sequence[Peer] = ()
    operations: float = 0.0

    def inputs(self, source: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.keyword:
            return self.arguments, {self.keyword: source, **self.options}
        return (source, *self.arguments), self.options

    def solve(self, source: Any) -> tuple[Any, Any]:
        arguments, options = self.inputs(source)
        result = getattr(bt, self.function)(*arguments, **options)
        return result, self.answer(result)


def ladder(name: str, function: Callable[..., Any], setting: str, values: Sequence[Any]) -> Peer:
    for value in values:
        yield f"{name}, {setting}={value}", partial(function, **{setting: value})


def single(name: str, function: Callable[..., Any], *arguments: Any) -> Peer:
    yield name, partial(function, *arguments)


def write_store(path: Path, x: np.ndarray, chunking: str) -> None:
    """About eight files, of whole "rows", of whole "columns", of "tiles", or "shards" of tiles."""
    cuts = {"rows": [8, 1], "columns": [1, 8]}.get(chunking, [3, 3])
    cuts = [cuts[0], *[1] * (x.ndim - 2), cuts[1]]
    files = [-(-length // count) for length, count in zip(x.shape, cuts, strict=True)]
    encoding = {"chunks": tuple(files)}
    if chunking == "shards":
        chunks = tuple(-(-length // 2) for length in files)
        encoding = {"chunks": chunks, "shards": tuple(2 * length for length in chunks)}
    xr.DataArray(x, name="x").to_zarr(path, encoding={"x": encoding}, consolidated=False)


def of_array(setup: Setup, x: np.ndarray, chunking: str) -> dict[str, Any]:
    """A problem's title and doors. A large DataArray is lazy, as xarray opens it from the store."""
    path = setup.folder / "x.zarr"
    write_store(path, x, chunking)
    stored = Door(path, lambda: zarr.open_group(path, mode="r")["x"][...], charged=True)
    if setup.size == "large":
        lazy = xr.open_zarr(path, consolidated=False)["x"]
        labelled = Door(lazy, lazy.to_numpy, charged=True)
    else:
        labels = [(f"axis_{axis}", np.arange(length)) for axis, length in enumerate(x.shape)]
        labelled = Door(xr.DataArray(x, labels), x.max)
    return {
        "title": f"{describe(x.shape)} {x.dtype.str[1:]}, {chunking}",
        "doors": {MEMORY: Door(x, x.max), XARRAY: labelled, THREADS: stored, CLUSTER: stored},
    }


def describe(shape: Sequence[int]) -> str:
    return " × ".join(f"{length:,}" for length in shape)

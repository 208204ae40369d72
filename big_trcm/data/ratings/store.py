"""`Ratings`: a sparse matrix whose absent entries are missing, partitioned by its longer side."""

import functools
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse

from big_trcm.data.ratings import splitting
from big_trcm.data.ratings.keeping import Contents, Destination, Written, open_contents
from big_trcm.data.ratings.partition import Partition
from big_trcm.data.ratings.splitting import Rule
from big_trcm.data.results import Plottable
from big_trcm.engine.handles import Deferred
from big_trcm.engine.passes import Engine
from big_trcm.storage.locations import Location, StorageOptions
from big_trcm.storage.output import Output

T = TypeVar("T")

_TASK_BYTES = 96


@dataclass(frozen=True, eq=False, repr=False)
class Ratings(Plottable):
    """Ratings of columns by rows, as `read_ratings` returns them. An absent entry is missing.

    Attributes
    ----------
    row_labels, column_labels : pandas.Index
        The ids, in increasing order.
    row_counts, column_counts : int64 array
        The number of ratings of each row and of each column.
    partitions : sequence of (range, handle)
        Consecutive lines of the longer side, with a handle that loads their `Partition`.
    sources : tuple of str
        The files and stores that the ratings came from.

    Examples
    --------
    >>> from big_trcm import read_ratings
    >>> ratings = read_ratings(scipy.sparse.csr_array([[5, 0, 1], [0, 0, 3]]))
    >>> ratings.n_ratings, ratings.row_counts
    (3, array([2, 1]))
    """

    row_labels: pd.Index
    column_labels: pd.Index
    row_counts: np.ndarray
    column_counts: np.ndarray
    partitions: tuple[tuple[range, Deferred], ...]
    sources: tuple[str, ...]
    _contents: Contents = field(kw_only=True)

    @classmethod
    def from_contents(cls, contents: Contents, sources: tuple[str, ...]) -> "Ratings":
        long_counts = max(contents.counts, key=len)
        spans, handle = pairwise(contents.edges.tolist()), contents.packing.handle
        partitions = tuple(
            (range(start, stop), handle(long_counts[start:stop], fields, contents.shelf))
            for (start, stop), fields in zip(spans, contents.fields, strict=True)
        )
        (rows, columns), (row_counts, column_counts) = contents.labels, contents.counts
        return cls(
            rows, columns, row_counts, column_counts, partitions, sources, _contents=contents
        )

    @classmethod
    def open(
        cls, location: str, storage_options: StorageOptions = None, sources: tuple[str, ...] = ()
    ) -> "Ratings":
        """Open the store of ratings at a resolved location."""
        return cls.from_contents(open_contents(location, storage_options), (location, *sources))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_labels), len(self.column_labels)

    @property
    def n_ratings(self) -> int:
        return int(self.column_counts.sum())

    @property
    def by_rows(self) -> bool:
        """Whether the rows are the longer side, and so the lines of the partitions."""
        return self.shape[0] >= self.shape[1]

    @property
    def dtype(self) -> np.dtype:
        """float32 if that holds every value exactly, else float64."""
        return self._contents.packing.dtype

    @property
    def has_times(self) -> bool:
        return self._contents.packing.time_range is not None

    @property
    def partition_sizes(self) -> np.ndarray:
        """The number of ratings in each partition."""
        counts = self.row_counts if self.by_rows else self.column_counts
        return np.add.reduceat(counts, self._contents.edges[:-1])

    def __repr__(self) -> str:
        return (
            f"Ratings({self.shape[0]:,} × {self.shape[1]:,}, {self.n_ratings:,} ratings"
            f"{', with times' if self.has_times else ''})"
        )

    def without_times(self) -> "Ratings":
        """The same ratings, whose partitions load faster. Nothing is copied."""
        packing = self._contents.packing.without_times()
        return self.from_contents(replace(self._contents, packing=packing), self.sources)

    def to_frame(self) -> pd.DataFrame:
        """All ratings in memory, in the columns ``row``, ``column``, ``value`` and ``time``."""
        whole = self._whole()
        rows, columns = whole.pairs(0, self.by_rows)
        table = {
            "row": self.row_labels[rows],
            "column": self.column_labels[columns],
            "value": whole.values,
        }
        return pd.DataFrame(table if whole.times is None else table | {"time": whole.times})

    def to_sparse(self) -> scipy.sparse.csr_array:
        """All ratings in memory, in the order of the labels. A rating of 0 is a stored entry."""
        whole = self.without_times()._whole()
        layout = scipy.sparse.csr_array if self.by_rows else scipy.sparse.csc_array
        return layout((whole.values, whole.indices, whole.indptr), shape=self.shape).tocsr()

    def save(
        self, location: Location, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Stream to a Zarr store that `read_ratings` and `big_trcm.load` open.

        The store appears whole or not at all, and never replaces one of ``sources``.
        """
        output = Output(
            location, overwrite=overwrite, sources=self.sources, storage_options=storage_options
        )
        with Engine() as engine, output.open() as group:
            place = Destination.create(engine, self._contents.packing, self.partition_sizes, group)
            tasks, peak_bytes = self._tasks(lambda k: (place.writer(k),))
            written = engine.reduce(
                _copy, tasks, operator.add, label="saving ratings", peak_bytes=peak_bytes
            )
            place.collect(engine, self._contents.labels, written)

    def split(
        self,
        share: float = 0.1,
        *,
        seed: int = 0,
        memory: int | str | None = None,
        scratch: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> tuple["Ratings", "Ratings"]:
        """Hold out each rating with probability ``share``; return the rest and those held out.

        Both parts keep the shape and labels, and can be split again with the same seed.
        """
        splitting.check_share(share)
        # By the seed alone, a part would be split by the very draws that chose it.
        own_seed = int(np.random.default_rng(seed).integers(2**62)) + self.n_ratings
        rule = functools.partial(splitting.at_random, share, own_seed)
        with Engine(memory, scratch, progress) as engine:
            return self._divide(engine, rule)

    def split_by_time(
        self,
        at: Any = None,
        *,
        share: float | None = None,
        last: int | None = None,
        memory: int | str | None = None,
        scratch: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> tuple["Ratings", "Ratings"]:
        """Hold out the latest ratings; return the rest and those held out. Give one of:

        Parameters
        ----------
        at : date or number
            Hold out those from this time on. Against a date, numeric times are Unix seconds.
        share : float
            Hold out the latest share, and any that tie with the earliest of them.
        last : int
            Hold out this many of each row, but never its only rating or its earliest.
        """
        if sum(option is not None for option in (at, share, last)) != 1:
            raise ValueError("Give exactly one of at=, share= and last=.")
        if (time_range := self._contents.packing.time_range) is None:
            raise ValueError("These ratings have no times. Read them with time= their column.")
        with Engine(memory, scratch, progress) as engine:
            reduce = functools.partial(self._reduce, engine)
            if last is not None:
                return self._divide(engine, splitting.last_of_rows(reduce, self.row_counts, last))
            if share is not None:
                at = splitting.start_of_share(reduce, time_range, self.n_ratings, share)
            return self._divide(engine, splitting.from_time(at, time_range))

    def _reduce(self, engine: Engine, kernel: Callable[..., T], combine: Callable[[T, T], T]) -> T:
        tasks, peak_bytes = self._tasks(lambda _: (kernel, self.by_rows))
        return engine.reduce(_apply, tasks, combine, label="ranking times", peak_bytes=peak_bytes)

    def _divide(self, engine: Engine, rule: Rule) -> tuple["Ratings", "Ratings"]:
        place = Destination.create(engine, self._contents.packing, self.partition_sizes)
        shared = (rule, self.by_rows, place.writer(0))
        tasks, peak_bytes = self._tasks(lambda _: shared)
        halves = engine.reduce(
            _divide, tasks, _add_halves, label="splitting ratings", peak_bytes=peak_bytes
        )
        kept, held = (
            self.from_contents(place.collect(engine, self._contents.labels, half), self.sources)
            for half in halves
        )
        return kept, held

    def _tasks(self, extras: Callable[[int], tuple]) -> tuple[list[tuple], int]:
        """A task for each partition, and the memory that one needs."""
        tasks = [
            (handle, lines.start, *extras(k)) for k, (lines, handle) in enumerate(self.partitions)
        ]
        return tasks, _TASK_BYTES * int(self.partition_sizes.max()) + 32 * min(self.shape)

    def _whole(self) -> Partition:
        parts = [handle.load() for _, handle in self.partitions]
        counts = self.row_counts if self.by_rows else self.column_counts
        fields = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in self._contents.packing.types
        }
        return Partition(np.append(0, np.cumsum(counts)), **fields)


def _copy(partition: Partition, _: int, write: Callable[[Partition], Written]) -> Written:
    return write(partition)


def _apply(partition: Partition, first: int, kernel: Callable[..., T], by_rows: bool) -> T:
    return kernel(partition, *partition.pairs(first, by_rows))


def _divide(
    partition: Partition,
    first: int,
    rule: Rule,
    by_rows: bool,
    write: Callable[[Partition], Written],
) -> tuple[Written, Written]:
    held = _apply(partition, first, rule, by_rows)
    return write(partition.select(~held)), write(partition.select(held))


def _add_halves(first: tuple[Written, ...], second: tuple[Written, ...]) -> tuple[Written, Written]:
    return first[0] + second[0], first[1] + second[1]

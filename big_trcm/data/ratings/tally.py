"""The first pass: keep each batch as numbers, and count the ratings of every id."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from big_trcm.data.ratings.batches import Batch, Ids
from big_trcm.data.ratings.partition import narrowest, tick_type
from big_trcm.engine.handles import Deferred, Handle, Kept, Shelf, load

_GROUP_MARKS = ",.'’ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


@dataclass(frozen=True, eq=False)
class Counts:
    """Distinct ids in increasing order, and the number of ratings of each."""

    ids: np.ndarray
    counts: np.ndarray

    def __add__(self, other: "Counts") -> "Counts":
        ids = np.concatenate([_like(self.ids, other.ids), _like(other.ids, self.ids)])
        order = _sorting_order(ids)
        ids, counts = ids[order], np.concatenate([self.counts, other.counts])[order]
        starts = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))
        return Counts(ids[starts], np.add.reduceat(counts, starts))

    def unformatted(self) -> "Counts":
        """Integer ids, if all are whole numbers in one spreadsheet format: 1029.0, or 1,029."""
        if self.ids.dtype != object or not _is_formatted(self.ids):
            return self
        ids = _whole_numbers(self.ids)
        order = np.argsort(ids)
        return Counts(ids[order], self.counts[order])


@dataclass(frozen=True, eq=False)
class KeptIds:
    """`Ids` on a shelf, with the distinct ones in increasing order."""

    codes: Kept
    distinct: Handle

    def positions(self, everyone: np.ndarray) -> np.ndarray:
        """Where each rating's id stands among all ids."""
        distinct = load(self.distinct)
        if isinstance(distinct[0], str) and not isinstance(everyone[0], str):
            distinct = _whole_numbers(distinct)
        places = np.searchsorted(everyone, _like(distinct, everyone))
        return places.astype(np.int32).take(load(self.codes))


@dataclass(frozen=True, eq=False)
class KeptBatch:
    """A `Batch` on a shelf. ``ticks`` become its times when cast to ``time_type``."""

    rows: KeptIds
    columns: KeptIds
    values: Kept
    ticks: Kept | None
    time_type: np.dtype | None


@dataclass(frozen=True, eq=False)
class Tally:
    """What is known of some consecutive batches."""

    batches: list[KeptBatch]
    rows: Counts
    columns: Counts
    value_type: np.dtype
    time_range: np.ndarray | None


def tally(batches: Batch | Iterable[Batch], shelf: Shelf) -> Tally | None:
    """Shelve and count one task's batches. None stands for no ratings."""
    batches = [batches] if isinstance(batches, Batch) else batches
    tallies = (_tally(batch, shelf) for batch in batches if len(batch.values))
    return functools.reduce(merge, tallies, None)


def merge(first: Tally | None, second: Tally | None) -> Tally | None:
    if first is None or second is None:
        return first or second
    return Tally(
        first.batches + second.batches,
        first.rows + second.rows,
        first.columns + second.columns,
        np.result_type(first.value_type, second.value_type),
        _joint_range(first.time_range, second.time_range),
    )


def _tally(batch: Batch, shelf: Shelf) -> Tally:
    rows, row_counts = _keep_ids(batch.rows, shelf)
    columns, column_counts = _keep_ids(batch.columns, shelf)
    values = narrowest(batch.values, ("int8", "float32", "float64"))
    ticks = time_range = time_type = None
    if batch.times is not None:
        times = _coarsest(batch.times)
        time_range, time_type = np.array([times.min(), times.max()]), times.dtype
        ticks = shelf.put(times.astype(tick_type(time_range)))
    kept = KeptBatch(rows, columns, shelf.put(values.copy()), ticks, time_type)
    return Tally([kept], row_counts, column_counts, values.dtype, time_range)


def _coarsest(times: np.ndarray) -> np.ndarray:
    if times.dtype.kind == "M":
        return narrowest(times, ("M8[D]", "M8[s]", "M8[us]", "M8[ns]"))
    return narrowest(times, ("int64", "float64"))


def _keep_ids(ids: Ids, shelf: Shelf) -> tuple[KeptIds, Counts]:
    order = _sorting_order(ids.distinct)
    rank = np.empty(len(order), np.min_scalar_type(len(order)))
    rank[order] = np.arange(len(order))
    distinct = ids.distinct[order]
    kept: Handle
    if distinct.dtype == object:
        text = json.dumps(distinct.tolist()).encode()
        kept = Deferred(_objects, (shelf.put(np.frombuffer(text, np.uint8)),))
    else:
        kept = shelf.put(distinct)
    counts = np.bincount(ids.codes, minlength=len(order))[order]
    return KeptIds(shelf.put(rank.take(ids.codes)), kept), Counts(distinct, counts)


def _sorting_order(ids: np.ndarray) -> np.ndarray:
    if ids.dtype != object:
        return np.argsort(ids, kind="stable")
    # Python sorts strings several times as fast as numpy sorts objects.
    return np.array(sorted(range(len(ids)), key=ids.tolist().__getitem__))


def _objects(text: np.ndarray) -> np.ndarray:
    return np.array(json.loads(text.tobytes()), object)


def _like(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Ids in a type that they can share with ``others``: text, if those are text."""
    if isinstance(others[0], str) and not isinstance(ids[0], str):
        return np.array(list(map(str, ids.tolist())), object)
    # numpy would join signed and unsigned integers as floats, which rounds them.
    return ids if ids.dtype == others.dtype else ids.astype(object)


def _is_formatted(texts: np.ndarray) -> bool:
    def all_match(pattern: str) -> bool:
        return all(map(re.compile(pattern, re.ASCII).fullmatch, texts))

    if any(all_match(rf"(0|[1-9]\d{{0,14}}){ending}") for ending in (r"\.0", r"\.00", ",0", ",00")):
        return True
    grouped = any(all_match(rf"0|[1-9]\d?\d?([{mark}]\d\d\d){{0,5}}") for mark in _GROUP_MARKS)
    # Ids that all look like 1.029 may well be codes.
    return grouped and any(not 5 <= len(text) <= 7 for text in texts)


def _whole_numbers(texts: np.ndarray) -> np.ndarray:
    return np.array([int(re.sub(r"[.,]00?$|\D", "", text)) for text in texts], np.int64)


def _joint_range(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None and second is None:
        return None
    if first is None or second is None or (first.dtype.kind == "M") != (second.dtype.kind == "M"):
        raise ValueError(
            "The parts of the source disagree about times: all must have dates, or all numbers, "
            "or all none. Pass time=False to leave the times out."
        )
    return np.sort(np.concatenate([first, second]))[[0, -1]]

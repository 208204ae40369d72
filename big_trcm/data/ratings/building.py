"""From batches in any order to sorted partitions: count, deal out, and sort."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from big_trcm.data.ratings.batches import Source
from big_trcm.data.ratings.keeping import Destination, Written
from big_trcm.data.ratings.partition import Packing, Partition
from big_trcm.data.ratings.store import Ratings
from big_trcm.data.ratings.tally import Counts, KeptBatch, merge, tally
from big_trcm.engine.handles import Kept, Shelf, load
from big_trcm.engine.passes import Engine
from big_trcm.storage.output import Output

Duplicates: TypeAlias = Literal["error", "first", "last", "mean"]

#: A partition has at most this many ratings, and the rest of its last line.
PARTITION_SIZE = 2**20

_SHELF_BYTES = 16
_TASK_BYTES = 64
# Most files come sorted by user or by film, and then no rating need move.
_AS_THEY_ARE = slice(None)


class _RepeatedPairError(Exception):
    """Carries the long-side and short-side positions of a pair from a task to the driver."""


def build(
    engine: Engine, source: Source, duplicates: Duplicates = "error", output: Output | None = None
) -> Ratings:
    """Read a source once, and sort its ratings into partitions."""
    if source.n_ratings is None:
        parsed = engine.scratch_shelf(0)
    else:
        parsed = engine.shelf(_SHELF_BYTES * source.n_ratings)
    tasks = [(handle, parsed) for handle in source.handles]
    found = engine.reduce(
        tally, tasks, merge, label="reading ratings", peak_bytes=source.peak_bytes
    )
    if found is None:
        raise ValueError(f"There are no ratings in {source.description}.")
    sides = (found.rows, found.columns)
    if source.is_text:
        sides = (found.rows.unformatted(), found.columns.unformatted())
    if source.labels:
        sides = (_among(source.labels[0], found.rows), _among(source.labels[1], found.columns))
    labels = source.labels or tuple(
        pd.Index(side.ids, name=name) for side, name in zip(sides, source.names, strict=True)
    )
    by_rows = len(labels[0]) >= len(labels[1])
    long, short = sides if by_rows else sides[::-1]
    packing = Packing(len(short.ids), found.value_type, found.time_range)
    edges = partition_edges(long.counts)
    sizes = np.add.reduceat(long.counts, edges[:-1])

    dealt = engine.shelf((4 + packing.itemsize) * int(sizes.sum()))
    shared = (by_rows, long.ids, short.ids, edges, packing, dealt)
    peak_bytes = _TASK_BYTES * max(batch.values.shape[0] for batch in found.batches)
    deals = [(batch, *shared) for batch in found.batches]
    piles = list(engine.map(_deal, deals, label="regrouping ratings", peak_bytes=peak_bytes))
    del parsed, found, tasks, deals  # Frees the first copy before the last is made.

    if duplicates == "mean":
        packing = Packing(packing.n_short, np.dtype(np.float64), packing.time_range)
    with ExitStack() as stack:
        group = stack.enter_context(output.open()) if output else None
        destination = Destination.create(engine, packing, sizes, group)
        sorts = [
            (_runs(piles, k), range(*edges[k : k + 2]), packing, duplicates, destination.writer(k))
            for k in range(len(sizes))
        ]
        peak_bytes = 2 * _TASK_BYTES * int(sizes.max()) + 16 * packing.n_short
        try:
            written = engine.reduce(
                _sort, sorts, operator.add, label="sorting ratings", peak_bytes=peak_bytes
            )
            contents = destination.collect(engine, labels, written)
        except _RepeatedPairError as error:
            row, column = error.args if by_rows else error.args[::-1]
            raise ValueError(
                f"Row {labels[0][[row]].item()!r} and column {labels[1][[column]].item()!r} have "
                f"more than one rating in {source.description}. Pass duplicates='last', 'first' "
                "or 'mean' to say which counts."
            ) from None
    if output:
        return Ratings.open(output.location, output.storage_options, source.locations)
    return Ratings.from_contents(contents, source.locations)


def partition_edges(counts: np.ndarray) -> np.ndarray:
    """Cut lines with these counts into runs of nearly equal cost. No run is without ratings."""
    ends = np.cumsum(counts, dtype=np.int64)
    n_partitions = -(-int(ends[-1]) // PARTITION_SIZE)
    shares = np.arange(1, n_partitions) * (ends[-1] // n_partitions)
    cuts = np.searchsorted(ends, shares) + 1
    return np.unique([0, *cuts[ends[cuts - 1] < ends[-1]], len(counts)])


def _among(labels: pd.Index, found: Counts) -> Counts:
    ids = labels.to_numpy()
    counts = np.zeros(len(ids), np.int64)
    counts[np.searchsorted(ids, found.ids)] = found.counts
    return Counts(ids, counts)


def _deal(
    batch: KeptBatch,
    by_rows: bool,
    long_ids: np.ndarray,
    short_ids: np.ndarray,
    edges: np.ndarray,
    packing: Packing,
    shelf: Shelf,
) -> tuple[Kept, np.ndarray]:
    """Shelve a batch as records in the order of their partitions, and say where each begins."""
    long, short = (batch.rows, batch.columns) if by_rows else (batch.columns, batch.rows)
    fields = {
        "lines": long.positions(long_ids),
        "indices": short.positions(short_ids),
        "values": load(batch.values),
    }
    if packing.time_range is not None:
        times = load(batch.ticks).astype(batch.time_type).astype(packing.time_range.dtype)
        fields["times"] = times.astype(packing.types["times"])
    # Narrow integers are sorted in linear time.
    numbers = np.arange(len(edges) - 1, dtype=np.min_scalar_type(len(edges)))
    homes = np.repeat(numbers, np.diff(edges)).take(fields["lines"])
    order = _AS_THEY_ARE if _in_order(homes) else np.argsort(homes, kind="stable")
    records = np.empty(len(homes), [("lines", np.int32), *packing.types.items()])
    for name, field in fields.items():
        records[name] = field[order]
    return shelf.put(records), np.append(np.searchsorted(homes[order], numbers), len(homes))


def _runs(piles: list[tuple[Kept, np.ndarray]], k: int) -> list[Kept]:
    return [records[cuts[k] : cuts[k + 1]] for records, cuts in piles if cuts[k] < cuts[k + 1]]


def _sort(
    runs: list[Kept],
    lines: range,
    packing: Packing,
    duplicates: Duplicates,
    write: Callable[[Partition], Written],
) -> Written:
    loaded = [load(run) for run in runs]
    fields: dict[str, Any] = {
        name: np.concatenate([run[name] for run in loaded]) for name in loaded[0].dtype.names
    }
    keys = np.subtract(fields.pop("lines"), lines.start, dtype=np.int64)
    keys *= packing.n_short
    keys += fields["indices"]
    order, ordered = _sorted(keys)
    if (repeated := ordered[1:] == ordered[:-1]).any():
        if duplicates == "error":
            line, index = divmod(int(ordered[repeated.argmax()]), packing.n_short)
            raise _RepeatedPairError(lines[line], index)
        order = _settle(keys, fields, np.flatnonzero(np.append(True, ~repeated)), duplicates)
        ordered = keys[order]
    indptr = np.searchsorted(ordered, np.arange(len(lines) + 1) * packing.n_short)
    return write(Partition(indptr, **{name: field[order] for name, field in fields.items()}))


def _in_order(keys: np.ndarray) -> bool:
    return bool((keys[:-1] <= keys[1:]).all())


def _sorted(keys: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
    """The order that sorts the keys, and the keys in that order."""
    if _in_order(keys):
        return _AS_THEY_ARE, keys
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = np.argsort(keys)
        return order, keys[order]
    # Where each key has room to carry its position, sorting is three times as fast as `argsort`.
    tagged = keys << bits
    tagged |= np.arange(len(keys), dtype=np.int32)
    tagged.sort()
    return tagged & (2**bits - 1), np.right_shift(tagged, bits, out=tagged)


def _settle(
    keys: np.ndarray, fields: dict[str, np.ndarray], starts: np.ndarray, duplicates: Duplicates
) -> np.ndarray:
    """Choose one record of each pair. For the mean, the last is chosen and given that value."""
    order = np.lexsort([fields["times"], keys] if "times" in fields else [keys])
    ends = np.append(starts[1:], len(keys))
    chosen = order[starts if duplicates == "first" else ends - 1]
    if duplicates == "mean":
        values = fields["values"] = fields["values"].astype(np.float64)
        values[chosen] = np.add.reduceat(values[order], starts) / (ends - starts)
    return chosen

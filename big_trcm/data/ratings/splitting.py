"""Rules that choose the ratings to hold out. Each sees one partition at a time."""

import functools
import math
import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from big_trcm.data.ratings.partition import Partition

#: Given a partition and the row and column of each of its ratings, says which are held out.
Rule: TypeAlias = Callable[[Partition, np.ndarray, np.ndarray], np.ndarray]
#: Runs a kernel with those arguments on every partition, and combines the results.
Reduce: TypeAlias = Callable[[Callable[..., Any], Callable[[Any, Any], Any]], Any]

_BINS = 2**16


def check_share(share: float) -> None:
    if not (isinstance(share, Real) and 0 < share < 1):
        raise ValueError(f"share={share!r} must be a number between 0 and 1, such as 0.1.")


def pair_draws(rows: np.ndarray, columns: np.ndarray, seed: int) -> np.ndarray:
    """A uniform number in [0, 1) for each pair of positions, by the SplitMix64 generator."""
    state = (rows.astype(np.uint64) << np.uint64(32)) | columns.astype(np.uint64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state += np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return (state >> np.uint64(11)) * 2.0**-53


def at_random(
    share: float, seed: int, _: Partition, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    return pair_draws(rows, columns, seed) < share


def from_time(at: Any, time_range: np.ndarray) -> Rule:
    """Hold out the ratings from ``at`` on, which must leave some on either side."""
    dated, start = time_range.dtype.kind == "M", at
    if not isinstance(at, Real):
        stamp = pd.to_datetime(at, utc=True, format="ISO8601", errors="coerce").tz_localize(None)
        if pd.isna(stamp):
            raise ValueError(f"at={at!r} is not a date. Put the year first: '2005-09-01'.")
        start = stamp.to_datetime64() if dated else stamp.timestamp()
    elif dated:
        raise TypeError(f"at={at!r} is a number, but the times are dates. Give one: '2005-09-01'.")
    if not time_range[0] < start <= time_range[1]:
        raise ValueError(
            f"A split at {at} leaves one part empty, as the times run from {time_range[0]} to "
            f"{time_range[1]}. Choose a time after the first and no later than the last."
        )
    return functools.partial(_from_time, start)


def _from_time(start: Any, partition: Partition, *_: np.ndarray) -> np.ndarray:
    return partition.times >= start


def start_of_share(reduce: Reduce, time_range: np.ndarray, n_ratings: int, share: float) -> Any:
    """The earliest time in the latest ``share``, found by narrowing a histogram on to it."""
    check_share(share)
    n_earlier = n_ratings - math.ceil(share * n_ratings)
    low, high = _ordinals(time_range).tolist()
    while low < high:
        step = (high - low) // _BINS + 1
        counts = reduce(functools.partial(_histogram, low, high, step), operator.add)
        chosen = int(np.searchsorted(np.cumsum(counts), n_earlier, side="right"))
        n_earlier -= int(counts[:chosen].sum())
        low, high = low + chosen * step, min(high, low + (chosen + 1) * step - 1)
    # Flipping the bits of negative floats is its own inverse.
    return _ordinals(np.array([low]).view(time_range.dtype)).view(time_range.dtype)[0]


def _ordinals(times: Any) -> np.ndarray:
    """Integers in the same order as the times."""
    bits = times.view(np.int64)
    return np.where(bits < 0, bits ^ (2**63 - 1), bits) if times.dtype.kind == "f" else bits


def _histogram(low: int, high: int, step: int, partition: Partition, *_: np.ndarray) -> np.ndarray:
    ordinals = _ordinals(partition.times)
    offsets = (ordinals[(low <= ordinals) & (ordinals <= high)] - low).view(np.uint64)
    return np.bincount((offsets // step).astype(np.intp), minlength=_BINS)


def last_of_rows(reduce: Reduce, row_counts: np.ndarray, last: int) -> Rule:
    """Hold out each row's latest ratings, leaving it one at least. Ties are broken by lot."""
    if not (isinstance(last, int | Integral) and last > 0):
        raise ValueError(f"last={last!r} must be a positive integer.")
    latest = reduce(functools.partial(_latest_in, last + 1), functools.partial(_latest, last + 1))
    # The earliest of a row's `last + 1` latest is the last that it keeps.
    rows, firsts = np.unique(latest["row"], return_index=True)
    bars = np.zeros(len(row_counts), latest.dtype)
    bars[rows] = latest[firsts]
    return functools.partial(_after, bars)


def _ranked(partition: Partition, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    ranked = np.empty(len(rows), [("row", "i4"), ("time", "i8"), ("lot", "f8")])
    ranked["row"], ranked["time"] = rows, _ordinals(partition.times)
    ranked["lot"] = pair_draws(rows, columns, seed=0)
    return ranked


def _latest_in(
    count: int, partition: Partition, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    return _latest(count, _ranked(partition, rows, columns))


def _latest(count: int, *parts: np.ndarray) -> np.ndarray:
    ranked = np.concatenate(parts)
    ranked = ranked[np.lexsort([ranked["lot"], ranked["time"], ranked["row"]])]
    wanted = np.ones(len(ranked), bool)
    wanted[:-count] = ranked["row"][:-count] != ranked["row"][count:]
    return ranked[wanted]


def _after(
    bars: np.ndarray, partition: Partition, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    own, bar = _ranked(partition, rows, columns), bars[rows]
    return np.where(own["time"] == bar["time"], own["lot"] > bar["lot"], own["time"] > bar["time"])

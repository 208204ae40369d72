"""Rules that choose the ratings to hold out. Each sees one partition at a time."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from big_trcm.data.ratings.partition import Partition

#: Given a partition and the row and column of each of its ratings, says which are held out.
Rule: TypeAlias = Callable[[Partition, np.ndarray, np.ndarray], np.ndarray]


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

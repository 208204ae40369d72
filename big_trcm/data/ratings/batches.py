"""What every source of ratings is reduced to: batches, each of which one task can load."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from big_trcm.engine.handles import Handle

#: The ratings in a batch, where a source can choose.
BATCH_SIZE = 2**21


@dataclass(frozen=True, eq=False)
class Ids:
    """Rating ``k`` has the id ``distinct[codes[k]]``: an integer, or a string as an object."""

    codes: np.ndarray
    distinct: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray) -> "Ids":
        """Encode int64 ids. Where they lie close together, a table is faster than hashing."""
        if not len(ids) or ids.min() < 0 or ids.max() > 8 * len(ids):
            return cls(*pd.factorize(ids))
        present = np.zeros(ids.max() + 1, bool)
        present[ids] = True
        return cls((np.cumsum(present) - 1).take(ids), np.flatnonzero(present))


@dataclass(frozen=True, eq=False)
class Batch:
    """Ratings in the order of their source. Values are finite, and no id or time is missing."""

    rows: Ids
    columns: Ids
    values: np.ndarray
    times: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Source:
    """Handles that each load a `Batch`, or an iterator of them.

    Attributes
    ----------
    description : str
        What to call the source in a message.
    n_ratings : int or None
        An estimate for planning, if there is one.
    peak_bytes : int
        What a task needs in order to load a batch.
    names : pair
        What the source calls its row ids and its column ids.
    labels : pair of Index, optional
        All ids in increasing order, where some may have no rating.
    locations : tuple of str
        The files read, which no output may replace.
    is_text : bool
        Whether the ids had no type of their own.
    """

    handles: Sequence[Handle]
    description: str
    n_ratings: int | None
    peak_bytes: int
    names: tuple = (None, None)
    labels: tuple[pd.Index, pd.Index] | None = None
    locations: tuple[str, ...] = ()
    is_text: bool = False

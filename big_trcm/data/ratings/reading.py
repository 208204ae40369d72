"""`read_ratings`."""

from typing import Any

import pandas as pd

from big_trcm.data.ratings.batches import Batch, Ids, Source
from big_trcm.data.ratings.building import Duplicates, build
from big_trcm.data.ratings.store import Ratings
from big_trcm.engine.passes import Engine
from big_trcm.storage.output import Output


def read_ratings(
    source: pd.DataFrame,
    *,
    row: Any = "row",
    column: Any = "column",
    value: Any = "value",
    time: Any = None,
    duplicates: Duplicates = "error",
    store: Any = None,
    memory: int | str | None = None,
    scratch: Any = None,
    progress: bool | None = None,
) -> Ratings:
    """Read ratings from a table with one in each line."""
    ids = (Ids.of(source[name].to_numpy()) for name in (row, column))
    times = None if time is None else source[time].to_numpy()
    batch: Any = Batch(next(ids), next(ids), source[value].to_numpy(), times)
    batches = Source([batch], "the DataFrame", len(source), 64 * len(source), (row, column))
    with Engine(memory, scratch, progress) as engine:
        return build(engine, batches, duplicates, Output(store) if store else None)

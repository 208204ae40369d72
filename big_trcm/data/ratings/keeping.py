"""Where partitions are kept: on a shelf, or as the chunks of a Zarr store."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import zarr

from big_trcm.data.loading import Loader
from big_trcm.data.ratings.partition import Packing, Partition
from big_trcm.data.saving import Saver
from big_trcm.engine.handles import Deferred, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.engine.writing import check_target
from big_trcm.storage import locations
from big_trcm.storage.arrays import create_array
from big_trcm.storage.locations import StorageOptions
from big_trcm.storage.record import read_record, read_verified, record_content


@dataclass(frozen=True, eq=False)
class Written:
    """What tasks report of consecutive partitions that they kept."""

    fields: list[dict[str, Any]]
    line_counts: list[np.ndarray]
    short_counts: np.ndarray

    def __add__(self, other: "Written") -> "Written":
        return Written(
            self.fields + other.fields,
            self.line_counts + other.line_counts,
            self.short_counts + other.short_counts,
        )


@dataclass(frozen=True, eq=False)
class Contents:
    """Kept ratings. Partition ``k`` has the lines ``edges[k]:edges[k + 1]``, and ``fields[k]``
    holds handles to its packed arrays."""

    labels: tuple[pd.Index, ...]
    counts: tuple[np.ndarray, ...]
    edges: np.ndarray
    packing: Packing
    fields: list[dict[str, Any]]
    shelf: Shelf | None = None


@dataclass(frozen=True, eq=False)
class Destination:
    """A shelf, or a group with an array for each field and a row of it for each partition."""

    packing: Packing
    place: Shelf | dict[str, zarr.Array]
    group: zarr.Group | None = None

    @classmethod
    def create(
        cls, engine: Engine, packing: Packing, sizes: np.ndarray, group: zarr.Group | None = None
    ) -> "Destination":
        """Make room for partitions with at most these numbers of ratings."""
        if group is None:
            return cls(packing, engine.shelf(packing.itemsize * int(sizes.sum())))
        shape, dims = (len(sizes), max(1, int(sizes.max()))), ["partition", "entry"]
        arrays = {
            name: create_array(group, name, shape, dtype, chunks=(1, shape[1]), dims=dims)
            for name, dtype in packing.types.items()
        }
        check_target(engine, arrays["values"])
        return cls(packing, arrays, group)

    def writer(self, k: int) -> Callable[[Partition], Written]:
        """What a task calls to keep partition ``k``."""
        return functools.partial(_write, self.packing, self.place, k)

    def collect(self, engine: Engine, labels: tuple[pd.Index, ...], written: Written) -> Contents:
        """Gather what was kept, and describe it in the group if there is one."""
        counts = (np.concatenate(written.line_counts), written.short_counts)
        contents = Contents(
            labels,
            counts if len(labels[0]) >= len(labels[1]) else counts[::-1],
            np.cumsum([0, *map(len, written.line_counts)]),
            self.packing,
            written.fields,
            self.place if isinstance(self.place, Shelf) else None,
        )
        if self.group is not None:
            _describe(engine, self.group, contents)
        return contents


def _write(
    packing: Packing, place: Shelf | dict[str, zarr.Array], k: int, partition: Partition
) -> Written:
    fields = {}
    for name, values in packing.pack(partition).items():
        if isinstance(place, Shelf):
            fields[name] = place.put(values)
        else:
            place[name][k] = np.pad(values, (0, place[name].shape[1] - len(values)))
    short_counts = np.bincount(partition.indices, minlength=packing.n_short)
    return Written([fields], [np.diff(partition.indptr)], short_counts)


def _describe(engine: Engine, group: zarr.Group, contents: Contents) -> None:
    header = {
        "row_labels": contents.labels[0],
        "column_labels": contents.labels[1],
        "row_counts": contents.counts[0],
        "column_counts": contents.counts[1],
        "edges": contents.edges,
        "time_range": contents.packing.time_range,
    }
    description = Saver(engine, group).save(header, "")
    record_content(group, description | {"class": "Ratings", "main": None})


def holds_ratings(location: str, storage_options: StorageOptions) -> bool:
    """Tell whether a resolved location has a store of ratings. An unfinished one is an error."""
    if not locations.holds_zarr(location, storage_options):
        return False
    node = zarr.open(locations.open_store(location, storage_options), mode="r")
    record = read_record(node) if isinstance(node, zarr.Group) else None
    return (record or {}).get("content", {}).get("class") == "Ratings"


def open_contents(location: str, storage_options: StorageOptions) -> Contents:
    """Read the labels and counts of a store of ratings."""
    group = zarr.open_group(locations.open_store(location, storage_options), mode="r")
    header = Loader(group).load((read_record(group) or {})["content"])
    labels = (header["row_labels"], header["column_labels"])
    counts = (header["row_counts"], header["column_counts"])
    arrays: dict[str, Any] = dict(group.arrays())
    packing = Packing(min(map(len, labels)), arrays["values"].dtype, header["time_range"])
    sizes = np.add.reduceat(max(counts, key=len), header["edges"][:-1])
    fields = [
        {name: Deferred(read_verified, (arrays[name], (k, slice(size)))) for name in packing.types}
        for k, size in enumerate(sizes.tolist())
    ]
    return Contents(labels, counts, header["edges"], packing, fields)

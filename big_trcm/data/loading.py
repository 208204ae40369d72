"""Restoring values from the description that `big_trcm.data.saving` wrote."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd
import scipy.sparse
import xarray as xr
import zarr

from big_trcm.data import dtypes
from big_trcm.data.labelled import coordinates_of, frame_dims
from big_trcm.data.lazy import chunked
from big_trcm.data.literals import from_json
from big_trcm.data.saving import Description
from big_trcm.data.zarr_variables import lazy_variable
from big_trcm.storage.record import DamagedStoreError, describe, read_verified


class Loader:
    """Reads values from a finished group. ``types`` are the only classes that it will build."""

    def __init__(self, group: zarr.Group, types: Iterable[type] = ()) -> None:
        self._group = group
        self._types = {cls.__name__: cls for cls in types}

    def load(self, description: Any) -> Any:
        """Restore a value. Arrays that were lazy are lazy again; the others are read."""
        match description:
            case {"type": "array", "values": values}:
                return self._read(values)
            case {"type": "DataArray"}:
                return self._dataarray(description)
            case {"type": "DataFrame"}:
                return self._dataframe(description)
            case {"type": "Index", "labels": labels}:
                return self._index(labels)
            case {"type": kind, "fields": fields}:
                loaded = {key: self.load(field) for key, field in fields.items()}
                return self._container(kind, description, loaded)
        return from_json(description)

    def lazy_dataarray(self, path: str, description: Description) -> xr.DataArray:
        """Restore what `find_array` found as a ``DataArray`` backed by Dask."""
        values = description["values"] | {"lazy": "recipe" not in description["values"]}
        if description["type"] == "DataArray":
            return self._dataarray(description | {"values": values})
        if description["type"] == "array":
            return xr.DataArray(self._read(values), name=path)
        indexes = [self._index(labels) for labels in description["labels"]]
        dims = frame_dims(indexes)
        coords = coordinates_of(dict(zip(dims, indexes, strict=True)))
        return xr.DataArray(self._read(values), coords, dims, name=path)

    def _container(self, kind: str, description: Description, fields: dict[str, Any]) -> Any:
        if kind == "dict":
            return fields
        if kind in ("tuple", "list"):
            items = [fields[str(position)] for position in range(len(fields))]
            return tuple(items) if kind == "tuple" else items
        if kind == "csr":
            parts = (fields["data"], fields["indices"], fields["indptr"])
            matrix = scipy.sparse.csr_array(parts, shape=tuple(description["shape"]))
            matrix.check_format()  # compiled code trusts these indices
            return matrix
        if (name := description["class"]) not in self._types:
            raise ValueError(
                f"{describe(self._group)} holds a {name!r}, which this release of big_trcm does "
                "not know. Upgrade big_trcm, or read the arrays with xarray."
            )
        return self._types[name](**fields)

    def _dataarray(self, description: Description) -> xr.DataArray:
        dims = from_json(description["dims"])
        labels = dict(zip(dims, description["labels"], strict=True))
        coords = coordinates_of({dim: each and self._index(each) for dim, each in labels.items()})
        array = xr.DataArray(self._variable(dims, description["values"]), coords)
        array.name = from_json(description["name"])
        for each in filter(None, labels.values()):
            levels = each.get("levels") or [each["values"]]
            for name, level in zip(from_json(each["names"]), levels, strict=True):
                array.coords[name].attrs.update(from_json(level.get("attrs", [])))
        for coord in description["coords"]:
            variable = self._variable(from_json(coord["dims"]), coord["values"])
            array.coords[from_json(coord["name"])] = variable
        return array

    def _dataframe(self, description: Description) -> pd.DataFrame:
        index, columns = map(self._index, description["labels"])
        if "values" in description:
            return pd.DataFrame(self._read(description["values"]), index, columns, copy=False)
        # By position, since labels may repeat; with the dtype, or pandas would infer another.
        arrays = map(self._read, description["columns"])
        series = {i: pd.Series(values, dtype=values.dtype) for i, values in enumerate(arrays)}
        frame = pd.DataFrame(series, index=pd.RangeIndex(len(index)))
        frame.index, frame.columns = index, columns
        return frame

    def _index(self, labels: Description) -> pd.Index:
        names = from_json(labels["names"])
        if "range" in labels:
            return pd.RangeIndex(*labels["range"], name=names[0])
        if "levels" in labels:
            return pd.MultiIndex.from_arrays(list(map(self._level, labels["levels"])), names=names)
        index = self._level(labels["values"])
        index.name = names[0]
        if labels.get("frequency"):
            with suppress(ValueError):  # a custom calendar has no name to be restored from
                index.freq = labels["frequency"]
        return index

    def _level(self, description: Description) -> pd.Index:
        values = self._read(description)
        return pd.Index(values, dtype=values.dtype, tupleize_cols=False)

    def _variable(self, dims: list[Hashable], description: Description) -> xr.Variable:
        return xr.Variable(dims, self._read(description), from_json(description.get("attrs")))

    def _read(self, description: Description) -> Any:
        array = self._group.get(description["array"])
        if not isinstance(array, zarr.Array):
            raise DamagedStoreError(
                f"{describe(self._group)} has lost its array {description['array']!r}. "
                "Restore it from a copy, or write it again."
            )
        if description.get("lazy"):
            return chunked(lazy_variable(array, verify=True)).data
        return dtypes.decode(read_verified(array, ...), description.get("recipe", {}))


def find_array(
    record: Mapping[str, Any], variable: Hashable | None, where: str
) -> tuple[str, Description] | None:
    """Find the requested or else the obvious array of a store, by its completion record.

    Return its path and description, or None if the record does not describe it.
    """
    if "content" not in record:
        return None
    arrays = dict(_dense_arrays(record["content"], ""))
    if variable is None:
        variable = record["content"].get("main")
    if variable is None:
        fields = [path for path in arrays if "." not in path]
        if len(fields) != 1:
            raise ValueError(
                f"{where} is a saved {record['content']['class']}. Load it with `big_trcm.load`, "
                f"or choose one of its arrays with `variable`: {', '.join(map(repr, arrays))}."
            )
        return fields[0], arrays[fields[0]]
    if variable in arrays:
        return str(variable), arrays[variable]
    for path, description in arrays.items():
        if variable in (description["values"]["array"], from_json(description.get("name"))):
            return path, description
    return None


def _dense_arrays(description: Any, path: str) -> Iterator[tuple[Any, Description]]:
    if not isinstance(description, dict) or description["type"] == "csr":
        return
    if "values" in description:
        yield path, description
    for key, field in description.get("fields", {}).items():
        yield from _dense_arrays(field, f"{path}.{key}" if path else key)

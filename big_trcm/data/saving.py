"""Writing values as the arrays of one flat group, with a description that can restore them.

The group is an ordinary dataset to xarray. `big_trcm.data.loading` reads the description.
"""

import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
import zarr

from big_trcm.data import dtypes
from big_trcm.data.conventions import PACKING, decode_labels
from big_trcm.data.labelled import axis_index, frame_dims
from big_trcm.data.literals import readable, to_json
from big_trcm.engine.passes import Engine
from big_trcm.engine.writing import write_array
from big_trcm.storage.arrays import create_array
from big_trcm.storage.chunks import bounded_chunks

Description: TypeAlias = dict[str, Any]

# xarray would act on these, and the values that we write need nothing done to them.
_INSTRUCTIONS = PACKING | {"coordinates", "dtype", "_Encoding", "_ARRAY_DIMENSIONS"}
_UNSAFE_IN_NAME = re.compile(r'[/\\:*?"<>|#%\[\]\x00-\x1f\ud800-\udfff]|^\.|^_(?=_)')
_SCALARS = (type(None), bool, int, float, str, np.bool_, np.integer, np.floating)


@dataclasses.dataclass(frozen=True, eq=False)
class _Axis:
    """A dimension of the group. Arrays share it when its name, length and labels all agree."""

    name: str
    labels: Description | None
    index: pd.Index | None
    key: tuple

    @property
    def levels(self) -> list[str]:
        return [level["array"] for level in (self.labels or {}).get("levels", ())]


class Saver:
    """Writes values to the group that `Output.open` yields.

    Attributes
    ----------
    settings : dict
        The scalars met so far by their paths, to be shown as attributes of the group.
    """

    def __init__(self, engine: Engine, group: zarr.Group) -> None:
        self.settings: dict[str, Any] = {}
        self._engine, self._group = engine, group
        self._axes: list[_Axis] = []
        self._coords: list[tuple[Hashable, xr.Variable, Description]] = []
        self._names = {"zarr.json"}
        for name, node in group.members():
            dims = getattr(node.metadata, "dimension_names", None) or ()
            self._names.update(str(each).casefold() for each in (name, *dims))

    def save(self, value: Any, path: str) -> Any:
        """Write a value, naming its arrays after ``path``, and return its description."""
        if isinstance(value, _SCALARS):
            self.settings[path] = readable(value)
            return to_json(value)
        if isinstance(value, xr.DataArray):
            return self._dataarray(value, path)
        if isinstance(value, pd.DataFrame):
            return self._dataframe(value, path)
        if isinstance(value, pd.Index):
            return {"type": "Index", "labels": self._axis(path, len(value), value).labels}
        if isinstance(value, np.ndarray | da.Array):
            return {"type": "array", "values": self._write(self._claim(path), value)}
        if isinstance(value, zarr.Array) and value.store == self._group.store:
            return {"type": "array", "values": {"array": value.path, "lazy": True}}
        if scipy.sparse.issparse(value):
            matrix = value.tocsr()
            parts = {name: getattr(matrix, name) for name in ("data", "indices", "indptr")}
            shape = to_json(list(value.shape))
            return {"type": "csr", "shape": shape, "fields": self._fields(parts, path)}
        if dataclasses.is_dataclass(value):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
            name = type(value).__name__
            return {"type": "dataclass", "class": name, "fields": self._fields(fields, path)}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"type": "dict", "fields": self._fields(value, path)}
        if isinstance(value, tuple | list):
            items = {str(position): item for position, item in enumerate(value)}
            kind = "tuple" if isinstance(value, tuple) else "list"
            return {"type": kind, "fields": self._fields(items, path)}
        raise TypeError(f"Cannot save {path}, which is of type {type(value).__name__}.")

    def _fields(self, fields: Mapping[str, Any], path: str) -> Description:
        prefix = f"{path}." if path else ""
        return {key: self.save(value, prefix + key) for key, value in fields.items()}

    def _dataarray(self, array: xr.DataArray, path: str) -> Description:
        attrs = {name: coord.attrs for name, coord in array.coords.items()}
        axes = {
            dim: self._axis(dim, length, axis_index(array, dim), attrs)
            for dim, length in array.sizes.items()
        }
        indexed = {
            name
            for dim, axis in axes.items()
            if axis.index is not None
            for name in (dim, *axis.index.names)
        }
        name = self._claim(path)
        coords = [
            {
                "name": to_json(key),
                "dims": to_json(list(coord.dims)),
                "values": self._coordinate(key, coord.variable, [axes[d].name for d in coord.dims]),
            }
            for key, coord in array.coords.items()
            if key not in indexed
        ]
        auxiliary = [coord["values"]["array"] for coord in coords]
        return {
            "type": "DataArray",
            "name": to_json(array.name),
            "dims": to_json(list(array.dims)),
            "labels": [axis.labels for axis in axes.values()],
            "coords": coords,
            "values": self._on_axes(name, array.data, list(axes.values()), array.attrs, auxiliary),
        }

    def _dataframe(self, frame: pd.DataFrame, path: str) -> Description:
        rows, columns = (
            self._axis(dim, len(index), index)
            for dim, index in zip(frame_dims(frame.axes), frame.axes, strict=True)
        )
        description = {"type": "DataFrame", "labels": [rows.labels, columns.labels]}
        kinds = set(frame.dtypes)
        if len(kinds) == 1 and all(isinstance(k, np.dtype) and k.kind in "biuf" for k in kinds):
            values = self._on_axes(self._claim(path), frame.to_numpy(), [rows, columns])
            return description | {"values": values}
        series = [
            self._on_axes(self._claim(f"{path}.{label}"), column.array, [rows])
            for label, column in frame.items()
        ]
        return description | {"columns": series}

    def _axis(
        self,
        dim: Hashable,
        length: int,
        index: pd.Index | None,
        attrs: Mapping[Hashable, Mapping] | None = None,
    ) -> _Axis:
        attrs = attrs or {}
        names = [] if index is None else index.names
        key = (dim, length, type(index), [to_json(attrs.get(name, {})) for name in names])
        for axis in self._axes:
            if axis.key == key and (index is None or index.identical(axis.index)):
                return axis
        name = self._claim(dim)
        labels = None if index is None else self._labels(index, name, attrs)
        self._axes.append(_Axis(name, labels, index, key))
        return self._axes[-1]

    def _labels(self, index: pd.Index, dim: str, attrs: Mapping[Hashable, Mapping]) -> Description:
        description: Description = {"names": to_json(list(index.names))}
        if isinstance(index, pd.MultiIndex):
            by_position = index.set_names(range(index.nlevels))  # names may be integers too
            description["levels"] = [
                self._write(
                    self._claim(f"{dim}_level_{level}" if name is None else name, spaces=False),
                    by_position.get_level_values(level).array,
                    [dim],
                    attrs.get(name),
                )
                for level, name in enumerate(index.names)
            ]
            return description
        if isinstance(index, pd.RangeIndex):
            description["range"] = [index.start, index.stop, index.step]
        if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
            description["frequency"] = index.freqstr
        return description | {"values": self._write(dim, index.array, [dim], attrs.get(index.name))}

    def _coordinate(self, key: Hashable, variable: xr.Variable, dims: list[str]) -> Description:
        stored = xr.Variable(dims, variable.data, variable.attrs)
        for other_key, other, description in self._coords:
            if key == other_key and stored.identical(other):
                return description
        description = self._write(self._claim(key, spaces=False), stored.data, dims, stored.attrs)
        self._coords.append((key, stored, description))
        return description

    def _on_axes(
        self,
        name: str,
        values: Any,
        axes: list[_Axis],
        attrs: Mapping | None = None,
        auxiliary: Sequence[str] = (),
    ) -> Description:
        coordinates = [*(level for axis in axes for level in axis.levels), *auxiliary]
        return self._write(name, values, [axis.name for axis in axes], attrs, coordinates)

    def _write(
        self,
        name: str,
        values: Any,
        dims: list[str] | None = None,
        attrs: Mapping | None = None,
        coordinates: Sequence[str] = (),
    ) -> Description:
        """Write one array under a name that has been claimed."""
        lazy = isinstance(values, da.Array) and values.dtype.kind in "biufc"
        recipe: dtypes.Recipe = {}
        if not lazy:
            values = values.compute() if isinstance(values, da.Array) else values
            values, recipe = dtypes.encode(values)
        shown = _harmless_attrs(attrs or {}, values) | recipe.get("cf", {})
        if coordinates:
            shown["coordinates"] = " ".join(coordinates)
        target = create_array(
            self._group,
            name,
            values.shape,
            values.dtype,
            chunks=_lazy_chunks(values) if lazy else None,
            dims=dims or [self._claim(f"{name}.dim_{axis}") for axis in range(values.ndim)],
            attrs=shown,
        )
        write_array(self._engine, values, target)
        notes = {"lazy": lazy, "recipe": recipe, "attrs": attrs and to_json(attrs)}
        return {"array": name} | {key: note for key, note in notes.items() if note}

    def _claim(self, wanted: Hashable, *, spaces: bool = True) -> str:
        """Return a name like ``wanted`` that is free, and safe in any file system or URL."""
        stem = _UNSAFE_IN_NAME.sub("_", str(wanted)).strip()
        # CF lists auxiliary coordinates in one string, separated by spaces.
        stem = stem if spaces else re.sub(r"\s", "_", stem)
        stem = stem.encode()[:200].decode(errors="ignore") or "data"
        name, count = stem, 1
        while name.casefold() in self._names:
            count += 1
            name = f"{stem}_{count}"
        self._names.add(name.casefold())
        return name


def _lazy_chunks(values: da.Array) -> tuple[int, ...]:
    """Keep regular chunks, so that each block is computed and written by one task."""
    largest = tuple(map(int, values.chunksize))
    if values.size and values.chunks == da.core.normalize_chunks(largest, values.shape):
        return largest
    return bounded_chunks(values.shape, values.dtype.itemsize)


def _harmless_attrs(attrs: Mapping, values: np.ndarray | da.Array) -> dict[str, Any]:
    """Return attributes as JSON, less any that would make xarray alter or refuse the values."""
    shown = {key: value for key, value in readable(attrs).items() if key not in _INSTRUCTIONS}
    if "since" in str(shown.get("units")):
        ends = values.flat[[0, -1]] if isinstance(values, np.ndarray) and values.size else [0]
        if decode_labels(xr.Variable("end", ends, shown)).dtype.kind not in "MO":
            shown["original_units"] = shown.pop("units")
    return shown

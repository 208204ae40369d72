"""Arrays of any numpy or pandas dtype, in the two that Zarr 3 specifies: numbers and text."""

import json
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from big_trcm.data.literals import from_json, to_json

AnyArray: TypeAlias = np.ndarray | pd.api.extensions.ExtensionArray

#: How to undo an encoding. Its ``"cf"`` entry holds the attributes that tell xarray the same.
Recipe: TypeAlias = dict[str, Any]

_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def encode(values: AnyArray) -> tuple[np.ndarray, Recipe]:
    """Return an array of numbers or text, and the recipe by which `decode` restores ``values``."""
    if not isinstance(values, np.ndarray):
        plain, pandas_recipe = _from_pandas(values)
        stored, recipe = encode(plain)
        return stored, recipe | pandas_recipe
    if values.dtype.kind in "biufc":
        return values, {}
    stored, recipe = _encode_times(values) if values.dtype.kind in "Mm" else _encode_objects(values)
    return stored, recipe | {"dtype": "T" if values.dtype.kind == "T" else values.dtype.str}


def decode(stored: np.ndarray, recipe: Recipe) -> AnyArray:
    """Undo `encode`."""
    values = stored
    match recipe.get("stored_as"):
        case "ticks":
            values = stored.view(recipe["tick"])
        case "cftime":
            numbers = xr.Variable("cell", stored.ravel(), recipe["cf"])
            dates = xr.coders.CFDatetimeCoder(use_cftime=True).decode(numbers)
            values = dates.to_numpy().reshape(stored.shape)
        case "latin-1":
            values = np.asarray(np.strings.encode(stored.astype(object).astype(str), "latin-1"))
        case "text":
            values = stored.astype(object)
        case "json":
            labels = (from_json(json.loads(text)) for text in stored.flat)
            values = np.fromiter(labels, object, stored.size).reshape(stored.shape)
    return _to_pandas(values.astype(recipe.get("dtype", values.dtype), copy=False), recipe)


def _encode_times(values: np.ndarray) -> tuple[np.ndarray, Recipe]:
    unit = np.datetime_data(values.dtype)[0]
    unit = unit if unit in _UNITS else "s"
    tick = f"{values.dtype.type.__name__}[{unit}]"
    if values.dtype.kind == "M":
        cf = {"units": f"{_UNITS[unit]} since 1970-01-01", "calendar": "proleptic_gregorian"}
    else:
        cf = {"units": _UNITS[unit], "dtype": tick}
    return values.astype(tick).view(np.int64), {"stored_as": "ticks", "tick": tick, "cf": cf}


def _encode_objects(values: np.ndarray) -> tuple[np.ndarray, Recipe]:
    if values.dtype.kind == "S":
        return np.asarray(np.strings.decode(values, "latin-1"), "T"), {"stored_as": "latin-1"}
    cells = values.astype(object).ravel()
    if pd.api.types.infer_dtype(cells, skipna=False) in ("string", "empty"):
        with suppress(UnicodeEncodeError):  # lone surrogates, as in some file names
            return cells.astype("T").reshape(values.shape), {"stored_as": "text"}
    if type(cells[0]).__module__.startswith("cftime"):
        numbers = xr.coders.CFDatetimeCoder().encode(xr.Variable("cell", cells))
        recipe = {"stored_as": "cftime", "cf": numbers.attrs}
        return numbers.to_numpy().reshape(values.shape), recipe
    texts = np.array([json.dumps(to_json(cell)) for cell in cells], dtype="T")
    return texts.reshape(values.shape), {"stored_as": "json"}


def _from_pandas(values: Any) -> tuple[np.ndarray, Recipe]:
    dtype = values.dtype
    if isinstance(values, pd.arrays.NumpyExtensionArray) and not isinstance(dtype, pd.StringDtype):
        return values.to_numpy(), {}
    if isinstance(dtype, np.dtype):
        return np.asarray(values), {}
    if isinstance(dtype, pd.CategoricalDtype):
        categories = to_json(dtype.categories.tolist())
        return np.asarray(values), {"categories": categories, "ordered": dtype.ordered}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return np.asarray(values.tz_convert(None)), {"zone": _zone_name(dtype.tz)}
    if isinstance(dtype, pd.PeriodDtype):
        return np.asarray(values.to_timestamp()), {"pandas": str(dtype)}
    # Integers with gaps would become floats, which cannot hold them all.
    exact = dtype.kind == "f" or not values.isna().any()
    return np.asarray(values, dtype=None if exact else object), {"pandas": str(dtype)}


def _to_pandas(values: np.ndarray, recipe: Recipe) -> AnyArray:
    if "categories" in recipe:
        categories = pd.Index(from_json(recipe["categories"]), tupleize_cols=False)
        return pd.Categorical(values, categories, recipe["ordered"])
    if "zone" in recipe:
        return pd.DatetimeIndex(values, tz="UTC").tz_convert(recipe["zone"]).array
    if "pandas" in recipe:
        return pd.Series(values, dtype=values.dtype).astype(recipe["pandas"]).array
    return values


def _zone_name(zone: Any) -> str:
    try:
        pd.DatetimeTZDtype(tz=str(zone))
    except (KeyError, ValueError):  # a zone with no name: the instants are still right in UTC
        return "UTC"
    return str(zone)

"""Small Python values as strict JSON: settings, names, attributes and labels of mixed type."""

import datetime
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

_PARSERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": bytes.fromhex,
    "tuple": lambda items: tuple(map(from_json, items)),
    "dict": lambda pairs: dict(from_json(pairs)),
    "NA": lambda _: pd.NA,
    "timestamp": pd.Timestamp,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": pd.Timedelta,
    "interval": lambda parts: pd.Interval(*from_json(parts)),
}


def to_json(value: Any) -> Any:
    """Encode a value for `from_json`. One of a type not known here becomes its ``str``.

    Examples
    --------
    >>> to_json(("a", np.inf))
    {'type': 'tuple', 'value': ['a', {'type': 'float', 'value': 'inf'}]}
    """
    match value:
        case np.datetime64() | datetime.datetime():
            return _tag("timestamp", pd.Timestamp(value).isoformat())
        case np.timedelta64() | datetime.timedelta():
            return _tag("timedelta", str(pd.Timedelta(value)))
        case np.floating():
            return to_json(float(value))
        case np.bool_() | np.integer() | np.ndarray():
            return to_json(value.tolist())
        case float() if not math.isfinite(value):
            return _tag("float", str(value))
        case None | bool() | int() | float():
            return value
        case list():
            return list(map(to_json, value))
        case tuple():
            return _tag("tuple", list(map(to_json, value)))
        case Mapping():
            return _tag("dict", to_json([list(pair) for pair in value.items()]))
        case bytes():
            return _tag("bytes", value.hex())
        case datetime.date():
            return _tag("date", value.isoformat())
        case datetime.time():
            return _tag("time", value.isoformat())
        case pd.Interval():
            return _tag("interval", to_json([value.left, value.right, value.closed]))
    return _tag("NA", None) if value is pd.NA else str(value)


def from_json(encoded: Any) -> Any:
    """Decode what `to_json` returned."""
    if isinstance(encoded, dict):
        return _PARSERS[encoded["type"]](encoded["value"])
    return list(map(from_json, encoded)) if isinstance(encoded, list) else encoded


def readable(value: Any) -> Any:
    """Return the nearest plain JSON to a value, for other programs to show."""
    if isinstance(value, Mapping):
        return {str(key): readable(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return readable(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(readable, value))
    encoded = to_json(value)
    return str(value) if isinstance(encoded, dict) else encoded


def _tag(kind: str, value: Any) -> dict[str, Any]:
    return {"type": kind, "value": value}

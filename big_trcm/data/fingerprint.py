"""Short descriptions of data and settings, which differ if anything that matters does.

That of the cells is a sum of one hash for each, so it is the same for any chunks and any order.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from big_trcm.data.labelled import Labelled
from big_trcm.data.ratings.partition import Partition
from big_trcm.data.ratings.store import Ratings
from big_trcm.engine.boxes import boxes_of
from big_trcm.engine.passes import Engine
from big_trcm.engine.states import OPERATORS
from big_trcm.linalg.compiled import compiled
from big_trcm.linalg.operators import Covariance

_LABEL = "taking the data's fingerprint"
_LONGEST_SHOWN = 60
_RATING_BYTES = 64


def fingerprint(engine: Engine, x: Labelled | Ratings) -> dict[str, str]:
    """Reads the data once."""
    if isinstance(x, Ratings):
        labels: Any = (x.row_labels, x.column_labels)
        total = _sum_of_ratings(engine, x)
    else:
        labels = (x.dims, x.indexes, _coordinates(x))
        total = _sum_of_cells(engine, x)
    return {
        "the shape": str(tuple(map(int, x.shape))),
        "the type": str(x.dtype),
        "the hash of the labels": _digest(labels),
        "the hash of the values": f"{total % 2**64:016x}",
    }


def describe(setting: Any) -> str:
    """A setting as it would be typed, or its hash. Ways to write the same numbers agree."""
    match setting:
        case np.generic():
            return describe(setting.item())
        case float() if setting.is_integer():
            return repr(int(setting))
        case None | bool() | int() | float() | str():
            return repr(setting)
        case np.ndarray() if setting.ndim <= 1 and setting.size <= _LONGEST_SHOWN:
            return describe(setting.tolist())
        case tuple() | list() | range():
            if len(text := f"[{', '.join(map(describe, setting))}]") <= _LONGEST_SHOWN:
                return text
    return f"a value with the hash {_digest(setting)}"


def _coordinates(x: Labelled) -> dict[str, Any]:
    """Those that can steer a fit. Their attributes tell which is time, and which a latitude.

    One that spans every axis labels no line, and is as large as the data.
    """
    return {
        str(name): (
            each.dtype.kind if name in x.dims else each.variable,
            {key: text for key, text in each.attrs.items() if isinstance(text, str)},
        )
        for name, each in x.coords.items()
        if each.ndim < len(x.dims) and (name not in x.dims or x.kind == "DataArray")
    }


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value):
        digest.update(piece)
    return digest.hexdigest()[:16]


def _pieces(value: Any) -> Iterator[Any]:
    parts: Sequence[Any]
    if isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, Mapping):
        parts = sorted(value.items(), key=lambda item: repr(item[0]))
    elif hasattr(value, "solve") and type(value) not in OPERATORS:
        parts = [_response(value)]
    elif dataclasses.is_dataclass(value):
        parts = [type(value).__name__, *(getattr(value, f.name) for f in dataclasses.fields(value))]
    elif isinstance(value, xr.DataArray):
        parts = [value.variable, dict(value.indexes)]
    elif isinstance(value, xr.Variable):
        parts = [value.dims, value.to_numpy()]
    elif isinstance(value, pd.Series | pd.DataFrame):
        parts = [value.axes, value.to_numpy()]
    elif isinstance(value, pd.Index):
        parts = [pd.util.hash_pandas_object(value).to_numpy()]
    elif scipy.sparse.issparse(value):
        matrix = scipy.sparse.csr_array(value).sorted_indices()
        parts = [matrix.shape, matrix.data, matrix.indices.astype(int), matrix.indptr.astype(int)]
    elif hasattr(value, "__array__") and not np.isscalar(value):
        array = np.asarray(value)
        yield f"{array.shape} {array.dtype}".encode()
        array = pd.util.hash_array(array.astype(object).ravel()) if array.dtype.hasobject else array
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        return
    else:
        yield f"{value!r},".encode()
        return
    yield f"{len(parts)}:".encode()
    for part in parts:
        yield from _pieces(part)


def _response(operator: Covariance) -> str:
    """A user's own operator counts by what it does, to fewer digits than rounding can reach."""
    probe = np.random.default_rng(0).standard_normal((operator.size, 1))
    return f"{np.vdot(probe, operator.solve(probe)):.8e}"


def _sum_of_cells(engine: Engine, x: Labelled) -> int:
    if scipy.sparse.issparse(x.values):
        return int(_digest(x.values), 16)
    offsets = [
        np.arange(length) * math.prod(x.shape[axis + 1 :]) for axis, length in enumerate(x.shape)
    ]
    boxes = boxes_of(engine, x.values)
    sums = boxes.map(engine, _hash_box, x.dtype, along=[offsets], label=_LABEL, cell_bytes=16)
    return sum(total for _, total in sums)


def _sum_of_ratings(engine: Engine, x: Ratings) -> int:
    partitions = x.without_times().partitions
    tasks = [(handle, lines.start, min(x.shape)) for lines, handle in partitions]
    peak_bytes = _RATING_BYTES * int(x.partition_sizes.max())
    return sum(engine.map(_hash_ratings, tasks, label=_LABEL, peak_bytes=peak_bytes))


def _hash_box(box: np.ndarray, offsets: Sequence[np.ndarray], dtype: np.dtype) -> int:
    # The longest axis goes last, so that the others' offsets take little room.
    order = np.argsort(box.shape, kind="stable") if box.shape[-1] < 8 else np.arange(box.ndim)
    *outer, inner = (offsets[axis] for axis in order)
    starts = functools.reduce(np.add.outer, outer).ravel()
    return _hash_cells(box.transpose(order), dtype, starts, inner)


def _hash_ratings(partition: Partition, first: int, width: int) -> int:
    places = (partition.lines() + first) * width + partition.indices
    return _hash_cells(partition.values, np.dtype(float), np.zeros(1, int), places)


def _hash_cells(cells: np.ndarray, dtype: np.dtype, starts: np.ndarray, steps: np.ndarray) -> int:
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN is harmless.
        values = np.ascontiguousarray(cells, dtype).reshape(len(starts), len(steps))
    values.flags.writeable = False  # One compiled version then serves every box.
    return int(_sum_of_hashes(values, starts.astype(np.uint64), steps.astype(np.uint64)))


@compiled
def _sum_of_hashes(values: np.ndarray, starts: np.ndarray, steps: np.ndarray) -> np.uint64:
    """``values[i, j]`` lies at ``starts[i] + steps[j]``. All NaN are alike."""
    total = np.uint64(0)
    for i in range(len(starts)):
        for j in range(len(steps)):
            value = np.float64(values[i, j])
            bits = np.float64(value).view(np.uint64) if value == value else ~np.uint64(0)
            total += _mixed(bits ^ _mixed(starts[i] + steps[j] + np.uint64(1)))
    return total


@compiled
def _mixed(bits: Any) -> Any:
    """The finalizer of SplitMix64. It is one to one, so a changed cell always changes the sum."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))

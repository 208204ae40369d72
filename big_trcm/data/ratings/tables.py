"""Sources whose cells have types: pandas and Dask frames, Parquet files and sparse arrays."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from big_trcm.data.ratings.batches import BATCH_SIZE, Batch, Ids, Source
from big_trcm.data.ratings.cells import CellError, Cells, Spelling
from big_trcm.data.ratings.columns import NOUNS, Columns
from big_trcm.data.ratings.files import File, describe, grouped
from big_trcm.engine.handles import Deferred, defer
from big_trcm.storage.locations import resolve

_TASK_BYTES = 96


def frame_source(frame: Any, columns: Columns, spelling: Spelling) -> Source:
    """A pandas or Dask frame. The named levels of its index count as columns."""
    in_memory = isinstance(frame, pd.DataFrame)
    where = "the DataFrame" if in_memory else "the Dask DataFrame"
    levels = set((frame if in_memory else frame._meta).index.names)
    unstack = None not in levels and levels.isdisjoint(frame.columns)
    header = list((frame[:0] if in_memory else frame._meta).reset_index(drop=not unstack).columns)
    if header == [0, 1, 2]:
        positions = columns.find_unnamed(3, False, where)
    else:
        positions = columns.find(header, where)
    names = (header[positions["row"]], header[positions["column"]])
    rest = (unstack, positions, spelling, where)
    if not in_memory:
        handles = [defer(_frame_batches, part, *rest) for part in frame.to_delayed()]
        return Source(handles, where, None, _TASK_BYTES * BATCH_SIZE, names)
    parts = [frame.iloc[start : start + BATCH_SIZE] for start in _starts(len(frame))]
    handles = [Deferred(_frame_batches, (part, *rest)) for part in parts]
    return Source(handles, where, len(frame), _TASK_BYTES * len(parts[0]), names)


def parquet_source(files: Sequence[File], columns: Columns, spelling: Spelling) -> Source:
    """Parquet files, of which only the wanted columns are read."""
    pieces, sizes, headers = [], [], []
    for file in files:
        with file.open_parquet() as reader:
            header = reader.schema_arrow.names
            wanted = {role: header[k] for role, k in columns.find(header, file.shown).items()}
            headers.append(wanted)
            first = 0
            for group in range(reader.num_row_groups):
                pieces.append((file, group, first, wanted))
                sizes.append(reader.metadata.row_group(group).num_rows)
                first += sizes[-1]
    tasks = grouped(pieces, sizes, BATCH_SIZE) or [[]]
    return Source(
        [Deferred(_parquet_batches, (task, spelling)) for task in tasks],
        describe(files),
        sum(sizes),
        _TASK_BYTES * min(sum(sizes), BATCH_SIZE),
        (headers[0]["row"], headers[0]["column"]),
        locations=tuple(resolve(file.location) for file in files),
    )


def sparse_source(matrix: Any) -> Source:
    """Every stored entry is a rating, and the ids are the positions."""
    if matrix.ndim != 2 or max(matrix.shape) >= 2**31:
        raise ValueError(
            f"The sparse array has shape {matrix.shape}; ratings need two axes, each shorter "
            "than 2**31. Pass its entries as a DataFrame of row, column and value."
        )
    if matrix.format in ("bsr", "dia"):
        raise TypeError(
            f"The {matrix.format} format pads with zeros, which cannot be told from ratings of 0. "
            "Pass a COO, CSR or CSC array that stores the ratings only."
        )
    entries = matrix.tocoo(copy=False)
    parts = [
        tuple(array[start : start + BATCH_SIZE] for array in (*entries.coords, entries.data))
        for start in _starts(entries.nnz)
    ]
    return Source(
        [Deferred(_sparse_batch, part) for part in parts],
        "the sparse array",
        entries.nnz,
        _TASK_BYTES * min(entries.nnz, BATCH_SIZE),
        labels=(pd.RangeIndex(matrix.shape[0]), pd.RangeIndex(matrix.shape[1])),
    )


def _starts(length: int) -> range:
    return range(0, max(length, 1), BATCH_SIZE)


def _sparse_batch(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> Batch:
    try:
        numbers = _numbers(pd.Series(values), "value", Spelling())
    except CellError as error:
        k, problem = error.args
        raise ValueError(f"The sparse array, at ({rows[k]}, {columns[k]}): {problem}.") from None
    return Batch(Ids.of(rows.astype(np.int64)), Ids.of(columns.astype(np.int64)), numbers)


def _frame_batches(
    frame: pd.DataFrame, unstack: bool, positions: dict[str, int], spelling: Spelling, where: str
) -> list[Batch]:
    # A list, since Dask may move the result to another worker, and cannot move a generator.
    batches = []
    for start in range(0, len(frame), BATCH_SIZE):
        part = frame.iloc[start : start + BATCH_SIZE]
        table = part.reset_index() if unstack else part
        series = {role: table.iloc[:, k] for role, k in positions.items()}
        try:
            batches.append(_batch(series, spelling))
        except CellError as error:
            k, problem = error.args
            raise ValueError(f"In {where}, at index {part.index[k]}: {problem}.") from None
    return batches


def _parquet_batches(
    pieces: list[tuple[File, int, int, dict[str, str]]], spelling: Spelling
) -> Iterator[Batch]:
    for file, run in itertools.groupby(pieces, operator.itemgetter(0)):
        _, groups, (first, *_), (wanted, *_) = zip(*run, strict=True)
        with file.open_parquet() as reader:
            for part in reader.iter_batches(BATCH_SIZE, groups, wanted.values(), False):
                series = {
                    role: part[name].to_pandas(date_as_object=False)
                    for role, name in wanted.items()
                }
                try:
                    yield _batch(series, spelling)
                except CellError as error:
                    k, problem = error.args
                    raise ValueError(f"{file.shown}, row {first + k + 1}: {problem}.") from None
                first += part.num_rows


def _batch(series: dict[str, pd.Series], spelling: Spelling) -> Batch:
    for role, cells in series.items():
        if (missing := cells.isna().to_numpy()).any():
            advice = (
                "Pass time=False to leave the times out" if role == "time" else "Drop such rows"
            )
            raise CellError(int(missing.argmax()), f"the {NOUNS[role]} is NaN or missing. {advice}")
    return Batch(
        _ids(series["row"], "row"),
        _ids(series["column"], "column"),
        _numbers(series["value"], "value", spelling),
        _times(series["time"], spelling) if "time" in series else None,
    )


def _ids(series: pd.Series, role: str) -> Ids:
    if series.dtype in (np.int32, np.int64):
        return Ids.of(series.to_numpy(np.int64))
    codes, uniques = series.factorize()
    distinct = np.asarray(uniques)
    kind = pd.api.types.infer_dtype(distinct)
    if kind == "string":
        return Ids(codes, distinct.astype(object))
    if distinct.dtype.kind == "f":
        # A float beyond its run of consecutive integers has already lost digits.
        exact = np.abs(distinct) < 2.0 ** (np.finfo(distinct.dtype).nmant + 1)
        if (exact & (distinct == np.rint(distinct))).all():
            return Ids(codes, distinct.astype(np.int64))
    if kind != "integer":
        raise TypeError(
            f"The {NOUNS[role]}s in the column {series.name!r} are {kind} values; they must be "
            "all strings or all exact integers. Convert them, as with .astype(str)."
        )
    if int(distinct.min()) >= -(2**63) and int(distinct.max()) < 2**63:
        return Ids(codes, distinct.astype(np.int64))
    return Ids(codes, np.array(list(map(int, distinct)), object))


def _numbers(series: pd.Series, role: str, spelling: Spelling) -> np.ndarray:
    if series.dtype.kind in "cmM":
        raise TypeError(
            f"The {NOUNS[role]}s have the type {series.dtype}; they must be real numbers."
        )
    if series.dtype.kind not in "biuf":
        return _as_text(series).numbers(spelling)
    numbers = np.asarray(series, getattr(series.dtype, "numpy_dtype", None))
    if not (finite := np.isfinite(numbers)).all():
        k = int(finite.argmin())
        raise CellError(k, f"the {NOUNS[role]} {numbers[k]} is not finite. Correct or remove it")
    return numbers


def _times(series: pd.Series, spelling: Spelling) -> np.ndarray:
    if series.dtype.kind == "M":
        return pd.DatetimeIndex(pd.to_datetime(series, utc=True)).tz_localize(None).to_numpy()
    if series.dtype.kind in "iuf" and not spelling.time_format:
        return _numbers(series, "time", spelling)
    return _as_text(series).times(spelling)


def _as_text(series: pd.Series) -> Cells:
    codes, uniques = series.factorize()
    texts = Cells.of(pa.array(uniques.astype(str), pa.large_string()))
    return Cells(texts.codes[codes], texts.texts)

"""`read_ratings`: from any source to `Ratings`."""

import os
from collections.abc import Hashable
from typing import Any, get_args

import dask
import pandas as pd
import scipy.sparse

from big_trcm.data.access import checked_output
from big_trcm.data.ratings.batches import Source
from big_trcm.data.ratings.building import Duplicates, build
from big_trcm.data.ratings.cells import Spelling
from big_trcm.data.ratings.columns import Columns
from big_trcm.data.ratings.files import find_files
from big_trcm.data.ratings.keeping import holds_ratings
from big_trcm.data.ratings.store import Ratings
from big_trcm.data.ratings.tables import frame_source, parquet_source, sparse_source
from big_trcm.data.ratings.text import TextOptions, text_source
from big_trcm.engine.passes import Engine
from big_trcm.storage import locations
from big_trcm.storage.locations import Location, StorageOptions


def read_ratings(
    source: Any,
    *,
    row: Hashable = None,
    column: Hashable = None,
    value: Hashable = None,
    time: Hashable = None,
    duplicates: Duplicates = "error",
    separator: str | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
    encoding: str | None = None,
    store: Location | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Ratings:
    """Read ratings, one to a line or entry, into a matrix whose other cells are missing.

    The source is read once, in parallel and in bounded memory. A rating of 0 is a rating.

    Parameters
    ----------
    source : path, glob pattern, list of these, pandas or Dask DataFrame, or sparse array
        Delimited text, also compressed; Parquet; the files or the directory of MovieLens or of
        the Netflix Prize; or a store of ratings.
    row, column, value : name or position, optional
        The columns with the two ids and the rating. Usual names such as ``userId``, ``movieId``
        and ``rating`` are found by default. Ids are strings or integers, and are kept.
    time : name, position or False, optional
        The column with dates or numeric times. A usual name is found by default.
    duplicates : {"error", "first", "last", "mean"}
        What to do about a pair that is rated twice. The order is that of the times, and then
        that of the source.
    separator, decimal, time_format : str, optional
        For text that leaves them in doubt, as in ``";"``, ``","`` and ``"%d/%m/%Y"``.
    encoding : str, optional
        That of text files, such as ``"cp1252"``, if they are not UTF-8, 16 or 32.
    store : path or URL, optional
        Where to keep the ratings, to be opened again by this function or `big_trcm.load`.
        Without it they are in memory, or in scratch for as long as something refers to them.
    overwrite : bool
        Whether to replace a Zarr store that is at ``store``.
    storage_options : mapping, optional
        Passed to the fsspec file system of each URL.
    memory : int or str, optional
        The working budget of each worker.
    scratch : path or URL, optional
        A directory or object store that every worker sees.
    progress : bool, optional
        Whether to show a bar.

    Returns
    -------
    Ratings

    Examples
    --------
    >>> table = pd.DataFrame({"user": ["ann", "bo", "bo"], "film": [7, 7, 3], "stars": [5, 0, 4]})
    >>> ratings = read_ratings(table)
    >>> ratings
    Ratings(2 × 2, 3 ratings)
    >>> ratings.to_frame()
       row  column  value
    0  ann       7    5.0
    1   bo       3    4.0
    2   bo       7    0.0
    """
    _check_options(duplicates, separator, decimal)
    columns = Columns(row, column, value, time)
    if isinstance(source, str | os.PathLike):
        source = _stored(locations.resolve(source), storage_options) or source
    if columns.given and (isinstance(source, Ratings) or scipy.sparse.issparse(source)):
        raise ValueError(
            f"{next(iter(columns.given))}= chooses a column of a table, but the source is already "
            "a matrix. Leave it out."
        )
    if isinstance(source, Ratings):
        source = source.without_times() if time is False else source
        if store is None:
            return source
        source.save(store, overwrite=overwrite, storage_options=storage_options)
        return Ratings.open(locations.resolve(store), storage_options, source.sources)
    options = TextOptions(columns, separator, Spelling(decimal, time_format))
    with Engine(memory, scratch, progress) as engine:
        batches = _source(engine, source, options, encoding, storage_options)
        output = checked_output(store, overwrite, batches.locations, storage_options)
        return build(engine, batches, duplicates, output)


def _check_options(duplicates: str, separator: str | None, decimal: str | None) -> None:
    if duplicates not in get_args(Duplicates):
        raise ValueError(f"duplicates={duplicates!r} must be one of {get_args(Duplicates)}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal={decimal!r} must be '.' or ','.")
    if separator is not None and (not separator or set(separator) & set('"\r\n')):
        raise ValueError(f"separator={separator!r} must be text without a quote or a line end.")


def _stored(location: str, storage_options: StorageOptions) -> Ratings | None:
    if holds_ratings(location, storage_options):
        return Ratings.open(location, storage_options)
    if locations.holds_zarr(location, storage_options):
        raise ValueError(
            f"The Zarr store {locations.shown(location)} holds no ratings. Open it with "
            "`big_trcm.open_array` or `big_trcm.load`."
        )
    return None


def _source(
    engine: Engine,
    source: Any,
    options: TextOptions,
    encoding: str | None,
    storage_options: StorageOptions,
) -> Source:
    if scipy.sparse.issparse(source):
        return sparse_source(source)
    if isinstance(source, pd.DataFrame) or (
        dask.is_dask_collection(source) and hasattr(source, "columns")
    ):
        return frame_source(source, options.columns, options.spelling)
    paths = source if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"Cannot read ratings from this {type(source).__name__}. Give a path, a list of paths, "
            "a DataFrame with a rating in each row, or a scipy sparse array."
        )
    files = find_files(paths, encoding, storage_options)
    if all(file.is_parquet for file in files):
        return parquet_source(files, options.columns, options.spelling)
    if any(file.is_parquet for file in files):
        raise ValueError("Some of the files are Parquet and some are text. Give one kind.")
    return text_source(files, options, engine.plan)

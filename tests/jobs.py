"""The six long jobs at a tiny size, from a store to a store, for tests of what they survive."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import fsspec
import numpy as np
import pandas as pd
import zarr

import big_trcm as bt
from tests.samples import hide, low_rank

SHAPE = (600, 12)


def spread_out(monkeypatch, patch_rows=200):
    """Make small data go the way of large: in several blocks, and through scratch."""
    monkeypatch.setattr("big_trcm.engine.memory._LARGEST_BLOCK", 20_000)
    monkeypatch.setattr("big_trcm.storage.chunks.CHUNK_BYTES", 160_000)
    monkeypatch.setattr("big_trcm.engine.memory.MemoryPlan.room", lambda *_: 0)
    monkeypatch.setattr("big_trcm.data.ratings.building.PARTITION_SIZE", 1500)
    monkeypatch.setattr("big_trcm.models.ratings.tiles._LEAST_WORK", 10_000)
    monkeypatch.setattr(
        "big_trcm.models.fitting.patch_shape",
        lambda layout: (min(layout.matrix_shape[0], patch_rows), layout.matrix_shape[1]),
    )


def write_matrix(location, values=None, chunks=None):
    values = low_rank(*SHAPE) if values is None else values
    zarr.create_array(str(location), data=values, chunks=chunks or (100, values.shape[1]))
    return str(location)


def write_gappy(location):
    return write_matrix(location, hide(low_rank(*SHAPE)))


def write_columns(location):
    """In chunks that cut across the rows, so that a job on rows must regroup them."""
    return write_matrix(location, chunks=(SHAPE[0], 3))


def ratings_table():
    cells = pd.DataFrame(hide(low_rank(*SHAPE), 0.4)).stack().dropna()
    return cells.rename_axis(["user", "item"]).rename("rating").reset_index()


def write_ratings(location):
    bt.read_ratings(ratings_table(), store=location)
    return str(location)


def _saved(function):
    def run(source, out=None, overwrite=False, **options):
        result = function(source, **options)
        if out is not None:
            result.save(out, overwrite=overwrite)
        return result

    return run


def _fit_ratings(source, **options):
    return bt.fit_trcm(bt.read_ratings(source), rank=3, rtol=0.05, **options)


def _row_tests(source, **options):
    return bt.row_tests(source, [0, 1] * 6, **options)


@dataclass(frozen=True)
class Job:
    """``run(source, out=, overwrite=, scratch=)`` gives a result, and ``numbers`` its values."""

    write_input: Callable
    run: Callable
    numbers: Callable


JOBS = {
    "impute": Job(
        write_gappy,
        lambda source, **options: bt.impute(source, rows="neighbors", columns="l2", **options),
        lambda done: np.asarray(getattr(done, "filled", done)),
    ),
    "svd": Job(
        write_matrix,
        _saved(lambda source, **options: bt.svd(source, 3, **options)),
        lambda svd: np.asarray(svd.u) * svd.s @ np.asarray(svd.vt),
    ),
    "sparse_covariance": Job(
        write_matrix,
        lambda source, **options: bt.sparse_covariance(source, 0.95, correlation=True, **options),
        lambda covariance: covariance.matrix.toarray(),
    ),
    "tucker": Job(
        write_matrix,
        _saved(lambda source, **options: bt.tucker(source, (3, 3), **options)),
        lambda tucker: np.asarray(tucker.reconstruct()),
    ),
    "ratings": Job(
        write_ratings,
        _saved(_fit_ratings),
        lambda model: model.predict(np.arange(600), np.arange(600) % 12).prediction.to_numpy(),
    ),
    # It returns a table, and writes nothing but scratch.
    "row_tests": Job(write_columns, _row_tests, lambda table: table.statistic.to_numpy()),
}
WRITERS = [name for name in JOBS if name != "row_tests"]


def reopened(name, location):
    return bt.open_array(location) if name == "impute" else bt.load(location)


def contents(location):
    """A digest of every file under a path or URL."""
    fs, path = fsspec.url_to_fs(str(location), use_listings_cache=False)
    return {file: hashlib.md5(fs.cat_file(file)).digest() for file in fs.find(path)}

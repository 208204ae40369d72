import fnmatch
import functools
import json
import shutil

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr

import big_trcm as bt
from big_trcm.data.fingerprint import describe, fingerprint
from big_trcm.data.inputs import as_labelled
from big_trcm.engine.checkpoint import Checkpoint, CheckpointMismatchError
from big_trcm.engine.passes import Engine
from big_trcm.storage.checkpoints import Folder
from tests.checkpoints.jobs import (
    JOBS,
    assert_same,
    counting_passes,
    cut_short,
    expected,
    in_scratch,
)
from tests.samples import hide, low_rank

X = hide(low_rank(30, 6))
fraa = functools.partial(bt.fraa, rank=2)


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    """The checkpoint of ``fraa(X)``."""
    cut_short(functools.partial(fraa, X), 4, "in the next pass", checkpoint=tmp_path / "job")
    return tmp_path / "job"


def print_of(x, memory=None):
    return fingerprint(Engine(memory), x if isinstance(x, bt.Ratings) else as_labelled(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (functools.partial(fraa, seed=1), "other settings: seed was 0 and is now 1. Repeat"),
        (functools.partial(bt.fraa, rank=3), "rank was 2 and is now 3"),
        (functools.partial(bt.svd, rank=2), "the function was fraa and is now svd"),
    ],
)
def test_other_settings_are_refused_before_any_read(folder, call, message):
    before = files(folder)
    with counting_passes() as passes, pytest.raises(CheckpointMismatchError, match=message):
        call(X, checkpoint=folder)
    assert passes.call_count == 0
    assert files(folder) == before


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (X[:-1], r"the shape was \(30, 6\) and is now \(29, 6\)"),
        (X.astype(np.float32), "the type was float64 and is now float32"),
        (X[::-1], "other data: the hash of the values"),
        (pd.DataFrame(X, columns=list("abcdef")), "other data: the hash of the labels"),
    ],
)
def test_other_data_is_refused(folder, other, message):
    before = files(folder)
    with pytest.raises(CheckpointMismatchError, match=message):
        fraa(other, checkpoint=folder)
    assert files(folder) == before


def test_a_store_counts_by_its_content(folder, tmp_path):
    stored = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(7, 4), fill_value=np.nan)
    stored[0, 0] = np.nextafter(X[0, 0], 9)
    with pytest.raises(CheckpointMismatchError, match="hash of the values"):
        fraa(tmp_path / "x.zarr", checkpoint=folder)
    stored[0, 0] = X[0, 0]
    resumed = fraa(tmp_path / "x.zarr", rank=np.int64(2), checkpoint=folder, progress=False)
    np.testing.assert_allclose(resumed.filled, fraa(X).filled)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_fingerprint_sees_every_cell_and_no_chunks(dtype):
    x = hide(low_rank(20, 3)).reshape(4, 5, 3).astype(dtype)
    signalling = x.copy()
    signalling.view(f"u{x.itemsize}")[np.isnan(x)] = (
        np.array(np.inf, dtype).view(f"u{x.itemsize}") + 1
    )
    for same in (
        np.asfortranarray(x),
        da.from_array(x, (3, 2, 2)),
        signalling,
        x.astype(x.dtype.newbyteorder()),
    ):
        assert print_of(same, memory="20kB") == print_of(x)
    hashes = {print_of(x)["the hash of the values"]}
    for cell in np.ndindex(x.shape):
        changed = x.copy()
        changed[cell] = 0 if np.isnan(x[cell]) else np.nextafter(x[cell], dtype(99))
        hashes.add(print_of(changed)["the hash of the values"])
    assert len(hashes) == x.size + 1


def test_the_fingerprint_sees_coordinates_and_ratings():
    array = xr.DataArray(X, dims=["cell", "time"])
    assert print_of(array.assign_coords(run=("time", list("aaabbb")))) != print_of(
        array.assign_coords(run=("time", list("aabbbb")))
    )
    table = pd.DataFrame({"r": [1, 1, 2, 3], "c": [1, 2, 1, 2], "v": [1.0, 2, 3, 4]})
    tables = [table, table[::-1], table.assign(v=[2.0, 1, 3, 4]), table.assign(c=[1, 2, 2, 1])]
    first, same, *others = (
        print_of(bt.read_ratings(t, row="r", column="c", value="v")) for t in tables
    )
    assert first == same
    assert first not in others


def test_the_fingerprint_sees_what_marks_time_and_place():
    def labelled(**attrs):
        coords = {"a": ("a", [0, 1, 2], attrs), "north": ("b", [5, 6, 7], attrs)}
        return xr.DataArray(np.ones((3, 3, 2)), coords, ["a", "b", "c"])

    plain = labelled()
    others = [
        plain.assign_coords(a=labelled(axis="T").a),
        plain.assign_coords(north=labelled(standard_name="latitude").north),
        plain.assign_coords(a=np.arange(3).astype("M8[ns]")),
    ]
    assert print_of(plain) not in map(print_of, others)
    unreadable = da.zeros(plain.shape).map_blocks(lambda _: 1 / 0, meta=np.empty((0, 0, 0)))
    assert print_of(plain.assign_coords(seen=(plain.dims, unreadable))) == print_of(plain)


class Own:
    """A user's operator, whose text says nothing of its numbers."""

    def __init__(self, variances):
        self.size, inner = len(variances), bt.Dense(np.diag(variances) + 0.5)
        self.matmul, self.solve, self.whiten = inner.matmul, inner.solve, inner.whiten
        self.precision_diagonal, self.scaled = inner.precision_diagonal, inner.scaled
        self.log_determinant, self.to_dense = inner.log_determinant, inner.to_dense

    def __repr__(self):
        return f"Own({self.size})"


def test_an_operator_of_the_users_counts_by_what_it_does(tmp_path):
    class Anonymous(Own):
        __repr__ = object.__repr__

    job = JOBS["conditional_mean"]
    job = functools.partial(job.func, *job.args[:2], **job.keywords)
    variances = np.arange(1.0, 7)
    cut_short(functools.partial(job, Own(variances)), 3, checkpoint=tmp_path)
    with pytest.raises(CheckpointMismatchError, match="a covariance was"):
        job(Own(variances[::-1]), checkpoint=tmp_path)
    assert_same(job(Anonymous(variances), checkpoint=tmp_path), job(Own(variances)))


def test_a_job_that_loses_the_race_for_a_directory_leaves_the_winner_alone(tmp_path):
    def begun(data):
        return Checkpoint(Engine(), Folder(str(tmp_path / "job")), {}, lambda: {"data": data})

    winner, loser = begun("mine"), begun("yours")
    with winner:
        loser.__enter__()
        with winner.stage("long") as stage:
            with pytest.raises(CheckpointMismatchError) as refusal:
                loser.fixed("route", 1)
            loser.__exit__(refusal.type, refusal.value)
            stage.keep(1)
        assert {"job.big_trcm", "data.big_trcm"} < set(files(tmp_path / "job"))


def test_blocks_that_no_longer_fit_are_blamed_on_the_checkpoint(tmp_path):
    job = JOBS["conditional_mean"]
    cut_short(job, 1, checkpoint=tmp_path, memory="1GB")
    with pytest.raises(bt.MemoryBudgetError, match="remove the checkpoint"):
        job(checkpoint=tmp_path, memory="100kB")
    assert job(checkpoint=tmp_path / "afresh", memory="100kB").converged


def test_settings_that_are_arrays_count_by_content():
    values = np.arange(100.0)
    settings = [
        values,
        values[::-1],
        pd.Series(values),
        pd.Series(values, values[::-1]),
        [1, 2],
        "1",
        1,
        1.5,
    ]
    settings += [
        xr.DataArray(values),
        values.astype(np.dtypes.StringDType()),
        scipy.sparse.eye_array(3),
        bt.Diagonal(values + 1),
        bt.Diagonal(values + 2),
    ]
    assert len(set(map(describe, settings))) == len(settings)
    assert describe(values.copy()) == describe(values)
    assert describe(np.array([1, 2])) == describe((1.0, 2)) == "[1, 2]"


def test_other_covariances_and_sparse_values_are_refused(tmp_path):
    job = JOBS["conditional_mean"]
    cut_short(job, 2, checkpoint=tmp_path / "a")
    with pytest.raises(CheckpointMismatchError, match="a covariance was"):
        bt.conditional_mean(*job.args[:2], np.eye(6), **job.keywords, checkpoint=tmp_path / "a")
    job = JOBS["svd of a share"]
    cut_short(job, 2, checkpoint=tmp_path / "b")
    with pytest.raises(CheckpointMismatchError, match="hash of the values"):
        bt.svd(2 * job.args[0], job.args[1], checkpoint=tmp_path / "b")


def test_nothing_else_is_replaced_or_removed(folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="and no checkpoint"):
        fraa(X, checkpoint=tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        fraa(X, checkpoint=tmp_path / "notes.txt")
    shutil.move(tmp_path / "notes.txt", folder)
    fraa(X, checkpoint=folder)
    assert files(folder) == {"notes.txt": b"mine"}


def test_bad_places_are_refused(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=X, fill_value=np.nan)
    with pytest.raises(ValueError, match="overlaps the input"):
        fraa(tmp_path / "x.zarr", checkpoint=tmp_path / "x.zarr" / "job")
    with pytest.raises(ValueError, match="overlaps the output"):
        fraa(X, out=tmp_path / "job" / "filled.zarr", checkpoint=tmp_path / "job")
    with pytest.raises(TypeError, match="path or URL"):
        fraa(X, checkpoint=True)
    assert [each.name for each in tmp_path.iterdir()] == ["x.zarr"]


def test_a_checkpoint_that_workers_cannot_see_is_refused(cluster):
    with pytest.raises(OSError, match=r"workers cannot write in memory.*as checkpoint="):
        fraa(X, checkpoint="memory://of-the-driver/job")


def test_a_job_that_fails_before_its_first_state_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="infinite"):
        fraa(np.where(np.isnan(X), np.inf, X), checkpoint=tmp_path / "job")
    assert not (tmp_path / "job").exists()


def test_damage_to_any_kind_of_file_costs_work_and_changes_no_number(tmp_path, recwarn):
    with in_scratch():
        cut_short(JOBS["sparse_covariance"], 3, checkpoint=tmp_path / "job")
    found = files(tmp_path / "job")
    patterns = ["job.*", "data.*", "001-*", "002-*.0.*", "002-?????-????????.big_trcm"]
    for number, pattern in enumerate(patterns):
        content = found[name := fnmatch.filter(found, pattern)[0]]
        copy = shutil.copytree(tmp_path / "job", tmp_path / str(number))
        (copy / name).write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
        assert_same(JOBS["sparse_covariance"](checkpoint=copy), expected("sparse_covariance"))
        if name[0].isdigit():
            assert f"{name} is unfinished or damaged" in str(recwarn.pop().message)


def test_the_states_of_another_job_are_never_used(folder):
    for name in ("job", "data"):
        (folder / f"{name}.big_trcm").unlink()
    assert_same(fraa(2 * X[::-1], checkpoint=folder), fraa(2 * X[::-1]))


def test_unknown_classes_pickles_and_versions_are_refused(folder):
    file = max(folder.glob("0*"))
    header, arrays = Folder(str(folder)).read(file.stem)
    forged = json.loads(json.dumps(header).replace("fraa_completion.Fit", "fraa.Completion"))
    Folder(str(folder)).write(file.stem, forged, arrays)
    with pytest.raises(ValueError, match="which this job never writes"):
        fraa(X, checkpoint=folder)
    with pytest.raises(ValueError, match="allow_pickle"):
        Folder(str(folder)).write(file.stem, header, [np.array([object()])])
    (folder / "job.big_trcm").write_bytes(b"big_trcm checkpoint 2\n")
    with pytest.raises(ValueError, match="format version 2"):
        fraa(X, checkpoint=folder)

import json
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

from big_trcm.data.inputs import as_labelled
from big_trcm.data.opening import open_array
from big_trcm.data.results import Result, load_result, write_result
from big_trcm.data.writing import write_labelled
from big_trcm.engine.passes import Engine
from big_trcm.storage.arrays import Appender
from big_trcm.storage.output import Output
from big_trcm.storage.record import DamagedStoreError

pytestmark = pytest.mark.filterwarnings("error")


@dataclass(frozen=True, eq=False)
class Pair(Result):
    first: Any
    second: Any = None


@dataclass(frozen=True, eq=False)
class Ordered(Pair):
    main_array = "second"


@dataclass(frozen=True, eq=False)
class Operator:
    variances: np.ndarray
    trace: float = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "trace", self.variances.sum())


def round_trip(path, *values):
    Pair(*values).save(path)
    xr.open_zarr(path).load()
    xr.open_datatree(path, engine="zarr").close()
    return load_result(path, [Pair, Operator])


def test_settings(tmp_path):
    settings = {"a/b": (None, True, 2**70, 1.0, "l2", ()), "type": [np.nan, -np.inf], "": {}}
    loaded = round_trip(tmp_path, settings, np.float32(0.5))
    assert repr(loaded) == repr(Pair(settings, 0.5))
    assert xr.open_zarr(tmp_path).attrs["second"] == 0.5


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype="float16").reshape(2, 3).T,
        np.array([2**64 - 1], dtype="uint64"),
        np.zeros(3, dtype=bool),
        np.empty((4, 0)),
        np.array(1.5),
        np.array([["a", "bc"]]),
        np.array(["2020-01", "NaT"], dtype="datetime64[M]"),
        np.array([1, "a", None], dtype=object),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays(tmp_path, array):
    loaded = round_trip(tmp_path, array, da.from_array(array, chunks=-1))
    assert type(loaded.first) is np.ndarray
    np.testing.assert_array_equal(loaded.first, array, strict=True)
    np.testing.assert_array_equal(np.asarray(loaded.second), array, strict=True)


def test_lazy_arrays_come_back_lazy(tmp_path, field, scheduler):
    loaded = round_trip(tmp_path, field.chunk(2), da.arange(7, chunks=3))
    assert isinstance(loaded.first.data, da.Array)
    assert isinstance(loaded.second, da.Array)
    xr.testing.assert_identical(loaded.first.compute(), field)
    np.testing.assert_array_equal(loaded.second, np.arange(7))


def test_dataarrays_share_only_the_dimensions_that_agree(tmp_path, field):
    others = (field + 1, field.isel(x=[0]), field.assign_coords(y=[4, 3, 2, 1], depth=6.0))
    loaded = round_trip(tmp_path, field, others)
    for actual, expected in zip((loaded.first, *loaded.second), (field, *others), strict=True):
        xr.testing.assert_identical(actual, expected)
    seen = xr.open_zarr(tmp_path)
    assert seen["first"].dims == seen["second.0"].dims == field.dims
    np.testing.assert_array_equal(seen["second.2"]["y_2"], [4, 3, 2, 1])


def test_labels(tmp_path, index):
    frame = pd.DataFrame(np.eye(3), index, index)
    loaded = round_trip(tmp_path, (index, index[:0]), frame)
    pd.testing.assert_index_equal(loaded.first[0], index, exact=True)
    assert loaded.first[1].empty
    pd.testing.assert_frame_equal(loaded.second, frame)


def test_a_table_of_mixed_columns(tmp_path):
    columns = {
        "p": [0.5, np.nan],
        "n": [1, 2],
        "known": [True, False],
        "gene": ["a", "b"],
        "note": pd.Series(["a", "b"], dtype=object),
        "maybe": pd.array([True, None]),
        "score": pd.array([0.5, None]),
        "group": pd.Categorical([2, 1]),
        "day": pd.date_range("2020", periods=2),
        "when": pd.date_range("2020", periods=2, tz="+01:00"),
    }
    frame = pd.DataFrame(columns).set_axis(["x", "x"]).rename(columns={"n": "p"})
    loaded = round_trip(tmp_path, frame, frame[[]])
    pd.testing.assert_frame_equal(loaded.first, frame)
    pd.testing.assert_frame_equal(loaded.second, frame[[]])
    assert list(xr.open_zarr(tmp_path)["first.gene"].to_numpy()) == ["a", "b"]


def test_sparse_arrays_and_nested_dataclasses(tmp_path):
    dense = np.array([[0, 1.5, 0], [0, 0, 0]], dtype="float32")
    matrices = (scipy.sparse.csr_array(dense), scipy.sparse.csr_array((3, 2**33)))
    loaded = round_trip(tmp_path, matrices, Pair(Operator(np.array([1.0, 2.0]))))
    np.testing.assert_array_equal(loaded.first[0].toarray(), dense, strict=True)
    assert loaded.first[1].shape == (3, 2**33)
    assert loaded.second.first.trace == 3
    with pytest.raises(ValueError, match="'Operator', which this release"):
        load_result(tmp_path, [Pair])


def test_arrays_streamed_into_a_result(tmp_path):
    with Engine() as engine, Output(tmp_path).open() as group:
        weights = Appender(group, "first", "float32", dim="edge", chunk_length=2)
        weights.append([1, 2, 3])
        write_result(engine, Pair(weights.finish(), pd.Index(["a"])), group)
    loaded = load_result(tmp_path, [Pair])
    assert isinstance(loaded.first, da.Array)
    np.testing.assert_array_equal(loaded.first, [1, 2, 3])
    assert xr.open_zarr(tmp_path)["first"].dims == ("edge",)


def test_a_result_is_not_saved_over_what_it_reads(tmp_path, field):
    loaded = round_trip(tmp_path / "a", {"deep": (field.chunk(),)})
    with pytest.raises(ValueError, match="overlaps the input"):
        loaded.save(tmp_path / "a", overwrite=True)
    loaded.save(tmp_path / "b")
    xr.testing.assert_identical(open_array(tmp_path / "b", "first.deep.0").compute(), field)
    round_trip(tmp_path / "c", field).save(tmp_path / "c", overwrite=True)  # all in memory


def test_open_array_finds_the_obvious_array(tmp_path, field):
    frame = pd.DataFrame(np.eye(2), pd.Index(["a", "b"], name="gene"))
    Pair(field, Operator(np.ones(2))).save(tmp_path / "one")
    Pair(field, frame).save(tmp_path / "two")
    Ordered(field, np.eye(2)).save(tmp_path / "main")
    xr.testing.assert_identical(open_array(tmp_path / "one").compute(), field)
    with pytest.raises(ValueError, match=r"saved Pair.*'first', 'second'"):
        open_array(tmp_path / "two")
    np.testing.assert_array_equal(open_array(tmp_path / "two", "second").sel(gene="b"), [0, 1])
    np.testing.assert_array_equal(open_array(tmp_path / "main"), np.eye(2))


def test_the_documented_layout_of_version_1(tmp_path):
    Pair(np.ones(2), (0.5, np.inf)).save(tmp_path)
    record = json.loads((tmp_path / "_big_trcm/zarr.json").read_text())["attributes"]
    fields = {
        "first": {"type": "array", "values": {"array": "first"}},
        "second": {"type": "tuple", "fields": {"0": 0.5, "1": {"type": "float", "value": "inf"}}},
    }
    content = {"type": "dataclass", "class": "Pair", "fields": fields, "main": None}
    assert record == {"version": 1, "complete": True, "arrays": ["first"], "content": content}


def test_errors(tmp_path, field):
    with pytest.raises(TypeError, match=r"second\.0, which is of type object"):
        Pair(np.ones(2), (object(),)).save(tmp_path / "a")
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError, match="no Zarr store"):
        load_result(tmp_path / "a", [Pair])
    write_labelled(Engine(), as_labelled(field), field.data, Output(tmp_path / "plain"))
    with pytest.raises(ValueError, match="open_array"):
        load_result(tmp_path / "plain", [Pair])
    Pair(np.zeros(2)).save(tmp_path / "b")
    (tmp_path / "b/first/c/0").unlink()
    with pytest.raises(DamagedStoreError, match="missing"):
        load_result(tmp_path / "b", [Pair])


def test_a_password_in_a_url_stays_out_of_messages():
    with pytest.raises(FileNotFoundError, match=r"memory://ann:\.\.\.@store/x") as refusal:
        load_result("memory://ann:hunter2@store/x", [])
    assert "hunter2" not in str(refusal.value)

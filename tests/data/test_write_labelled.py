import json
import shutil
from uuid import uuid4

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from big_trcm.data.inputs import as_labelled
from big_trcm.data.opening import open_array
from big_trcm.data.writing import write_labelled
from big_trcm.engine.passes import Engine
from big_trcm.storage.output import Output
from big_trcm.storage.record import DamagedStoreError

pytestmark = pytest.mark.filterwarnings("error")


def write(x, location, values=None, **options):
    labelled = as_labelled(x)
    values = labelled.values if values is None else values
    with Engine() as engine:
        return write_labelled(engine, labelled, values, Output(location, **options))


@pytest.mark.parametrize(
    ("chunks", "stored"), [(None, (3, 4, 5)), (2, (2, 2, 2)), (((1, 2), 4, (2, 3)), (3, 4, 5))]
)
def test_xarray_reads_what_we_write(tmp_path, field, scheduler, chunks, stored):
    values = field.data if chunks is None else da.from_array(field.data, chunks)
    written = write(field, tmp_path, values)
    assert isinstance(written.data, da.Array)
    assert zarr.open_array(tmp_path / "sst", mode="r").chunks == stored
    xr.testing.assert_identical(written.compute(), field)
    xr.testing.assert_identical(xr.open_zarr(tmp_path)["sst"].compute(), field)


def test_urls(tmp_path, field, web):
    xr.testing.assert_identical(write(field, f"memory://{uuid4().hex}/out").compute(), field)
    write(field, tmp_path / "out.zarr")
    xr.testing.assert_identical(open_array(f"{web}/out.zarr").compute(), field)


def test_the_packing_of_an_input_does_not_reach_the_output(tmp_path, field):
    packed = {"sst": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -999}}
    field.to_zarr(tmp_path / "in", encoding=packed, consolidated=False)
    values = np.full(field.shape, 1e6 + 0.2345)
    write(tmp_path / "in", tmp_path / "out", values)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "out")["sst"], values)


def test_the_labels_of_a_dataframe_survive(tmp_path, index):
    written = write(pd.DataFrame(np.eye(3), index, ["a", "b", "c"]), tmp_path)
    labels = written[written.dims[0]].to_index()
    named = all(isinstance(name, str) for name in index.names)
    pd.testing.assert_index_equal(labels, index, check_names=named)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path).load()["data"], np.eye(3))


def test_coordinates_of_every_type_survive(tmp_path, field):
    array = field.assign_coords(
        x=np.array([b"a", b"b", b"c", b"d", b"\xff"]),
        lag=("time", pd.to_timedelta([1, 2, 3], unit="h")),
        kind=("y", ["sea", "sea", "ice", "land"]),
        model="mk2",
        issued=np.datetime64("2001-02-03"),
        quality=(field > 3).chunk(2).variable,
    )
    xr.testing.assert_identical(write(array, tmp_path / "a").compute(), array.compute())
    seen = xr.open_zarr(tmp_path / "a")["sst"]
    xr.testing.assert_identical(seen.drop_vars("x"), array.drop_vars("x"))
    stacked = field.stack(cell=("y", "x"))
    xr.testing.assert_identical(write(stacked, tmp_path / "b").compute(), stacked)


def test_dates_of_a_model_calendar_survive(tmp_path, field):
    pytest.importorskip("cftime")
    field["time"] = xr.date_range("2000-02-28", periods=3, calendar="360_day", use_cftime=True)
    xr.testing.assert_identical(write(field, tmp_path).compute(), field)
    xr.testing.assert_identical(xr.open_zarr(tmp_path)["sst"].compute(), field)


@pytest.mark.parametrize(
    "name", [None, "", "m/s", "..", "zarr.json", "_big_trcm", "a", "__x", 3, ("u", 1), "é" * 300]
)
def test_odd_names_survive(tmp_path, name):
    array = xr.DataArray(np.eye(2), {"a": [1, 2], "a b": ("a", [3, 4])}, ("a", "x/y"), name=name)
    xr.testing.assert_identical(write(array, tmp_path).compute(), array)
    (seen,) = xr.open_zarr(tmp_path).data_vars.values()
    np.testing.assert_array_equal(seen, np.eye(2))


def test_odd_attributes_give_strict_json(tmp_path, field):
    kept = {"when": pd.Timestamp("2020"), "limit": np.inf, 3: b"\xff", "nested": {"a": (1, None)}}
    field.attrs = kept | {"gain": np.float32(0.5), "levels": np.arange(2), "tool": range(3)}
    attrs = write(field, tmp_path).attrs
    assert attrs == kept | {"gain": 0.5, "levels": [0, 1], "tool": "range(0, 3)"}
    assert xr.open_zarr(tmp_path)["sst"].attrs["nested"] == {"a": [1, None]}
    for document in tmp_path.rglob("zarr.json"):
        json.loads(document.read_text(), parse_constant=pytest.fail)


def test_time_units_that_xarray_refuses_are_set_aside(tmp_path, field):
    field["time"] = ("time", [1.0, 2.0, 3.0], {"units": "hour since 0000-01-01 00:00:00"})
    xr.testing.assert_identical(write(field, tmp_path / "a").compute(), field)
    assert "0000" in xr.open_zarr(tmp_path / "a")["time"].attrs["original_units"]
    field["time"].attrs["units"] = "days since 2000-01-01"
    write(field, tmp_path / "b")
    assert xr.open_zarr(tmp_path / "b").indexes["time"][0] == pd.Timestamp("2000-01-02")


def test_an_undeclared_source_is_read_before_it_is_replaced(tmp_path, field):
    path = tmp_path / "out"
    values = write(field, path).data + 1
    np.testing.assert_array_equal(write(field, path, values, overwrite=True), field + 1)


@pytest.mark.parametrize("within", ["", "sst"])
@pytest.mark.parametrize("lost", ["sst/c/1/0/0", "y/c/0"])
def test_a_lost_chunk_is_an_error(tmp_path, field, within, lost):
    write(field.chunk(2), tmp_path)
    (tmp_path / lost).unlink()
    with pytest.raises(DamagedStoreError, match=f"{lost} is missing"):
        open_array(tmp_path / within).compute()


def test_a_corrupt_chunk_is_an_error_on_workers_too(tmp_path, field, scheduler):
    written, chunk = write(field, tmp_path), tmp_path / "sst/c/0/0/0"
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"?")
    with pytest.raises(DamagedStoreError, match="sst is damaged"):
        written.compute()


def test_a_later_format_is_refused(tmp_path, field):
    write(field, tmp_path)
    root = tmp_path / "zarr.json"
    root.write_text(root.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        open_array(tmp_path)


def test_a_copy_that_lost_a_directory_is_still_verified(tmp_path, field):
    write(field, tmp_path)
    for directory in ("_big_trcm", "sst"):
        shutil.rmtree(tmp_path / directory)
    with pytest.raises(DamagedStoreError):
        open_array(tmp_path).compute()


def test_what_others_add_or_copy_is_not_held_to_our_record(tmp_path, field):
    write(field * np.nan, tmp_path / "ours")
    xr.open_zarr(tmp_path / "ours").isel(y=[0]).to_zarr(tmp_path / "copy", consolidated=False)
    assert open_array(tmp_path / "copy").isnull().sum() == 15
    zarr.create_array(tmp_path / "ours", name="zeros", shape=(2, 2), dtype="f4")
    np.testing.assert_array_equal(open_array(tmp_path / "ours", "zeros"), np.zeros((2, 2)))

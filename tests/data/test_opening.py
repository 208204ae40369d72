import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

from big_trcm.data.opening import open_array

pytestmark = pytest.mark.filterwarnings("error", "ignore:Consolidated metadata is currently")

PACKED = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -999}


def store(field, path, kind, encoding=None):
    encoding = {"sst": encoding or {}}
    if kind.startswith("zarr"):
        field.to_zarr(path, zarr_format=int(kind[-1]), encoding=encoding)
    else:
        pytest.importorskip(kind)
        field.to_netcdf(path, engine=kind, encoding=encoding)
    return path


@pytest.mark.parametrize("encoding", [None, PACKED, {"_FillValue": 1e20, "dtype": "float32"}])
@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "scipy", "h5netcdf"])
def test_formats_open_lazily_and_decoded(tmp_path, field, kind, encoding):
    opened = open_array(store(field, tmp_path / "in", kind, encoding))
    assert isinstance(opened.data, da.Array)
    xr.testing.assert_identical(opened.compute(), field)


@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "scipy", "h5netcdf"])
def test_urls(tmp_path, field, web, kind):
    path = store(field, tmp_path / "in", kind, PACKED)
    for url in (path.as_uri(), f"{web}/in"):
        xr.testing.assert_identical(open_array(url).compute(), field)
    with pytest.raises(FileNotFoundError, match="no file or Zarr store"):
        open_array(f"{web}/absent")


@pytest.mark.parametrize("kind", ["zarr3", "scipy", "h5netcdf"])
def test_workers_read_a_relative_path(tmp_path, field, cluster, monkeypatch, kind):
    store(field, tmp_path / "in", kind, PACKED)
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(open_array("in"), field)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_every_way_to_name_an_array_in_a_group(tmp_path, field, zarr_format):
    field.to_zarr(tmp_path, group="ocean", zarr_format=zarr_format, consolidated=False)
    root = zarr.open_group(tmp_path)
    root["ocean"].create_array("unnamed", data=np.ones(7))
    for source, variable in [
        (tmp_path / "ocean/sst", None),
        (tmp_path / "ocean", "sst"),
        (tmp_path, "ocean/sst"),
        (root["ocean"], "sst"),
        (root["ocean/sst"], None),
    ]:
        xr.testing.assert_identical(open_array(source, variable).compute(), field)


def test_a_group_in_memory(field):
    group = zarr.create_group({})
    field.to_zarr(group.store, mode="a", consolidated=False)
    for source in (group, group["sst"]):
        xr.testing.assert_identical(open_array(source).compute(), field)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("fill_value", [0, 1])
def test_the_fill_value_of_a_bare_array_is_data(tmp_path, zarr_format, fill_value):
    zarr.create_array(tmp_path, data=np.eye(3), zarr_format=zarr_format, fill_value=fill_value)
    opened = open_array(tmp_path)
    assert (opened.dims, opened.name) == (("dim_0", "dim_1"), None)
    np.testing.assert_array_equal(opened, np.eye(3))
    assert open_array(tmp_path, missing_value=0).isnull().sum() == 6


def test_zeros_are_data_in_format_2_with_named_dimensions(tmp_path):
    group = zarr.create_group(tmp_path, zarr_format=2)
    for name, values, dims in [("x", np.eye(3), ["a", "b"]), ("a", np.arange(3), ["a"])]:
        group.create_array(name, data=values, fill_value=0).attrs["_ARRAY_DIMENSIONS"] = dims
    expected = xr.DataArray(np.eye(3), {"a": [0, 1, 2]}, ("a", "b"), name="x")
    xr.testing.assert_identical(open_array(tmp_path).compute(), expected)


def test_markers_written_as_plain_json(tmp_path):
    values = np.array([[1e20, -9.9], [0, 1]], dtype="float32")
    array = zarr.create_array(tmp_path, data=values, dimension_names=["a", "b"])
    array.attrs.update(_FillValue=1e20, missing_value=-9.9)
    opened = open_array(tmp_path)
    assert opened.dims == ("a", "b")
    np.testing.assert_array_equal(opened, [[np.nan, np.nan], [0, 1]])


@pytest.mark.parametrize(
    ("chunks", "shards"), [((7, 3), None), ((1000, 600), None), ((100, 100), (700, 900))]
)
def test_chunks_are_whole_multiples_of_what_is_stored(tmp_path, chunks, shards):
    zarr.create_array(tmp_path, shape=(9000, 6300), dtype="f4", chunks=chunks, shards=shards)
    opened = open_array(tmp_path).data
    assert not np.any(np.mod(opened.chunksize, shards or chunks))
    assert 2**19 < opened.blocks[0, 0].nbytes < 2**22


def test_an_unchunked_netcdf_variable_gets_bounded_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("big_trcm.storage.chunks.CHUNK_BYTES", 800)
    values = np.arange(600.0).reshape(30, 20)
    xr.DataArray(values, name="x").to_netcdf(tmp_path / "in.nc", engine="scipy")
    opened = open_array(tmp_path / "in.nc")
    assert opened.data.chunksize == (5, 20)
    np.testing.assert_array_equal(opened, values)


def test_a_rewritten_store_is_not_taken_for_the_old_one(tmp_path):
    array = zarr.create_array(tmp_path, data=np.ones((2, 2)))
    old = open_array(tmp_path).persist()
    array[:] = 3
    assert (open_array(tmp_path) - old).sum() == 8


def test_stale_consolidated_metadata_hides_nothing(tmp_path, field):
    field.to_zarr(tmp_path)
    zarr.create_array(tmp_path, name="later", data=np.eye(2))
    np.testing.assert_array_equal(open_array(tmp_path, "later"), np.eye(2))
    with pytest.raises(ValueError, match=r"several data variables.*'later', 'sst'"):
        open_array(tmp_path)


@pytest.mark.parametrize("kind", ["zarr3", "scipy"])
def test_bounds_grid_mappings_and_scalars_are_not_data(tmp_path, field, kind):
    field.attrs["grid_mapping"] = "crs"
    field["y"].attrs["bounds"] = "y_bounds"
    dataset = field.to_dataset().assign(crs=0, version=2, y_bounds=(("y", "end"), np.ones((4, 2))))
    opened = open_array(store(dataset, tmp_path / "in", kind))
    xr.testing.assert_identical(opened.compute(), field.assign_coords(crs=0))


def test_numbers_stay_numbers_where_they_are_no_dates(tmp_path):
    time = ("t", [366.0, 1096.5], {"units": "hour since 0000-01-01 00:00:00"})
    array = xr.DataArray(np.eye(2), {"t": time}, ("t", "x"), "frost", {"units": "days"})
    array.to_netcdf(tmp_path / "in.nc", engine="scipy")
    xr.testing.assert_identical(open_array(tmp_path / "in.nc").compute(), array)


def test_text_labels_in_netcdf_3(tmp_path):
    array = xr.DataArray(np.eye(2), {"site": ["Oslo", "Bern"]}, ("site", "x"), "rain")
    array.to_netcdf(tmp_path / "in.nc", engine="scipy")
    xr.testing.assert_identical(open_array(tmp_path / "in.nc").compute(), array)


def test_errors_say_what_is_there(tmp_path, field):
    with pytest.raises(FileNotFoundError, match=r"typo\.zarr"):
        open_array(tmp_path / "typo.zarr")
    assert not list(tmp_path.iterdir())
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for other in (tmp_path, tmp_path / "table.csv"):
        with pytest.raises(ValueError, match="neither a Zarr store nor a NetCDF file"):
            open_array(other)
    for kind in ("zarr3", "scipy"):
        with pytest.raises(ValueError, match=r"no variable 'SST'.*are: 'sst'"):
            open_array(store(field, tmp_path / kind, kind), "SST")
    with pytest.raises(ValueError, match="single array"):
        open_array(tmp_path / "zarr3/sst", "other")
    with pytest.raises(ValueError, match="no data variable"):
        open_array(zarr.create_group({}))
    with pytest.raises(TypeError, match="ndarray"):
        open_array(np.eye(2))

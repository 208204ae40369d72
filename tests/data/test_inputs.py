import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr

from big_trcm.data.inputs import as_labelled
from big_trcm.data.opening import open_array

pytestmark = pytest.mark.filterwarnings("error")

GAPPY = np.array([[1, np.nan], [0, 4]])
MASKED = np.ma.masked_equal([[1, -9], [0, 4]], -9)


@pytest.mark.parametrize(
    ("x", "kind"),
    [
        (GAPPY, np.ndarray),
        (MASKED, np.ndarray),
        (list(MASKED), np.ndarray),
        ([[1, None], [0, 4]], np.ndarray),
        (da.from_array(GAPPY, chunks=1), da.Array),
        (da.from_array(MASKED, chunks=1), da.Array),
        (zarr.create_array({}, data=GAPPY), da.Array),
        (scipy.sparse.coo_array(GAPPY), da.Array),
        (scipy.sparse.csc_matrix(GAPPY), da.Array),
        (zarr.create_array({}, data=GAPPY, dimension_names=["a", "b"]), xr.DataArray),
        (xr.DataArray(GAPPY), xr.DataArray),
        (xr.DataArray(da.from_array(MASKED)), xr.DataArray),
        (xr.DataArray(MASKED.data, attrs={"_FillValue": -9}), xr.DataArray),
        (xr.Dataset({"x": (("a", "b"), GAPPY), "crs": 0}), xr.DataArray),
        (pd.DataFrame(GAPPY), pd.DataFrame),
        (pd.DataFrame(GAPPY).astype("Int8"), pd.DataFrame),
        (pd.DataFrame({"a": [True, False], "b": [pd.NA, 4]}), pd.DataFrame),
        (pd.DataFrame({"a": [True, False], "b": pd.array([None, 4.0])}), pd.DataFrame),
    ],
)
def test_every_kind_gives_the_same_numbers_and_comes_back(x, kind):
    labelled = as_labelled(x)
    assert type(da.asarray(labelled.values).compute()) is np.ndarray
    np.testing.assert_array_equal(np.asarray(labelled.values), GAPPY)
    wrapped = labelled.wrap(labelled.values + 1)
    assert type(wrapped) is kind
    np.testing.assert_array_equal(np.asarray(wrapped), GAPPY + 1)


@pytest.mark.parametrize(
    ("dtype", "working"),
    [
        *[(dtype, "float32") for dtype in ("?", "i1", "u2", ">i2", "f2", "f4", ">f4")],
        *[(dtype, "float64") for dtype in ("i4", "u8", "f8", ">f8")],
    ],
)
def test_values_are_neither_copied_nor_cast(dtype, working):
    x = np.ones((3, 2), dtype)
    for wrapped in (x, np.ma.asarray(x), xr.DataArray(x), pd.DataFrame(x, copy=False)):
        labelled = as_labelled(wrapped)
        assert np.shares_memory(labelled.values, x)
        assert labelled.dtype == np.dtype(working)


def test_a_huge_sparse_array_is_never_dense():
    corner = scipy.sparse.coo_array(([5.0], ([99_999], [19_999])), shape=(100_000, 20_000))
    last = as_labelled(corner).values.blocks[-1, -1].compute()
    assert last.nbytes <= 2**23
    assert last[-1, -1] == last.sum() == 5


def test_a_lazily_indexed_dataarray_is_not_loaded(tmp_path, field):
    field.to_zarr(tmp_path, consolidated=False)
    array = xr.open_dataarray(tmp_path, engine="zarr", consolidated=False)
    labelled = as_labelled(array.isel(time=0).T)
    zarr.open_array(tmp_path / "sst")[:] = 7
    np.testing.assert_array_equal(labelled.values, np.full((5, 4), 7))


def test_sources_are_found_behind_lazy_arrays(tmp_path, field, monkeypatch):
    path = tmp_path / "in.zarr"
    field.to_zarr(path, consolidated=False, encoding={"sst": {"_FillValue": -1}})
    (tmp_path / "link").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    for x in [
        "link",
        path.as_uri(),
        open_array("link") * 2,
        xr.open_zarr("link", consolidated=False)["sst"] + 1,
        xr.open_dataset("link", engine="zarr", consolidated=False),
        zarr.open_group("link", mode="r"),
        da.from_zarr("link", "sst")[1:],
    ]:
        assert as_labelled(x).sources == (str(path),)
    assert str(path) in as_labelled(zarr.open_array("link/sst", mode="r")).sources
    assert as_labelled(field).sources == ()


def test_wrap_keeps_labels_and_drops_what_would_corrupt_a_result(field):
    stale = field.assign_attrs(valid_range=[0, 30])
    stale.encoding = {"dtype": "int16", "scale_factor": 0.5}
    wrapped = as_labelled(stale).wrap(field.to_numpy())
    xr.testing.assert_identical(wrapped, field)
    assert wrapped.encoding == {}
    assert as_labelled(GAPPY).to_dataarray(da.from_array(GAPPY)).name is None


def test_a_dataframe_keeps_its_labels(index):
    frame = pd.DataFrame(np.eye(3), index, index)
    labelled = as_labelled(frame)
    pd.testing.assert_frame_equal(labelled.wrap(da.eye(3)), frame)
    pd.testing.assert_index_equal(labelled.labels((1,)), index)
    assert len(labelled.labels((0, 1))) == 9


def test_labels_of_several_axes_are_in_c_order(field):
    labelled = as_labelled(field)
    expected = pd.MultiIndex.from_product([range(5), field.indexes["y"]], names=["x", "y"])
    pd.testing.assert_index_equal(labelled.labels((2, 1)), expected)
    pd.testing.assert_index_equal(labelled.labels((2,)), pd.RangeIndex(5, name="x"), exact=True)
    stacked = as_labelled(field.stack(cell=("y", "x")))
    pd.testing.assert_index_equal(stacked.labels((0, 1)), field.to_series().index)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([["1", "2"]], TypeError, "text"),
        (np.array([[1, "2"]], dtype=object), TypeError, "text"),
        (pd.DataFrame({"a": [1], "gene": ["1"]}), TypeError, "Column 'gene'.*set_index"),
        (pd.DataFrame({"a": pd.Categorical([1])}), TypeError, "Column 'a'"),
        (da.ones((2, 2), dtype=complex), TypeError, "complex"),
        (scipy.sparse.eye_array(2, dtype=complex), TypeError, "complex"),
        (np.zeros((2, 2), "M8[s]"), TypeError, "dates"),
        (None, TypeError, "NoneType"),
        ({"a": [1]}, TypeError, "dict"),
        ([[1, 2], [3]], ValueError, "same length"),
        (np.empty((0, 3)), ValueError, "empty"),
        (pd.DataFrame(), ValueError, "empty"),
        (pd.Series([1.0]), ValueError, "two axes"),
        (3.0, ValueError, "two axes"),
        (da.eye(3)[da.arange(3) > 0], ValueError, "compute_chunk_sizes"),
        (xr.Dataset(dict.fromkeys("uv", (("a", "b"), GAPPY))), ValueError, "several.*'u', 'v'"),
    ],
)
def test_bad_input_is_explained(x, error, message):
    with pytest.raises(error, match=message):
        as_labelled(x)


def test_variable_needs_something_to_choose_from(field):
    dataset = xr.Dataset({"sst": field, "double": 2 * field})
    np.testing.assert_array_equal(as_labelled(dataset, variable="double").values, 2 * field)
    with pytest.raises(ValueError, match="no variable 'salt'"):
        as_labelled(dataset, variable="salt")
    with pytest.raises(ValueError, match="Leave `variable` out"):
        as_labelled(GAPPY, variable="sst")

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import binary_erosion, gaussian_filter

import big_trcm as bt
from tests.samples import hide, low_rank, smooth_field

X = hide(low_rank(120, 8))


@pytest.fixture(scope="module")
def reference():
    return bt.impute(X, std=True)


def assert_calibrated(done, truth, x, *others):
    gaps = np.isnan(x) & ~np.isnan(done.filled)
    covered = (np.abs(done.filled - truth) <= 1.645 * done.std)[gaps]
    assert 0.87 < covered.mean() < 0.93
    for key in done.std, *others:
        order = np.argsort(np.broadcast_to(key, x.shape)[gaps])
        assert all(0.84 < part.mean() < 0.96 for part in np.array_split(covered[order], 5))


def test_covers_with_heavy_tails_noisy_rows_and_mixed_units():
    rng = np.random.default_rng(0)
    noisiness, units = np.exp(rng.normal(0, 0.5, (1000, 1))), np.geomspace(1e-3, 1e3, 30)
    truth = (low_rank(1000, 30, noise=0) + 0.5 * noisiness * rng.standard_t(4, (1000, 30))) * units
    x = hide(truth, 0.6)
    assert_calibrated(bt.impute(x, std=True), truth, x, units)


def test_the_middle_of_a_cloud_is_less_certain_than_its_edge():
    truth = smooth_field(16, 150, noise=0.1)
    cover = gaussian_filter(np.random.default_rng(5).normal(size=truth.shape), (1.5, 1.5, 0))
    x = np.where(cover > np.quantile(cover, 0.8), np.nan, truth)
    done = bt.impute(x, dim=2, columns="diagonal", n_neighbors=8, std=True)
    inside = binary_erosion(np.isnan(x), np.ones((3, 3, 1)))
    assert done.std[inside].mean() > 1.3 * done.std[np.isnan(x) & ~inside].mean()
    assert_calibrated(done, truth, x)


def test_many_patches_give_one_calibrated_answer(monkeypatch, request, tmp_path):
    monkeypatch.setattr("big_trcm.models.fitting.patch_shape", lambda layout: (700, 12))
    truth = low_rank(2000, 12) * np.linspace(0.5, 2, 2000)[:, None]
    x, options = hide(truth), {"rows": "identity", "std": True}
    done = bt.impute(x, **options)
    assert_calibrated(done, truth, x, np.arange(2000)[:, None])
    request.getfixturevalue("cluster")
    tight = bt.impute(da.from_array(x, (700, 5)), memory="4MB", scratch=tmp_path, **options)
    assert_array_equal(tight.std, done.std)


def test_it_leaves_the_fill_alone_and_is_absent_unless_asked_for(reference):
    plain = bt.impute(X)
    assert plain.std is None
    assert_array_equal(reference.filled, plain.filled)
    assert_array_equal(reference.std > 0, np.isnan(X))


def test_labels_units_and_empty_lines(reference):
    frame = pd.DataFrame(X.T * 1e-100 + 1e-98, list("abcdefgh")).reindex(list("abcdefghi"))
    std = bt.impute(frame, std=True).std
    assert std.loc["i"].isna().all()
    assert_allclose(std.drop("i").T * 1e100, reference.std, rtol=0.02)


@pytest.mark.parametrize("shape", [(1, 6), (2, 2), (5, 4)])
@pytest.mark.parametrize("rows", ["auto", "factor"])
def test_tiny_arrays(shape, rows):
    x = hide(low_rank(*shape) + 10, 0.3)
    done = bt.impute(x, rows=rows, std=True)
    assert_array_equal(np.isnan(done.std), np.isnan(done.filled))
    assert_array_equal((done.std > 0.01) & (done.std < 1e3), np.isnan(x) & ~np.isnan(done.filled))


def test_complete_data_has_no_error():
    assert not bt.impute(low_rank(20, 4), std=True).std.any()


@pytest.mark.parametrize("name", ["sst", "std"])
def test_one_store_holds_both(reference, name, tmp_path):
    attrs = {"units": "K", "long_name": "temperature"}
    x = xr.DataArray(X, {"time": pd.date_range("2000", periods=8)}, ("site", "time"), name, attrs)
    done = bt.impute(x, out=tmp_path / "out.zarr", std=True)
    stored = xr.open_zarr(tmp_path / "out.zarr")
    assert_array_equal(stored[name], reference.filled)
    assert_array_equal(stored[f"{name}_std"], reference.std)
    assert done.std.attrs == {"units": "K"}
    xr.testing.assert_identical(bt.open_array(tmp_path / "out.zarr"), stored[name])
    xr.testing.assert_identical(bt.open_array(tmp_path / "out.zarr", f"{name}_std"), done.std)
    done.save(tmp_path / "saved.zarr")
    xr.testing.assert_identical(bt.load(tmp_path / "saved.zarr").std, stored[f"{name}_std"])


def test_error_bars_leave_the_model_as_it_was():
    x = hide(low_rank(40, 12).cumsum(axis=1))
    done = bt.impute(x, rows="identity", columns="neighbors", std=True)
    assert_allclose(done.model.impute(x).filled, done.filled, atol=0.1)


def test_rows_with_one_cell_are_not_taken_for_quiet_ones():
    truth = low_rank(60, 20)
    x = hide(truth, 0.1)
    x[:10] = np.where(np.eye(10, 20), truth[:10], np.nan)
    done = bt.impute(x, rows="l2", columns="identity", std=True)
    assert (np.abs(done.filled - truth) <= 1.645 * done.std)[:10][np.isnan(x[:10])].mean() > 0.8

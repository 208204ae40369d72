import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

import big_trcm as bt
from tests.samples import hide, smooth_field


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    values = hide(smooth_field(6, 12)).transpose(2, 0, 1) * 3 + 280
    values[:, 0, :2] = np.nan
    coords = {"time": pd.date_range("2000", periods=12), "lat": np.arange(6.0)}
    x = xr.DataArray(values, coords, ("time", "lat", "lon"), name="v")
    store = tmp_path_factory.mktemp("model") / "model.zarr"
    bt.fit_trcm(x, "neighbors", "l2", 1.0, ridge=0.1, n_neighbors=3).save(store)
    return x, bt.load(store)


def test_log_likelihood_is_the_density_of_the_observed_cells(fitted):
    x, model = fitted
    residuals = (x.values.reshape(12, -1).T - model.row_mean[:, None] - model.column_mean).ravel()
    seen = ~np.isnan(residuals)
    covariance = np.kron(model.row_covariance.to_dense(), model.column_covariance.to_dense())
    expected = multivariate_normal(cov=covariance[np.ix_(seen, seen)]).logpdf(residuals[seen])
    assert_allclose(model.log_likelihood(x), expected, rtol=1e-6)


def test_a_sample_has_the_labels_and_spheres_to_white_noise(fitted):
    x, model = fitted
    drawn = model.sample(seed=3)
    assert drawn.coords.equals(x.coords)
    assert_array_equal(drawn.isnull(), x.isnull().all("time").broadcast_like(x))
    xr.testing.assert_allclose(model.sample(2, seed=3).isel(draw=0), drawn)
    assert 0.9 < model.sphere(drawn).std() < 1.1


def test_draws_keep_the_data_and_center_on_the_conditional_mean(fitted):
    x, model = fitted
    draws = model.draw(x, 200).filled
    assert (draws == x).all("draw").equals(x.notnull())
    spread = draws.std("draw", skipna=False).where(x.isnull())
    errors = (draws.mean("draw") - model.impute(x).filled) / spread
    assert abs(errors).max() < 4.5 / 200**0.5


@pytest.mark.parametrize("method", ["log_likelihood", "sphere", "draw"])
def test_other_labels_are_refused(fitted, method):
    x, model = fitted
    with pytest.raises(ValueError, match="row labels differ"):
        getattr(model, method)(x.sortby("lat", ascending=False))

"""Every kind of input gives one path, and bad input a clear error."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr

import big_trcm as bt
from tests.regression.oracles import assert_same_path, simulate

X, Y = simulate("binomial", 30, 1200)
SAMPLES, GENES = [f"s{i}" for i in range(30)], [f"g{j}" for j in range(1200)]


def fit(x, y=Y, **options):
    return bt.dglars_path(x, y, "binomial", max_iter=12, **options)


@pytest.mark.parametrize("chunks", [(30, 100), (4, 1200), (7, 333)])
def test_a_store_in_any_chunking(chunks, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=chunks)
    path = fit(tmp_path / "x.zarr", memory="900kB", scratch=tmp_path / "scratch")
    assert_same_path(path, fit(X))
    np.testing.assert_allclose(path.predict(tmp_path / "x.zarr", "aic"), fit(X).predict(X, "aic"))
    assert not list((tmp_path / "scratch").iterdir())
    with pytest.raises(ValueError, match="input"):
        path.save(tmp_path / "x.zarr", overwrite=True)


def test_on_a_cluster(cluster):
    expected = fit(X, cv=3)
    for x in da.from_array(X, (11, 500)), scipy.sparse.csc_array(X):
        path = fit(x, cv=3)
        assert_same_path(path, expected)
        np.testing.assert_allclose(path.cv, expected.cv)


def test_the_source_is_read_once():
    reads = []

    def counted(block):
        reads.append(block.shape)
        return block

    x = da.from_array(X, (30, 100)).map_blocks(counted, meta=X[:0, :0])
    assert fit(x, memory="400kB").n_passes > 1
    assert len(reads) == 12


def test_frames_are_joined_by_label():
    frame, y = pd.DataFrame(X, SAMPLES, GENES), pd.Series(Y, SAMPLES)
    path, plain = fit(frame, y.sample(frac=1, random_state=0)), fit(X)
    assert_same_path(path, plain)
    chosen = path.coefficients("aic").loc[lambda each: each != 0]
    predicted = path.predict(frame[chosen.index[::-1]], "aic")
    pd.testing.assert_series_equal(
        predicted, pd.Series(plain.predict(X, "aic"), SAMPLES, name="prediction")
    )
    with pytest.raises(ValueError, match=f"lacks the label '{chosen.index[0]}'"):
        path.predict(frame.drop(columns=chosen.index[0]), "aic")
    with pytest.raises(ValueError, match="y lacks the label 's3'"):
        fit(frame, y.drop("s3"))
    with pytest.raises(ValueError, match="y repeats the label 's0'"):
        fit(frame, y.rename({"s1": "s0"}))


def test_a_field_is_regressed_along_the_axes_of_y():
    coords = {"lat": np.arange(40.0), "lon": np.arange(30.0), "time": np.arange(30) + 2000}
    field = xr.DataArray(X.T.reshape(40, 30, 30), coords)
    path, plain = fit(field, xr.DataArray(Y, {"time": field.time})[::-1]), fit(X)
    assert_same_path(path, plain)
    assert path.coefficients("aic").to_xarray().dims == ("lat", "lon")
    predicted = path.predict(field.transpose("lon", "time", "lat")[::-1].chunk(lat=7), "aic")
    np.testing.assert_allclose(predicted, plain.predict(X, "aic"))
    assert predicted.indexes["time"].equals(field.indexes["time"])


@pytest.mark.parametrize("function", [bt.lars_path, bt.ridge_path])
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array, np.ma.masked_invalid])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_gaps_point_to_impute(function, kind, value):
    x = np.where(np.abs(X) > 2, X, 0)
    x[5, 700] = value
    with pytest.raises(ValueError, match=r"Predictor 700 has missing.*impute"):
        function(kind(x), Y)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y + 1, {"family": "binomial"}, "needs 0 or 1"),
        (Y - 1, {"family": "poisson"}, "needs counts"),
        (Y / 2, {"family": "poisson"}, "needs counts"),
        (Y, {"family": "gamma"}, "needs positive"),
        (np.where(Y, 1, np.nan), {}, "impute"),
        (np.ma.masked_equal(Y, 0), {}, "impute"),
        (np.where(Y, "case", "control"), {}, "two classes"),
        (1e200 * Y, {}, "other units"),
        (Y[1:], {}, "30 samples"),
        (0 * Y, {}, "nothing to predict"),
        (Y, {"family": "probit"}, "family="),
        (Y, {"link": "log"}, "link="),
        (Y, {"method": "lasso"}, "method="),
        (Y, {"gamma_min": -1}, "gamma_min="),
        (Y, {"max_iter": 0}, "max_iter="),
        (Y, {"cv": 1}, "cv="),
        (Y, {"cv": Y}, "constant once"),
    ],
)
def test_bad_arguments(y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bt.dglars_path(X, y, **options)

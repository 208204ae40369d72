"""The structures that have to be asked for: "autoregressive" and "factor"."""

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import big_trcm as bt
from tests.samples import dense_conditional_mean, hide, low_rank, rmse

ORDERED = {"columns": "autoregressive"}


def waves(n_series, n_times):
    """Series with x[t] = 1.2 x[t-1] - 0.5 x[t-2] + noise, about a mean that swings."""
    noise = np.random.default_rng(0).normal(size=(n_series, n_times + 100))
    series = scipy.signal.lfilter([1], [1, -1.2, 0.5], noise + noise[::-1] / 2)[:, 100:]
    return series + 3 * np.sin(np.arange(n_times) / 2) + np.arange(n_series)[:, None] % 3


def without(x, times):
    return np.where(np.isin(np.arange(x.shape[1]), times), np.nan, x)


def under_its_model(model, x):
    matrices = [model.row_covariance.to_dense(), model.column_covariance.to_dense()]
    return dense_conditional_mean(x, matrices, model.row_mean[:, None] + model.column_mean)


@pytest.mark.parametrize(
    ("shape", "other"),
    [((20, 15), "neighbors"), ((20, 15), "autoregressive"), ((6, 30), "diagonal"), ((6, 30), "l2")],
)
def test_the_fill_is_the_conditional_mean_under_the_returned_model(shape, other):
    x = without(hide(waves(*shape), 0.1), [0, 7, 8, 12])
    done = bt.impute(x, rows=other, **ORDERED, rtol=1e-3)
    assert done.model.columns == "autoregressive"
    assert_allclose(done.filled, under_its_model(done.model, x), atol=0.03)


@pytest.mark.parametrize(("shape", "scattered"), [((200, 100), 0.1), ((8, 1500), 0)])
def test_empty_times_beat_linear_interpolation_and_have_error_bars(shape, scattered):
    truth = waves(*shape)
    times = np.r_[0, 40:43, 10 : shape[1] : 9, shape[1] - 1]
    x = without(hide(truth, scattered), times)
    done = bt.impute(x, rows="identity", **ORDERED, order=4, std=True)
    linear = pd.DataFrame(x.T).interpolate(limit_direction="both").to_numpy().T
    empty = without(truth, times)
    assert rmse(done, truth, empty) < 0.85 * rmse(linear, truth, empty)
    covered = np.abs(done.filled - truth) < 1.645 * done.std
    assert covered[:, times].mean() == pytest.approx(0.9, abs=0.04)
    assert done.std[:, 41].mean() > 1.5 * done.std[:, 19].mean()
    means = done.model.column_mean + done.model.row_mean.mean()
    assert np.corrcoef(means[times], truth.mean(axis=0)[times])[0, 1] > 0.95


def test_the_coefficients_survive_a_third_of_the_times_missing():
    noise = np.random.default_rng(0).normal(size=(300, 220))
    x = scipy.signal.lfilter([1], [1, -0.6], noise)[:, 20:]
    x = without(x, np.flatnonzero(np.random.default_rng(1).random(200) < 1 / 3))
    model = bt.fit_trcm(x, "identity", "autoregressive", order=1)
    before, now = model.column_covariance.factor[[-1]].data
    assert model.order == 1
    assert (-before / now, now) == pytest.approx((0.6, 1), abs=0.04)


def test_the_edges_of_patches_leave_no_trace(monkeypatch):
    monkeypatch.setattr("big_trcm.models.fitting.patch_shape", lambda layout: (400, 5))
    x = without(hide(waves(5, 1600), 0.1), np.r_[399, 795:806, 1200, 50:1600:37])
    done = bt.impute(x, **ORDERED, order=3, std=True, rtol=1e-3)
    assert_allclose(done.filled, done.model.impute(x).filled, atol=0.02)
    assert_allclose(done.std[:, 799].mean(), done.std[:, 801].mean(), rtol=0.2)


def test_runs_are_independent_and_land_stays_empty():
    values = without(waves(40, 30), [9, 10])
    values[3] = np.nan
    coords = {"time": np.tile(np.arange(10) * 2.5, 3), "run": ("time", np.repeat(list("aba"), 10))}
    x = xr.DataArray(values, coords, ("site", "time"))
    options = ORDERED | {"rows": "identity"}
    done = bt.impute(x, **options)
    assert not done.model.column_covariance.to_dense()[:10, 10:].any()
    assert (list(done.empty_rows), len(done.empty_columns)) == ([3], 0)
    assert done.filled.isnull().sum() == 30
    for runs, data in ("scan", x.rename(run="scan")), (np.arange(30) // 10, values):
        assert_array_equal(bt.impute(data, **options, runs=runs).filled, done.filled)


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("1999", periods=14, freq="MS"),
        pd.date_range("1999", periods=14, freq="YE"),
        pd.date_range("2021-03-20", periods=14, tz="Europe/Paris"),
        pd.period_range("1999", periods=14, freq="Q"),
        np.arange(14, 0, -1),
        list("abcdefghijklmn"),
    ],
)
def test_calendars_count_as_even(index):
    frame = pd.DataFrame(without(waves(3, 14), [5]).T, index)
    assert bt.impute(frame, rows="autoregressive").filled.notna().all(axis=None)


MONTHS = pd.DataFrame(waves(6, 12), columns=pd.date_range("2000", periods=12, freq="MS"))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (MONTHS.iloc[:, [0, 2, 1, 3, 4]], ORDERED, "Sort it"),
        (MONTHS.iloc[:, [0, 1, 2, 4, 5]], ORDERED, "Reindex it"),
        (MONTHS, ORDERED | {"runs": [1, 2]}, "one label for each"),
        (MONTHS, ORDERED | {"runs": "scan"}, "not a coordinate"),
        (MONTHS, ORDERED | {"order": 12}, "longest run"),
        (MONTHS, {"order": 2}, "columns='autoregressive'"),
        (MONTHS, {"rank": 2}, "columns='factor'"),
        (MONTHS, {"rows": "factor", "rank": 6}, "Choose 1 to 5"),
        (np.ones((3, 4, 5)), {"rows": "autoregressive", "dim": 2}, "one ordered axis"),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises(ValueError, match=message):
        bt.impute(x, **options)


@pytest.mark.parametrize(
    ("rows", "columns"), [("identity", "factor"), ("factor", "diagonal"), ("factor", "factor")]
)
def test_the_rank_is_found(rows, columns):
    truth = low_rank(200, 30, rank=4)
    x = hide(truth)
    done = bt.impute(x, rows=rows, columns=columns)
    assert 3 <= done.model.rank <= 6
    assert rmse(done, truth, x) < 0.3 * 1.25


@pytest.mark.parametrize(("rows", "columns"), [("diagonal", "factor"), ("factor", "factor")])
def test_a_factor_fill_is_the_conditional_mean(rows, columns):
    x = hide(low_rank(40, 9))
    done = bt.impute(x, rows=rows, columns=columns, rank=2, rtol=1e-4)
    assert done.model.column_covariance.loadings.shape == (9, 2)
    assert_allclose(done.filled, under_its_model(done.model, x), atol=2e-3)

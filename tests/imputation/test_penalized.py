import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import big_trcm as bt
from tests.samples import autoregressive, dense_conditional_mean, hide

METHODS = ["marginal_em", "one_step", "ecm", "gibbs"]


@pytest.fixture(scope="module")
def truth():
    rows, columns = (np.linalg.cholesky(autoregressive(size, 0.8)) for size in (40, 24))
    return 20 + 3 * rows @ np.random.default_rng(0).normal(size=(40, 24)) @ columns.T


def rmse(filled, truth, x):
    return np.sqrt(np.mean((np.asarray(filled) - truth)[np.isnan(x)] ** 2))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_fills_well_and_says_how_well(method, truth):
    x = hide(truth)
    done = bt.impute(x, method=method, std=True, draws=3)
    gaps, error = np.isnan(x), rmse(done.filled, truth, x)
    assert_array_equal(done.filled[~gaps], x[~gaps])
    assert error < 0.65 * rmse(np.nanmean(x, axis=0), truth, x)
    assert 0.7 < done.validation_rmse / error < 1.4
    assert done.n_filled == gaps.sum()

    assert not done.std[~gaps].any()
    assert 0.82 < np.mean((np.abs(done.filled - truth) < 1.645 * done.std)[gaps]) < 0.98
    assert_array_equal(done.draws[:, ~gaps], np.tile(x[~gaps], (3, 1)))
    assert done.draws.std(axis=0)[gaps].min() > 0


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("structure", ["l1", "l2"])
def test_the_fill_is_the_conditional_mean_of_the_model(method, structure, truth):
    x = hide(truth[:14, :9])
    done = bt.impute(x, method=method, columns=structure, penalty=1.0, rtol=1e-3)
    model = done.model
    covariances = [model.row_covariance.to_dense(), model.column_covariance.to_dense()]
    expected = dense_conditional_mean(x, covariances, model.row_mean[:, None] + model.column_mean)
    assert model.rows == ("identity" if method == "marginal_em" else structure)
    assert_allclose(done.filled, expected, atol=0.02)


def test_marginal_em_agrees_with_the_fit_over_patches(truth):
    x = hide(truth[:, :6])
    options = {"rows": "identity", "columns": "l2", "penalty": 1e-6, "rtol": 1e-5, "max_iter": 900}
    named = bt.impute(x, method="marginal_em", **options)
    assert_allclose(named.filled, bt.impute(x, **options).filled, atol=0.01)


@pytest.mark.parametrize("structure", ["l1", "l2"])
def test_ecm_out_of_core_is_nearly_as_good_as_exact_ecm(structure, truth, monkeypatch):
    x, options = (
        hide(truth),
        {"method": "ecm", "rows": structure, "columns": structure, "penalty": 3.0},
    )
    exact = bt.impute(x, **options)
    monkeypatch.setattr("big_trcm.models.likelihood.expectation._LARGEST_IN_MEMORY", 0)
    drawn = bt.impute(x, **options)
    assert rmse(drawn.filled, exact.filled, x) > 0
    assert rmse(drawn.filled, truth, x) < 1.25 * rmse(exact.filled, truth, x)


def test_labels_empty_lines_and_a_store(truth, tmp_path, scheduler):
    x = hide(truth).astype("f4")
    x[3], x[:, 5] = np.nan, np.nan
    coords = {"time": pd.date_range("2000", periods=24)}
    lazy = xr.DataArray(da.from_array(x.T, (7, 11)), coords, ("time", "place"), name="v")
    done = bt.impute(lazy, method="one_step", out=tmp_path / "filled.zarr", std=True)
    expected = bt.impute(x, method="one_step")
    assert done.filled.dtype == np.float32
    assert done.filled.time.equals(lazy.time)
    assert np.isnan(expected.filled).sum() == 40 + 24 - 1
    assert_allclose(done.filled.T, expected.filled, atol=1e-3)
    assert_array_equal(done.std.isnull(), done.filled.isnull())


def test_jobs_past_a_limit_are_refused_unread():
    def unreadable(block):
        raise AssertionError

    x = da.zeros((10**5, 200)).map_blocks(unreadable, meta=np.empty((0, 0)))
    with pytest.raises(ValueError, match="20,000,000"):
        bt.impute(x, method="gibbs")
    with pytest.raises(ValueError, match="default method gives error bars"):
        bt.impute(x, method="ecm", std=True)


@pytest.mark.parametrize("method", METHODS[1:])
def test_columns_in_mixed_units_are_each_filled_well(method, truth):
    truth, units = truth[:, :8], 10.0 ** np.arange(-3, 5)
    x, options = hide(truth), {"method": method, "rtol": 0.05, "std": True}
    done, turned = bt.impute(x * units, **options), bt.impute((x * units[::-1]).T, **options)
    assert rmse(done.filled / units, truth, x) < 0.7 * rmse(np.nanmean(x, axis=0), truth, x)
    assert_allclose(done.filled / units, turned.filled.T / units[::-1], rtol=1e-6)
    assert_allclose(done.std / units, turned.std.T / units[::-1], rtol=1e-4)
    assert 0.3 < done.validation_rmse / rmse(done.filled, truth * units, x) < 3
    if method != "gibbs":
        assert_allclose(done.model.impute(x * units).filled, done.filled, rtol=0.01)


def test_the_sampler_fills_data_that_has_no_noise():
    truth = np.add.outer(np.arange(24.0), np.arange(10.0))
    with pytest.warns(bt.ConvergenceWarning):  # The variance never stops falling.
        done = bt.impute(hide(truth), method="gibbs", max_iter=25)
    assert_allclose(done.filled, truth, atol=0.05)


def test_the_search_for_a_penalty_is_not_misled_by_slow_convergence():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(100, 2)) @ rng.normal(size=(2, 8)) + 0.4 * rng.normal(size=(100, 8))
    x, options = hide(truth), {"method": "marginal_em", "rows": "l2", "columns": "identity"}
    chosen, fixed = bt.impute(x, **options), bt.impute(x, penalty=5.0, **options)
    assert rmse(chosen.filled, truth, x) < 1.15 * rmse(fixed.filled, truth, x)


def test_l2_on_both_sides_with_gaps_surveys_the_data_once(truth, monkeypatch):
    monkeypatch.delattr("big_trcm.models.prepared.survey")
    for whole in truth, truth.T:
        x = hide(whole)
        done = bt.impute(x, rows="l2", columns="l2")
        assert rmse(done.filled, whole, x) < 0.7 * rmse(np.nanmean(x, axis=0), whole, x)


def test_error_bars_of_complete_data_do_not_gather_it(truth, monkeypatch):
    monkeypatch.delattr("big_trcm.models.likelihood.problem.Problem.gathered")
    assert_array_equal(bt.impute(truth, rows="l2", columns="l2", std=True).std, 0)

import itertools

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import big_trcm as bt
from tests.samples import KINDS, autoregressive, dense_conditional_mean, hide, operator_and_matrix

X = hide(np.random.default_rng(0).normal(size=(23, 7)), 0.35)
X[4] = X[:, 2] = np.nan
RAGGED = da.from_array(X, ((1, 9, 13), (4, 1, 2)))
# Every iteration is a round trip on a cluster, and the solver needs at most one for each gap.
FEW_GAPS = da.where(np.arange(23 * 7).reshape(23, 7) % 20 == 0, np.nan, da.nan_to_num(RAGGED))
SEVERAL_BLOCKS = "12kB"


def check(x, kinds, **options):
    operators, matrices = zip(*map(operator_and_matrix, kinds, x.shape), strict=True)
    result = bt.conditional_mean(x, *operators, mean=0.5, **options)
    values = np.asarray(x)
    assert result.converged
    assert_allclose(result.filled, dense_conditional_mean(values, matrices, 0.5), atol=1e-7)
    assert_array_equal(np.asarray(result)[~np.isnan(values)], values[~np.isnan(values)])
    return result


@pytest.mark.parametrize("kinds", list(itertools.product(KINDS, KINDS)), ids="-".join)
def test_every_pair_matches_the_kronecker_formula(kinds):
    check(X, kinds)
    check(X.T, kinds)
    check(RAGGED, kinds, memory=SEVERAL_BLOCKS)


@pytest.mark.parametrize("kinds", list(zip(KINDS, np.roll(KINDS, 1), strict=True)), ids="-".join)
def test_on_a_cluster(cluster, kinds):
    check(FEW_GAPS, kinds, memory=SEVERAL_BLOCKS)


def test_solver_vectors_in_scratch(scheduler, tmp_path):
    result = check(RAGGED, ["precision", "diagonal"], memory="3kB", scratch=tmp_path)
    assert result.n_passes > 5 * result.n_iter


@pytest.mark.parametrize("memory", [None, "20kB"])
def test_any_number_of_axes(memory):
    x = hide(np.random.default_rng(0).normal(size=(3, 11, 4, 3)), 0.4)
    check(da.from_array(x, 2), ["dense", "cholesky", "low rank", "precision"], memory=memory)


def test_stacked_rows_plain_matrices_and_a_mean_in_terms(tmp_path):
    rng = np.random.default_rng(0)
    values = hide(rng.normal(size=(5, 3, 4)))
    x = xr.DataArray(values, dims=("time", "lat", "lon"), coords={"lat": [10, 20, 30]}, name="v")
    space, time = autoregressive(12, 0.7), autoregressive(5, -0.4)
    mean = (rng.normal(size=(3, 4)), rng.normal(size=(5, 1, 1)), rng.normal(size=(3, 1)))
    result = bt.conditional_mean(x, space, time, mean=mean, out=tmp_path / "out.zarr")
    expected = x.copy(data=dense_conditional_mean(values, [time, space], sum(mean)))
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "out.zarr").v, expected)
    result.save(tmp_path / "saved.zarr")
    xr.testing.assert_allclose(bt.load(tmp_path / "saved.zarr").filled, expected)


@pytest.mark.parametrize("memory", [None, SEVERAL_BLOCKS])
def test_complete_data_comes_back_as_it_is(memory):
    x = np.nan_to_num(X)
    result = bt.conditional_mean(x, autoregressive(23, 0.5), np.eye(7), memory=memory)
    assert_array_equal(result.filled, x)


def test_labelled_arguments_are_matched_by_label():
    labels, covariance, means = list("abcdefg"), operator_and_matrix("dense", 7)[1], np.arange(7.0)
    x = pd.DataFrame(X[5:12], columns=labels)
    expected = dense_conditional_mean(x.values, [np.eye(7), covariance], means[:, None])
    reversed_covariance = pd.DataFrame(covariance, labels, labels).iloc[::-1, ::-1]
    by_row = pd.Series(means)[::-1]
    assert_allclose(bt.conditional_mean(x, np.eye(7), reversed_covariance, mean=by_row), expected)
    array, by_row = xr.DataArray(x, dims=("i", "j")), xr.DataArray(means, dims="i")
    assert_allclose(bt.conditional_mean(array, np.eye(7), covariance, mean=by_row), expected)
    with pytest.raises(ValueError, match="does not match"):
        bt.conditional_mean(x.add_prefix("x"), np.eye(7), reversed_covariance)


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_units_do_not_matter(unit):
    matrices = autoregressive(23, 0.7), autoregressive(7, 0.5)
    result = bt.conditional_mean(X * unit, *(matrix * unit**2 for matrix in matrices))
    assert_allclose(result.filled / unit, dense_conditional_mean(X, matrices), atol=1e-7)


def test_stopping_short_is_reported():
    with pytest.warns(bt.ConvergenceWarning, match="after 2 iterations"):
        result = bt.conditional_mean(X, autoregressive(23, 0.9), autoregressive(7, 0.9), max_iter=2)
    assert not result.converged


@pytest.mark.parametrize(
    ("covariances", "options", "message"),
    [
        ([np.eye(7), np.eye(23)], {}, "row_covariance has size 7"),
        ([np.eye(23), np.eye(7), np.eye(2)], {}, "3 covariances"),
        ([np.eye(23), np.eye(7)], {"mean": np.zeros(23)}, r"shape \(n, 1\)"),
        ([np.eye(23), np.eye(7)], {"rtol": 0}, "rtol=0"),
        ([np.eye(23), np.eye(7)], {"max_iter": 0}, "max_iter=0"),
    ],
)
def test_bad_arguments(covariances, options, message):
    with pytest.raises(ValueError, match=message):
        bt.conditional_mean(X, *covariances, **options)


def test_wide_halos_give_way_to_whole_columns(monkeypatch):
    narrow = check(X, ["cholesky", "identity"], memory="14kB")
    monkeypatch.setattr("big_trcm.conditioning.coupled._WIDEST_HALO", 1)
    wide = check(X, ["cholesky", "identity"], memory="14kB")
    assert wide.n_passes > narrow.n_passes + narrow.n_iter


def test_a_group_too_large_for_a_task_is_solved_across_blocks():
    x = hide(np.random.default_rng(0).normal(size=(80, 7)), 0.02)
    result = check(x, ["blocks", "identity"], memory=SEVERAL_BLOCKS)
    assert result.n_passes > 4 + result.n_iter


def test_an_operator_of_the_users_own():
    dense = bt.Dense(autoregressive(23, 0.7))

    class Wrapped:
        size = 23
        matmul, solve, whiten = dense.matmul, dense.solve, dense.whiten
        precision_diagonal, log_determinant = dense.precision_diagonal, dense.log_determinant
        scaled, to_dense = dense.scaled, dense.to_dense

    for draws in None, 2:
        assert_allclose(
            bt.conditional_mean(X, Wrapped(), np.eye(7), draws=draws),
            bt.conditional_mean(X, dense, np.eye(7), draws=draws),
            atol=1e-8,
        )

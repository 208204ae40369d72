import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import big_trcm as bt
from big_trcm.inference import sphered, testing
from tests.samples import autoregressive, hide

GROUPS = np.repeat([0, 1], 6)
ROOTS = [np.linalg.cholesky(autoregressive(size, 0.6)) for size in (30, 12)]
X = ROOTS[0] @ np.random.default_rng(0).normal(size=(30, 12)) @ ROOTS[1].T


def group_means(x):
    return np.repeat(np.nanmean(x.reshape(-1, 2, 6), axis=2), 6, axis=1)


def test_the_steps_match_a_flip_flop_on_scikit_learns_graphical_lasso():
    lasso = pytest.importorskip("sklearn.covariance").graphical_lasso
    centered = X - X.mean(axis=0) - X.mean(axis=1, keepdims=True) + X.mean()
    signal = group_means(centered)
    noise = centered - signal
    unit, right = noise / noise.std(), np.eye(12)
    for _ in range(15):
        left = lasso(unit @ right @ unit.T / 12 + 0.3 * np.eye(30), 0.3, enet_tol=1e-7)[1]
        right = lasso(unit.T @ left @ unit / 30 + 0.3 * np.eye(12), 0.3, enet_tol=1e-7)[1]
    white = scipy.linalg.sqrtm(left) @ noise @ scipy.linalg.sqrtm(right)
    white -= group_means(white)
    expected = signal + white * noise.std() / white.std()
    assert np.abs(expected - centered).max() > 0.5
    assert_allclose(bt.decorrelate(X, GROUPS, penalty=0.3), expected, atol=0.03)


def test_the_method_is_the_t_test_of_the_decorrelated_data_whatever_the_order_and_units():
    white = bt.decorrelate(X, GROUPS)
    expected = scipy.stats.ttest_ind(white[:, 6:], white[:, :6], axis=1).statistic
    table = bt.row_tests(X[::-1, ::-1] * 1e-9, GROUPS[::-1], method="sphered")
    assert_allclose(table.statistic[::-1], expected, rtol=1e-2)
    assert "too few" in table.attrs["note"]


def test_central_matching_undoes_a_known_scale():
    statistics = scipy.stats.t.ppf((np.arange(5000) + 0.5) / 5000, 48)
    ones = np.ones(5000)
    matched = sphered.centrally_matched(
        testing.Tests(None, 0 * ones, 1.7 * statistics, ones, 48 * ones)
    )
    assert_allclose(matched.statistic, statistics, rtol=1e-3)
    assert_allclose(matched.p_value, 2 * scipy.stats.t.sf(np.abs(statistics), 48), rtol=1e-2)


def test_an_effect_shared_by_a_whole_group_of_rows_is_kept(monkeypatch):
    monkeypatch.setattr(sphered, "GROUP_ROWS", 10)
    x = X + np.outer(np.arange(30) < 10, 5 * GROUPS)
    before, after = (np.diff(group_means(y))[:, 5] for y in (x, bt.decorrelate(x, GROUPS)))
    assert_allclose(after, before - before.mean(), atol=1e-10)


def test_gaps_labels_and_untestable_rows_survive_into_a_store(tmp_path, scheduler):
    values = hide(X, 0.1)
    values[0], values[1] = np.nan, 7
    x = xr.DataArray(values, {"gene": np.arange(30) + 100}, ("gene", "array"), name="level")
    bt.decorrelate(x.chunk(7), GROUPS, out=tmp_path / "white.zarr")
    stored = bt.open_array(tmp_path / "white.zarr").compute()
    xr.testing.assert_allclose(stored, bt.decorrelate(x, GROUPS))
    xr.testing.assert_equal(stored.isnull(), x.isnull())
    assert (stored[1] == 7).all()
    with pytest.raises(FileExistsError):
        bt.decorrelate(x, GROUPS, out=tmp_path / "white.zarr")


def test_eta_gives_the_variance_of_simulated_z_statistics():
    groups, covariance = np.repeat([0, 1], 25), np.kron(np.eye(5), autoregressive(10, 0.5))
    x = np.random.default_rng(0).multivariate_normal(np.zeros(50), covariance, 20_000)
    differences = x[:, 25:].mean(axis=1) - x[:, :25].mean(axis=1)
    assert bt.eta(covariance, groups) == pytest.approx(differences.var(), rel=0.03)
    assert bt.eta(bt.Dense(covariance), groups) == pytest.approx(bt.eta(covariance, groups))
    names = [f"s{k}" for k in range(50)]
    shuffled = pd.Series(groups, names).sample(frac=1, random_state=0)
    labelled = pd.DataFrame(covariance, names, names)
    assert bt.eta(labelled[::-1], shuffled) == pytest.approx(bt.eta(covariance, groups))

"""Using a path: points between the knots, choosing one, and saving."""

import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import stats
from sklearn.linear_model import Lasso
from sklearn.metrics import log_loss

import big_trcm as bt
from tests.regression.oracles import MODELS, simulate


def test_between_knots_the_curve_is_followed():
    x, y = simulate("binomial", 80, 30)
    path = bt.dglars_path(x, y, "binomial", max_iter=5)
    middle = path.gamma[:2].mean()
    ended = bt.dglars_path(x, y, "binomial", gamma_min=middle).coef.toarray()[-1]
    np.testing.assert_allclose(path.coefficients(middle), ended)
    assert not np.allclose(path.coef[:2].mean(axis=0), ended)
    np.testing.assert_allclose(path.predict(x, np.inf), y.mean())
    with pytest.raises(ValueError, match="beyond the end"):
        path.predict(x, 0)
    with pytest.raises(ValueError, match="29 predictors"):
        path.predict(x[:, 1:], middle)
    with pytest.raises(ValueError, match="impute"):
        path.predict(x * np.nan, middle)
    with pytest.raises(ValueError, match="For one sample"):
        path.predict(x[0], middle)
    with pytest.raises(ValueError, match="cv=10"):
        path.select("cv")


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_criteria_come_from_the_likelihood(family, link):
    x, y = simulate(family, 60, 5)
    path = bt.dglars_path(x, y, family, link=link)
    mean, dispersion = path.predict(x, path.gamma[3]), path.deviance[3] / 60
    likelihood, extra = {
        "gaussian": lambda: (stats.norm.logpdf(y, mean, np.std(y - mean)), 1),
        "binomial": lambda: (stats.bernoulli.logpmf(y, mean), 0),
        "poisson": lambda: (stats.poisson.logpmf(y, mean), 0),
        "gamma": lambda: (stats.gamma.logpdf(y, 1 / dispersion, scale=mean * dispersion), 1),
    }[family]()
    expected = -2 * likelihood.sum() + np.array([2, np.log(60)]) * (4 + extra)
    np.testing.assert_allclose([path.aic[3], path.bic[3]], expected)
    assert path.select("bic") == path.gamma[path.bic.argmin()]


@pytest.mark.parametrize("n_predictors", [98, 300])
def test_criteria_do_not_choose_the_saturated_fit(n_predictors):
    x, y = simulate("gaussian", 100, n_predictors)
    path = bt.lars_path(x, y)
    assert 3 <= np.count_nonzero(path.coefficients("bic")) < 15
    assert np.count_nonzero(path.coefficients("aic")) < 50


def test_criteria_choose_an_exact_gamma_fit():
    x, _ = simulate("gaussian", 40, 6)
    path = bt.dglars_path(x, np.exp(x[:, 0] - x[:, 1]), "gamma", link="log")
    np.testing.assert_allclose(path.coefficients("bic"), [1, -1, 0, 0, 0, 0], atol=1e-6)
    assert path.bic[-1] < -1000


@pytest.mark.parametrize("fit", [lambda x, y: bt.dglars_path(x, y, "gamma"), bt.ridge_path])
def test_a_path_can_be_shared_without_its_samples(fit, tmp_path):
    x, y = simulate("gamma", 40, 5)
    path = fit(x, y)
    path.without_samples().save(tmp_path / "path.zarr")
    for _, node in zarr.open_group(tmp_path / "path.zarr").members(max_depth=None):
        if isinstance(node, zarr.Array) and node.dtype == float:
            assert not np.isin(node[...], np.append(x, y)).any()
    shared = bt.load(tmp_path / "path.zarr")
    np.testing.assert_allclose(shared.predict(x, "aic"), path.predict(x, "aic"))
    middle = path.gamma[:2].mean()
    np.testing.assert_allclose(shared.predict(x, middle), path.predict(x, middle), rtol=0.1)


def test_cross_validation_matches_separate_fits_and_shares_passes():
    x, y = simulate("binomial", 60, 1500)
    folds = np.arange(60) % 5
    path = bt.dglars_path(x, y, "binomial", max_iter=15, cv=folds)
    gamma, losses, n_passes = path.cv.gamma.to_numpy()[::9] * np.sqrt(0.8), [], 0
    for held in np.eye(5, dtype=bool)[:, folds]:
        alone = bt.dglars_path(x[~held], y[~held], "binomial", gamma_min=gamma[-1])
        losses.append([2 * log_loss(y[held], alone.predict(x[held], g)) for g in gamma])
        n_passes += alone.n_passes
    np.testing.assert_allclose(path.cv.deviance[::9], np.mean(losses, axis=0))
    np.testing.assert_allclose(path.cv.std_error[::9], stats.sem(losses))
    assert path.n_passes <= n_passes / 3


def test_cross_validation_finds_the_true_predictors():
    x, y = simulate("poisson", 200, 40)
    path = bt.dglars_path(x, y, "poisson", cv=5, max_iter=25)
    assert path.select("cv_1se") > path.select("cv") == path.cv.gamma[path.cv.deviance.idxmin()]
    assert path.coefficients("cv_1se")[:3].all()


def test_unscaled_folds_share_scikit_learns_alpha():
    x, y = simulate("gaussian", 40, 10)
    folds = np.arange(40) % 4
    gamma, deviance, _ = bt.lars_path(x, y, method="lasso", scale=False, cv=folds).cv.iloc[40]
    model, squares = Lasso(gamma / 40, tol=1e-13), []
    for held in np.eye(4, dtype=bool)[:, folds]:
        squares.append((model.fit(x[~held], y[~held]).predict(x[held]) - y[held]) ** 2)
    assert deviance == pytest.approx(np.mean(squares))


def test_the_inverse_link_has_no_mean_far_from_the_data():
    x, y = simulate("gamma", 50, 3)
    with pytest.warns(UserWarning, match="link='log'"):
        assert np.isnan(bt.dglars_path(x, y, "gamma").predict([[1e3, 0, 0]], 0))


@pytest.mark.parametrize(
    "fit",
    [
        lambda x, y: bt.dglars_path(x, y, "poisson", cv=3),
        lambda x, y: bt.lars_path(x, y, cv=3, gamma_min=1e9),
        bt.ridge_path,
    ],
)
def test_a_saved_path_predicts_the_same(fit, tmp_path):
    x, y = simulate("poisson", 40, 5)
    x = pd.DataFrame(x, columns=[*"abcde"])
    path = fit(x, y)
    path.save(tmp_path / "path.zarr")
    loaded = bt.load(tmp_path / "path.zarr")
    assert repr(loaded) == repr(path)
    pd.testing.assert_series_equal(loaded.predict(x, "cv"), path.predict(x, "cv"))

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import Ridge, RidgeCV

import big_trcm as bt
from tests.regression.oracles import simulate


@pytest.mark.parametrize("shape", [(40, 8), (20, 300)])
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array, da.from_array])
def test_matches_scikit_learn(shape, kind):
    x, y = simulate("gaussian", *shape)
    x[:, 4], x[:, 5] = 7, x[:, 0]
    path = bt.ridge_path(kind(x), y, [0.01, 1, 100], scale=False)
    for gamma, intercept, coef in zip(path.gamma, path.intercept, path.coef, strict=True):
        peer = Ridge(gamma).fit(x, y)
        np.testing.assert_allclose([intercept, *coef], [peer.intercept_, *peer.coef_], atol=1e-8)
    np.testing.assert_allclose(path.predict(kind(x), 5), Ridge(5).fit(x, y).predict(x))
    left_out = RidgeCV(path.gamma, store_cv_results=True).fit(x, y).cv_results_
    np.testing.assert_allclose(path.cv.deviance, left_out.mean(axis=0), rtol=1e-6)


def test_scaled_float32_with_an_offset_in_little_memory():
    x, y = simulate("gaussian", 20, 3000)
    x = (x + 1e4).astype(np.float32)
    centered = x - x.mean(axis=0, dtype=float)
    norms = np.linalg.norm(centered, axis=0)
    path = bt.ridge_path(da.from_array(x, (7, 400)), y, memory="400kB")
    peer = Ridge(path.select("cv")).fit(centered / norms, y)
    np.testing.assert_allclose(path.coefficients("cv") * norms, peer.coef_, atol=1e-9)
    np.testing.assert_allclose(path.predict(x, "cv"), peer.predict(centered / norms), atol=1e-7)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("unit", "advice"), [(1e200, "other units"), (1e-200, "other units"), (np.nan, "impute")]
)
def test_unusable_predictors_are_refused(kind, unit, advice):
    x, y = simulate("gaussian", 20, 4)
    x[1:, 2] = 0
    x[0, 2] = -unit
    with pytest.raises(ValueError, match=f"Predictor 2 .*{advice}"):
        bt.ridge_path(kind(x), y)


@pytest.mark.parametrize(
    "options", [{"gamma": [0, 1]}, {"gamma": "cv"}, {"rank": 9}, {"memory": "1kB"}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        bt.ridge_path(*simulate("gaussian", 40, 8), **options)


@pytest.mark.parametrize("shape", [(40, 8), (20, 60)])
@pytest.mark.parametrize("ratio", [1e5, 1e11, 1e30])
def test_unscaled_predictors_keep_their_digits_whatever_their_units(shape, ratio):
    x, y = simulate("gaussian", *shape)
    x[:, 5] = 7
    units = np.ones(shape[1])
    units[[2, 6]] = ratio, ratio**0.5
    path = bt.ridge_path(x * units, y, [0.5], scale=False)
    z = x - x.mean(axis=0)
    exact = np.linalg.solve(z.T @ z + np.diag(0.5 / units**2), z.T @ y)
    np.testing.assert_allclose(path.coef[0] * units, exact, atol=1e-7)
    np.testing.assert_allclose(path.predict(x * units, 0.5), y.mean() + z @ exact, atol=1e-7)

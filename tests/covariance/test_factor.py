import numpy as np
import pytest
from sklearn.decomposition import FactorAnalysis

from big_trcm.covariance.factor import factor_from_covariance, factor_from_data


def draw(size, n_samples, rank, seed=0):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(size, rank)) @ rng.normal(size=(rank, n_samples))
    x = shared + rng.uniform(0.5, 2, (size, 1)) * rng.normal(size=(size, n_samples))
    return x - x.mean(axis=1, keepdims=True)


def deviance(covariance, x):
    return np.linalg.slogdet(covariance)[1] + np.mean(np.sum(x * np.linalg.solve(covariance, x), 0))


@pytest.mark.parametrize("shape", [(20, 300), (150, 40)])
def test_likelihood_is_as_high_as_scikit_learns(shape):
    x = draw(*shape, rank=3)
    peer = FactorAnalysis(3, tol=1e-8, svd_method="lapack").fit(x.T).get_covariance()
    for fit in factor_from_data(x, 3), factor_from_covariance(x @ x.T / shape[1], shape[1], 3):
        assert deviance(fit.to_dense(), x) < deviance(peer, x) + 1e-5


@pytest.mark.parametrize(("size", "n_samples", "rank"), [(30, 500, 4), (400, 60, 7), (40, 200, 1)])
def test_rank_is_found_in_any_units(size, n_samples, rank):
    x, units = draw(size, n_samples, rank), np.logspace(-4, 4, size)
    fit = factor_from_data(x)
    assert fit.loadings.shape[1] == rank
    rescaled = factor_from_data(x * units[:, None]).scaled(1 / units)
    np.testing.assert_allclose(rescaled.to_dense(), fit.to_dense(), atol=1e-6)


def test_a_start_is_never_made_worse():
    x = draw(25, 80, 5)
    start = factor_from_data(x, 3)
    again = factor_from_data(x, 3, start, rtol=1.0)
    assert deviance(again.to_dense(), x) <= deviance(start.to_dense(), x) + 1e-12


def test_copied_and_constant_entries_keep_some_noise():
    x = draw(8, 50, 2)
    x[1], x[2] = x[0], 0
    fit = factor_from_data(x, 3)
    assert fit.noise.min() > 1e-4 * x.var()

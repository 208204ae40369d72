import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.signal

from big_trcm.covariance.autoregressive import (
    Autoregression,
    autoregressive_covariance,
    fit_autoregression,
    lag_moments,
    lag_moments_of,
    run_depths,
)


def series(size, n_samples, seed=0):
    """x[t] = 1.2 x[t-1] - 0.5 x[t-2] + noise of unit variance."""
    noise = np.random.default_rng(seed).normal(size=(size + 200, n_samples))
    return scipy.signal.lfilter([1], [1, -1.2, 0.5], noise, axis=0)[200:]


def test_first_order_is_a_power_of_the_lag_within_each_run():
    runs = np.array(list("aaaabbbaa"))
    dense = Autoregression(2.0, np.array([0.7])).operator(run_depths(9, runs)).to_dense()
    blocks = [2 * scipy.linalg.toeplitz(0.7 ** np.arange(length)) for length in (4, 3, 2)]
    np.testing.assert_allclose(dense, scipy.linalg.block_diag(*blocks), atol=1e-12)


def test_order_and_coefficients_are_recovered_and_the_covariance_is_stationary():
    covariance = autoregressive_covariance(lag_moments(series(60, 400), 10))
    last = covariance.factor[[-1]].data
    np.testing.assert_allclose(last, [0.5, -1.2, 1], atol=0.03)
    dense = covariance.to_dense()
    np.testing.assert_allclose(dense, scipy.linalg.toeplitz(dense[0]), atol=1e-10)


def test_moments_add_and_agree_with_those_from_a_covariance():
    x, runs = series(30, 12), np.repeat([0, 1, 2], [20, 1, 9])
    added = lag_moments(x[:, :5], 4, runs) + lag_moments(x[:, 5:], 4, runs)
    whole = lag_moments_of(x @ x.T / 12, 12, 4, runs)
    np.testing.assert_allclose(added.products, whole.products)
    assert added.counts.sum() == x.size


def test_fit_is_close_to_the_maximum_of_the_dense_likelihood():
    x, runs = series(40, 10), np.repeat([0, 1], 20)

    def deviance(process):
        dense = process.operator(run_depths(40, runs)).to_dense()
        return 10 * np.linalg.slogdet(dense)[1] + np.sum(x * np.linalg.solve(dense, x))

    best = scipy.optimize.minimize(
        lambda free: deviance(Autoregression(np.exp(free[0]), np.tanh(free[1:]))), np.zeros(3)
    )
    assert deviance(fit_autoregression(lag_moments(x, 5, runs), order=2)) < best.fun + 0.5


@pytest.mark.parametrize(
    "x", [np.zeros((9, 2)), np.ones((9, 2)), np.sin(np.arange(50.0))[:, None], np.ones((1, 3))]
)
def test_degenerate_series_still_give_a_positive_definite_covariance(x):
    assert np.isfinite(autoregressive_covariance(lag_moments(x, 6)).log_determinant())

import functools
import itertools
import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import big_trcm as bt
from big_trcm.conditioning import determinants
from big_trcm.conditioning.likelihood import log_likelihood
from tests.samples import KINDS, autoregressive, hide, operator_and_matrix

X = hide(np.random.default_rng(0).normal(size=(23, 7)), 0.35)
X[4] = X[:, 2] = np.nan


def textbook(x, matrices, mean=0.0):
    residuals = (np.asarray(x) - mean).ravel()
    seen = ~np.isnan(residuals)
    covariance = functools.reduce(np.kron, matrices)[np.ix_(seen, seen)]
    return multivariate_normal(cov=covariance).logpdf(residuals[seen])


def check(x, kinds, **options):
    operators, matrices = zip(*map(operator_and_matrix, kinds, x.shape), strict=True)
    value = log_likelihood(x, operators, mean=0.5, **options)
    assert_allclose(value, textbook(x, matrices, 0.5), rtol=1e-8)
    assert value.standard_error == 0


@pytest.mark.parametrize("kinds", list(itertools.product(KINDS, KINDS)), ids="-".join)
def test_every_pair_matches_the_marginal_density(kinds):
    check(X, kinds)
    check(np.nan_to_num(X.T), kinds)


@pytest.mark.parametrize("kinds", list(zip(KINDS, np.roll(KINDS, 2), strict=True)), ids="-".join)
def test_in_blocks(kinds):
    check(da.from_array(X, (9, 4)), kinds, memory="12kB", rtol=1e-5)


def test_three_axes(scheduler):
    x = hide(np.random.default_rng(0).normal(size=(3, 16, 4)))
    x[1] = np.nan
    check(x, ["diagonal", "blocks", "low rank"], memory="16kB")


def test_cells_without_a_mean_are_left_out():
    matrices, mean = [autoregressive(23, 0.5), np.eye(7)], np.where(np.arange(7) == 3, np.nan, 1)
    assert_allclose(log_likelihood(X, matrices, mean=mean), textbook(X, matrices, mean))


def test_units_shift_it_by_their_logarithm():
    matrices, unit = [autoregressive(23, 0.7), autoregressive(7, 0.5)], 1e100
    value = log_likelihood(X * unit, [matrix * unit for matrix in matrices])
    assert_allclose(value + np.isfinite(X).sum() * np.log(unit), textbook(X, matrices))


@pytest.mark.parametrize("columns", ["dense", "diagonal"])
def test_an_estimate_is_within_its_error_and_ignores_the_blocks(monkeypatch, columns):
    monkeypatch.setattr(determinants, "MOST_EXACT", 8)
    monkeypatch.setattr(determinants, "count_probes", lambda n_gaps: 4)
    monkeypatch.setattr(determinants, "QUADRATURE_RTOL", 1e-2)
    operators, matrices = zip(
        *map(operator_and_matrix, ["precision", columns], X.shape), strict=True
    )
    whole = log_likelihood(X, operators)
    assert 0 < abs(whole - textbook(X, matrices)) < 4 * whole.standard_error < 10
    assert_allclose(log_likelihood(X, operators, memory="14kB", rtol=1e-4), whole, rtol=1e-4)
    assert log_likelihood(X, operators, seed=1) != whole
    assert pickle.loads(pickle.dumps(whole)).standard_error == whole.standard_error


def test_stopping_short_is_reported():
    with pytest.warns(bt.ConvergenceWarning):
        log_likelihood(X, [autoregressive(23, 0.9), autoregressive(7, 0.9)], max_iter=2)

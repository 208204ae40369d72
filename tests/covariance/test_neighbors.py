import numpy as np
import pytest
from numpy.testing import assert_allclose

from big_trcm.covariance.neighbors import neighbor_covariance
from tests.samples import autoregressive


def test_each_row_is_regressed_on_its_most_correlated_earlier_rows():
    samples = np.random.default_rng(0).normal(size=(400, 30))
    covariance = neighbor_covariance(samples, np.ones(400), n_neighbors=5, ridge=0.3)
    directions = samples / np.linalg.norm(samples, axis=1, keepdims=True)
    correlations, factor = directions @ directions.T, covariance.factor.toarray()
    assert sorted(covariance.order) == list(range(400))
    for turn, row in enumerate(covariance.order):
        earlier = covariance.order[:turn]
        best = earlier[np.argsort(-np.abs(correlations[row, earlier]))[:5]]
        assert set(np.flatnonzero(factor[row])) == {row, *best}
        c = correlations[row, best]
        ridges = np.diag(0.3 * np.arange(1, len(best) + 1) * (1 - c**2) / c**2)
        weights = np.linalg.solve(correlations[np.ix_(best, best)] + ridges, c)
        assert_allclose(-factor[row, best] / factor[row, row], weights, atol=1e-4)


def test_with_many_samples_it_recovers_the_covariance():
    scales = np.linspace(1, 3, 12)
    truth = autoregressive(12, -0.8) * np.outer(scales, scales)
    samples = np.linalg.cholesky(truth) @ np.random.default_rng(0).normal(size=(12, 100_000))
    estimate = neighbor_covariance(samples, samples.var(axis=1), n_neighbors=11, ridge=1e-6)
    assert_allclose(estimate.to_dense(), truth, atol=0.15)


@pytest.mark.parametrize("samples", [np.zeros((9, 4)), np.ones((9, 4)), np.eye(9), np.ones((1, 1))])
def test_degenerate_rows_still_give_a_positive_definite_matrix(samples):
    estimate = neighbor_covariance(samples, np.ones(len(samples)), n_neighbors=12, ridge=1e-3)
    assert np.linalg.eigvalsh(estimate.to_dense()).min() > 0

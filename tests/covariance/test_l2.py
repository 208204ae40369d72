import numpy as np
import pytest
from numpy.testing import assert_allclose

from big_trcm.covariance.l2 import l2_from_moments, l2_from_samples


@pytest.mark.parametrize("shape", [(6, 30), (30, 6)])
def test_both_routes_zero_the_gradient_of_the_penalized_likelihood(shape):
    samples, n, penalty = np.random.default_rng(0).normal(size=shape), shape[1], 0.7
    gram = samples @ samples.T
    for estimate in (l2_from_moments(gram / n, n, penalty), l2_from_samples(samples, penalty, 99)):
        covariance = estimate.to_dense()
        gradient = n / 2 * covariance - gram / 2 - 2 * penalty * np.linalg.inv(covariance)
        assert_allclose(gradient, 0, atol=1e-10)


def test_a_lower_rank_keeps_the_leading_eigenvalues_and_the_trace():
    samples = np.random.default_rng(0).normal(size=(30, 12))
    whole, cut = (l2_from_samples(samples, 0.7, rank).to_dense() for rank in (99, 3))
    assert_allclose(np.linalg.eigvalsh(cut)[-3:], np.linalg.eigvalsh(whole)[-3:])
    assert np.trace(cut) == pytest.approx(np.trace(whole))

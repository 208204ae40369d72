from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.sparse.csgraph import connected_components

from big_trcm.covariance.edge_search import as_bands
from big_trcm.covariance.glasso_data import StreamedMoments
from big_trcm.covariance.l1 import l1_from_blocks, l1_from_moments
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Dense, Identity
from tests.covariance.test_glasso import modules, violations
from tests.samples import autoregressive


def blocks_of(engine, x):
    return row_blocks(engine, x, Layout(x.shape, (0,), (1,)), x.dtype)


@pytest.mark.parametrize("seed", range(3))
def test_any_start_reaches_the_same_optimum(seed):
    s = np.cov(modules(40, 15, seed=seed))
    other = l1_from_moments(np.cov(modules(40, 15, seed=9)), 0.01)
    for start in None, other, Identity(40), Dense(1e6 * autoregressive(40, -0.99)):
        found = l1_from_moments(s, 0.05, start, rtol=1e-9)
        assert violations(found.precision, s, 0.05).max() <= 1e-9


@pytest.mark.parametrize("transpose", [False, True])
def test_blocks_are_not_centred_again_and_may_be_zero(transpose):
    x = modules(70, 90) - 99.8
    x[3] = 0
    with Engine("2MB") as engine:
        blocks = blocks_of(engine, x.T if transpose else x)
        found, is_approximate = l1_from_blocks(engine, blocks, 0.6, transpose=transpose)
    assert not is_approximate
    assert violations(found.precision, x @ x.T / 90, 0.6).max() <= 1e-6


def test_the_approximation_cuts_the_correlation_of_a_smooth_field_tenfold():
    noise = np.random.default_rng(0).standard_normal((10, 11, 12, 1200), np.float32)
    field = gaussian_filter(noise, (1.25, 1.25, 1.25, 0), mode="wrap")
    x = (field / field.std() + 0.02 * noise[..., ::-1]).reshape(-1, 1200)
    with Engine() as engine:
        found, is_approximate = l1_from_blocks(engine, blocks_of(engine, x), 0.01, max_exact=500)
    white = found.whiten(x).reshape(field.shape)
    assert is_approximate
    for axis in range(3):
        before, after = ((z * np.roll(z, 1, axis)).mean() / z.var() for z in (field, white))
        assert abs(after) < before / 10


@pytest.mark.parametrize("alpha", [0.2, 0.4, 0.5, 0.7])
def test_screening_is_exact_whether_or_not_a_giant_cuts_it_short(alpha):
    rng = np.random.default_rng(0)
    x = modules(400, 200, size=3) - 100
    x[rng.random(400) < 0.9] += 2 * rng.normal(size=200) * (alpha < 0.7)
    x /= x.std(axis=1, keepdims=True)
    with Engine("1MB") as engine:
        banded = as_bands(engine, blocks_of(engine, x), transpose=False)
        search = StreamedMoments.of_centred(engine, banded, 400).search
        labels = replace(search, rule=replace(search.rule, threshold=alpha)).components()
    expected = connected_components(abs(x @ x.T / 200) > alpha)[1]
    np.testing.assert_array_equal(np.unique(labels, return_inverse=True)[1], expected)

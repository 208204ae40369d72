import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import big_trcm as bt
from big_trcm.engine.passes import Engine
from big_trcm.models import patchwise
from big_trcm.models.factors import Settings
from big_trcm.models.pieces import Frame, Patches
from tests.samples import autoregressive, hide, low_rank


def as_patches(x, n_patches=1):
    blocks, width = np.array_split(x.astype("f4"), n_patches), x.shape[1]
    sizes, frame = [len(block) for block in blocks], Frame(np.ones(width), seed=0)
    return Patches(blocks, [None] * n_patches, sizes, np.isnan(x).sum(), frame, np.zeros(width))


def converge(x, structures, penalty, n_patches):
    patches = as_patches(x, n_patches)
    settings = Settings(structures, penalty, ridge=0.2, n_neighbors=5)
    start = patchwise.Progress(patchwise.begin(patches))
    done = patchwise.converge(Engine(), patches, start, settings, rtol=1e-5, max_iter=1000)
    assert done.change <= 1e-5
    return done.state


@pytest.mark.parametrize("share", [0.2, 0.7])
def test_marginal_em_zeroes_the_gradient_of_the_observed_likelihood(share):
    white = np.random.default_rng(0).normal(size=(150, 5))
    x = hide(white @ np.linalg.cholesky(autoregressive(5, 0.7)).T, share)
    x = x[~np.isnan(x).all(axis=1)]
    state, penalty = converge(x, ("identity", "l2"), 0.5, n_patches=3), 0.5
    covariance, mean = state.shared.factor.to_dense(), state.shared.mean
    precision = np.linalg.inv(covariance)
    of_covariance, of_mean = 2 * penalty * precision @ precision @ precision, np.zeros(5)
    for row in x:
        seen = ~np.isnan(row)
        inverse = np.linalg.inv(covariance[np.ix_(seen, seen)])
        pull = inverse @ (row - mean)[seen]
        of_covariance[np.ix_(seen, seen)] += (np.outer(pull, pull) - inverse) / 2
        of_mean[seen] += pull
    assert_allclose(of_covariance / len(x), 0, atol=1e-3)
    assert_allclose(of_mean / len(x), 0, atol=1e-3)


def test_l2_on_both_sides_reaches_the_closed_form():
    x, penalty = low_rank(20, 8), 2.0
    model = bt.fit_trcm(x, "l2", "l2", penalty, rtol=1e-5, max_iter=2000)
    residuals = x - x.mean(axis=0) - x.mean(axis=1, keepdims=True) + x.mean()
    assert_allclose(x - model.row_mean[:, None] - model.column_mean, residuals, atol=1e-4)

    (n, p), unit = x.shape, residuals.std()
    u, d, vt = np.linalg.svd(residuals / unit, full_matrices=False)
    s, delta = 4 * penalty, n - p
    g = 2 * n * p * s / ((n + p) * d**2 + np.sqrt(delta**2 * d**4 + 4 * n * p * s**2))
    shared = 2 * g**2 / (delta + np.sqrt(delta**2 + 4 * g**2))
    outside = np.sqrt(s / p)
    rows = outside * np.eye(n) + u * (np.sqrt(s / shared) - outside) @ u.T
    columns = vt.T * np.sqrt(s / (shared + delta)) @ vt
    fitted = np.kron(model.row_covariance.to_dense(), model.column_covariance.to_dense())
    expected = unit**2 * np.kron(rows, columns)
    assert_allclose(fitted, expected, atol=2e-3 * expected.max())


@pytest.mark.parametrize("rows", ["identity", "diagonal", "neighbors"])
@pytest.mark.parametrize("columns", ["identity", "diagonal", "l2"])
def test_the_covariance_has_the_data_units(rows, columns):
    x = hide(7 * np.random.default_rng(0).normal(size=(400, 60)))
    model = bt.fit_trcm(x, rows, columns, penalty=1.0)
    variances = [
        np.diag(each.to_dense()) for each in (model.row_covariance, model.column_covariance)
    ]
    assert np.outer(*variances).mean() == pytest.approx(49, rel=0.12)


@pytest.mark.parametrize("share", [0.1, 0.8])
@pytest.mark.parametrize(
    "structures",
    [("identity", "l2"), ("neighbors", "l2"), ("l2", "diagonal"), ("factor", "factor")],
)
def test_a_step_stays_within_its_stated_memory(structures, share):
    x = hide(low_rank(4000, 200), share).astype("f4")
    patches = as_patches(x)
    engine, settings = Engine(), Settings(structures, 10.0, ridge=0.2, n_neighbors=12)

    def step(state):
        state = patchwise.estimate(engine, patches, state, settings)
        return patchwise.fill(engine, patches, state, settings, rtol=0.05)

    state = step(patchwise.begin(patches))
    tracemalloc.start()
    step(state)
    peak = tracemalloc.get_traced_memory()[1] + x.nbytes
    tracemalloc.stop()
    assert peak <= patchwise.peak_bytes(4000, 200, structures, share)

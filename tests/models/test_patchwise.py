import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import big_trcm as bt
from big_trcm.engine.passes import Engine
from big_trcm.models import patchwise
from big_trcm.models.factors import Settings
from tests.samples import autoregressive, dense_conditional_mean, hide, low_rank


def converge(x, structures, penalty, n_patches=1):
    blocks = np.array_split(x.reshape(len(x), -1).astype("f4"), n_patches)
    patches = patchwise.Patches(
        blocks,
        [None] * n_patches,
        [len(block) for block in blocks],
        x.shape[1:],
        int(np.isnan(x).sum()),
        np.ones(x[0].size),
        seed=0,
    )
    settings = Settings(structures, penalty, ridge=0.2, n_neighbors=5)
    state, _, change = patchwise.converge(
        Engine(), patches, patchwise.begin(patches), settings, rtol=1e-5, max_iter=1000
    )
    assert change <= 1e-5
    return state


def array_normal(covariances, n_rows):
    white = np.random.default_rng(0).normal(size=(n_rows, *map(len, covariances)))
    for axis, covariance in enumerate(covariances, start=1):
        white = np.moveaxis(np.tensordot(np.linalg.cholesky(covariance), white, (1, axis)), 0, axis)
    return white


@pytest.mark.parametrize("share", [0.2, 0.7])
def test_marginal_em_zeroes_the_gradient_of_the_observed_likelihood(share):
    x = hide(array_normal([autoregressive(5, 0.7)], 150), share)
    x = x[~np.isnan(x).all(axis=1)]
    state, penalty = converge(x, ("identity", "l2"), 0.5, n_patches=3), 0.5
    covariance, mean = state.shared.factors[0].to_dense(), state.shared.mean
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


def test_with_four_axes_every_axis_ends_up_white():
    x = array_normal([autoregressive(3, 0.6), autoregressive(4, -0.5), np.diag([1, 9])], 200)
    state = converge(x, ("identity", "l2", "l2", "l2"), 1e-9, n_patches=2)
    roots = [np.linalg.inv(np.linalg.cholesky(each.to_dense())) for each in state.shared.factors]
    white = np.einsum("nabc,ia,jb,kc->nijk", x - x.mean(axis=0), *roots)
    for axis in (1, 2, 3):
        lines = np.moveaxis(white, axis, 0).reshape(x.shape[axis], -1)
        assert_allclose(lines @ lines.T / lines.shape[1], np.eye(len(lines)), atol=1e-3)


def test_with_three_axes_gaps_get_their_conditional_mean():
    x = hide(array_normal([autoregressive(3, 0.6), autoregressive(4, 0.8)], 30))
    state = converge(x, ("identity", "l2", "l2"), 0.1)
    matrices = [np.eye(30), *(each.to_dense() for each in state.shared.factors)]
    expected = dense_conditional_mean(x, matrices, state.shared.mean.reshape(3, 4))
    assert_allclose(state.patches[0].values, expected[np.isnan(x)], atol=1e-4)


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
    "structures", [("identity", "l2"), ("neighbors", "l2"), ("l2", "diagonal")]
)
def test_a_step_stays_within_its_stated_memory(structures, share):
    x = hide(low_rank(4000, 200), share).astype("f4")
    patches = patchwise.Patches([x], [None], [4000], (200,), np.isnan(x).sum(), np.ones(200), 0)
    engine, settings = Engine(), Settings(structures, 10.0, ridge=0.2, n_neighbors=12)

    def step(state):
        state = patchwise.estimate(engine, patches, state, settings)
        return patchwise.fill(engine, patches, state, settings, rtol=0.05)

    state = step(patchwise.begin(patches))
    tracemalloc.start()
    step(state)
    peak = tracemalloc.get_traced_memory()[1] + x.nbytes
    tracemalloc.stop()
    assert peak <= patchwise.peak_bytes(4000, [200], structures, share)

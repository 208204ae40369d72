"""Default settings are accurate, and hard spectra break no solver."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import big_trcm as bt
from tests.samples import low_rank

SLOW_DECAY = 1 / np.sqrt(np.arange(1, 301))


def with_spectrum(values, n_rows=400):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (n_rows, len(values)))
    return u * values @ v.T


def svd_factors(x, rank, **options):
    found = bt.svd(x, rank, **options)
    return found.u, found.vt.T


def tucker_factors(x, rank, **options):
    return bt.tucker(x, (rank, rank), **options).factors


def test_defaults_find_a_slowly_decaying_spectrum():
    x = with_spectrum(SLOW_DECAY)
    factors, tucker = bt.svd(x, 10), bt.tucker(x, (10, 10))
    assert_allclose(factors.s, SLOW_DECAY[:10], rtol=1e-4)
    assert_allclose(factors.transform(x), factors.u * factors.s, atol=1e-12)
    least_error = np.linalg.norm(SLOW_DECAY[10:]) / np.linalg.norm(SLOW_DECAY)
    assert tucker.relative_error == pytest.approx(least_error, rel=1e-3)
    y = x[:, 0] + np.sin(np.arange(400))
    centered = x - x.mean(axis=0)
    exact = np.linalg.solve(centered.T @ centered + 0.01 * np.eye(300), centered.T @ y)
    assert_allclose(bt.ridge_path(x, y, gamma=[0.01], scale=False).coef[0], exact, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::big_trcm.ConvergenceWarning")
@pytest.mark.parametrize("factors_of", [svd_factors, tucker_factors])
def test_more_iterations_lose_neither_orthogonality_nor_accuracy(factors_of):
    values = 0.3 ** np.arange(60)
    x = with_spectrum(values)
    for max_iter in (3, 30):
        left, right = factors_of(x, 10, rtol=1e-15, max_iter=max_iter)
        assert_allclose([left.T @ left, right.T @ right], [np.eye(10)] * 2, atol=1e-12)
        assert_allclose(np.linalg.svd(left.T @ x @ right)[1], values[:10], rtol=1e-6)


@pytest.mark.parametrize("factors_of", [svd_factors, tucker_factors])
def test_signs_follow_the_data_and_not_the_arithmetic(factors_of):
    x = low_rank(60, 40)
    rows, columns = (np.random.default_rng(0).permutation(n) for n in x.shape)
    left, right = factors_of(x, 3)
    other_left, other_right = factors_of(x[rows][:, columns].astype("f4"), 3, seed=1)
    assert_allclose(other_left, left[rows], atol=1e-3)
    assert_allclose(other_right, right[columns], atol=1e-3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_rank_beyond_that_of_the_data_converges(dtype):
    x = low_rank(60, 12)
    x[:, 5], x[:, 7] = 1, x[:, 6]
    assert bt.svd(x.astype(dtype), 12, center="columns").n_iter < 10


@pytest.mark.parametrize("structure", ["l1", "l2", "neighbors", "factor", "autoregressive"])
def test_one_strong_factor_and_few_samples_give_a_definite_covariance(structure):
    rng = np.random.default_rng(0)
    x = rng.normal(size=10) + 0.1 * rng.normal(size=(30, 10))
    x = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    weak = {"penalty": 0.01} if structure in ("l1", "l2") else {}
    covariance = bt.fit_trcm(x, rows=structure, columns="identity", **weak).row_covariance
    assert np.linalg.eigvalsh(covariance.to_dense())[0] > 0
    assert_allclose(covariance.solve(covariance.to_dense()), np.eye(30), atol=1e-6)


def test_a_cell_whose_flat_index_passes_32_bits():
    shape = 240_000, 17_900
    rows, columns = np.array([[0, -2, -1, -1], [0, -2, -2, -1]], "i4") % np.c_[[*shape]].astype(
        "i4"
    )
    x = scipy.sparse.coo_array(([1.0, 2, 3, 4], (rows, columns)), shape=shape)
    assert_allclose(bt.svd(x, 1).s, np.linalg.svd([[2, 0], [3, 4]])[1][:1], rtol=1e-4)
    model = bt.fit_trcm(bt.read_ratings(x), rank=1)
    assert model.predict([239_999, 239_997], 17_899).known.tolist() == [True, False]
    assert model.recommend(239_998, k=2).index.sort_values().tolist() == [0, 17_899]

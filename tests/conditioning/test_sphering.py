import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose

import big_trcm as bt
from big_trcm.conditioning.sphering import sphere
from big_trcm.linalg.roots import sphering
from tests.samples import KINDS, autoregressive, dense_conditional_mean, hide, operator_and_matrix

X = hide(np.random.default_rng(0).normal(size=(23, 7)))


def inverse_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.sqrt(values) @ vectors.T


def textbook(x, matrices):
    rows, columns = map(inverse_root, matrices)
    return np.where(np.isnan(x), np.nan, rows @ dense_conditional_mean(x, matrices) @ columns)


@pytest.mark.parametrize("kinds", list(zip(KINDS, np.roll(KINDS, 3), strict=True)), ids="-".join)
def test_symmetric_roots_with_and_without_gaps(kinds):
    operators, matrices = zip(*map(operator_and_matrix, kinds, X.shape), strict=True)
    for x in X, np.nan_to_num(X):
        assert_allclose(sphere(x + 2, operators, mean=2), textbook(x, matrices), atol=1e-6)
        assert_allclose(sphere(x.T, operators[::-1]), textbook(x, matrices).T, atol=1e-6)


def test_float32_in_blocks_to_a_store(scheduler, tmp_path):
    operators, matrices = zip(*map(operator_and_matrix, ["blocks", "dense"], X.shape), strict=True)
    x = xr.DataArray(da.from_array(X.astype("f4"), (9, 4)), name="v", attrs={"units": "K"})
    sphered = sphere(x, operators, memory="12kB", out=tmp_path / "white.zarr")
    assert (sphered.dtype, sphered.name, sphered.attrs) == (np.float32, "v", {})
    assert_allclose(sphered, textbook(X, matrices), atol=1e-4)


def test_a_large_component_is_whitened_and_the_small_ones_beside_it_are_symmetric():
    links = np.full(2099, -0.4)
    links[[0, 1, 4, 9, 40, 80]] = 0
    precision = scipy.sparse.diags_array([links, np.ones(2100), links], offsets=[-1, 0, 1]).tocsr()
    root = sphering(bt.SparsePrecision(precision))(np.eye(2100))
    small = precision[:81, :81].toarray()
    assert_allclose(root[:81, :81], inverse_root(np.linalg.inv(small)), atol=1e-12)
    sparse_root = scipy.sparse.csr_array(root)
    assert sparse_root.nnz < 10_000
    assert abs(sparse_root.T @ sparse_root - precision).max() < 1e-12


def test_very_unequal_variances_are_still_whitened():
    scales = np.logspace(-8, 8, 12)
    root = sphering(bt.Dense(autoregressive(12, 0.8) * np.outer(scales, scales)))(np.diag(scales))
    assert_allclose(root @ autoregressive(12, 0.8) @ root.T, np.eye(12), atol=1e-10)


def test_a_factor_in_the_wrong_order_is_refused():
    factor = scipy.sparse.csr_array(np.triu(np.ones((7, 7))))
    with pytest.raises(ValueError, match="not lower triangular"):
        sphere(X, [np.eye(23), bt.InverseCholesky(factor, np.arange(7))])

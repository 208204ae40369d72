import functools

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest

import big_trcm as bt
from big_trcm.conditioning.drawing import sample
from tests.samples import KINDS, autoregressive, dense_conditional_mean, hide, operator_and_matrix

X = hide(np.random.default_rng(0).normal(size=(23, 7)), 0.35)


def check_law(draws, mean, covariance):
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    tolerance = 6 / len(draws) ** 0.5
    assert_allclose(white.mean(axis=1), 0, atol=tolerance)
    assert_allclose(np.cov(white), np.eye(len(white)), atol=tolerance)
    assert kstest(white.ravel(), "norm").pvalue > 1e-4


@pytest.mark.parametrize(
    "kinds", [*zip(KINDS, np.roll(KINDS, 1), strict=True), ("dense", "blocks", "low rank")], ids=str
)
def test_samples_and_conditional_draws_follow_their_laws(kinds):
    shape = (3, 4, 2)[: len(kinds)]
    operators, matrices = zip(*map(operator_and_matrix, kinds, shape), strict=True)
    covariance, mean = functools.reduce(np.kron, matrices), np.arange(shape[-1])
    x = hide(sample(np.empty(shape), operators, mean=mean), 0.4)
    draws = sample(x, operators, mean=mean, n=4000)
    check_law(draws.reshape(4000, -1), np.broadcast_to(mean, shape).ravel(), covariance)

    gaps = np.isnan(x)
    draws = bt.conditional_mean(x, *operators, mean=mean, draws=4000, rtol=1e-5).filled
    assert (draws[:, ~gaps] == x[~gaps]).all()
    posterior = np.linalg.inv(np.linalg.inv(covariance)[np.ix_(gaps.ravel(), gaps.ravel())])
    check_law(draws[:, gaps], dense_conditional_mean(x, matrices, mean)[gaps], posterior)


def check_blocks(kind):
    operators = [operator_and_matrix(*each)[0] for each in [(kind, 23), ("cholesky", 7)]]
    lazy, small = da.from_array(X, (9, 4)), {"memory": "12kB"}
    assert_allclose(
        sample(lazy, operators, n=2, **small), sample(X, operators, n=5)[:2], atol=1e-12
    )
    assert_allclose(
        bt.conditional_mean(lazy, *operators, draws=2, rtol=1e-6, **small),
        bt.conditional_mean(X, *operators, draws=5).filled[:2],
        atol=1e-4,
    )


@pytest.mark.parametrize("kind", ["diagonal", "low rank", "precision"])
def test_draws_depend_on_neither_the_blocks_nor_their_number(kind):
    check_blocks(kind)


def test_on_a_cluster(cluster):
    check_blocks("blocks")


def test_drawing_the_gaps_of_a_sample_does_not_give_it_back():
    covariances = [np.eye(23), np.eye(7)]
    truth = sample(X, covariances)
    drawn = bt.conditional_mean(hide(truth), *covariances, draws=1).filled[0]
    assert abs(drawn - truth)[np.isnan(hide(truth))].mean() > 0.5


def test_labels_type_and_store(tmp_path):
    frame = pd.DataFrame(X.astype("f4"), columns=list("abcdefg"))
    covariances = [np.eye(23), autoregressive(7, 0.5)]
    assert sample(frame, covariances).columns.equals(frame.columns)
    assert sample(frame, covariances, n=2, dtype="f4").dtype == np.float32
    result = bt.conditional_mean(frame, *covariances, draws=3, out=tmp_path / "draws.zarr")
    stored = xr.open_zarr(tmp_path / "draws.zarr")["data"]
    assert (stored.dims[0], stored.shape, stored.dtype) == ("draw", (3, 23, 7), np.float32)
    assert_array_equal(
        stored.sel(dim_1="c"), bt.conditional_mean(frame, *covariances, draws=3).filled[..., 2]
    )
    assert result.converged


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n": 0}, "number of draws"), ({"seed": -1}, "seed=-1"), ({"dtype": int}, "float32")],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        sample(X, [np.eye(23), np.eye(7)], **options)


def test_too_many_draws_are_refused_at_once():
    with pytest.raises(OSError, match="scratch space"):
        sample(X, [np.eye(23), np.eye(7)], n=10**15)

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.covariance
import xarray as xr
from scipy.sparse.csgraph import connected_components

from big_trcm.covariance.glasso import graphical_lasso
from big_trcm.covariance.glasso_result import GraphicalLasso, GraphicalLassoPath
from big_trcm.covariance.sparse import sparse_covariance
from big_trcm.data.results import load_result
from big_trcm.engine.memory import MemoryBudgetError
from big_trcm.linalg.stopping import ConvergenceWarning
from tests.samples import autoregressive, hide, smooth_field


def modules(n_variables=60, n_samples=80, size=8, seed=0):
    """Shuffled groups that share a signal, with unequal variances and an offset."""
    rng = np.random.default_rng(seed)
    signals = rng.normal(size=(n_variables, n_samples))[rng.permutation(n_variables) // size]
    x = rng.uniform(0, 1.5, (n_variables, 1)) * signals + rng.normal(size=signals.shape)
    return 100 + x * rng.uniform(0.7, 1.4, (n_variables, 1))


def violations(precision, s, alpha):
    theta = precision.toarray()
    np.testing.assert_array_equal(theta, theta.T)
    assert np.linalg.eigvalsh(theta)[0] > 0
    gap, spread = np.linalg.inv(theta) - s, np.sqrt(s.diagonal() + alpha)
    excess = np.where(theta != 0, abs(gap - alpha * np.sign(theta)), abs(gap) - alpha)
    return excess / np.outer(spread, spread)


def assert_same(first, second, atol=1e-7):
    np.testing.assert_allclose(first.precision.toarray(), second.precision.toarray(), atol=atol)


@pytest.mark.parametrize("seed", range(12))
def test_meets_the_optimality_conditions_and_reports_them(seed):
    rng = np.random.default_rng(seed)
    s = np.cov(modules(rng.integers(2, 50), rng.integers(3, 60), seed=seed))
    alpha = 10 ** rng.uniform(-2.5, 0.2)
    result = graphical_lasso(s, alpha, rtol=1e-9)
    assert (result.converged, result.is_approximate) == (True, False)
    assert violations(result.precision, s, alpha).max() == pytest.approx(result.residual, abs=1e-11)
    np.testing.assert_array_equal(result.components, connected_components(abs(s) > alpha)[1])


def test_matches_scikit_learn():
    s = np.cov(modules(25))
    lifted = s + 0.2 * np.eye(25)
    _, expected = sklearn.covariance.graphical_lasso(lifted, 0.2, tol=1e-9, enet_tol=1e-11)
    result = graphical_lasso(s, 0.2)
    np.testing.assert_allclose(result.precision.toarray(), expected, atol=1e-5)
    np.testing.assert_allclose(result.covariance.to_dense(), np.linalg.inv(expected), atol=1e-4)


@pytest.mark.parametrize("alpha", [1e-2, 1e-4, 1e-6])
def test_one_strong_factor_with_few_samples_stays_definite(alpha):
    rng = np.random.default_rng(0)
    s = np.corrcoef(rng.normal(size=10) + 0.1 * rng.normal(size=(30, 10)))
    assert violations(graphical_lasso(s, alpha).precision, s, alpha).max() <= 1e-6


def test_a_long_chain_converges_in_few_sweeps():
    assert graphical_lasso(autoregressive(200, 0.95), 0.01, rtol=1e-8).n_iter < 150


@pytest.mark.parametrize("max_iter", [1, 2, 3])
def test_stopping_early_warns_and_is_still_definite(max_iter):
    s = np.corrcoef(smooth_field(8, 20).reshape(64, -1))
    with pytest.warns(ConvergenceWarning):
        result = graphical_lasso(s, 0.002, max_iter=max_iter)
    assert not result.converged
    assert violations(result.precision, s, 0.002).max() == pytest.approx(result.residual)


@pytest.mark.parametrize("unit", [1e-40, 1e40])
@pytest.mark.parametrize("max_exact", [5000, 10])
def test_units_do_not_matter(unit, max_exact):
    x = modules()
    for given in {"covariance": np.cov(x * unit)}, {"data": x * unit}:
        plain = {name: np.cov(x) if name == "covariance" else x for name in given}
        expected = graphical_lasso(alpha=0.3, max_exact=max_exact, **plain).precision.toarray()
        result = graphical_lasso(alpha=0.3 * unit**2, max_exact=max_exact, **given)
        np.testing.assert_allclose(result.precision.toarray() * unit**2, expected, atol=1e-9)


def test_asymmetry_from_rounding_does_not_stop_convergence():
    s = np.cov(modules(20)) + 5e-7 * np.tri(20)
    assert graphical_lasso(s, 0.1, rtol=1e-9).converged


def test_no_penalty_inverts():
    s = np.cov(modules(10))
    np.testing.assert_allclose(graphical_lasso(s, 0).precision.toarray(), np.linalg.inv(s))


def test_a_single_variable():
    assert graphical_lasso([[3.0]], 1).precision.toarray() == 0.25
    assert graphical_lasso(data=[[0, 2, 4]], alpha=1).precision.toarray() == pytest.approx(0.2)


@pytest.mark.parametrize(("shape", "correlation"), [((90, 70), False), ((30, 400), True)])
def test_data_gives_what_its_matrix_gives(shape, correlation, scheduler):
    x = modules(*shape)
    before = x.copy()
    expected = graphical_lasso(np.corrcoef(x) if correlation else np.cov(x), 0.45)
    options = {"alpha": 0.45, "correlation": correlation, "memory": "1MB"}
    assert_same(graphical_lasso(data=x, **options), expected)
    assert_same(graphical_lasso(data=da.from_array(x.T, (33, 17)), axis=1, **options), expected)
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("correlation", [False, True])
def test_gaps_use_shared_samples_even_if_that_is_indefinite(correlation):
    frame = pd.DataFrame(hide(modules(50, 40), 0.2).T)
    s = (frame.corr() if correlation else frame.cov()).to_numpy()
    alpha = 0.1 if correlation else 0.2
    assert np.linalg.eigvalsh(s)[0] < -3 * alpha
    result = graphical_lasso(data=frame, axis=1, alpha=alpha, correlation=correlation)
    assert violations(result.precision, s, alpha).max() <= 1e-6
    with pytest.raises(ValueError, match="Raise alpha, or fill any gaps"):
        graphical_lasso(data=frame, axis=1, alpha=1e-3, correlation=correlation)
    with pytest.raises(ValueError, match="it has gaps"):
        graphical_lasso(data=frame, axis=1, alpha=alpha, max_exact=10)


def test_never_forms_the_dense_matrix():
    x = np.random.default_rng(0).normal(size=(6000, 20)).astype(np.float32)
    graphical_lasso(data=x[:500], alpha=0.85, correlation=True)
    tracemalloc.start()
    result = graphical_lasso(data=x, alpha=0.85, correlation=True, memory="30MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.n_edges > 10
    assert peak < 30e6 < len(x) ** 2


@pytest.mark.parametrize("source", ["covariance", "data"])
@pytest.mark.parametrize("max_exact", [5000, 20])
def test_a_path_gives_the_separate_fits_in_the_order_asked(source, max_exact):
    x = modules()
    options = {source: x if source == "data" else np.cov(x), "max_exact": max_exact, "rtol": 1e-9}
    path = graphical_lasso(alpha=[0.7, 0.1, 1.2, 0.7], **options)
    assert [fit.alpha for fit in path] == [0.7, 0.1, 1.2, 0.7]
    assert [fit.is_approximate for fit in path][1:3] == [max_exact == 20, False]
    for fit in path:
        assert_same(fit, graphical_lasso(alpha=fit.alpha, **options))


def test_a_path_starts_warm():
    s = autoregressive(60, 0.9)
    assert graphical_lasso(s, [0.1001, 0.1])[1].n_iter < 0.7 * graphical_lasso(s, 0.1).n_iter


def test_ebic_follows_its_formula_and_finds_a_chain():
    x = np.linalg.cholesky(autoregressive(30, 0.5)) @ np.random.default_rng(0).normal(
        size=(30, 600)
    )
    s = np.cov(x)
    result = graphical_lasso(data=x, alpha="ebic")
    theta, best = result.precision.toarray(), result.selection["score"].min()
    deviance = 600 * ((s * theta).sum() - np.linalg.slogdet(theta)[1])
    assert best == pytest.approx(deviance + result.n_edges * (np.log(600) + 2 * np.log(30)))
    assert result.selection["score"].iloc[-1] > best
    assert (result.edges()["target"] - result.edges()["source"])[:29].eq(1).all()
    assert result.n_edges < 435 / 4
    assert graphical_lasso(s, "ebic", n_samples=600).alpha == pytest.approx(result.alpha)


@pytest.mark.parametrize("share", [0, 0.1])
def test_cross_validation_scores_held_out_samples(share):
    x, alphas = hide(modules(20, 120), share), [1.0, 0.3, 0.1]
    fold_of = np.random.default_rng([0, 2]).permutation(120) % 3
    expected = np.zeros(3)
    for fold in range(3):
        train = x[:, fold_of != fold]
        test = x[:, fold_of == fold] - np.nanmean(train, axis=1, keepdims=True)
        s = np.nanmean(test[:, None] * test, axis=2)
        for index, fit in enumerate(graphical_lasso(data=train, alpha=alphas)):
            theta = fit.precision.toarray()
            expected[index] += ((s * theta).sum() - np.linalg.slogdet(theta)[1]) / 3
    lazy = da.from_array(x, (7, 25))
    result = graphical_lasso(data=lazy, alpha="cv", candidates=alphas, n_folds=3, memory="600kB")
    np.testing.assert_allclose(result.selection["score"], expected, rtol=1e-6)
    assert result.alpha == alphas[expected.argmin()]


@pytest.mark.parametrize("source", ["covariance", "data"])
def test_a_giant_component_is_approximated_marked_and_close(source):
    field = smooth_field(12, 1500, noise=0.4).reshape(144, -1)
    x = np.concatenate([modules(16, 1500, seed=1), field])
    s = np.cov(x)
    exact = graphical_lasso(s, 0.2)
    result = graphical_lasso(alpha=0.2, max_exact=50, **{source: x if source == "data" else s})
    np.testing.assert_array_equal(result.approximate, np.arange(160) >= 16)
    errors = violations(result.precision, s, 0.2)
    assert result.is_approximate
    assert errors[:16].max() <= 1e-6
    assert result.approximation_residual == pytest.approx(errors[16::5].max())
    theta, truth = result.precision.toarray(), exact.precision.toarray()
    assert np.linalg.norm(theta - truth) < 0.15 * np.linalg.norm(truth)
    np.testing.assert_allclose(result.covariance.matmul(theta), np.eye(160), atol=1e-9)
    edges = result.edges()
    np.testing.assert_array_equal(edges["approximate"], edges["source"] >= 16)


@pytest.mark.parametrize("n_times", [60, 1100])
def test_the_approximation_does_not_depend_on_chunks(n_times, scheduler):
    field = xr.DataArray(smooth_field(12, n_times), dims=("y", "x", "time"))
    options = {"alpha": 0.05, "max_exact": 20}
    small = graphical_lasso(data=field.chunk(y=5, x=7, time=45), memory="4MB", **options)
    assert_same(small, graphical_lasso(data=field, **options))
    assert small.edges()["source"].map(len).eq(2).all()


def test_labels_are_matched_and_exported():
    frame = pd.DataFrame(modules(12).T, columns=list("abcdefghijkl"))
    s = frame.cov()
    result = graphical_lasso(s.iloc[:, ::-1], 0.2)
    assert_same(result, graphical_lasso(data=frame, axis=1, alpha=0.2))
    theta, edges = pd.DataFrame(result.precision.toarray(), s.index, s.index), result.edges()
    assert len(edges) == result.n_edges > 0
    assert edges["partial_correlation"].abs().is_monotonic_decreasing
    for a, b, value, partial, _ in edges.itertuples(index=False):
        assert value == theta.loc[a, b]
        assert partial == pytest.approx(-value / np.sqrt(theta.loc[a, a] * theta.loc[b, b]))


def test_other_kinds_of_matrix():
    x = modules(20, 10)
    s = np.cov(x)
    expected = graphical_lasso(s, 0.3)
    whole = sparse_covariance(x, 0.0)
    for given in whole, scipy.sparse.csr_array(s), da.from_array(s, 7), s.astype(np.float32):
        assert_same(graphical_lasso(given, 0.3), expected, atol=1e-5)
    with pytest.raises(ValueError, match="lost or shrunk entries"):
        graphical_lasso(sparse_covariance(x, 0.1), 0.3)


@pytest.mark.parametrize("alpha", [[0.9, 0.1], "ebic"])
def test_saves_and_loads_but_never_over_its_input(alpha, tmp_path):
    store = tmp_path / "x.zarr"
    xr.DataArray(modules(30), name="x").to_zarr(store, consolidated=False)
    result = graphical_lasso(data=store, alpha=alpha, max_exact=20)
    result.save(tmp_path / "saved.zarr")
    loaded = load_result(tmp_path / "saved.zarr", [GraphicalLasso, GraphicalLassoPath])
    for old, new in [(result, loaded)] if alpha == "ebic" else zip(result, loaded, strict=True):
        pd.testing.assert_frame_equal(old.edges(), new.edges())
        np.testing.assert_array_equal(old.covariance.to_dense(), new.covariance.to_dense())
    with pytest.raises(ValueError, match="input"):
        result.save(store, overwrite=True)


GOOD = np.array([[2.0, 1], [1, 2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": [[2, 1], [0.9, 2]]}, "not symmetric"),
        ({"covariance": [[1, 2], [2, 1]]}, "not positive semidefinite"),
        ({"covariance": [[1, 0], [0, 0]]}, r"positive variance.*\[1\]"),
        ({"covariance": [[1, np.nan], [np.nan, 1]]}, "NaN or infinity"),
        ({"covariance": [[np.inf, 0], [0, 1]]}, "NaN or infinity"),
        ({"covariance": np.ones((2, 3))}, "square"),
        ({"covariance": pd.DataFrame(GOOD, ["a", "b"], ["a", "c"])}, "same labels"),
        ({"covariance": np.cov(modules(10, 10)), "alpha": 0}, "singular"),
        ({"covariance": None, "data": [[1, 2, 4], [5, 5, 5]]}, r"positive variance.*\[1\]"),
        ({"covariance": None, "data": [[1, 2, 4]], "alpha": "cv"}, "needs 10 samples"),
        ({"covariance": None}, "either"),
        ({"data": GOOD}, "either"),
        *[({"alpha": bad}, "zero or more") for bad in (-1, np.nan, None, [], "bic", [1, -1], True)],
        ({"alpha": "cv"}, "data="),
        ({"alpha": "ebic"}, "n_samples="),
        ({"candidates": [1]}, "candidates="),
        ({"correlation": True}, "describes observations"),
        ({"max_exact": 0}, "whole number"),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        graphical_lasso(**{"covariance": GOOD, "alpha": 0.1} | options)


def test_what_does_not_fit_is_refused_with_its_size():
    with pytest.raises(MemoryBudgetError, match=r"300 variables.*5\.0 MB.*max_exact"):
        graphical_lasso(autoregressive(300, 0.9), 0.1, memory="2MB")
    with pytest.raises(MemoryBudgetError, match="data="):
        graphical_lasso(scipy.sparse.eye_array(100_000), 0.1, memory="1GB")

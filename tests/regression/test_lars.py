"""The paths are the right ones: against peers, and against their defining equations."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.datasets import load_diabetes

import big_trcm as bt
from big_trcm.regression.following import Follower
from tests.regression.oracles import MODELS, assert_defining_equations, assert_same_path, simulate


def tight(n_samples, n_held=70):
    """A budget that holds only this many predictors, so that most are seen only by passes."""
    return 96 * n_samples * n_held


@pytest.mark.parametrize("options", [{}, {"method": "lasso"}])
def test_diabetes_matches_scikit_learn(options):
    x, y = load_diabetes(return_X_y=True)
    alphas, order, coef = linear_model.lars_path(x, y, **options)
    path = bt.lars_path(x, y, **options)
    np.testing.assert_allclose(path.gamma / len(y), alphas, rtol=0, atol=1e-8)
    np.testing.assert_allclose(path.coef.toarray(), coef.T, rtol=0, atol=1e-8)
    np.testing.assert_allclose(path.intercept, y.mean())
    assert path.converged
    assert path.n_passes == 1
    assert options or list(path.to_frame()) == list(order)


def test_unscaled_lasso_matches_scikit_learn_from_few_passes():
    x, y = simulate("gaussian", 80, 7000)
    x *= np.random.default_rng(0).uniform(0.5, 2, 7000)
    alphas, _, coef = linear_model.lars_path(x - x.mean(axis=0), y, method="lasso", max_iter=70)
    path = bt.lars_path(x, y, method="lasso", scale=False, max_iter=70)
    np.testing.assert_allclose(path.gamma / 80, alphas)
    np.testing.assert_allclose(path.coef.toarray(), coef.T, atol=1e-9)
    assert (path.reason, path.converged) == ("took max_iter steps", False)
    assert path.n_passes <= 6


@pytest.mark.parametrize(("family", "link"), MODELS)
@pytest.mark.parametrize("method", ["dglars", "dglasso"])
@pytest.mark.parametrize("center", [False, True])
def test_equations_hold_whatever_the_pool(family, link, method, center):
    x, y = simulate(family, 40, 200)
    options = {"link": link, "method": method, "center": center, "max_iter": 30, "gamma_min": 0.4}
    path = bt.dglars_path(x, y, family, memory=tight(40), **options)
    assert path.n_iter > 15
    assert path.n_passes > 2
    assert_defining_equations(path, x, y, center=center)
    assert_same_path(path, bt.dglars_path(x, y, family, **options))


@pytest.mark.parametrize(
    ("family", "link", "peer"),
    [
        ("binomial", None, linear_model.LogisticRegression(C=1e30)),
        ("poisson", None, linear_model.PoissonRegressor(alpha=0)),
        ("gamma", "log", linear_model.GammaRegressor(alpha=0)),
    ],
)
def test_a_narrow_path_ends_at_the_maximum_likelihood(family, link, peer):
    x, y = simulate(family, 120, 6)
    path = bt.dglars_path(x, y, family, link=link)
    peer.set_params(solver="newton-cholesky", tol=1e-12).fit(x, y)
    assert path.gamma[-1] == 0
    np.testing.assert_allclose(path.coefficients(0), peer.coef_.ravel(), atol=1e-7)
    np.testing.assert_allclose(path.intercept[-1], peer.intercept_, atol=1e-7)


def test_the_centered_gaussian_path_is_the_lasso():
    x, y = simulate("gaussian", 30, 50)
    path = bt.lars_path(x, y, method="lasso")
    assert_same_path(bt.dglars_path(x, y, center=True), path)
    assert (np.diff(path.df) < 0).any()
    np.testing.assert_allclose(path.predict(x, 0), y)


@pytest.mark.parametrize(("family", "link"), MODELS)
@pytest.mark.parametrize("center", [False, True])
def test_sparse_integer_genotypes_with_ties(family, link, center):
    rng = np.random.default_rng(1)
    genotypes = rng.binomial(2, rng.uniform(0.01, 0.3, 300), (40, 300)).astype(np.int8) * 60
    x, y = simulate(family, 40, 300, x=genotypes / 60)
    y = np.ceil(y)
    options = {"link": link, "center": center, "max_iter": 15}
    path = bt.dglars_path(genotypes, y, family, **options)
    assert_defining_equations(path, 60 * x, y, center=center)
    sparse = scipy.sparse.coo_matrix(genotypes)
    assert_same_path(bt.dglars_path(sparse, y, family, memory=tight(40), **options), path)


def test_tied_predictors_enter_at_one_knot():
    x = scipy.linalg.hadamard(8)[:, 1:]
    path = bt.lars_path(x, x @ [2, -2, 2, 1, 1, 0, 0], method="lasso")
    np.testing.assert_allclose(path.gamma, np.sqrt(8) * np.array([2, 1, 0]))
    assert path.df.tolist() == [1, 4, 6]


@pytest.mark.filterwarnings("ignore::big_trcm.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_degenerate_binary_designs(family, seed):
    rng = np.random.default_rng(seed)
    x, y = (rng.random((12, 40)) < 0.15).astype(float), rng.permutation(12) % 2
    assert_defining_equations(bt.dglars_path(x, y, family), x, y)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_harmless_duplicates_and_constants_do_not_end_the_path(family):
    x, y = simulate(family, 80, 6)
    padded = np.hstack([x, x, -3 * x, np.full((80, 1), 0.1), np.zeros((80, 1))])
    path = bt.dglars_path(padded, y, family)
    assert path.converged
    np.testing.assert_allclose(
        path.coef.toarray(),
        np.pad(bt.dglars_path(x, y, family).coef.toarray(), [(0, 0), (0, 14)]),
        atol=1e-9,
    )


def test_more_duplicates_than_the_pool_holds():
    x, y = simulate("gaussian", 30, 5)
    path = bt.lars_path(np.repeat(x, 100, axis=1), y, memory=tight(30))
    np.testing.assert_allclose(path.gamma, bt.lars_path(x, y).gamma)


def test_a_collinear_predictor_that_must_enter_ends_the_path():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 2))
    y = rng.poisson(np.exp(x @ [1.5, 1]))
    x = np.column_stack([x, x.sum(axis=1) + 0.5])
    with pytest.warns(bt.ConvergenceWarning, match="collinear"):
        path = bt.dglars_path(x, y, "poisson", method="dglars")
    assert "collinear" in path.reason
    assert (path.converged, path.df[-1]) == (False, 3)
    assert_defining_equations(path, x, y)


def test_constant_predictors_give_the_intercept():
    path = bt.dglars_path(np.full((4, 3), 0.1), [0, 1, 1, 1], "binomial")
    assert "constant" in path.reason
    np.testing.assert_allclose(path.predict(np.ones((2, 3)), "bic"), 0.75)


@pytest.mark.parametrize("wholly", [True, False])
def test_separation_returns_the_path_so_far(wholly):
    x, y = simulate("binomial", 60, 4)
    x[:, 3] = x[:, 3] / 10 + 2 * y - 1 if wholly else y * (np.arange(60) < 20)
    path = bt.dglars_path(x, y, "binomial")
    assert "separation" in path.reason
    assert not path.converged
    assert_defining_equations(path, x, y)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("center", [False, True])
def test_extreme_units(family, center):
    x, y = simulate(family, 40, 300)
    units = 10.0 ** np.random.default_rng(0).choice([-200, -22, -9, 0, 14, 19, 200], 300)
    options = {"center": center, "max_iter": 20, "memory": tight(40)}
    path, scaled = (bt.dglars_path(each, y, family, **options) for each in (x, x * units))
    np.testing.assert_allclose(scaled.gamma, path.gamma)
    np.testing.assert_allclose(scaled.coef.toarray() * units, path.coef.toarray(), atol=1e-8)


@pytest.mark.parametrize("unit", [1e-70, 1e70])
@pytest.mark.parametrize(("family", "power"), [("gaussian", 1), ("gamma", -1)])
def test_units_of_the_response(family, power, unit):
    x, y = simulate(family, 40, 300)
    options = {"max_iter": 15, "memory": tight(40, 280), "cv": 3}
    path, scaled = (bt.dglars_path(x, each, family, **options) for each in (y, y * unit))
    np.testing.assert_allclose(scaled.coef.toarray() / unit**power, path.coef.toarray(), atol=1e-9)
    np.testing.assert_allclose(scaled.predict(x, "bic") / unit, path.predict(x, "bic"))


@pytest.mark.parametrize("center", [False, True])
def test_float32_with_a_large_offset(center):
    x, y = simulate("binomial", 40, 300)
    x = (x + 1e5).astype(np.float32)
    path = bt.dglars_path(x, y, "binomial", center=center, max_iter=15, memory=tight(40))
    assert path.n_iter == 15
    whole = bt.dglars_path(x.astype(float), y, "binomial", center=center, max_iter=15)
    assert_same_path(path, whole)
    if center:
        assert_same_path(path, bt.dglars_path(x - 1e5, y, "binomial", center=True, max_iter=15))


def test_limits():
    x, y = simulate("poisson", 60, 100)
    assert bt.dglars_path(x, y, "poisson", max_variables=7).df.max() == 8
    assert bt.dglars_path(x, y, "poisson", gamma_min=1.5).gamma[-1] == 1.5
    assert bt.dglars_path(x, y, "poisson", gamma_min=1e3).coef.nnz == 0
    with pytest.warns(bt.ConvergenceWarning, match="memory"):
        path = bt.lars_path(x, y, memory=tight(60, 20))
    assert_defining_equations(path, x, y, center=True)
    with pytest.raises(bt.MemoryBudgetError, match="Raise memory="):
        bt.lars_path(x, y, memory=tight(60, 5))


@pytest.mark.parametrize("method", ["lar", "lasso"])
@pytest.mark.parametrize("options", [{}, {"max_variables": 9}, {"max_iter": 11}, {"scale": False}])
def test_compiled_runs_reach_the_knots_that_single_steps_do(method, options, monkeypatch):
    x, y = simulate("gaussian", 60, 150)
    x[:, 100:] = -3 * x[:, :50]
    path = bt.lars_path(x, y, method=method, **options)
    monkeypatch.setattr(Follower, "run", lambda *_: [])
    stepped = bt.lars_path(x, y, method=method, **options)
    assert path.reason == stepped.reason
    np.testing.assert_allclose(path.gamma, stepped.gamma, rtol=1e-8)
    np.testing.assert_allclose(path.coef.toarray(), stepped.coef.toarray(), atol=1e-8)


def test_a_compiled_run_on_few_long_predictors_keeps_to_the_budget():
    x, y = simulate("gaussian", 50_000, 3)
    bt.lars_path(x[:50], y[:50])  # Loads the code.
    tracemalloc.start()
    bt.lars_path(x, y, memory=20_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000_000

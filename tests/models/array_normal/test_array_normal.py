import functools
import runpy
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import big_trcm as bt
from big_trcm.conditioning.drawing import sample
from big_trcm.conditioning.likelihood import log_likelihood
from big_trcm.models.array_normal.existence import Maximum
from tests.samples import autoregressive, dense_conditional_mean, hide

TIGHT = {"rtol": 1e-9, "max_iter": 2000}


def draw(shape, seed=0):
    return 3 + sample(np.empty(shape), [autoregressive(n, 0.5) for n in shape], seed=seed)


def labelled(values):
    sizes = dict(zip("abt", values.shape, strict=True))
    return xr.DataArray(values, {d: [f"{d}{i}" for i in range(n)] for d, n in sizes.items()})


def matrices(model):
    first, *others = (each.to_dense() for each in model.covariances)
    return [model.variance * first, *others]


def joint(model):
    return functools.reduce(np.kron, matrices(model))


def density(y, mean, parts):
    seen = ~np.isnan(y)
    covariance = functools.reduce(np.kron, parts)[np.ix_(seen.ravel(), seen.ravel())]
    return scipy.stats.multivariate_normal(cov=covariance).logpdf((y - mean)[seen])


@pytest.mark.parametrize("gaps", ["none", "scattered", "diagonal"])
@pytest.mark.parametrize("mean", ["constant", "additive", "cell"])
def test_the_fit_is_a_maximum_of_the_dense_likelihood(mean, gaps):
    y = hide(draw((3, 3, 14)), 0.08 * (gaps == "scattered"))
    if gaps == "diagonal":
        y[0, 0] = np.nan
    model = bt.fit_array_normal(y, replicates=2, mean=mean, **TIGHT)
    parts, rng = matrices(model), np.random.default_rng(0)
    best = density(y, model.mean, parts)
    assert model.log_likelihood(y) == pytest.approx(best)
    assert_allclose([np.trace(each.to_dense()) for each in model.covariances], y.shape)
    assert_allclose(model.impute(y).filled, dense_conditional_mean(y, parts, model.mean))
    bends = [*(np.cov(rng.normal(size=(3, 3))) for _ in range(2)), 0]
    shift = sum(rng.normal(size=term.shape) for term in model.mean_terms)
    up, down = (
        density(y, model.mean + h * shift, [a + h * b for a, b in zip(parts, bends, strict=True)])
        for h in (1e-5, -1e-5)
    )
    assert abs(up - down) / 2e-5 < 1e-3
    assert max(up, down) < best


def test_gaps_that_run_through_whole_axes_get_the_exact_step():
    y = draw((6, 6, 3, 4))
    y[range(6), range(6)] = np.nan
    model = bt.fit_array_normal(y, **TIGHT)
    for axis, part in enumerate(parts := matrices(model)):
        bend = np.diag(np.arange(len(part)))
        up, down = (
            log_likelihood(y, [*parts[:axis], part + h * bend, *parts[axis + 1 :]], mean=model.mean)
            for h in (1e-6, -1e-6)
        )
        assert abs(up - down) / 2e-6 < 1e-2


def test_correlated_replicates_are_fitted_through_their_contrasts():
    y = draw((7, 6, 5))
    model = bt.fit_array_normal(y, {2: "full"}, replicates=2, **TIGHT)
    basis = scipy.linalg.null_space(np.ones((1, 5)))
    plain = bt.fit_array_normal(y @ basis, mean="zero", **TIGHT)
    first, second, third = matrices(model)
    assert_allclose(
        np.kron(np.kron(first, second), basis.T @ third @ basis), 0.8 * joint(plain), atol=1e-6
    )
    assert_allclose(model.mean, y.mean(axis=2, keepdims=True))


@pytest.mark.parametrize("structure", ["identity", "full"])
def test_regression_is_joined_by_label_and_is_generalized_least_squares(structure):
    y = labelled(draw((6, 7, 12)))
    table = pd.DataFrame({"dose": np.arange(12.0) ** 2}, y.t.values)
    model = bt.fit_array_normal(
        y, {"t": structure}, replicates="t", covariates=table[::-1], **TIGHT
    )
    design = np.column_stack([np.ones(12), table.dose])
    pulls = model.covariances[2].solve(design)
    expected = np.linalg.solve(pulls.T @ design, pulls.T @ y.values.reshape(-1, 12).T)
    assert_allclose(model.coefficients.values.reshape(2, -1), expected, atol=1e-7)
    assert model.log_likelihood(y) == pytest.approx(
        density(y.values, model.mean.values, matrices(model))
    )
    with pytest.raises(ValueError, match="no row for 't0'"):
        bt.fit_array_normal(y, replicates="t", covariates=table[1:])


def test_a_saved_model_serves_new_replicates(tmp_path):
    y = labelled(draw((3, 4, 30)))
    bt.fit_array_normal(y[..., :25], replicates="t").save(tmp_path / "m.zarr")
    model, new = bt.load(tmp_path / "m.zarr"), y[..., 25:]
    parts = matrices(model)[:2]
    each = [density(new.values[..., t], model.mean.values, parts) for t in range(5)]
    assert model.log_likelihood(new.transpose("t", "b", "a")) == pytest.approx(sum(each))
    assert model.log_likelihood(new[..., 0]) == pytest.approx(each[0])
    assert list(model.correlation("b").index) == list(y.b.values)
    white = model.sphere(model.sample(n_replicates=3000))
    assert_allclose(np.cov(white.values.reshape(12, -1)), np.eye(12), atol=0.1)
    with pytest.raises(ValueError, match="labels along 'a'"):
        model.impute(new[::-1])


@pytest.mark.parametrize(
    ("structures", "options"),
    [
        ("full", {"replicates": 1}),
        (("l2", "l1", "diagonal"), {"mean": "additive"}),
        (("factor", "autoregressive", "identity"), {"rank": 1}),
    ],
)
def test_chunks_memory_and_units_do_not_change_the_fit(structures, options):
    y = draw((12, 40, 10))
    whole = bt.fit_array_normal(y, structures, rtol=0.05, **options)
    lazy = da.from_array(1e6 * y + 1e9, chunks=(5, 7, 4))
    cut = bt.fit_array_normal(lazy, structures, memory="400kB", rtol=0.05, **options)
    assert_allclose((cut.mean - 1e9) / 1e6, whole.mean, atol=1e-4)
    assert cut.variance == pytest.approx(1e12 * whole.variance, rel=1e-3)
    for mine, theirs in zip(cut.covariances, whole.covariances, strict=True):
        assert_allclose(mine.to_dense(), theirs.to_dense(), atol=1e-3)


def test_a_fit_on_a_cluster_whitens_its_data(cluster):
    y = draw((20, 6, 5))
    model = bt.fit_array_normal(da.from_array(y, chunks=10), mean="zero", rtol=0.2)
    assert (model.sphere(y) ** 2).mean() == pytest.approx(1)


def test_gibbs_agrees_with_the_likelihood_on_plenty_of_data(tmp_path):
    truth = draw((4, 3, 60))
    y = hide(truth, 0.1)
    y[0, 0] = np.nan
    likeliest = bt.fit_array_normal(y, replicates=2)
    fitted = bt.fit_array_normal(y, replicates=2, method="gibbs", n_draws=200, burn_in=30)
    fitted.save(tmp_path / "m.zarr")
    model = bt.load(tmp_path / "m.zarr")
    assert_allclose(np.kron(*matrices(model)[:2]), np.kron(*matrices(likeliest)[:2]), atol=0.12)
    assert_allclose(model.mean, likeliest.mean, atol=0.05)
    assert [each.shape for each in model.posterior.covariances] == [
        (200, 4, 4),
        (200, 3, 3),
        (200, 60),
    ]
    assert np.abs(model.posterior.filled - likeliest.impute(y).filled).max() < 0.5
    scores = ((model.posterior.filled - truth)[1:] ** 2).sum() / (
        model.posterior.std[1:] ** 2
    ).sum()
    assert 0.6 < scores < 1.5


@pytest.mark.parametrize(
    ("sizes", "n_samples", "exists", "unique"),
    [
        ((5, 3), 2, False, False),
        ((3, 2), 2, True, True),
        ((4, 4), 1, True, False),
        ((4, 4), 2, True, False),
        ((4, 4), 3, True, True),
        ((3, 3, 3), 1, True, True),
        ((5,), 4, False, False),
    ],
)
def test_known_shapes(sizes, n_samples, exists, unique):
    found = Maximum.of_shape(sizes, n_samples)
    assert (found.exists, found.unique) == (exists, unique)


def test_a_square_matrix_is_said_to_have_many_maxima():
    with pytest.warns(UserWarning, match="not unique"):
        assert not bt.fit_array_normal(draw((6, 6))).unique
    assert bt.fit_array_normal(draw((6, 9)), "l2").converged


def with_slice(value):
    y = draw((5, 4, 6))
    y[:, 1] = y[:, 0] if value is None else value
    return y


@pytest.mark.filterwarnings("ignore::big_trcm.ConvergenceWarning")
def test_a_learned_prior_survives_a_copied_slice():
    options = {"method": "gibbs", "prior": "learned", "n_draws": 20, "burn_in": 60}
    model = bt.fit_array_normal(with_slice(None), **options)
    assert model.correlation(1).iloc[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.ones((5, 3)), {}, "no maximum.*'l2'"),
        (np.ones((3, 5, 3)), {"replicates": 0}, "no maximum.*'l2'"),
        (np.ones((2, 5, 3)), {"structures": {0: "diagonal"}}, "no maximum"),
        (np.ones((9, 3)), {"structures": {0: "identity"}, "mean": "additive"}, "additive mean"),
        (np.ones((9000, 3)), {}, "9,000 lines.*MB.*'factor'"),
        (np.ones((4, 4, 4)), {}, "no variance"),
        (1e200 * draw((4, 4, 4)), {}, "Change its units"),
        (with_slice(2.0), {}, "slice 1 has zero variance"),
        (with_slice(np.nan), {}, "slice 1 has no data"),
        (with_slice(np.inf), {}, "infinite"),
        (with_slice(None), {}, "'dim_1' became singular"),
        (np.ones((5, 3)), {"structures": "l2", "penalty": -1}, "positive number"),
        (np.ones((5, 3)), {"penalty": 1}, "Change structures"),
        (np.ones((5, 3)), {"structures": "dense"}, "not a structure"),
        (np.ones((5, 3)), {"replicates": "year"}, "not an axis"),
        (np.ones((5, 3)), {"mean": "cell"}, "Pass replicates"),
        (np.ones((5, 3)), {"structures": "l1", "method": "gibbs"}, "no prior"),
    ],
)
def test_bad_input_is_refused(y, options, message):
    with pytest.raises(ValueError, match=message):
        bt.fit_array_normal(y, **options)


def test_the_trade_example_prefers_the_array_normal(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["trade.py"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/trade.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert min(lines[1:6], key=lambda line: float(line.split()[-1])).startswith("array normal")
    assert "Strongest correlations along year" in lines

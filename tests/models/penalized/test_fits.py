import functools

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import big_trcm as bt
from big_trcm.covariance.l1 import l1_from_blocks
from tests.samples import autoregressive, hide, low_rank


def correlated(n_rows, n_columns, correlation=0.7):
    rows, columns = (
        np.linalg.cholesky(autoregressive(n, correlation)) for n in (n_rows, n_columns)
    )
    return rows @ np.random.default_rng(0).normal(size=(n_rows, n_columns)) @ columns.T


def product(model):
    return np.kron(model.row_covariance.to_dense(), model.column_covariance.to_dense())


def in_unit_noise(x, model):
    """The residuals and covariances on the scale where the penalty applies."""
    residuals = x - model.row_mean[:, None] - model.column_mean
    unit, covariances = residuals.std(), [model.row_covariance, model.column_covariance]
    dense = [each.to_dense() for each in covariances]
    dense[int(x.shape[0] >= x.shape[1])] /= unit**2
    return residuals / unit, dense


@pytest.mark.parametrize("shape", [(30, 8), (8, 30), (12, 12)])
@pytest.mark.parametrize("rank", [2, 12], ids=["zero singular values", "full rank"])
@pytest.mark.parametrize("penalty", [0.05, 40.0])
def test_l2_on_both_sides_has_zero_gradient(shape, rank, penalty):
    rng = np.random.default_rng(0)
    x = 50 + 7 * rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    model = bt.fit_trcm(x, "l2", "l2", penalty)
    residuals, covariances = in_unit_noise(x, model)
    assert not model.approximate
    for lines, (own, other) in [(residuals, covariances), (residuals.T, covariances[::-1])]:
        assert_allclose(lines.mean(axis=0), 0, atol=1e-13)
        terms = len(other) * own / 2, lines @ np.linalg.solve(other, lines.T) / 2
        gradient = terms[0] - terms[1] - 2 * penalty * np.linalg.inv(own)
        assert np.abs(gradient).max() < 1e-10 * np.abs(terms[0]).max()


def test_a_truncated_fit_spreads_the_discarded_energy():
    x = low_rank(300, 40)
    whole, cut = (bt.fit_trcm(x, "l2", "l2", 1.0, rank=rank) for rank in ("auto", 8))
    assert cut.approximate
    assert cut.row_covariance.loadings.shape == (300, 8)
    assert cut.row_covariance.noise[0] > 1.5 * whole.row_covariance.noise[0]
    for side in ("row_covariance", "column_covariance"):
        traces = [np.trace(getattr(model, side).to_dense()) for model in (whole, cut)]
        assert_allclose(*traces, rtol=0.03)


@pytest.mark.parametrize("names", [("l1", "l1"), ("l1", "l2"), ("l2", "l1")])
@pytest.mark.parametrize("shape", [(24, 10), (10, 24)])
def test_l1_fits_meet_their_optimality_conditions(names, shape):
    x, penalty = 3 + 100 * correlated(*shape), 2.0
    model = bt.fit_trcm(x, *names, penalty, rtol=1e-8, max_iter=1000)
    residuals, covariances = in_unit_noise(x, model)
    assert (model.rows, model.columns, model.penalty) == (*names, penalty)
    for axis, lines in enumerate([residuals, residuals.T]):
        own, other = covariances[axis], covariances[1 - axis]
        slope = (len(other) * own - lines @ np.linalg.solve(other, lines.T)) / 2
        precision = np.linalg.inv(own)
        if names[axis] == "l2":
            assert_allclose(slope, 2 * penalty * precision, atol=1e-5)
        else:
            edges = np.abs(precision) > 1e-9
            assert_allclose(slope[edges], penalty * np.sign(precision[edges]), atol=1e-5)
            assert np.abs(slope).max() < penalty + 1e-5


def test_a_marginal_l1_fit_is_the_graphical_lasso():
    x = correlated(200, 8)
    model = bt.fit_trcm(x, "identity", "l1", 10.0, rtol=1e-7)
    unit = (x - x.mean(axis=0) - x.mean(axis=1, keepdims=True) + x.mean()).std()
    expected = bt.graphical_lasso(np.cov(x.T, bias=True), alpha=2 * 10.0 / 200 * unit**2)
    assert_allclose(
        model.column_covariance.precision.toarray(), expected.precision.toarray(), atol=1e-3
    )


@pytest.mark.parametrize("names", [("l1", "l1"), ("l2", "l2")])
def test_the_chosen_penalty_predicts_better_than_far_ones(names):
    x = correlated(40, 30)
    chosen = bt.fit_trcm(x, *names)
    for multiple in (1 / 30, 30):
        other = bt.fit_trcm(x, *names, multiple * chosen.penalty)
        assert chosen.validation_rmse < other.validation_rmse


def test_chunks_scheduler_and_units_do_not_matter(scheduler):
    x = correlated(150, 12)
    expected = bt.fit_trcm(x, "l2", "l1", 5.0)
    found = bt.fit_trcm(da.from_array(1e6 + 1e-3 * x, (31, 5)), "l2", "l1", 5.0, memory="3MB")
    assert_allclose(product(found), 1e-6 * product(expected), rtol=1e-4, atol=1e-10)


def test_empty_lines_are_left_out_and_the_model_is_saved_whole(tmp_path):
    x = pd.DataFrame(hide(correlated(20, 9)), columns=list("abcdefghi"))
    wider = x.reindex(index=range(-1, 20), columns=list("abzcdefghi"))
    bt.fit_trcm(wider, "l1", "l1", 2.0).save(tmp_path / "model.zarr")
    model, expected = bt.load(tmp_path / "model.zarr"), bt.fit_trcm(x, "l1", "l1", 2.0)
    assert (list(model.empty_rows), list(model.empty_columns)) == ([-1], ["z"])
    filled = model.impute(wider).filled
    assert_allclose(filled.loc[x.index, x.columns], expected.impute(x).filled, atol=1e-5)


def test_an_ordered_side_goes_with_a_graph():
    model = bt.fit_trcm(correlated(40, 120), "l1", "autoregressive", order=1)
    covariance = model.column_covariance.to_dense()
    assert covariance[5, 6] / covariance[5, 5] == pytest.approx(0.7, abs=0.08)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.eye(5), {"penalty": -1.0}, "penalty=-1.0"),
        (np.eye(5), {"columns": "neighbors"}, "no likelihood"),
        (np.eye(5), {"method": "newton"}, "method='newton'"),
        (np.eye(5), {"columns": "l2", "method": "marginal_em"}, "one side only"),
        (np.eye(5), {"method": "gibbs"}, "inverse-Wishart"),
        (np.ones((5, 4)), {}, "no variance"),
        (np.arange(5.0)[:, None], {}, "two of each"),
        (correlated(30, 6), {"penalty": 1e-14}, "penalty is too small"),
    ],
)
def test_bad_requests_are_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        bt.fit_trcm(x, "l1", **options)


def test_the_search_stops_before_a_large_graph_turns_dense(monkeypatch):
    x = hide(low_rank(60, 12))
    free = bt.fit_trcm(x, "l1", "l1")
    monkeypatch.setattr("big_trcm.models.penalized.window._FEW_ENTRIES", 0)
    assert bt.fit_trcm(x, "l1", "l1").penalty > free.penalty


@pytest.mark.parametrize("other", ["l1", "l2"])
def test_a_thresholded_factor_gets_one_sweep(other, monkeypatch):
    monkeypatch.setattr("big_trcm.models.likelihood.structures.LONGEST_DENSE", 20)
    small = functools.partial(l1_from_blocks, max_exact=5)
    monkeypatch.setattr("big_trcm.models.likelihood.structures.l1_from_blocks", small)
    model = bt.fit_trcm(correlated(30, 8), "l1", other, 1.0)
    assert (model.approximate, model.n_iter, model.converged) == (True, 1, True)

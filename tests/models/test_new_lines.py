from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import big_trcm as bt
from tests.samples import dense_conditional_mean, hide, low_rank, rmse, smooth_field

TRUTH = low_rank(500, 24) + np.arange(24)
X = hide(TRUTH)
FRAME = pd.DataFrame(X, columns=[f"c{i}" for i in range(24)])


@pytest.fixture(scope="module")
def model():
    return bt.fit_trcm(FRAME[:400])


@pytest.mark.parametrize("rows", ["identity", "neighbors"])
@pytest.mark.parametrize("axis", [0, 1])
def test_about_as_accurate_as_a_refit(rows, axis):
    truth = smooth_field(20, 20).reshape(400, 20) / 3 + low_rank(400, 20)
    x, new = hide(truth), np.arange(truth.shape[axis]) % 7 == 0
    refit = bt.impute(x, rows="identity").filled
    model = bt.fit_trcm(x.compress(~new, axis), rows)
    truth, x, refit = (each.compress(new, axis) for each in (truth, x, refit))
    assert rmse(model.impute(x), truth, x) < 1.12 * rmse(refit, truth, x)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("gaps", [0, 0.05])
@pytest.mark.parametrize(
    "options",
    [
        {"rows": "l2", "columns": "l2", "method": "one_step", "penalty": 1},
        {"method": "marginal_em", "penalty": 1},
        {"method": "gibbs", "max_iter": 16},
    ],
)
@pytest.mark.filterwarnings("ignore::big_trcm.ConvergenceWarning")
def test_penalized_fits_serve_new_lines_too(options, gaps, axis):
    truth, x, new = TRUTH[:90], X[:90], np.arange(TRUTH[:90].shape[axis]) % 6 == 0
    train = hide(truth, gaps, seed=5).compress(~new, axis)
    truth, x = truth.compress(new, axis), x.compress(new, axis)
    usual = bt.fit_trcm(train, "identity", "l2", penalty=1).impute(x)
    assert rmse(bt.fit_trcm(train, **options).impute(x), truth, x) < 1.1 * rmse(usual, truth, x)


def test_fitted_labels_are_never_taken_for_others(model):
    with pytest.raises(ValueError, match="another order"):
        model.impute(FRAME[:400][::-1])
    overlapping = model.impute(FRAME[50:450]).filled
    pd.testing.assert_frame_equal(overlapping[350:], model.impute(FRAME[400:450]).filled)


def test_a_bare_model_gives_the_textbook_prediction(model):
    rng = np.random.default_rng(0)
    bare = replace(
        model, row_mean=rng.normal(size=400), row_covariance=bt.Identity(400), new_rows=None
    )
    matrix = bare.column_covariance.to_dense() + bare.row_mean.var()
    mean = bare.column_mean + bare.row_mean.mean()
    expected = [dense_conditional_mean(row, [matrix], mean) for row in X[400:410]]
    assert_allclose(bare.impute(X[400:410]).filled, expected, atol=1e-6)


def test_a_row_far_from_the_fitted_ones_keeps_its_level(model):
    plain, shifted = (model.impute(X[400:] + shift).filled - shift for shift in (0, 1e6))
    assert rmse(shifted, TRUTH[400:], X[400:]) < 1.05 * rmse(plain, TRUTH[400:], X[400:])


def test_columns_are_matched_by_label_and_an_empty_row_stays_so(model):
    new = FRAME[400:].reindex(range(400, 501))
    filled = model.impute(new.iloc[:, ::-1]).filled
    pd.testing.assert_frame_equal(filled.iloc[:, ::-1], model.impute(new).filled)
    assert list(filled.index[filled.isna().any(axis=1)]) == [500]
    assert_array_equal(filled[new.columns].where(new.notna()), new)


def test_the_keyword_settles_what_the_shape_cannot(model):
    filled = model.impute(X[100:], new="rows").filled
    assert_allclose(filled[300:], model.impute(X[400:]).filled)


def test_out_of_core_and_after_loading(model, scheduler, tmp_path):
    model.save(tmp_path / "model.zarr")
    lazy = da.from_array(X[400:], (30, 5))
    bt.load(tmp_path / "model.zarr").impute(lazy, out=tmp_path / "out.zarr", memory="2MB")
    assert_allclose(bt.open_array(tmp_path / "out.zarr"), model.impute(X[400:]).filled)


@pytest.mark.parametrize(
    ("x", "new", "message"),
    [(X, "both", "unknown"), (FRAME.add_prefix("x"), "rows", "exactly the fitted columns")],
)
def test_bad_input(model, x, new, message):
    with pytest.raises(ValueError, match=message):
        model.impute(x, new=new)


@pytest.mark.parametrize("new", [np.s_[150:200, :20], np.s_[:150, 20:]])
def test_a_penalized_fit_in_mixed_units(new):
    units = np.geomspace(1e-3, 1e3, 24)[np.arange(24) * 7 % 24]
    plain, mixed = (
        bt.fit_trcm((TRUTH * each)[:150, :20], "l2", "l2", penalty=1, method="one_step")
        for each in (1, units)
    )
    filled = mixed.impute((X * units)[new]).filled / units[new[1]]
    usual = rmse(plain.impute(X[new]).filled, TRUTH[new], X[new])
    assert rmse(filled, TRUTH[new], X[new]) < 1.15 * usual

import numpy as np
import pytest
import scipy.stats

import big_trcm as bt
from tests.samples import autoregressive


def matrix(seed, rows, columns):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(len(rows), len(columns)))
    means = rng.normal(size=(len(rows), 1)) + 5 * rng.normal(size=len(columns))
    return means + np.linalg.cholesky(rows) @ noise @ np.linalg.cholesky(columns).T


@pytest.mark.parametrize(
    ("side", "other", "rows", "columns"),
    [
        ("rows", "unknown", np.eye(24), autoregressive(8, 0.9)),
        ("columns", "unknown", autoregressive(30, 0.9), np.eye(8)),
        ("columns", "identity", np.eye(30), np.eye(8)),
    ],
)
def test_p_values_are_uniform_whatever_the_other_side(side, other, rows, columns):
    p = [
        bt.identity_test(
            matrix(seed, rows, columns), side, other=other, n_simulations=49, seed=seed
        )
        for seed in range(300)
    ]
    for values in ([each.p_value for each in p], [[*each.p_values.values()][-1] for each in p]):
        counts = np.bincount(np.ceil(np.array(values) * 5 - 1e-9).astype(int))[1:]
        assert scipy.stats.chisquare(counts).pvalue > 0.005


@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("adjacent", autoregressive(20, 0.4)),
        ("variances", np.diag(np.tile([1.0, 3.0], 10))),
        ("pairs", np.kron([[1, 0.7], [0.7, 1]], np.eye(10))),
    ],
)
def test_each_departure_is_found_beside_correlated_rows(kind, columns):
    found = bt.identity_test(matrix(0, autoregressive(300, 0.8), columns), "columns")
    assert found.p_values[kind] < 0.01
    assert found.p_value < 0.02


def test_a_dense_factor_shows_in_the_spectrum():
    loadings = np.random.default_rng(1).normal(size=(20, 2))
    x = matrix(0, np.eye(200), np.eye(20) + loadings @ loadings.T / 4)
    assert bt.identity_test(x, "columns", other="identity").p_values["spectrum"] == 0.001


def test_orientation_units_chunks_and_gappy_lines_change_nothing(tmp_path):
    import dask.array as da

    x = matrix(0, np.eye(40), autoregressive(9, 0.2))
    expected = bt.identity_test(x, "columns")
    longer = np.vstack([x, np.r_[np.nan, np.ones(8)]]) * 1e-170
    found = bt.identity_test(da.from_array(longer.T, chunks=(4, 7)), "rows")
    found.save(tmp_path / "test.zarr")
    assert bt.load(tmp_path / "test.zarr").p_values == expected.p_values
    assert (found.n_lines, found.n_samples) == (9, 40)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.eye(5), {"side": "both"}, "side='both'"),
        (np.eye(5), {"side": "rows", "n_simulations": 0}, "n_simulations=0"),
        (np.add.outer(np.arange(5.0), np.arange(6)), {"side": "rows"}, "means explain"),
        (np.where(np.eye(6), np.nan, 1), {"side": "rows"}, "complete lines"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        bt.identity_test(x, **options)

"""The default test on simulated studies whose truth is known."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import big_trcm as bt
from tests.samples import autoregressive, hide

GROUPS = np.repeat([0, 1], 20)


def independent(rng, n_rows=2000, n_columns=40):
    return rng.normal(size=(n_rows, n_columns))


def latent(rng):
    return independent(rng) + independent(rng, n_columns=3) @ independent(rng, 3)


def heavy(rng):
    return rng.standard_t(3, (2000, 40)) / np.sqrt(3)


def in_modules(rng, n_rows=2000):
    """Rows in groups of eight that share most of their noise."""
    return 0.8 * np.repeat(independent(rng, n_rows // 8), 8, axis=0) + 0.6 * independent(
        rng, n_rows
    )


def drifting(rng, n_rows=2000):
    return in_modules(rng, n_rows) @ np.linalg.cholesky(autoregressive(40, 0.6)).T


def outcome(noise, effects, n_studies, **options):
    """The mean false discovery proportion and power at 0.1."""
    scores = []
    for seed in range(n_studies):
        x = noise(np.random.default_rng(seed)) + np.outer(effects, GROUPS)
        found = bt.row_tests(x, GROUPS, **options).q_value.to_numpy() <= 0.1
        true = found[effects != 0].sum()
        scores.append([found[effects == 0].sum() / max(found.sum(), 1), true])
    return np.mean(scores, axis=0) / [1, max(np.count_nonzero(effects), 1)]


@pytest.mark.parametrize(
    ("noise", "gain"), [(independent, 0), (in_modules, 0), (latent, 0.4), (heavy, 0.05)]
)
@pytest.mark.parametrize("signs", [[1, -1], [1]], ids=["both signs", "one sign"])
def test_the_error_rate_holds_and_power_beats_the_t_test(noise, gain, signs):
    # The changed rows fill whole modules, as pathways do.
    effects = np.r_[np.repeat(np.resize(signs, 40), 8), np.zeros(1680)]
    false, power = outcome(noise, effects, 4)
    assert false < 0.12
    assert power > outcome(noise, effects, 4, method="t")[1] + gain


def test_drift_with_few_rows_fools_only_the_t_test():
    def few(rng):
        return drifting(rng, 240)

    assert outcome(few, np.zeros(240), 10, method="t")[0] > 0.8
    assert outcome(few, np.zeros(240), 40)[0] <= 0.2


def test_large_effects_are_found_under_drift_and_the_wide_null_is_noted():
    effects = np.r_[np.resize([2.5, -2.5], 160), np.zeros(1840)]
    false, power = outcome(drifting, effects, 40)
    assert false < 0.13
    assert power > 0.8
    assert "wide" in bt.row_tests(drifting(np.random.default_rng(0)), GROUPS).attrs["note"]


def test_skewed_noise_in_a_small_group_lengthens_the_nulls_tails():
    groups, rates = np.repeat([0, 1], [4, 26]), {"gls": 0, "t": 0}
    for seed in range(3):
        x = np.random.default_rng(seed).lognormal(size=(4000, 30))
        for method in rates:
            rates[method] += (bt.row_tests(x, groups, method=method).p_value < 0.001).mean() / 3
    assert rates["t"] > 0.0025
    assert rates["gls"] < 0.0015


@pytest.mark.parametrize("share", [0, 0.2])
def test_damped_statistics_are_calibrated_with_and_without_gaps(share):
    p = bt.row_tests(hide(heavy(np.random.default_rng(0)), share), GROUPS).p_value
    assert scipy.stats.kstest(p, "uniform").pvalue > 0.01


def test_a_rows_level_and_the_order_of_samples_change_little():
    rng = np.random.default_rng(0)
    x, order = latent(rng) + heavy(rng), rng.permutation(40)
    table = bt.row_tests(x, GROUPS)
    moved = bt.row_tests((x + 1e3 * independent(rng, n_columns=1))[:, order], GROUPS[order])
    np.testing.assert_allclose(moved.statistic, table.statistic, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("gains", [0, 0.5])
@pytest.mark.parametrize("spread", [0, 1])
def test_a_one_sample_test_keeps_widespread_means_of_any_shape(gains, spread):
    rng = np.random.default_rng(0)
    means = np.r_[rng.normal(1 - spread, spread, 1000), np.zeros(1000)]
    x = independent(rng, n_columns=16) + np.outer(means, rng.normal(1, gains, 16))
    found, by_t = (bt.row_tests(x, method=method).q_value <= 0.1 for method in ("gls", "t"))
    assert found[:1000].mean() > by_t[:1000].mean() - 0.05
    assert found[1000:].sum() < 0.1 * found.sum()


def test_a_one_sample_test_allows_for_correlated_samples():
    x = drifting(np.random.default_rng(0))
    assert (bt.row_tests(x, method="t").q_value <= 0.1).sum() > 100
    assert (bt.row_tests(x).q_value <= 0.1).sum() < 10


def test_the_genes_example_finds_the_changed_genes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["genes.py", "--output", str(tmp_path)])
    runpy.run_path(Path(__file__).parents[2] / "examples/genes.py", run_name="__main__")
    table = pd.read_csv(tmp_path / "genes.csv", index_col=0)
    changed = table.index[table.q_value <= 0.1].str.startswith("changed")
    assert changed.sum() > 130
    assert changed.mean() > 0.85


@pytest.mark.parametrize("fault", ["copy", "dead"])
def test_one_column_without_noise_of_its_own_does_not_take_over(fault):
    x = latent(np.random.default_rng(0))
    x[:, 0] = x[:, 1] if fault == "copy" else 0
    table = bt.row_tests(x, GROUPS)
    assert 0.8 < table.attrs["null_scale"] < 1.2
    assert (table.p_value < 0.01).mean() < 0.015


def test_a_huge_level_is_not_taken_for_noise():
    x = latent(np.random.default_rng(0))
    moved = bt.row_tests(x + 1e9 * np.linspace(0, 1, 2000)[:, None], GROUPS)
    np.testing.assert_allclose(moved.statistic, bt.row_tests(x, GROUPS).statistic, atol=0.02)


def test_rows_in_different_units_cost_no_power():
    def mixed(rng):
        return independent(rng) * units

    units = 10 ** np.random.default_rng(9).uniform(-4, 4, (2000, 1))
    effects = np.r_[np.resize([1, -1], 200), np.zeros(1800)] * units[:, 0]
    false, power = outcome(mixed, effects, 2)
    assert false < 0.13
    assert power > outcome(mixed, effects, 2, method="t")[1] - 0.05


@pytest.mark.parametrize("rows", [np.ones((1, 40)) * np.arange(40), np.eye(40)[:3]])
def test_copies_of_a_few_rows_give_no_discovery(rows):
    x = np.tile(rows[:, np.random.default_rng(0).permutation(40)], (100, 1))
    assert (bt.row_tests(x, GROUPS).q_value > 0.1).all()


def thinned(x):
    """Most cells of the second group are missing."""
    return np.where(np.random.default_rng(1).random(x.shape) < 0.6 * GROUPS, np.nan, x)


def test_strong_factors_are_learned_despite_gaps_in_one_group():
    rng = np.random.default_rng(0)
    x = independent(rng, 500) + 10 * independent(rng, 500, 2) @ independent(rng, 2)
    x[:50] += np.outer(np.resize([2, -2], 50), GROUPS)
    found = bt.row_tests(thinned(x), GROUPS).q_value <= 0.1
    assert found[:50].mean() > 0.4
    assert found[50:].sum() < 0.2 * found.sum()


def test_outliers_are_damped_in_a_group_with_gaps_too():
    rng = np.random.default_rng(0)
    x = independent(rng, 3000) * np.where(rng.random((3000, 40)) < 0.06, 6, 1)
    assert 0.03 < (bt.row_tests(thinned(x), GROUPS).p_value < 0.05).mean() < 0.053


@pytest.mark.parametrize("method", ["gls", "t"])
def test_permutations_that_only_stand_in_never_make_a_test_bolder(method):
    x = thinned(heavy(np.random.default_rng(0))[:500])
    x[:50] += 2 * GROUPS
    table = bt.row_tests(x, GROUPS, method=method, fdr="permutation", n_permutations=20)
    assert (table.q_value / bt.q_values(table.p_value, "storey")).min() > 1 - 1e-9
    assert (table.q_value[:50] <= 0.1).mean() > 0.7


@pytest.mark.parametrize("method", ["gls", "t"])
def test_permutations_find_nothing_in_rows_of_a_single_count(method):
    x = np.eye(40)[np.random.default_rng(0).integers(40, size=300)]
    table = bt.row_tests(x, GROUPS, method=method, fdr="permutation", n_permutations=10)
    assert table.q_value.min() > 0.1

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
from numpy.testing import assert_allclose

import big_trcm as bt
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.inference import testing
from big_trcm.linalg.noise import normal_at
from tests.samples import autoregressive, hide

GROUPS = np.repeat([0, 1], 10)


def noise(n_rows=300, n_columns=20, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_columns))


@pytest.mark.parametrize("share", [0, 0.2])
def test_the_t_method_is_scipys_on_the_observed_cells(share):
    x = hide(noise(60) + 100, share)
    table = bt.row_tests(x, GROUPS, method="t")
    expected = scipy.stats.ttest_ind(x[:, 10:], x[:, :10], axis=1, nan_policy="omit")
    assert_allclose(table.statistic, expected.statistic, atol=1e-10)
    assert_allclose(table.p_value, expected.pvalue, atol=1e-10)
    expected = scipy.stats.ttest_1samp(x - 100, 0, axis=1, nan_policy="omit")
    assert_allclose(bt.row_tests(x - 100, method="t").p_value, expected.pvalue, atol=1e-10)


@pytest.mark.parametrize("rule", ["bh", "by"])
def test_step_up_is_that_of_statsmodels_and_a_nan_stays_alone(rule):
    multitest = pytest.importorskip("statsmodels.stats.multitest")
    p = np.random.default_rng(0).random(200) ** 4
    q = bt.q_values(np.r_[p, np.nan], rule)
    assert_allclose(q[:-1], multitest.multipletests(p, method=f"fdr_{rule}")[1], atol=1e-10)
    assert np.isnan(q[-1])


def test_batches_that_line_up_with_the_groups_fool_only_the_t_test():
    groups, found = np.repeat([0, 1], 25), {"gls": 0, "t": 0}
    for seed in range(10):
        x = noise(1000, 50, seed) + 0.7 * np.repeat(noise(1000, 5, seed + 100), 10, axis=1)
        for method in found:
            found[method] += (bt.row_tests(x, groups, method=method).q_value <= 0.1).any()
    assert found["t"] == 10
    assert found["gls"] <= 3


def test_half_of_the_rows_active_are_not_taken_for_the_null():
    x = noise(2000)
    x[:1000] += 0.8
    found = bt.row_tests(x).q_value <= 0.1
    assert found[:1000].mean() > 0.9
    assert found[1000:].sum() < 0.1 * found.sum()


@pytest.mark.parametrize("share", [0, 0.1])
def test_time_correlation_is_modelled(share):
    x = hide(scipy.signal.lfilter([1], [1, -0.6], noise(600, 160)), share)
    table = bt.row_tests(x, np.arange(160) // 10 % 2, runs=np.arange(160) // 80, null="theoretical")
    assert 0.02 < (table.p_value < 0.05).mean() < 0.08


def test_filled_cells_do_not_count_as_data():
    table = bt.row_tests(hide(noise(2000), 0.3), GROUPS)
    assert 0.03 < (table.p_value < 0.05).sum() / table.attrs["n_tests"] < 0.065


@pytest.mark.parametrize("huge", [np.inf, np.finfo(float).min])
def test_rows_that_cannot_be_tested_are_flagged_and_leave_the_others_alone(huge):
    bad = noise(4, seed=1)
    bad[0], bad[1], bad[2, 0], bad[3, :10] = GROUPS, np.nan, huge, np.nan
    table = bt.row_tests(np.vstack([noise(), bad]), GROUPS)
    reasons = ["no residual variance", "too few observations", "infinite values", "not estimable"]
    assert table.flag[300:].tolist() == reasons
    assert_allclose(table.q_value[:300], bt.row_tests(noise(), GROUPS).q_value, rtol=1e-6)


def test_chunks_scheduler_and_units_change_nothing(scheduler):
    x = noise() + noise(300, 2, 1) @ noise(2, 20, 2)
    table = bt.row_tests(da.from_array(x * 1e-30, (70, 7)), GROUPS, memory="400kB")
    assert_allclose(table.statistic, bt.row_tests(x, GROUPS).statistic, atol=1e-6)


def test_a_formula_is_joined_by_label_and_runs_no_code():
    pytest.importorskip("formulaic")
    x = pd.DataFrame(noise(), columns=[f"s{k}" for k in range(20)])
    sheet = pd.DataFrame({"dose": GROUPS, "site": ["a", "b"] * 10}, x.columns)
    options = {"design": "~ dose + C(site)", "contrast": "dose", "method": "t"}
    table = bt.row_tests(x, samples=sheet.sample(frac=1, random_state=0), **options)
    matrix = np.column_stack([np.ones(20), GROUPS, np.arange(20) % 2])
    assert_allclose(table.effect, np.linalg.lstsq(matrix, x.T)[0][1], atol=1e-10)
    with pytest.raises(ValueError, match="not allowed"):
        bt.row_tests(x, design="~ print(dose)", samples=sheet)
    with pytest.raises(ValueError, match=r"no entry.*s0"):
        bt.row_tests(x, sheet.dose[1:])
    with pytest.raises(ValueError, match=r"duplicate.*s1"):
        bt.row_tests(x, sheet.dose.rename({"s0": "s1"}))


def test_bad_designs_and_few_rows_name_their_cause():
    with pytest.raises(ValueError, match="only one group"):
        bt.row_tests(noise(), ["a"] * 20)
    with pytest.raises(ValueError, match="confounded"):
        bt.row_tests(noise(), design=np.column_stack([GROUPS, GROUPS]), contrast=[1, 0])
    notes = bt.row_tests(noise(20), GROUPS).attrs
    assert notes["null"] == "theoretical"
    assert "too few" in notes["note"]


def test_permutations_agree_with_storey_on_independent_noise():
    x = noise(1000)
    x[:100, 10:] += 2
    found = [bt.row_tests(x, GROUPS, fdr=fdr).q_value <= 0.1 for fdr in ("permutation", "storey")]
    assert found[0].sum() == pytest.approx(found[1].sum(), rel=0.1)


def test_sphering_keeps_the_effect_and_central_matching_has_the_right_scale():
    x = noise(200)
    table = bt.row_tests(x, GROUPS, method="sphered")
    assert table.statistic.std() == pytest.approx(scipy.stats.t(18).std(), rel=0.15)
    sphered, plain = (y[:, 10:].mean(1) - y[:, :10].mean(1) for y in (bt.decorrelate(x, GROUPS), x))
    assert_allclose(sphered, plain - plain.mean(), atol=1e-10)


def test_eta_is_the_variance_of_the_difference_of_means():
    covariance, weights = autoregressive(20, 0.5), (2 * GROUPS - 1) / 10
    assert bt.eta(covariance, GROUPS) == pytest.approx(weights @ covariance @ weights)


def test_relabellings_do_not_count_true_effects():
    x = noise()
    x[:60, 10:] += 3
    assert bt.null_check(x, GROUPS, n_relabellings=20).error_rate <= 0.3


@pytest.mark.parametrize("function", [bt.row_tests, bt.null_check])
def test_a_result_with_filled_cells_is_refused(function):
    done = bt.conditional_mean(hide(noise(5), 0.2), np.eye(5), np.eye(20))
    with pytest.raises(TypeError, match="Pass the data with its gaps"):
        function(done, GROUPS)


@pytest.mark.parametrize(("step", "n_passes"), [(1, 1), (2, 1), (8, 2), (50, 2)])
def test_few_rows_travel_and_the_sample_is_full_despite_a_mask(monkeypatch, step, n_passes):
    x, sent, draw = np.zeros((2000, 4)), [], testing._draw
    x[::step] = noise(2000 // step, 4)

    def counted(*task):
        sent.append(draw(*task))
        return sent[-1]

    monkeypatch.setattr(testing, "_SAMPLE_ROWS", 100)
    monkeypatch.setattr(testing, "_draw", counted)
    rows = np.array_split(np.arange(2000), 20)
    engine, blocks = Engine(), RowBlocks(x.shape, x.dtype, rows, np.array_split(x, 20))
    sample, varying = testing.Sample.of(engine, blocks, 0), np.arange(0, 2000, step)
    assert sample.rows.tolist() == sorted(varying[np.argsort(normal_at(varying, 0))[:100]])
    assert_allclose(sample.values, x[sample.rows])
    assert engine.n_passes == n_passes
    assert sum(len(each.rows) for each in sent) < 400

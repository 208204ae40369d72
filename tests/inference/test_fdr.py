import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import big_trcm as bt

P = np.round(np.random.default_rng(0).random(60) ** 3, 2)  # with ties and zeros


@pytest.mark.parametrize("rule", ["bh", "by"])
def test_step_up_with_ties_is_scipys(rule):
    assert_allclose(bt.q_values(P, rule), scipy.stats.false_discovery_control(P, method=rule))


def test_storeys_q_values_follow_their_definition():
    n_null = (1 + (P > 0.5).sum()) / 0.5
    expected = [min(n_null * t / (t >= P).sum() for t in P if t >= p) for p in P]
    assert_allclose(bt.q_values(P, "storey"), expected)


def test_labels_and_masks_are_kept():
    values, expected = [[0.001, 0.02], [np.nan, 0.6]], [[0.003, 0.03], [np.nan, 0.6]]
    frame = bt.q_values(pd.DataFrame(values, ["a", "b"]))
    pd.testing.assert_frame_equal(frame, pd.DataFrame(expected, ["a", "b"]))
    xr.testing.assert_allclose(bt.q_values(xr.DataArray(values)), xr.DataArray(expected))
    assert_allclose(bt.q_values(np.ma.masked_equal(np.nan_to_num(values, nan=9), 9)), expected)
    with pytest.raises(ValueError, match="from 0 to 1"):
        bt.q_values([0.1, 1.5])


@pytest.mark.parametrize("groups", [np.repeat([0, 1], 4), None], ids=["two samples", "one sample"])
def test_permutations_approach_the_rate_over_all_relabellings(groups):
    x = np.random.default_rng(0).standard_t(3, (60, 8))
    x[:20, 4 * (groups is not None) :] += 3
    if groups is None:
        signs = np.array(list(itertools.product([1, -1], repeat=8)))
        every = scipy.stats.ttest_1samp(x[:, None] * signs, 0, axis=2)
    else:
        first = list(itertools.combinations(range(8), 4))
        every = scipy.stats.ttest_ind(x[:, first], x[:, first[::-1]], axis=2)
    sizes, observed = np.abs(every.statistic), np.abs(every.statistic[:, 0])
    pooled = np.array([(sizes >= t - 1e-9).mean() for t in observed])
    share = min(1, (1 + (pooled > 0.5).sum()) / 30)
    rates = [60 * p / (observed >= t).sum() for p, t in zip(pooled, observed, strict=True)]
    expected = [share * np.min(rates, where=observed <= t, initial=np.inf) for t in observed]
    expected = np.maximum(expected, every.pvalue[:, 0])
    table = bt.row_tests(x, groups, method="t", fdr="permutation", n_permutations=4000)
    assert_allclose(table.q_value, expected, rtol=0.05, atol=0.003)

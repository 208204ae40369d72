import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_array_equal

import big_trcm as bt

X = np.random.default_rng(0).normal(size=(200, 120))
BLOCKS = np.arange(120) // 10 % 2


@pytest.mark.parametrize("groups", [np.arange(20) % 2, None])
def test_an_exact_test_shows_its_nominal_level_despite_true_effects(groups):
    x = X[:, :20] + 3 * (1 if groups is None else groups)
    check = bt.null_check(x, groups, method="t", level=0.2, n_relabellings=100)
    assert check.rejection_rate == pytest.approx(0.2, abs=0.02)
    assert check.error_rate == pytest.approx(0.2, abs=0.12)
    assert check.error_rate == np.mean(check.n_discoveries > 0)


def test_ignoring_time_correlation_is_exposed():
    x = scipy.signal.lfilter([1], [1, -0.6], X)
    options = {"runs": np.arange(120) // 60, "n_relabellings": 20}
    assert bt.null_check(x, BLOCKS, method="t", **options).error_rate > 0.9
    assert bt.null_check(x, BLOCKS, **options).error_rate <= 0.3


def test_a_check_is_seeded_and_loads_back(tmp_path):
    first, second = (bt.null_check(X, BLOCKS, method="t", n_relabellings=5) for _ in range(2))
    first.save(tmp_path / "check.zarr")
    loaded = bt.load(tmp_path / "check.zarr")
    assert (loaded.rejection_rate, repr(loaded)) == (second.rejection_rate, repr(second))
    assert_array_equal(loaded.n_discoveries, second.n_discoveries)


@pytest.mark.parametrize("options", [{"level": 5}, {"n_relabellings": 1}, {"fdr": "permutation"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        bt.null_check(X, BLOCKS, **options)

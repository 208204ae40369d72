import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from big_trcm.data.holdout import hold_out


def gaps(smoothing, share=0.3):
    field = gaussian_filter(np.random.default_rng(0).normal(size=(2000, 80)), smoothing)
    return field > np.quantile(field, 1 - share)


def continuation(mask, axis):
    return (mask & np.roll(mask, 1, axis)).sum() / mask.sum()


@pytest.mark.parametrize("smoothing", [(0, 0), (5, 0), (0, 3), (5, 2)])
def test_a_twentieth_of_the_observed_cells_in_the_shape_of_the_gaps(smoothing):
    missing = gaps(smoothing)
    held = hold_out(missing, seed=0)
    assert not (held & missing).any()
    assert held.sum() == pytest.approx(0.05 * (~missing).sum(), rel=0.3)
    for axis, width in enumerate(smoothing):
        assert (continuation(held, axis) > 0.6) == (width > 0)


def test_clouds_are_found_among_shuffled_rows():
    order = np.random.default_rng(1).permutation(2000)
    held = hold_out(gaps((5, 0))[order], seed=0)
    assert continuation(held[np.argsort(order)], 0) > 0.6


def test_cells_are_held_out_where_the_gaps_are():
    missing = np.random.default_rng(0).random((2000, 20)) < np.repeat([0.01, 0.4], 10)
    held = hold_out(missing, seed=0)
    assert held[:, 10:].sum() > 5 * held[:, :10].sum()


@pytest.mark.parametrize("seed", range(5))
def test_no_line_loses_its_last_cell(seed):
    missing = np.random.default_rng(seed).random((300, 4)) < 0.7
    left = missing | hold_out(missing, seed)
    for axis in (0, 1):
        assert (left.all(axis) == missing.all(axis)).all()

import numpy as np

from big_trcm.covariance.partition import Landmarks, bisect
from tests.samples import hide, smooth_field


def test_a_shuffled_field_with_gaps_falls_into_equal_compact_groups():
    order, numbers = np.random.default_rng(0).permutation(3600), np.arange(3600)
    rows = hide(smooth_field(60, 100).reshape(3600, 100)[order]).astype("f4")
    landmarks = Landmarks.of(rows[::6], numbers[::6], seed=0)
    ties = landmarks.tie(rows, numbers)
    groups = bisect(landmarks.unroll(ties.landmarks, ties.weights), numbers, 7)
    assert sorted(np.concatenate(groups)) == list(numbers)
    assert np.ptp([len(group) for group in groups]) <= 1

    group_of = np.empty(3600)
    for number, members in enumerate(groups):
        group_of[order[members]] = number
    # Cutting the grid into seven rectangles parts about 3% of adjacent cells.
    assert np.mean(np.diff(group_of.reshape(60, 60)) != 0) < 0.07
    steps = np.abs(np.subtract(np.divmod(order[ties.matches], 60), np.divmod(order[::6], 60)))
    assert np.mean(steps.sum(axis=0) == 1) > 0.7

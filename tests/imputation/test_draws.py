import numpy as np
import pytest

import big_trcm as bt
from tests.samples import hide, low_rank


@pytest.mark.parametrize("route", [{"method": "one_step", "rows": "l2"}, {"rows": "neighbors"}])
@pytest.mark.parametrize("penalty", [1e-4, 1e4])
def test_draws_are_as_wide_as_the_errors_whatever_the_penalty(route, penalty):
    truth = low_rank(60, 20)
    x = hide(truth)
    done = bt.impute(x, penalty=penalty, draws=8, **route)
    error, spread, bias = (
        np.sqrt(np.mean((values - done.filled)[..., np.isnan(x)] ** 2))
        for values in (truth, done.draws, done.draws.mean(axis=0))
    )
    assert 0.7 < spread / error < 1.4
    assert bias < 0.5 * spread

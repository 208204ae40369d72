import numpy as np
import pytest
from numpy.testing import assert_allclose

from big_trcm import BlockDiagonal, Dense, LowRankPlusDiagonal, SparsePrecision
from big_trcm.linalg.structure import simplified
from tests.samples import autoregressive, operator_and_matrix

LINES = np.arange(300)
FACTORS = operator_and_matrix("low rank", 300)[1]
SCATTERED = np.cov(np.random.default_rng(0).normal(size=(300, 900)))
ONE_MORE_LINK = FACTORS + 1e-9 * np.outer(LINES // 2 == 70, LINES // 2 == 70)
CASES = {
    "markov": (autoregressive(300, 0.8), SparsePrecision),
    "factors": (FACTORS, LowRankPlusDiagonal),
    "groups": (SCATTERED * (LINES[:, None] % 3 == LINES % 3), BlockDiagonal),
    "none": (SCATTERED, Dense),
    "nearly markov": (autoregressive(300, 0.8) + 1e-6 * SCATTERED, Dense),
    "nearly factors": (ONE_MORE_LINK, Dense),
    "negative factor": (np.eye(300) - 1e-3, Dense),
}


@pytest.mark.parametrize("name", CASES)
def test_structure_is_found_only_where_it_is_exact(name):
    matrix, kind = CASES[name]
    scales = np.logspace(-4, 4, 300)
    found = simplified(Dense(matrix * np.outer(scales, scales)))
    assert isinstance(found, kind)
    assert_allclose(
        scales[:, None] * found.solve(scales[:, None] * matrix), np.eye(300), atol=1e-10
    )

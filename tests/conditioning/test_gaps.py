import numpy as np
import pytest

from big_trcm.conditioning.gaps import solve_gaps, solve_rows
from big_trcm.linalg.operators import Dense
from tests.samples import autoregressive, operator_and_matrix


def test_rows_from_complete_to_empty_match_the_textbook_mean_and_covariance():
    rng = np.random.default_rng(0)
    operator, matrix = operator_and_matrix("dense", 9)
    residuals = rng.normal(size=(40, 9))
    missing = rng.random((40, 9)) < np.linspace(0, 1, 40)[:, None]
    means, covariances = [], np.zeros((9, 9))
    for row, m in zip(residuals, missing, strict=True):
        gain = np.linalg.solve(matrix[np.ix_(~m, ~m)], matrix[np.ix_(~m, m)]).T
        means.extend(gain @ row[~m])
        covariances[np.ix_(m, m)] += matrix[np.ix_(m, m)] - gain @ matrix[np.ix_(~m, m)]

    uncertainty = np.zeros((9, 9))
    values = solve_rows(residuals, np.flatnonzero(missing), operator, uncertainty)
    np.testing.assert_allclose(values, means, atol=1e-12)
    np.testing.assert_allclose(uncertainty, covariances, atol=1e-10)


def smooth(size, nugget):
    places = np.random.default_rng(size).uniform(0, 20, size)
    return np.exp(-(np.subtract.outer(places, places) ** 2)) + nugget * np.eye(size)


@pytest.mark.parametrize(
    "matrices",
    [
        (autoregressive(260, 0.8), np.kron(np.eye(52), autoregressive(5, 0.5))),
        (operator_and_matrix("low rank", 260)[1], autoregressive(130, 0.6)),
        (smooth(512, 0.3) * 1e12, smooth(64, 0.3) * 1e-60),
    ],
    ids=["sparse", "low rank", "float32 steps"],
)
def test_fast_products_leave_no_pull_in_the_gaps(matrices):
    rng = np.random.default_rng(0)
    residuals = rng.normal(size=[len(matrix) for matrix in matrices])
    gaps = np.flatnonzero(rng.random(residuals.shape) < 0.2)
    rows, columns = map(np.linalg.inv, matrices)
    before = np.linalg.norm((rows @ residuals @ columns).take(gaps))
    solution = solve_gaps(residuals, gaps, [*map(Dense, matrices)], rtol=1e-11, max_iter=200)
    residuals.ravel()[gaps] = solution.value
    assert solution.converged
    assert np.linalg.norm((rows @ residuals @ columns).take(gaps)) < 1e-10 * before

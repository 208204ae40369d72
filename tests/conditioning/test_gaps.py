import numpy as np

from big_trcm.conditioning.gaps import solve_rows
from tests.samples import operator_and_matrix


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

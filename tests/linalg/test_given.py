import numpy as np
import pytest
import scipy.sparse

import big_trcm as bt
from big_trcm.linalg.given import as_covariance

INDEFINITE = np.array([[1.0, 2.0], [2.0, 1.0]])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.eye(3), "has size 3, but .* length 2"),
        (np.ones(2), "square matrix"),
        ("identity", "square matrix"),
        ([[1, 0.5], [0.1, 1]], "not symmetric"),
        ([[1, np.nan], [np.nan, 1]], "NaN or infinity"),
        (INDEFINITE, "not positive definite"),
        (np.ones((2, 2)), "not positive definite"),
        (np.diag([1, 0]), "not positive definite"),
        (bt.Diagonal(np.array([-1.0, -1.0])), "not positive definite"),
        (bt.SparsePrecision(scipy.sparse.csr_array(INDEFINITE)), "not positive definite"),
        (bt.SparsePrecision(scipy.sparse.csr_array(np.ones((2, 2)))), "not positive definite"),
        (bt.LowRankPlusDiagonal(np.ones((2, 1)), np.zeros(2)), "not positive definite"),
        (scipy.sparse.eye_array(20_000, k=1), "SparsePrecision"),
    ],
)
def test_what_is_no_covariance_is_refused(value, message):
    with pytest.raises(ValueError, match=message):
        as_covariance(value, 2, "row_covariance")


def test_a_diagonal_matrix_is_never_made_dense():
    operator = as_covariance(2 * scipy.sparse.eye_array(10**6), 10**6, "row_covariance")
    assert operator.log_determinant() == pytest.approx(10**6 * np.log(2))

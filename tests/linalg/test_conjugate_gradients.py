import numpy as np
import pytest

from big_trcm.linalg.conjugate_gradients import conjugate_gradients
from tests.samples import autoregressive

SCALES = np.geomspace(1, 100, 60)
MATRIX = autoregressive(60, 0.5) * np.outer(SCALES, SCALES)
RHS = np.random.default_rng(0).normal(size=60)


def solve(rhs=RHS, weights=1.0, matrix=MATRIX, **stopping):
    stopping = {"rtol": 1e-10, "max_iter": 5000} | stopping
    return conjugate_gradients(matrix.__matmul__, rhs, lambda r: r * weights, **stopping)


def test_matches_a_direct_solve_and_is_faster_preconditioned():
    plain, preconditioned = solve(), solve(weights=SCALES**-2)
    for solution in (plain, preconditioned):
        assert solution.converged
        np.testing.assert_allclose(solution.value, np.linalg.solve(MATRIX, RHS), atol=1e-8)
    assert preconditioned.n_iter < plain.n_iter / 3


def test_reports_the_residual_left_at_the_cap():
    solution = solve(max_iter=5)
    left = np.linalg.norm(RHS - MATRIX @ solution.value) / np.linalg.norm(RHS)
    assert (solution.converged, solution.n_iter) == (False, 5)
    assert solution.relative_residual == pytest.approx(left)


def test_a_tolerance_below_rounding_is_given_up_not_claimed():
    solution = solve(RHS.astype("f4"), matrix=autoregressive(60, 0.5).astype("f4"))
    assert not solution.converged
    assert solution.n_iter < 500


def test_zero_needs_no_iteration():
    solution = solve(np.zeros(60))
    assert (solution.converged, solution.n_iter, solution.value.any()) == (True, 0, False)


@pytest.mark.parametrize("error", [1e-8, 1e-3, 10.0])
def test_a_rough_product_saves_exact_ones_or_is_dropped(error):
    rng = np.random.default_rng(0)
    matrix, rhs = np.diag(np.linspace(1, 50, 200)), rng.normal(size=200)
    rough, calls = matrix + error * rng.normal(size=matrix.shape), []

    def exact(vector):
        calls.append(vector)
        return matrix @ vector

    solution = conjugate_gradients(
        exact, rhs, np.copy, rtol=1e-11, max_iter=400, rough=rough.__matmul__
    )
    assert solution.converged
    np.testing.assert_allclose(matrix @ solution.value, rhs, atol=1e-9)
    assert len(calls) < 8 or error > 1e-8

import functools
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from big_trcm.conditioning import gibbs
from big_trcm.conditioning.moments import MOST_EXACT, count_probes, draw_gaps, e_step, probe_gaps
from big_trcm.linalg.quadrature import combine_probes
from tests.samples import KINDS, dense_conditional_mean, hide, operator_and_matrix

CASES = [
    *((kinds, (9, 6)) for kinds in itertools.product(KINDS, KINDS)),
    (("dense", "low rank", "blocks"), (3, 4, 5)),
    (("diagonal", "identity", "dense"), (3, 4, 5)),
    (("dense", "cholesky"), (12, 11)),
]
FEW = [
    (("dense", "cholesky"), (4, 3)),
    (("low rank", "blocks"), (4, 5)),
    (("low rank", "precision", "dense"), (3, 3, 2)),
]


class Case:
    """A small problem, and its posterior from the whole Kronecker product."""

    def __init__(self, kinds, shape):
        self.factors, matrices = zip(*map(operator_and_matrix, kinds, shape), strict=True)
        x = hide(np.random.default_rng(0).normal(size=shape), 0.4)
        self.start, self.gaps = np.nan_to_num(x), np.flatnonzero(np.isnan(x))
        self.mean = dense_conditional_mean(x, matrices)
        self.precisions = [np.linalg.inv(matrix) for matrix in matrices]
        self.system = functools.reduce(np.kron, self.precisions)[np.ix_(self.gaps, self.gaps)]

    def correction(self, axis):
        lines = np.unravel_index(self.gaps, self.start.shape)
        weighted = np.linalg.inv(self.system)
        for other, (precision, at) in enumerate(zip(self.precisions, lines, strict=True)):
            weighted *= 1 if other == axis else precision[np.ix_(at, at)]
        member = np.eye(self.start.shape[axis])[lines[axis]]
        return member.T @ weighted @ member

    def scaled_log_determinant(self):
        return np.linalg.slogdet(self.system)[1] - np.log(self.system.diagonal()).sum()

    def check_draws(self, draws, tolerance):
        white = (draws - self.mean.take(self.gaps)) @ np.linalg.cholesky(self.system)
        assert_allclose(white.mean(axis=0), 0, atol=tolerance)
        assert_allclose(np.cov(white.T), np.eye(len(self.gaps)), atol=tolerance)


def probed(gaps, factors, seed=0, most_exact=MOST_EXACT):
    probes = probe_gaps(gaps, factors, gaps, seed, count_probes(len(gaps)), most_exact, 1000)
    return combine_probes(probes.value)


@pytest.mark.parametrize(("kinds", "shape"), CASES, ids=str)
def test_exact_moments_match_the_kronecker_formula(kinds, shape):
    case = Case(kinds, shape)
    for axis, precision in enumerate(case.precisions):
        found = e_step(case.start, case.gaps, case.factors, axis, rtol=1e-11).value
        assert found.exact
        assert_allclose(found.completed, case.mean, atol=1e-7)
        assert_allclose(found.correction, case.correction(axis), atol=1e-9)
        assert_allclose(np.trace(precision @ found.correction), len(case.gaps))
    estimate = probed(case.gaps, case.factors)
    assert_allclose(estimate.value, case.scaled_log_determinant(), atol=1e-9)
    assert estimate.standard_error < 1e-12


def test_no_gaps():
    case = Case(*FEW[0])
    assert not e_step(case.start, case.gaps[:0], case.factors, 0).value.correction.any()
    assert probed(case.gaps[:0], case.factors).value == 0


def test_the_limit_applies_to_each_independent_group():
    case = Case(("diagonal", "dense"), (30, 5))
    assert e_step(case.start, case.gaps, case.factors, 1, most_exact=5).value.exact
    mixed = e_step(case.start, case.gaps, case.factors, 1, most_exact=2, n_draws=6000).value
    assert not mixed.exact
    assert np.linalg.norm(mixed.correction - case.correction(1)) < 0.03 * np.linalg.norm(
        mixed.correction
    )


def test_estimated_log_determinant_is_unbiased_and_knows_its_error():
    case = Case(("dense", "cholesky"), (12, 8))
    found = [probed(case.gaps, case.factors, seed=s, most_exact=0) for s in range(20)]
    errors = np.array([each.value for each in found]) - case.scaled_log_determinant()
    stated = np.mean([each.standard_error for each in found])
    assert abs(errors.mean()) < 3 * stated / 20**0.5
    assert 0.6 < errors.std() / stated < 1.5


@pytest.mark.parametrize(("kinds", "shape"), FEW, ids=str)
def test_joint_draws_follow_the_posterior(kinds, shape):
    case = Case(kinds, shape)
    draws = draw_gaps(case.start, case.gaps, case.factors, np.random.default_rng(0), 20_000)
    case.check_draws(draws.value, 0.04)


class Scripted:
    """Stands in for a generator, and deals out the given numbers."""

    def __init__(self, numbers):
        self.numbers = iter(numbers)

    def standard_normal(self, count):
        return np.fromiter(self.numbers, float, count)


@pytest.mark.parametrize(("kinds", "shape"), FEW, ids=str)
def test_a_gibbs_sweep_contracts_to_the_posterior_and_keeps_it(kinds, shape):
    case = Case(kinds, shape)
    count, mean = len(case.gaps), case.mean.take(case.gaps)

    def step(inputs):
        state = case.mean.copy()
        state.ravel()[case.gaps] += inputs[:count]
        return gibbs.gibbs_sweep(state, case.gaps, case.factors, Scripted(inputs[count:])) - mean

    # A sweep is linear in the state and the noise, so its law can be found exactly.
    basis = np.eye(count * (1 + len(shape)))
    carried, noise = np.split(np.array([step(inputs) for inputs in basis]), [count])
    posterior = np.linalg.inv(case.system)
    assert_allclose(step(0 * basis[0]), 0, atol=1e-10)
    assert_allclose(carried.T @ posterior @ carried + noise.T @ noise, posterior, atol=1e-9)
    assert abs(np.linalg.eigvals(carried)).max() < 0.999


def test_long_lines_are_drawn_in_runs():
    case = Case(("diagonal", "low rank"), (2, 400))
    state = case.start.copy()
    for _ in range(30):
        silent = Scripted(itertools.repeat(0.0))
        state.ravel()[case.gaps] = gibbs.gibbs_sweep(state, case.gaps, case.factors, silent)
    assert_allclose(state, case.mean, atol=1e-8)

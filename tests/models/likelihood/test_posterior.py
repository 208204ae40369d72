import numpy as np
import pytest
import scipy.signal
import scipy.stats
from numpy.testing import assert_allclose
from scipy.special import multigammaln, softmax

from big_trcm.engine.passes import Engine
from big_trcm.models.likelihood.means import MainEffects
from big_trcm.models.likelihood.posterior import diagnose, sample_posterior
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.structures import Structure
from big_trcm.models.likelihood.wishart import Prior, draw_factor
from tests.samples import autoregressive, dense_conditional_mean, hide, rmse


def run(x, names, axes=(), **options):
    problem, structures = Problem.in_memory(x), [*map(Structure, names)]
    options = {"burn_in": 50, "seed": 0} | options
    return sample_posterior(Engine(), problem, structures, MainEffects(axes), **options)


@pytest.mark.parametrize("name", ["full", "diagonal"])
def test_one_axis_has_its_closed_form(name):
    x = np.random.default_rng(0).normal(size=(9, 3)) @ np.triu(np.ones((3, 3)))
    found = run(x, ["identity", name], (1,), n_draws=2000, n_kept=2000, prior=Prior(2.0, 0.5))
    centered = x - x.mean(axis=0)
    expected = (centered.T @ centered + np.eye(3)) / (2 + 9 - 1)
    expected *= np.eye(3) if name == "diagonal" else 1
    assert_allclose(found.parameters.factors[1].to_dense(), expected, rtol=0.05, atol=0.02)
    means = np.array([sum(draw.mean).ravel() for draw in found.draws])
    assert_allclose(means.mean(axis=0), x.mean(axis=0), atol=0.04)
    assert_allclose(np.cov(means.T), expected / 9, rtol=0.12, atol=0.02)


def test_two_axes_with_gaps_match_importance_sampling():
    x = np.array([[1.5, 1.1], [np.nan, -0.9], [-1.2, -1.8]])
    rng, seen, count = np.random.default_rng(0), ~np.isnan(x).ravel(), 40_000
    rows, columns = (
        scipy.stats.invwishart(size + 5, 4 * np.eye(size)).rvs(count, rng) for size in x.shape
    )
    joint = np.einsum("nij,nkl->nikjl", rows, columns).reshape(count, 6, 6)
    wide = joint + 1e4  # The flat prior of the constant.
    inner, cross = wide[:, seen][:, :, seen], wide[:, 2, seen]
    precision, values = np.linalg.inv(inner), x.ravel()[seen]
    weights = softmax(-(np.linalg.slogdet(inner)[1] + precision @ values @ values) / 2)
    fills = np.vecdot(cross, precision @ values)
    variances = wide[:, 2, 2] - np.einsum("ni,nij,nj->n", cross, precision, cross)

    found = run(x, ["full", "full"], n_draws=2500, n_kept=2500, prior=Prior(4.0))
    drawn = [d.variance * np.kron(*(f.to_dense() for f in d.factors)) for d in found.draws]
    # Precisions have lighter tails than covariances, so their averages settle sooner.
    expected = np.tensordot(weights, np.linalg.inv(joint), 1)
    assert_allclose(np.linalg.inv(drawn).mean(axis=0), expected, rtol=0.08, atol=0.12)
    assert found.fills[0] == pytest.approx(weights @ fills, abs=0.08)
    spread = np.sqrt(weights @ (variances + fills**2) - (weights @ fills) ** 2)
    assert found.std[0] == pytest.approx(spread, rel=0.06)


def test_a_learned_prior_has_the_posterior_of_its_hyperprior():
    rng, size, n_samples = np.random.default_rng(0), 4, 6
    samples = np.linalg.cholesky(autoregressive(size, 0.7)) @ rng.normal(size=(size, n_samples))
    points = rng.normal([3, 0, 0], [2, 4, 1], (40_000, 3))
    freedom, correlations = size + 1 + np.exp(points[:, 0]), np.tanh(points[:, 2])
    ridges = freedom * np.exp(points[:, 1]) / (1 - correlations**2)
    scales = ridges[:, None, None] * autoregressive(size, correlations[:, None, None])
    weights = softmax(
        multigammaln((freedom + n_samples) / 2, size)
        - multigammaln(freedom / 2, size)
        + freedom / 2 * np.linalg.slogdet(scales)[1]
        - (freedom + n_samples) / 2 * np.linalg.slogdet(scales + samples @ samples.T)[1]
    )
    prior, chain = Prior(learned=True), []
    for _ in range(2000):
        _, prior = draw_factor(Structure("full"), samples, prior, rng)
        chain.append([np.log(prior.strength), prior.correlation])
    assert np.mean(chain, axis=0)[0] == pytest.approx(weights @ points[:, 0], abs=0.2)
    assert np.mean(chain, axis=0)[1] == pytest.approx(weights @ correlations, abs=0.06)


def test_a_single_matrix_is_filled_nearly_as_well_as_with_known_covariances():
    matrices = [autoregressive(30, 0.8), autoregressive(24, 0.6)]
    left, right = map(np.linalg.cholesky, matrices)
    truth = left @ np.random.default_rng(0).normal(size=(30, 24)) @ right.T
    x = hide(truth, 0.25)
    found = run(x, ["full", "full"], (0, 1), n_draws=200, n_kept=3)
    errors = found.fills - truth.take(found.gaps)
    assert np.sqrt(np.mean(errors**2)) < 1.15 * rmse(dense_conditional_mean(x, matrices), truth, x)
    assert 0.83 < np.mean(np.abs(errors) < 1.645 * found.std) < 0.96
    assert len(found.draws) == 3


def test_the_diagnostics_see_drift_and_memory():
    noise = np.random.default_rng(0).normal(size=(4000, 1))
    r_hat, effective = diagnose(scipy.signal.lfilter([1], [1, -0.8], noise, axis=0))
    assert r_hat < 1.01
    assert effective == pytest.approx(4000 * 0.2 / 1.8, rel=0.25)
    assert diagnose(noise + np.linspace(0, 3, 4000)[:, None])[0] > 1.2

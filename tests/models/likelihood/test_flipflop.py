import functools

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from big_trcm.data.survey import survey
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.models.likelihood.flipflop import flipflop
from big_trcm.models.likelihood.means import MainEffects
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.structures import Structure
from tests.samples import autoregressive, hide


def draw(shape, correlation=0.6):
    x = np.random.default_rng(0).normal(size=shape)
    for axis, size in enumerate(shape):
        root = np.linalg.cholesky(autoregressive(size, correlation))
        x = np.moveaxis(np.tensordot(root, x, (1, axis)), 0, axis)
    return x


def fit(x, names, penalty=0.0, axes=(), weighted=True, **options):
    structures = [Structure(name, penalty) for name in names]
    options = {"rtol": 1e-8, "max_iter": 2000, "seed": 0} | options
    return flipflop(
        Engine(), Problem.in_memory(x), structures, MainEffects(axes, weighted), **options
    )


def product(found):
    return functools.reduce(np.kron, [factor.to_dense() for factor in found.factors])


def test_without_penalties_every_axis_ends_up_white():
    x = draw((5, 4, 6, 3))
    found = fit(x, ["full"] * 4)
    roots = [np.linalg.inv(np.linalg.cholesky(each.to_dense())) for each in found.factors]
    white = np.einsum("abcd,ia,jb,kc,ld->ijkl", x - sum(found.mean), *roots, optimize=True)
    for axis, size in enumerate(x.shape):
        lines = np.moveaxis(white, axis, 0).reshape(size, -1)
        assert_allclose(lines @ lines.T / lines.shape[1], np.eye(size), atol=1e-6)


@pytest.mark.parametrize("axes", [(), (1,), (0, 1, 2)])
def test_the_mean_is_that_of_generalized_least_squares(axes):
    x = draw((6, 5, 4)) + 3
    found = fit(x, ["l2", "l1", "autoregressive"], 0.5, axes)
    places = np.indices(x.shape).reshape(3, -1)
    design = np.column_stack([np.ones(x.size), *(np.eye(x.shape[k])[places[k]] for k in axes)])
    pull = np.linalg.solve(product(found), (x - sum(found.mean)).ravel())
    assert_allclose(design.T @ pull, 0, atol=1e-5)


@pytest.mark.parametrize("names", [("l1", "l1"), ("l1", "l2"), ("l2", "l1"), ("l2", "l2")])
def test_penalized_fits_meet_their_optimality_conditions(names):
    x, penalty = draw((14, 9)), 0.8
    found = fit(x, names, penalty, (0, 1), weighted=False)
    assert found.shortfall is None
    residuals = x - sum(found.mean)
    covariances = [factor.to_dense() for factor in found.factors]
    for axis, lines in enumerate([residuals, residuals.T]):
        gram = lines @ np.linalg.solve(covariances[1 - axis], lines.T)
        slope = (lines.shape[1] * covariances[axis] - gram) / 2
        precision = found.factors[axis].solve(np.eye(len(lines)))
        if names[axis] == "l2":
            assert_allclose(slope, 2 * penalty * precision, atol=1e-5)
        else:
            edges = precision != 0
            assert not edges.all()
            assert_allclose(slope[edges], penalty * np.sign(precision[edges]), atol=1e-5)
            assert np.abs(slope).max() <= penalty + 1e-5


@pytest.mark.parametrize(
    "names",
    [
        ("l2", "l2"),
        ("l1", "l1"),
        ("l1", "l2"),
        ("identity", "l1"),
        ("l2", "identity"),
        ("diagonal", "l2"),
    ],
)
def test_exact_ecm_never_lowers_the_observed_likelihood(names):
    x, penalty = hide(draw((12, 7)), 0.3), 0.6
    seen, structures = ~np.isnan(x), [Structure(name, penalty) for name in names]
    axes = tuple(axis for axis in (0, 1) if names[axis] != "identity")
    found, objective = None, []
    for _ in range(12):
        found = fit(x, names, penalty, axes, max_iter=1, start=found)
        assert found.exact_gaps
        covariance = product(found)[np.ix_(seen.ravel(), seen.ravel())]
        density = scipy.stats.multivariate_normal(cov=covariance).logpdf(
            (x - sum(found.mean))[seen]
        )
        costs = [
            penalty * (np.abs(np.linalg.inv(factor.to_dense())) ** int(each.name[1])).sum()
            for each, factor in zip(structures, found.factors, strict=True)
            if each.name in ("l1", "l2")
        ]
        objective.append(density - sum(costs))
    assert np.diff(objective).min() > -1e-8
    assert objective[-1] > objective[0] + 0.1


@pytest.mark.parametrize(
    "names",
    [("full", "full", "full"), ("autoregressive", "diagonal", "l1"), ("l2", "factor", "l2")],
)
def test_blocks_give_the_fit_of_the_whole_array(names, scheduler):
    x = 5 + 3 * draw((40, 12, 10))
    structures = [Structure(name, 2.0, rank=2 if name == "factor" else None) for name in names]
    engine = Engine(memory="300kB")
    blocks = row_blocks(engine, x, Layout(x.shape, (0,), (1, 2)), x.dtype)
    problem = Problem.of(engine, blocks, x.shape, survey(engine, blocks))
    assert len(problem.blocks.rows) > 1
    whole = Problem.in_memory((x - problem.origin) / problem.unit)
    options = {"rtol": 1e-9, "max_iter": 2, "seed": 0}
    found = flipflop(engine, problem, structures, MainEffects((0, 2)), **options)
    expected = flipflop(Engine(), whole, structures, MainEffects((0, 2)), **options)
    assert_allclose(sum(found.mean), sum(expected.mean), atol=1e-7)
    for mine, theirs in zip(found.factors, expected.factors, strict=True):
        assert_allclose(mine.to_dense(), theirs.to_dense(), rtol=1e-6, atol=1e-8)

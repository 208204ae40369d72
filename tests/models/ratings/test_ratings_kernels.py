"""The compiled E step against the same updates in dense numpy, and the bound that they raise."""

import numpy as np
import pytest
import scipy.sparse

from big_trcm.models.ratings import priors
from big_trcm.models.ratings.iteration import Step, solve
from big_trcm.models.ratings.kernels import PSEUDO_COUNT, add_sums, moments_width, sums_width
from big_trcm.models.ratings.priors import Prior


def packed(means, covariances, precisions):
    vectors = np.column_stack([np.ones(len(means)), means])
    second = vectors[:, :, None] * vectors[:, None]
    second[:, 1:, 1:] += covariances
    rows, columns = np.triu_indices(vectors.shape[1])
    moments = np.zeros((len(means), moments_width(vectors.shape[1])), np.float32)
    moments[:, : len(rows)] = second[:, rows, columns] * precisions[:, None]
    return moments


def unpacked(moments, means, precisions):
    rows, columns = np.triu_indices(means.shape[1] + 1)
    second = np.zeros((len(means), means.shape[1] + 1, means.shape[1] + 1))
    second[:, rows, columns] = second[:, columns, rows] = moments[:, : len(rows)]
    return second[:, 1:, 1:] / precisions[:, None, None] - means[:, :, None] * means[:, None]


def compiled_step(y, partner_moments, precisions, features, step):
    rated = ~np.isnan(y)
    matrix, size = scipy.sparse.csr_array(rated), len(step.partner) + 1
    sums = np.zeros((len(y), sums_width(size)), np.float32)
    add_sums(matrix.indptr, matrix.indices, y[rated].astype("f4"), partner_moments, size, sums)
    counts = rated.sum(axis=1).astype("f4")
    return solve(sums, counts, precisions.astype("f4"), features.astype("f4"), step)


def squared_errors(y, first, second):
    """E[(y − a − b − u·v)²] for every pair, and 0 where there is no rating."""
    (m, c), (n, d) = first, second
    x, z = (np.column_stack([np.ones(len(each)), each[:, 1:]]) for each in (n, m))
    squares = (y - m[:, :1] - n[:, 0] - m[:, 1:] @ n[:, 1:].T) ** 2
    squares += np.einsum("iab,ja,jb->ij", c, x, x) + np.einsum("jab,ia,ib->ij", d, z, z)
    return np.nan_to_num(squares + np.einsum("iab,jab->ij", c[:, 1:, 1:], d[:, 1:, 1:]))


def sample(rng, shape, rank):
    y = rng.normal(size=(shape[0], 2)) @ rng.normal(size=(2, shape[1])) + rng.normal(size=shape)
    y[rng.random(shape) > np.linspace(0, 1, shape[0])[:, None]] = np.nan
    roots = 0.2 * rng.normal(size=(shape[1], rank + 1, rank + 1))
    return y, (rng.normal(size=(shape[1], rank + 1)), roots @ roots.transpose(0, 2, 1))


@pytest.mark.parametrize("rank", [1, 6, 13])
def test_a_step_matches_the_dense_formulas(rank):
    rng = np.random.default_rng(rank)
    y, (n, d) = sample(rng, (70, 75), rank)
    own, other = rng.uniform(0.5, 2, 70), rng.uniform(0.5, 2, 75)
    features, weights = rng.normal(size=(70, 3)), rng.normal(size=(3, rank + 1))
    prior, partner = np.eye(rank + 1) + 0.3, np.eye(rank + 1) + 0.1
    step = Step(Prior(weights, prior, 0 * weights), 0.7, partner)
    solved, moments = compiled_step(y, packed(n, d, other), own, features, step)

    w = ~np.isnan(y) * np.outer(own, other) / 0.7
    x = np.column_stack([np.ones(75), n[:, 1:]])
    unsure = d.copy()
    unsure[:, 0] = 0
    with_bias = unsure[:, :, 0].copy()
    unsure[:, :, 0] = 0
    c = np.linalg.inv(
        np.linalg.inv(prior) + np.tensordot(w, x[:, :, None] * x[:, None] + unsure, 1)
    )
    pulls = (w * np.nan_to_num(y - n[:, 0])) @ x - w @ with_bias
    m = np.einsum("iab,ib->ia", c, pulls + features @ weights @ np.linalg.inv(prior))
    misfits = squared_errors(y, (m, c), (n, d)) @ other
    precisions = (PSEUDO_COUNT + (w > 0).sum(axis=1)) / (PSEUDO_COUNT + misfits / 0.7)

    close = {"rtol": 1e-3, "atol": 1e-3}
    np.testing.assert_allclose(solved.means, m, **close)
    np.testing.assert_allclose(solved.precisions, precisions, **close)
    np.testing.assert_allclose(solved.spreads, np.tensordot(c, partner), **close)
    np.testing.assert_allclose(solved.misfit, precisions @ misfits, **close)
    np.testing.assert_allclose(solved.totals.covariances, c.sum(axis=0), **close)
    np.testing.assert_allclose(moments, packed(m, c, precisions), **close)


def test_without_momentum_or_footprints_every_step_raises_the_bound(monkeypatch):
    monkeypatch.setattr(priors, "MOMENTUM", 0.0)
    rng = np.random.default_rng(0)
    y, start = sample(rng, (60, 30), 3)
    features = [np.column_stack([np.ones(n), rng.normal(size=n)]) for n in y.shape]
    lines, precisions, noise = [None, start], [np.ones(n) for n in y.shape], 1.0
    beliefs, penalties = [Prior.centered(2, [1.0] * 4)] * 2, [None, None]
    moments, bounds = packed(*start, precisions[1]), []

    def twice_the_bound():
        w = np.outer(*precisions) / noise
        total = np.log(w)[~np.isnan(y)].sum() - (w * squared_errors(y, *lines)).sum()
        for (m, c), prior, f, tau, ridge in zip(
            lines, beliefs, features, precisions, penalties, strict=True
        ):
            offsets = m - f @ prior.weights
            scatter = offsets.T @ offsets + c.sum(axis=0) + prior.weights.T * ridge @ prior.weights
            total -= np.trace(np.linalg.solve(prior.covariance, scatter))
            total += (np.linalg.slogdet(c)[1] - np.linalg.slogdet(prior.covariance)[1]).sum()
            total += PSEUDO_COUNT * (np.log(tau) - tau).sum()
        return total

    for half in range(24):
        side = half % 2
        step = Step(beliefs[side], noise, np.eye(4))
        solved, moments = compiled_step(
            y.T if side else y, moments, precisions[side], features[side], step
        )
        lines[side] = solved.means, unpacked(moments, solved.means, solved.precisions)
        precisions[side], penalties[side] = solved.precisions, solved.totals.penalties
        beliefs[side] = beliefs[side].updated(solved.totals)
        noise = solved.misfit / np.isfinite(y).sum() if side else noise
        bounds += [twice_the_bound()] if half else []
    assert (np.diff(bounds) > 0).all()

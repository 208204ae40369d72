"""Seeded regression problems, and the defining equations worked out from the textbook formulas."""

import numpy as np
from scipy.special import expit

MODELS = [
    ("gaussian", "identity"),
    ("binomial", "logit"),
    ("poisson", "log"),
    ("gamma", "inverse"),
    ("gamma", "log"),
]


def simulate(family, n, p, seed=0, x=None):
    rng = np.random.default_rng(seed)
    if x is None:
        x = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1)) + rng.normal(size=p) / 2
    eta = (x[:, :3] - x[:, :3].mean(axis=0)) @ [0.9, -0.7, 0.5]
    draws = {
        "gaussian": eta + rng.normal(size=n),
        "binomial": rng.random(n) < expit(eta),
        "poisson": rng.poisson(np.exp(1 + eta / 2)),
        "gamma": rng.gamma(4, np.exp(eta / 3)),
    }
    return x, draws[family].astype(float)


def rao_scores(x, y, eta, family, link):
    """Those of the intercept and then of each predictor."""
    inverse = {"identity": np.asarray, "logit": expit, "log": np.exp, "inverse": np.reciprocal}
    mean = inverse[link](eta)
    spread = mean * expit(-eta) if link == "logit" else None
    slope = {"identity": 1 + 0 * mean, "logit": spread, "log": mean, "inverse": -(mean**2)}[link]
    variance = {"gaussian": 1, "binomial": spread, "poisson": mean, "gamma": mean**2}[family]
    ratio = 1 if (family, link) in MODELS[:3] else slope / variance
    x = np.column_stack([np.ones(len(x)), x])
    information = (slope * ratio) @ x**2
    return ((y - mean) * ratio) @ x / np.sqrt(np.where(information > 0, information, 1))


def assert_on_path(path, x, y, gamma, intercept, coef, center=False, tolerance=1e-7):
    scored = x - x.mean(axis=0) if center else x
    first, *scores = rao_scores(scored, y, intercept + x @ coef, path.family, path.link)
    scores, active, atol = np.array(scores), coef != 0, tolerance * path.gamma[0]
    assert abs(first) <= atol
    assert np.abs(scores).max() <= gamma + atol
    signs = np.sign(coef if path.method.endswith("lasso") else scores)
    np.testing.assert_allclose(scores[active], gamma * signs[active], rtol=0, atol=atol)


def assert_defining_equations(path, x, y, **options):
    """At every knot, and halfway between each two."""
    assert (np.diff(path.gamma) < 0).all()
    for knot in zip(path.gamma, path.intercept, path.coef.toarray(), strict=True):
        assert_on_path(path, x, y, *knot, **options)
    for gamma in (path.gamma[1:] + path.gamma[:-1]) / 2:
        fit = path.intercept_at(gamma), path.coefficients(gamma).to_numpy()
        assert_on_path(path, x, y, gamma, *fit, **options)


def assert_same_path(path, other, rtol=1e-8):
    np.testing.assert_allclose(path.gamma, other.gamma, rtol=rtol)
    expected = other.coef.toarray()
    np.testing.assert_allclose(path.coef.toarray(), expected, atol=rtol * np.abs(expected).max())

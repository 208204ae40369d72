"""The rows of `doors.py` for gap filling, the models and the tests."""

import itertools
from functools import partial

import ace
import array_normal
import imputers
import matrices
import numpy as np
import pandas as pd
import scipy.stats
import xarray as xr
from doors_problems import MEMORY, XARRAY, Door, Peer, Problem, Setup, Timed, of_array, single
from fields import Field
from row_tests_designs import r_peers
from sweeps import sweeps

import big_trcm as bt
from big_trcm.conditioning.likelihood import log_likelihood


def _field(shape: tuple[int, int]) -> np.ndarray:
    return Field(*shape, knots=12, block_rows=shape[0]).block(0)[0].astype(float)


def impute(setup: Setup) -> Problem:
    shape, chunking = setup.pick(
        ((60, 12), "rows"), ((1200, 50), "tiles"), ((9000, 100), "columns")
    )
    truth = _field(shape)
    x = matrices.hide(truth, 0.25)
    return Problem(
        "impute",
        **of_array(setup, x, chunking),
        answer=np.asarray,
        error=lambda filled: matrices.rmse(filled, truth, x),
        peers=[
            single("KNNImputer", imputers.knn, x, 4, "distance"),
            single("IterativeImputer", partial(imputers.iterative, max_iter=2), x),
        ],
    )


def fit_trcm(setup: Setup) -> Problem:
    shape = setup.pick((12, 40), (40, 1000), (80, 6000))
    return Problem("fit_trcm", **of_array(setup, _field(shape[::-1]).T.copy(), "rows"))


def conditional_mean(setup: Setup) -> Problem:
    size, chunking = setup.pick((12, "rows"), (80, "rows"), (700, "tiles"))
    known = ace.Problem("autoregressive", size, 0.3)

    def swept() -> Peer:
        """It is not charged for finding out how many sweeps are enough."""
        states = sweeps(known.x, *known.covariances)
        count = next(n for n, state in enumerate(states) if known.residual(state) <= ace.RTOL)
        yield (
            f"{count + 1} compiled sweeps",
            lambda: next(itertools.islice(sweeps(known.x, *known.covariances), count, None)),
        )

    return Problem(
        "conditional_mean",
        **of_array(setup, known.x, chunking),
        arguments=tuple(known.covariances),
        answer=lambda result: np.asarray(result.filled),
        error=known.residual,
        tolerance=ace.RTOL,
        peers=[swept()],
    )


def fit_array_normal(setup: Setup) -> Problem:
    shape, chunking = setup.pick(
        ((6, 5, 4, 3), "rows"), ((24, 20, 8, 12), "columns"), ((80, 60, 40, 30), "shards")
    )
    y = 3 + np.array([*array_normal.slices(shape, "f8")])

    def parameters(model: object) -> tuple[object, list[np.ndarray]]:
        first, *others = (covariance.to_dense() for covariance in model.covariances)
        return np.asarray(model.mean), [model.variance * first, *others]

    return Problem(
        "fit_array_normal",
        **of_array(setup, y, chunking),
        answer=parameters,
        error=lambda found: -log_likelihood(y, found[1], mean=found[0]) / y.size,
        peers=[single("numpy flip-flop", array_normal.numpy_flipflop, y, 1e-4)],
        operations=2 * y.size * sum(shape),
    )


def _study(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows with three latent variables, the columns' groups, and the tenth of rows that differ."""
    rng = np.random.default_rng(3)
    groups, changed = np.arange(shape[1]) % 2, rng.random(shape[0]) < 0.1
    latent = rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1]))
    effects = changed * rng.choice([-1, 1], shape[0]) * 6 / np.sqrt(shape[1])
    return rng.normal(size=shape) + 0.7 * latent + np.outer(effects, groups), groups, changed


def row_tests(setup: Setup) -> Problem:
    shape, chunking = setup.pick(
        ((200, 12), "rows"), ((2500, 24), "rows"), ((20_000, 50), "columns")
    )
    x, groups, changed = _study(shape)

    def t_test() -> np.ndarray:
        return scipy.stats.ttest_ind(x[:, groups == 0], x[:, groups == 1], axis=1).pvalue

    def in_r() -> Peer:
        with r_peers() as limma:
            yield "sva + limma", lambda: Timed(*limma(x, groups, True))

    return Problem(
        "row_tests",
        **of_array(setup, x, chunking),
        arguments=(groups,),
        answer=lambda tests: tests.p_value.to_numpy(),
        # The share of false discoveries in a list as long as the true one.
        error=lambda p: 1 - changed[np.argsort(p)[: changed.sum()]].mean(),
        peers=[single("t test", t_test), *([in_r()] if "sva" in setup.rscripts else [])],
    )


def null_check(setup: Setup) -> Problem:
    x, groups, _ = _study(setup.pick((100, 12), (1000, 20), (8000, 40)))
    options = {"groups": groups, "n_relabellings": setup.pick(2, 10, 10)}
    return Problem("null_check", **of_array(setup, x, "tiles"), options=options)


def decorrelate(setup: Setup) -> Problem:
    x, groups, _ = _study(setup.pick((20, 8), (150, 20), (600, 40)))
    doors = of_array(setup, x, "columns")
    return Problem("decorrelate", **doors, arguments=(groups,), answer=np.asarray)


def identity_test(setup: Setup) -> Problem:
    x = _study(setup.pick((30, 8), (300, 30), (20_000, 100)))[0]
    options = {"side": "columns", "n_simulations": setup.pick(19, 199, 199)}
    return Problem("identity_test", **of_array(setup, x, "shards"), options=options)


def q_values(setup: Setup) -> Problem:
    p = np.random.default_rng(3).random(setup.pick(100, 10_000, 3_000_000)) ** 2
    exact = scipy.stats.false_discovery_control(p)
    return Problem(
        "q_values",
        f"{len(p):,}",
        {MEMORY: Door(p, p.max), XARRAY: Door(xr.DataArray(p), p.max)},
        error=lambda q: np.abs(np.asarray(q) - exact).max(),
        tolerance=1e-12,
        peers=[single("SciPy", scipy.stats.false_discovery_control, p)],
    )


def eta(setup: Setup) -> Problem:
    size = setup.pick(8, 40, 1500)
    covariance = array_normal.autoregressive(size, 0.9)
    doors = {MEMORY: Door(covariance, covariance.max)}
    return Problem("eta", f"{size:,} × {size:,}", doors, (np.arange(size) % 2,))


def event_design(setup: Setup) -> Problem:
    n_volumes, n_kinds = setup.pick((40, 2), (200, 4), (2400, 12))
    rng, seconds = np.random.default_rng(3), 2.0 * np.arange(n_volumes)
    onsets = np.sort(rng.uniform(0, seconds[-1], n_volumes // 4))
    kinds = [f"kind_{number % n_kinds:02}" for number in range(len(onsets))]
    events = pd.DataFrame({"onset": onsets, "duration": 3.0, "trial_type": kinds})
    along = {"run": ("time", np.ones(n_volumes, int)), "seconds": ("time", seconds)}
    like = xr.DataArray(np.zeros((2, n_volumes)), along, ("voxel", "time"))

    def by_nilearn() -> Peer:
        from nilearn.glm.first_level import make_first_level_design_matrix

        yield "nilearn", partial(make_first_level_design_matrix, seconds, events, "spm", None)

    title = f"{len(events):,} events, {n_volumes:,} volumes"
    doors = {XARRAY: Door(like)}
    return Problem("event_design", title, doors, (events,), keyword="like", peers=[by_nilearn()])


def plan(setup: Setup) -> Problem:
    """It reads only metadata."""
    x = _field(setup.pick((60, 12), (1200, 50), (9000, 100)))
    return Problem("plan", **of_array(setup, x, "tiles"), arguments=(bt.impute,), keyword="x")


JOBS = [
    impute,
    fit_trcm,
    conditional_mean,
    fit_array_normal,
    row_tests,
    null_check,
    decorrelate,
    identity_test,
    q_values,
    eta,
    event_design,
    plan,
]

"""Small jobs that take every route that keeps a state, and ways to cut them short."""

import dataclasses
import functools
import itertools
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import scipy.sparse

import big_trcm as bt
from big_trcm.engine import checkpoint
from big_trcm.engine.passes import Engine
from big_trcm.models import fitting
from big_trcm.storage.checkpoints import Folder
from tests.samples import autoregressive, hide, low_rank, smooth_field


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def ratings():
    rng = np.random.default_rng(0)
    rows, columns = np.nonzero(rng.random((150, 40)) < 0.3)
    table = pd.DataFrame({"r": rows, "c": columns, "v": low_rank(150, 40)[rows, columns]})
    return bt.read_ratings(table, row="r", column="c", value="v")


def chain_covariance(size):
    return bt.SparsePrecision(
        scipy.sparse.diags_array([-0.4, 1, -0.4], offsets=[-1, 0, 1], shape=(size, size)).tocsr()
    )


def in_small_patches(x, **options):
    with mock.patch.object(fitting, "patch_shape", return_value=(32, x.shape[1])):
        return bt.impute(x, **options)


def _jobs():
    gappy, tensor = hide(low_rank(60, 8)), low_rank(120, 10, noise=1).reshape(12, 10, 10)
    field, lines = hide(smooth_field(8, 12).reshape(64, 12)), low_rank(300, 12, noise=2)
    tall, columns, job = hide(low_rank(600, 6)), autoregressive(6, 0.5), functools.partial
    small = {"memory": "300kB"}
    neighbors = {"rows": "neighbors", "n_neighbors": 6, "ridge": 0.1, "penalty": 0.1}
    return {
        "impute": job(bt.impute, gappy, rows="diagonal", columns="l2", penalty=1.0, std=True),
        "impute by patches": job(in_small_patches, field, columns="l2", std=True, **neighbors),
        "impute in time": job(bt.impute, field, rows="identity", columns="autoregressive"),
        "marginal_em": job(bt.impute, gappy, method="marginal_em", penalty=1.0),
        "one_step": job(
            bt.impute, gappy[:40], method="one_step", penalty=1.0, max_iter=5, std=True
        ),
        "ecm": job(bt.impute, gappy[:30], method="ecm", penalty=1.0),
        "gibbs": job(bt.impute, gappy, method="gibbs", rows="identity", max_iter=8, draws=2),
        "l1": job(bt.fit_trcm, low_rank(20, 8), "l1", "l1", 2.0),
        "ratings": lambda **more: bt.fit_trcm(ratings(), rank=3, **more),
        "array normal": job(bt.fit_array_normal, hide(noise(30, 4, 3), 0.1), replicates=0),
        "sampled array normal": job(
            bt.fit_array_normal, noise(30, 4, 3), replicates=0, method="gibbs", n_draws=8, burn_in=3
        ),
        "svd": job(bt.svd, noise(500, 400), 3, memory="2MB"),
        "svd of a share": job(bt.svd, scipy.sparse.csr_array(low_rank(150, 120, 20)), 0.9),
        "svd with gaps": job(bt.svd, gappy, 0.9, center="columns"),
        "cur": job(bt.cur, noise(500, 400), 3, 3, memory="4MB"),
        "tucker": job(bt.tucker, tensor, 3, rtol=1e-6),
        "tucker by HOOI": job(bt.tucker, noise(60, 40, 3), (2, 2, 2), rtol=1e-5),
        "tucker to an error": job(bt.tucker, low_rank(80, 70, 12), max_error=0.2),
        "tucker with gaps": job(bt.tucker, hide(tensor), 2, rtol=1e-3),
        "fraa": job(bt.fraa, gappy),
        "ifraa": job(bt.ifraa, tall, 2, n_clusters=2, rtol=1e-3),
        "conditional_mean": job(
            bt.conditional_mean, tall, chain_covariance(600), columns, rtol=1e-2, memory="200kB"
        ),
        "conditional draws": job(
            bt.conditional_mean, tall, bt.Identity(600), columns, draws=2, memory="60kB"
        ),
        "sparse_covariance": job(bt.sparse_covariance, lines, 0.85, correlation=True, **small),
        "top_k": job(bt.sparse_covariance, lines, top_k=1, **small),
        "graphical_lasso": job(
            bt.graphical_lasso,
            data=lines,
            alpha=[0.9, 0.85],
            correlation=True,
            max_exact=8,
            **small,
        ),
    }


JOBS = _jobs()


def contents(value, path=""):
    """Every number of a result by its path, but for the count of passes."""
    if dataclasses.is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif isinstance(value, tuple | list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: np.asarray(value.toarray() if scipy.sparse.issparse(value) else value)}
    found = [contents(part, f"{path}.{key}") for key, part in value.items() if key != "n_passes"]
    return {key: part for each in found for key, part in each.items()}


def assert_same(result, expected):
    """Bit for bit."""
    np.testing.assert_equal(contents(result), contents(expected))


@contextmanager
def counting_passes():
    """Those of every engine, also on a sample."""
    with mock.patch.object(Engine, "_run", autospec=True, side_effect=Engine._run) as spy:
        yield spy


@contextmanager
def interrupted(n_states, when="after"):
    """Keep every state, and press Ctrl-C ``after`` the nth, ``within`` it, or in the next pass."""
    write, run, count = Folder.write, Engine._run, itertools.count(1)
    reached = False

    def counted_write(folder, name, *content):
        nonlocal reached
        write(folder, name, *content)
        reached = reached or (name[0].isdigit() and "." not in name and next(count) == n_states)
        if reached and when == "within":
            file = Path(folder.location, f"{name}.big_trcm")
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        if reached and when != "in the next pass":
            raise KeyboardInterrupt

    def checked_run(engine, *arguments, **options):
        if reached:
            raise KeyboardInterrupt
        return run(engine, *arguments, **options)

    with (
        mock.patch.object(checkpoint, "_WORK_PER_WRITE", 0),
        mock.patch.object(Folder, "write", counted_write),
        mock.patch.object(Engine, "_run", checked_run),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "In the checkpoint")
        yield


def in_scratch():
    """Leave no room in memory, as if the data were large."""
    return mock.patch.object(Engine, "fits", return_value=False)


def cut_short(job, n_states, when="after", **options):
    with interrupted(n_states, when):
        try:
            job(**options)
        except KeyboardInterrupt:
            return
    raise AssertionError(f"The job kept fewer than {n_states} states.")


@functools.cache
def expected(name):
    return JOBS[name]()

"""What jobs really take stays within their plans, on threads and at small sizes."""

import functools
import tracemalloc

import dask
import numpy as np
import pytest
import scipy.sparse
import zarr

import big_trcm as bt
from big_trcm.storage.scratch import ScratchDirectory

pytestmark = pytest.mark.filterwarnings("ignore::big_trcm.ConvergenceWarning")


def low_rank(*shape, missing=0.0, dtype="f4"):
    rng = np.random.default_rng(shape)
    x = sum(
        functools.reduce(np.multiply.outer, map(rng.normal, [0] * 3, [1] * 3, shape))
        for _ in range(4)
    )
    x = x + 0.3 * rng.normal(size=shape)
    return np.where(rng.random(shape) < missing, np.nan, x).astype(dtype)


def case(function, shape, chunks, *args, missing=0.0, dtype="f4", **options):
    name = "-".join(map(str, [function, "x".join(map(str, shape)), *options]))
    return pytest.param(function, shape, chunks, missing, dtype, args, options, id=name)


def halves(n):
    return np.arange(n) % 2


CASES = [
    case("impute", (9000, 24), (9000, 1), missing=0.3, out=True, rows="diagonal"),
    case("impute", (70, 1100), None, missing=0.05, dtype="f8", memory="16MB"),
    case("impute", (600, 30), (100, 30), missing=0.2, std=True),
    case(
        "fit_trcm",
        (8400, 8),
        (1000, 8),
        "neighbors",
        "diagonal",
        missing=0.1,
        memory="30MB",
        ridge=1,
        n_neighbors=8,
        max_iter=1,
    ),
    case("svd", (40_000, 60), (3000, 20), 8, center="both", scale="rows"),
    case("svd", (1300, 1500), (1300, 100), 5, dtype="f8", max_iter=12),
    case("svd", (20_000, 50), (2000, 50), 3, missing=0.2, max_iter=3),
    case("sparse_covariance", (1500, 40), (500, 40), 0.9, correlation=True, out=True),
    case("sparse_covariance", (300, 700), None, missing=0.1, top_k=5, axis=1),
    case("sparse_covariance", (60, 30_000), (60, 2000), 0.5),
    case("tucker", (90, 150, 140), (1, 150, 140), 6),
    case("tucker", (3000, 700), (500, 350), 4),
    case("tucker", (100, 100, 110), (25, 100, 110), 4, missing=0.3, max_iter=2, memory="8MB"),
    case("row_tests", (60_000, 12), (60_000, 1), halves(12), memory="16MB"),
    case("row_tests", (3000, 200), None, halves(200), missing=0.05, memory="40MB"),
    case("row_tests", (9000, 40), (900, 40), halves(40), method="t", fdr="permutation"),
    case("decorrelate", (60, 10), (20, 10), halves(10)),
    case("cur", (30_000, 50), (4000, 50), 10, 8),
    case("fraa", (50, 20_000), (50, 2500), 3, missing=0.2, max_iter=2, out=True),
    case("ifraa", (4000, 30), None, 2, 3, missing=0.2, max_iter=2),
    case("lars_path", (100, 9000), (100, 1000), low_rank(100, 2)[:, 0], max_iter=20),
    case("ridge_path", (4000, 120), (500, 120), low_rank(4000, 2)[:, 0]),
    case(
        "conditional_mean",
        (20_000, 30),
        (3000, 30),
        bt.Identity(20_000),
        np.eye(30) + 1,
        missing=0.3,
    ),
    case(
        "conditional_mean",
        (9000, 30),
        None,
        bt.LowRankPlusDiagonal(low_rank(9000, 3, dtype="f8"), np.ones(9000)),
        np.eye(30),
        missing=0.3,
        max_iter=3,
    ),
    case("fit_array_normal", (150, 80, 60), (20, 80, 60), max_iter=2),
    case("graphical_lasso", (400, 60), (100, 60), alpha=0.6, correlation=True, max_exact=100),
]


@pytest.fixture
def measured(tmp_path, monkeypatch):
    """Runs a job, and gives its traced memory and the largest size of its scratch directory."""
    # The allowances for what tracemalloc cannot see would hide any error at these sizes.
    monkeypatch.setattr("big_trcm.engine.costs._PROCESS_BYTES", 2**20)
    monkeypatch.setattr("big_trcm.engine.costs._THREAD_BYTES", 0)
    sizes, put = [0], ScratchDirectory.put

    def watched_put(self, values):
        kept = put(self, values)
        sizes.append(sum(map(size_of, (tmp_path / "scratch").glob("*/*"))))
        return kept

    def measure(job):
        job()  # Loads the code.
        with monkeypatch.context() as patch:
            patch.setattr(ScratchDirectory, "put", watched_put)
            tracemalloc.start()
            try:
                return job(), tracemalloc.get_traced_memory()[1], max(sizes)
            finally:
                tracemalloc.stop()

    with dask.config.set(num_workers=2):
        yield measure


def size_of(file):
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def check(measured, function, *args, missing=None, **options):
    known = bt.plan(function, *args, missing=missing, **options)
    # With gaps that model has no plan.
    unknown = known if function is bt.fit_array_normal else bt.plan(function, *args, **options)
    result, memory, scratch = measured(lambda: function(*args, **options))
    n_passes = getattr(result, "n_passes", None) or getattr(result, "attrs", {}).get("n_passes")
    for plan in known, unknown:
        assert plan.fits
        assert memory <= plan.driver_bytes
        assert scratch <= plan.scratch_bytes
        assert n_passes is None or plan.min_passes <= n_passes <= (plan.max_passes or n_passes)
    assert known.driver_bytes <= 8 * memory


@pytest.mark.parametrize(("name", "shape", "chunks", "missing", "dtype", "args", "options"), CASES)
def test_a_job_stays_within_its_plan(
    name, shape, chunks, missing, dtype, args, options, measured, tmp_path
):
    x = low_rank(*shape, missing=missing, dtype=dtype)
    if chunks:
        x = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=chunks, compressors=None)
    options = {"memory": "10MB", "scratch": tmp_path / "scratch", **options}
    if "out" in options:
        options |= {"out": tmp_path / "out.zarr", "overwrite": True}
    if name == "graphical_lasso":
        x, options["data"] = None, x
    check(measured, getattr(bt, name), x, *args, missing=missing, **options)


def test_the_ratings_fit_stays_within_its_plan(measured, tmp_path):
    rated = bt.generate_ratings((700, 9000), 150_000, rank=4, store=tmp_path / "r.zarr").ratings
    options = {"memory": "14MB", "scratch": tmp_path / "scratch"}
    check(measured, bt.fit_trcm, rated, rank=6, max_iter=3, **options)


def test_the_svd_of_a_sparse_matrix_stays_within_its_plan(measured):
    x = scipy.sparse.random_array((30_000, 2000), density=0.003, rng=0)
    check(measured, bt.svd, x, 4, center="columns", max_iter=4, memory="20MB")

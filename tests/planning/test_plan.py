"""`plan` reads nothing, agrees with the job about what fits, and says why not."""

import collections
import inspect

import dask.array as da
import numpy as np
import pytest

import big_trcm as bt
from big_trcm.engine.memory import MemoryPlan
from big_trcm.engine.passes import Engine
from big_trcm.planning.plan import PLANNED

N, P = 4000, 300
GROUPS = np.arange(P) % 2
CALLS = {
    "impute": {},
    "svd": {"rank": 5},
    "sparse_covariance": {"threshold": 0.5},
    "tucker": {"rank": 5},
    "row_tests": {"groups": GROUPS},
    "fit_trcm": {},
    "decorrelate": {"groups": GROUPS},
    "conditional_mean": {"row_covariance": bt.Identity(N), "column_covariance": np.eye(P)},
    "fit_array_normal": {"structures": ("diagonal", "full")},
    "graphical_lasso": {"alpha": 0.5, "axis": 1},
    "cur": {"n_rows": 5, "n_columns": 5},
    "fraa": {},
    "ifraa": {},
    "lars_path": {"y": np.arange(N)},
    "dglars_path": {"y": np.arange(N)},
    "ridge_path": {"y": np.arange(N)},
}
MAIN = ["impute", "svd", "sparse_covariance", "tucker", "row_tests"]


def unreadable(shape=(N, P), chunks=(N, 10)):
    def read(block):
        pytest.fail("The data was read.")

    return da.empty(shape, dtype="f4", chunks=chunks).map_blocks(read, meta=np.empty((0, 0), "f4"))


def arguments(name, x):
    key = {"graphical_lasso": "data", "fit_array_normal": "y"}.get(name, "x")
    return CALLS[name] | {key: x}


def refusal_of(function, error, **options):
    with pytest.raises(error) as caught:
        function(**options)
    found = bt.plan(function, **options, missing=0)
    assert not found.fits
    assert found.refusal == str(caught.value)
    return found


@pytest.fixture(scope="module")
def ratings():
    return bt.generate_ratings((600, 200), 30_000, rank=2).ratings


@pytest.fixture
def no_passes(monkeypatch):
    monkeypatch.setattr(Engine, "_run", lambda *_: pytest.fail("A pass was started."))


@pytest.mark.parametrize("name", PLANNED)
def test_planning_reads_nothing_and_a_small_budget_is_refused_before_any_read(name, no_passes):
    function, options = getattr(bt, name), arguments(name, unreadable())
    found = bt.plan(function, **options, memory="1GB", missing=0)
    assert found.fits
    assert found.job == name
    assert found.min_passes > 0
    refused = refusal_of(function, bt.MemoryBudgetError, **options, memory="300kB")
    assert "budget" in refused.refusal


@pytest.mark.parametrize("name", ["impute", "svd", "sparse_covariance", "row_tests"])
def test_a_job_without_room_in_scratch_is_refused_before_any_read(name, no_passes, monkeypatch):
    usage = collections.namedtuple("Usage", "free")
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage(10**6))
    options = arguments(name, unreadable((100 * N, P), (100 * N, 10)))
    found = refusal_of(getattr(bt, name), OSError, **options, memory="200MB")
    assert "scratch=" in found.refusal
    assert found.scratch_bytes >= 400 * N * P


@pytest.mark.parametrize("name", MAIN)
def test_a_job_too_large_for_the_driver_is_refused_before_any_read(name, no_passes, monkeypatch):
    monkeypatch.setattr("big_trcm.engine.costs.MEMORY_LIMIT", 50 * 2**20)
    options = arguments(name, unreadable((10**7, P), (20_000, P)))
    found = refusal_of(getattr(bt, name), bt.MemoryBudgetError, **options, memory="1GB")
    assert "This process would need" in found.refusal


def test_the_ratings_fit_is_refused_before_any_read(ratings, no_passes, monkeypatch):
    assert bt.plan(bt.fit_trcm, ratings).fits
    refusal_of(bt.fit_trcm, bt.MemoryBudgetError, x=ratings, memory="100kB")
    monkeypatch.setattr("big_trcm.engine.costs.MEMORY_LIMIT", 2**20)
    refusal_of(bt.fit_trcm, bt.MemoryBudgetError, x=ratings)


def test_too_many_neighbors_are_refused_before_any_read(no_passes):
    options = {"x": unreadable(), "top_k": 100, "memory": "50MB"}
    assert (
        "Lower top_k" in refusal_of(bt.sparse_covariance, bt.MemoryBudgetError, **options).refusal
    )


def test_what_only_the_data_can_tell_is_a_risk():
    def planned(**known):
        return bt.plan(bt.sparse_covariance, unreadable(), 0.5, memory="50MB", **known)

    assert planned().fits
    assert "out=" in planned().risk
    assert "at worst" in repr(planned())
    assert planned(edges=1000).risk is None
    assert planned(edges=1000, missing=0).driver_bytes < planned().driver_bytes
    assert not planned(edges=10**6).fits


@pytest.mark.parametrize("name", MAIN)
def test_a_terabyte_is_planned_for_a_cluster_that_does_not_exist(name):
    def planned(n_rows):
        options = arguments(name, unreadable((n_rows, P), (50_000, P)))
        return bt.plan(
            getattr(bt, name),
            **options,
            workers=100,
            threads=2,
            memory="2GB",
            missing=0,
            edges=10**6,
        )

    small, large = planned(10**8), planned(10**9)
    assert (large.workers, large.threads) == (100, 2)
    assert 0 < large.worker_bytes <= 1.25 * small.worker_bytes
    assert large.driver_bytes > small.driver_bytes
    assert "100 workers of 2 threads" in repr(large)


def test_the_active_cluster_is_planned_for(cluster):
    found = bt.plan(bt.svd, unreadable(), 5)
    assert (found.workers, found.threads, found.memory) == (2, 1, 0.4 * 2e9)


def test_planning_leaves_no_output_and_no_checkpoint(tmp_path):
    places = {"out": tmp_path / "out.zarr", "checkpoint": tmp_path / "state"}
    found = bt.plan(bt.impute, unreadable(), **places)
    assert found.output_bytes >= 4 * N * P
    assert not list(tmp_path.iterdir())
    assert bt.svd(np.eye(3), 1).s.shape == (1,)  # Jobs run again afterwards.


def test_no_job_has_a_parameter_that_plan_would_take():
    for name in PLANNED:
        taken = inspect.signature(getattr(bt, name)).parameters
        assert not {"workers", "threads", "missing", "edges"} & taken.keys()


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (bt.svd, {"rank": 301}, ValueError, "rank=301 does not fit"),
        (bt.svd, {"rnak": 3}, TypeError, "rnak"),
        (bt.impute, {"rows": "factor", "rank": 900}, ValueError, "rank=900"),
        (bt.svd, {"rank": 3, "workers": 4}, ValueError, "memory="),
        (bt.svd, {"rank": 3, "workers": 0}, ValueError, "workers=0"),
        (bt.svd, {"rank": 3, "missing": 20}, ValueError, "from 0 to 1"),
        (bt.impute, {"rows": "l1"}, NotImplementedError, "cannot be planned"),
        (bt.impute, {"draws": 5}, NotImplementedError, "draws="),
        (bt.q_values, {}, NotImplementedError, "These functions can: .*svd"),
        ("svd", {}, TypeError, "must be the function"),
    ],
)
def test_a_bad_call_gets_a_clear_error(function, options, error, message):
    with pytest.raises(error, match=message):
        bt.plan(function, unreadable(), **options)


def test_large_results_shorten_the_waves():
    plan = MemoryPlan(budget=400, threads=2, workers=1)
    assert plan.pace(peak_bytes=50, result_bytes=0, cached=0) == (2, 16)
    for result_bytes in (1, 10, 40, 100):
        slots, wave = plan.pace(peak_bytes=50, result_bytes=result_bytes, cached=100)
        assert slots <= wave
        assert 100 + slots * 50 + 2 * wave * result_bytes <= 400


@pytest.mark.parametrize("missing", [0.02, 0.1, 0.5])
def test_a_plan_for_any_gaps_covers_that_for_known_ones(missing):
    x = da.empty((200_000, 100), chunks=(5000, 100))
    known, any_share = (
        bt.plan(bt.impute, x, memory="80MB", workers=2, missing=share) for share in (missing, None)
    )
    assert known.driver_bytes <= any_share.driver_bytes
    assert known.worker_bytes <= any_share.worker_bytes

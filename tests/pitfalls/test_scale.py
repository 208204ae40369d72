"""Memory, graphs and threads stay bounded as the data grows."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import pytest
import zarr
from dask.callbacks import Callback
from threadpoolctl import threadpool_info, threadpool_limits

import big_trcm as bt
from big_trcm.decomposition import fraa_selection
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.inference import identity, sphered, testing
from big_trcm.models import marginals
from big_trcm.models.likelihood import spectrum
from big_trcm.models.penalized import window
from tests.pitfalls.jobs import for_each
from tests.samples import low_rank

# These hold a few numbers for each pair or sample of rows, and are meant for many columns.
WIDE = ("dglars_path", "lars_path", "sparse_covariance")


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """A sample stops growing at some size. Make that smaller than the data here."""
    for module in (identity, spectrum, window):
        monkeypatch.setattr(module, "_MOST_CELLS", 2**16)
    monkeypatch.setattr(marginals, "_LOADINGS_KEPT", 2**15)
    monkeypatch.setattr(fraa_selection, "_SAMPLE_CELLS", 2**16)
    monkeypatch.setattr(testing, "_SAMPLE_ROWS", 1000)
    # This slow step sees only a fixed number of rows at a time.
    monkeypatch.setattr(sphered, "_sphere", lambda engine, block, *_: block)


def peak_bytes(job, x, memory):
    tracemalloc.start()
    try:
        job.call(x, memory=memory)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """A small and a large one, of 4 and 16 MB."""
    return [
        zarr.create_array(
            tmp_path_factory.mktemp("store"),
            data=low_rank(n, 100),
            chunks=(1000, 100),
            compressors=None,
        )
        for n in (5000, 20_000)
    ]


# `impute` needs more rows than these to fill its sample; the tests of `plan` measure it.
@for_each(lambda job: job.name != "impute")
def test_the_input_is_not_kept_between_passes(job, stores):
    job(job.sample())  # Compiling takes memory too.
    arrays = [da.from_zarr(store).T if job.name in WIDE else store for store in stores]
    small, large = (peak_bytes(job, x, "8MB") for x in arrays)
    assert large - small < (stores[1].nbytes - stores[0].nbytes) / 2


@pytest.mark.parametrize("shape", [(5000, 8), (8, 5000)], ids=["tall", "wide"])
@for_each()
def test_neither_side_gets_a_dense_square(job, shape):
    """Such a square would take 100 MB in float32."""
    x = job.sample(shape) if job.gaps == "filled" else low_rank(*shape)
    if job.name == "decorrelate" and shape[1] > shape[0]:
        with pytest.raises(ValueError, match="at most 2048 columns"):
            job(x)
    else:
        job(job.sample())
        assert peak_bytes(job, x, "80MB") < 100e6


@pytest.mark.parametrize("turned", [False, True])
def test_a_very_long_side_is_planned_within_the_budget_or_refused_with_an_estimate(turned):
    x = da.empty((50, 400_000), chunks=(50, 10_000))
    x = x.T if turned else x
    found = bt.plan(bt.svd, x, 10, memory="100MB", workers=2, missing=0)
    assert found.fits
    assert found.worker_bytes < 100e6
    with pytest.raises(bt.MemoryBudgetError, match=r"needs about [\d.]+ MiB"):
        bt.svd(x, 10, memory="1MB")


def graph_sizes(call):
    sizes = []
    with Callback(start=lambda graph: sizes.append(len(graph))):
        call()
    return sizes


@for_each()
def test_a_graph_has_about_one_task_for_each_chunk(job):
    x = da.from_array(job.sample(), (6, 2))
    assert max(graph_sizes(lambda: job(x))) < 1.5 * x.npartitions


def test_a_long_pass_goes_out_in_graphs_of_one_size():
    def largest_graph(n_tasks):
        tasks = [(number,) for number in range(n_tasks)]
        with Engine(memory=2) as engine:
            return max(graph_sizes(lambda: [*engine.map(abs, tasks, label="test", peak_bytes=1)]))

    assert largest_graph(1600) == largest_graph(100)


def test_tasks_limit_blas_to_one_thread(scheduler, request):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def allow(count):
        threadpool_limits(count, "blas")

    if scheduler == "cluster":  # Its workers start with one thread, which would prove nothing.
        client = request.getfixturevalue("cluster")
        client.run(allow, 2)
        request.addfinalizer(lambda: client.run(allow, 1))
    with threadpool_limits(2, "blas"):
        assert [*Engine().map(blas_threads, [()] * 4, label="test", peak_bytes=1)] == [{1}] * 4
        assert blas_threads() == {2}


def test_blas_gets_its_threads_back_whichever_task_ends_last():
    first, second = serial_blas(), serial_blas()
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        during = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        other.submit(second.__exit__, None, None, None).result()
        after = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    assert (during, after) == ({1}, {2})

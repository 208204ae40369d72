import itertools
import multiprocessing
import os
import signal
from contextlib import nullcontext, suppress
from unittest import mock

import dask.array as da
import fsspec
import numpy as np
import pytest
from distributed import Client

import big_trcm as bt
from big_trcm.conditioning import blockwise
from big_trcm.covariance import edge_search
from big_trcm.engine import checkpoint
from big_trcm.storage.checkpoints import Folder
from tests.checkpoints.jobs import (
    JOBS,
    assert_same,
    contents,
    counting_passes,
    cut_short,
    expected,
    in_scratch,
    interrupted,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:The chain has not settled", "ignore::big_trcm.ConvergenceWarning"
)

INTERRUPTIONS = [(2, "after"), (3, "within"), (3, "in the next pass"), (5, "after"), (9, "after")]
# These resume within one pass, so their work is counted in calls of its kernel.
KERNELS = {
    "sparse_covariance": (edge_search, "find_edges"),
    "conditional draws": (blockwise, "solve_gaps"),
}


def counting_work(name):
    if name not in KERNELS:
        return counting_passes()
    return mock.patch.object(*KERNELS[name], side_effect=getattr(*KERNELS[name]))


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_is_interrupted_again_and_again_ends_with_the_same_bits(name, tmp_path):
    folder, results = tmp_path / "job", []
    with counting_work(name) as whole:
        uninterrupted = JOBS[name]()
    for interruption in itertools.islice(itertools.cycle(INTERRUPTIONS), 30):
        with counting_work(name) as last, interrupted(*interruption), suppress(KeyboardInterrupt):
            results.append(JOBS[name](checkpoint=folder))
            break
        stages = [file.name[:3] for file in folder.glob("0*") if "." not in file.stem]
        assert max(map(stages.count, stages)) <= 2
    assert_same(results[0], uninterrupted)
    assert last.call_count < whole.call_count
    assert not folder.exists()


@pytest.mark.parametrize(
    ("name", "n_states"),
    [("impute by patches", 5), ("conditional_mean", 3), ("sparse_covariance", 3)],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_state_moves_between_memory_and_scratch(name, n_states, order, tmp_path):
    first, second = [in_scratch, nullcontext][::order]
    with first():
        cut_short(JOBS[name], n_states, checkpoint=tmp_path / "job")
    with second():
        result = JOBS[name](checkpoint=tmp_path / "job")
    assert_same(result, expected(name))


@pytest.mark.parametrize("name", ["svd", "conditional_mean", "conditional draws", "top_k"])
def test_a_job_resumes_with_more_memory(name, tmp_path):
    cut_short(JOBS[name], 3, checkpoint=tmp_path)
    result = contents(JOBS[name](checkpoint=tmp_path, memory="1GB"))
    for path, values in contents(expected(name)).items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(result[path], values, atol=1e-9, err_msg=path)
        else:
            np.testing.assert_equal(result[path], values, err_msg=path)
    assert tmp_path.exists()


@pytest.mark.parametrize(("memory", "chunks"), [("200kB", (7, 12)), ("5MB", (300, 5))])
def test_edges_resume_under_other_tiles_and_chunks(memory, chunks, tmp_path):
    job = JOBS["sparse_covariance"]
    x, threshold = job.args
    cut_short(job, 2, checkpoint=tmp_path / "job")
    found = bt.sparse_covariance(
        da.from_array(x, chunks),
        threshold,
        correlation=True,
        memory=memory,
        checkpoint=tmp_path / "job",
        out=tmp_path / "edges.zarr",
    )
    dense = np.corrcoef(x)
    assert found.n_edges == np.count_nonzero(np.abs(np.triu(dense, 1)) > threshold)
    np.testing.assert_allclose(found.matrix.toarray(), dense * (np.abs(dense) > threshold))


def test_a_job_resumes_from_an_object_store(bucket):
    with in_scratch():
        cut_short(JOBS["sparse_covariance"], 2, checkpoint=f"{bucket}/job")
    with counting_work("sparse_covariance") as resumed:
        result = JOBS["sparse_covariance"](checkpoint=f"{bucket}/job")
    with counting_work("sparse_covariance") as whole:
        assert_same(result, JOBS["sparse_covariance"]())
    assert resumed.call_count < whole.call_count
    assert not fsspec.filesystem("s3").find(bucket)


def test_fast_iterations_are_not_all_written(tmp_path):
    # A clock that ticks when it is read makes every write as slow as an iteration.
    with (
        mock.patch.object(checkpoint, "monotonic", side_effect=itertools.count()),
        mock.patch.object(Folder, "write", autospec=True, side_effect=Folder.write) as writes,
    ):
        result = JOBS["tucker by HOOI"](checkpoint=tmp_path)
    assert writes.call_count - 2 <= 2 < result.n_iter / 4


def _run_until_killed(address, runs):
    """Each run is forked from here, which saves importing the library for each."""
    write = Folder.write
    for name, n_states, options in runs:
        if child := os.fork():
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            continue
        count = itertools.count(1)

        def fatal_write(folder, file, *content, count=count, n_states=n_states):
            write(folder, file, *content)
            if file[0].isdigit() and "." not in file and next(count) == n_states:
                os.kill(os.getpid(), signal.SIGKILL)

        Folder.write, checkpoint._WORK_PER_WRITE = fatal_write, 0
        try:
            with Client(address) if name == "sparse_covariance" else nullcontext(), in_scratch():
                JOBS[name](**options)
        finally:
            os._exit(1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs SIGKILL")
def test_killed_drivers_resume_on_threads_and_on_a_cluster(worker_processes, tmp_path):
    runs = [
        (name, n_states, {"checkpoint": tmp_path / name, "scratch": tmp_path / "scratch"})
        for name, n_states in [("impute", 5), ("tucker", 3), ("sparse_covariance", 2)]
    ]
    driver = multiprocessing.get_context("spawn").Process(
        target=_run_until_killed, args=(worker_processes.scheduler_address, runs)
    )
    driver.start()
    driver.join(300)
    assert driver.exitcode == 0
    with Client(worker_processes):
        for name, _, options in runs[:2]:
            assert len(list(options["checkpoint"].iterdir())) > 2
            result = JOBS[name](**options)
            assert result.n_iter == expected(name).n_iter
            assert result.n_passes < expected(name).n_passes
            field = "filled" if name == "impute" else "core"
            np.testing.assert_allclose(
                getattr(result, field), getattr(expected(name), field), atol=1e-9
            )
    with counting_work("sparse_covariance") as resumed:
        result = JOBS["sparse_covariance"](**runs[2][2])
    with counting_work("sparse_covariance") as whole:
        assert abs(result.matrix - JOBS["sparse_covariance"]().matrix).max() < 1e-12
    assert resumed.call_count < whole.call_count

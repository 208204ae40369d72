import operator
import os
import threading
import time

import dask
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from big_trcm.engine.memory import MemoryBudgetError
from big_trcm.engine.passes import Engine

SMALL = {"label": "testing", "peak_bytes": 1}


def test_results_come_in_order_and_arguments_untouched(scheduler):
    tasks = [((len, "abc"), (number,)) for number in range(70)]
    results = Engine().map(operator.add, tasks, **SMALL)
    assert list(results) == [(len, "abc", number) for number in range(70)]


def test_tasks_run_on_the_workers_of_an_active_cluster(cluster):
    assert os.getpid() not in Engine().map(os.getpid, [()] * 4, **SMALL)
    assert set(Engine().on_driver().map(os.getpid, [()] * 4, **SMALL)) == {os.getpid()}


def test_a_few_tasks_that_share_an_argument_use_every_worker(cluster):
    def process(_shared):
        return os.getpid()

    pids = Engine().map(process, [(np.ones(3),)] * 2, **SMALL)
    assert len(set(pids)) == 2


def test_a_lone_small_task_stays_on_the_driver(cluster, monkeypatch):
    monkeypatch.undo()
    assert list(Engine().map(os.getpid, [()], **SMALL)) == [os.getpid()]
    assert os.getpid() not in Engine().map(os.getpid, [()], label="testing", peak_bytes=2**29)
    engine = Engine()
    _in_use = engine.scratch_shelf(0)
    assert os.getpid() not in engine.map(os.getpid, [()], **SMALL)


def test_a_sum_rounds_the_same_for_any_number_of_threads():
    terms = np.random.default_rng(0).lognormal(sigma=3, size=(150, 50))
    totals = []
    for threads in (1, 2, 9):
        with dask.config.set(num_workers=threads):
            totals.append(Engine().reduce(np.abs, list(zip(terms)), operator.add, **SMALL))
    np.testing.assert_allclose(totals[0], terms.sum(axis=0))
    assert all(np.array_equal(total, totals[0]) for total in totals)


def test_blas_is_serial_inside_tasks_and_restored_after(scheduler):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    before = blas_threads()
    assert list(Engine().map(blas_threads, [()] * 3, **SMALL)) == [{1}] * 3
    assert blas_threads() == before


def test_the_budget_limits_how_many_tasks_run_at_once():
    alone = threading.Lock()

    def runs_alone():
        if not alone.acquire(blocking=False):
            return False
        time.sleep(0.005)
        alone.release()
        return True

    with dask.config.set(num_workers=4):
        assert all(Engine(100).map(runs_alone, [()] * 8, label="testing", peak_bytes=60))


def test_a_task_over_the_budget_is_refused_with_the_estimate():
    with pytest.raises(MemoryBudgetError, match=r"Testing needs about 2.00 MiB.*1.00 MiB"):
        Engine("1MiB").map(int, [()], label="testing", peak_bytes=2 * 2**20)


@pytest.mark.parametrize("memory", ["plenty", 0, -5, [1]])
def test_a_budget_must_be_a_size(memory):
    with pytest.raises(ValueError, match="is not a size"):
        Engine(memory)


def test_shelves_share_the_budget_and_then_use_scratch(tmp_path):
    engine = Engine(1000, tmp_path)
    first, second = engine.shelf(400), engine.shelf(400)
    assert first.directory is None
    np.testing.assert_array_equal(second.put(np.eye(4))[1:3].load(), np.eye(4)[1:3])
    del first
    assert engine.shelf(400).directory is None


def test_a_failed_job_leaves_no_scratch(tmp_path):
    shelves = []

    def job():
        with Engine(1000, tmp_path) as engine:
            shelves.append(engine.shelf(10_000))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job()
    assert not list(tmp_path.iterdir())


def test_a_job_too_large_for_scratch_is_refused(tmp_path):
    with pytest.raises(OSError, match="scratch space"):
        Engine(scratch=tmp_path).shelf(2**60)


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (False, False), (None, False)])
def test_progress_bar(progress, shown, capsys):
    list(Engine(progress=progress).map(int, [()] * 3, **SMALL))
    assert ("testing" in capsys.readouterr().err) == shown

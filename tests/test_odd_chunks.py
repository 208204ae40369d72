"""Stores of 100,000 tiny chunks, and of one huge chunk. Those that are refused hold no data."""

import numpy as np
import pytest
import zarr

import big_trcm as bt
from big_trcm.engine import graphs
from big_trcm.engine.passes import Engine
from tests.jobs import JOBS
from tests.samples import low_rank

ON_ARRAYS = [name for name in JOBS if name != "ratings"]


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(Engine, "_run", lambda *_: pytest.fail("A pass has started."))


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return f"{tmp_path if request.param == 'disk' else request.getfixturevalue('bucket')}/in.zarr"


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_one_huge_chunk_is_refused(name, store, no_work):
    zarr.create_array(store, shape=(10**7, 12), chunks=(10**7, 12), dtype="f8")
    with pytest.raises(bt.MemoryBudgetError, match=r"one chunk of shape.*smaller chunks"):
        JOBS[name].run(store, memory="2GB")


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_tiny_chunks_in_an_object_store_are_refused(name, bucket, no_work):
    zarr.create_array(f"{bucket}/in.zarr", shape=(100_000, 12), chunks=(2, 6), dtype="f8")
    with pytest.raises(ValueError, match=r"100,000 chunks.*to_zarr"):
        JOBS[name].run(f"{bucket}/in.zarr")


def test_the_advice_for_tiny_chunks_works(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("big_trcm.data.access._MOST_REQUESTS", 5)
    url, values = f"{bucket}/in.zarr", low_rank(12, 6)
    zarr.create_array(url, data=values, chunks=(2, 6))
    with pytest.raises(ValueError, match="larger chunks"):
        bt.svd(url, 2)
    bt.open_array(url).to_zarr(f"{bucket}/copy.zarr", consolidated=False)
    for x in bt.open_array(url).compute(), f"{bucket}/copy.zarr":
        np.testing.assert_allclose(bt.svd(x, 2).s, np.linalg.svd(values)[1][:2])


def test_tiny_chunks_on_a_disk_take_few_tasks(tmp_path, monkeypatch):
    stored = zarr.create_array(tmp_path, shape=(100_000, 12), chunks=(2, 6), dtype="f8")
    stored[50_000:50_020] = values = low_rank(20, 12)
    counts, build = [], graphs.build
    monkeypatch.setattr(graphs, "build", lambda *a: (counts.append(len(a[1])), build(*a))[1])
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda *_: pytest.fail("Zarr's slow way."))
    np.testing.assert_allclose(bt.svd(tmp_path, 2).s, np.linalg.svd(values)[1][:2])
    assert sum(counts) < 50


def test_a_store_of_arrays_is_no_store_of_ratings(store, no_work):
    zarr.create_array(store, shape=(100_000, 12), chunks=(2, 6), dtype="f8")
    with pytest.raises(ValueError, match=r"holds no ratings.*open_array"):
        JOBS["ratings"].run(store)

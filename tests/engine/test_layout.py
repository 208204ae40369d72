import gc
import time

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from big_trcm.engine.blocks import regroup
from big_trcm.engine.layout import Layout, row_blocks, to_lazy, to_numpy
from big_trcm.engine.memory import MemoryBudgetError
from big_trcm.engine.passes import Engine

FLOAT = np.dtype(float)


@st.composite
def chunked_arrays(draw):
    shape = tuple(draw(st.lists(st.integers(1, 6), min_size=2, max_size=4)))
    axes = draw(st.permutations(range(len(shape))))
    split = draw(st.integers(1, len(shape) - 1))
    chunks = draw(st.none() | st.tuples(*(st.integers(1, size) for size in shape)))
    return Layout(shape, tuple(axes[:split]), tuple(axes[split:])), chunks


@settings(max_examples=40, deadline=None, derandomize=True)
@given(chunked_arrays(), st.sampled_from(["40kB", "1GB"]))
def test_any_chunking_folds_like_numpy_and_unfolds_again(case, memory):
    layout, chunks = case
    values = np.arange(np.prod(layout.shape)).reshape(layout.shape)
    engine = Engine(memory)
    source = values if chunks is None else da.from_array(values, chunks)
    blocks = row_blocks(engine, source, layout, FLOAT)
    matrix = values.transpose(layout.row_axes + layout.column_axes).reshape(layout.matrix_shape)
    for rows, block in blocks.map(engine, np.asarray, label="testing", cell_bytes=1):
        np.testing.assert_array_equal(block, matrix[rows])
    np.testing.assert_array_equal(to_numpy(engine, blocks, layout), values)
    np.testing.assert_array_equal(to_lazy(engine, blocks, layout), values)


def test_permuting_through_scratch_and_back(scheduler, tmp_path):
    rng = np.random.default_rng(0)
    values, layout = rng.normal(size=(900, 40)), Layout((900, 40), (0,), (1,))
    engine = Engine("200kB", tmp_path)
    blocks = row_blocks(engine, da.from_array(values, (900, 1)), layout, FLOAT)
    kept = rng.permutation(900)[:850]
    shuffled = regroup(engine, blocks, np.array_split(kept, 9))
    assert any(tmp_path.iterdir())
    expected = np.full_like(values, np.nan)
    expected[kept] = values[kept]
    np.testing.assert_array_equal(to_lazy(engine, shuffled, layout), expected)


def test_chunks_across_the_rows_are_read_once():
    reads = []

    def counted(chunk):
        reads.append(chunk.shape)
        return chunk

    values = da.ones((500, 30), chunks=(500, 1)).map_blocks(counted, meta=np.empty((0, 0)))
    engine, layout = Engine("100kB"), Layout((500, 30), (0,), (1,))
    blocks = row_blocks(engine, values, layout, FLOAT)
    for _ in range(2):
        assert to_numpy(engine, blocks, layout).sum() == 500 * 30
    assert len(reads) == 30


def test_scratch_lives_as_long_as_anything_refers_to_it(tmp_path):
    layout = Layout((400, 50), (0,), (1,))
    with Engine("100kB", tmp_path) as engine:
        lazy = to_lazy(engine, row_blocks(engine, np.ones((400, 50)), layout, FLOAT), layout)
    derived = lazy[:100] + 1
    del lazy, engine
    gc.collect()
    assert derived.sum().compute() == 100 * 50 * 2
    del derived
    gc.collect()
    assert not any(tmp_path.iterdir())


def test_scratch_outlives_the_graph_for_as_long_as_the_cluster_needs_it(cluster, tmp_path):
    def slow(block):
        time.sleep(0.4)
        return block

    layout, engine = Layout((400, 50), (0,), (1,)), Engine("200kB", tmp_path)
    lazy = to_lazy(engine, row_blocks(engine, np.ones((400, 50)), layout, FLOAT), layout)
    lazy = lazy.map_blocks(slow, meta=lazy._meta).persist()
    gc.collect()
    assert lazy.sum().compute() == 400 * 50
    del lazy
    for _ in range(200):
        time.sleep(0.1 * any(tmp_path.iterdir()))
    assert not any(tmp_path.iterdir())


def test_a_chunk_larger_than_the_budget_is_refused():
    layout = Layout((10**5, 10**4), (0,), (1,))
    with pytest.raises(MemoryBudgetError, match="smaller chunks"):
        row_blocks(Engine("1GB"), da.ones(layout.shape, chunks=-1), layout, FLOAT)

import dask.array as da
import numpy as np
import pytest

from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.pairs import Workspace, cut_into_bands, map_pairs, select_rows
from big_trcm.engine.passes import Engine

DATA = np.random.default_rng(0).normal(size=(23, 17))


def bands_of(engine, values, transpose=False):
    blocks = row_blocks(engine, values, Layout(values.shape, (0,), (1,)), values.dtype)
    return cut_into_bands(engine, blocks, (5, 7), transpose=transpose)


def same(left, right, _workspace):
    return left is right


def difference(left, right, _workspace):
    return left - right


def product(left, right, _workspace):
    return left.rows, right.rows, sum(x @ y.T for x, y in zip(left, right, strict=True))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("chunks", [(1, 17), (4, 1), (9, 6), (23, 17)])
def test_bands_hold_the_matrix_in_bounded_tiles(chunks, transpose):
    bands = bands_of(Engine(memory="12kB"), da.from_array(DATA, chunks), transpose)
    expected = DATA.T if transpose else DATA
    assert sorted(np.concatenate([band.rows for band in bands])) == list(range(len(expected)))
    assert len({tuple(tile.shape[1] for tile in band) for band in bands}) == 1
    for band in bands:
        assert all(tile.shape[0] <= 5 and tile.shape[1] <= 7 for tile in band)
        np.testing.assert_array_equal(np.hstack(list(band)), expected[band.rows])


def test_pairs_of_bands_give_the_gram_matrix(scheduler):
    engine = Engine(memory="5kB")
    bands = bands_of(engine, DATA)
    pairs = np.argwhere(np.ones((len(bands), len(bands))))
    gram = np.zeros((23, 23))
    for rows, columns, tile in map_pairs(engine, product, bands, pairs, label="x", peak_bytes=1):
        gram[np.ix_(rows, columns)] += tile
    np.testing.assert_allclose(gram, DATA @ DATA.T)


def test_the_source_is_read_once_and_selecting_reads_nothing():
    reads = []

    def counted(block):
        reads.append(block.shape)
        return block

    engine = Engine()
    bands = bands_of(engine, da.from_array(DATA, (4, 17)).map_blocks(counted, meta=DATA[:0, :0]))
    wanted = np.arange(23) % 3 == 0
    sample = select_rows(bands, wanted)
    assert (len(reads), engine.n_passes) == (6, 1)
    assert max(len(band.rows) for band in sample) <= 5
    np.testing.assert_array_equal(np.block([list(band) for band in sample]), DATA[wanted])


def test_a_band_paired_with_itself_arrives_as_one_object(scheduler):
    pairs = np.array([(0, 0), (0, 1), (1, 1)])
    results = map_pairs(Engine(), same, [[0], [0]], pairs, label="x", peak_bytes=1)
    assert list(results) == [True, False, True]


def test_a_workspace_reuses_memory_by_name():
    workspace = Workspace()
    first = workspace.empty("a", (4, 5), np.float32)
    assert np.shares_memory(first, workspace.empty("a", (3, 2), np.float64))
    assert not np.shares_memory(first, workspace.empty("b", (4, 5), np.float32))
    assert workspace.empty("a", (9, 9), np.float32).shape == (9, 9)


def test_many_pairs_make_few_tasks(monkeypatch):
    engine, counts = Engine(), []

    def serial_map(kernel, tasks, **_):
        counts.append(len(tasks))
        return (kernel(*task) for task in tasks)

    monkeypatch.setattr(engine, "map", serial_map)
    pairs = np.argwhere(np.ones((300, 300)))
    results = map_pairs(engine, difference, range(300), pairs, label="x", peak_bytes=1)
    assert list(results) == list(pairs[:, 0] - pairs[:, 1])
    assert counts[0] <= max(1024, 16 * engine.plan.threads)

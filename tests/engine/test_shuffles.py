import numpy as np
import pytest

from big_trcm.engine import shuffles
from big_trcm.engine.blocks import Tiles, regroup
from big_trcm.engine.handles import load
from big_trcm.engine.passes import Engine
from tests.jobs import contents


@pytest.mark.parametrize(("n_bands", "width"), [(4000, 1), (1, 4000), (80, 50)])
def test_reads_grow_with_the_blocks_and_not_with_their_square(n_bands, width):
    n_rows, n_blocks = 2_000_000, 4000
    bands = np.array_split(np.arange(n_rows), n_bands)
    groups = np.array_split(np.random.default_rng(0).permutation(n_rows), n_blocks)
    direct, reads = shuffles.count_reads(bands, width, groups, n_rows), 0
    for cuts in shuffles.stages(bands, width, groups, n_rows):
        reads += shuffles.count_reads(bands, width, cuts.bands, n_rows)
        bands, width = cuts.bands, -(-width // cuts.joined)
    reads += shuffles.count_reads(bands, width, groups, n_rows)
    assert reads < 3 * shuffles.FAN_IN * n_blocks < direct / 4


@pytest.mark.parametrize(("n_bands", "width"), [(9, 1), (1, 9), (3, 4)])
def test_a_shuffle_through_an_object_store(n_bands, width, bucket, s3_server, monkeypatch):
    monkeypatch.setattr(shuffles, "FAN_IN", 3 if width < 9 else 4)
    monkeypatch.setattr("big_trcm.engine.blocks._FEW_READS", 1)
    monkeypatch.setattr(Engine, "fits", lambda *_: False)
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(200, 18))
    rows = np.array_split(np.arange(200), n_bands)
    columns = np.array_split(rng.permutation(18), width)
    handles = [[matrix[np.ix_(band, part)] for part in columns] for band in rows]
    groups = np.array_split(rng.permutation(200)[:190], 9)
    engine = Engine(scratch=bucket)
    blocks = regroup(engine, Tiles(matrix.shape, matrix.dtype, rows, columns, handles), groups)
    assert engine.n_passes > 2
    s3_server.requests.clear()
    for group, handle in zip(groups, blocks.handles, strict=True):
        np.testing.assert_array_equal(load(handle), matrix[group])
    assert len(s3_server.requests) == len(groups)
    del blocks
    assert not contents(bucket)

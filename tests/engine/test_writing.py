import dask.array as da
import numpy as np
import pytest
import zarr

from big_trcm.engine.passes import Engine
from big_trcm.engine.writing import write_array

VALUES = np.random.default_rng(0).normal(size=(18, 16))


@pytest.mark.parametrize("shards", [None, (8, 8)])
def test_blocks_smaller_than_a_shard_lose_nothing(tmp_path, scheduler, shards):
    target = zarr.create_array(tmp_path, shape=(18, 16), chunks=(4, 4), shards=shards, dtype="f8")
    with Engine() as engine:
        write_array(engine, da.from_array(VALUES, chunks=(3, 5)), target)
    np.testing.assert_array_equal(zarr.open_array(tmp_path, mode="r")[:], VALUES)
    assert engine.n_passes == 1


def test_values_in_memory_are_cast_to_the_target():
    target = zarr.create_array({}, shape=(18, 16), chunks=(5, 7), dtype="f4")
    write_array(Engine(), VALUES.astype(">f8"), target)
    np.testing.assert_array_equal(target[:], VALUES.astype("f4"))


def test_shapes_must_agree():
    with pytest.raises(ValueError, match="shape"):
        write_array(Engine(), VALUES[:1], zarr.create_array({}, shape=(18, 16), dtype="f8"))

import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr

import big_trcm as bt
from big_trcm.engine import reading

VALUES = np.random.default_rng(0).normal(size=(700, 500)).astype("f4")
BOXES = [np.s_[:, :], np.s_[300:600, :250], np.s_[600:, 250:], np.s_[5:9, ::2], np.s_[3, :]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"zarr_format": 2},
        {"zarr_format": 2, "order": "F"},
        {"compressors": None},
        {"shards": (600, 500)},
        {"serializer": zarr.codecs.BytesCodec(endian="big")},
        {"filters": zarr.codecs.TransposeCodec(order=(1, 0))},
    ],
)
def test_boxes_match_whatever_the_encoding(options, tmp_path):
    stored = zarr.create_array(tmp_path, data=VALUES, chunks=(300, 250), **options)
    assert reading._is_local_zstd(stored) == (options in ({}, {"zarr_format": 2}))
    for box in BOXES:
        np.testing.assert_array_equal(reading.read_box(stored, box), VALUES[box])


def test_absent_chunks_are_filled_and_short_ones_are_refused(tmp_path):
    stored = zarr.create_array(tmp_path, data=VALUES, chunks=(300, 250), fill_value=7)
    np.testing.assert_array_equal(reading._decode_box(stored, BOXES[0]), VALUES)
    (tmp_path / "c/0/0").unlink()
    assert (reading.read_box(stored, np.s_[:300, :250]) == 7).all()
    (tmp_path / "c/0/0").write_bytes(numcodecs.Zstd().encode(VALUES[:100]))
    with pytest.raises(ValueError, match="reshape"):
        reading.read_box(stored, np.s_[:300, :250])


def test_only_an_untouched_store_is_read_directly(tmp_path):
    stored = zarr.create_array(tmp_path, data=VALUES, chunks=(300, 250))
    for values in da.from_zarr(stored), bt.open_array(tmp_path).data:
        assert reading.stored_source(values) is not None
        for derived in values + 1, values.T, values[1:], values.persist():
            assert reading.stored_source(derived) is None

import dask.array as da
import numcodecs
import numpy as np
import pytest
import xarray as xr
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
    direct = {}, {"zarr_format": 2}, {"shards": (600, 500)}
    assert bool(reading._box_decoder(stored)) == (options in direct)
    for box in BOXES:
        np.testing.assert_array_equal(reading.read_box(stored, box), VALUES[box])


def test_absent_chunks_are_filled_and_short_ones_are_refused(tmp_path):
    stored = zarr.create_array(tmp_path, data=VALUES, chunks=(300, 250), fill_value=7)
    np.testing.assert_array_equal(
        reading._decode_large_chunks(stored, [range(700), range(500)]), VALUES
    )
    (tmp_path / "c/0/0").unlink()
    assert (reading.read_box(stored, np.s_[:300, :250]) == 7).all()
    (tmp_path / "c/0/0").write_bytes(numcodecs.Zstd().encode(VALUES[:100]))
    with pytest.raises(ValueError, match="reshape"):
        reading.read_box(stored, np.s_[:300, :250])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": zarr.codecs.GzipCodec()},
        {"zarr_format": 2, "compressors": numcodecs.Blosc(), "fill_value": None},
    ],
)
def test_small_chunks_are_read_as_zarr_reads_them(options, tmp_path):
    values = VALUES[:35, :22].reshape(7, 11, 10)
    stored = zarr.create_array(
        tmp_path, data=values, chunks=(3, 4, 5), **{"fill_value": 7} | options
    )
    first, *_, last = sorted(path for path in tmp_path.rglob("[0-9]*") if path.is_file())
    first.unlink()
    assert reading._box_decoder(stored) is reading._decode_small_chunks
    for box in np.s_[:, :, :], np.s_[3:5, 4:, :7]:
        direct = reading._decode_small_chunks(stored, reading._spans(stored, box))
        np.testing.assert_array_equal(direct, stored[box])
    last.write_bytes(last.read_bytes()[:8])
    with pytest.raises((ValueError, RuntimeError, EOFError)):
        reading.read_box(stored, np.s_[:, :, :])


def test_a_path_that_dask_opened_is_read_directly(tmp_path, monkeypatch):
    zarr.create_array(tmp_path, name="x", data=VALUES, chunks=(300, 250))
    source = reading.stored_source(da.from_zarr(tmp_path, component="x"))
    monkeypatch.setattr(zarr.Array, "__getitem__", None)
    np.testing.assert_array_equal(reading.read_box(source, BOXES[0]), VALUES)


def test_only_an_untouched_store_is_read_directly(tmp_path):
    stored = zarr.create_array(tmp_path, data=VALUES, chunks=(300, 250))
    for values in da.from_zarr(stored), bt.open_array(tmp_path).data:
        assert reading.stored_source(values) is not None
        for derived in values + 1, values.T, values[1:], values.persist():
            assert reading.stored_source(derived) is None


@pytest.mark.parametrize("chunks", [(300, 250), (100, 125)])
def test_shards_are_decoded_directly_and_a_corrupt_index_is_refused(chunks, tmp_path):
    stored = zarr.create_array(tmp_path, data=VALUES, chunks=chunks, shards=(600, 250))
    whole = reading._box_decoder(stored)(stored, [range(700), range(500)])
    np.testing.assert_array_equal(whole, VALUES)
    stored[:300, :250] = 0  # Zarr leaves these chunks out of their shard.
    np.testing.assert_array_equal(reading.read_box(stored, np.s_[:, :]), stored[...])
    shard = bytearray((tmp_path / "c/0/1").read_bytes())
    shard[-20] ^= 1
    (tmp_path / "c/0/1").write_bytes(shard)
    with pytest.raises(ValueError, match="checksum"):
        reading.read_box(stored, np.s_[:, :])


def test_a_store_that_xarray_opened_is_read_directly_unless_it_is_decoded_or_cut(tmp_path):
    x = xr.DataArray(VALUES, dims=("a", "b"))
    encoding = {"packed": {"scale_factor": 2.0}}
    xr.Dataset({"plain": x, "packed": x}).to_zarr(tmp_path, encoding=encoding, consolidated=False)
    opened = xr.open_zarr(tmp_path, consolidated=False, chunks=None)
    for array, direct in (opened.plain, True), (opened.packed, False), (opened.plain[::-1], False):
        source = reading.stored_source(array.chunk().data)
        assert isinstance(source, zarr.Array) == direct
        np.testing.assert_array_equal(reading.read_box(source, np.s_[:, :]), array)

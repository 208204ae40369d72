import itertools
import re
from pathlib import Path

import fsspec
import numpy as np
import pytest
import zarr

from big_trcm.storage.arrays import Appender, create_array
from big_trcm.storage.output import Output
from big_trcm.storage.record import DamagedStoreError, read_record, read_verified


def write(location, value, *, fail=None, **options):
    with Output(location, **options).open() as group:
        create_array(group, "x", (4, 3), "float64", chunks=(2, 3))[...] = value
        if fail:
            raise fail


def read(location):
    group = zarr.open_group(location, mode="r")
    assert read_record(group)["arrays"] == ["x"]
    return read_verified(group["x"], ...)


def test_nothing_appears_before_the_commit(tmp_path):
    target = tmp_path / "new" / "out.zarr"
    output = Output(target)
    assert not list(tmp_path.iterdir())
    with output.open() as group:
        create_array(group, "x", (2,), "float32")[...] = [1, 2]
        assert not target.exists()
    np.testing.assert_array_equal(read(target), [1, 2])
    assert list(target.parent.iterdir()) == [target]


def test_chunks_of_nothing_but_nan_are_stored(tmp_path):
    write(tmp_path / "out.zarr", np.nan)
    assert zarr.open_array(tmp_path / "out.zarr/x", mode="r").nchunks_initialized == 2


def test_only_overwrite_replaces_a_store(tmp_path):
    target = tmp_path / "out.zarr"
    write(target, 1)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        Output(target)
    write(target, 2, overwrite=True)
    assert (read(target) == 2).all()
    assert list(tmp_path.iterdir()) == [target]


def test_an_empty_directory_and_a_file_url_are_fine(tmp_path):
    write(tmp_path.as_uri(), 1)
    assert (read(tmp_path) == 1).all()


@pytest.mark.parametrize("looks_like_a_store", [False, True])
def test_other_files_are_never_replaced(tmp_path, looks_like_a_store):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    if looks_like_a_store:
        zarr.open_group(tmp_path)
    for target in (tmp_path, notes):
        with pytest.raises(FileExistsError, match="Zarr store"):
            Output(target, overwrite=True)


@pytest.mark.parametrize("target", ["data/in.zarr", "data/in.zarr/x", "data", "link", "link/new"])
def test_an_output_may_not_overlap_an_input(tmp_path, monkeypatch, target):
    write(tmp_path / "data/in.zarr", 1)
    (tmp_path / "link").symlink_to(tmp_path / "data/in.zarr")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="overlaps the input"):
        Output(target, overwrite=True, sources=[(tmp_path / "data/in.zarr").as_uri()])
    Output("data/in.zarr2", sources=["data/in.zarr"])


def test_places_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        Output(tmp_path / "file" / "out.zarr")
    with pytest.raises(ValueError, match="Cannot write"):
        Output("http://127.0.0.1/out.zarr")


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_leaves_the_earlier_output(tmp_path, error):
    target = tmp_path / "out.zarr"
    write(target, 1)
    with pytest.raises(error):
        write(target, 2, overwrite=True, fail=error)
    assert (read(target) == 1).all()
    assert list(tmp_path.iterdir()) == [target]


def test_an_interrupt_between_the_renames_leaves_the_earlier_output(tmp_path, monkeypatch):
    target, rename = tmp_path / "out.zarr", Path.rename
    write(target, 1)

    def interrupted(path, new):
        if path.suffix == ".partial":
            raise KeyboardInterrupt
        return rename(path, new)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(target, 2, overwrite=True)
    assert (read(target) == 1).all()


def test_if_a_store_appears_meanwhile_neither_is_lost(tmp_path):
    target = tmp_path / "out.zarr"

    def race():
        with Output(target).open() as group:
            create_array(group, "x", (2,), "int8")[...] = 2
            write(target, 1)

    with pytest.raises(FileExistsError, match="finished store was left at"):
        race()
    assert (read(target) == 1).all()
    assert (read(next(tmp_path.glob(".*.partial"))) == 2).all()


def test_an_unwritten_chunk_stops_the_commit(tmp_path):
    output = Output(tmp_path / "out.zarr")
    with pytest.raises(DamagedStoreError, match="x/c/1 never arrived"), output.open() as group:
        create_array(group, "x", (4,), "int8", chunks=(2,))[:2] = 0
    assert not list(tmp_path.iterdir())


def test_without_rename_an_unfinished_store_is_refused(bucket):
    target = f"{bucket}/out.zarr"
    with pytest.raises(RuntimeError):
        write(target, 1, fail=RuntimeError)
    with pytest.raises(DamagedStoreError, match="unfinished"):
        read(target)
    write(target, 2, overwrite=True)
    assert (read(target) == 2).all()


def test_without_rename_the_earlier_output_lasts_until_the_commit(bucket):
    target, fs = f"{bucket}/out.zarr", fsspec.filesystem("s3", use_listings_cache=False)
    zarr.create_array(target, name="old", data=np.ones(3), zarr_format=2)
    with pytest.raises(RuntimeError):
        write(target, 2, overwrite=True, fail=RuntimeError)
    assert (zarr.open_array(f"{target}/old", mode="r")[:] == 1).all()
    write(target, 2, overwrite=True)
    assert (read(target) == 2).all()
    assert all("/out.zarr/" in file and "old" not in file for file in fs.find(bucket))


@pytest.mark.parametrize("n_copies", [2, 7, 9])
def test_without_rename_an_interrupted_replacement_loses_nothing(n_copies, bucket, monkeypatch):
    """The five files are copied aside, and then the five new ones over them."""
    target, s3 = f"{bucket}/out.zarr", type(fsspec.filesystem("s3"))
    write(target, 1)
    copy, count = s3._cp_file, itertools.count(1)

    async def failing_copy(*arguments, **options):
        if next(count) >= n_copies:
            raise ConnectionError
        await copy(*arguments, **options)

    monkeypatch.setattr(s3, "_cp_file", failing_copy)
    with pytest.raises(ConnectionError, match="finished store was left at"):
        write(target, 2, overwrite=True)
    if n_copies <= 5:
        assert (read(target) == 1).all()
        return
    with pytest.raises(DamagedStoreError, match="unfinished") as refusal:
        read(target)
    earlier, new = re.findall(r"named (\S+)[,.] ", str(refusal.value))
    assert (read(f"{bucket}/{earlier}") == 1).all()
    assert (read(f"{bucket}/{new}") == 2).all()


def test_without_rename_a_name_is_never_taken_for_a_pattern(bucket):
    write(f"{bucket}/run1.zarr", 1)
    write(f"{bucket}/run[1].zarr", 2)
    write(f"{bucket}/run[1].zarr", 3, overwrite=True)
    assert (read(f"{bucket}/run1.zarr") == 1).all()
    assert (read(f"{bucket}/run[1].zarr") == 3).all()
    assert len(fsspec.filesystem("s3", use_listings_cache=False).ls(bucket)) == 2


def test_damage_never_changes_a_number(tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 3))
    write(tmp_path, values)
    array, chunk = zarr.open_array(tmp_path / "x", mode="r"), tmp_path / "x/c/0/0"
    good = chunk.read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 4]) + good[i + 1 :] for i in range(len(good))]
    for damaged in [*flipped, good[:-4], good[:20], b""]:
        chunk.write_bytes(damaged)
        with pytest.raises(DamagedStoreError):
            read_verified(array, ...)


@pytest.mark.parametrize("lengths", [[], [3], [4], [1, 0, 9, 2, 5]])
def test_appender_stores_pieces_in_order(tmp_path, lengths):
    expected = np.arange(sum(lengths)) // 5  # starts with a chunk that equals the fill value
    with Output(tmp_path).open() as group:
        appender = Appender(group, "x", "int64", chunk_length=4)
        for piece in np.split(expected, np.cumsum(lengths, dtype=int)):
            appender.append(piece)
        appender.finish()
    np.testing.assert_array_equal(read(tmp_path), expected)

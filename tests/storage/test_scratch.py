import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from big_trcm.storage.media import medium_at
from big_trcm.storage.record import DamagedStoreError
from big_trcm.storage.scratch import ScratchDirectory
from tests.jobs import contents

VALUES = np.random.default_rng(0).normal(size=(3001, 7)).astype("f4")


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return tmp_path if request.param == "disk" else request.getfixturevalue("bucket")


@pytest.mark.parametrize(
    "values",
    [VALUES, VALUES.T, VALUES[:5], VALUES[:0], np.ones(2**13), np.ones(9999, "u1,f8")],
    ids=["tall", "strided", "small", "empty", "whole pages", "records"],
)
def test_any_run_of_rows_comes_back(values, place):
    directory = ScratchDirectory(medium_at(place))
    kept = pickle.loads(pickle.dumps(directory.put(values)))
    for rows in np.s_[:], np.s_[1:3], np.s_[2:2], np.s_[140:700], np.s_[-1:]:
        for read in kept[rows].load(), kept[rows].mapped():
            np.testing.assert_array_equal(read, values[rows])
            assert read.flags.writeable
            assert read.flags.aligned


def test_no_damage_changes_a_number(tmp_path):
    directory, rng = ScratchDirectory(medium_at(tmp_path)), np.random.default_rng(0)
    another = Path(directory.put(-VALUES).path).read_bytes()
    damages = [lambda data: bytes(len(data)), lambda data: data[:-1], lambda _: another]
    damages.append(lambda data: data[4096:8192] + data[:4096] + data[8192:])
    for at in [0, VALUES.nbytes - 1, VALUES.nbytes, *rng.integers(VALUES.nbytes, size=30)]:
        damages.append(lambda data, at=at: data[:at] + bytes([data[at] ^ 128]) + data[at + 1 :])
    for damage in damages:
        kept = directory.put(VALUES)
        kept.mapped()
        Path(kept.path).write_bytes(damage(Path(kept.path).read_bytes()))
        os.utime(kept.path, (0, 0))  # The file system's clock may not have ticked.
        for read in kept.load, kept.mapped, kept[1:].load:
            with pytest.raises(DamagedStoreError):
                read()


def test_a_late_write_leaves_nothing_behind(place):
    directory = ScratchDirectory(medium_at(place))
    on_worker = pickle.loads(pickle.dumps(directory))
    on_worker.put(VALUES)
    del directory
    with pytest.raises(FileNotFoundError, match="has been removed"):
        on_worker.put(VALUES)
    assert not contents(place)


def test_scratch_is_removed_whatever_its_name(place):
    directory = ScratchDirectory(medium_at(f"{place}/run[1]"))
    directory.put(VALUES)
    directory.remove()
    assert not contents(place)


@pytest.mark.parametrize("scratch", [__file__, "http://127.0.0.1/scratch"])
def test_what_is_no_place_for_scratch(scratch):
    with pytest.raises(NotADirectoryError, match="must be a directory"):
        medium_at(scratch)

"""Scratch space: raw arrays in a directory that lives as long as anything refers to it.

A file holds an array's bytes and then a checksum for each page of them, so that any run of rows
can be read and checked by itself.
"""

import errno
import functools
import math
import mmap
import threading
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from big_trcm.storage.locations import shown
from big_trcm.storage.media import Medium
from big_trcm.storage.record import DamagedStoreError

_PAGE = 4096
_WORD = np.dtype("<u8")
# Reading all of so small a file costs less than a second request, for its checksums.
_READ_WHOLE = 8 * _PAGE


@dataclass(frozen=True)
class ScratchFile:
    """A file with ``nbytes`` of data. It is written once and never changed."""

    medium: Medium
    path: str
    nbytes: int

    @property
    def n_pages(self) -> int:
        return -(-self.nbytes // _PAGE)

    @property
    def size(self) -> int:
        return self.nbytes + _WORD.itemsize * self.n_pages

    def write(self, data: np.ndarray) -> None:
        checksums = (_page_sums(data) ^ self._salts()).astype(_WORD)
        self.medium.write(self.path, [data, checksums.view(np.uint8)])

    def read(self, start: int, stop: int) -> np.ndarray:
        """A range of the data, once the pages that it touches have passed their checks."""
        if self.nbytes <= _READ_WHOLE or stop - start == self.nbytes:
            return self.checked(self.raw(0, self.size))[start:stop]
        first, last = start // _PAGE, -(-stop // _PAGE)
        pages = self.raw(first * _PAGE, min(last * _PAGE, self.nbytes))
        self._compare(pages, _stored_sums(self)[first:last])
        return pages[start - first * _PAGE : stop - first * _PAGE]

    def raw(self, start: int, stop: int) -> np.ndarray:
        try:
            data = self.medium.read(self.path, start, stop)
        except FileNotFoundError:
            raise self.damaged("is missing, or out of this process's sight") from None
        if len(data) != stop - start:
            raise self.damaged("is cut short")
        return data

    def checked(self, whole: np.ndarray) -> np.ndarray:
        """The data among all the bytes of the file."""
        self._compare(whole[: self.nbytes], self.sums_in(whole[self.nbytes :]))
        return whole[: self.nbytes]

    def sums_in(self, checksums: np.ndarray) -> np.ndarray:
        return checksums.view(_WORD) ^ self._salts()

    def damaged(self, how: str) -> DamagedStoreError:
        return DamagedStoreError(
            f"The scratch file {shown(self.path)} {how}. Run the job again, with scratch= a place "
            "that every worker sees and nothing else cleans."
        )

    def _compare(self, pages: np.ndarray, sums: np.ndarray) -> None:
        if _page_sums(pages).tobytes() != sums.tobytes():
            raise self.damaged("fails its checksum")

    def _salts(self) -> np.ndarray:
        """These tie a page to its file and place, and keep a file of zeros from passing."""
        return np.arange(self.n_pages, dtype=np.uint64) + np.uint64(int(self.path[-15:], 16))


def _page_sums(data: np.ndarray) -> np.ndarray:
    """The sum of each page's words. Unlike a CRC, that runs at the speed of memory."""
    whole = len(data) // _PAGE * _PAGE
    sums = np.add.reduce(data[:whole].view(_WORD).reshape(-1, _PAGE // _WORD.itemsize), axis=1)
    if whole == len(data):
        return sums
    last = np.frombuffer(data[whole:].tobytes().ljust(_PAGE, b"\0"), _WORD)
    return np.concatenate([sums, np.add.reduce(last, keepdims=True)])


@functools.lru_cache(maxsize=512)
def _stored_sums(file: ScratchFile) -> np.ndarray:
    return file.sums_in(file.raw(file.nbytes, file.size))


def _mapping(file: ScratchFile) -> np.ndarray:
    with Path(file.path).open("rb") as stream:
        return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


@functools.lru_cache(maxsize=2**14)
def _check_once(file: ScratchFile, size: int, _modified: int) -> None:
    if size != file.size:
        raise file.damaged("is cut short")
    file.checked(_mapping(file))


@dataclass(frozen=True)
class ScratchArray:
    """Rows of a C-ordered array in a scratch file. Slicing reads nothing."""

    file: ScratchFile
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def path(self) -> str:
        return self.file.path

    def __getitem__(self, rows: slice) -> "ScratchArray":
        start, stop, _ = rows.indices(self.shape[0])
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return ScratchArray(self.file, self.dtype, (stop - start, *self.shape[1:]), offset)

    def load(self) -> np.ndarray:
        if not (nbytes := self.nbytes):
            return np.empty(self.shape, self.dtype)
        data = self.file.read(self.offset, self.offset + nbytes)
        return np.ndarray(self.shape, self.dtype, data)

    def mapped(self) -> np.ndarray:
        """The same without a copy, where a disk allows it. For arrays that are read many times:
        a process checks the file only when it is new or has been touched."""
        if self.file.medium.is_remote or not self.nbytes or not Path(self.path).exists():
            return self.load()
        status = Path(self.path).stat()
        _check_once(self.file, status.st_size, status.st_mtime_ns)
        return np.ndarray(self.shape, self.dtype, _mapping(self.file), self.offset)


class ScratchDirectory:
    """A directory that is removed with the object that made it. Copies sent to workers only
    point to it."""

    def __init__(self, medium: Medium) -> None:
        self.medium, self.path = medium, medium.make_directory()
        self.remove = weakref.finalize(self, medium.remove_directory, self.path)
        if medium.is_remote:
            _removed_before_exit().add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"medium": self.medium, "path": self.path}

    def put(self, values: np.ndarray) -> ScratchArray:
        # A fresh name each time, so that a task that runs twice never rewrites a file in use.
        file = ScratchFile(self.medium, f"{self.path}/{uuid.uuid4().hex}", values.nbytes)
        try:
            if file.nbytes:
                file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        except FileNotFoundError:
            raise FileNotFoundError(
                f"The scratch directory {shown(self.path)} has been removed, or this process "
                "cannot see it. Pass scratch= a place that every worker sees."
            ) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.add_note(f"{self.medium.location} is full. Pass scratch= a larger disk.")
            raise
        return ScratchArray(file, values.dtype, values.shape)


@functools.cache
def _removed_before_exit() -> weakref.WeakSet[ScratchDirectory]:
    """A finalizer would run after Python has stopped the thread pools that requests need."""
    directories: weakref.WeakSet[ScratchDirectory] = weakref.WeakSet()
    register = threading._register_atexit  # type: ignore[attr-defined]
    register(lambda: [directory.remove() for directory in list(directories)])
    return directories

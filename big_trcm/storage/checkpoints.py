"""The files of a checkpoint. Each is written once, under a new name, and ends in a checksum."""

import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from big_trcm.storage import locations

VERSION = 1

_MAGIC = b"big_trcm checkpoint "
_SUFFIX = ".big_trcm"
_OWN_FILE = re.compile(rf"(job|data|\d+-\d+-[0-9a-f]+(\.\d+)?){re.escape(_SUFFIX)}")


class BrokenFileError(OSError):
    """A file of a checkpoint is absent, was cut short, or fails its checksum."""


class Folder:
    """The directory or URL of a checkpoint. Workers get a copy. Names come without the suffix."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._fs, self._path = locations.filesystem(location, None)

    def __str__(self) -> str:
        return locations.shown(self.location)

    def listing(self) -> tuple[list[str], list[str]]:
        """The checkpoint's own files, and whatever else is there."""
        fs, path = self._fs, self._path
        if fs.isfile(path):
            raise NotADirectoryError(
                f"The checkpoint {self} is a file, which is never replaced. Give a new or "
                "empty directory."
            )
        entries = fs.ls(path, detail=False) if fs.exists(path) else []
        names = {each.rstrip("/").removeprefix(path).lstrip("/") for each in entries} - {""}
        own = set(filter(_OWN_FILE.fullmatch, names))
        return sorted(name.removesuffix(_SUFFIX) for name in own), sorted(names - own)

    def create(self) -> bool:
        """Make a local directory, and tell whether it is new. Object stores need none."""
        if locations.is_url(self.location) or Path(self.location).exists():
            return False
        Path(self.location).mkdir(parents=True)
        return True

    def write(self, name: str, header: Any, arrays: Iterable[np.ndarray] = ()) -> None:
        with self._fs.open(self._file(name), "wb") as file:
            summed = _Summed(file)
            summed.write(b"%s%d\n%s\n" % (_MAGIC, VERSION, json.dumps(header).encode()))
            for array in arrays:
                # Products round differently in C and in Fortran order, so a view keeps its own.
                whole = array if array.flags.forc else array.copy("K")
                np.lib.format.write_array(summed, whole, allow_pickle=False)
            file.write(summed.checksum.to_bytes(4))
            if not locations.is_url(self.location):
                # The state before this one is removed next.
                file.flush()
                os.fsync(file.fileno())

    def read(self, name: str) -> tuple[Any, list[np.ndarray]]:
        try:
            content = self._fs.cat_file(self._file(name))
        except FileNotFoundError as error:
            raise BrokenFileError(f"{name}{_SUFFIX} is missing") from error
        stream, end = io.BytesIO(content), len(content) - 4
        version = re.fullmatch(rb"%s(\d+)\n" % _MAGIC, stream.readline(64))
        if version and int(version[1]) != VERSION:
            raise ValueError(
                f"The checkpoint {self} has format version {int(version[1])}, but this "
                f"release of big_trcm reads version {VERSION}. Resume with the release that wrote "
                "it, or remove it to start afresh."
            )
        if not version or zlib.crc32(memoryview(content)[:end]).to_bytes(4) != content[end:]:
            raise BrokenFileError(f"{name}{_SUFFIX} is unfinished or damaged")
        header, arrays = json.loads(stream.readline()), []
        while stream.tell() < end:
            arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
        return header, arrays

    def remove(self, names: Sequence[str]) -> None:
        """In this order."""
        for name in names:
            with suppress(FileNotFoundError):
                self._fs.rm_file(self._file(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            Path(self.location).rmdir()

    def _file(self, name: str) -> str:
        return f"{self._path}/{name}{_SUFFIX}"


class _Summed:
    """Passes bytes on to a file, and keeps their CRC-32."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0

    def write(self, content: bytes) -> None:
        self._file.write(content)
        self.checksum = zlib.crc32(content, self.checksum)

"""What scratch can lie on: a disk or an object store. Each does the same few things its way."""

import math
import os
import shutil
import tempfile
import threading
import uuid
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeAlias

import fsspec
import numpy as np

from big_trcm.storage import locations
from big_trcm.storage.locations import Location

_PREFIX = "big_trcm-"
# An object store has no directories, so this object stands for one.
_MARKER = "in-use"


@dataclass(frozen=True)
class Disk:
    """A directory on a mounted file system."""

    location: str
    is_remote: ClassVar[bool] = False

    def free_bytes(self) -> float:
        return shutil.disk_usage(self.location).free

    def make_directory(self) -> str:
        return tempfile.mkdtemp(prefix=_PREFIX, dir=self.location)

    def remove_directory(self, directory: str) -> None:
        # Once it has another name, a task that is still running can add nothing to it.
        with suppress(OSError):
            directory = str(Path(directory).rename(f"{directory}.removed"))
        shutil.rmtree(directory, ignore_errors=True)

    def write(self, path: str, parts: Sequence[np.ndarray]) -> None:
        with Path(path).open("wb") as file:
            file.writelines(part.data for part in parts)

    def read(self, path: str, start: int, stop: int) -> np.ndarray:
        """A range of bytes, or as much of it as there is."""
        data, done = np.empty(stop - start, np.uint8), 0
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs as much as the read)
            file.seek(start)
            while done < len(data) and (count := file.readinto(data[done:].data)):
                done += count
        return data[:done]


@dataclass(frozen=True)
class ObjectStore:
    """A prefix in an object store. ``fs`` takes the driver's settings along to the workers."""

    location: str
    fs: fsspec.AbstractFileSystem
    is_remote: ClassVar[bool] = True

    def free_bytes(self) -> float:
        return math.inf

    def make_directory(self) -> str:
        directory = f"{self.location}/{_PREFIX}{uuid.uuid4().hex[:12]}"
        self.fs.pipe_file(f"{directory}/{_MARKER}", b"")
        return directory

    def remove_directory(self, directory: str) -> None:
        if threading.current_thread() is threading.main_thread():
            self._remove(directory)
        else:  # The garbage collector may have interrupted the thread that serves requests.
            threading.Thread(target=self._remove, args=(directory,), daemon=False).start()

    def write(self, path: str, parts: Sequence[np.ndarray]) -> None:
        self.fs.pipe_file(path, b"".join(part.data for part in parts))
        # The marker is removed first, so either the removal lists this object or we do this.
        if not self.fs.exists(f"{path.rpartition('/')[0]}/{_MARKER}"):
            self.fs.rm_file(path)
            raise FileNotFoundError(path)

    def read(self, path: str, start: int, stop: int) -> np.ndarray:
        """A range of bytes, or as much of it as there is."""
        return np.frombuffer(self.fs.cat_file(path, start=start, end=stop), np.uint8).copy()

    def _remove(self, directory: str) -> None:
        try:
            self.fs.rm_file(f"{directory}/{_MARKER}")
            locations.remove_files(self.fs, self.fs.find(directory))
        except Exception as error:  # Each store has its own, and none may hide the job's.
            message = f"Could not remove the scratch at {locations.shown(directory)}: {error}"
            warnings.warn(message, stacklevel=1)


Medium: TypeAlias = Disk | ObjectStore


def medium_at(scratch: Location) -> Medium:
    """The medium that a path or URL names. A missing local directory is created."""
    location = locations.resolve(scratch)
    if locations.is_web(location) or Path(location).is_file():
        raise NotADirectoryError(
            f"scratch={locations.shown(os.fspath(scratch))!r} must be a directory, or a URL within "
            "an object store such as s3://bucket/scratch."
        )
    if locations.is_url(location):
        return ObjectStore(location, locations.filesystem(location, None)[0])
    Path(location).mkdir(parents=True, exist_ok=True)
    return Disk(location)

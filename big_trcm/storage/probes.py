"""Finding out, before a job starts, whether a process can write where the job will."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import fsspec

from big_trcm.storage import locations
from big_trcm.storage.locations import StorageOptions


@dataclass(frozen=True)
class Probe:
    """A file that the driver wrote. Calling it raises unless this process sees it, and can
    write beside it."""

    fs: fsspec.AbstractFileSystem
    path: str

    def __call__(self) -> None:
        if not self.fs.exists(self.path):
            raise FileNotFoundError("it does not see what the driver writes there")
        self.fs.pipe_file(own := f"{self.path}-{uuid4().hex[:8]}", b"")
        self.fs.rm_file(own)


@contextmanager
def probe_in(directory: str, options: StorageOptions = None) -> Iterator[Probe]:
    """Keep a probe in a resolved directory, or on a disk in the nearest parent that exists."""
    if not locations.is_url(directory):
        directory = str(
            next(at for at in (Path(directory), *Path(directory).parents) if at.exists())
        )
    fs, path = locations.filesystem(f"{directory}/.big_trcm-{uuid4().hex[:12]}.probe", options)
    try:
        fs.pipe_file(path, b"")
    except OSError as error:
        raise type(error)(
            f"Cannot write in {locations.shown(directory)} ({error}). Check the spelling, that the "
            "bucket or disk is there, and the right to write to it."
        ) from error
    try:
        yield Probe(fs, path)
    finally:
        fs.rm_file(path)

"""The one way to write a store: whole or not at all, and never over an input."""

import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
import zarr

from big_trcm.storage import locations
from big_trcm.storage.locations import Location, StorageOptions, shown
from big_trcm.storage.probes import probe_in
from big_trcm.storage.record import RECORD, DamagedStoreError, begin_record, complete_record

# Metadata, chunks, a chunk whose write was cut short, and what a file browser leaves behind.
_STORE_FILE = re.compile(
    r"zarr\.json|\.z(array|attrs|group|metadata)|(c|\d+)(\.\d+)*|.*\.partial|\.DS_Store"
)
# Both hold the completion record: the root has a consolidated copy.
_DOCUMENTS = {f"{RECORD}/zarr.json", "zarr.json"}


class Output:
    """A place to write a Zarr store, checked before any work is done. Nothing is created yet.

    Parameters
    ----------
    location : path or URL
        Where the store will be. An empty directory counts as free.
    overwrite : bool
        Whether to replace a Zarr store that is there. Nothing else is ever replaced.
    sources : iterable of paths or URLs
        The job's inputs. The output may not be one of them, lie inside one, or contain one.
    storage_options : mapping, optional
        Passed to the fsspec file system of a URL.

    Raises
    ------
    FileExistsError
        If something is there that may not be replaced.
    ValueError
        If the output overlaps a source, or is a web address.
    PermissionError, NotADirectoryError, FileNotFoundError
        If the store could not be created.
    """

    def __init__(
        self,
        location: Location,
        *,
        overwrite: bool = False,
        sources: Iterable[Location] = (),
        storage_options: StorageOptions = None,
    ) -> None:
        self.location = locations.resolve(location)
        self.overwrite = overwrite
        self.storage_options = storage_options
        for source in map(locations.resolve, sources):
            if locations.overlap(self.location, source):
                raise ValueError(
                    f"The output {self} overlaps the input {shown(source)}, which writing "
                    "would damage. Choose an output elsewhere."
                )
        _check_writable(self.location, storage_options)
        self._fs, self._path = locations.filesystem(self.location, storage_options)
        self._check_occupant()

    def __str__(self) -> str:
        return shown(self.location)

    @contextmanager
    def open(self) -> Iterator[zarr.Group]:
        """Yield a new group to fill, and commit it if the block ends without an exception.

        Create its arrays with `create_array` or `Appender`. A store that was there stays as it
        was until the commit.
        """
        remote = locations.is_url(self.location)
        # Without a rename, building elsewhere costs a copy: worth it only to protect a store.
        in_place = remote and not self._check_occupant()
        draft = self.location if in_place else self._sibling("partial")
        try:
            store = locations.open_store(draft, self.storage_options, read_only=False)
            group = begin_record(store)
            yield group
            complete_record(group, self._check_chunks(group, draft))
        except BaseException:
            if not remote:
                shutil.rmtree(draft, ignore_errors=True)
            elif not in_place:
                self._discard(draft)
            raise
        if in_place:
            return
        try:
            self._check_occupant()  # the job may have taken hours
            (self._copy_over if remote else self._rename_over)(draft)
        except BaseException as error:
            error.add_note(f"The finished store was left at {shown(draft)}.")
            raise

    def _check_occupant(self) -> bool:
        """Tell whether there is a store to replace; raise if something there must stay."""
        fs, path = self._fs, self._path
        if not fs.exists(path) or (fs.isdir(path) and not fs.ls(path)):
            return False
        if not locations.holds_zarr(self.location, self.storage_options):
            raise FileExistsError(
                f"{self} exists and is not a Zarr store, so it is never replaced. "
                "Choose another output, or remove it yourself."
            )
        if not self.overwrite:
            raise FileExistsError(
                f"{self} already exists. Pass overwrite=True to replace it, or choose "
                "another output."
            )
        # One mistyped `zarr.open` makes any directory look like a store.
        for file in self._files(self.location):
            if not _STORE_FILE.fullmatch(file.rpartition("/")[2]):
                raise FileExistsError(
                    f"{self} holds {file}, which is no part of a Zarr store and would "
                    "be lost. Move that file, or choose another output."
                )
        return True

    def _check_chunks(self, group: zarr.Group, draft: str) -> list[str]:
        """Return the names of the arrays, once every chunk of each is seen to be there."""
        files = self._files(draft)
        for file in files:
            if file.endswith(".partial"):  # from a worker that died while it wrote a chunk
                with suppress(FileNotFoundError):
                    self._fs.rm_file(f"{self._within(draft)}/{file}")
        arrays = {
            name: node
            for name, node in group.members(max_depth=None)
            if isinstance(node, zarr.Array)
        }
        for name, array in arrays.items():
            grid = [math.ceil(n / size) for n, size in zip(array.shape, array.chunks, strict=True)]
            for position in np.ndindex(*grid):
                if (key := f"{name}/{array.metadata.encode_chunk_key(position)}") not in files:
                    raise DamagedStoreError(
                        f"{self} was not written, because chunk {key} never arrived. "
                        "On a cluster, choose an output that every worker shares with this process."
                    )
        return sorted(arrays)

    def _rename_over(self, draft: str) -> None:
        target, earlier = Path(self.location), Path(self._sibling("replaced"))
        try:
            if target.exists():
                target.rename(earlier)
            Path(draft).rename(target)
        except BaseException:
            if earlier.exists() and not target.exists():
                earlier.rename(target)
            raise
        shutil.rmtree(earlier, ignore_errors=True)

    def _copy_over(self, draft: str) -> None:
        """Replace a store without a rename. Until that is done it reads as unfinished, and the
        earlier store and the new one both lie whole beside it."""
        fs, target, earlier = self._fs, self._path, self._sibling("replaced")
        try:
            self._copy(self.location, earlier)
        except BaseException:
            self._discard(earlier)
            raise
        names = {"replacement": locations.split(draft)[1], "replaced": locations.split(earlier)[1]}
        unfinished: dict = {}
        begin_record(zarr.storage.MemoryStore(unfinished), **names)
        for document in sorted(_DOCUMENTS):
            fs.pipe_file(f"{target}/{document}", unfinished[document].to_bytes())
        old = self._files(self.location) - _DOCUMENTS
        locations.remove_files(fs, [f"{target}/{file}" for file in old])
        self._copy(draft, self.location)
        self._discard(draft)
        self._discard(earlier)

    def _copy(self, source: str, target: str) -> None:
        """Within the object store, and last of all what says that the store is complete."""
        files, roots = self._files(source), (self._within(source), self._within(target))
        for some in filter(None, (files - _DOCUMENTS, files & _DOCUMENTS)):
            self._fs.copy(*([f"{root}/{file}" for file in sorted(some)] for root in roots))

    def _discard(self, sibling: str) -> None:
        with suppress(OSError):  # The output, or the error that came first, matters more.
            locations.remove_files(self._fs, self._fs.find(self._within(sibling)))

    def _sibling(self, suffix: str) -> str:
        parent, name = locations.split(self.location)
        return locations.resolve(f"{parent}/.{name[:50]}.{uuid4().hex[:12]}.{suffix}")

    def _within(self, location: str) -> str:
        return locations.filesystem(location, self.storage_options)[1]

    def _files(self, location: str) -> set[str]:
        root = self._within(location)
        return {file.removeprefix(f"{root}/") for file in self._fs.find(root)}


def _check_writable(location: str, options: StorageOptions) -> None:
    if locations.is_url(location):
        if locations.is_web(location) or not (prefix := locations.split(location)[0]):
            raise ValueError(
                f"Cannot write a store at {shown(location)}. Give a local path, or a URL "
                "within an object store, such as s3://bucket/name.zarr."
            )
        with probe_in(prefix, options):
            return
    parent = next((path for path in Path(location).parents if path.exists()), Path(location))
    if not parent.is_dir():
        raise NotADirectoryError(
            f"Cannot create {location}, because {parent} is a file. Choose another output."
        )
    # A rename would replace even a store that its owner has made read-only.
    for directory in filter(Path.is_dir, (parent, Path(location))):
        if not os.access(directory, os.W_OK | os.X_OK):
            raise PermissionError(
                f"Cannot write {location}, because {directory} is not writable. Choose another "
                "output."
            )

"""Paths and URLs: one spelling for each place, and the Zarr store that lives there."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import fsspec
from fsspec.registry import known_implementations
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, WrapperStore

Location: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_NODE_DOCUMENTS = ("zarr.json", ".zgroup", ".zarray")


def resolve(location: Location) -> str:
    """Return a URL, or an absolute path with its links followed.

    Workers need not share our working directory. ``file://`` URLs become paths, because only
    Zarr's local store writes a chunk atomically.
    """
    text = os.fspath(location)
    if text.startswith(("file://", "local://")):
        text = fsspec.url_to_fs(text)[1]
    return text.rstrip("/") if is_url(text) else str(Path(text).expanduser().resolve())


def is_url(location: str) -> bool:
    """Tell a URL from a local path."""
    return "://" in location


def is_web(location: str) -> bool:
    """Tell whether a location is a web address, which can only be read."""
    return location.startswith(("http://", "https://"))


def shown(location: str) -> str:
    """Return a location for a message, without the password or the query that a URL may have."""
    if not is_url(location):
        return location
    return re.sub(r"\?[^/]*=.*", "?...", re.sub(r"(://[^/:@]*):[^/]*@", r"\1:...@", location))


def filesystem(location: str, options: StorageOptions) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of a resolved location, and the path within it.

    It has fsspec's configuration merged into its ``storage_options``, and keeps them when pickled.
    """
    if not is_url(location):
        return fsspec.filesystem("file"), Path(location).as_posix()
    # A cached listing would not show what Zarr or a worker has written since.
    return fsspec.url_to_fs(location, **{"use_listings_cache": False, **(options or {})})


def remove_files(fs: fsspec.AbstractFileSystem, paths: Sequence[str]) -> None:
    """Remove exactly these. ``rm`` works in bulk, but takes run[1] for a pattern of run1."""
    if any(map(glob.has_magic, paths)):
        for path in paths:
            fs.rm_file(path)
    elif paths:
        fs.rm(list(paths))


def split(location: str) -> tuple[str, str]:
    """Return the parent and the name of a resolved location; a host has no parent."""
    if not is_url(location):
        return str(Path(location).parent), Path(location).name
    parent, _, name = location.rpartition("/")
    return (parent, name) if is_url(parent) and "::" not in location else ("", name)


def overlap(first: str, second: str) -> bool:
    """Tell whether two resolved locations are the same, or one lies inside the other."""
    a, b = _parts(first), _parts(second)
    return a[: len(b)] == b[: len(a)]


def _parts(location: str) -> tuple[str, ...]:
    if not is_url(location):
        return Path(location).parts
    if "::" in location:  # In a chain, such as simplecache::s3://..., the last link holds the data.
        return _parts(resolve(location.rpartition("::")[2]))
    protocol, _, path = location.partition("://")
    # One store may go by several names, as s3 and s3a do.
    store = known_implementations.get(protocol, {}).get("class", protocol)
    return (store, *filter(None, path.split("/")))


def holds_zarr(location: str, options: StorageOptions) -> bool:
    """Tell whether a Zarr group or array starts at a resolved location."""
    fs, path = filesystem(location, options)
    return any(fs.exists(f"{path}/{document}") for document in _NODE_DOCUMENTS)


def open_store(location: str, options: StorageOptions, *, read_only: bool = True) -> Store:
    """Return the Zarr store at a resolved location, without touching it."""
    if is_url(location):
        return FsspecStore.from_url(location, dict(options or {}), read_only=read_only)
    return LocalStore(location, read_only=read_only)


def locate(store: Store) -> str | None:
    """Return the resolved location of a store, or None if it has none, as in memory."""
    if isinstance(store, WrapperStore):
        return locate(store._store)
    if isinstance(store, FsspecStore):
        return resolve(store.fs.unstrip_protocol(store.path)) if store.path else None
    return resolve(store.root) if isinstance(store, LocalStore) else None

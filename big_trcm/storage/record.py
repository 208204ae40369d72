"""The completion record, and reading a store that has one."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.core.sync import sync
from zarr.storage import StorePath, WrapperStore

from big_trcm.storage.locations import locate, shown

VERSION = 1

#: The subgroup whose attributes are the record. Among the root's own attributes, xarray would
#: carry the record into copies that it is not true of.
RECORD = "_big_trcm"


class DamagedStoreError(OSError):
    """A store written by this library is unfinished, or has lost or corrupted a chunk.

    Examples
    --------
    >>> import pathlib, shutil, tempfile
    >>> from big_trcm import load, svd
    >>> store = pathlib.Path(tempfile.mkdtemp())
    >>> svd([[3, 0], [0, 4]], rank=1).save(store / "svd.zarr")
    >>> shutil.rmtree(store / "svd.zarr/s/c")
    >>> try:
    ...     load(store / "svd.zarr")
    ... except DamagedStoreError:
    ...     print("A chunk is lost.")
    A chunk is lost.
    >>> shutil.rmtree(store)
    """


def begin_record(store: Store, **notes: str) -> zarr.Group:
    """Create a root group, marked unfinished until `complete_record` is called."""
    attributes: dict[str, Any] = {"version": VERSION, "complete": False, **notes}
    zarr.create_group(store, path=RECORD, zarr_format=3, attributes=attributes)
    return zarr.open_group(store, mode="r+", zarr_format=3)


def record_content(group: zarr.Group, content: Mapping[str, Any]) -> None:
    """Note in the record of an unfinished group what its arrays add up to."""
    group[RECORD].update_attributes({"content": content})


def complete_record(group: zarr.Group, arrays: list[str]) -> None:
    """Declare a group finished, with every chunk of ``arrays`` present."""
    group[RECORD].update_attributes({"arrays": arrays, "complete": True})
    with warnings.catch_warnings():
        # Zarr warns that this is an extension of format 3; xarray warns if it is not there.
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        zarr.consolidate_metadata(group.store, zarr_format=3)


def read_record(group: zarr.Group) -> Mapping[str, Any] | None:
    """Return the checked completion record of a group, or None if we did not write it."""
    holder = group.get(RECORD) if group.metadata.zarr_format == 3 else None
    if holder is None:
        return None
    record = holder.attrs.asdict()
    if record.get("version") != VERSION:
        raise ValueError(
            f"{describe(group)} has format version {record.get('version')!r}, but this release "
            f"of big_trcm reads version {VERSION}. Upgrade big_trcm to open it."
        )
    if record.get("complete") is not True and "replaced" in record:
        raise DamagedStoreError(
            f"{describe(group)} is unfinished: it is being replaced, or that was interrupted. "
            f"Beside it lie the earlier store, named {record['replaced']}, and the new one, named "
            f"{record['replacement']}. Both are whole."
        )
    if record.get("complete") is not True:
        raise DamagedStoreError(
            f"{describe(group)} is unfinished: the job that writes it has failed or is still "
            "running. Wait for it, or run it again with overwrite=True."
        )
    return record


def describe(node: zarr.Array | zarr.Group) -> str:
    """Say where an array or group is, for a message."""
    return shown(f"{locate(node.store) or node.store}/{node.path}".rstrip("/"))


def is_in_sight(array: zarr.Array) -> bool:
    """Tell whether this process finds the metadata of an array that another may have opened."""
    document = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
    return sync((array.store_path / document).exists())


def check_in_sight(array: zarr.Array) -> None:
    """Raise if it does not, since every chunk would then seem to be absent."""
    if not is_in_sight(array):
        raise FileNotFoundError(
            f"{describe(array)} has been removed, or is not shared with this process"
        )


def read_verified(array: zarr.Array, selection: Any) -> np.ndarray:
    """Read from an array that we wrote, raising if a chunk is absent or fails its checksum."""
    path = StorePath(_NoMissingChunks(array.store), array.path)
    strict: Any = zarr.AsyncArray(array.metadata, path)
    try:
        values = zarr.Array(strict)[selection]
    except (FileNotFoundError, RuntimeError, ValueError) as error:  # the last two: from codecs
        remedy = "Restore it from a copy, or write it again."
        if not is_in_sight(array):
            remedy = f"If this process is a worker, put the store where it can see it. {remedy}"
        raise DamagedStoreError(f"{describe(array)} is damaged ({error}). {remedy}") from error
    return np.asarray(values, array.dtype)


class _NoMissingChunks(WrapperStore[Store]):
    """Raises where Zarr would quietly put the fill value in place of a chunk."""

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer:
        chunk = await super().get(key, prototype, byte_range)
        if chunk is None:
            raise FileNotFoundError(f"chunk {key} is missing")
        return chunk

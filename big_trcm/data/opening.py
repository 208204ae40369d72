"""Opening an array in a Zarr store or a NetCDF file."""

import os
import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr
import zarr
from xarray.backends import list_engines
from zarr.abc.store import Store
from zarr.errors import ContainsArrayError, GroupNotFoundError
from zarr.storage import FsspecStore, LocalStore

from big_trcm.data.conventions import choose_variable, decode_labels, decode_values, named_by
from big_trcm.data.lazy import chunked
from big_trcm.data.loading import Loader, find_array
from big_trcm.data.zarr_variables import lazy_variable
from big_trcm.storage import locations
from big_trcm.storage.locations import Location, StorageOptions
from big_trcm.storage.record import RECORD, describe, read_record


def open_array(
    source: Location | zarr.Array | zarr.Group,
    variable: Hashable | None = None,
    *,
    storage_options: StorageOptions = None,
    missing_value: float | None = None,
) -> xr.DataArray:
    """Open an array in a Zarr store or a NetCDF file, lazily and with its CF encoding decoded.

    Only metadata and coordinates are read. The Dask chunks are whole multiples of the stored
    chunks, or of the shards if there are any.

    Parameters
    ----------
    source : path, URL, zarr.Array or zarr.Group
        A Zarr group or array of format 2 or 3, or a NetCDF file.
    variable : str, optional
        The array to open, as ``"name"`` or ``"group/name"``. Needed only if there are several
        besides coordinates, cell bounds and scalars.
    storage_options : mapping, optional
        Passed to the fsspec file system of a URL, such as ``{"anon": True}``.
    missing_value : float, optional
        A stored number that marks a missing cell, besides those that the metadata declares.

    Returns
    -------
    xarray.DataArray
        Backed by Dask, with NaN in the missing cells.

    Raises
    ------
    FileNotFoundError
        If there is nothing at ``source``.
    ValueError
        If ``source`` is neither Zarr nor NetCDF, or ``variable`` is absent or ambiguous.
    DamagedStoreError
        If this library wrote the store and did not finish. A lost or corrupt chunk of such a
        store raises the same error when it is read.

    Examples
    --------
    >>> stored = zarr.create_array({}, data=np.array([[1, -999], [3, 4]], dtype="int16"))
    >>> stored.attrs.update(scale_factor=0.5, missing_value=-999)
    >>> open_array(stored).to_numpy()
    array([[0.5, nan],
           [1.5, 2. ]])
    """
    if isinstance(source, zarr.Array | zarr.Group):
        if not isinstance(source.store, LocalStore):
            return _open_zarr(*_within_our_group(source), variable, missing_value)
        source = source.store.root / source.path
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"open_array needs a path, a URL, or a Zarr array or group, not an object of type "
            f"{type(source).__name__}. Arrays in memory need no opening: pass them as they are."
        )
    location = locations.resolve(source)
    if locations.holds_zarr(location, storage_options):
        root, path = _zarr_root(location, storage_options)
        store = locations.open_store(root, storage_options)
        array = _open_zarr(store, path, variable, missing_value)
    else:
        array = _open_netcdf(location, storage_options, variable, missing_value)
    array.encoding["source"] = location
    return array


def _zarr_root(location: str, options: StorageOptions) -> tuple[str, str]:
    """Step from an array up to its group, which has the coordinates and the completion record."""
    parent, name = locations.split(location)
    if parent and locations.holds_zarr(parent, options):
        node = zarr.open(locations.open_store(location, options), mode="r")
        if isinstance(node, zarr.Array):
            return parent, name
    return location, ""


def _within_our_group(node: zarr.Array | zarr.Group) -> tuple[Store, str]:
    """Do the same for an array of ours that was opened by its own URL."""
    store = node.store
    if isinstance(node, zarr.Array) and isinstance(store, FsspecStore) and not node.path:
        parent, _, name = store.path.rstrip("/").rpartition("/")
        above = FsspecStore(store.fs, read_only=True, path=parent)
        with suppress(OSError, ValueError):  # The right to read may end at the array.
            if parent and RECORD in zarr.open_group(above, mode="r"):
                return above, name
    return store, node.path


def _open_zarr(
    store: Store, path: str, variable: Hashable | None, missing_value: float | None
) -> xr.DataArray:
    node = zarr.open(store, path=path, mode="r")
    if isinstance(node, zarr.Group):
        return _open_member(node, variable, missing_value)
    if variable not in (None, node.basename):
        raise ValueError(
            f"{describe(node)} is a single array, with no variable {variable!r} in it. "
            "Leave `variable` out."
        )
    if path:
        with suppress(GroupNotFoundError, ContainsArrayError):
            group = zarr.open_group(store, path=path.rpartition("/")[0], mode="r")
            return _open_member(group, node.basename, missing_value)
    return _assemble({None: lazy_variable(node)}, None, missing_value)


def _open_member(
    group: zarr.Group, variable: Hashable | None, missing_value: float | None
) -> xr.DataArray:
    record = read_record(group)
    if record is not None and (saved := find_array(record, variable, describe(group))):
        array = Loader(group).lazy_dataarray(*saved)
        return array if missing_value is None else array.where(array != missing_value)

    live = group
    if group.metadata.consolidated_metadata is not None:  # It goes stale when a store is edited.
        live = zarr.open_group(group.store, path=group.path, mode="r", use_consolidated=False)
    find: Callable[[str], Any] = live.get
    member = find(variable) if isinstance(variable, str) else None
    if isinstance(member, zarr.Group) or (member is not None and "/" in str(variable)):
        return _open_zarr(member.store, member.path, None, missing_value)
    if member is None:
        # A web server need not list its files; there, consolidated metadata is all we have.
        listed = group if describe(group).startswith("http") else live
        arrays = _list_arrays(listed)
        name = str(choose_variable(_variables(group, arrays), variable, describe(group)))
        # Each look-up is a request, which a fresh list spares.
        member, find = (arrays[name], arrays.get) if listed is live else (live[name], find)
    assert isinstance(member, zarr.Array)
    related = [find(str(name)) for name in _coordinate_names(lazy_variable(member))]
    ours = record["arrays"] if record else ()
    variables = {
        each.basename: lazy_variable(each, verify=each.basename in ours)
        for each in [*related, member]
        if isinstance(each, zarr.Array)
    }
    return _assemble(variables, member.basename, missing_value)


def _list_arrays(group: zarr.Group) -> dict[str, zarr.Array]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at .* is not recognized")  # a README, say
        return dict(group.arrays())


def _variables(group: zarr.Group, arrays: Mapping[str, zarr.Array]) -> dict[str, xr.Variable]:
    coordinates = str(group.attrs.get("coordinates", "")).split()
    return {name: lazy_variable(each) for name, each in arrays.items() if name not in coordinates}


def _open_netcdf(
    location: str, options: StorageOptions, variable: Hashable | None, missing_value: float | None
) -> xr.DataArray:
    fs, path = locations.filesystem(location, options)
    where = locations.shown(location)
    if not fs.exists(path):
        raise FileNotFoundError(
            f"There is no file or Zarr store at {where}. Check the spelling"
            + (" and `storage_options`." if locations.is_url(location) else ".")
        )
    start = fs.cat_file(path, start=0, end=4) if fs.isfile(path) else b""
    if not start.startswith((b"CDF", b"\x89HDF")):
        raise ValueError(
            f"{where} is neither a Zarr store nor a NetCDF file. Read other formats with "
            "pandas, numpy or xarray, and pass the result."
        )
    if start.startswith(b"\x89HDF") and not {"h5netcdf", "netcdf4"} & set(list_engines()):
        raise ImportError(f"{where} is a NetCDF 4 file. Run `pip install 'big_trcm[netcdf]'`.")
    group = None
    if isinstance(variable, str) and "/" in variable:
        group, _, variable = variable.rpartition("/")
    file = fs.open(path) if locations.is_url(location) else location
    dataset = xr.open_dataset(file, group=group, decode_cf=False, cache=False)
    name = choose_variable(dataset.variables, variable, where)
    return _assemble(dataset.variables, name, missing_value)


def _coordinate_names(data: xr.Variable) -> list[Hashable]:
    return list(dict.fromkeys([*data.dims, *named_by(data, "coordinates", "grid_mapping")]))


def _assemble(
    variables: Mapping[Any, xr.Variable], name: Hashable | None, missing_value: float | None
) -> xr.DataArray:
    """Decode the variable ``name``, and attach those of the others that label it."""
    data = variables[name].copy(deep=False)
    coords = {}
    for key in _coordinate_names(data):
        if key in variables and key != name:
            coordinate = decode_labels(variables[key])
            if coordinate.sizes.items() <= data.sizes.items():
                coords[key] = coordinate
    for each in (data, *coords.values()):
        each.attrs.pop("coordinates", None)
    if missing_value is not None:
        marker = data.dtype.type(missing_value) if data.dtype.kind == "f" else missing_value
        data.attrs["missing_value"] = [*np.ravel(data.attrs.get("missing_value", [])), marker]
    array = xr.DataArray(chunked(decode_values(data)), coords).drop_encoding()
    array.name = name
    return array

"""The CF conventions: which variable holds the data, and what its stored numbers mean."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import xarray as xr

#: Attributes that turn stored numbers into values.
PACKING = frozenset({"_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"})

#: Attributes that are true of an input's numbers, and would corrupt or mask a result's.
STALE = PACKING | {"valid_range", "valid_min", "valid_max", "actual_range"}


def named_by(variable: xr.Variable, *keys: str) -> list[str]:
    """List the variables that the attributes ``keys`` of a variable refer to."""
    notes = variable.encoding | variable.attrs
    return [name.rstrip(":") for key in keys for name in str(notes.get(key, "")).split()]


def choose_variable(
    variables: Mapping[Any, xr.Variable], requested: Hashable | None, where: str
) -> Hashable:
    """Return the name of the requested variable, or else of the only one that holds data."""
    if requested in variables:
        return requested
    auxiliary = {
        name
        for variable in variables.values()
        for name in (
            *variable.dims,
            *named_by(variable, "coordinates", "bounds", "climatology", "grid_mapping"),
        )
    }
    names = [name for name, each in variables.items() if each.ndim and name not in auxiliary]
    listing = ", ".join(sorted(map(repr, names))) or "none"
    if requested is not None:
        raise ValueError(
            f"There is no variable {requested!r} in {where}. Its data variables are: {listing}."
        )
    if not names:
        raise ValueError(
            f"Found no data variable in {where}. If the array is in a subgroup, or on a server "
            "that lists no files, name it, as in variable='group/name'."
        )
    if len(names) > 1:
        raise ValueError(
            f"There are several data variables in {where}: {listing}. "
            f"Choose one, as in variable={min(names, key=repr)!r}."
        )
    return names[0]


def decode_values(variable: xr.Variable) -> xr.Variable:
    """Mask and unpack a variable, lazily if it is lazy. Numbers stay numbers whatever the units."""
    return _decode(variable, decode_times=False, decode_timedelta=False)


def decode_labels(variable: xr.Variable) -> xr.Variable:
    """Decode a coordinate. Times that xarray cannot read as dates keep their numbers and units."""
    durations = xr.coders.CFTimedeltaCoder(decode_via_units=False)
    try:
        return _decode(variable, decode_times=True, decode_timedelta=durations).load()
    except (ValueError, OverflowError, ImportError):
        return decode_values(variable).load()


def _decode(variable: xr.Variable, **options: Any) -> xr.Variable:
    with warnings.catch_warnings():
        # These report what was done about an untidy file, such as one with two fill values.
        warnings.simplefilter("ignore", xr.SerializationWarning)
        dataset = xr.decode_cf(xr.Dataset({"": variable}), decode_coords=False, **options)
    return dataset.variables[""]

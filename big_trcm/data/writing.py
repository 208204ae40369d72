"""Writing an array with the labels of an input."""

from dataclasses import replace

import xarray as xr

from big_trcm.data.labelled import Labelled, Values
from big_trcm.data.opening import open_array
from big_trcm.data.saving import Saver
from big_trcm.engine.passes import Engine
from big_trcm.storage.output import Output
from big_trcm.storage.record import record_content


def write_labelled(
    engine: Engine, labelled: Labelled, values: Values, output: Output
) -> xr.DataArray:
    """Write values of an input's shape, with its coordinates, name and attributes.

    Parameters
    ----------
    engine : Engine
        Runs the one pass over lazy values.
    labelled : Labelled
        The input.
    values : numpy.ndarray or dask.array.Array
        Stored in their own dtype and, if those are regular, their own chunks.
    output : Output
        Where to write. ``xarray.open_zarr`` opens the store.

    Returns
    -------
    xarray.DataArray
        The store, opened lazily.
    """
    array = labelled.to_dataarray(values)
    with output.open() as group:
        name = "data" if array.name is None else str(array.name)
        record_content(group, Saver(engine, group).save(array, name))
    return open_array(output.location, storage_options=output.storage_options)


def write_with_std(
    engine: Engine, labelled: Labelled, values: Values, std: Values, output: Output
) -> tuple[xr.DataArray, xr.DataArray]:
    """Write values as `write_labelled` does, and beside them their standard errors.

    `open_array` gives the values, unless it is asked for the variable "std".
    """
    name = "data" if labelled.name is None else str(labelled.name)
    # The record's keys come before the arrays' names in a look-up, so they must not cross.
    keys = ("filled", "std") if name != "std" else ("std", "std_std")
    with output.open() as group:
        saver = Saver(engine, group)
        fields = {
            keys[0]: saver.save(labelled.to_dataarray(values), name),
            keys[1]: saver.save(std_labels(labelled).to_dataarray(std), f"{name}_std"),
        }
        record_content(group, {"type": "dict", "fields": fields, "main": keys[0]})
    first, second = (
        open_array(output.location, key, storage_options=output.storage_options) for key in keys
    )
    return first, second


def std_labels(labelled: Labelled) -> Labelled:
    """The labels of an array's standard errors: a name of their own, and of its attributes only
    those that still hold."""
    attrs = {key: labelled.attrs[key] for key in ("units", "grid_mapping") if key in labelled.attrs}
    if "standard_name" in labelled.attrs:
        attrs["standard_name"] = f"{labelled.attrs['standard_name']} standard_error"
    name = None if labelled.name is None else f"{labelled.name}_std"
    return replace(labelled, name=name, attrs=attrs)

"""Writing an array with the labels of an input."""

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

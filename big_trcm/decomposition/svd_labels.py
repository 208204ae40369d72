"""The factors of a decomposition, handed back with the kind and labels of the input."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.indexes import PandasIndex

from big_trcm.data.inputs import Labelled
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.layout import Layout, to_lazy, to_numpy
from big_trcm.engine.passes import Engine


def deliver_factor(engine: Engine, x: Labelled, axes: tuple[int, ...], blocks: RowBlocks) -> Any:
    """A factor as ``(*axes, component)``: in memory if it is small or the input was, else lazy."""
    shape = (*(x.shape[axis] for axis in axes), blocks.shape[1])
    layout = Layout(shape, tuple(range(len(axes))), (len(axes),))
    small = engine.fits(blocks.nbytes) or type(x.values) is np.ndarray
    return (to_numpy if small else to_lazy)(engine, blocks, layout)


def label_factor(x: Labelled, axes: tuple[int, ...], values: Any) -> Any:
    """Values of shape ``(*axes, component)`` as the kind of object that came in."""
    components = pd.RangeIndex(values.shape[-1], name="component")
    if x.kind == "DataFrame":
        return pd.DataFrame(np.asarray(values), x.indexes[axes[0]], components)
    if x.kind == "array":
        return values
    dims, name = [x.dims[axis] for axis in axes], "component"
    while name in x.dims or name in x.coords:
        name += "_"
    # Given whole, the coordinates need none of the merging that would take longer than a small SVD.
    index = PandasIndex(pd.Index(np.asarray(components)), name)
    kept = {key: each for key, each in x.coords.variables.items() if set(each.dims) <= set(dims)}
    indexes = {key: each for key, each in x.coords.xindexes.items() if key in kept}
    coords = xr.Coordinates(kept | index.create_variables(), indexes | {name: index})
    array = xr.DataArray(values, coords, [*dims, name])
    array.name = None
    return array


def move_components(factor: Any, *, to_front: bool) -> Any:
    """Move the component axis of any kind of factor from one end to the other."""
    order = np.roll(np.arange(factor.ndim), 1 if to_front else -1).tolist()
    if isinstance(factor, xr.DataArray):
        return factor.transpose(*(factor.dims[axis] for axis in order))
    return factor.T if isinstance(factor, pd.DataFrame) else factor.transpose(order)

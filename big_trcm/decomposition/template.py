"""The labels of an input in a form that a result can save, for its reconstruction."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from big_trcm.data.inputs import Labelled


@dataclass(frozen=True, eq=False)
class Template:
    """``indexes`` are a DataFrame's; ``header`` has a DataArray's name and attributes."""

    lazy: bool
    indexes: tuple[pd.Index, ...] = ()
    dims: tuple[Hashable, ...] = ()
    coords: tuple[xr.DataArray, ...] = ()
    header: xr.DataArray | None = None

    @classmethod
    def of(cls, x: Labelled) -> Self:
        lazy = not isinstance(x.values, np.ndarray)
        if x.kind != "DataArray":
            return cls(lazy, x.indexes if x.kind == "DataFrame" else ())
        names = [name for name in x.coords if name in x.dims or name not in x.coords.xindexes]
        coords = tuple(x.coords[name].reset_coords(drop=True) for name in names)
        return cls(lazy, (), x.dims, coords, xr.DataArray(0, name=x.name, attrs=x.attrs))

    def wrap(self, values: Any, keys: Sequence[Any] = ()) -> Any:
        """Values as the kind of object that came in. ``keys`` gave their place along each axis."""
        keys = keys or [slice(None)] * values.ndim
        kept = [axis for axis, key in enumerate(keys) if isinstance(key, slice) or np.ndim(key)]
        if self.indexes and kept:
            indexes = [self.indexes[axis][keys[axis]] for axis in kept]
            return (pd.DataFrame if len(kept) == 2 else pd.Series)(np.asarray(values), *indexes)
        if self.header is None:
            return values
        array = xr.DataArray(values, dims=[self.dims[a] for a in kept], attrs=self.header.attrs)
        array.name = self.header.name
        for each in self.coords:
            indexed = each.name in each.xindexes
            each = each.isel(dict(zip(self.dims, keys, strict=True)), missing_dims="ignore")
            array = array.assign_coords(each.coords if indexed else {each.name: each.variable})
        return array

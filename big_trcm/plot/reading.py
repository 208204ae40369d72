"""Reading as much of an array as a picture can show, and no more."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from big_trcm.data.inputs import as_labelled

#: The most cells in the chunks that one panel reads, unless a single chunk has more.
MOST_READ = 2**25
_MOST_SHOWN = 2**20


def as_dataarray(values: Any) -> xr.DataArray:
    data = as_labelled(values)
    return data.to_dataarray(data.values)


def read_part(array: xr.DataArray, at: Mapping[Hashable, int]) -> tuple[xr.DataArray, bool]:
    """The slice at these positions, thinned and in memory; and whether it had to be cropped.

    Thinning alone would still read every chunk, so a large lazy array is cropped to those in its
    middle. Each axis that is left has a coordinate, which says where the part lies.
    """
    windows = _windows(array, [dim for dim in array.dims if dim not in at])
    cropped = any(len(window) < array.sizes[dim] for dim, window in windows.items())
    most = _MOST_SHOWN ** (1 / len(windows))
    windows = {dim: window[:: math.ceil(len(window) / most)] for dim, window in windows.items()}
    keys = {dim: slice(window.start, window.stop, window.step) for dim, window in windows.items()}
    bare = {dim: np.array(window) for dim, window in windows.items() if dim not in array.coords}
    return array.isel({**at, **keys}).assign_coords(bare).compute(), cropped


def _windows(array: xr.DataArray, dims: list[Hashable]) -> dict[Hashable, range]:
    if array.chunks is None:
        return {dim: range(array.sizes[dim]) for dim in dims}
    chunks = dict(zip(array.dims, array.chunks, strict=True))
    most = max(1, MOST_READ // math.prod(map(max, array.chunks)))
    counts = {dim: len(chunks[dim]) for dim in dims}
    while math.prod(counts.values()) > most:
        divisible = [dim for dim in dims if counts[dim] > 1]
        counts[max(divisible, key=lambda dim: counts[dim] * max(chunks[dim]))] //= 2
    windows = {}
    for dim, count in counts.items():
        first = (len(chunks[dim]) - count) // 2
        windows[dim] = range(sum(chunks[dim][:first]), sum(chunks[dim][: first + count]))
    return windows

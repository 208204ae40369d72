"""Filled data, its standard error, and the error on held-out cells."""

from collections.abc import Hashable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import xarray as xr

from big_trcm import Completion, ConditionalMean, Imputation
from big_trcm.plot.axes import Panels, Picture, name_of, with_units
from big_trcm.plot.maps import draw_map, is_map, is_time, middle
from big_trcm.plot.models import held_out_panel
from big_trcm.plot.reading import as_dataarray

At = Mapping[Hashable, int] | None


def of_imputation(result: Imputation, at: At = None) -> Picture:
    array, model = as_dataarray(result.filled), result.model
    where = _slice(array, at, [array.dims[axis] for axis in model.column_axes])
    panels = _filled(array, where)
    if result.std is not None:
        std, legend = as_dataarray(result.std), with_units("standard error", array)
        show = partial(draw_map, array=std, at=where, legend=legend, kind="size")
        panels["std"] = partial(show, title="Error of the fills")
    return [panels | held_out_panel(model.validation_curve, model.validation_rmse, array)]


def of_completion(result: Completion, at: At = None) -> Picture:
    array = as_dataarray(result.filled)
    curve = held_out_panel(result.validation_curve, result.validation_rmse, array, result.rank)
    return [_filled(array, _slice(array, at, _times(array))) | curve]


def of_conditional_mean(result: ConditionalMean, at: At = None) -> Picture:
    array = as_dataarray(result.filled)
    return [_filled(array, _slice(array, at, _times(array)))]


def _filled(array: xr.DataArray, at: dict[Hashable, int]) -> Panels:
    legend = with_units(name_of(array), array)
    return {
        "filled": partial(draw_map, array=array, at=at, title="Filled", legend=legend, kind="data")
    }


def _times(array: xr.DataArray) -> list[Hashable]:
    return [dim for dim in array.dims if is_time(array, dim)]


def _slice(array: xr.DataArray, at: At, columns: list[Hashable]) -> dict[Hashable, int]:
    """The positions that were asked for, and the middle of the columns if that leaves a map."""
    given = dict(_position(array, *item) for item in _checked(at).items())
    for fixed in (middle(array, columns) | given, given):
        left = [dim for dim in array.dims if dim not in fixed]
        if left and is_map(array, left):
            return fixed
    raise ValueError(f"at={at!r} leaves no map of the axes {array.dims}. Leave two of them out.")


def _checked(at: Any) -> Mapping[Hashable, Any]:
    if not isinstance(at, Mapping | None):
        raise TypeError(f"at={at!r} must give a position for each axis, as in {{'time': 0}}.")
    return at or {}


def _position(array: xr.DataArray, axis: Any, position: Any) -> tuple[Hashable, int]:
    dim = array.dims[axis] if axis in range(array.ndim) else axis
    if dim not in array.dims:
        raise ValueError(f"at= names the axis {axis!r}, but the data has {array.dims}.")
    if not (
        isinstance(position, Integral) and -array.sizes[dim] <= int(position) < array.sizes[dim]
    ):
        raise ValueError(
            f"at= gives {position!r} for {axis!r}. Give a position below {array.sizes[dim]}."
        )
    return dim, int(position) % array.sizes[dim]

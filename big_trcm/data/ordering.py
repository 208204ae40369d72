"""Checking that an axis is ordered and evenly spaced, and finding its runs."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from big_trcm.data.labelled import Labelled

# Steps this close count as equal: stored times are often rounded, or in the middle of months.
_UNEVENNESS = 0.125


def checked_runs(x: Labelled, axes: tuple[int, ...], runs: Any = None) -> np.ndarray:
    """Number each entry of an ordered axis by its run, a stretch of equal labels.

    ``runs`` is those labels or the name of a coordinate; by default one named "run", if there is
    one. Refuses an axis whose numbers or dates are not evenly spaced within each run.
    """
    if len(axes) > 1:
        raise ValueError(
            f"'autoregressive' needs one ordered axis, but that side stacks the axes "
            f"{tuple(x.dims[axis] for axis in axes)}. Pass dim= the ordered axis, and "
            "columns='autoregressive'."
        )
    dim, index = x.dims[axes[0]], x.indexes[axes[0]]
    codes = pd.factorize(_run_labels(x, dim, index, runs))[0]
    within = np.diff(codes) == 0
    if isinstance(index, pd.MultiIndex):
        index = index.get_level_values(-1)
    _check_spacing(index, within, dim)
    return np.r_[0, np.cumsum(~within)]


def _run_labels(x: Labelled, dim: Hashable, index: pd.Index, runs: Any) -> np.ndarray:
    along = {name: coord for name, coord in x.coords.items() if coord.dims == (dim,)}
    if runs is None:
        return np.asarray(along.get("run", np.zeros(len(index))))
    if isinstance(runs, str):
        if runs not in along:
            raise ValueError(
                f"runs={runs!r} is not a coordinate along {dim!r}, which has {list(along)}. "
                "Name one of those, or pass a label for each entry of that axis."
            )
        return np.asarray(along[runs])
    if np.shape(runs) != (len(index),):
        raise ValueError(
            f"runs has shape {np.shape(runs)}, but the ordered axis {dim!r} has length "
            f"{len(index)}. Give one label for each of its entries."
        )
    series = runs.to_series() if isinstance(runs, xr.DataArray) else runs
    if isinstance(series, pd.Series) and series.index.is_unique and index.isin(series.index).all():
        return series.reindex(index).to_numpy()
    return np.asarray(runs)


def _check_spacing(index: pd.Index, within: np.ndarray, dim: Hashable) -> None:
    steps = _steps(index)
    if steps is None or not within.any():
        return
    # The covariance is the same backwards in time, so either direction will do.
    steps = steps * (np.sign(np.median(steps[within])) or 1)
    usual = np.median(steps[within])
    for wrong, fault, remedy in [
        (~(steps > 0), "not sorted, or repeats a label", "Sort it and drop the duplicates"),
        (
            np.abs(steps - usual) > _UNEVENNESS * usual,
            "not evenly spaced",
            "Reindex it to even steps, with NaN at the times that have no data",
        ),
    ]:
        if (wrong & within).any():
            at = (wrong & within).argmax()
            raise ValueError(
                f"The axis {dim!r} is {fault}: {index[at + 1]} follows {index[at]}. {remedy}, as "
                "'autoregressive' goes by position. If a new recording starts there, pass runs=."
            )


def _steps(index: pd.Index) -> np.ndarray | None:
    """The differences between labels that are numbers or times. Names have none."""
    if isinstance(index, pd.PeriodIndex):
        return np.diff(index.asi8).astype(float)
    if index.dtype.kind in "iuf":
        return np.diff(index.to_numpy(float))
    if index.inferred_type in ("date", "datetime") and not isinstance(index, xr.CFTimeIndex):
        index = pd.to_datetime(index, utc=True)
    if index.dtype.kind in "Mm" or isinstance(index, xr.CFTimeIndex):
        return pd.to_timedelta(index[1:] - index[:-1]).total_seconds().to_numpy()
    return None

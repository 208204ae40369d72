"""From p-values to q-values."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

RULES = ("bh", "by", "storey")


def q_values(p_values: Any, method: str = "bh") -> Any:
    """The least false discovery rate at which each test is rejected.

    Parameters
    ----------
    p_values : array-like
        Of any shape. A NaN or masked entry is not counted as a test, and comes back as NaN.
    method : {"bh", "by", "storey"}
        The step-up rule of Benjamini and Hochberg; that of Benjamini and Yekutieli, which holds
        under any dependence; or Storey's, which estimates the share of nulls.

    Returns
    -------
    array-like
        With the shape and labels of ``p_values``.

    Examples
    --------
    >>> q_values([0.001, 0.02, np.nan, 0.6])
    array([0.003, 0.03 ,   nan, 0.6  ])
    """
    if method not in RULES:
        raise ValueError(f"method={method!r} must be one of {RULES}.")
    if isinstance(p_values, pd.Series | pd.DataFrame):
        found = q_values(p_values.to_numpy(float, na_value=np.nan), method)
        return type(p_values)(found, *p_values.axes)
    if isinstance(p_values, xr.DataArray):
        return xr.DataArray(q_values(p_values.to_numpy(), method), p_values.coords, p_values.dims)
    values: np.ndarray = np.ma.asarray(p_values, float).filled(np.nan)
    tested = ~np.isnan(values)
    p = values[tested]
    if ((p < 0) | (p > 1)).any():
        raise ValueError(f"P-values lie from 0 to 1, but these run from {p.min()} to {p.max()}.")
    factor = null_share(p) if method == "storey" else 1.0
    if method == "by":
        factor = float(np.sum(1 / np.arange(1, len(p) + 1)))
    q = np.full(values.shape, np.nan)
    q[tested] = step_up(p, factor * len(p) * p)
    return q


def null_share(p: np.ndarray) -> float:
    """Storey's estimate from the p-values above one half, with the 1 that makes it safe."""
    return min(1.0, (1 + np.count_nonzero(p > 0.5)) / max(len(p) / 2, 1))


def step_up(p: np.ndarray, expected_false: np.ndarray) -> np.ndarray:
    """``expected_false`` is the number of nulls expected at or below each p-value."""
    order = np.argsort(p)
    rates = expected_false[order] / np.arange(1, len(p) + 1)
    q = np.empty(len(p))
    q[order] = np.minimum.accumulate(rates[::-1])[::-1].clip(max=1)
    return q

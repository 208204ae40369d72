"""Thresholded covariance and correlation matrices of data of any size."""

import math
import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from big_trcm.covariance.costs import sparse_covariance_costs
from big_trcm.covariance.edge_search import EdgeSearch, read_bands
from big_trcm.covariance.standardizing import deviations, line_moments
from big_trcm.covariance.thresholding import Rule
from big_trcm.data.inputs import as_labelled
from big_trcm.data.labelled import Values
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.data.results import Result, load_result, write_result
from big_trcm.data.resuming import resuming
from big_trcm.engine.costs import admit
from big_trcm.engine.passes import Engine
from big_trcm.storage.arrays import Appender
from big_trcm.storage.locations import Location
from big_trcm.storage.output import Output

_SAFE_PERIODS = 10


@dataclass(frozen=True, eq=False)
class SparseCovariance(Result):
    """A thresholded covariance or correlation matrix between lines: the rows or the columns.

    Attributes
    ----------
    row, column, value : array of shape (n_edges,)
        The entries above the diagonal, in no particular order. Dask arrays if ``out`` was given.
    diagonal : numpy.ndarray of shape (n_lines,)
        The variances, or ones; never thresholded. Zero for empty and constant lines.
    labels : pandas.Index
        The label of each line.
    empty_lines, constant_lines : numpy.ndarray
        The positions of the lines that have fewer than ``min_periods`` observations, and of the
        others that never vary. Neither kind has edges.
    threshold, top_k, axis, correlation, soft, min_periods
        The settings, with ``min_periods`` as it was chosen.
    n_passes : int
        The passes over the data and its working copy.

    Examples
    --------
    >>> sparse_covariance([[1, 2, 3], [2, 4, 7], [9, 5, 1], [1, 0, 1]], 0.9, correlation=True)
    SparseCovariance(4 rows, 3 correlations, threshold=0.9)
    """

    row: Values
    column: Values
    value: Values
    diagonal: np.ndarray
    labels: pd.Index
    empty_lines: np.ndarray
    constant_lines: np.ndarray
    threshold: float | None
    top_k: int | None
    axis: int
    correlation: bool
    soft: bool
    min_periods: int
    n_passes: int

    def __repr__(self) -> str:
        idle = len(self.empty_lines) + len(self.constant_lines)
        return self._summary(
            f"{len(self.labels):,} {('rows', 'columns')[self.axis]}",
            f"{self.n_edges:,} {'correlations' if self.correlation else 'covariances'}",
            None if self.threshold is None else f"threshold={self.threshold:.4g}",
            None if self.top_k is None else f"top_k={self.top_k}",
            f"{idle:,} empty or constant" if idle else None,
        )

    @property
    def n_edges(self) -> int:
        """The number of pairs of distinct lines that were kept."""
        return len(self.value)

    @cached_property
    def matrix(self) -> scipy.sparse.csr_array:
        """The symmetric matrix with its diagonal, built in memory on first use."""
        row, column, value = map(np.asarray, (self.row, self.column, self.value))
        own = np.flatnonzero(self.diagonal).astype(row.dtype)
        # In this order most rows come out sorted.
        ends = np.concatenate([column, own, row]), np.concatenate([row, own, column])
        values = np.concatenate([value, self.diagonal[own], value])
        return scipy.sparse.csr_array((values, ends), shape=(len(self.diagonal),) * 2)


def sparse_covariance(
    x: Any,
    threshold: float | None = None,
    *,
    top_k: int | None = None,
    axis: int = 0,
    correlation: bool = False,
    soft: bool = False,
    min_periods: int | None = None,
    dim: Dim = None,
    variable: Hashable | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> SparseCovariance:
    """Find the large covariances or correlations between the rows or the columns of a matrix.

    The result is ``np.cov`` or ``np.corrcoef`` with its small entries dropped, in float64, but
    the dense matrix is never formed. Where there are gaps, each pair of lines uses the
    observations that both have, as ``pandas.DataFrame.cov`` and ``corr`` do.

    Parameters
    ----------
    x : path, URL or array-like
        A Zarr store or NetCDF file; a zarr, Dask, numpy, masked or sparse array; a ``DataArray``
        or ``DataFrame``. NaN is missing.
    threshold : float, optional
        Keep the entries whose absolute value is above this.
    top_k : int, optional
        Keep an entry if it is among the ``top_k`` largest of either of its lines, in absolute
        value; of equal entries the earlier wins. With ``threshold``, an entry must pass both.
    axis : {0, 1}
        Whether the lines to compare are the rows (0) or the columns (1).
    correlation : bool
        Whether to scale the covariances to correlations.
    soft : bool
        Whether to also move the kept entries towards zero by ``threshold``.
    min_periods : int, optional
        A pair that shares fewer observations has no edge. By default 10, or for short lines half
        of the fullest line's observations, but at least 3 if it has that many.
    dim : hashable or sequence of hashable, optional
        The axes that form the columns of an array with more than two. By default, time.
    variable : hashable, optional
        The variable to take from a store or ``Dataset`` that holds several.
    out : path or URL, optional
        A Zarr store to stream the result to. Its edges then need not fit in memory.
    overwrite : bool
        Whether to replace a store at ``out``.
    memory : int or str, optional
        The working budget of each worker, and of the edges held by this process.
    scratch : path, optional
        Where to keep what does not fit in memory: one copy of the data, and the edges.
    checkpoint : path or URL, optional
        A directory for the job's progress. If the job is cut short, the same call resumes it.
    seed : int
        Chooses the lines from which the number of edges is estimated. It changes no result.
    progress : bool, optional
        Whether to show a bar. By default one appears on a terminal when a pass is slow.

    Returns
    -------
    SparseCovariance

    Raises
    ------
    MemoryBudgetError
        If the edges would not fit in ``memory``. The message gives their estimated number.

    Notes
    -----
    The input is read once. For n lines of m observations the work is n²m operations in float32,
    and takes about ten times as long for lines with gaps. The result may be indefinite.

    Examples
    --------
    >>> frame = pd.DataFrame({"a": [1, 2, 3, 4], "b": [8, 6, None, 1], "c": [1, -1, -1, 1]})
    >>> result = sparse_covariance(frame, threshold=0.5, axis=1, correlation=True)
    >>> pd.DataFrame(result.matrix.toarray(), result.labels, result.labels).round(3)
           a      b    c
    a  1.000 -0.999  0.0
    b -0.999  1.000  0.0
    c  0.000  0.000  1.0
    """
    call = dict(locals())
    _check_settings(threshold, top_k, axis, soft, min_periods, seed)
    data = as_labelled(x, variable=variable)
    layout = matrix_layout(data, dim)
    layout = layout.transposed if axis else layout
    n_lines, length = layout.matrix_shape
    output = None if out is None else Output(out, overwrite=overwrite, sources=data.sources)

    with (
        Engine(memory, scratch, progress) as engine,
        resuming(engine, "sparse_covariance", data, call),
    ):
        admit(engine, sparse_covariance_costs, data, layout, top_k, output is not None)
        bands, _, peak_bytes = read_bands(engine, data, layout)
        moments = line_moments(engine, bands, peak_bytes)
        min_periods = choose_min_periods(min_periods, int(moments["count"].max()))
        empty = moments["count"] < min_periods
        spread = np.where(empty, 0, deviations(moments))
        scale = np.sign(spread) if correlation else check_range(spread)
        limit = top_k if top_k is not None and top_k < n_lines - 1 else None
        rule = Rule(length, bool(correlation), min_periods, float(threshold or 0), limit)
        search = EdgeSearch(engine, bands, moments, scale, rule, peak_bytes)
        pieces = search.edges(seed, streaming=output is not None)
        if soft:
            pieces = map(partial(_shrink, rule.threshold), pieces)
        result = partial(
            SparseCovariance,
            diagonal=scale**2,
            labels=data.labels(layout.row_axes),
            empty_lines=np.flatnonzero(empty),
            constant_lines=np.flatnonzero(~empty & (spread == 0)),
            threshold=None if threshold is None else rule.threshold,
            top_k=top_k,
            axis=axis,
            correlation=rule.correlation,
            soft=bool(soft),
            min_periods=min_periods,
        )
        if output is None:
            gathered = _gather(pieces, search.edge_dtype)
            return result(**gathered, n_passes=engine.n_passes).read_from(data.sources)
        with output.open() as group:
            edges = _stream(pieces, search.edge_dtype, group, engine.plan.block_bytes)
            write_result(engine, result(**edges, n_passes=engine.n_passes), group)
    return load_result(output.location, [SparseCovariance]).read_from(data.sources)


def _check_settings(
    threshold: Any, top_k: Any, axis: Any, soft: bool, min_periods: Any, seed: Any
) -> None:
    if threshold is None and top_k is None:
        raise ValueError("Say which entries to keep: pass threshold=, top_k= or both.")
    if threshold is not None and not (
        isinstance(threshold, Real) and 0 <= float(threshold) < math.inf
    ):
        raise ValueError(
            f"threshold={threshold!r} must be a finite number, zero or more. It applies to "
            "absolute values."
        )
    if soft and threshold is None:
        raise ValueError("soft=True shrinks the entries by the threshold, so pass threshold= too.")
    check_axis(axis)
    for name, value, least in (
        ("top_k", top_k, 1),
        ("min_periods", min_periods, 2),
        ("seed", seed, 0),
    ):
        if value is not None and not (isinstance(value, Integral) and int(value) >= least):
            raise ValueError(f"{name}={value!r} must be a whole number, {least} or more.")


def check_axis(axis: Any) -> None:
    if not isinstance(axis, Integral) or axis not in (0, 1):
        raise ValueError(
            f"axis={axis!r} must be 0, to compare rows, or 1, to compare columns. Use dim= to say "
            "which axes form the columns."
        )


def choose_min_periods(given: int | None, fullest: int) -> int:
    if fullest < (given or 2):
        raise ValueError(
            f"No line has more than {fullest} observed values, but {given or 2} are needed. Check "
            "the data, axis= and min_periods=."
        )
    # Any two points lie on a line, and a handful often nearly do.
    return int(given or min(_SAFE_PERIODS, max(math.ceil(fullest / 2), 3), fullest))


def check_range(spread: np.ndarray) -> np.ndarray:
    extreme = spread[(spread > 1e150) | ((spread > 0) & (spread < 1e-150))]
    if len(extreme):
        raise ValueError(
            f"A line has a standard deviation of {extreme[0]:.1e}, so float64 cannot hold its "
            "covariances. Rescale the data, or pass correlation=True."
        )
    return spread


def _shrink(threshold: float, edges: np.ndarray) -> np.ndarray:
    shrunk = edges.copy()
    shrunk["value"] -= np.copysign(threshold, edges["value"])
    return shrunk


def _gather(pieces: Iterable[np.ndarray], dtype: np.dtype) -> dict[str, Any]:
    kept = [np.empty(0, dtype), *pieces]
    return {name: np.concatenate([edges[name] for edges in kept]) for name in dtype.names or ()}


def _stream(
    pieces: Iterable[np.ndarray], dtype: np.dtype, group: Any, chunk_bytes: int
) -> dict[str, Any]:
    length = max(chunk_bytes // dtype.itemsize, 1)
    arrays = {
        name: Appender(group, name, dtype[name], dim="edge", chunk_length=length)
        for name in dtype.names or ()
    }
    for edges in pieces:
        for name, array in arrays.items():
            array.append(edges[name])
    return {name: array.finish() for name, array in arrays.items()}

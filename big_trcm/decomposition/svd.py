"""`svd`: the leading singular values and vectors of data of any size."""

import os
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
import xarray as xr

from big_trcm.data.alignment import line_weights
from big_trcm.data.inputs import open_matrix
from big_trcm.data.labelled import Labelled
from big_trcm.data.matrix import Dim, matrix_layout, tall_layout
from big_trcm.data.resuming import resuming
from big_trcm.decomposition.svd_costs import svd_costs
from big_trcm.decomposition.svd_gaps import complete_for_svd
from big_trcm.decomposition.svd_labels import deliver_factor, label_factor, move_components
from big_trcm.decomposition.svd_result import SVD
from big_trcm.decomposition.svd_solving import Solver, triplets
from big_trcm.decomposition.svd_standardizing import Lines, Side, Standardized, standardize
from big_trcm.engine.costs import admit
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.engine.sweeps import Sweeper
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.checking import check_seed, is_count
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.storage.locations import Location


def svd(
    x: Any,
    rank: int | float,
    *,
    center: Literal["rows", "columns", "both"] | None = None,
    scale: Literal["rows", "columns"] | None = None,
    row_weights: Any = None,
    column_weights: Any = None,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    rtol: float = 1e-4,
    max_iter: int = 300,
    progress: bool | None = None,
) -> SVD:
    """Compute a truncated singular value decomposition, PCA or EOF analysis in bounded memory.

    Parameters
    ----------
    x : path, URL or array-like
        A Zarr store or NetCDF file; a zarr, Dask, numpy, masked or sparse array; a ``DataArray``
        or ``DataFrame``; of any shape and chunking. Wholly missing rows and columns are masked.
        Other gaps are first filled as by `fraa`.
    rank : int or float
        The number of components; or, between 0 and 1, the share of the sum of squares to explain.
    center : {"rows", "columns", "both"}, optional
        Remove each column's mean (PCA), each row's (EOFs, as time forms the columns), or both.
    scale : {"rows", "columns"}, optional
        Then divide each of these lines by its root mean square: its standard deviation, if it
        was centered.
    row_weights, column_weights : array-like, optional
        The weight of each line's squares, such as the area of a grid cell: the line is multiplied
        by the square root. Means and scales are weighted too. A ``DataArray`` or ``Series`` is
        matched by label, and broadcast.
    dim : hashable or sequence of hashable, optional
        The axes that form the columns; the others are stacked into rows. By default the second
        of two axes, or else time.
    variable : hashable, optional
        The variable to take from a store or ``Dataset`` that holds several.
    memory : int or str, optional
        The working budget of each worker. Decoded chunks stay in memory if half of it holds them.
    scratch : path or URL, optional
        Where they are kept otherwise. Without room there, each pass reads the source again.
    checkpoint : path or URL, optional
        A directory for the job's progress. If the job is cut short, the same call resumes it.
    seed : int
        Draws the starting vectors.
    rtol : float
        The error allowed in each singular value, relative to itself, beyond the precision of the
        data's type times the largest.
    max_iter : int
        The most iterations. Stopping short of ``rtol`` gives a `ConvergenceWarning`.
    progress : bool, optional
        Whether to show a bar. By default one appears on a terminal when a pass is slow.

    Returns
    -------
    SVD

    Notes
    -----
    Each pass multiplies by the matrix and its transpose, for randomized block Lanczos or, where one
    side is short, for the exact Gram matrix. A last pass forms the longer factor. The largest entry
    of each vector on the shorter side is positive.

    Examples
    --------
    >>> result = svd([[3, 0], [0, 4], [0, 0]], rank=2)
    >>> result.s, result.explained_variance_ratio
    (array([4., 3.]), array([0.64, 0.36]))
    """
    call = dict(locals())
    check_stopping(rtol, max_iter)
    check_seed(seed)
    _check_choices(center, scale)
    data, values = open_matrix(x, variable)
    given = matrix_layout(data, dim)
    _check_rank(rank, given.matrix_shape, "")
    sides = [
        Side(
            Lines(weights=line_weights(weights, data, axes, name)),
            center in (side, "both"),
            scale == side,
        )
        for side, name, weights, axes in (
            ("rows", "row_weights", row_weights, given.row_axes),
            ("columns", "column_weights", column_weights, given.column_axes),
        )
    ]
    layout, _ = tall_layout(given)

    # The driver's matrices are too thin to share out, and idle BLAS threads spin beside the tasks.
    with (
        Engine(memory, scratch, progress) as engine,
        resuming(engine, "svd", replace(data, values=values), call),
        serial_blas(),
    ):
        admit(engine, svd_costs, values, layout, data.dtype, rank, sides, max_iter)
        source = Sweeper.of(engine, values, layout, data.dtype)
        return decompose(source, data, given, sides, rank, rtol, max_iter, seed)


def decompose(
    source: Sweeper,
    data: Labelled,
    given: Layout,
    sides: list[Side],
    rank: int | float,
    rtol: float,
    max_iter: int,
    seed: int,
) -> SVD:
    """The SVD of the matrix ``given``, whose `tall_layout` the source sweeps."""
    engine, (layout, turn), filled = source.engine, tall_layout(given), True
    start = partial(Solver, wanted=rank, rtol=rtol, max_iter=max_iter, seed=seed)
    # Most data needs nothing done to it, and the first product shows whether that is so.
    solver = start(Standardized.plain(source)) if all(s.is_plain for s in sides) else None
    if solver is None or not solver.is_sound:
        ready = standardize(source, *sides[turn])
        live = ready.live_rows.sum(), ready.live_columns.sum()
        _check_rank(rank, live[turn], " once wholly missing lines are left out")
        if ready.n_gaps:
            source, filled = complete_for_svd(ready, rank, seed, max_iter)
            ready = standardize(source, *sides[turn])
        solver = start(ready)
    found, ready = solver.solve(), solver.data
    long, s, short = triplets(ready, solver.embed(found.vectors))
    n_passes = engine.n_passes
    factors = (
        deliver_factor(engine, data, layout.row_axes, long),
        short.astype(long.dtype).reshape(*layout.column_shape, -1),
    )[turn]
    if found.error > rtol:
        warn_unconverged("The SVD", found.n_iter, found.error, rtol, 3)

    only_rows = sides[0].center and not sides[1].center
    n_samples = (ready.live_rows, ready.live_columns)[turn][only_rows].sum()
    with np.errstate(over="ignore"):  # Data near the largest float has no finite variance.
        variance = (s * ready.unit) ** 2 / max(n_samples - 1, 1)
    rows, columns = [ready.rows, ready.columns][turn]
    return SVD(
        u=label_factor(data, given.row_axes, factors[0]),
        s=(s * ready.unit).astype(long.dtype),
        vt=move_components(label_factor(data, given.column_axes, factors[1]), to_front=True),
        explained_variance=variance,
        explained_variance_ratio=s**2 / (solver.energy or 1),
        rows=rows,
        columns=columns,
        converged=filled and found.error <= rtol,
        n_iter=found.n_iter,
        n_passes=n_passes,
        axes=given.row_axes + given.column_axes,
        lazy=source.sparse or type(data.values) is not np.ndarray,
        template=xr.DataArray(0, name=data.name, attrs=data.attrs)
        if data.kind == "DataArray"
        else None,
    ).read_from(data.sources)


def _check_choices(center: Any, scale: Any) -> None:
    if center not in (None, "rows", "columns", "both"):
        raise ValueError(
            f"center={center!r} must be 'columns' (for PCA), 'rows' (for EOFs), 'both' or None."
        )
    if scale not in (None, "rows", "columns"):
        raise ValueError(f"scale={scale!r} must be 'rows', 'columns' or None.")


def _check_rank(rank: Any, shape: tuple[int, ...], when: str) -> None:
    if not (is_count(rank, min(shape)) or (isinstance(rank, Real) and 0 < float(rank) < 1)):
        raise ValueError(
            f"rank={rank!r} does not fit a matrix that is {shape[0]} × {shape[1]}{when}. Give a "
            f"whole number from 1 to {min(shape)}, or a share of the energy between 0 and 1."
        )

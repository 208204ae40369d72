"""`cur`: a matrix approximated by a few of its own columns and rows."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd

from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.data.matrix import Dim, matrix_layout, tall_layout
from big_trcm.data.results import Result
from big_trcm.data.resuming import resuming
from big_trcm.decomposition.costs import cur_costs
from big_trcm.decomposition.cur_passes import Live, by_singular_vectors, by_volume, join
from big_trcm.decomposition.svd_labels import label_factor, move_components
from big_trcm.decomposition.template import Template
from big_trcm.engine.costs import admit
from big_trcm.engine.outer import lazy_product
from big_trcm.engine.passes import Engine
from big_trcm.engine.sweeps import Sweeper
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.checking import check_seed, is_count
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.storage.locations import Location


@dataclass(frozen=True, eq=False)
class CUR(Result):
    """The data as ``c @ u @ r``.

    Attributes
    ----------
    c : array of shape (*row axes, n_columns)
    u : numpy.ndarray of shape (n_columns, n_rows)
    r : array of shape (n_rows, *column axes)
        The chosen columns, the core in float64, and the chosen rows. ``c`` and ``r`` have the
        input's kind and labels, as does ``u`` for a ``DataFrame``.
    row_labels, column_labels : pandas.Index
    row_positions, column_positions : numpy.ndarray
        What was chosen, in the data's order. Stacked axes are numbered in C order.
    relative_error : float
        The Frobenius norm of the residual over that of the data.
    converged, n_iter
        How the SVD behind the best core's choice ended. True and 0 for the cheap core.
    n_passes : int
        Passes over the data or its decoded copy.

    Examples
    --------
    >>> cur(np.diag([8, 4, 1]), 2, 2)
    CUR(2 rows and 2 columns, relative_error=0.111)
    """

    c: Any
    u: Any
    r: Any
    row_labels: pd.Index
    column_labels: pd.Index
    row_positions: np.ndarray
    column_positions: np.ndarray
    relative_error: float
    converged: bool
    n_iter: int
    n_passes: int
    axes: tuple[int, ...]
    template: Template

    def __repr__(self) -> str:
        chosen = f"{len(self.row_labels):,} rows and {len(self.column_labels):,} columns"
        return self._summary(chosen, f"relative_error={self.relative_error:.3g}")

    def reconstruct(self, *, lazy: bool | None = None) -> Any:
        """``c @ u @ r`` with the input's shape, kind and labels.

        By default it is lazy unless the input was a dense array in memory.
        """
        c, u, r = map(np.asarray, (self.c, self.u, self.r))
        # The core can be ill-conditioned, so the product stays in float64 until the end.
        left, right = c @ u, np.moveaxis(r, 0, -1)
        lazy = self.template.lazy if lazy is None else lazy
        product = lazy_product(left, right) if lazy else np.tensordot(left, right, (-1, -1))
        return self.template.wrap(product.astype(c.dtype).transpose(np.argsort(self.axes).tolist()))


def cur(
    x: Any,
    n_rows: int,
    n_columns: int,
    *,
    core: Literal["best", "cheap"] = "best",
    n_trials: int = 100,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    rtol: float = 1e-4,
    max_iter: int = 300,
    progress: bool | None = None,
) -> CUR:
    """Approximate a matrix by some of its columns ``C``, a small core, and some of its rows ``R``.

    Parameters
    ----------
    x : array-like, path or URL
        Wholly missing rows and columns are never chosen, and stay NaN. Other gaps are refused.
    n_rows, n_columns : int
        How many to choose.
    core : {"best", "cheap"}
        ``"best"`` chooses lines by pivoting on the leading singular vectors, and joins them by
        ``C⁺ X R⁺``. ``"cheap"`` needs no SVD: within a sample, it chooses the lines whose crossing
        has the largest volume, and joins them by a truncated pseudo-inverse of that crossing.
    n_trials : int
        How many random choices compete with a greedy one for the cheap core.
    rtol, max_iter
        For the SVD behind the best core.
    dim, variable, memory, scratch, checkpoint, seed, progress
        As in `svd`.

    Returns
    -------
    CUR

    Notes
    -----
    Lazy data is read once, and kept decoded in memory or in scratch. The driver holds a few arrays
    of the size of ``C`` and ``R``.

    Examples
    --------
    >>> x = pd.DataFrame({"a": [1, 2, 0], "b": [2, 4, 0], "c": [0, 0, 5]}, index=["p", "q", "r"])
    >>> result = cur(x, 2, 2)
    >>> list(result.row_labels), list(result.column_labels), result.relative_error < 1e-12
    (['q', 'r'], ['b', 'c'], True)
    """
    call = dict(locals())
    check_stopping(rtol, max_iter)
    check_seed(seed)
    _check_choices(core, n_trials)
    data = as_labelled(x, variable=variable)
    given = matrix_layout(data, dim)
    _check_counts((n_rows, n_columns), given.matrix_shape, "")
    layout, turn = tall_layout(given)
    counts = (n_rows, n_columns) if layout == given else (n_columns, n_rows)
    error, n_iter = 0.0, 0

    with (
        Engine(memory, scratch, progress) as engine,
        resuming(engine, "cur", data, call),
        serial_blas(),
    ):
        admit(engine, cur_costs, data, layout, counts, core, max_iter)
        matrix = Live.of(Sweeper.of(engine, data.values, layout, data.dtype))
        _check_counts((n_rows, n_columns), matrix.shape[turn], " without its empty lines")
        if core == "best":
            rows, columns, error, n_iter = by_singular_vectors(matrix, counts, seed, rtol, max_iter)
        else:
            rows, columns = by_volume(matrix, counts, n_trials, seed)
        c, u, r, relative_error = join(matrix, rows, columns, core)
    if error > rtol:
        warn_unconverged("The SVD behind the CUR decomposition", n_iter, error, rtol, 2)

    rows, columns = (matrix.rows[rows], matrix.columns[columns])[turn]
    c, rt = (c, r.T)[turn]
    labels = data.labels(given.row_axes)[rows], data.labels(given.column_axes)[columns]
    u = u if layout == given else u.T
    return CUR(
        _labelled(data, given.row_axes, c, labels[1]),
        pd.DataFrame(u, labels[1], labels[0]) if data.kind == "DataFrame" else u,
        move_components(_labelled(data, given.column_axes, rt, labels[0]), to_front=True),
        *labels,
        rows,
        columns,
        relative_error,
        converged=bool(error <= rtol),
        n_iter=n_iter,
        n_passes=engine.n_passes,
        axes=given.row_axes + given.column_axes,
        template=Template.of(data),
    ).read_from(data.sources)


def _labelled(x: Labelled, axes: tuple[int, ...], lines: np.ndarray, chosen: pd.Index) -> Any:
    factor = label_factor(x, axes, lines.reshape(*(x.shape[axis] for axis in axes), -1))
    return factor.set_axis(chosen, axis=1) if x.kind == "DataFrame" else factor


def _check_choices(core: Any, n_trials: Any) -> None:
    if core not in ("best", "cheap"):
        raise ValueError(f"core={core!r} must be 'best' or 'cheap'.")
    if not (isinstance(n_trials, Integral) and int(n_trials) >= 0):
        raise ValueError(f"n_trials={n_trials!r} must be a whole number, 0 or more.")


def _check_counts(counts: tuple[Any, Any], shape: tuple[int, ...], when: str) -> None:
    for name, count, most in zip(("n_rows", "n_columns"), counts, shape, strict=True):
        if not is_count(count, most):
            raise ValueError(
                f"{name}={count!r} does not fit a matrix that is {shape[0]} × {shape[1]}{when}. "
                f"Give a whole number from 1 to {most}."
            )

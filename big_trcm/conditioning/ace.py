"""`conditional_mean`: filling gaps when the mean and the covariances are known."""

import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from big_trcm.conditioning.blockwise import fill_blocks
from big_trcm.conditioning.means import Mean
from big_trcm.data.alignment import aligned_square, aligned_term
from big_trcm.data.delivery import deliver
from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.data.results import Filled
from big_trcm.data.survey import survey
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.checking import as_covariance, in_safe_units
from big_trcm.linalg.operators import Covariance
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.storage.locations import Location
from big_trcm.storage.output import Output


@dataclass(frozen=True, eq=False)
class ConditionalMean(Filled):
    """The data with each gap replaced by its conditional mean.

    Attributes
    ----------
    filled : array
        Of the input's kind, shape and labels.
    converged, n_iter, relative_residual
        How the solver ended, in the worst block.
    n_passes : int
        Passes over the data or over the solver's vectors.
    """

    converged: bool
    n_iter: int
    relative_residual: float
    n_passes: int


def conditional_mean(
    x: Any,
    row_covariance: Any,
    column_covariance: Any,
    *more_covariances: Any,
    mean: Any = 0.0,
    dim: Dim = None,
    variable: Hashable | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    rtol: float = 1e-10,
    max_iter: int = 10_000,
    progress: bool | None = None,
) -> ConditionalMean:
    """Fill gaps with their expectation given the observed cells, under known parameters.

    The model is ``x.ravel() ~ N(mean, kron(row_covariance, column_covariance, ...))``. The
    Kronecker product is never formed. Observed cells come back unchanged.

    Parameters
    ----------
    x : array-like, path or URL
        NaN marks a gap. Wholly missing rows and columns are filled too.
    row_covariance, column_covariance, *more_covariances : operator or matrix
        One for each axis of ``x``; or two, for the rows and the columns that ``dim`` defines.
    mean : number, array, or tuple of these
        Broadcast against ``x``. A tuple is added up, as in ``(row_means[:, None],
        column_means)``. A gap whose mean is NaN stays NaN. Labelled means and covariances are
        matched to the data by label.
    dim : name, number, or list of these, optional
        The axes that form the columns, when two covariances describe more than two axes.
    rtol, max_iter
        When conjugate gradients stop. Stopping short of ``rtol`` gives a `ConvergenceWarning`.
    variable, out, overwrite, memory, scratch, progress
        As in `impute`.

    Returns
    -------
    ConditionalMean

    Notes
    -----
    Rows that are independent, singly or in groups, are solved in one pass. Otherwise an iteration
    takes a pass over blocks with their halos, unless the array is small enough for one task.

    Examples
    --------
    >>> correlated = [[1.0, 0.5], [0.5, 1.0]]
    >>> conditional_mean([[2.0, np.nan], [4.0, 1.0]], np.eye(2), correlated).filled
    array([[2., 1.],
           [4., 1.]])
    """
    check_stopping(rtol, max_iter)
    data = as_labelled(x, variable=variable)
    output = None if out is None else Output(out, overwrite=overwrite, sources=data.sources)
    layout, factors = _arrange(data, (row_covariance, column_covariance, *more_covariances), dim)
    terms = mean if isinstance(mean, tuple) else (mean,)
    known_mean = Mean.of([aligned_term(term, data, "mean") for term in terms], layout)
    with Engine(memory, scratch, progress) as engine:
        blocks = row_blocks(engine, data.values, layout, data.dtype)
        n_gaps = survey(engine, blocks).n_missing
        solution = fill_blocks(
            engine, blocks, n_gaps, known_mean, factors, rtol=rtol, max_iter=max_iter
        )
        filled = deliver(engine, data, solution.value, layout, output)
    if not solution.converged:
        warn_unconverged("The solver", solution.n_iter, solution.relative_residual, rtol, 2)
    return ConditionalMean(
        filled, solution.converged, solution.n_iter, solution.relative_residual, engine.n_passes
    ).read_from(data.sources)


def _arrange(x: Labelled, given: Sequence[Any], dim: Dim) -> tuple[Layout, list[Covariance]]:
    """Check the covariances, and put the longest axis first, as that is cut into blocks."""

    def checked(value: Any, axes: tuple[int, ...], name: str) -> Covariance:
        size = math.prod(x.shape[axis] for axis in axes)
        return in_safe_units(as_covariance(aligned_square(value, x, axes, name), size, name))

    if len(given) == 2:
        layout = matrix_layout(x, dim)
        n_rows, n_columns = layout.matrix_shape
        factors = [
            checked(given[0], layout.row_axes, "row_covariance"),
            checked(given[1], layout.column_axes, "column_covariance"),
        ]
        return (layout, factors) if n_rows >= n_columns else (layout.transposed, factors[::-1])
    if len(given) != len(x.shape) or dim is not None:
        raise ValueError(
            f"{len(given)} covariances were given for data of shape {x.shape}. Give one for each "
            "axis and no dim=, or two for the rows and the columns."
        )
    longest = int(np.argmax(x.shape))
    others = tuple(axis for axis in range(len(given)) if axis != longest)
    factors = [
        checked(given[axis], (axis,), f"The covariance of axis {axis}")
        for axis in (longest, *others)
    ]
    return Layout(x.shape, (longest,), others), factors

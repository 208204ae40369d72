"""`conditional_mean`: filling gaps when the mean and the covariances are known."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from big_trcm.conditioning.blockwise import fill_blocks
from big_trcm.conditioning.costs import conditional_mean_costs
from big_trcm.conditioning.drawing import check_draws, draw_blocks, with_draws
from big_trcm.conditioning.known import Known
from big_trcm.data.access import checked_output
from big_trcm.data.delivery import deliver
from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import Dim
from big_trcm.data.results import Filled, shape_text
from big_trcm.data.resuming import resuming
from big_trcm.data.survey import survey
from big_trcm.engine.costs import admit
from big_trcm.engine.layout import row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.storage.locations import Location


@dataclass(frozen=True, eq=False)
class ConditionalMean(Filled):
    """The data with each gap replaced by its conditional mean.

    Attributes
    ----------
    filled : array
        Of the input's kind, shape and labels; or, with ``draws``, that many such arrays.
    converged, n_iter, relative_residual
        How the solver ended, in the worst block.
    n_passes : int
        Passes over the data or over the solver's vectors.

    Examples
    --------
    >>> done = conditional_mean([[2.0, np.nan]], np.eye(1), [[1.0, 0.5], [0.5, 1.0]])
    >>> done.converged, np.asarray(done)
    (True, array([[2., 1.]]))
    """

    converged: bool
    n_iter: int
    relative_residual: float
    n_passes: int

    def __repr__(self) -> str:
        return self._summary(shape_text(self.filled.shape), f"n_iter={self.n_iter}")


def conditional_mean(
    x: Any,
    row_covariance: Any,
    column_covariance: Any,
    *more_covariances: Any,
    mean: Any = 0.0,
    draws: int | None = None,
    seed: int = 0,
    dim: Dim = None,
    variable: Hashable | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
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
    draws : int, optional
        Fill with this many exact, independent draws from the gaps' joint conditional law instead
        of its mean. ``filled`` then has a leading axis, ``draw``.
    seed : int
        Of the draws, which depend on nothing else but the data and the parameters.
    dim : name, number, or list of these, optional
        The axes that form the columns, when two covariances describe more than two axes.
    rtol, max_iter
        When conjugate gradients stop. Stopping short of ``rtol`` gives a `ConvergenceWarning`.
    variable, out, overwrite, memory, scratch, checkpoint, progress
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
    call = dict(locals())
    check_stopping(rtol, max_iter)
    check_draws(draws, seed)
    data = as_labelled(x, variable=variable)
    output = checked_output(out, overwrite, data.sources)
    known = Known.of(data, (row_covariance, column_covariance, *more_covariances), mean, dim)
    # The parameters count as they were read, whatever form they came in.
    call |= {"row_covariance": None, "column_covariance": None, "more_covariances": None}
    call |= {"a covariance": known.factors, "mean": known.mean}
    with (
        Engine(memory, scratch, progress) as engine,
        resuming(engine, "conditional_mean", data, call),
    ):
        admit(engine, conditional_mean_costs, data, known, draws, output is not None)
        dtype = data.dtype if draws is None else np.dtype(float)
        blocks = row_blocks(engine, data.values, known.layout, dtype)
        n_gaps = survey(engine, blocks).n_missing
        if draws is None:
            solution = fill_blocks(
                engine, blocks, n_gaps, known.mean, known.safe_factors, rtol=rtol, max_iter=max_iter
            )
        else:
            solution = draw_blocks(
                engine, blocks, n_gaps, known, draws, seed, data.dtype, rtol=rtol, max_iter=max_iter
            )
        like, layout = with_draws(data, known.layout, draws)
        filled = deliver(engine, like, solution.value, layout, output)
    if not solution.converged:
        warn_unconverged("The solver", solution.n_iter, solution.relative_residual, rtol, 2)
    return ConditionalMean(
        filled, solution.converged, solution.n_iter, solution.relative_residual, engine.n_passes
    ).read_from(data.sources)

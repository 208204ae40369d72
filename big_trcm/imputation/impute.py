"""`impute`: the main job."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from big_trcm.conditioning.drawing import check_draws
from big_trcm.data.access import checked_output
from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.data.ratings.store import Ratings
from big_trcm.data.results import Filled, shape_text
from big_trcm.data.resuming import resuming
from big_trcm.engine.costs import admit
from big_trcm.engine.passes import Engine
from big_trcm.imputation.costs import impute_costs
from big_trcm.imputation.draws import calibrated_draws
from big_trcm.imputation.merging import delivered
from big_trcm.imputation.penalized import delivered_by_method, posterior_draws
from big_trcm.linalg.stopping import check_stopping
from big_trcm.models.fitting import Fit
from big_trcm.models.publishing import model_of
from big_trcm.models.request import Request
from big_trcm.models.routes import fit_matrix
from big_trcm.models.trcm import TRCM
from big_trcm.storage.locations import Location


@dataclass(frozen=True, eq=False, repr=False)
class Imputation(Filled):
    """Data with its gaps filled, and the model that filled them.

    Attributes
    ----------
    filled : array
        Of the input's kind, shape and labels; with ``out=``, that store as a lazy ``DataArray``.
    model : TRCM
    n_filled : int
        The number of cells that were filled.
    n_passes : int
        Passes over the whole data, from the first read to the last write.
    std : array or None
        With ``std=True``, the standard error of each cell, in the form of ``filled``.
    draws : array or None
        With ``draws=n``, that many completions along a leading axis, ``draw``.

    Examples
    --------
    >>> done = impute([[1, 2, 3], [2, None, 6], [None, None, None], [4, 8, 12]])
    >>> done.n_filled, list(done.empty_rows)
    (1, [2])
    """

    model: TRCM
    n_filled: int
    n_passes: int
    std: Any = None
    draws: Any = None

    def __repr__(self) -> str:
        empty = {"row": len(self.empty_rows), "column": len(self.empty_columns)}
        left = " and ".join(f"{n:,} empty {side}{'s' * (n > 1)}" for side, n in empty.items() if n)
        return self._summary(
            shape_text(self.filled.shape),
            f"{self.n_filled:,} cells filled",
            left and f"{left} left NaN",
            f"rows={self.model.rows!r}, columns={self.model.columns!r}",
            f"validation_rmse={self.validation_rmse:.4g}",
        )

    @property
    def validation_rmse(self) -> float:
        """The error on held-out cells shaped like the gaps, in the data's units."""
        return self.model.validation_rmse

    @property
    def empty_rows(self) -> pd.Index:
        """The labels of the rows that had no data, and stay NaN."""
        return self.model.empty_rows

    @property
    def empty_columns(self) -> pd.Index:
        """The labels of the columns that had no data, and stay NaN."""
        return self.model.empty_columns

    @property
    def converged(self) -> bool:
        return self.model.converged

    @property
    def n_iter(self) -> int:
        return self.model.n_iter


def impute(
    x: Any,
    *,
    out: Location | None = None,
    overwrite: bool = False,
    std: bool = False,
    draws: int | None = None,
    method: str = "auto",
    variable: Hashable | None = None,
    dim: Dim = None,
    rows: str = "auto",
    columns: str = "auto",
    penalty: float | str = "auto",
    ridge: float | str = "auto",
    n_neighbors: int | str = "auto",
    rank: int | str = "auto",
    order: int | str = "auto",
    runs: Any = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    rtol: float = 1e-2,
    max_iter: int = 200,
    progress: bool | None = None,
) -> Imputation:
    """Fill the gaps of an array from the correlations between its rows and between its columns.

    A model and its settings are chosen on held-out cells shaped like the real gaps, and each gap
    gets its conditional mean under that model. Observed cells come back bit for bit. A row or
    column with no data stays NaN. The work runs on the active ``distributed.Client``, if there is
    one, and else on threads.

    Parameters
    ----------
    x : path, URL or array-like
        A Zarr store or NetCDF file; a zarr, Dask, numpy or masked array; a ``DataArray`` or a
        ``DataFrame``. NaN marks a gap. Any chunking and either orientation will do.
    out : path or URL, optional
        Write the result to this Zarr store, which appears whole or not at all.
    overwrite : bool
        Whether ``out`` may replace a Zarr store. It never replaces the input.
    std : bool
        Whether to give each filled cell a standard error, such that ± 1.645 of them hold 90% of
        held-out cells. Observed cells get 0. With ``out``, it is a second array of that store.
    variable : str, optional
        The variable to fill, if the store has several.
    dim : name, number, or list of these, optional
        With more than two axes, those that form the columns; time by default. The others are
        stacked into rows.
    draws : int, optional
        How many multiple imputations to draw as well, as wide as the errors on held-out cells.
        They are not written to ``out``.
    method : {"auto", "marginal_em", "one_step", "ecm", "gibbs"}
        "auto" is the most accurate and the fastest. The others are those of Allen and Tibshirani:
        penalized EM for one side; a fit to the marginal fills, then one conditional mean;
        multi-cycle ECM; and the blocked Gibbs sampler, with four sweeps an iteration.
    rows, columns : str
        The structure of the covariance between rows, and between columns: "auto", "identity",
        "diagonal", "l2", "l1", "neighbors", "factor", or "autoregressive", which is for an
        ordered axis and also fills its wholly missing time points.
    penalty : float or "auto"
        ρ in the penalty on the entries of a precision, ρΣ|·| for "l1" and ρΣ(·)² for "l2", for
        data scaled to unit residual variance.
    ridge : float or "auto"
        The shrinkage of the regressions in a "neighbors" factor.
    n_neighbors : int or "auto"
        How many earlier lines each line is regressed on in a "neighbors" factor.
    rank : int or "auto"
        The number of factors in a "factor" structure, or of singular values that "l2" on both
        sides keeps.
    order : int or "auto"
        How many earlier time points each is regressed on in an "autoregressive" structure.
    runs : array-like or str, optional
        Labels along the ordered axis, or the name of a coordinate that has them; by default one
        named "run". The autoregression starts afresh wherever the label changes.
    memory : int or str, optional
        The working budget of each worker, such as "2GB"; by default a share of what it has.
    scratch : path or URL, optional
        A directory or object store that every worker sees, for what does not fit in memory.
    checkpoint : path or URL, optional
        A directory for the job's progress. If the job is cut short, the same call resumes it.
    seed : int
        Picks the sample and the held-out cells.
    rtol : float
        The relative change in the covariances, or the solver's residual, at which to stop.
        Anything below 1e-5 counts as that.
    max_iter : int
        The most iterations over the whole data.
    progress : bool, optional
        Whether to show progress bars. By default slow passes show one on a terminal.

    Returns
    -------
    Imputation

    Notes
    -----
    Time is linear in the long side. The input is read twice, and regrouped into patches of a
    few thousand correlated lines; each iteration is two passes over those. A worker needs about
    100 MB for up to 500 cells on the short side, and scratch takes twice the data's size.

    Examples
    --------
    >>> import numpy as np
    >>> truth = np.outer(np.arange(1.0, 41), np.arange(1.0, 7))
    >>> x = truth.copy()
    >>> x[5, 2] = np.nan
    >>> print(truth[5, 2], impute(x).filled[5, 2].round(1))
    18.0 18.0
    """
    call = dict(locals())
    if isinstance(x, Ratings):
        raise TypeError(
            "Ratings have too many gaps to fill them all. Fit them with `fit_trcm`, and ask the "
            "model for the pairs that you need with `predict`."
        )
    request = Request.checked(
        rows, columns, penalty, ridge, n_neighbors, seed, method, rank=rank, order=order, runs=runs
    )
    check_stopping(rtol, max_iter)
    check_draws(draws, seed)
    data = as_labelled(x, variable=variable)
    layout = matrix_layout(data, dim)
    output = checked_output(out, overwrite, data.sources)
    with Engine(memory, scratch, progress) as engine, resuming(engine, "impute", data, call):
        admit(engine, impute_costs, data, layout, request, max_iter, std, draws, bool(output))
        fitted = fit_matrix(engine, data, layout, request, rtol, max_iter, std=std, n_draws=draws)
        model = model_of(engine, fitted, data, layout, rtol)
        if isinstance(fitted, Fit):
            n_filled, drawn = fitted.data.n_gaps, None
            filled, errors = delivered(engine, data, fitted, output, std)
        else:
            n_filled, drawn = fitted.n_gaps, posterior_draws(engine, data, fitted)
            filled, errors = delivered_by_method(engine, data, fitted, output, std)
        n_passes = engine.n_passes
        if draws and drawn is None:
            options = {
                "variable": variable,
                "memory": memory,
                "scratch": scratch,
                "progress": progress,
            }
            done = calibrated_draws(x, model, fitted, filled, draws, seed=seed, **options)
            drawn, n_passes = done.filled, n_passes + done.n_passes
    return Imputation(filled, model, n_filled, n_passes, errors, drawn)

"""`impute`: the main job."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from big_trcm.data.delivery import deliver
from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.data.ratings.store import Ratings
from big_trcm.data.results import Filled
from big_trcm.engine.passes import Engine
from big_trcm.imputation.merging import filled_blocks
from big_trcm.linalg.stopping import check_stopping
from big_trcm.models.fitting import fit
from big_trcm.models.request import Request
from big_trcm.models.trcm import TRCM, model_of
from big_trcm.storage.locations import Location
from big_trcm.storage.output import Output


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
    """

    model: TRCM
    n_filled: int
    n_passes: int

    def __repr__(self) -> str:
        return (
            f"Imputation({self.n_filled:,} cells filled; {len(self.empty_rows):,} rows and "
            f"{len(self.empty_columns):,} columns with no data left NaN; {self.model})"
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
    variable: Hashable | None = None,
    dim: Dim = None,
    rows: str = "auto",
    columns: str = "auto",
    penalty: float | str = "auto",
    ridge: float | str = "auto",
    n_neighbors: int | str = "auto",
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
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
    variable : str, optional
        The variable to fill, if the store has several.
    dim : name, number, or list of these, optional
        With more than two axes, those that form the columns; time by default. The others are
        stacked into rows.
    rows, columns : {"auto", "identity", "diagonal", "l2", "neighbors"}
        The structure of the covariance between rows, and between columns.
    penalty : float or "auto"
        ρ in the penalty ρ‖Σ⁻¹‖² of an "l2" factor, for data scaled to unit residual variance.
    ridge : float or "auto"
        The shrinkage of the regressions in a "neighbors" factor.
    n_neighbors : int or "auto"
        How many earlier lines each line is regressed on in a "neighbors" factor.
    memory : int or str, optional
        The working budget of each worker, such as "2GB"; by default a share of what it has.
    scratch : path, optional
        A directory that every worker sees, for what does not fit in memory.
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
    if isinstance(x, Ratings):
        raise TypeError(
            "Ratings have too many gaps to fill them all. Fit them with `fit_trcm`, and ask the "
            "model for the pairs that you need with `predict`."
        )
    request = Request.checked(rows, columns, penalty, ridge, n_neighbors, seed)
    check_stopping(rtol, max_iter)
    data = as_labelled(x, variable=variable)
    layout = matrix_layout(data, dim)
    output = None if out is None else Output(out, overwrite=overwrite, sources=data.sources)
    with Engine(memory, scratch, progress) as engine:
        fitted = fit(engine, data, layout, request, rtol, max_iter)
        model = model_of(engine, fitted, data, layout, rtol)
        filled = deliver(engine, data, filled_blocks(fitted), fitted.data.layout, output)
    return Imputation(filled, model, fitted.data.n_gaps, engine.n_passes)

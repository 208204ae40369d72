"""`fit_trcm`: the model of a matrix or of ratings, by whichever route suits the request."""

import os
from collections.abc import Hashable
from typing import Any

from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.data.ratings.store import Ratings
from big_trcm.data.resuming import resuming
from big_trcm.engine.costs import admit
from big_trcm.engine.passes import Engine
from big_trcm.linalg.stopping import check_stopping
from big_trcm.models.costs import fit_costs
from big_trcm.models.publishing import model_of, model_of_ratings
from big_trcm.models.ratings.fitting import fit_ratings, refuse_dense_options
from big_trcm.models.request import Request
from big_trcm.models.routes import fit_matrix
from big_trcm.models.trcm import TRCM
from big_trcm.storage.locations import Location


def fit_trcm(
    x: Any,
    rows: str = "auto",
    columns: str = "auto",
    penalty: float | str = "auto",
    *,
    method: str = "auto",
    rank: int | str = "auto",
    ridge: float | str = "auto",
    n_neighbors: int | str = "auto",
    order: int | str = "auto",
    runs: Any = None,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    rtol: float = 1e-2,
    max_iter: int = 200,
    progress: bool | None = None,
) -> TRCM:
    """Fit means and a covariance for both the rows and the columns of data with or without gaps.

    The parameters are those of `impute`, which does the same fit and also returns the data.
    ``x`` may also be `Ratings`. Both sides then have the "factor" structure, of this ``rank``
    (by default up to 32), and the model can `~TRCM.predict` and `~TRCM.recommend`.

    Returns
    -------
    TRCM

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(2000, 3)) @ np.array([[1, 1, 0], [0, 1, 0], [0, 0, 2]])
    >>> model = fit_trcm(x, rows="identity", columns="l2", penalty=1e-3)
    >>> np.abs(model.column_covariance.to_dense()).round()
    array([[1., 1., 0.],
           [1., 2., 0.],
           [0., 0., 4.]])
    """
    call = dict(locals())
    check_stopping(rtol, max_iter)
    if isinstance(x, Ratings):
        unused = {"penalty": penalty, "ridge": ridge, "n_neighbors": n_neighbors, "order": order}
        refuse_dense_options(
            rows, columns, **unused, method=method, dim=dim, variable=variable, runs=runs
        )
        with Engine(memory, scratch, progress) as engine, resuming(engine, "fit_trcm", x, call):
            rated = fit_ratings(engine, x, rank, seed, rtol, max_iter)
            return model_of_ratings(engine, rated, x, seed, rtol)
    request = Request.checked(
        rows, columns, penalty, ridge, n_neighbors, seed, method, rank=rank, order=order, runs=runs
    )
    data = as_labelled(x, variable=variable)
    layout = matrix_layout(data, dim)
    with Engine(memory, scratch, progress) as engine, resuming(engine, "fit_trcm", data, call):
        admit(engine, fit_costs, data, layout, request, max_iter)
        fitted = fit_matrix(engine, data, layout, request, rtol, max_iter)
        return model_of(engine, fitted, data, layout, rtol)

"""`fit_trcm` and the model that it returns."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from big_trcm.conditioning.ace import ConditionalMean, conditional_mean
from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.data.results import Result
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Covariance
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.models.assembly import assemble
from big_trcm.models.fitting import Fit, fit
from big_trcm.models.request import Request


@dataclass(frozen=True, eq=False, repr=False)
class TRCM(Result):
    """A transposable regularized covariance model of a matrix.

    ``x.ravel() ~ N((row_mean[:, None] + column_mean).ravel(), kron(row_covariance,
    column_covariance))``. Only that sum and that product are identified, not their parts.

    Attributes
    ----------
    rows, columns : str
        The structure of each covariance.
    row_mean, column_mean : numpy.ndarray
        NaN for a line with no data.
    row_covariance, column_covariance : Covariance
        Operators. A line with no data is independent of the rest.
    row_labels, column_labels : pandas.Index
    shape, dims, column_axes : tuple
        The shape and the axes of the data, and which of its axes form the columns.
    penalty, ridge, n_neighbors
        The settings of the last iteration; None where no structure uses one.
    validation_rmse : float
        The error on held-out cells shaped like the gaps; NaN if there was too little data.
    converged : bool
    n_iter, n_passes : int
        Iterations on, and passes over, the whole data. The search on a sample is not counted.
    """

    rows: str
    columns: str
    row_mean: np.ndarray
    column_mean: np.ndarray
    row_covariance: Covariance
    column_covariance: Covariance
    row_labels: pd.Index
    column_labels: pd.Index
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    column_axes: tuple[int, ...]
    penalty: float | None
    ridge: float | None
    n_neighbors: int | None
    seed: int
    validation_rmse: float
    converged: bool
    n_iter: int
    n_passes: int

    def __repr__(self) -> str:
        return (
            f"TRCM({len(self.row_mean):,} rows: {self.rows}, {len(self.column_mean):,} columns: "
            f"{self.columns}, validation_rmse={self.validation_rmse:.4g})"
        )

    @property
    def empty_rows(self) -> pd.Index:
        """The labels of the rows that had no data."""
        return self.row_labels[np.isnan(self.row_mean)]

    @property
    def empty_columns(self) -> pd.Index:
        """The labels of the columns that had no data."""
        return self.column_labels[np.isnan(self.column_mean)]

    def impute(
        self, x: Any, *, variable: Hashable | None = None, rtol: float = 1e-6, **options: Any
    ) -> ConditionalMean:
        """Fill the gaps of data with the rows and columns that were fitted, without a refit.

        Lines that had no data stay as they are. ``options`` go to `conditional_mean`.
        """
        data = as_labelled(x, variable=variable)
        dims = tuple(map(str, data.dims))
        if dims != self.dims and sorted(dims) == sorted(self.dims):
            raise ValueError(
                f"The data has the axes {dims}; transpose it to {self.dims}, as fitted."
            )
        if data.shape != self.shape:
            raise ValueError(
                f"The data has shape {data.shape}, but the model was fitted to {self.shape}. "
                "Pass data with the same rows and columns, or call `impute` to fit anew."
            )
        layout = matrix_layout(data, self.column_axes)
        means = []
        for side, axes, labels, mean in [
            ("row", layout.row_axes, self.row_labels, self.row_mean),
            ("column", layout.column_axes, self.column_labels, self.column_mean),
        ]:
            if data.kind != "array" and not data.labels(axes).equals(labels):
                raise ValueError(
                    f"The data's {side} labels differ from the model's, or are in another order. "
                    f"Align the data to the model's `{side}_labels` first."
                )
            means.append(
                mean.reshape([n if axis in axes else 1 for axis, n in enumerate(self.shape)])
            )
        return conditional_mean(
            x,
            self.row_covariance,
            self.column_covariance,
            mean=tuple(means),
            dim=self.column_axes,
            variable=variable,
            rtol=rtol,
            **options,
        )


def fit_trcm(
    x: Any,
    rows: str = "auto",
    columns: str = "auto",
    penalty: float | str = "auto",
    *,
    ridge: float | str = "auto",
    n_neighbors: int | str = "auto",
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    seed: int = 0,
    rtol: float = 1e-2,
    max_iter: int = 200,
    progress: bool | None = None,
) -> TRCM:
    """Fit means and a covariance for both the rows and the columns of data with or without gaps.

    The parameters are those of `impute`, which does the same fit and also returns the data.

    Returns
    -------
    TRCM

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(2000, 3)) @ np.array([[1, 1, 0], [0, 1, 0], [0, 0, 2]])
    >>> model = fit_trcm(x, rows="identity", columns="l2", penalty=1e-3)
    >>> np.abs(model.column_covariance.to_dense()).round()
    array([[1., 1., 0.],
           [1., 2., 0.],
           [0., 0., 4.]])
    """
    request = Request.checked(rows, columns, penalty, ridge, n_neighbors, seed)
    check_stopping(rtol, max_iter)
    data = as_labelled(x, variable=variable)
    layout = matrix_layout(data, dim)
    with Engine(memory, scratch, progress) as engine:
        return model_of(
            engine, fit(engine, data, layout, request, rtol, max_iter), data, layout, rtol
        )


def model_of(engine: Engine, fitted: Fit, x: Labelled, layout: Layout, rtol: float) -> TRCM:
    """The public form of a fit. Warns the caller's caller if that stopped short."""
    rows, columns = assemble(engine, fitted, layout)
    settings = fitted.settings
    if fitted.shortfall is not None:
        warn_unconverged("The fit", fitted.n_iter, fitted.shortfall, rtol, 3)
    has_neighbors = "neighbors" in settings.structures
    model = TRCM(
        rows=rows.structure,
        columns=columns.structure,
        row_mean=rows.mean,
        column_mean=columns.mean,
        row_covariance=rows.covariance,
        column_covariance=columns.covariance,
        row_labels=x.labels(layout.row_axes),
        column_labels=x.labels(layout.column_axes),
        shape=x.shape,
        dims=tuple(map(str, x.dims)),
        column_axes=layout.column_axes,
        penalty=settings.penalty if "l2" in settings.structures else None,
        ridge=settings.ridge if has_neighbors else None,
        n_neighbors=settings.n_neighbors if has_neighbors else None,
        seed=fitted.seed,
        validation_rmse=fitted.validation_rmse,
        converged=fitted.shortfall is None,
        n_iter=fitted.n_iter,
        n_passes=engine.n_passes,
    )
    return model.read_from(x.sources)

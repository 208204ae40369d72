"""Covariates of the replicates: joined to the data by label, and made into a design."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr


def joined(covariates: Any, labels: pd.Index) -> pd.DataFrame:
    """A table of floats with a row for each of these replicates."""
    if isinstance(covariates, xr.DataArray) and labels.name in covariates.dims:
        covariates = covariates.transpose(labels.name, ...)
    if isinstance(covariates, xr.DataArray | xr.Dataset) and len(covariates.dims) in (1, 2):
        covariates = covariates.to_pandas()
    try:
        table = pd.DataFrame(covariates)
    except (ValueError, TypeError) as error:
        raise ValueError(
            "covariates must be a table, with a row for each replicate and a column for each "
            "covariate."
        ) from error
    table = table.iloc[_rows(table.index, labels)].set_axis(labels)
    for name, column in table.items():
        if column.dtype.kind not in "biuf" or column.isna().any() or np.isinf(column).any():
            raise ValueError(
                f"The covariate {name!r} must be a finite number for every replicate. Fill its "
                "gaps, and code categories with pandas.get_dummies(..., drop_first=True)."
            )
    return table.astype(float)


def _rows(given: pd.Index, wanted: pd.Index) -> np.ndarray:
    unlabelled = [index.equals(pd.RangeIndex(len(index))) for index in (given, wanted)]
    numbered = isinstance(wanted, pd.RangeIndex) and unlabelled[1]
    if given.is_unique and wanted.isin(given).all() and (len(given) == len(wanted) or not numbered):
        return given.get_indexer(wanted)
    if given.equals(wanted) or (any(unlabelled) and len(given) == len(wanted)):
        return np.arange(len(wanted))
    if any(unlabelled):
        raise ValueError(
            f"covariates has {len(given)} rows, but the data has {len(wanted)} replicates. Pass "
            "covariates= a row for each."
        )
    absent, repeated = wanted[~wanted.isin(given)], given[given.duplicated()]
    fault = f"no row for {absent[0]!r}" if len(absent) else f"several rows for {repeated[0]!r}"
    raise ValueError(
        f"covariates has {fault}. Pass covariates= one row for each replicate's label."
    )


@dataclass(frozen=True, eq=False)
class Design:
    """An intercept and the covariates. ``span`` is an orthonormal basis of their columns,
    and ``solver`` takes fitted values to coefficients."""

    span: np.ndarray
    solver: np.ndarray

    @classmethod
    def of(cls, covariates: pd.DataFrame | None, n_replicates: int) -> "Design":
        values = np.empty((n_replicates, 0)) if covariates is None else covariates.to_numpy()
        count = 1 + values.shape[1]
        if n_replicates <= count:
            raise ValueError(
                f"Each cell's mean has {count} coefficients, which leaves nothing of "
                f"{n_replicates} replicates for the covariances. Give more, or a simpler mean."
            )
        center, spread = values.mean(axis=0), np.ptp(values, axis=0)
        spread = np.where(spread > 0, spread, np.inf)
        standard = with_intercept((values - center) / spread)
        if np.linalg.matrix_rank(standard, rtol=1e-10) < count:
            raise ValueError(
                "A covariate is constant, or a combination of the others. Drop it; the intercept "
                "is always fitted."
            )
        solver = np.linalg.pinv(standard)
        solver[1:] /= spread[:, None]
        solver[0] -= center @ solver[1:]
        return cls(np.linalg.qr(standard).Q, solver)

    @property
    def n_coefficients(self) -> int:
        return len(self.solver)

    def contrasts(self) -> np.ndarray:
        """An orthonormal basis of all that is orthogonal to the design."""
        return np.linalg.qr(self.span, mode="complete").Q[:, self.n_coefficients :]


def with_intercept(values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(values)), values])

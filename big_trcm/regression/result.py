"""What every regression path offers: choosing a point, its coefficients, and predictions."""

import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from big_trcm.data.alignment import positions
from big_trcm.data.inputs import Labelled, open_matrix
from big_trcm.data.results import Result
from big_trcm.engine.layout import Layout
from big_trcm.regression.families import family_named
from big_trcm.regression.problem import has_labels

# With more coefficients than this share of the samples, AIC prefers a full fit of pure noise.
_CROWDED = 0.8


@dataclass(frozen=True, eq=False, repr=False)
class Path(Result):
    """Fits along a falling ``gamma``. Subclasses say how to find the fit at any γ."""

    gamma: np.ndarray
    intercept: np.ndarray
    deviance: np.ndarray
    df: np.ndarray
    aic: np.ndarray
    bic: np.ndarray
    cv: pd.DataFrame | None
    predictors: pd.Index
    family: str
    link: str
    converged: bool
    n_iter: int
    n_passes: int
    # What it takes to read new data, and to refit between the points.
    predictor_dims: tuple[str, ...]
    predictor_axes: tuple[int, ...]
    y: np.ndarray = field(repr=False)

    def select(self, criterion: str = "bic") -> float:
        """The γ that is best by ``"aic"``, ``"bic"``, ``"cv"`` or ``"cv_1se"``.

        The last is the largest γ within one standard error of the best cross-validated deviance.
        """
        if criterion in ("aic", "bic"):
            values, n = getattr(self, criterion), len(self.y)
            if family_named(self.family).has_dispersion and len(self.predictors) + 1 > _CROWDED * n:
                # The estimated noise vanishes as the fit saturates, and the criteria with it.
                values = np.where(self.df <= n / 2, values, np.inf)
            return float(self.gamma[np.nanargmin(values)])
        if criterion not in ("cv", "cv_1se"):
            raise ValueError(f"{criterion!r} is no criterion; use 'aic', 'bic', 'cv' or 'cv_1se'.")
        if self.cv is None:
            raise ValueError("This path was not cross-validated. Compute it with cv=10.")
        gamma, deviance, error = self.cv[["gamma", "deviance", "std_error"]].to_numpy().T
        best = deviance.argmin()
        allowed = deviance[best] + (error[best] if criterion == "cv_1se" else 0)
        return float(gamma[np.argmax(deviance <= allowed)])

    def coefficients(self, gamma: float | str) -> pd.Series:
        """The coefficient of every predictor, by label, at any γ or at a criterion's choice."""
        _, numbers, values = self._fit_at(self._resolve(gamma))
        coefficients = np.zeros(len(self.predictors))
        coefficients[numbers] = values
        return pd.Series(coefficients, self.predictors, name="coefficient")

    def intercept_at(self, gamma: float | str) -> float:
        """The intercept that goes with `coefficients`."""
        return float(self._fit_at(self._resolve(gamma))[0])

    def predict(
        self, x: Any, gamma: float | str, *, linear: bool = False, variable: Hashable | None = None
    ) -> Any:
        """The mean response of new samples.

        Parameters
        ----------
        x : path, URL or array-like
            Laid out as the data was. Where both have labels, predictors are matched by label.
            Only those with a coefficient are read, or need be there.
        gamma : float or str
            Any point of the path, or a criterion for `select`.
        linear : bool
            Whether to return the linear predictor instead of the mean.
        variable : hashable, optional
            The variable to take from a store or ``Dataset`` that holds several.

        Returns
        -------
        numpy.ndarray, pandas.Series or xarray.DataArray
            One value for each sample, with its labels.
        """
        intercept, numbers, coefficients = self._fit_at(self._resolve(gamma))
        if getattr(x, "ndim", None) == 1:
            raise ValueError(
                f"x has shape {x.shape}, but needs an axis for the samples too. For one sample, "
                "pass `x[[i]]` or `frame.iloc[[i]]`; for one predictor, `x[:, None]`."
            )
        data, values = open_matrix(x, variable)
        layout = self._layout_of(data)
        if scipy.sparse.issparse(values):
            matrix = values if layout.row_axes == (0,) else values.T
        else:
            matrix = values.transpose(layout.row_axes + layout.column_axes)
            matrix = matrix.reshape(layout.matrix_shape)
        at = self._find(numbers, data.labels(layout.column_axes))
        eta = np.full(layout.matrix_shape[0], intercept)
        if len(at):
            order = np.argsort(at)
            needed = matrix if len(at) == matrix.shape[1] else matrix[:, at[order]]
            with np.errstate(invalid="ignore"):
                eta += np.asarray(needed @ coefficients[order])
        if not np.isfinite(eta).all():
            raise ValueError(
                f"The sample at position {np.isfinite(eta).argmin()} has missing or infinite "
                "values in predictors that the fit uses. Fill them first with `big_trcm.impute`."
            )
        predicted = eta if linear else family_named(self.family, self.link).to_mean(eta)
        if np.isnan(predicted).any():
            warnings.warn(
                f"The inverse link gives {np.isnan(predicted).sum()} samples no positive mean, so "
                "they get NaN. With link='log' every sample has one.",
                stacklevel=2,
            )
        return _by_sample(predicted, data, layout)

    def without_samples(self) -> Self:
        """A copy to share, which holds no training sample's predictors or response.

        The knots and every criterion's γ are unchanged. Between its knots, a curved path is then
        interpolated linearly rather than solved.
        """
        # Only the response's length and mean are still needed.
        return replace(self, y=np.full(len(self.y), self.y.mean())).read_from(self._inputs)

    def _fit_at(self, gamma: float) -> tuple[float, np.ndarray, np.ndarray]:
        """The intercept, the numbers of the predictors in use, and their coefficients."""
        raise NotImplementedError

    def _resolve(self, gamma: float | str) -> float:
        if isinstance(gamma, str):
            return self.select(gamma)
        if not isinstance(gamma, Real) or math.isnan(gamma) or gamma < 0:
            raise ValueError(f"gamma={gamma!r} must be one number, 0 or more, or a criterion.")
        return float(gamma)

    def _layout_of(self, x: Labelled) -> Layout:
        names, axes = [str(dim) for dim in x.dims], self.predictor_axes
        if x.kind == "DataArray" and set(self.predictor_dims) < set(names):
            axes = tuple(map(names.index, self.predictor_dims))
        if max(*axes, len(axes)) >= len(names):
            raise ValueError(
                f"x has the axes {x.dims}, but needs {self.predictor_dims} for the predictors and "
                "another for the samples."
            )
        return Layout(x.shape, tuple(a for a in range(len(names)) if a not in axes), axes)

    def _find(self, numbers: np.ndarray, given: pd.Index) -> np.ndarray:
        if given.equals(self.predictors):
            return numbers
        if has_labels(given) and has_labels(self.predictors):
            return positions(given, self.predictors[numbers], "x")
        if len(given) != len(self.predictors):
            raise ValueError(
                f"x has {len(given)} predictors, but the path has {len(self.predictors)}. Give "
                "the same ones."
            )
        if has_labels(given) and given.isin(self.predictors).all():  # Numbered, and reordered.
            return positions(given, self.predictors[numbers], "x")
        return numbers


def criteria(misfit: np.ndarray, n_parameters: np.ndarray, n_samples: int) -> dict[str, Any]:
    """AIC and BIC, from minus twice the log-likelihood."""
    return {"aic": misfit + 2 * n_parameters, "bic": misfit + np.log(n_samples) * n_parameters}


def validation_table(gamma: np.ndarray, losses: np.ndarray, sizes: np.ndarray) -> pd.DataFrame:
    """From each fold's mean deviance at each γ, as (folds, γ), and the sizes of the folds."""
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.average(losses, axis=0, weights=sizes)
        variance = np.average((losses - mean) ** 2, axis=0, weights=sizes) / (len(sizes) - 1)
    return pd.DataFrame({"gamma": gamma, "deviance": mean, "std_error": np.sqrt(variance)})


def _by_sample(values: np.ndarray, x: Labelled, layout: Layout) -> Any:
    if x.kind == "DataFrame":
        return pd.Series(values, x.labels(layout.row_axes), name="prediction")
    values = values.reshape(layout.row_shape)
    if x.kind == "array":
        return values
    dims = [x.dims[axis] for axis in layout.row_axes]
    others = [key for key, coordinate in x.coords.items() if not set(coordinate.dims) <= set(dims)]
    coords = x.coords.to_dataset().drop_vars(others).coords
    return xr.DataArray(values, coords, dims, name="prediction")

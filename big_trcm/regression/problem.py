"""The user's predictors, response and folds: checked, and joined by label."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
import xarray as xr

from big_trcm.data.alignment import positions
from big_trcm.data.inputs import Labelled, open_matrix
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.engine.sweeps import Sweeper
from big_trcm.linalg.checking import is_count
from big_trcm.regression.families import Family

_LARGEST_RESPONSE = 1e80


@dataclass(frozen=True, eq=False)
class Problem:
    """Samples are the rows of ``layout``, and predictors its columns."""

    data: Labelled
    values: Any
    layout: Layout
    family: Family
    y: np.ndarray

    @classmethod
    def of(cls, x: Any, y: Any, family: Family, dim: Dim, variable: Hashable | None) -> Self:
        data, values = open_matrix(x, variable)
        if dim is None and isinstance(y, xr.DataArray) and set() < set(y.dims) < set(data.dims):
            dim = [name for name in data.dims if name not in y.dims]
        layout = matrix_layout(data, dim)
        response = _checked_response(_by_sample(y, data, layout, "y"), family)
        return cls(data, values, layout, family, response)

    @property
    def predictors(self) -> pd.Index:
        return self.data.labels(self.layout.column_axes)

    @property
    def predictor_dims(self) -> tuple[str, ...]:
        return tuple(str(self.data.dims[axis]) for axis in self.layout.column_axes)

    def source(self, engine: Engine) -> Sweeper:
        """The data with a predictor in each row."""
        return Sweeper.of(engine, self.values, self.layout.transposed, self.data.dtype)

    def refuse_gap(self, number: int) -> NoReturn:
        raise ValueError(
            f"Predictor {self.predictors[[number]].tolist()[0]!r} has missing or infinite values, "
            "but a path needs complete data. Fill the gaps first with `big_trcm.impute`, or drop "
            "such predictors."
        )

    def folds(self, cv: Any, seed: int) -> list[np.ndarray]:
        """For each fold, a mask of the samples that it holds out."""
        if cv is None:
            return []
        n = len(self.y)
        if np.ndim(cv) == 0:
            if not (is_count(cv, n) and cv > 1):
                raise ValueError(
                    f"cv={cv!r} must be a number of folds from 2 to {n}, or each sample's fold."
                )
            order = np.random.default_rng(seed).permutation(n)
            if self.family.name == "binomial":  # Deal out each class evenly.
                order = order[np.argsort(self.y[order], kind="stable")]
            fold = np.argsort(order) % int(cv)
        else:
            fold = pd.factorize(_by_sample(cv, self.data, self.layout, "cv"))[0]
            if fold.min() < 0 or fold.max() == 0:
                raise ValueError("cv must give every sample a fold, and name at least two folds.")
        held_out = [fold == number for number in range(fold.max() + 1)]
        if any(np.ptp(self.y[~mask]) == 0 for mask in held_out):
            raise ValueError(
                "y is constant once one of the folds is held out, so nothing can be fitted there. "
                "Choose other folds, or leave cv out and select by 'bic'."
            )
        return held_out


def has_labels(index: pd.Index) -> bool:
    return not (isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1)


def _by_sample(given: Any, x: Labelled, layout: Layout, name: str) -> np.ndarray:
    """One value for each sample: by label where both sides have labels, and else in order."""
    dims, n = [x.dims[axis] for axis in layout.row_axes], layout.matrix_shape[0]
    if isinstance(given, pd.DataFrame) and given.shape[1] == 1:
        given = given.iloc[:, 0]
    if isinstance(given, xr.DataArray):
        given = given.transpose(*dims) if set(given.dims) == set(dims) else given
        given = given.to_series() if given.indexes and given.ndim == len(dims) else given
    if isinstance(given, pd.Series):
        labels = x.labels(layout.row_axes)
        # A DataFrame's row numbers are labels too, as they are to pandas.
        if x.kind == "DataFrame" or any(x.dims[axis] in x.coords for axis in layout.row_axes):
            given = given.iloc[positions(given.index, labels, name)]
        given = given.to_numpy()
    values: np.ndarray = np.ma.asarray(given)
    if values.shape not in ((n,), (n, 1), layout.row_shape):
        raise ValueError(
            f"{name} has shape {values.shape}, but x has {n} samples. Give one value for each. If "
            "the samples lie along another axis of x, pass dim= the axes of the predictors."
        )
    if np.ma.is_masked(values):
        values = np.ma.filled(values.astype(object), np.nan)
    return np.asarray(values).ravel()


def _checked_response(given: np.ndarray, family: Family) -> np.ndarray:
    missing = pd.isna(given)
    if missing.any():
        raise ValueError(
            f"y is missing for {missing.sum()} of the samples, first at position "
            f"{missing.argmax()}. Drop those samples, or fill the gaps with `big_trcm.impute`."
        )
    kind = pd.api.types.infer_dtype(given)
    if kind not in ("boolean", "integer", "floating", "mixed-integer-float", "decimal"):
        raise TypeError(
            f"y holds values such as {given[:1].tolist()[0]!r}, but the {family.name} family needs "
            f"{family.needs}. Convert it; for two classes, pass `y == the class of interest`."
        )
    y = given.astype(float)
    outside = ~(np.isfinite(y) & family.accepts(y))
    if outside.any():
        raise ValueError(
            f"y is {y[outside][0]:g} at position {outside.argmax()}, but the {family.name} family "
            f"needs {family.needs}. Recode y, or choose another family."
        )
    if np.ptp(y) == 0:
        raise ValueError(f"y is {y[0]:g} for every sample, so there is nothing to predict.")
    if not 1 / _LARGEST_RESPONSE <= (size := np.abs(y).max()) <= _LARGEST_RESPONSE:
        raise ValueError(
            f"y reaches {size:g}, but its powers are numbers only if that is between "
            f"{1 / _LARGEST_RESPONSE:g} and {_LARGEST_RESPONSE:g}. Give y in other units."
        )
    return y

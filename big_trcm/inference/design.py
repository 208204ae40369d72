"""A user's groups, design and contrast, matched to the columns and reduced to one direction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
import xarray as xr

from big_trcm.data.inputs import Labelled
from big_trcm.data.nifti.cleaning import removed_bases
from big_trcm.engine.layout import Layout
from big_trcm.inference.formulas import contrast_weights, formula_matrix

_NEGLIGIBLE = 1e-9


@dataclass(frozen=True, eq=False)
class Design:
    """``basis`` is orthonormal and spans the model; only its last column is tested.

    A row's effect is ``size`` times its coordinate along that column.
    """

    basis: np.ndarray
    size: float
    name: str

    @property
    def direction(self) -> np.ndarray:
        return self.basis[:, -1]

    @property
    def nuisance(self) -> np.ndarray:
        return self.basis[:, :-1]

    @property
    def df(self) -> int:
        return self.basis.shape[0] - self.basis.shape[1]

    @property
    def is_comparison(self) -> bool:
        """Whether adding a constant to a row leaves its effect alone."""
        return bool(abs(self.direction.sum()) < 1e-6)

    def residuals(self, rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ self.basis) @ self.basis.T

    @classmethod
    def of(cls, nuisance: np.ndarray, tested: np.ndarray, name: str) -> "Design":
        """For the coefficient of the column ``tested``, beside the columns of ``nuisance``."""
        lengths = np.linalg.norm(nuisance, axis=0)
        basis = nuisance[:, lengths > 0] / lengths[lengths > 0]
        basis = scipy.linalg.orth(basis, _NEGLIGIBLE) if basis.size else basis
        own = tested - basis @ (basis.T @ tested)
        own -= basis @ (basis.T @ own)
        length = float(np.linalg.norm(own))
        if length <= 1e-7 * np.linalg.norm(tested):
            raise ValueError(
                f"The design is confounded: {name} cannot be told apart from its other terms, or "
                "from regressors already removed from the data. Drop the term that repeats it."
            )
        design = cls(np.column_stack([basis, own / length]), 1 / length, name)
        if design.df < 1:
            raise ValueError(
                f"The design has {design.basis.shape[1]} independent terms for {len(tested)} "
                "samples, which leaves none to estimate a variance. Add samples or drop terms."
            )
        return design


def read_design(
    x: Labelled, layout: Layout, groups: Any, design: Any, samples: Any, contrast: Any
) -> Design:
    """With neither groups nor a design, the test is of each row's mean."""
    if groups is not None and design is not None:
        raise ValueError("Pass groups= or design=, not both; a design can hold the groups.")
    labels, along = x.labels(layout.column_axes), column_coordinates(x, layout)
    needs_table = isinstance(design, str) or isinstance(groups, str)
    if samples is not None and not needs_table:
        raise ValueError("samples= is used only by a formula in design=, or a name in groups=.")
    if needs_table:
        table = pd.DataFrame(along) if samples is None else by_label(samples, labels, "samples")
    if isinstance(groups, str):
        if groups not in table:
            raise ValueError(f"groups={groups!r} is not among {list(table)}. Name one of those.")
        groups = table[groups].array
    if groups is not None:
        matrix, default = _indicators(by_label(groups, labels, "groups"))
    elif design is None:
        matrix, default = pd.DataFrame({"mean": np.ones(len(labels))}), {"mean": 1}
    else:
        formula = isinstance(design, str)
        matrix = formula_matrix(design, table) if formula else by_label(design, labels, "design")
        varying = matrix.columns[matrix.nunique() > 1] if matrix.shape[1] > 1 else matrix.columns
        default = {varying[0]: 1} if len(varying) == 1 else None
    values, names = _numbers(matrix), list(matrix.columns)
    weights = contrast_weights(default if contrast is None else contrast, names)
    # Solving the contrast for one coefficient makes it the coefficient of that column.
    pivot = int(np.abs(weights).argmax())
    tested = values[:, pivot] / weights[pivot]
    others = np.delete(values - np.outer(tested, weights), pivot, axis=1)
    name = " ".join(f"{w:+g} × {term}" for w, term in zip(weights, names, strict=True) if w)
    return Design.of(np.column_stack([others, *_removed(along, len(labels))]), tested, name)


def column_coordinates(x: Labelled, layout: Layout) -> dict[Any, np.ndarray]:
    dims = tuple(x.dims[axis] for axis in layout.column_axes)
    return {
        name: coordinate.to_numpy()
        for name, coordinate in x.coords.items()
        if len(dims) == 1 and coordinate.dims == dims
    }


def by_label(given: Any, labels: pd.Index, name: str) -> pd.DataFrame:
    """A table with a row for each column of the data: by label where both sides have labels."""
    if isinstance(given, xr.DataArray):
        given = given.to_pandas()
    elif isinstance(given, Mapping) and all(map(np.isscalar, given.values())):
        given = pd.Series(given)
    if np.isscalar(given):
        raise ValueError(f"{name}={given!r} must have an entry for each of {len(labels)} samples.")
    table = _keyed(pd.DataFrame(given), labels)
    index = table.index
    # pandas keeps the numbers of columns that were shuffled, so these are labels too.
    shuffled = isinstance(given, pd.Series | pd.DataFrame) and _numbers_all(labels)
    numbered = _is_default(labels) and index.dtype.kind in "iu" and index.isin(labels).all()
    # As in nilearn's design matrices, which are indexed by seconds and not by volume.
    timed = index.dtype.kind == "f" and labels.dtype.kind in "iu" and labels.name == "time"
    in_order = _is_default(index) and not (shuffled and len(index) == len(labels))
    if in_order or timed or (_is_default(labels) and not numbered):
        if len(table) != len(labels):
            raise ValueError(
                f"{name} has {len(table)} entries, but the data has {len(labels)} columns. Give "
                "one for each column. If the samples are the rows, pass dim=0; if volumes were "
                "censored, take the entries numbered `x.time`."
            )
        return table.reset_index(drop=True)
    for owner, each in ((name, index), ("The data", labels)):
        if not each.is_unique:
            repeated = each[each.duplicated()].unique()[:5].tolist()
            raise ValueError(f"{owner} has the duplicate sample labels {repeated}. Rename them.")
    if absent := labels[~labels.isin(index)][:5].tolist():
        raise ValueError(
            f"{name} has no entry for the sample labels {absent}; its own begin "
            f"{index[:3].tolist()}. Add them, or drop those columns from the data."
        )
    return table.reindex(labels).reset_index(drop=True)


def _keyed(table: pd.DataFrame, labels: pd.Index) -> pd.DataFrame:
    """A sample sheet that was read without `index_col` has its labels in a column."""
    if _is_default(table.index) and table.shape[1] > 1 and labels.inferred_type == "string":
        for _, column in table.items():
            if labels.isin(column).mean() > 0.5 and column.nunique() > len(column) / 2:
                return table.set_axis(pd.Index(column))
    return table


def _numbers_all(labels: pd.Index) -> bool:
    return labels.dtype.kind in "iu" and np.array_equal(np.sort(labels), np.arange(len(labels)))


def _is_default(index: pd.Index) -> bool:
    return isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index)))


def _indicators(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[Any, int] | None]:
    if table.shape[1] != 1 or table.isna().any(axis=None):
        raise ValueError(
            "groups must hold one label for each sample, with none missing. Drop the samples "
            "that have no group; for several variables, use design=."
        )
    groups = pd.Categorical(table.iloc[:, 0]).remove_unused_categories()
    levels = groups.categories.tolist()
    if len(levels) < 2:
        raise ValueError(
            f"There is only one group, {levels[0]!r}, so nothing to compare. Leave groups out to "
            "test whether each row's mean is zero."
        )
    default = {levels[0]: -1, levels[1]: 1} if len(levels) == 2 else None
    return pd.DataFrame(np.eye(len(levels))[groups.codes], columns=levels), default


def _numbers(matrix: pd.DataFrame) -> np.ndarray:
    for name, column in matrix.items():
        if column.dtype.kind not in "biuf" or not np.isfinite(column.astype(float)).all():
            raise ValueError(
                f"The design's column {name!r} must hold finite numbers only. Drop samples with "
                "missing values, and use a formula for categories."
            )
    return matrix.to_numpy(float)


def _removed(coordinates: Mapping[Any, np.ndarray], n_columns: int) -> list[np.ndarray]:
    """Regressors that the data has lost already join the design, which charges for them."""
    padded = []
    for positions, basis in removed_bases(coordinates):
        padded.append(np.zeros((n_columns, basis.shape[1])))
        padded[-1][positions] = basis
    return padded

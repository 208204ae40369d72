"""The graphical lasso's view of a covariance matrix in memory, and the checks of a given one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from big_trcm.covariance.components import batches, dense_components
from big_trcm.covariance.glasso_exact import is_definite, solve_path
from big_trcm.covariance.glasso_fitting import solver_bytes
from big_trcm.covariance.glasso_solution import Solution, Stopping, joined
from big_trcm.covariance.maxdet import LocalFit, factor_rows, families, no_neighbors
from big_trcm.covariance.neighbors import keep_strongest
from big_trcm.data.labelled import Labelled
from big_trcm.engine.blocks import split_rows
from big_trcm.engine.memory import MemoryBudgetError, MemoryPlan
from big_trcm.engine.passes import Engine
from big_trcm.linalg.compiled import compiled

_TASK_VARIABLES = 500
_SLAB_ROWS = 128
# Columns are read this many at a time, to use whole cache lines.
_STRIP = 32
# How far a correlation may be off through rounding: what float32, or six decimals, would do.
_ROUNDING = 2e-6
# The matrix in float64, and its correlations in float32.
_ENTRY_BYTES = 12
_TO_DATA = "If these are observations, pass them as data=."


@dataclass(frozen=True, eq=False)
class HeldMoments:
    """A symmetric float64 ``matrix``. The ``engine`` runs on this process's threads."""

    engine: Engine
    matrix: np.ndarray

    @property
    def variances(self) -> np.ndarray:
        return self.matrix.diagonal()

    def components(self, alpha: float, active: np.ndarray) -> np.ndarray:
        return dense_components(self.matrix, np.arange(len(active)), alpha)

    def solve(
        self, groups: list[np.ndarray], alphas: Sequence[float], stopping: Stopping
    ) -> Iterator[list[Solution]]:
        tasks = [(self, batch, alphas, stopping) for batch in batches(groups, _TASK_VARIABLES)]
        return self.engine.map(_solve, tasks, label="solving", peak_bytes=solver_bytes(groups))

    def approximate(self, members: np.ndarray, fit: LocalFit, seed: int) -> Solution:
        scales = 1 / np.sqrt(self.variances[members] + fit.alpha)
        neighbors, strengths = no_neighbors(len(members))
        for first in range(0, len(members), _SLAB_ROWS):
            rows, later = slice(first, first + _SLAB_ROWS), slice(first, None)
            slab = self.matrix[np.ix_(members[rows], members[later])]
            correlations = (slab * scales[rows, None] * scales[later]).astype(np.float32)
            keep_strongest(correlations, first, neighbors[later], strengths[later], True)
        parts = split_rows(families(members, neighbors, strengths), _TASK_VARIABLES)
        tasks = [(self, groups, fit) for groups in parts]
        peak_bytes = 24 * parts[0].size * parts[0].shape[1]
        return joined(self.engine.map(_factor, tasks, label="regressing", peak_bytes=peak_bytes))

    def rows(self, chosen: np.ndarray) -> np.ndarray:
        return self.matrix[chosen]


def check_square(given: Labelled) -> None:
    if given.shape != (given.shape[0],) * 2:
        raise ValueError(f"A covariance must be square, but has shape {given.shape}. {_TO_DATA}")


def matrix_bytes(plan: MemoryPlan, given: Labelled) -> int:
    """What `read_matrix` needs. Refuses a matrix that exceeds the budget."""
    size = given.shape[0]
    held = isinstance(given.values, np.ndarray) and given.values.dtype == np.float64
    needed = (_ENTRY_BYTES - 8 * held) * size**2
    if needed > plan.budget:
        raise MemoryBudgetError(
            f"A covariance of {size:,} variables needs {needed / 1e6:,.1f} MB, but the budget is "
            f"{plan.budget / 1e6:,.1f} MB. Pass the observations as data=, or raise memory=."
        )
    return needed


def read_matrix(engine: Engine, given: Labelled) -> tuple[HeldMoments, pd.Index]:
    """Check that this is a covariance matrix, up to rounding. Also returns its labels."""
    labels, column_order = _matched_labels(*given.indexes)
    matrix = np.asarray(given.values, float)[:, column_order]
    # A DataFrame's values lie by column, and the transpose is the same covariance.
    matrix = np.require(matrix.T if matrix.flags.f_contiguous else matrix, None, ["C", "A", "W"])
    _check_values(matrix, labels)
    return HeldMoments(engine.on_driver(), matrix), labels


def check_variances(variances: np.ndarray, labels: pd.Index, remedy: str) -> None:
    flat = np.flatnonzero(variances <= 0)
    if len(flat):
        raise ValueError(
            f"Every variable needs a positive variance, but {len(flat):,} of {len(labels):,} have "
            f"none, such as {labels[flat[:3]].tolist()}. {remedy}"
        )


def _matched_labels(rows: pd.Index, columns: pd.Index) -> tuple[pd.Index, np.ndarray | slice]:
    """The labels of the variables, and the order that makes the columns match the rows."""
    unlabelled = pd.RangeIndex(len(rows))
    if rows.equals(columns):
        return rows, slice(None)
    if rows.is_unique and columns.is_unique and (order := columns.get_indexer(rows)).min() >= 0:
        return rows, order
    if rows.equals(unlabelled) or columns.equals(unlabelled):
        return columns if rows.equals(unlabelled) else rows, slice(None)
    raise ValueError(
        "The rows and the columns of a covariance must have the same labels, but these are "
        f"{rows[:3].tolist()}... and {columns[:3].tolist()}... {_TO_DATA}"
    )


def _check_values(matrix: np.ndarray, labels: pd.Index) -> None:
    variances = matrix.diagonal()
    correlations = np.empty(matrix.shape, np.float32)
    scales = 1 / np.sqrt(np.where(variances > 0, variances, 1))
    if _correlate(matrix, scales, correlations):
        if not np.isfinite(matrix).all():
            raise ValueError(
                "The covariance holds NaN or infinity. Drop the variables that have no variance "
                "or, if the observations have gaps, pass those as data=."
            )
        raise ValueError(
            "The covariance is not symmetric. If that is rounding, pass (matrix + matrix.T) / 2. "
            + _TO_DATA
        )
    check_variances(variances, labels, f"Drop them. {_TO_DATA}")
    np.fill_diagonal(correlations, 1 + _ROUNDING * len(matrix))
    if not is_definite(correlations):
        raise ValueError(
            "The covariance is not positive semidefinite, which can come from thresholding, coarse "
            "rounding or pairs with gaps. Pass the observations as data=, or add a multiple of the "
            "identity."
        )


def _solve(
    moments: HeldMoments, batch: list[np.ndarray], alphas: Sequence[float], stopping: Stopping
) -> list[Solution]:
    return solve_path(moments.matrix, np.concatenate(batch), alphas, stopping)


def _factor(moments: HeldMoments, groups: np.ndarray, fit: LocalFit) -> Solution:
    return factor_rows(groups, moments.matrix[groups[:, :, None], groups[:, None, :]], fit)


@compiled
def _correlate(matrix: np.ndarray, scales: np.ndarray, correlations: np.ndarray) -> int:
    """Fill the upper triangle, and count its entries that are not finite or not mirrored."""
    size, wrong = len(matrix), 0
    columns = np.empty((_STRIP, size))
    for first in range(0, size, _STRIP):
        width = min(_STRIP, size - first)
        for j in range(first, size):
            for i in range(width):
                columns[i, j] = matrix[j, first + i]
        for i in range(first, first + width):
            row, column = matrix[i, i:], columns[i - first, i:]
            out, scale, others = correlations[i, i:], scales[i], scales[i:]
            for j in range(len(row)):
                out[j] = row[j] * scale * others[j]
                wrong += not abs(row[j] - column[j]) * scale * others[j] <= _ROUNDING
    return wrong

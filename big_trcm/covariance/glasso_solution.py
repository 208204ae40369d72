"""Solutions of the graphical lasso for groups of variables, and joining them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Stopping:
    rtol: float
    max_iter: int


@dataclass(frozen=True, eq=False)
class Solution:
    """The rows, columns and values of a precision matrix Θ or, if approximate, of its factor.

    ``log_determinant`` is log |Θ| and ``trace`` is tr(SΘ).
    """

    entries: Entries
    log_determinant: float
    trace: float
    residual: float = 0.0
    n_iter: int = 0

    def renumbered(self, numbers: np.ndarray) -> "Solution":
        rows, columns, values = self.entries
        return replace(self, entries=(numbers[rows], numbers[columns], values))

    def rescaled(self, scales: np.ndarray) -> "Solution":
        """diag(scales) @ Θ @ diag(scales), which solves the problem for S divided likewise."""
        rows, columns, values = self.entries
        return replace(
            self,
            entries=(rows, columns, values * (scales[rows] * scales[columns])),
            log_determinant=self.log_determinant + 2 * float(np.log(scales).sum()),
        )

    def matrix(self, size: int) -> scipy.sparse.csr_array:
        rows, columns, values = self.entries
        # Some users of a sparse matrix, such as SuperLU, take only 32-bit indices.
        ends = rows.astype(np.int32), columns.astype(np.int32)
        return scipy.sparse.csr_array((values, ends), shape=(size, size))


def joined(parts: Iterable[Solution]) -> Solution:
    """The solution for several independent groups of variables, or for none."""
    nothing = Solution((np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0)), 0.0, 0.0)
    parts = [nothing, *parts]
    rows, columns, values = map(np.concatenate, zip(*(p.entries for p in parts), strict=True))
    return Solution(
        (rows, columns, values),
        sum(part.log_determinant for part in parts),
        sum(part.trace for part in parts),
        max(part.residual for part in parts),
        max(part.n_iter for part in parts),
    )


def joined_paths(paths: list[list[Solution]], groups: list[np.ndarray]) -> list[Solution]:
    """One path for all the groups, from a path for each in its own numbering."""
    return [joined(map(Solution.renumbered, step, groups)) for step in zip(*paths, strict=True)]


def isolated(numbers: np.ndarray, variances: np.ndarray, alpha: float) -> Solution:
    """The solution for variables that have no edges."""
    values = 1 / (variances[numbers] + alpha)
    trace = float(values @ variances[numbers])
    return Solution((numbers, numbers, values), float(np.log(values).sum()), trace)


def factor_order(size: int, seed: int) -> np.ndarray:
    """The order in which an approximate factor is triangular."""
    return np.random.default_rng(seed).permutation(size)


def as_operator(
    exact: scipy.sparse.csr_array, factor: scipy.sparse.csr_array, order: np.ndarray
) -> SparsePrecision | InverseCholesky:
    """The covariance whose inverse is ``exact + factor.T @ factor``.

    The two cover different variables, and the factor is lower triangular in ``order``.
    """
    if not factor.nnz:
        return SparsePrecision(exact)
    padding = scipy.sparse.diags_array(np.sign(factor.diagonal()), format="csr")
    others = SparsePrecision(exact + padding).cholesky
    approximate = factor.diagonal() > 0
    order = np.concatenate([others.order[~approximate[others.order]], order[approximate[order]]])
    return InverseCholesky(others.factor - padding + factor, order)

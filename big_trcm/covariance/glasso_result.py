"""What `graphical_lasso` returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from big_trcm.covariance.glasso_solution import as_operator, factor_order
from big_trcm.data.results import Result
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision


@dataclass(frozen=True, eq=False)
class GraphicalLasso(Result):
    """A sparse, positive definite precision matrix, and how well it solves its problem.

    Attributes
    ----------
    alpha : float
        The penalty, as given or as chosen.
    labels : pandas.Index
        The label of each variable.
    residual : float
        The largest violation of the optimality conditions among the variables solved exactly,
        with entry (i, j) in units of sqrt((Sᵢᵢ + α)(Sⱼⱼ + α)).
    converged : bool
        Whether ``residual`` is within ``rtol``.
    is_approximate : bool
        Whether any component had more than ``max_exact`` variables; see `approximate`.
    approximation_residual : float or None
        As ``residual``, over the rows of 32 variables of those components.
    n_iter, n_passes : int
        The sweeps of the slowest component, and the passes over the data and its working copy.
    selection : pandas.DataFrame or None
        If α was chosen, the score of each candidate. Lower is better.
    exact_part, factor, seed
        `precision` is ``exact_part + factor.T @ factor``; the seed orders the factor.

    Examples
    --------
    >>> from big_trcm import graphical_lasso
    >>> graphical_lasso([[1, 0.7, 0.3], [0.7, 1, 0.5], [0.3, 0.5, 1]], alpha=0.2)
    GraphicalLasso(3 variables, 2 edges, alpha=0.2)
    """

    alpha: float
    labels: pd.Index
    exact_part: scipy.sparse.csr_array
    factor: scipy.sparse.csr_array
    seed: int
    residual: float
    converged: bool
    is_approximate: bool
    approximation_residual: float | None
    n_iter: int
    n_passes: int
    selection: pd.DataFrame | None = None

    def __repr__(self) -> str:
        return self._summary(
            f"{len(self.labels):,} variables",
            f"{self.n_edges:,} edges",
            f"alpha={self.alpha:.4g}",
            "approximate" if self.is_approximate else None,
        )

    @cached_property
    def precision(self) -> scipy.sparse.csr_array:
        """The exactly symmetric precision matrix."""
        if not self.is_approximate:
            return self.exact_part
        product = scipy.sparse.csr_array(self.factor.T @ self.factor)
        return self.exact_part + (product + product.T) / 2

    @cached_property
    def covariance(self) -> SparsePrecision | InverseCholesky:
        """The inverse of `precision`, as an operator."""
        return as_operator(self.exact_part, self.factor, factor_order(len(self.labels), self.seed))

    @property
    def approximate(self) -> np.ndarray:
        """A mask of the variables whose component was approximated."""
        return self.factor.diagonal() > 0

    @property
    def components(self) -> np.ndarray:
        """The number of each variable's connected component."""
        return connected_components(self.exact_part + self.factor, directed=False)[1]

    @property
    def n_edges(self) -> int:
        """The number of pairs of distinct variables with a nonzero precision."""
        return (self.precision.nnz - len(self.labels)) // 2

    def partial_correlations(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Those of pairs of distinct variables, given by their positions."""
        if not len(first):
            return np.zeros(0)
        spread = np.sqrt(self.precision.diagonal())
        return -self.precision[first, second] / spread[first] / spread[second]

    def edges(self) -> pd.DataFrame:
        """The edges, strongest first.

        The columns are the labels ``source`` and ``target``, ``precision``,
        ``partial_correlation`` and ``approximate``.
        """
        upper = scipy.sparse.triu(self.precision, k=1, format="coo")
        partial = self.partial_correlations(upper.row, upper.col)
        order = np.lexsort((upper.col, upper.row, -np.abs(partial)))
        labels = self.labels.to_flat_index()
        return pd.DataFrame(
            {
                "source": labels[upper.row[order]],
                "target": labels[upper.col[order]],
                "precision": upper.data[order],
                "partial_correlation": partial[order],
                "approximate": self.approximate[upper.row[order]],
            }
        )


@dataclass(frozen=True, eq=False)
class GraphicalLassoPath(Result):
    """A sequence of `GraphicalLasso` results, one for each of ``alphas`` in the order given.

    Examples
    --------
    >>> from big_trcm import graphical_lasso
    >>> graphical_lasso([[1, 0.7, 0.3], [0.7, 1, 0.5], [0.3, 0.5, 1]], alpha=[0.8, 0.2])
    GraphicalLassoPath(3 variables, 2 penalties from alpha=0.8 to 0.2, 0 to 2 edges)
    """

    alphas: np.ndarray
    fits: tuple[GraphicalLasso, ...]

    def __repr__(self) -> str:
        first, last = self.fits[0], self.fits[-1]
        return self._summary(
            f"{len(first.labels):,} variables",
            f"{len(self)} penalties from alpha={first.alpha:.4g} to {last.alpha:.4g}",
            f"{first.n_edges:,} to {last.n_edges:,} edges",
        )

    @property
    def converged(self) -> bool:
        """Whether every fit did."""
        return all(fit.converged for fit in self.fits)

    def __len__(self) -> int:
        return len(self.fits)

    def __getitem__(self, index: int) -> GraphicalLasso:
        return self.fits[index]

    def __iter__(self) -> Iterator[GraphicalLasso]:
        return iter(self.fits)

"""The entries of an operator's precision: which lines depend on which, and how strongly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity, LowRankPlusDiagonal
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision


@dataclass(frozen=True, eq=False)
class Coupling:
    """A precision, as ``direct − loadings @ loadings.T``. ``direct`` is dense or CSR."""

    direct: Any
    loadings: np.ndarray

    @classmethod
    def of(cls, covariance: Covariance) -> "Coupling":
        no_loadings = np.empty((covariance.size, 0))
        match covariance:
            case Identity() | Diagonal():
                return cls(_diagonal_matrix(covariance.precision_diagonal()), no_loadings)
            case LowRankPlusDiagonal():
                return cls(_diagonal_matrix(1 / covariance.noise), covariance.precision_loadings)
            case InverseCholesky() | SparsePrecision():
                return cls(scipy.sparse.csr_array(covariance.precision, dtype=float), no_loadings)
            case Dense():
                return cls(covariance.precision, no_loadings)
            case BlockDiagonal():
                return cls._of_groups(covariance)
        return cls(covariance.solve(np.eye(covariance.size)), no_loadings)

    @classmethod
    def _of_groups(cls, covariance: BlockDiagonal) -> "Coupling":
        alone = covariance.ungrouped()
        parts = [*map(cls.of, covariance.blocks), cls.of(Identity(len(alone)))]
        back = np.argsort(np.concatenate([*covariance.members, alone]))
        direct = scipy.sparse.block_diag([scipy.sparse.csr_array(p.direct) for p in parts], "csr")
        loadings = scipy.linalg.block_diag(*(part.loadings for part in parts))
        return cls(direct[back][:, back], loadings[back])

    def diagonal(self) -> np.ndarray:
        return self.direct.diagonal() - np.square(self.loadings).sum(axis=1)

    def banded_order(self) -> np.ndarray:
        """An order that keeps coupled lines close."""
        if scipy.sparse.issparse(self.direct):
            return reverse_cuthill_mckee(self.direct, symmetric_mode=True)
        return np.arange(len(self.direct))

    def submatrix(self, lines: np.ndarray) -> np.ndarray:
        """The precision among these lines, dense."""
        if scipy.sparse.issparse(self.direct):
            direct = self.direct[lines][:, lines].toarray()
        else:
            direct = self.direct[np.ix_(lines, lines)]
        if self.loadings.size:
            direct -= self.loadings[lines] @ self.loadings[lines].T
        return direct


def components(covariance: Covariance) -> np.ndarray:
    """A number from 0 for each line. Lines with different numbers are independent."""
    match covariance:
        case Identity() | Diagonal():
            return np.arange(covariance.size)
        case InverseCholesky(matrix) | SparsePrecision(matrix):
            return connected_components(matrix != 0, directed=False)[1].astype(np.intp)
        case Dense(matrix) if not np.all(matrix[0]):
            linked = scipy.sparse.csr_array(matrix != 0)
            return connected_components(linked, directed=False)[1].astype(np.intp)
        case BlockDiagonal():
            labels, alone = np.empty(covariance.size, np.intp), covariance.ungrouped()
            labels[alone], count = np.arange(len(alone)), len(alone)
            for members, block in covariance.groups():
                labels[members] = count + components(block)
                count = labels[members].max() + 1
            return labels
    return np.zeros(covariance.size, np.intp)


def _diagonal_matrix(values: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.diags_array(values, format="csr", dtype=float)

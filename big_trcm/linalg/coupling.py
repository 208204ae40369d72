"""The entries of an operator's precision: which lines depend on which, and how strongly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity, LowRankPlusDiagonal
from big_trcm.linalg.parts import all_groups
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
        members, blocks = zip(*all_groups(covariance), strict=True)
        parts, back = [*map(cls.of, blocks)], np.argsort(np.concatenate(members))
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


def _diagonal_matrix(values: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.diags_array(values, format="csr", dtype=float)

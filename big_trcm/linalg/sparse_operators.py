"""Covariance operators whose inverse is sparse."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from big_trcm.linalg.compiled import compiled
from big_trcm.linalg.operators import float_type


@dataclass(frozen=True, eq=False)
class InverseCholesky:
    """Σ⁻¹ = ``factor.T @ factor``, where ``factor[order][:, order]`` is lower triangular.

    Row ``i`` of the factor is the standardized residual of entry ``i`` given earlier entries.

    Examples
    --------
    >>> factor = scipy.sparse.csr_array([[1.0, 0.0], [-0.5, 1.0]])
    >>> InverseCholesky(factor, np.arange(2)).to_dense()
    array([[1.  , 0.5 ],
           [0.5 , 1.25]])
    """

    factor: scipy.sparse.csr_array
    order: np.ndarray

    def __repr__(self) -> str:
        return f"InverseCholesky(size={self.size:,}, {self.factor.nnz:,} entries)"

    @property
    def size(self) -> int:
        return self.factor.shape[0]

    @property
    def precision(self) -> scipy.sparse.csr_array:
        factor = self.factor.astype(float)
        return (factor.T @ factor).tocsr()

    def matmul(self, rhs: np.ndarray) -> np.ndarray:
        indptr, indices, data, columns = self._operands(rhs.astype(float, copy=False))
        factor, order = (indptr, indices, data), np.array(self.order, np.intp)
        product = _substitute(*factor, _substitute_transposed(*factor, columns, order), order)
        return product.reshape(rhs.shape).astype(float_type(rhs), copy=False)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        return _multiply(*self._operands(rhs), True).reshape(rhs.shape)

    def whiten(self, rhs: np.ndarray) -> np.ndarray:
        return _multiply(*self._operands(rhs), False).reshape(rhs.shape)

    def color(self, rhs: np.ndarray) -> np.ndarray:
        """The inverse of `whiten`."""
        order = np.array(self.order, np.intp)
        return _substitute(*self._operands(rhs), order).reshape(rhs.shape)

    def precision_diagonal(self) -> np.ndarray:
        return np.bincount(self.factor.indices, np.square(self.factor.data, dtype=float), self.size)

    def log_determinant(self) -> float:
        return float(-2 * np.log(np.abs(self.factor.diagonal()), dtype=float).sum())

    def scaled(self, scales: np.ndarray) -> "InverseCholesky":
        factor = self.factor
        parts = (factor.data / scales[factor.indices], factor.indices, factor.indptr)
        # SciPy sorts indices in place, which would scramble another matrix that shared them.
        return InverseCholesky(scipy.sparse.csr_array(parts, factor.shape, copy=True), self.order)

    def to_dense(self) -> np.ndarray:
        return self.matmul(np.eye(self.size))

    def _operands(self, rhs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        if len(rhs) != self.size:
            raise ValueError(f"An operator of size {self.size} cannot act on shape {rhs.shape}.")
        dtype, factor = float_type(rhs), self.factor
        columns = np.require(rhs.reshape(self.size, -1), dtype, ["C", "W"])
        parts = factor.indptr.astype(np.intp), factor.indices.astype(np.intp)
        return *parts, factor.data.astype(dtype), columns


@dataclass(frozen=True, eq=False)
class SparsePrecision:
    """Σ⁻¹ = ``precision``, a sparse matrix such as a graph or a band.

    Examples
    --------
    >>> SparsePrecision(scipy.sparse.csr_array([[1.0, -1.0], [-1.0, 2.0]])).to_dense()
    array([[2., 1.],
           [1., 1.]])
    """

    precision: scipy.sparse.csr_array

    def __repr__(self) -> str:
        return f"SparsePrecision(size={self.size:,}, {self.precision.nnz:,} entries)"

    @property
    def size(self) -> int:
        return self.precision.shape[0]

    @cached_property
    def cholesky(self) -> InverseCholesky:
        """The same operator, factorized."""
        # Without pivoting, a symmetric LU factorization is LDLᵀ.
        lu = splu(
            scipy.sparse.csc_array(self.precision, dtype=float),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
        )
        pivots = lu.U.diagonal()
        if (pivots <= 0).any() or (lu.perm_r != lu.perm_c).any():
            raise np.linalg.LinAlgError("The precision matrix is not positive definite.")
        upper = scipy.sparse.csr_array(scipy.sparse.diags_array(pivots**-0.5) @ lu.U)
        return InverseCholesky(upper[lu.perm_c][:, lu.perm_c], np.argsort(lu.perm_c)[::-1])

    def matmul(self, rhs: np.ndarray) -> np.ndarray:
        return self.cholesky.matmul(rhs)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        return self.precision.astype(float_type(rhs), copy=False) @ rhs

    def whiten(self, rhs: np.ndarray) -> np.ndarray:
        return self.cholesky.whiten(rhs)

    def precision_diagonal(self) -> np.ndarray:
        return self.precision.diagonal()

    def log_determinant(self) -> float:
        return self.cholesky.log_determinant()

    def scaled(self, scales: np.ndarray) -> "SparsePrecision":
        inverse = scipy.sparse.diags_array(1 / scales)
        return SparsePrecision(scipy.sparse.csr_array(inverse @ self.precision @ inverse))

    def to_dense(self) -> np.ndarray:
        return self.cholesky.to_dense()


@compiled
def _multiply(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, rhs: np.ndarray, twice: bool
) -> np.ndarray:
    """L @ rhs, or LᵀL @ rhs with each row of L @ rhs used while it is still in cache."""
    n_rows, width = rhs.shape
    out = np.zeros_like(rhs)
    line = np.empty(width, rhs.dtype)
    for row in range(n_rows):
        total = line if twice else out[row]
        total[:] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            weight, source = data[entry], rhs[indices[entry]]
            for column in range(width):
                total[column] += weight * source[column]
        if twice:
            for entry in range(indptr[row], indptr[row + 1]):
                weight, target = data[entry], out[indices[entry]]
                for column in range(width):
                    target[column] += weight * total[column]
    return out


@compiled
def _substitute(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, rhs: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """L⁻¹ @ rhs, for an L that is lower triangular in this order."""
    width = rhs.shape[1]
    out = rhs.copy()
    for row in order:
        total, pivot = out[row], 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            weight, source = data[entry], out[indices[entry]]
            if indices[entry] == row:
                pivot += weight
                continue
            for column in range(width):
                total[column] -= weight * source[column]
        for column in range(width):
            total[column] /= pivot
    return out


@compiled
def _substitute_transposed(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, rhs: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """L⁻ᵀ @ rhs, likewise."""
    width = rhs.shape[1]
    out = rhs.copy()
    for row in order[::-1]:
        source, pivot = out[row], 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            if indices[entry] == row:
                pivot += data[entry]
        for column in range(width):
            source[column] /= pivot
        for entry in range(indptr[row], indptr[row + 1]):
            if indices[entry] != row:
                weight, target = data[entry], out[indices[entry]]
                for column in range(width):
                    target[column] -= weight * source[column]
    return out

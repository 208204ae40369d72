"""Covariance operators: what they offer, and the ones built from dense arrays.

An operator stands for a symmetric positive definite matrix Σ of shape ``(size, size)``. It acts
on a vector, or on each column of a matrix, and answers float32 with float32.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
import scipy.linalg


@runtime_checkable
class Covariance(Protocol):
    """What every covariance operator offers.

    Examples
    --------
    >>> isinstance(Identity(3), Covariance)
    True
    """

    @property
    def size(self) -> int:
        """The length of the axis that Σ describes."""

    def matmul(self, rhs: np.ndarray) -> np.ndarray:
        """Σ @ rhs."""

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        """Σ⁻¹ @ rhs."""

    def whiten(self, rhs: np.ndarray) -> np.ndarray:
        """W @ rhs, for a square W with WᵀW = Σ⁻¹."""

    def precision_diagonal(self) -> np.ndarray:
        """The diagonal of Σ⁻¹."""

    def log_determinant(self) -> float:
        """log |Σ|."""

    def scaled(self, scales: np.ndarray) -> "Covariance":
        """diag(scales) @ Σ @ diag(scales), for positive scales."""

    def to_dense(self) -> np.ndarray:
        """Σ itself, which takes ``8 * size**2`` bytes."""


@dataclass(frozen=True, eq=False)
class Diagonal:
    """Independent entries with these ``variances``.

    Examples
    --------
    >>> Diagonal(np.array([4.0, 9.0])).whiten(np.array([2.0, 6.0]))
    array([1., 2.])
    """

    variances: np.ndarray

    def __repr__(self) -> str:
        return f"Diagonal(size={self.size:,})"

    @property
    def size(self) -> int:
        return len(self.variances)

    def matmul(self, rhs: np.ndarray) -> np.ndarray:
        return scale_rows(self.variances, rhs)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        return scale_rows(self.precision_diagonal(), rhs)

    def whiten(self, rhs: np.ndarray) -> np.ndarray:
        return scale_rows(np.power(self.variances, -0.5), rhs)

    def precision_diagonal(self) -> np.ndarray:
        return np.divide(1.0, self.variances)

    def log_determinant(self) -> float:
        return float(np.log(self.variances).sum())

    def scaled(self, scales: np.ndarray) -> "Diagonal":
        return Diagonal(self.variances * scales**2)

    def to_dense(self) -> np.ndarray:
        return np.diag(self.variances)


@dataclass(frozen=True, eq=False)
class Identity:
    """Independent entries of unit variance.

    Examples
    --------
    >>> Identity(2).to_dense()
    array([[1., 0.],
           [0., 1.]])
    """

    size: int

    def __repr__(self) -> str:
        return f"Identity(size={self.size:,})"

    def matmul(self, rhs: np.ndarray) -> np.ndarray:
        return rhs

    solve = whiten = matmul

    def precision_diagonal(self) -> np.ndarray:
        return np.ones(self.size)

    def log_determinant(self) -> float:
        return 0.0

    def scaled(self, scales: np.ndarray) -> Diagonal:
        return Diagonal(scales**2)

    def to_dense(self) -> np.ndarray:
        return np.eye(self.size)


@dataclass(frozen=True, eq=False)
class Dense:
    """Any covariance ``matrix``.

    Examples
    --------
    >>> Dense(np.array([[2.0, 1.0], [1.0, 2.0]])).solve(np.array([3.0, 3.0]))
    array([1., 1.])
    """

    matrix: np.ndarray

    def __repr__(self) -> str:
        return f"Dense(size={self.size:,})"

    @property
    def size(self) -> int:
        return len(self.matrix)

    @cached_property
    def inverse_root(self) -> np.ndarray:
        """The inverse of the lower Cholesky factor."""
        return scipy.linalg.lapack.dtrtri(self.root(), lower=True, overwrite_c=True)[0]

    @cached_property
    def precision(self) -> np.ndarray:
        lower = scipy.linalg.lapack.dlauum(self.inverse_root, lower=True)[0]
        precision = np.add(lower, lower.T, order="C")
        np.fill_diagonal(precision, lower.diagonal())
        return precision

    def root(self) -> np.ndarray:
        """The lower Cholesky factor."""
        matrix = np.asarray(self.matrix, float)
        return scipy.linalg.cholesky(matrix, lower=True, check_finite=False)

    def matmul(self, rhs: np.ndarray) -> np.ndarray:
        return product(self.matrix, rhs)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        return product(self.precision, rhs)

    def whiten(self, rhs: np.ndarray) -> np.ndarray:
        return product(self.inverse_root, rhs)

    def precision_diagonal(self) -> np.ndarray:
        return np.diag(self.precision)

    def log_determinant(self) -> float:
        return float(-2 * np.log(np.diag(self.inverse_root)).sum())

    def scaled(self, scales: np.ndarray) -> "Dense":
        return Dense(self.matrix * np.outer(scales, scales))

    def to_dense(self) -> np.ndarray:
        return np.array(self.matrix)


@dataclass(frozen=True, eq=False)
class LowRankPlusDiagonal:
    """``loadings @ loadings.T + diag(noise)``, with loadings of shape ``(size, rank)``.

    Examples
    --------
    >>> LowRankPlusDiagonal(np.array([[1.0], [2.0]]), np.ones(2)).to_dense()
    array([[2., 2.],
           [2., 5.]])
    """

    loadings: np.ndarray
    noise: np.ndarray

    def __repr__(self) -> str:
        return f"LowRankPlusDiagonal(size={self.size:,}, rank={self.loadings.shape[1]})"

    @property
    def size(self) -> int:
        return len(self.noise)

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """Eigenvectors and eigenvalues of Σ once the noise is scaled to 1, other than the 1s."""
        scaled = Diagonal(self.noise).whiten(np.asarray(self.loadings, float))
        vectors, singular_values, _ = np.linalg.svd(scaled, full_matrices=False)
        return vectors, 1 + singular_values**2

    @cached_property
    def precision_loadings(self) -> np.ndarray:
        """U such that Σ⁻¹ = diag(1 / noise) − UUᵀ."""
        vectors, values = self.spectrum
        return Diagonal(self.noise).whiten(vectors) * np.sqrt(1 - 1 / values)

    def matmul(self, rhs: np.ndarray) -> np.ndarray:
        return scale_rows(self.noise, rhs) + product(self.loadings, product(self.loadings.T, rhs))

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        shared = product(self.precision_loadings, product(self.precision_loadings.T, rhs))
        return Diagonal(self.noise).solve(rhs) - shared

    def whiten(self, rhs: np.ndarray) -> np.ndarray:
        vectors, values = self.spectrum
        scaled = Diagonal(self.noise).whiten(rhs)
        return scaled - product(vectors * (1 - values**-0.5), product(vectors.T, scaled))

    def precision_diagonal(self) -> np.ndarray:
        return np.divide(1.0, self.noise) - np.square(self.precision_loadings).sum(axis=1)

    def log_determinant(self) -> float:
        return float(np.log(self.noise).sum() + np.log(self.spectrum[1]).sum())

    def scaled(self, scales: np.ndarray) -> "LowRankPlusDiagonal":
        return LowRankPlusDiagonal(self.loadings * scales[:, None], self.noise * scales**2)

    def to_dense(self) -> np.ndarray:
        return self.loadings @ self.loadings.T + np.diag(self.noise)


def times(covariance: Covariance, multiple: float) -> Covariance:
    return covariance.scaled(np.full(covariance.size, np.sqrt(multiple)))


def float_type(rhs: np.ndarray) -> np.dtype:
    """The type in which an operator answers ``rhs``."""
    return np.dtype(np.float32 if rhs.dtype == np.float32 else np.float64)


def scale_rows(weights: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    return (rhs.T * np.asarray(weights, float_type(rhs))).T


def product(matrix: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    matrix = np.asarray(matrix, float_type(rhs))
    # Keeping the memory order lets callers act on the last axis of an array without copies.
    return (rhs.T @ matrix.T).T if rhs.flags.f_contiguous else matrix @ rhs

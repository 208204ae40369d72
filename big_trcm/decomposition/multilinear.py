"""Products of an array in memory with one matrix for each axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import scipy.linalg

from big_trcm.linalg.kronecker import contract
from big_trcm.linalg.subspaces import leading_eigenpairs, orthonormalize

#: A (length, width) matrix for each axis, or None where the axis is to be left as it is.
Bases: TypeAlias = Sequence[np.ndarray | None]


@dataclass(frozen=True, eq=False)
class Model:
    """The array ``expand(core, factors)``. The factors have orthonormal columns."""

    core: np.ndarray
    factors: Sequence[np.ndarray]

    def within(self, bases: Sequence[np.ndarray]) -> np.ndarray:
        """The core of this array's projection on other orthonormal bases."""
        return project(self.core, [a.T @ b for a, b in zip(self.factors, bases, strict=True)])


def energy(array: np.ndarray) -> float:
    """The sum of squares."""
    flat = array.ravel("K")
    return float(flat @ flat)


def safe_norm(array: np.ndarray) -> float:
    """The root of the sum of squares, even where the squares leave the range of floats."""
    with np.errstate(all="ignore"):
        norm = math.sqrt(energy(array))
    if norm < 1e-120 or norm > 1e120:
        return float(scipy.linalg.norm(array.ravel("K"), check_finite=False))
    return norm


def project(array: np.ndarray, bases: Bases) -> np.ndarray:
    """Contract every axis that has a matrix, the one that shrinks most first."""
    for axis, basis in _by_shrinkage(bases):
        array = contract(array, basis, axis)
    return array


def expand(core: np.ndarray, factors: Sequence[np.ndarray]) -> np.ndarray:
    """The array that a core and its factors stand for."""
    return project(core, [factor.T for factor in factors])


def project_all_but_one(array: np.ndarray, bases: Bases) -> list[np.ndarray]:
    """For each axis, the array projected on the other axes. Only two products are of full size."""
    rest, found = list(bases), {}
    for axis, basis in _by_shrinkage(bases):
        rest[axis] = None
        found[axis] = project(array, rest)
        array = contract(array, basis, axis)
    return [found.get(axis, array) for axis in range(array.ndim)]


def leading_vectors(matrix: np.ndarray, count: int) -> np.ndarray:
    """Up to ``count`` leading left singular vectors, from the smaller Gram matrix."""
    count = min(count, *matrix.shape)
    if matrix.shape[0] <= matrix.shape[1]:
        return leading_eigenpairs(matrix @ matrix.T, count)[1]
    return orthonormalize(matrix @ leading_eigenpairs(matrix.T @ matrix, count)[1])


def _by_shrinkage(bases: Bases) -> list[tuple[int, np.ndarray]]:
    given = [(axis, basis) for axis, basis in enumerate(bases) if basis is not None]
    return sorted(given, key=lambda pair: pair[1].shape[1] / pair[1].shape[0])

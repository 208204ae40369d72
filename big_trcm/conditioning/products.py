"""Multiplying by the precision among the gaps of one block, as cheaply as the factors allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.compiled import compiled
from big_trcm.linalg.coupling import Coupling
from big_trcm.linalg.kronecker import precision_diagonal, solve_all
from big_trcm.linalg.maps import Map, apply_all
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity
from big_trcm.linalg.roots import matrix_map, whitening
from big_trcm.linalg.sparse_operators import SparsePrecision
from big_trcm.linalg.structure import ROUNDING, WIDEST, simplified

Product: TypeAlias = Callable[[np.ndarray], np.ndarray]
_Sparse: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]

# Below these, the plain product is as fast as any.
_FEWEST_CELLS = 2**15
_FEWEST_DENSE_LINES = 512


@dataclass(frozen=True, eq=False)
class GapProducts:
    """``pull`` multiplies a whole array by the precision and reads the gaps; ``multiply`` does so
    for values in the gaps alone; ``rough``, if any, is a faster ``multiply`` in float32."""

    diagonal: np.ndarray
    pull: Product
    multiply: Product
    rough: Product | None

    @classmethod
    def of(cls, gaps: np.ndarray, factors: Sequence[Covariance], dtype: np.dtype) -> "GapProducts":
        spread = np.zeros([factor.size for factor in factors], dtype)
        tuned = dtype == np.float64 and spread.size >= _FEWEST_CELLS
        factors = [*map(simplified, factors)] if tuned else factors
        diagonal = gap_precisions(factors[0].precision_diagonal(), factors[1:], gaps, dtype)
        sparse = _sparse_pull(gaps, factors) if tuned and len(factors) == 2 else None

        def plain(array: np.ndarray) -> np.ndarray:
            return solve_all(factors, array).take(gaps)

        def multiply(values: np.ndarray) -> np.ndarray:
            spread.ravel()[gaps] = values
            return (sparse or plain)(spread)

        rough = _rough(gaps, factors, diagonal) if tuned and not sparse else None
        return cls(diagonal, sparse or plain, multiply, rough)

    def precondition(self, values: np.ndarray) -> np.ndarray:
        return values / self.diagonal


def gap_precisions(
    row_precisions: np.ndarray,
    others: Sequence[Covariance],
    gaps: np.ndarray,
    dtype: DTypeLike = float,
) -> np.ndarray:
    """The diagonal of the system, which is its preconditioner."""
    columns = precision_diagonal(others).astype(dtype)
    return np.outer(row_precisions.astype(dtype), columns).take(gaps)


def _sparse_pull(gaps: np.ndarray, factors: Sequence[Covariance]) -> Product | None:
    if not all(map(_is_sparse, factors)):
        return None
    rows, columns = map(_sparse_precision, factors)
    lines, places = np.divmod(gaps, factors[1].size)
    return partial(_read_product, rows, columns, lines, places.astype(np.uintp))


def _is_sparse(factor: Covariance) -> bool:
    match factor:
        case BlockDiagonal():
            return all(map(_is_sparse, factor.blocks))
        case SparsePrecision():
            return factor.precision.nnz <= WIDEST * factor.size
    return isinstance(factor, Identity | Diagonal)


def _sparse_precision(factor: Covariance) -> _Sparse:
    matrix = Coupling.of(factor).direct
    return matrix.indptr.astype(np.uintp), matrix.indices.astype(np.uintp), matrix.data.copy()


def _rough(gaps: np.ndarray, factors: Sequence[Covariance], diagonal: np.ndarray) -> Product | None:
    """With the precisions scaled to a unit diagonal, and the values to 1, float32 has the range."""
    dense = [factor for factor in factors if not isinstance(factor, Identity | Diagonal)]
    if (
        not all(isinstance(f, Dense) for f in dense)
        or sum(f.size for f in dense) < _FEWEST_DENSE_LINES
    ):
        return None
    maps = [*map(_partial_correlations, factors)]
    spread, scales = np.zeros([act.size for act in maps], np.float32), np.sqrt(diagonal)

    def multiply(values: np.ndarray) -> np.ndarray:
        scaled = values * scales
        largest = abs(scaled).max()
        spread.ravel()[gaps] = scaled / largest
        return apply_all(spread, maps).take(gaps) * scales * largest

    return multiply


def _partial_correlations(factor: Covariance) -> Map:
    if not isinstance(factor, Dense):
        return whitening(Identity(factor.size))
    scales = factor.precision_diagonal() ** -0.5
    matrix = (factor.precision * np.outer(scales, scales)).astype(np.float32)
    matrix[abs(matrix) < ROUNDING] = 0  # Their products would be slow, subnormal numbers.
    return matrix_map(matrix)


@compiled
def _read_product(
    rows: _Sparse, columns: _Sparse, lines: np.ndarray, places: np.ndarray, array: np.ndarray
) -> np.ndarray:
    """``(A @ array @ B)[lines, places]``, one row of ``A @ array`` at a time."""
    (row_edges, sources, row_weights), (edges, neighbors, weights) = rows, columns
    out, line, current = np.empty(len(lines)), np.empty(array.shape[1]), -1
    for gap in range(len(lines)):
        if lines[gap] != current:
            current = lines[gap]
            line[:] = 0
            for entry in range(row_edges[current], row_edges[current + 1]):
                weight, source = row_weights[entry], array[sources[entry]]
                for column in range(len(line)):
                    line[column] += weight * source[column]
        total = 0.0
        for entry in range(edges[places[gap]], edges[places[gap] + np.uintp(1)]):
            total += weights[entry] * line[neighbors[entry]]
        out[gap] = total
    return out

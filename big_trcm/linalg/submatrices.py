"""Many small positive definite systems, each on a principal submatrix of one matrix."""

from typing import Any

import llvmlite.binding
import numpy as np
from numba import types
from numba.extending import get_cython_function_address

from big_trcm.linalg.compiled import compiled


def _lapack(name: str, n_arguments: int) -> Any:
    # Linking by name, unlike through a ctypes pointer, leaves the kernel cacheable.
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    llvmlite.binding.add_symbol(f"big_trcm_{name}", address)
    return types.ExternalFunction(f"big_trcm_{name}", types.void(*[types.uintp] * n_arguments))


_potrf, _potrs, _potri = _lapack("dpotrf", 5), _lapack("dpotrs", 8), _lapack("dpotri", 5)


def solve_submatrices(
    matrix: np.ndarray, chosen: np.ndarray, rhs: np.ndarray, inverse_sum: np.ndarray | None = None
) -> None:
    """For each row, replace ``rhs[row, c]`` by ``solve(matrix[c][:, c], rhs[row, c])``.

    ``c`` is ``chosen[row]``. The inverses of the submatrices are added into the upper triangle of
    ``inverse_sum``. Both are float64 and C-ordered, and are changed in place.
    """
    # LAPACK takes even scalars by address: the triangle, the size, the count, and its verdict.
    scalars = np.zeros(4, np.int32)
    scalars[:1].view("S1")[0], scalars[2] = b"L", 1
    room = np.empty(int(chosen.sum(axis=1).max() + 1) ** 2)
    inverse_sum = np.empty((0, 0)) if inverse_sum is None else inverse_sum
    matrix, chosen = np.require(matrix, float, ["C", "W"]), np.require(chosen, bool, ["C", "W"])
    _solve_each(matrix, chosen, rhs, inverse_sum, scalars, room)
    if scalars[3]:
        raise np.linalg.LinAlgError("A covariance is too close to singular; raise its penalty.")


@compiled
def _solve_each(
    matrix: np.ndarray,
    chosen: np.ndarray,
    rhs: np.ndarray,
    inverse_sum: np.ndarray,
    scalars: np.ndarray,
    room: np.ndarray,
) -> None:
    index = np.empty(len(matrix), np.uintp)
    lower, size = scalars[0:].ctypes.data, scalars[1:].ctypes.data
    one, info = scalars[2:].ctypes.data, scalars[3:].ctypes.data
    for row in range(len(chosen)):
        m = 0
        for column in range(len(matrix)):
            index[m] = column
            m += chosen[row, column]
        if m == 0:
            continue
        scalars[1] = m
        vector, factor = room[:m], room[m:]
        for a in range(m):
            vector[a] = rhs[row, index[a]]
            for b in range(a, m):
                factor[a * m + b] = matrix[index[a], index[b]]
        _potrf(lower, size, factor.ctypes.data, size, info)
        if scalars[3]:
            return
        _potrs(lower, size, one, factor.ctypes.data, size, vector.ctypes.data, size, info)
        for a in range(m):
            rhs[row, index[a]] = vector[a]
        if inverse_sum.size:
            _potri(lower, size, factor.ctypes.data, size, info)
            for a in range(m):
                for b in range(a, m):
                    inverse_sum[index[a], index[b]] += factor[a * m + b]

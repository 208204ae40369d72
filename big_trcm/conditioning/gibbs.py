"""The blocked Gibbs sampler for the gaps of one block in memory: ACE with noise."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import scipy.sparse

from big_trcm.linalg.compiled import compiled
from big_trcm.linalg.coupling import Coupling
from big_trcm.linalg.operators import Covariance

# Drawing a line's gaps at once takes cubic time, so more than this are drawn in runs.
_LONGEST_RUN = 128

#: A `Coupling` for the kernel: the three arrays of a CSR matrix, the loadings, and the diagonal.
_Precision: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def gibbs_sweep(
    residuals: np.ndarray, gaps: np.ndarray, factors: Sequence[Covariance], rng: np.random.Generator
) -> np.ndarray:
    """Redraw the gaps of each row given all other cells, then of each column, and so on.

    ``residuals`` has one axis for each of two or more factors, holds the chain's state at the flat
    positions ``gaps``, and is not changed. Returns the next state of those cells.
    """
    state, missing = np.array(residuals, float, order="C"), np.zeros(residuals.shape, bool)
    missing.ravel()[gaps] = True
    precisions = [_unpack(Coupling.of(factor)) for factor in factors]
    for axis in reversed(range(len(factors))):
        lines, holes = (np.moveaxis(array, axis, -1).copy() for array in (state, missing))
        others = precisions[:axis] + precisions[axis + 1 :]
        _sweep(lines, holes, [*others, precisions[axis]], 1.0, rng)
        state = np.moveaxis(lines, -1, axis)
    return state.take(gaps)


def _unpack(coupling: Coupling) -> _Precision:
    direct = scipy.sparse.csr_array(coupling.direct)
    parts = direct.indptr.astype(np.intp), direct.indices.astype(np.intp), direct.data.astype(float)
    return *parts, np.array(coupling.loadings, float, order="C"), coupling.diagonal()


def _sweep(
    state: np.ndarray,
    missing: np.ndarray,
    precisions: list[_Precision],
    weight: float,
    rng: np.random.Generator,
) -> None:
    """Redraw the lines along the last axis, in place. ``weight`` multiplies the precision."""
    indptr, indices, data, loadings, diagonal = precisions[0]
    slabs = state.reshape(len(state), -1)
    scores = loadings.T @ slabs
    if state.ndim == 2:
        noise = rng.standard_normal(np.count_nonzero(missing)) / np.sqrt(weight)
        _sweep_rows(state, missing, precisions[0], precisions[1], scores, noise)
        return
    # Given the other slabs, a slab less its conditional mean has a model with one axis fewer.
    for at in np.flatnonzero(missing.reshape(slabs.shape).any(axis=1)):
        entries = slice(indptr[at], indptr[at + 1])
        before = (data[entries] @ slabs[indices[entries]] - loadings[at] @ scores) / diagonal[at]
        after = before.reshape(state.shape[1:]).copy()
        _sweep(after, missing[at], precisions[1:], weight * diagonal[at], rng)
        change = after.ravel() - before
        slabs[at] += change
        scores += np.outer(loadings[at], change)


@compiled
def _sweep_rows(
    state: np.ndarray,
    missing: np.ndarray,
    rows: _Precision,
    columns: _Precision,
    scores: np.ndarray,
    noise: np.ndarray,
) -> None:
    indptr, indices, data, loadings, diagonal = rows
    n_rows, width = state.shape
    centered, holes, slots = np.empty(width), np.empty(width, np.intp), np.empty(width, np.intp)
    system, change = np.empty((_LONGEST_RUN, _LONGEST_RUN)), np.empty(_LONGEST_RUN)
    used = 0
    for row in range(n_rows):
        count = 0
        for column in range(width):
            holes[count], centered[column], slots[column] = column, 0, -1
            count += missing[row, column]
        if count == 0:
            continue
        # The row, less its mean given the other rows.
        for entry in range(indptr[row], indptr[row + 1]):
            _add(centered, data[entry] / diagonal[row], state[indices[entry]])
        for k in range(len(scores)):
            _add(centered, -loadings[row, k] / diagonal[row], scores[k])
        for start in range(0, count, _LONGEST_RUN):
            run = holes[start : min(count, start + _LONGEST_RUN)]
            _gather(columns, run, centered, slots, system, change)
            _draw(system, change, noise[used : used + len(run)], diagonal[row] ** -0.5)
            used += len(run)
            for a in range(len(run)):
                state[row, run[a]] += change[a]
                centered[run[a]] += change[a]
                for k in range(len(scores)):
                    scores[k, run[a]] += loadings[row, k] * change[a]


@compiled
def _gather(
    precision: _Precision,
    run: np.ndarray,
    line: np.ndarray,
    slots: np.ndarray,
    system: np.ndarray,
    pull: np.ndarray,
) -> None:
    """Set ``system`` to B[run, run] and ``pull`` to −B[run] @ line. ``slots`` is all -1."""
    indptr, indices, data, loadings, _ = precision
    scores = np.zeros(loadings.shape[1])
    for column in range(len(line) if len(scores) else 0):
        _add(scores, line[column], loadings[column])
    for a in range(len(run)):
        slots[run[a]] = a
    for a in range(len(run)):
        pull[a] = _dot(loadings[run[a]], scores, len(scores))
        for b in range(len(run)):
            system[a, b] = -_dot(loadings[run[a]], loadings[run[b]], len(scores))
        for entry in range(indptr[run[a]], indptr[run[a] + 1]):
            pull[a] -= data[entry] * line[indices[entry]]
            if slots[indices[entry]] >= 0:
                system[a, slots[indices[entry]]] += data[entry]
    for a in range(len(run)):
        slots[run[a]] = -1


@compiled
def _draw(system: np.ndarray, pull: np.ndarray, noise: np.ndarray, spread: float) -> None:
    """Replace ``pull`` by L⁻ᵀ(L⁻¹ pull + spread · noise), and ``system`` = LLᵀ by L."""
    for a in range(len(noise)):
        for b in range(a):
            system[a, b] = (system[a, b] - _dot(system[a], system[b], b)) / system[b, b]
        system[a, a] = np.sqrt(system[a, a] - _dot(system[a], system[a], a))
        pull[a] = (pull[a] - _dot(system[a], pull, a)) / system[a, a]
    _add(pull[: len(noise)], spread, noise)
    for a in range(len(noise) - 1, -1, -1):
        pull[a] /= system[a, a]
        _add(pull[:a], -pull[a], system[a])


@compiled
def _add(total: np.ndarray, weight: float, values: np.ndarray) -> None:
    for at in range(len(total)):
        total[at] += weight * values[at]


@compiled
def _dot(left: np.ndarray, right: np.ndarray, length: int) -> float:
    total = 0.0
    for at in range(length):
        total += left[at] * right[at]
    return total

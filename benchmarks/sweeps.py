"""Alternating conditional expectations as published: solve each row's gaps, then each column's.

The peer of `ace.py`, made as fast as that method allows. Each line's system is factorized once and
kept, the product with the other axis is one matrix product a sweep plus small updates, and the
loop over lines is compiled.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import lapack

from big_trcm.linalg.compiled import compiled

PANEL = 32


def precision(covariance: np.ndarray) -> np.ndarray:
    upper = lapack.dpotri(lapack.dpotrf(covariance)[0])[0]
    return flushed(np.ascontiguousarray(upper + np.triu(upper, 1).T))


def flushed(matrix: np.ndarray) -> np.ndarray:
    """Without entries so small that their products would be slow, subnormal numbers."""
    matrix[abs(matrix) < 1e-100] = 0
    return matrix


def sweeps(x: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the completed matrix after each sweep, for these covariances and a mean of zero."""
    a, b = precision(flushed(rows.copy())), precision(flushed(columns.copy()))
    missing, state = np.isnan(x), np.nan_to_num(x)
    sides = [(a, b, *factorize(b, missing)), (b, a, *factorize(a, missing.T))]
    while True:
        for across, within, holes, edges, roots, starts in sides:
            for first in range(0, len(state), PANEL):
                pulls = across[first : first + PANEL] @ state
                solve_panel(state, first, pulls, across, within, holes, edges, roots, starts)
            state = np.ascontiguousarray(state.T)
        yield state


def factorize(within: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, ...]:
    """The gaps of each line, and the packed Cholesky factor of their precision."""
    counts = missing.sum(axis=1)
    holes, edges = np.nonzero(missing)[1].copy(), np.append(0, counts.cumsum())
    starts = np.append(0, (counts * (counts + 1) // 2).cumsum())
    roots = np.empty(starts[-1])
    for line in np.flatnonzero(counts):
        system = submatrix(within, holes[edges[line] : edges[line + 1]])
        root = lapack.dpotrf(system.T, lower=True, clean=False, overwrite_a=True)[0]
        roots[starts[line] : starts[line + 1]] = lapack.dtrttp(root, "L")[0]
    return holes, edges, roots, starts


@compiled
def submatrix(matrix, at):
    upper = np.empty((len(at), len(at)))
    for i in range(len(at)):
        source, target, rest = matrix[at[i]], upper[i, i:], at[i:]
        for j in range(len(rest)):
            target[j] = source[np.uintp(rest[j])]
    return upper


@compiled
def solve_panel(state, first, pulls, across, within, holes, edges, roots, starts):
    """Update a few lines in turn. ``pulls`` is their share of ``across @ state``, kept current."""
    for local in range(len(pulls)):
        line = first + local
        at = holes[edges[line] : edges[line + 1]]
        step, start = np.empty(len(at)), starts[line]
        for i in range(len(at)):
            step[i] = -dot(within[at[i]], pulls[local]) / across[line, line]
        for i in range(len(at)):
            step[i] /= roots[start]
            add(step[i + 1 :], -step[i], roots[start + 1 :])
            start += len(at) - i
        for i in range(len(at) - 1, -1, -1):
            start -= len(at) - i
            step[i] = (step[i] - dot(step[i + 1 :], roots[start + 1 :])) / roots[start]
        change = np.zeros(state.shape[1])
        for i in range(len(at)):
            change[at[i]] = step[i]
        add(state[line], 1.0, change)
        for later in range(local + 1, len(pulls)):
            add(pulls[later], across[first + later, line], change)


@compiled
def dot(left, right):
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@compiled
def add(total, weight, values):
    for i in range(len(total)):
        total[i] += weight * values[i]

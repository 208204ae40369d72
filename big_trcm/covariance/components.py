"""Connected components of a graph whose edges arrive in pieces and are never kept.

A component's label is its first member, so labels do not depend on the order of the edges.
"""

import numpy as np

from big_trcm.linalg.compiled import compiled


def split(labels: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The variables that are alone with their label, and the groups of the others."""
    counts = np.bincount(labels)
    order = np.argsort(labels, kind="stable")
    grouped = order[counts[labels[order]] > 1]
    groups = np.split(grouped, np.cumsum(counts[counts > 1]))[:-1]
    return np.flatnonzero(counts[labels] == 1), groups


@compiled
def dense_components(matrix: np.ndarray, threshold: float) -> np.ndarray:
    """Label the components of the graph of a symmetric matrix's entries above a threshold."""
    parents = np.arange(len(matrix))
    for i in range(len(matrix)):
        for j in range(i):
            if abs(matrix[i, j]) > threshold and parents[i] != parents[j]:
                _link(parents, i, j)
    return flattened(parents)


@compiled
def connect(parents: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Add edges to a forest, in place. Returns a mask of those that joined two trees."""
    useful = np.empty(len(first), np.bool_)
    for edge in range(len(first)):
        useful[edge] = _link(parents, np.int64(first[edge]), np.int64(second[edge]))
    return useful


@compiled
def flattened(parents: np.ndarray) -> np.ndarray:
    """Point each member of a forest at its root, in place. A parent precedes its children."""
    for i in range(len(parents)):
        parents[i] = parents[parents[i]]
    return parents


@compiled
def _link(parents: np.ndarray, i: int, j: int) -> bool:
    while parents[i] != i:
        parents[i] = parents[parents[i]]
        i = parents[i]
    while parents[j] != j:
        parents[j] = parents[parents[j]]
        j = parents[j]
    parents[max(i, j)] = min(i, j)
    return i != j

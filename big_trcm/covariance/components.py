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


def batches(groups: list[np.ndarray], enough: int) -> list[list[np.ndarray]]:
    """Runs of groups of similar size with just ``enough`` variables each, the largest first."""
    runs: list[list[np.ndarray]] = []
    size = enough
    for group in sorted(groups, key=len):
        if size >= enough:
            runs.append([])
            size = 0
        runs[-1].append(group)
        size += len(group)
    return runs[::-1]


@compiled
def dense_components(matrix: np.ndarray, members: np.ndarray, threshold: float) -> np.ndarray:
    """Label the members by the graph of a symmetric matrix's entries above a threshold."""
    parents = np.arange(len(members))
    for i in range(len(members)):
        line = matrix[members[i]]
        for j in range(i):
            if abs(line[members[j]]) > threshold and parents[i] != parents[j]:
                _link(parents, i, j)
    return flattened(parents)


@compiled
def connect(parents: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Add edges to a forest, in place. Returns a mask of those that joined two trees."""
    useful = np.empty(len(first), np.bool_)
    for edge in range(len(first)):
        useful[edge] = _link(parents, first[edge], second[edge])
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

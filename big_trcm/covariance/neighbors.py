"""A sparse inverse Cholesky factor, from regressing each row on its most correlated earlier rows.

Rows are ordered from coarse to fine: each is about the least like all those before it. The
correlation matrix is thresholded to the best few entries of each row as it is computed, a
batch of rows at a time. The result is positive definite whatever the data.
"""

import numpy as np
import scipy.sparse

from big_trcm.linalg.compiled import compiled
from big_trcm.linalg.norms import unit_rows
from big_trcm.linalg.sparse_operators import InverseCholesky

_LARGEST_BATCH = 128
_POOL_PER_PICK = 3
_SLAB_CELLS = 2**18
# Correlations are float32, so a smaller unexplained share of variance is rounding.
_LEAST_UNEXPLAINED = 1e-5


def neighbor_covariance(
    samples: np.ndarray, variances: np.ndarray, n_neighbors: int, ridge: float
) -> InverseCholesky:
    """Estimate the covariance of the rows of ``samples``, which have mean zero.

    The ridge on a row's ``j``-th neighbor, with correlation ``c``, is ``ridge * j * (1 − c²) /
    c²``: close neighbors are trusted, and ones that chance could have picked are not.
    """
    directions = unit_rows(samples)
    order, neighbors, strengths = _search(directions, n_neighbors)
    weights, unexplained = _regress(directions, neighbors, strengths, ridge)

    size = len(order)
    columns = order[np.column_stack([np.arange(size), neighbors])]
    entries = np.column_stack([np.ones(size), -weights]) / np.sqrt(unexplained)[:, None]
    entries = (entries / np.sqrt(variances)[columns]).astype(np.float32)
    back = np.argsort(order)
    kept = entries[back] != 0
    starts = np.concatenate([[0], np.cumsum(kept.sum(axis=1))]).astype(np.int32)
    parts = entries[back][kept], columns[back][kept], starts
    return InverseCholesky(scipy.sparse.csr_array(parts, shape=(size, size)), order)


def _search(directions: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reorder ``directions`` in place; return that order and each row's best earlier rows.

    Rows already placed sit at the front, so that those left form one operand for BLAS.
    """
    size = len(directions)
    order = np.arange(size, dtype=np.int32)
    neighbors = np.zeros((size, count), np.int32)
    strengths = np.zeros((size, count), np.float32)
    room = np.empty(_LARGEST_BATCH * size, np.float32)
    placed = 0
    while placed < size:
        batch = min(max(placed // 4, 1), _LARGEST_BATCH, size - placed)
        n_pooled = min(_POOL_PER_PICK * batch, size - placed)
        pool = placed + np.sort(np.argpartition(strengths[placed:, 0], n_pooled - 1)[:n_pooled])
        pooled = directions[pool]
        picked = pool[_spread_out(pooled @ pooled.T, strengths[pool, 0], batch)]

        front = np.arange(placed, placed + batch)
        displaced = np.delete(front, picked[picked < placed + batch] - placed)
        sources = np.concatenate([picked, displaced])
        targets = np.concatenate([front, picked[picked >= placed + batch]])
        for array in (directions, order, neighbors, strengths):
            array[targets] = array[sources]

        correlations = room[: batch * (size - placed)].reshape(batch, -1)
        np.matmul(directions[placed : placed + batch], directions[placed:].T, out=correlations)
        keep_strongest(correlations, placed, neighbors[placed:], strengths[placed:], True)
        placed += batch
    return order, neighbors, strengths


@compiled
def _spread_out(correlations: np.ndarray, nearest: np.ndarray, count: int) -> np.ndarray:
    """Pick ``count`` rows in turn, each the least like its nearest earlier row."""
    picked = np.empty(count, np.int64)
    for turn in range(count):
        best = 0
        for row in range(len(nearest)):
            if nearest[row] < nearest[best]:
                best = row
        picked[turn] = best
        for row in range(len(nearest)):
            nearest[row] = max(nearest[row], abs(correlations[best, row]))
        nearest[best] = np.inf
    return picked


@compiled
def keep_strongest(
    correlations: np.ndarray,
    first: int,
    neighbors: np.ndarray,
    strengths: np.ndarray,
    same_rows: bool,
) -> None:
    """Offer the rows numbered from ``first`` to each column's list, sorted by strength.

    If the columns begin with the ``same_rows``, each is offered only to later ones.
    """
    last = neighbors.shape[1] - 1
    weakest = np.empty(len(strengths), np.float32)
    for later in range(len(weakest)):
        weakest[later] = strengths[later, last]
    for offered in range(len(correlations)):
        if same_rows:
            weakest[offered] = np.inf
        line = correlations[offered]
        for later in range(len(line)):
            strength = abs(line[later])
            if strength > weakest[later]:
                slot = last
                while slot > 0 and strengths[later, slot - 1] < strength:
                    strengths[later, slot] = strengths[later, slot - 1]
                    neighbors[later, slot] = neighbors[later, slot - 1]
                    slot -= 1
                strengths[later, slot], neighbors[later, slot] = strength, first + offered
                weakest[later] = strengths[later, last]


def _regress(
    directions: np.ndarray, neighbors: np.ndarray, strengths: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    size, count = neighbors.shape
    weights, unexplained = np.empty((size, count)), np.empty(size)
    slots = np.arange(count)
    step = max(_SLAB_CELLS // (count * directions.shape[1]), 16)
    for start in range(0, size, step):
        rows = slice(start, start + step)
        gathered = directions[neighbors[rows]]
        system = (gathered @ gathered.mT).astype(float)
        target = np.vecdot(gathered, directions[rows, None]) * (strengths[rows] > 0)
        shared = np.clip(np.square(strengths[rows], dtype=float), 1e-30, 1)
        system[:, slots, slots] += ridge * (slots + 1) * (1 - shared) / shared + _LEAST_UNEXPLAINED
        weights[rows] = np.linalg.solve(system, target[..., None])[..., 0] * (strengths[rows] > 0)
        unexplained[rows] = 1 - np.vecdot(weights[rows], target)
    return weights, np.maximum(unexplained, _LEAST_UNEXPLAINED)

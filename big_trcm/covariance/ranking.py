"""Edges, and which of them are each line's strongest."""

import numpy as np

from big_trcm.linalg.compiled import compiled

_DROPPED_BITS = 22


def strength(values: np.ndarray | float) -> np.ndarray:
    """Absolute values rounded to nine digits, so that rounding error does not decide ties."""
    bits = np.abs(values, dtype=np.float64).view(np.int64)
    rounded = (bits + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS << _DROPPED_BITS
    return rounded.view(np.float64)


def strongest(
    first: np.ndarray, second: np.ndarray, values: np.ndarray, positions: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the edges among the ``k`` strongest of either end, and each line's k-th strength.

    The ends index ``positions``. Of equal edges, the one to the earlier position wins. A line
    with fewer than ``k`` edges has k-th strength zero.
    """
    ends = np.array([first, second], np.int64)
    strengths, edges = np.zeros((len(positions), k)), np.full((len(positions), k), -1)
    _rank(ends, strength(values), positions.astype(np.int64), strengths, edges)
    kept = np.zeros(len(values), bool)
    kept[edges[edges >= 0]] = True
    return kept, strengths[:, 0].copy()


@compiled
def _rank(
    ends: np.ndarray,
    offered: np.ndarray,
    positions: np.ndarray,
    strengths: np.ndarray,
    edges: np.ndarray,
) -> None:
    """Offer every edge to both its ends, each of which keeps a heap with its weakest on top."""
    k = strengths.shape[1]
    partners = np.zeros(strengths.shape, np.int64)
    for edge in range(len(offered)):
        for end in range(2):
            i, partner, value = ends[end, edge], positions[ends[1 - end, edge]], offered[edge]
            if not _beats(value, partner, strengths[i, 0], partners[i, 0]):
                continue
            slot = 0
            while 2 * slot + 1 < k:
                child = 2 * slot + 1
                other = min(child + 1, k - 1)
                if _beats(
                    strengths[i, child], partners[i, child], strengths[i, other], partners[i, other]
                ):
                    child = other
                if not _beats(value, partner, strengths[i, child], partners[i, child]):
                    break
                strengths[i, slot], partners[i, slot] = strengths[i, child], partners[i, child]
                edges[i, slot] = edges[i, child]
                slot = child
            strengths[i, slot], partners[i, slot], edges[i, slot] = value, partner, edge


@compiled
def _beats(value: float, position: int, other_value: float, other_position: int) -> bool:
    return value > other_value or (value == other_value and position < other_position)

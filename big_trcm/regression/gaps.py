"""The follower's loops over the whole pool, which it runs at every step of a path."""

import numpy as np

from big_trcm.linalg.compiled import compiled


@compiled
def both_products(
    rows: np.ndarray, first: np.ndarray, second: np.ndarray, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """``factors * (rows @ first)`` and the same with ``second``, from one read of the rows."""
    with_first, with_second = np.empty(len(rows)), np.empty(len(rows))
    for i in range(len(rows)):
        row, one, other = rows[i], 0.0, 0.0
        for k in range(len(row)):
            one += row[k] * first[k]
            other += row[k] * second[k]
        with_first[i], with_second[i] = one * factors[i], other * factors[i]
    return with_first, with_second


@compiled
def score_gaps(
    gamma: float, scores: np.ndarray, slopes: np.ndarray, slack: np.ndarray, members: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """γ − score and then γ + score, with their derivatives. Those of ``members`` never close."""
    size = len(scores)
    gaps, rates = np.empty(2 * size), np.empty(2 * size)
    for i in range(size):
        gaps[i], gaps[size + i] = gamma - scores[i] + slack[i], gamma + scores[i] + slack[i]
        rates[i], rates[size + i] = 1 - slopes[i], 1 + slopes[i]
    for i in members:
        gaps[i] = gaps[size + i] = np.inf
        rates[i] = rates[size + i] = 0
    return gaps, rates


@compiled
def first_to_close(
    gaps: np.ndarray, rates: np.ndarray, tolerance: np.ndarray, room: float
) -> tuple[float, int]:
    """The fall in γ at which a gap closes, if that is within ``room``; and which gap that is."""
    size, nearest, event, closed = len(gaps) // 2, np.inf, 0, -1
    for at in range(len(gaps)):
        # A duplicate of an active predictor stays level with it, and so never counts.
        if np.maximum(gaps[at], 0) - room * rates[at] < -tolerance[at]:
            if gaps[at] > tolerance[at]:
                if gaps[at] / rates[at] < nearest:
                    nearest, event = gaps[at] / rates[at], at
            # Taking the least number first settles any tie in finitely many pivots (Murty's rule).
            elif closed < 0 or at % size < closed % size:
                closed = at
    return (nearest, event) if closed < 0 else (0.0, closed)

"""The follower's loops over the whole pool, and its run over the plain knots of a linear path."""

from typing import NamedTuple

import numpy as np

from big_trcm.linalg.compiled import compiled

# A unit vector this far from the span of the others leaves their Gram matrix well conditioned.
_CLEAR = 1e-3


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


class Active(NamedTuple):
    """The active predictors of a linear path, with room for more. ``root`` is their Gram matrix's
    lower Cholesky factor."""

    members: np.ndarray
    signs: np.ndarray
    beta: np.ndarray
    unit: np.ndarray
    root: np.ndarray


# These kernels are plain loops, as numba takes many seconds to compile array expressions.


@compiled
def straight_knots(
    pool: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    y: np.ndarray,
    active: Active,
    start: tuple[int, float, int],
    limits: tuple[bool, float, float, int],
    knots: tuple[np.ndarray, ...],
) -> int:
    """Write the next knots of a linear path, and return their number.

    It starts where the gap ``event`` has closed. It stops short of anything that needs the
    follower's care: a tie, a predictor near the span of the others, or the end of the path.
    """
    (unit, gain, stiffness, tolerance, slack), (k, gamma, event) = pool, start
    (lasso, gamma_min, floor, most_members), (members, signs, beta, rows, root) = limits, active
    gammas, counts, all_members, all_signs, all_beta, all_residuals = knots
    size, residuals, origin = len(unit), _less(y, beta, rows, k), np.zeros(len(y))
    scores = _scaled_products(unit, residuals, gain)
    for knot in range(len(gammas)):
        k = _pivot(active, k, unit, event, most_members)
        if k < 0 or gamma < floor:
            return knot
        # Aiming the scores as they are at zero keeps rounding errors from adding up.
        tangent = _backward(root, _forward(root, np.dot(rows[:k], residuals)))
        for at in range(k):
            tangent[at] /= -gamma
        slopes = _scaled_products(unit, _less(origin, tangent, rows, k), gain)
        gaps, rates = score_gaps(gamma, scores, slopes, slack, members[:k])
        for at in range(1, k if lasso else 0):
            toward_zero = signs[at] * stiffness[members[at]]
            gaps[members[at]] = toward_zero * beta[at]
            rates[members[at]] = toward_zero * tangent[at]
        distance, event = first_to_close(gaps, rates, tolerance, gamma - gamma_min)
        if not 1e-11 * gamma < distance < gamma - gamma_min:
            return knot
        gamma -= distance
        gammas[knot], counts[knot] = gamma, k
        for at in range(k):
            beta[at] = 0 if members[at] == event % size else beta[at] - distance * tangent[at]
            all_members[knot, at], all_signs[knot, at] = members[at], signs[at]
            all_beta[knot, at] = beta[at]
        residuals = _less(y, beta, rows, k)
        _add(all_residuals[knot], 1.0, residuals)
        _add(scores, -distance, slopes)
        _add(gaps, -distance, rates)
        # Copies of a predictor close together, and rounding must not choose between them.
        distance, event = first_to_close(gaps, rates, tolerance, gamma - gamma_min)
        if distance:
            return knot + 1
    return len(gammas)


@compiled
def _pivot(active: Active, k: int, unit: np.ndarray, event: int, most_members: int) -> int:
    """Let a predictor leave or enter, and return how many are active; or -1 if it may not."""
    (members, signs, beta, rows, root), position = active, event % len(unit)
    for at in range(k):
        if members[at] == position:
            _dismiss(active, k, at)
            return k - 1
    if k >= most_members:
        return -1
    row = _forward(root, np.dot(rows[:k], unit[position]))
    for j in range(k):
        root[k, j] = row[j]
    outside, squares = _less(unit[position], _backward(root, row), rows, k), 0.0
    for j in range(len(outside)):
        rows[k, j], squares = unit[position, j], squares + outside[j] * outside[j]
    members[k], signs[k], beta[k] = position, 1 - 2 * (event // len(unit)), 0.0
    root[k, k] = np.sqrt(squares)
    return k + 1 if root[k, k] > _CLEAR else -1


@compiled
def _dismiss(active: Active, k: int, at: int) -> None:
    """Take out one of the ``k`` predictors, and rotate the factor back to a triangle."""
    members, signs, beta, rows, root = active
    for i in range(at, k - 1):
        members[i], signs[i], beta[i] = members[i + 1], signs[i + 1], beta[i + 1]
        for j in range(rows.shape[1]):
            rows[i, j] = rows[i + 1, j]
        for j in range(i + 2):
            root[i, j] = root[i + 1, j]
    for j in range(at, k - 1):
        length = np.hypot(root[j, j], root[j, j + 1])
        cos, sin = root[j, j] / length, root[j, j + 1] / length
        for i in range(j, k - 1):
            a, b = root[i, j], root[i, j + 1]
            root[i, j], root[i, j + 1] = cos * a + sin * b, cos * b - sin * a


@compiled
def _scaled_products(rows: np.ndarray, vector: np.ndarray, factors: np.ndarray) -> np.ndarray:
    products = np.dot(rows, vector)
    for i in range(len(products)):
        products[i] *= factors[i]
    return products


@compiled
def _less(vector: np.ndarray, weights: np.ndarray, rows: np.ndarray, k: int) -> np.ndarray:
    """``vector - weights[:k] @ rows[:k]``."""
    rest = np.zeros(len(vector))
    for i in range(k):
        _add(rest, -weights[i], rows[i])
    _add(rest, 1.0, vector)
    return rest


@compiled
def _add(total: np.ndarray, weight: float, values: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += weight * values[i]


@compiled
def _forward(root: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Solve with the lower triangle, in place."""
    for i in range(len(values)):
        row, total = root[i], 0.0
        for j in range(i):
            total += row[j] * values[j]
        values[i] = (values[i] - total) / row[i]
    return values


@compiled
def _backward(root: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Solve with its transpose, in place."""
    for i in range(len(values) - 1, -1, -1):
        row = root[i]
        values[i] = solved = values[i] / row[i]
        for j in range(i):
            values[j] -= solved * row[j]
    return values

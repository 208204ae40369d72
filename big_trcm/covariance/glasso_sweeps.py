"""The compiled core of the graphical lasso: block coordinate ascent on its dual.

The dual maximizes log |W| over the box |W − S| ≤ penalty. With the rest of W fixed, the best row
is W @ β, where β solves a lasso. Each lasso is solved on the few variables that it uses, so a
sweep costs one pass over a row of W for each edge. Here W has a unit diagonal, and the penalty
on entry (i, j) is ``weights[i] * weights[j]``.
"""

import numpy as np

from big_trcm.linalg.compiled import compiled

# Writing a column touches a cache line for each entry, so this many are written together.
_PENDING = 16
_FEWEST_ADMITTED = 16
_MOST_ROUNDS = 50


@compiled
def sweep(
    moments: np.ndarray,
    dual: np.ndarray,
    coefficients: np.ndarray,
    unexplained: np.ndarray,
    weights: np.ndarray,
    tolerance: float,
    overshoot: float,
) -> float:
    """Update each row of ``dual`` in turn, and its regression on the others, in place.

    Returns the largest change, or infinity if ``dual`` is no longer positive definite.
    """
    size = len(dual)
    members, row = np.empty(size, np.int64), np.empty(size)
    excess, change = np.empty(size), 0.0
    for first in range(0, size, _PENDING):
        last = min(first + _PENDING, size)
        for j in range(first, last):
            beta, count = coefficients[j], 0
            for i in range(size):
                if beta[i] != 0:
                    members[count] = i
                    count += 1
            for _ in range(_MOST_ROUNDS):
                used = members[:count]
                _mirror(dual, used, first, j)
                _regress(dual, moments[j], weights, weights[j], used, beta, tolerance)
                _combine(dual, used, beta, row)
                rest = 1.0
                for i in used:
                    rest -= beta[i] * row[i]
                if not 0 < rest < 2:
                    return np.inf
                if not _violations(moments[j], row, weights, j, used, tolerance, excess):
                    break
                count = _admit(excess, members, count)
            _mirror(dual, np.full(1, j), first, j)
            if overshoot:
                _overshoot(dual[j], row, beta, moments[j], weights, weights[j], overshoot)
            unexplained[j], row[j] = rest, 1.0
            change = max(change, _replace(dual[j], row))
            _mirror(dual, np.arange(first, j), j, j + 1)
        _mirror(dual, np.arange(size), first, last)
    return change


@compiled
def lasso(
    gram: np.ndarray, target: np.ndarray, penalty: np.ndarray, beta: np.ndarray, tolerance: float
) -> None:
    """Minimize ½ βᵀGβ − targetᵀβ + Σ penalty |β| in place, where G has a unit diagonal."""
    size = len(beta)
    slope = np.empty(size)
    for _ in range(_MOST_ROUNDS):
        for a in range(size):
            total = target[a]
            for b in range(size):
                total -= gram[a, b] * beta[b]
            slope[a] = total
        # Coordinate descent crawls if G is ill conditioned. It gets as long as a solve would take.
        for _ in range(12 + size // 4):
            largest = 0.0
            for a in range(size):
                pulled = beta[a] + slope[a]
                new = pulled - min(max(pulled, -penalty[a]), penalty[a])
                step = new - beta[a]
                if step != 0:
                    beta[a], largest = new, max(largest, abs(step))
                    for b in range(size):
                        slope[b] -= step * gram[a, b]
            if largest <= tolerance:
                return
        if not _solve_on_support(gram, target, penalty, beta):
            return


@compiled
def _solve_on_support(
    gram: np.ndarray, target: np.ndarray, penalty: np.ndarray, beta: np.ndarray
) -> bool:
    """Move to the minimum for the present signs, dropping coefficients that reach zero.

    Returns whether there is one.
    """
    support = np.flatnonzero(beta)
    size = len(support)
    root, goal = np.zeros((size, size)), np.empty(size)
    for a in range(size):
        for b in range(a + 1):
            total = gram[support[a], support[b]]
            for c in range(b):
                total -= root[a, c] * root[b, c]
            root[a, b] = total / root[b, b] if b < a else np.sqrt(total)
        if not root[a, a] > 0:
            return False
    for count in range(size, 0, -1):
        for a in range(count):
            total = target[support[a]] - np.copysign(penalty[support[a]], beta[support[a]])
            for c in range(a):
                total -= root[a, c] * goal[c]
            goal[a] = total / root[a, a]
        share, blocking = 1.0, -1
        for a in range(count - 1, -1, -1):
            value, old = goal[a] / root[a, a], beta[support[a]]
            goal[a] = value
            for c in range(a):
                goal[c] -= root[a, c] * value
            if value * old < 0 and old / (old - value) < share:
                share, blocking = old / (old - value), a
        for a in range(count):
            old = beta[support[a]]
            beta[support[a]] = 0.0 if a == blocking else old + share * (goal[a] - old)
        if blocking < 0:
            break
        _drop(root, support, blocking, count)
    return True


@compiled
def _drop(root: np.ndarray, support: np.ndarray, position: int, count: int) -> None:
    """Take a variable out of a Cholesky factor, and rotate what is left back into a triangle."""
    for a in range(position, count - 1):
        support[a] = support[a + 1]
        for c in range(a + 2):
            root[a, c] = root[a + 1, c]
    for a in range(position, count - 1):
        length = np.hypot(root[a, a], root[a, a + 1])
        cosine, sine = root[a, a] / length, root[a, a + 1] / length
        for b in range(a, count - 1):
            x, y = root[b, a], root[b, a + 1]
            root[b, a], root[b, a + 1] = cosine * x + sine * y, cosine * y - sine * x


@compiled
def _mirror(dual: np.ndarray, rows: np.ndarray, first: int, last: int) -> None:
    """Bring these rows up to date with the rows from ``first`` to ``last``."""
    for i in rows:
        for j in range(first, last):
            dual[i, j] = dual[j, i]


@compiled
def _regress(
    dual: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    weight: float,
    used: np.ndarray,
    beta: np.ndarray,
    tolerance: float,
) -> None:
    size = len(used)
    gram, local = np.empty((size, size)), np.empty((3, size))
    for a in range(size):
        i = used[a]
        local[0, a], local[1, a], local[2, a] = target[i], weight * weights[i], beta[i]
        for b in range(a + 1):
            gram[a, b] = gram[b, a] = dual[i, used[b]]
    lasso(gram, local[0], local[1], local[2], tolerance)
    for a in range(size):
        beta[used[a]] = local[2, a]


@compiled
def _combine(dual: np.ndarray, used: np.ndarray, beta: np.ndarray, row: np.ndarray) -> None:
    """``row = beta @ dual``, four rows at a time to save loads and stores."""
    four, count = np.empty(4, np.int64), 0
    for i in range(len(row)):
        row[i] = 0.0
    for member in used:
        four[count] = member
        count += beta[member] != 0
        if count == 4:
            a, b, c, d = dual[four[0]], dual[four[1]], dual[four[2]], dual[four[3]]
            p, q, r, s = beta[four[0]], beta[four[1]], beta[four[2]], beta[four[3]]
            for i in range(len(row)):
                row[i] += p * a[i] + q * b[i] + r * c[i] + s * d[i]
            count = 0
    for member in four[:count]:
        a, p = dual[member], beta[member]
        for i in range(len(row)):
            row[i] += p * a[i]


@compiled
def _violations(
    target: np.ndarray,
    row: np.ndarray,
    weights: np.ndarray,
    own: int,
    used: np.ndarray,
    tolerance: float,
    excess: np.ndarray,
) -> int:
    """Count the unused variables where ``row`` leaves the box, and note by how much."""
    weight = weights[own]
    for i in range(len(row)):
        excess[i] = abs(target[i] - row[i]) - weight * weights[i] - tolerance
    excess[own] = 0.0
    for i in used:
        excess[i] = 0.0
    return _count_above(excess, 0.0)


@compiled
def _admit(excess: np.ndarray, members: np.ndarray, count: int) -> int:
    """Add the worst offenders to the members. Most others fall in line once these are fitted."""
    wanted, low, high = max(count // 2, _FEWEST_ADMITTED), 0.0, 2.0
    found = _count_above(excess, low)
    for _ in range(20):
        if found <= 2 * wanted:
            break
        level = (low + high) / 2
        above = _count_above(excess, level)
        if above >= wanted:
            low, found = level, above
        else:
            high = level
    for i in range(len(excess)):
        if excess[i] > low:
            members[count] = i
            count += 1
    return count


@compiled
def _count_above(values: np.ndarray, level: float) -> int:
    count = 0
    for i in range(len(values)):
        count += values[i] > level
    return count


@compiled
def _overshoot(
    old: np.ndarray,
    new: np.ndarray,
    beta: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    weight: float,
    share: float,
) -> None:
    """Carry the entries that are not edges further in the direction they moved, within the box."""
    for i in range(len(new)):
        penalty, further = weight * weights[i], new[i] + share * (new[i] - old[i])
        further = further if further < target[i] + penalty else target[i] + penalty
        further = further if further > target[i] - penalty else target[i] - penalty
        new[i] = further if beta[i] == 0 else new[i]


@compiled
def _replace(old: np.ndarray, new: np.ndarray) -> float:
    """Overwrite ``old`` and return the largest change."""
    for i in range(len(old)):
        old[i], new[i] = new[i], abs(new[i] - old[i])
    # The bits of positive floats sort as integers do, and only their maximum vectorizes.
    bits, largest = new.view(np.int64), 0
    for i in range(len(bits)):
        largest = max(largest, bits[i])
    bits[0] = largest
    return new[0]

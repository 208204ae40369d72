"""Choosing the rows and columns of a CUR decomposition, and the core that joins them."""

import numpy as np

from big_trcm.decomposition.multilinear import energy

# Dividing by a smaller share of the top singular value loses more to rounding than it fits.
_CUTOFF = 1e-8
_TIE = 1e-6


def pivots(lines: np.ndarray, count: int) -> np.ndarray:
    """The positions of rows that span a large volume: each is the farthest from those before.

    The first of nearly equal rows is taken, so that rounding does not decide.
    """
    distances = np.vecdot(lines, lines)
    floor = _TIE**2 * distances.max()
    basis, chosen = np.empty((0, lines.shape[1])), []
    for _ in range(count):
        best = distances.max()
        chosen.append(np.argmax(distances >= ((1 - _TIE) * best if best > floor else -floor)))
        if best > floor:
            direction = lines[chosen[-1]]
            for _ in range(2):
                direction = direction - basis.T @ (basis @ direction)
            basis = np.vstack([basis, direction / np.linalg.norm(direction)])
            distances -= np.square(lines @ basis[-1])
        distances[chosen[-1]] = -np.inf
    return np.sort(chosen)


def largest_volume(
    pool: np.ndarray, n_rows: int, n_columns: int, n_trials: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Of random submatrices and a greedy one, that of highest rank and then of largest volume."""
    rows = pivots(pool, n_rows)
    candidates = [(rows, pivots(pool[rows].T, n_columns))]
    for _ in range(n_trials):
        rows = np.sort(rng.choice(pool.shape[0], n_rows, replace=False))
        candidates.append((rows, np.sort(rng.choice(pool.shape[1], n_columns, replace=False))))

    def volume(pair: tuple[np.ndarray, np.ndarray]) -> tuple[int, float]:
        values = np.linalg.svd(pool[np.ix_(*pair)], compute_uv=False)
        values = values[values > _TIE * values[0]]
        return len(values), round(np.log(values).sum(), 6)

    return max(candidates, key=volume)


def best_core(left: np.ndarray, target: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The core that brings ``left @ core @ right`` closest to ``target``."""
    return np.linalg.pinv(left, _CUTOFF) @ target @ np.linalg.pinv(right, _CUTOFF)


def cheap_core(
    crossing: np.ndarray, left: np.ndarray, target: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """The pseudo-inverse of ``crossing``, cut off at the rank that comes closest to ``target``.

    Its smallest singular values are mostly noise, which the whole inverse would amplify.
    """
    u, values, vt = np.linalg.svd(crossing, full_matrices=False)
    inverse = vt.T[:, values > _CUTOFF * values[0]] / values[values > _CUTOFF * values[0]]
    errors = [energy(target)]
    for column, row in zip((left @ inverse).T, u.T @ right, strict=False):
        target = target - np.outer(column, row)
        errors.append(energy(target))
    rank = np.argmin(errors)
    return inverse[:, :rank] @ u.T[:rank]

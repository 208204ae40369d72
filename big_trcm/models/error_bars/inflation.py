"""How much less certain a gap is because other cells of its line are missing too.

For a line with precision P and gaps m, that is ``inv(P[m][:, m])[i, i] * P[i, i]``, which is 1 for
a lone gap. It is exact, except under a sparse precision that is not a band.
"""

import numpy as np
import scipy.linalg
import scipy.sparse

from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.compiled import compiled
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity, LowRankPlusDiagonal
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision

_SLAB_CELLS = 2**18
_WIDEST_BAND = 200
# Up to this size, systems are inverted in batches, as a call would cost more than its work.
_LARGEST_BATCHED = 24
_N_DRAWS = 16
_N_SETS = 4
_SOLVER_STEPS = 64
# Smooth modes hold most of the variance and little of the residual.
_SOLVER_RTOL = 0.005


def inflation(covariance: Covariance, missing: np.ndarray, seed: int = 0) -> np.ndarray:
    """For ``missing`` of shape (lines, size), an array like it that is 1 in observed cells."""
    ratios = np.ones(missing.shape, np.float32)
    missing = np.require(missing, bool, ["C", "W"])
    match covariance:
        case Identity() | Diagonal():
            pass
        case BlockDiagonal():
            for members, block in covariance.groups():
                ratios[:, members] = inflation(block, missing[:, members], seed)
        case SparsePrecision():
            return inflation(covariance.cholesky, missing, seed)
        case InverseCholesky():
            _of_sparse(covariance, missing, seed, ratios)
        case LowRankPlusDiagonal():
            _of_low_rank(covariance, missing, ratios)
        case Dense():
            _of_dense(covariance, missing, ratios)
        case _:
            _of_dense(Dense(covariance.to_dense()), missing, ratios)
    return np.fmax(ratios, 1, out=ratios)


def _of_dense(covariance: Dense, missing: np.ndarray, ratios: np.ndarray) -> None:
    """Each line is solved through its gaps or its observed cells, whichever are fewer."""
    matrix, precision, size = covariance.matrix, covariance.precision, covariance.size
    counts, precisions = missing.sum(axis=1), np.diag(precision)
    for count in np.unique(counts[counts > 1]):
        alike = np.flatnonzero(counts == count)
        step = max(_SLAB_CELLS // (count * min(count, size - count + 1)), 1)
        for lines in np.split(alike, range(step, len(alike), step)):
            gaps = np.nonzero(missing[lines])[1].reshape(len(lines), -1)
            if 2 * count <= size:
                variances = np.square(_inverse_roots(precision, gaps)).sum(axis=1)
            else:
                seen = np.nonzero(~missing[lines])[1].reshape(len(lines), -1)
                explained = _inverse_roots(matrix, seen) @ matrix[seen[..., None], gaps[:, None]]
                variances = np.diag(matrix)[gaps] - np.square(explained).sum(axis=1)
            ratios[lines[:, None], gaps] = variances * precisions[gaps]


def _inverse_roots(matrix: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The inverse Cholesky factor of the principal submatrix at each row of ``chosen``."""
    roots = np.linalg.cholesky(matrix[chosen[..., None], chosen[:, None]])
    if chosen.shape[1] <= _LARGEST_BATCHED:
        return np.linalg.inv(roots)
    return np.array([scipy.linalg.lapack.dtrtri(root.T)[0].T for root in roots])


def _of_low_rank(covariance: LowRankPlusDiagonal, missing: np.ndarray, ratios: np.ndarray) -> None:
    """A gap has its own noise, and the doubt that the observed cells leave about the scores."""
    loadings = Diagonal(covariance.noise).whiten(np.asarray(covariance.loadings, float))
    units = covariance.noise * covariance.precision_diagonal()
    for line in np.flatnonzero(missing.sum(axis=1) > 1):
        gaps = missing[line]
        information = np.eye(loadings.shape[1]) + loadings[~gaps].T @ loadings[~gaps]
        doubt = np.vecdot(loadings[gaps] @ np.linalg.inv(information), loadings[gaps])
        ratios[line, gaps] = (1 + doubt) * units[gaps]


def _of_sparse(
    covariance: InverseCholesky, missing: np.ndarray, seed: int, ratios: np.ndarray
) -> None:
    factor = covariance.scaled(np.sqrt(covariance.precision_diagonal())).factor.astype(float)
    rows = np.repeat(np.arange(covariance.size), np.diff(factor.indptr))
    width = np.ptp(np.r_[0, rows - factor.indices]) + 1
    if width <= min(_WIDEST_BAND + 1, 4 + 2 * factor.nnz / covariance.size):
        lower = scipy.sparse.tril(factor.T @ factor, format="coo")
        band = np.zeros((covariance.size, width))
        band[lower.row, lower.row - lower.col] = lower.data
        _invert_bands(band, missing, ratios)
        return
    white = np.random.default_rng([seed, 3]).standard_normal((covariance.size, _N_SETS * _N_DRAWS))
    forces = np.stack(np.hsplit((factor.T @ white).astype(np.float32), _N_SETS))
    parts = factor.indptr.astype(np.intp), factor.indices.astype(np.intp)
    _draw_lines(
        *parts, factor.data.astype(np.float32), np.ascontiguousarray(forces), missing, ratios
    )


@compiled
def _invert_bands(band: np.ndarray, missing: np.ndarray, ratios: np.ndarray) -> None:
    """``band[t, lag]`` is the precision between ``t`` and ``t - lag``. Each line takes a banded
    Cholesky factorization, and Takahashi's recursion for the band of the inverse."""
    width = band.shape[1]
    for line in range(len(missing)):
        at = np.flatnonzero(missing[line])
        # Entry [a, k] belongs to the gaps a + k and a, of which `reach[a]` lie within the band.
        root, inverse = np.zeros((len(at), width)), np.zeros((len(at), width))
        reach = np.zeros(len(at), np.intp)
        for a in range(len(at)):
            while a + reach[a] < len(at) and at[a + reach[a]] - at[a] < width:
                later = at[a + reach[a]]
                root[a, reach[a]] = band[later, later - at[a]]
                reach[a] += 1
        for a in range(len(at)):
            root[a, 0] = max(root[a, 0], 1e-14)
            for k in range(1, reach[a]):
                weight = root[a, k] / root[a, 0]
                for j in range(reach[a] - k):
                    root[a + k, j] -= weight * root[a, k + j]
        for a in range(len(at) - 1, -1, -1):
            total = 1.0
            for k in range(1, reach[a]):
                for j in range(1, reach[a]):
                    inverse[a, k] -= root[a, j] * inverse[a + min(j, k), abs(j - k)]
                inverse[a, k] /= root[a, 0]
                total -= root[a, k] * inverse[a, k]
            inverse[a, 0] = ratios[line, at[a]] = total / root[a, 0]


@compiled
def _draw_lines(
    indptr: np.ndarray,
    indices: np.ndarray,
    factor: np.ndarray,
    forces: np.ndarray,
    missing: np.ndarray,
    ratios: np.ndarray,
) -> None:
    """The precision, ``factor.T @ factor``, has a unit diagonal. It is also the covariance of the
    ``forces``, so solving with those draws the gaps. A gap's variance is 1 plus that of its mean
    given the other gaps, and only the second part is left to chance."""
    place = np.empty(missing.shape[1], np.intp)
    bounds = np.zeros(missing.shape[1] + 1, np.intp)
    others, weights = np.empty_like(indices), np.empty_like(factor)
    for line in range(len(missing)):
        at = np.flatnonzero(missing[line])
        if len(at) < 2:
            continue
        for a in range(len(at)):
            place[at[a]] = a
        # Keep the factor's columns of the gaps, in the rows that have any.
        n_rows = 0
        for row in range(len(place)):
            count = bounds[n_rows]
            for entry in range(indptr[row], indptr[row + 1]):
                if missing[line, indices[entry]]:
                    others[count], weights[count] = place[indices[entry]], factor[entry]
                    count += 1
            if count > bounds[n_rows]:
                n_rows += 1
                bounds[n_rows] = count
        starts = bounds[: n_rows + 1]
        draws = _solve(starts, others, weights, forces[line % len(forces)][at])
        pulled = np.empty_like(draws)
        _multiply(starts, others, weights, draws, pulled)
        for a in range(len(at)):
            total = 0.0
            for draw in range(_N_DRAWS):
                total += (pulled[a, draw] - draws[a, draw]) ** 2
            ratios[line, at[a]] = 1 + total / _N_DRAWS


@compiled
def _solve(
    starts: np.ndarray, others: np.ndarray, weights: np.ndarray, residual: np.ndarray
) -> np.ndarray:
    """Conjugate gradients on all draws as one system, which stays in the cache."""
    value, direction, image = np.zeros_like(residual), residual.copy(), np.empty_like(residual)
    x, r, d, q = value.ravel(), residual.ravel(), direction.ravel(), image.ravel()
    energy = initial = _dot(r, r)
    for _ in range(_SOLVER_STEPS):
        if energy <= _SOLVER_RTOL**2 * initial:
            break
        _multiply(starts, others, weights, direction, image)
        step = np.float32(energy / _dot(d, q))
        for cell in range(len(x)):
            x[cell] += step * d[cell]
            r[cell] -= step * q[cell]
        previous, energy = energy, _dot(r, r)
        turn = np.float32(energy / previous)
        for cell in range(len(x)):
            d[cell] = r[cell] + turn * d[cell]
    return value


@compiled
def _multiply(
    starts: np.ndarray, others: np.ndarray, weights: np.ndarray, given: np.ndarray, out: np.ndarray
) -> None:
    width = given.shape[1]
    out[:], total = 0, np.empty(width, np.float32)
    for row in range(len(starts) - 1):
        total[:] = 0
        for entry in range(starts[row], starts[row + 1]):
            weight, source = weights[entry], given[others[entry]]
            for draw in range(width):
                total[draw] += weight * source[draw]
        for entry in range(starts[row], starts[row + 1]):
            weight, target = weights[entry], out[others[entry]]
            for draw in range(width):
                target[draw] += weight * total[draw]


@compiled
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    total = np.float32(0)
    for cell in range(len(first)):
        total += first[cell] * second[cell]
    return total  # type: ignore[return-value]

"""The exact graphical lasso of a dense matrix: starting, stopping and certifying.

It maximizes log |Θ| − tr(SΘ) − α Σ|Θᵢⱼ|, the diagonal included.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.linalg import lapack

from big_trcm.covariance.components import batches, dense_components, split
from big_trcm.covariance.glasso_solution import Entries, Solution, Stopping, isolated, joined
from big_trcm.covariance.glasso_sweeps import sweep
from big_trcm.linalg.compiled import compiled

# Changes below this are rounding, so further sweeps cannot help.
_ROUNDING = 1e-15
_FIRST_OVERSHOOT, _LARGEST_OVERSHOOT = 0.35, 0.95
_SWEEPS_PER_RATE = 5
_MOST_RESTARTS = 3
_TINY = 20
_MOST_LIFTS = 40
# A correlation matrix whose inverse has a larger trace is singular but for rounding.
_LARGEST_INFLATION = 1e12


def solve_path(
    moments: np.ndarray, members: np.ndarray, alphas: Sequence[float], stopping: Stopping
) -> list[Solution]:
    """A solution for each penalty, each started from the one before. Descending order is best."""
    path: list[Solution] = []
    for alpha in alphas:
        start = path[-1].matrix(len(moments)) if path else None
        path.append(solve(moments, members, alpha, start, stopping))
    return path


def solve(
    moments: np.ndarray,
    members: np.ndarray,
    alpha: float,
    start: scipy.sparse.csr_array | None,
    stopping: Stopping,
) -> Solution:
    """Screen these variables, and solve each component in turn. ``start`` is a precision matrix."""
    labels = dense_components(moments, members, alpha)
    alone, groups = split(labels)
    parts = [isolated(members[alone], moments.diagonal(), alpha)]
    for pack in packed(groups):
        chosen, guess = members[pack], None
        if start is not None:
            guess = start[chosen][:, chosen].toarray()
            guess = _blocks(guess, np.arange(len(pack)), labels[pack])
        block = _blocks(moments, chosen, labels[pack])
        parts.append(_solve_component(block, alpha, guess, stopping).renumbered(chosen))
    return joined(parts)


def packed(groups: list[np.ndarray]) -> list[np.ndarray]:
    """Join tiny groups, which cost less as one block-diagonal problem than as a call each."""
    tiny = batches([group for group in groups if len(group) < _TINY], 2 * _TINY)
    return [*map(np.concatenate, tiny), *(group for group in groups if len(group) >= _TINY)]


def is_definite(matrix: np.ndarray) -> bool:
    """Whether the upper triangle has a Cholesky factor, with which it is overwritten."""
    factorize = lapack.get_lapack_funcs("potrf", dtype=matrix.dtype)
    return not factorize(matrix.T, lower=True, clean=False, overwrite_a=True)[1]


def to_unit_diagonal(moments: np.ndarray, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Rescale in place so that S + αI has a unit diagonal. Returns the scales and the weights."""
    scales = 1 / np.sqrt(moments.diagonal() + alpha)
    moments *= scales
    moments *= scales[:, None]
    return scales, math.sqrt(alpha) * scales


def cold_start(moments: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A dual within the box, which is positive definite if the moments are semidefinite."""
    dual = moments * (1 - _free_shrinkage(moments, weights))
    np.fill_diagonal(dual, 1)
    return dual


def loosest_tolerance(weights: np.ndarray) -> float:
    """A regression that errs by much of the penalty could leave the next without a solution."""
    return max(0.02 * float(weights.min()) ** 2, _ROUNDING)


def _solve_component(
    moments: np.ndarray, alpha: float, start: np.ndarray | None, stopping: Stopping
) -> Solution:
    """Overwrites both matrices. The residual is measured where the dual has a unit diagonal."""
    scales, weights = to_unit_diagonal(moments, alpha)
    if alpha == 0:
        return _unpenalized(moments).rescaled(scales)
    if start is not None:
        start /= scales
        start /= scales[:, None]
    for restart in range(_MOST_RESTARTS):
        if restart:
            state = _definite_start(moments, weights, alpha)
        else:
            state = _starting_point(moments, weights, start)
        found = _ascend(moments, weights, *state, stopping, caution=restart)
        if found is not None:
            return found.rescaled(scales)
        del state
    raise _no_solution(alpha)


def _unpenalized(moments: np.ndarray) -> Solution:
    precision = moments.copy()
    regular = _invert(precision) is not None and precision.trace() < _LARGEST_INFLATION
    found = _certify(precision, moments, np.zeros(len(moments)), 1) if regular else None
    if found is None:
        raise ValueError(
            "alpha=0 asks for the inverse of the covariance, but that is singular, as it is "
            "whenever there are no more samples than variables. Give a positive alpha."
        )
    return found


def _ascend(
    moments: np.ndarray,
    weights: np.ndarray,
    dual: np.ndarray,
    coefficients: np.ndarray,
    stopping: Stopping,
    caution: int,
) -> Solution | None:
    """Sweep until the optimality conditions hold. None if the dual turns out to be indefinite."""
    unexplained, changes = np.ones(len(dual)), [1.0]
    goal, overshoot = stopping.rtol / 2, 0.0
    loosest = loosest_tolerance(weights)
    for n_iter in range(1, stopping.max_iter + 1):
        tolerance = max(min(0.01 * changes[-1], loosest) * 1e-3**caution, _ROUNDING)
        change = sweep(moments, dual, coefficients, unexplained, weights, tolerance, overshoot)
        if change == np.inf:
            return None
        changes.append(max(change, tolerance))
        overshoot = 0.0 if caution else _next_overshoot(overshoot, changes)
        last = n_iter == stopping.max_iter or changes[-1] <= 10 * _ROUNDING
        if changes[-1] <= goal or last:
            found = _certify(_precision(coefficients, unexplained), moments, weights, n_iter)
            if found is not None and (last or found.residual <= stopping.rtol):
                return found
            if last:
                break
            goal = changes[-1] * max(stopping.rtol / found.residual / 2 if found else 0, 1e-3)
    # Stopped so early that the regressions disagree. The dual's inverse is dense, but definite.
    return None if _invert(dual) is None else _certify(dual, moments, weights, n_iter)


def _next_overshoot(overshoot: float, changes: list[float]) -> float:
    """Young's best over-relaxation for the rate seen. A sweep updates each entry twice."""
    n_sweeps = len(changes) - 1
    if n_sweeps % _SWEEPS_PER_RATE or n_sweeps == _SWEEPS_PER_RATE:
        return max(overshoot, _FIRST_OVERSHOOT)
    rate = (changes[-1] / changes[-_SWEEPS_PER_RATE]) ** (0.5 / (_SWEEPS_PER_RATE - 1))
    # At or past the best value the rate equals the overshoot, and tells nothing more.
    if not overshoot**0.6 < rate < 1:
        return overshoot
    jacobi = (rate + overshoot) ** 2 / (rate * (1 + overshoot) ** 2)
    best = 2 / (1 + math.sqrt(max(1 - jacobi, 0))) - 1
    return min(best, (1 + 2 * overshoot) / 3, _LARGEST_OVERSHOOT)


def _starting_point(
    moments: np.ndarray, weights: np.ndarray, start: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """A dual within the box, and coefficients to go with it."""
    dual = cold_start(moments, weights)
    if start is None:
        return dual, np.zeros(dual.shape)
    coefficients = start / -start.diagonal()[:, None]
    np.fill_diagonal(coefficients, 0)
    if _invert(start) is not None:
        _clip_to_box(start, moments, weights)
        # Clipping can spoil definiteness, and the cold start has some to spare.
        for _ in range(3):
            if is_definite(start.copy()):
                return start, coefficients
            start += dual
            start /= 2
    return dual, coefficients


def _definite_start(
    moments: np.ndarray, weights: np.ndarray, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """A positive definite dual within the box even if S is indefinite, as gaps can make it.

    Shrinks the whole box towards the identity until it holds one, then lets it grow back by as
    much as each sweep has gained.
    """
    dual, share = cold_start(moments, weights), 1.0
    coefficients, unexplained = np.zeros(dual.shape), np.ones(len(dual))
    tolerance = max(1e-3 * loosest_tolerance(weights), _ROUNDING)
    for lifts_left in range(_MOST_LIFTS, 0, -1):
        least = scipy.linalg.eigvalsh(dual, subset_by_index=(0, 0))[0]
        margin = 0.2 * least if least > 0 else 0.1
        growth = min((1 - margin) / max(1 - least, _ROUNDING), 1 / share)
        dual *= growth
        np.fill_diagonal(dual, 1)
        share *= growth
        if share >= 1 - _ROUNDING:
            return dual, coefficients
        shrunk = moments * share, dual, coefficients, unexplained, weights * math.sqrt(share)
        stalled = 0 < 2 * least * lifts_left < 1 - share and lifts_left < _MOST_LIFTS
        if stalled or sweep(*shrunk, tolerance, 0.0) == np.inf:
            break
    raise _no_solution(alpha)


def _no_solution(alpha: float) -> ValueError:
    return ValueError(
        f"Found no positive definite matrix within alpha={alpha:g} of the covariance, which is "
        "singular or, because of gaps or rounding, indefinite. Raise alpha, or fill any gaps "
        "with big_trcm.impute."
    )


def _invert(matrix: np.ndarray) -> float | None:
    """Invert in place and return the log-determinant, or None if it is not positive definite."""
    if not is_definite(matrix):
        return None
    log_determinant = 2 * float(np.log(matrix.diagonal()).sum())
    lapack.dpotri(matrix.T, lower=True, overwrite_c=True)
    _fill_lower(matrix)
    return log_determinant if math.isfinite(log_determinant) else None


def _certify(
    precision: np.ndarray, moments: np.ndarray, weights: np.ndarray, n_iter: int
) -> Solution | None:
    """Invert Θ in place to see how far Θ⁻¹ − S is from a subgradient. None if it is indefinite."""
    edges = np.divmod(np.flatnonzero(precision != 0), len(precision))
    entries: Entries = (edges[0], edges[1], precision[edges])
    log_determinant = _invert(precision)
    if log_determinant is None:
        return None
    pull = np.sign(entries[2]) * weights[edges[0]] * weights[edges[1]]
    on_edges = float(np.abs(precision[edges] - moments[edges] - pull).max())
    residual = max(on_edges, _clip_to_box(precision, moments, weights))
    return Solution(entries, log_determinant, float(moments[edges] @ entries[2]), residual, n_iter)


@compiled
def _blocks(matrix: np.ndarray, chosen: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """These rows and columns, with zero where the labels differ.

    Reads one triangle, as an asymmetry from rounding would keep a small residual out of reach.
    """
    block = np.empty((len(chosen), len(chosen)))
    for a in range(len(chosen)):
        line = matrix[chosen[a]]
        for b in range(a, len(chosen)):
            block[a, b] = line[chosen[b]] if labels[a] == labels[b] else 0.0
    _fill_lower(block)
    return block


@compiled
def _precision(coefficients: np.ndarray, unexplained: np.ndarray) -> np.ndarray:
    """The mean of what the regressions at the two ends of each edge imply."""
    precision = np.zeros(coefficients.shape)
    for i in range(len(precision)):
        for j in range(len(precision)):
            if coefficients[i, j] != 0:
                half = coefficients[i, j] / unexplained[i] / 2
                precision[i, j] = precision[j, i] = precision[i, j] - half
        precision[i, i] = 1 / unexplained[i]
    return precision


@compiled
def _free_shrinkage(moments: np.ndarray, weights: np.ndarray) -> float:
    """The largest share by which all covariances can shrink and stay within the box."""
    share = 1.0
    for i in range(len(moments)):
        for j in range(i):
            if share * abs(moments[i, j]) > weights[i] * weights[j]:
                share = weights[i] * weights[j] / abs(moments[i, j])
    return share


@compiled
def _clip_to_box(dual: np.ndarray, moments: np.ndarray, weights: np.ndarray) -> float:
    """Clip in place and set the diagonal to one. Returns the largest move of the clipping."""
    largest = 0.0
    for i in range(len(dual)):
        for j in range(len(dual)):
            gap, penalty = dual[i, j] - moments[i, j], weights[i] * weights[j]
            if abs(gap) > penalty:
                largest = max(largest, abs(gap) - penalty)
                dual[i, j] = moments[i, j] + np.copysign(penalty, gap)
        dual[i, i] = 1.0
    return largest


@compiled
def _fill_lower(matrix: np.ndarray) -> None:
    for first in range(0, len(matrix), 16):
        for i in range(first, len(matrix)):
            for j in range(first, min(first + 16, i)):
                matrix[i, j] = matrix[j, i]

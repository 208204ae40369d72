"""What is known of the gaps of one block in memory, beyond their mean: the E step, and draws.

``gaps`` are flat positions in a C-ordered array with one axis for each factor. With P the inverse
of the Kronecker product, their conditional covariance is K = (P_mm)⁻¹.

Gaps fall into groups that the factors leave independent, such as the rows under a diagonal factor.
A group of up to ``most_exact`` gaps is treated exactly, in cubic time. Larger ones are estimated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy.linalg

from big_trcm.conditioning.gaps import solve_gaps
from big_trcm.conditioning.products import GapProducts
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.coupling import Coupling
from big_trcm.linalg.kronecker import whiten_others
from big_trcm.linalg.maps import apply_all
from big_trcm.linalg.noise import signs_at
from big_trcm.linalg.operators import Covariance, Diagonal, Identity
from big_trcm.linalg.parts import components
from big_trcm.linalg.quadrature import probe_logarithm
from big_trcm.linalg.roots import coloring

MOST_EXACT = 3000
QUADRATURE_RTOL = 1e-5
_BATCH_GAPS = 1024
_BATCH_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class Expectation:
    """E[G] = Ĝ + ``correction``, where G is the Gram matrix of `whiten_others` along an axis and
    Ĝ is that of ``completed``. Unless ``exact``, the correction is an unbiased estimate."""

    completed: np.ndarray
    correction: np.ndarray
    exact: bool


def e_step(
    residuals: np.ndarray,
    gaps: np.ndarray,
    factors: Sequence[Covariance],
    axis: int,
    *,
    seed: int = 0,
    n_draws: int = 16,
    most_exact: int = MOST_EXACT,
    rtol: float = 1e-8,
    max_iter: int = 10_000,
) -> Solution[Expectation]:
    """The conditional mean, and the dense correction for one axis.

    ``residuals`` holds a first guess in the gaps, and is not changed.
    """
    completed = np.array(residuals, float, order="C")
    mean = solve_gaps(completed, gaps, factors, rtol=rtol, max_iter=max_iter)
    completed.ravel()[gaps] = mean.value
    shared = _shared_correction(gaps, factors, axis, most_exact)
    if shared is not None:
        return mean.with_value(Expectation(completed, shared, True))
    batches, large = _group(gaps, factors, most_exact)
    correction = _exact_correction(batches, factors, axis)
    solutions = [mean]
    if len(large):
        rng, zero = np.random.default_rng(seed), np.zeros_like(completed)
        for draws in _draw_batches(zero, large, factors, rng, n_draws, rtol, max_iter):
            solutions.append(draws)
            for draw in draws.value:
                zero.ravel()[large] = draw
                whitened = whiten_others(factors, zero, axis)
                correction += whitened @ whitened.T / n_draws
    return Solution.joined(solutions).with_value(Expectation(completed, correction, not len(large)))


def draw_gaps(
    residuals: np.ndarray,
    gaps: np.ndarray,
    factors: Sequence[Covariance],
    rng: np.random.Generator,
    n_draws: int = 1,
    *,
    rtol: float = 1e-8,
    max_iter: int = 10_000,
) -> Solution[np.ndarray]:
    """Exact, independent draws of the gaps given the other cells: (n_draws, gaps)."""
    batches = Solution.joined(
        list(_draw_batches(residuals, gaps, factors, rng, n_draws, rtol, max_iter))
    )
    return batches.with_value(np.concatenate(batches.value))


def count_probes(n_gaps: int) -> int:
    """Fewer for more gaps, as the relative error of each probe falls with their number."""
    return int(np.clip(2**22 // max(n_gaps, 1), 6, 32))


def probe_gaps(
    gaps: np.ndarray,
    factors: Sequence[Covariance],
    positions: np.ndarray,
    seed: int,
    n_probes: int,
    most_exact: int,
    max_iter: int,
) -> Solution[np.ndarray]:
    """Rows for `combine_probes`, of P_mm scaled to a unit diagonal. Exact groups add no noise.

    ``positions`` places the gaps in a larger array, and keys the probes.
    """
    batches, large = _group(gaps, factors, most_exact)
    probes = np.zeros((n_probes, 2))
    for _, parts in _partial_correlations(batches, factors):
        roots = np.linalg.cholesky(reduce(np.multiply, parts.values()))
        probes[:, 0] += 2 * np.log(np.diagonal(roots, axis1=1, axis2=2)).sum()
    if not len(large):
        return Solution(probes, True, 0, 0.0)
    estimated = np.isin(gaps, large)
    large, positions = gaps[estimated], positions[estimated]
    products = GapProducts.of(large, factors, np.dtype(float))
    found = Solution.joined(
        [
            probe_logarithm(
                products.multiply,
                signs_at(positions, seed, probe) * np.sqrt(products.diagonal),
                products.precondition,
                rtol=QUADRATURE_RTOL,
                max_iter=max_iter,
            )
            for probe in range(n_probes)
        ]
    )
    return found.with_value(probes + found.value)


def _group(
    gaps: np.ndarray, factors: Sequence[Covariance], most_exact: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Small groups, stacked by size into batches of shape (groups, gaps); and all other gaps."""
    shape = [factor.size for factor in factors]
    lines = np.unravel_index(gaps, shape)
    labels = np.ravel_multi_index(
        tuple(components(factor)[at] for factor, at in zip(factors, lines, strict=True)), shape
    )
    _, group, counts = np.unique(labels, return_inverse=True, return_counts=True)
    sizes = counts[group]
    small = np.flatnonzero(sizes <= most_exact)
    small = small[np.lexsort((group[small], sizes[small]))]
    batches, distinct = [], np.unique(sizes[small], return_index=True, return_counts=True)
    for size, start, count in zip(*distinct, strict=True):
        stacked = gaps[small[start : start + count]].reshape(-1, size)
        step = max(1, _BATCH_GAPS // size)
        batches += [stacked[at : at + step] for at in range(0, len(stacked), step)]
    return batches, np.sort(gaps[sizes > most_exact])


def _partial_correlations(
    batches: list[np.ndarray], factors: Sequence[Covariance]
) -> Iterator[tuple[tuple[np.ndarray, ...], dict[int, np.ndarray]]]:
    """For each batch, the lines of its gaps, and what each axis gives to the scaled P_mm.

    That is the product of the parts, entry by entry. An axis of independent lines gives ones.
    """
    couplings = {
        axis: Coupling.of(factor)
        for axis, factor in enumerate(factors)
        if batches and not isinstance(factor, Identity | Diagonal)
    }
    for batch in batches:
        flat = np.unravel_index(batch.ravel(), [factor.size for factor in factors])
        lines = tuple(at.reshape(batch.shape) for at in flat)
        parts = {} if couplings else {-1: np.ones((len(batch), 1, 1))}
        for axis, coupling in couplings.items():
            distinct, at = np.unique(flat[axis], return_inverse=True)
            matrix, at = coupling.submatrix(distinct), at.reshape(batch.shape)
            scales = matrix.diagonal() ** -0.5
            matrix *= scales
            matrix *= scales[:, None]
            parts[axis] = matrix[at[:, :, None], at[:, None, :]]
        yield lines, parts


def _shared_correction(
    gaps: np.ndarray, factors: Sequence[Covariance], axis: int, most_exact: int
) -> np.ndarray | None:
    """The exact correction, if the gaps run all the way along some axes and are few in a slice.

    K is then the Kronecker product of those axes' factors and of the K of one slice.
    """
    missing = np.zeros([factor.size for factor in factors], bool)
    missing.ravel()[gaps] = True
    whole = [k for k in range(missing.ndim) if not np.diff(missing, axis=k).any()]
    rest = [k for k in range(missing.ndim) if k not in whole]
    if not (whole and rest):
        return None
    if axis in whole:
        return factors[axis].to_dense() * (len(gaps) / factors[axis].size)
    of_slice, others = np.flatnonzero(missing.any(axis=tuple(whole))), [factors[k] for k in rest]
    batches, large = _group(of_slice, others, most_exact)
    if len(large):
        return None
    return len(gaps) / len(of_slice) * _exact_correction(batches, others, rest.index(axis))


def _exact_correction(
    batches: list[np.ndarray], factors: Sequence[Covariance], axis: int
) -> np.ndarray:
    size = factors[axis].size
    correction = np.zeros((size, size))
    for lines, parts in _partial_correlations(batches, factors):
        weighted = _inverses(reduce(np.multiply, parts.values()))
        for other in parts.keys() - {axis}:
            weighted *= parts[other]
        pairs = lines[axis][:, :, None] * size + lines[axis][:, None, :]
        np.add.at(correction.ravel(), pairs.ravel(), weighted.ravel())
    scales = factors[axis].precision_diagonal() ** -0.5
    return correction * np.outer(scales, scales)


def _inverses(matrices: np.ndarray) -> np.ndarray:
    if matrices.shape[1] < 32:
        return np.linalg.inv(matrices)
    roots = np.linalg.cholesky(matrices)
    lower = np.array([scipy.linalg.lapack.dpotri(root.T)[0].T for root in roots])
    return lower + np.tril(lower, -1).mT


def _draw_batches(
    residuals: np.ndarray,
    gaps: np.ndarray,
    factors: Sequence[Covariance],
    rng: np.random.Generator,
    n_draws: int,
    rtol: float,
    max_iter: int,
) -> Iterator[Solution[np.ndarray]]:
    """A draw of all cells, plus the conditional mean of what the data differs from it by."""
    roots, residuals = [coloring(factor) for factor in factors], residuals.copy()
    step = max(1, _BATCH_CELLS // residuals.size)
    for start in range(0, n_draws, step):
        count = min(step, n_draws - start)
        free = apply_all(rng.standard_normal((count, *residuals.shape)), roots)
        holes = (np.arange(count)[:, None] * residuals.size + gaps).ravel()
        differences = np.ascontiguousarray(residuals - free)
        differences.ravel()[holes] = 0
        stacked = [Identity(count), *factors]
        solution = solve_gaps(differences, holes, stacked, rtol=rtol, max_iter=max_iter)
        yield solution.with_value((free.take(holes) + solution.value).reshape(count, len(gaps)))

"""`conditional_mean` beside the naive Kronecker solve and row-and-column sweeps.

python benchmarks/ace.py [--toy]

Every method starts from the same dense covariance matrices and gets its better BLAS thread count.
The sweeps stop at the residual that `conditional_mean` is asked for, and are not charged for
finding out when that is. The first four designs are the customary ones for this model; the last
has a precision with no zeros and no low rank.
"""

import itertools
import os
import sys
from collections.abc import Callable

import numpy as np
import scipy.linalg
from harness import row, table, timed
from sweeps import sweeps
from threadpoolctl import threadpool_limits

import big_trcm as bt

RTOL = 1e-10
LARGEST_NAIVE = 100


def unstructured(size: int, correlation: float) -> np.ndarray:
    """The covariance of lines that each load on as many random factors, plus noise."""
    loadings = np.random.default_rng(int(100 * correlation)).normal(size=(size, size))
    return correlation * loadings @ loadings.T / size + (1 - correlation) * np.eye(size)


def by_position(rule: Callable) -> Callable[[int, float], np.ndarray]:
    def design(size: int, correlation: float) -> np.ndarray:
        i, j = np.ogrid[:size, :size]
        return np.where(i == j, 1.0, rule(i, j, correlation))

    return design


DESIGNS = {
    "autoregressive": by_position(lambda i, j, r: r ** abs(i - j)),
    "equal correlation": by_position(lambda i, j, r: 0.5),
    "blocks of 5": by_position(lambda i, j, r: r * (i // 5 == j // 5)),
    "every fifth": by_position(lambda i, j, r: r * (i % 5 == j % 5)),
    "unstructured": unstructured,
}


class Problem:
    def __init__(self, design: str, size: int, share: float) -> None:
        rng = np.random.default_rng(0)
        self.covariances = [DESIGNS[design](size, correlation) for correlation in (0.8, 0.6)]
        left, right = map(np.linalg.cholesky, self.covariances)
        truth = left @ rng.normal(size=(size, size)) @ right.T
        self.x = np.where(rng.random(truth.shape) < share, np.nan, truth)
        self.precisions = [np.linalg.inv(covariance) for covariance in self.covariances]
        self.initial = self._pull(np.nan_to_num(self.x))

    def residual(self, filled: np.ndarray) -> float:
        return self._pull(filled) / self.initial

    def _pull(self, filled: np.ndarray) -> float:
        a, b = self.precisions
        scaled = a @ filled @ b / np.sqrt(np.outer(a.diagonal(), b.diagonal()))
        return float(np.linalg.norm(scaled[np.isnan(self.x)]))


def naive(problem: Problem) -> tuple[float, float, int]:
    def solve() -> np.ndarray:
        values, covariance = problem.x.flatten(), np.kron(*problem.covariances)
        gaps = np.isnan(values)
        root = scipy.linalg.cho_factor(covariance[np.ix_(~gaps, ~gaps)], overwrite_a=True)
        values[gaps] = covariance[np.ix_(gaps, ~gaps)] @ scipy.linalg.cho_solve(root, values[~gaps])
        return values.reshape(problem.x.shape)

    seconds, filled = timed(solve)
    return seconds, problem.residual(filled), 1


def swept(problem: Problem) -> tuple[float, float, int]:
    states, seconds, residual, count = sweeps(problem.x, *problem.covariances), 0.0, 1.0, 0
    while residual > RTOL and count < 1000:
        elapsed, state = timed(lambda: next(states))
        seconds, residual, count = seconds + elapsed, problem.residual(state), count + 1
    return seconds, residual, count


def ours(problem: Problem) -> tuple[float, float, int]:
    seconds, result = timed(lambda: bt.conditional_mean(problem.x, *problem.covariances, rtol=RTOL))
    return seconds, problem.residual(result.filled), result.n_iter


def best(method: Callable, problem: Problem) -> tuple[float, float, int]:
    runs = []
    for threads in {1, os.cpu_count()}:
        with threadpool_limits(threads):
            runs += [method(problem) for _ in range(1 if problem.x.size > 5000 else 3)]
    return min(runs)


def compare(problem: Problem) -> list[object]:
    (slow, left, n_sweeps), (fast, ours_left, n_iter) = best(swept, problem), best(ours, problem)
    return [slow, n_sweeps, f"{left:.0e}", fast, n_iter, f"{ours_left:.0e}", f"{slow / fast:.1f}×"]


def main(toy: bool) -> None:
    sizes = [10, 30] if toy else [10, 50, 100, 500, 1000]
    columns = ["sweeps, s", "sweeps", "residual", "big_trcm, s", "steps", "residual", "speed-up"]
    if not toy:  # Compile, on a problem large enough to take every path.
        compare(Problem("autoregressive", 500, 0.05))

    table("Autoregressive, 25% missing", "size", "naive, s", *columns)
    for size in sizes:
        problem = Problem("autoregressive", size, 0.25)
        fits = size <= LARGEST_NAIVE
        slowest = best(naive, problem)[0] if fits else f"needs {8 * size**4 / 1e9:,.0f} GB"
        row(f"{size}²", slowest, *compare(problem))

    table(f"Every design at {sizes[-1]}²", "design", "missing", *columns)
    for design, share in [*itertools.product(DESIGNS, [0.05, 0.25]), ("autoregressive", 0.5)]:
        row(design, f"{share:.0%}", *compare(Problem(design, sizes[-1], share)))


if __name__ == "__main__":
    main("--toy" in sys.argv)

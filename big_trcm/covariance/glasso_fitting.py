"""A path of graphical lassos: screen, solve the components that allow it, approximate the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from big_trcm.covariance.components import split
from big_trcm.covariance.glasso_solution import Solution, Stopping, isolated, joined
from big_trcm.covariance.maxdet import LocalFit
from big_trcm.engine.memory import MemoryBudgetError
from big_trcm.engine.passes import Engine

# The solver holds up to seven float64 matrices of a component's size.
_SOLVER_BYTES = 56


class Moments(Protocol):
    """A covariance matrix S, which need not be held."""

    @property
    def engine(self) -> Engine: ...

    @property
    def variances(self) -> np.ndarray: ...

    def components(self, alpha: float, active: np.ndarray) -> np.ndarray:
        """Label the components of |S| > α. Those of the variables not ``active`` may be wrong."""

    def solve(
        self, groups: list[np.ndarray], alphas: Sequence[float], stopping: Stopping
    ) -> Iterator[list[Solution]]:
        """Yield the exact solutions at each α for a few of the groups at a time."""

    def approximate(self, members: np.ndarray, fit: LocalFit, seed: int) -> Solution:
        """The max-det factor of a component whose members are in this order."""

    def rows(self, chosen: np.ndarray) -> np.ndarray:
        """A few rows of S, whose numbers are in ascending order."""


@dataclass(frozen=True)
class Settings:
    """``refit`` is the share of α that remains, as a ridge, in an approximation that is refitted."""

    stopping: Stopping
    max_exact: int
    seed: int
    refit: float | None = None

    def order(self, size: int) -> np.ndarray:
        """The order in which the approximate factor is triangular."""
        return np.random.default_rng(self.seed).permutation(size)


@dataclass(frozen=True, eq=False)
class Fit:
    """The precision of the variables that were solved exactly, and the factor of the others."""

    alpha: float
    exact: Solution
    factor: Solution


def fit_path(moments: Moments, alphas: Sequence[float], settings: Settings) -> list[Fit]:
    """A fit for each penalty. They must be in descending order.

    Components only split as α grows. So one screening at the smallest serves the whole path,
    except within the components that are too large there.
    """
    variances = moments.variances
    exact: list[list[Solution]] = [[] for _ in alphas]
    factors: list[list[Solution]] = [[] for _ in alphas]
    active, order = np.ones(len(variances), bool), settings.order(len(variances))
    for last in reversed(range(len(alphas))):
        labels = moments.components(alphas[last], active)
        alone, groups = split(labels)
        groups = [group for group in groups if active[group[0]]]
        small = [group for group in groups if len(group) <= settings.max_exact]
        giants = [group for group in groups if len(group) > settings.max_exact]
        _check_sizes(moments.engine, small, giants, alphas[last])

        remaining = alphas[: last + 1]
        paths = [[isolated(alone[active[alone]], variances, alpha) for alpha in remaining]]
        active = np.isin(labels, [giant[0] for giant in giants])
        ridge = None if settings.refit is None else settings.refit * alphas[last]
        for giant in giants:
            members = order[labels[order] == giant[0]]
            factors[last] += [
                moments.approximate(members, LocalFit(alphas[last], ridge), settings.seed)
            ]
        if small:
            paths += moments.solve(small, remaining, settings.stopping)
        for index, parts in enumerate(zip(*paths, strict=True)):
            exact[index] += parts
        if not giants:
            break
    return list(map(Fit, alphas, map(joined, exact), map(joined, factors)))


def batches(groups: list[np.ndarray], enough: int) -> list[list[np.ndarray]]:
    """Runs of groups of similar size with just ``enough`` variables each, the largest first."""
    runs: list[list[np.ndarray]] = []
    size = enough
    for group in sorted(groups, key=len):
        if size >= enough:
            runs.append([])
            size = 0
        runs[-1].append(group)
        size += len(group)
    return runs[::-1]


def solver_bytes(groups: list[np.ndarray]) -> int:
    return _SOLVER_BYTES * max(map(len, groups), default=0) ** 2


def _check_sizes(
    engine: Engine, small: list[np.ndarray], giants: list[np.ndarray], alpha: float
) -> None:
    if giants and alpha == 0:
        raise ValueError(
            f"alpha=0 asks for the dense inverse of {len(giants[0]):,} variables, which is more "
            "than max_exact. Give a positive alpha, or raise max_exact."
        )
    if solver_bytes(small) > engine.plan.budget:
        raise MemoryBudgetError(
            f"At alpha={alpha:g} a component has {max(map(len, small)):,} variables. Solving it "
            f"needs {solver_bytes(small) / 1e6:,.1f} MB, but the budget is "
            f"{engine.plan.budget / 1e6:,.1f} MB. Raise memory= or alpha, or lower max_exact to "
            "approximate it."
        )

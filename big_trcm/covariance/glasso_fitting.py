"""A path of graphical lassos: screen, solve the components that allow it, approximate the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from big_trcm.covariance.components import split
from big_trcm.covariance.glasso_solution import (
    Solution,
    Stopping,
    as_operator,
    factor_order,
    isolated,
    joined,
)
from big_trcm.covariance.maxdet import LocalFit
from big_trcm.engine.memory import MemoryBudgetError
from big_trcm.engine.passes import Engine

# The solver holds up to seven float64 matrices of a component's size.
SOLVER_BYTES = 56
_CHECKED_ROWS = 32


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
    """With a ``ridge_share``, an approximation has that share of α as a ridge, and no lasso."""

    stopping: Stopping
    max_exact: int
    seed: int
    ridge_share: float | None = None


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
    variances, stages = moments.variances, moments.engine.stages
    exact: list[list[Solution]] = [[] for _ in alphas]
    factors: list[list[Solution]] = [[] for _ in alphas]
    active, order = np.ones(len(variances), bool), factor_order(len(variances), settings.seed)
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
        ridge = None if settings.ridge_share is None else settings.ridge_share * alphas[last]
        for giant in giants:
            members = order[labels[order] == giant[0]]
            work = partial(
                moments.approximate, members, LocalFit(alphas[last], ridge), settings.seed
            )
            factors[last] += [stages.once("approximating", work, [Solution])]
        if small:
            solve = partial(_solved, moments, small, remaining, settings.stopping)
            paths += stages.once("solving components", solve, [Solution])
        for index, parts in enumerate(zip(*paths, strict=True)):
            exact[index] += parts
        if not giants:
            break
    return list(map(Fit, alphas, map(joined, exact), map(joined, factors)))


def _solved(
    moments: Moments, groups: list[np.ndarray], alphas: Sequence[float], stopping: Stopping
) -> list[list[Solution]]:
    return list(moments.solve(groups, alphas, stopping))


def approximation_residual(moments: Moments, fit: Fit, settings: Settings) -> float:
    """The optimality residual on a few evenly spaced rows of the approximated components."""
    size = len(moments.variances)
    factor = fit.factor.matrix(size)
    members = np.flatnonzero(factor.diagonal())
    chosen = members[:: -(-len(members) // _CHECKED_ROWS)]
    operator = as_operator(fit.exact.matrix(size), factor, factor_order(size, settings.seed))
    units = np.zeros((size, len(chosen)))
    units[chosen, np.arange(len(chosen))] = 1
    gap = operator.matmul(units).T - moments.rows(chosen)
    signs = np.sign(operator.solve(units).T)
    violation = np.where(signs, np.abs(gap - fit.alpha * signs), np.abs(gap) - fit.alpha)
    spread = np.sqrt(moments.variances + fit.alpha)
    return float((violation / spread[chosen, None] / spread).max())


def solver_bytes(groups: list[np.ndarray]) -> int:
    return SOLVER_BYTES * max(map(len, groups), default=0) ** 2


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

"""Preconditioned conjugate gradients, for vectors in memory or in blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar


class ConvergenceWarning(UserWarning):
    """An iteration reached ``max_iter`` before it reached ``rtol``."""


class Vector(Protocol):
    """What the solver needs of a vector. A one-dimensional numpy array qualifies."""

    def __add__(self, other: Any, /) -> Self: ...
    def __mul__(self, factor: float, /) -> Self: ...
    def __matmul__(self, other: Any, /) -> Any: ...


V = TypeVar("V", bound=Vector)


@dataclass(frozen=True, eq=False)
class Solution(Generic[V]):
    """Where the solver stopped. The residual is in the norm that the preconditioner defines."""

    value: V
    converged: bool
    n_iter: int
    relative_residual: float


def conjugate_gradients(
    multiply: Callable[[V], V],
    rhs: V,
    precondition: Callable[[V], V],
    *,
    rtol: float,
    max_iter: int,
) -> Solution[V]:
    """Solve ``multiply(x) = rhs`` for a symmetric positive definite operator, from zero.

    To start from a guess, solve for the correction to it. Convergence is only reported once
    the true residual confirms it, as the updated one drifts in finite precision.
    """
    value, residual = rhs * 0.0, rhs
    direction = precondition(residual)
    energy = initial = float(residual @ direction)
    if initial == 0:
        return Solution(value, True, 0, 0.0)
    target = rtol**2 * initial
    n_iter = 0
    while n_iter < max_iter and energy > target:
        n_iter += 1
        image = multiply(direction)
        step = energy / float(direction @ image)
        value = value + direction * step
        residual = residual + image * -step
        scaled = precondition(residual)
        previous, energy = energy, float(residual @ scaled)
        if energy > target:
            direction = scaled + direction * (energy / previous)
        else:
            residual = rhs + multiply(value) * -1.0
            direction = precondition(residual)
            energy = float(residual @ direction)
    return Solution(value, energy <= target, n_iter, (energy / initial) ** 0.5)

"""Preconditioned conjugate gradients, for vectors in memory or in blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

# A rough product is checked after this fall in the residual or these steps, and may drift so far.
_REFRESH_FALL, _REFRESH_STEPS, _DRIFT = 1e-4, 32, 0.01


class Vector(Protocol):
    """What the solver needs of a vector. A one-dimensional numpy array qualifies."""

    def __add__(self, other: Any, /) -> Self: ...
    def __mul__(self, factor: float, /) -> Self: ...
    def __matmul__(self, other: Any, /) -> Any: ...


T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V", bound=Vector)


@dataclass(frozen=True, eq=False)
class Solution(Generic[T]):
    """Where the solver stopped. The residual is in the norm that the preconditioner defines."""

    value: T
    converged: bool
    n_iter: int
    relative_residual: float

    def with_value(self, value: U) -> "Solution[U]":
        return Solution(value, self.converged, self.n_iter, self.relative_residual)

    @staticmethod
    def joined(solutions: Sequence["Solution[T]"]) -> "Solution[list[T]]":
        """The values of independent systems, reported as the worst of them."""
        return Solution(
            [each.value for each in solutions],
            all(each.converged for each in solutions),
            max(each.n_iter for each in solutions),
            max(each.relative_residual for each in solutions),
        )


@dataclass(frozen=True, eq=False)
class Iterate(Generic[T]):
    """All that the solver needs to go on after ``n_iter`` steps."""

    #: The value, its residual, and the next direction.
    vectors: tuple[T, ...]
    #: The residual's energy now, at the start, and when the true one was last taken.
    energies: tuple[float, float, float]
    n_iter: int


def conjugate_gradients(
    multiply: Callable[[V], V],
    rhs: V,
    precondition: Callable[[V], V],
    *,
    rtol: float,
    max_iter: int,
    rough: Callable[[V], V] | None = None,
    resume: Iterate[V] | None = None,
    report: Callable[[Iterate[V]], None] | None = None,
) -> Solution[V]:
    """Solve ``multiply(x) = rhs`` for a symmetric positive definite operator, from zero.

    To start from a guess, solve for the correction to it. Convergence is only reported once
    the true residual confirms it, as the updated one drifts in finite precision. The solver
    gives up early if rounding keeps the true residual from falling.

    ``rough`` is a cheaper ``multiply``, as in a lower precision. It takes the steps, with the true
    residual put back now and then, for as long as the two residuals agree.

    ``report`` is given each iterate, and a solve can ``resume`` from any of them.
    """
    if resume is None:
        value, residual, direction, n_iter = rhs * 0.0, rhs, precondition(rhs), 0
        energy = initial = confirmed = float(residual @ direction)
    else:
        (value, residual, direction), n_iter = resume.vectors, resume.n_iter
        energy, initial, confirmed = resume.energies
    if initial == 0:
        return Solution(rhs, True, 0, 0.0)
    target, refreshed = rtol**2 * initial, energy
    while n_iter < max_iter and energy > target:
        n_iter += 1
        image = (rough or multiply)(direction)
        step = energy / float(direction @ image)
        value = value + direction * step
        residual = residual + image * -step
        scaled = precondition(residual)
        previous, energy = energy, float(residual @ scaled)
        due = energy < _REFRESH_FALL**2 * refreshed or n_iter % _REFRESH_STEPS == 0 or step < 0
        if rough and due and energy > target:
            updated, residual = energy, rhs + multiply(value) * -1.0
            scaled = precondition(residual)
            energy = refreshed = float(residual @ scaled)
            if step < 0 or abs(energy / updated - 1) > _DRIFT:
                rough, previous = None, math.inf
        if energy > target:
            direction = scaled + direction * (energy / previous)
        else:
            rough, residual = None, rhs + multiply(value) * -1.0
            direction = precondition(residual)
            energy = float(residual @ direction)
            if energy > confirmed / 2:
                break
            confirmed = energy
        if report:
            report(Iterate((value, residual, direction), (energy, initial, confirmed), n_iter))
    return Solution(value, energy <= target, n_iter, (energy / initial) ** 0.5)

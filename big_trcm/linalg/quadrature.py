"""Estimating a log-determinant from products alone, by Lanczos quadrature.

For a matrix M with a unit diagonal and a probe z of random signs, zᵀ log(M) z has the mean log|M|.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from big_trcm.linalg.conjugate_gradients import Solution, V


@dataclass(frozen=True)
class Estimate:
    """A number, and its standard error, which is zero if it is exact."""

    value: float
    standard_error: float = 0.0


def probe_logarithm(
    multiply: Callable[[V], V],
    probe: V,
    precondition: Callable[[V], V],
    *,
    rtol: float,
    max_iter: int,
) -> Solution[np.ndarray]:
    """zᵀ log(M) z and zᵀ(M − I)z, which both add up over independent systems.

    M is the operator scaled to a unit diagonal. ``precondition`` divides by the operator's
    diagonal D, and ``probe`` is √D z. The recurrence is that of conjugate gradients, and stops at
    a residual of ``rtol``; the error of the quadrature is of the order of its square.
    """
    residual, direction = probe, precondition(probe)
    energy = initial = float(residual @ direction)
    if initial == 0:
        return Solution(np.zeros(2), True, 0, 0.0)
    pivots: list[float] = []
    ratios: list[float] = []
    while len(pivots) < max_iter and energy > rtol**2 * initial:
        image = multiply(direction)
        pivots.append(float(direction @ image) / energy)
        residual = residual + image * (-1 / pivots[-1])
        scaled = precondition(residual)
        previous, energy = energy, float(residual @ scaled)
        ratios.append(energy / previous)
        direction = scaled + direction * ratios[-1]
    pivot, ratio = np.array(pivots), np.array(ratios[:-1])
    diagonal = pivot + np.append(0, ratio * pivot[:-1])
    nodes, vectors = scipy.linalg.eigh_tridiagonal(diagonal, np.sqrt(ratio) * pivot[:-1])
    logarithm = vectors[0] ** 2 @ np.log(np.maximum(nodes, np.finfo(float).eps))
    value = initial * np.array([logarithm, diagonal[0] - 1])
    return Solution(value, energy <= rtol**2 * initial, len(pivots), (energy / initial) ** 0.5)


def combine_probes(probes: np.ndarray) -> Estimate:
    """log|M| from at least three rows of `probe_logarithm`.

    The second column has mean zero and follows the first closely, so subtracting a multiple of it
    removes most of the noise. Each probe's multiple is fitted to the others, which adds no bias.
    """
    values, controls = probes.T
    if not np.ptp(values):
        return Estimate(float(values[0]))
    corrected = np.empty(len(probes))
    for left_out in range(len(probes)):
        others = np.delete(probes, left_out, axis=0)
        y, x = (others - others.mean(axis=0)).T
        slope = np.clip(x @ y / (x @ x), 0, 2) if x.any() else 0
        corrected[left_out] = values[left_out] - slope * controls[left_out]
    return Estimate(float(corrected.mean()), float(corrected.std(ddof=1) / len(probes) ** 0.5))

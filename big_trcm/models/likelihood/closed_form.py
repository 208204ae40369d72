"""Covariances under squared penalties, which are functions of the singular values."""

import numpy as np

from big_trcm.covariance.l2 import evenly_completed
from big_trcm.linalg.operators import LowRankPlusDiagonal
from big_trcm.models.likelihood.spectrum import Spectrum


def closed_form(
    spectrum: Spectrum, penalty: float
) -> tuple[LowRankPlusDiagonal, LowRankPlusDiagonal]:
    """The row and column covariances that maximize the likelihood less ρ(‖Σ⁻¹‖² + ‖Δ⁻¹‖²).

    The precisions' eigenvalues a and b solve ``p = d²ab + 4ρa²`` and ``n = d²ab + 4ρb²``. This
    form of the root subtracts nothing, so it holds down to d = 0.
    """
    n, p = len(spectrum.u), len(spectrum.v)
    squares, s, excess = spectrum.levels, 4 * penalty, abs(n - p)
    g = 2 * n * p * s / ((n + p) * squares + np.hypot(excess * squares, 2 * s * np.sqrt(n * p)))
    shared = 2 * g**2 / (excess + np.hypot(excess, 2 * g))
    rows, columns = (np.sqrt(s / (shared + max(extra, 0))) for extra in (p - n, n - p))
    return (
        with_floor(spectrum.u, rows, spectrum.n_discarded),
        with_floor(spectrum.v, columns, spectrum.n_discarded),
    )


def with_floor(vectors: np.ndarray, variances: np.ndarray, n_discarded: int) -> LowRankPlusDiagonal:
    """From the variance at each of a spectrum's levels.

    Outside the vectors, the discarded directions are unknown, so their variance is spread evenly.
    Counting them as empty would give them the highest precision of all.
    """
    discarded, empty = variances[-2:]
    return evenly_completed(vectors, variances[:-2], empty, (discarded - empty) * n_discarded)

"""The half-step of the flip-flop: the best covariance of a given structure for one axis."""

from dataclasses import dataclass

import numpy as np

from big_trcm.covariance.autoregressive import (
    autoregressive_covariance,
    lag_moments,
    lag_moments_of,
)
from big_trcm.covariance.factor import factor_from_covariance, factor_from_data
from big_trcm.covariance.l1 import l1_from_blocks, l1_from_moments
from big_trcm.covariance.l2 import l2_from_moments, lifted_variances
from big_trcm.engine.blocks import take_rows
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity, LowRankPlusDiagonal
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision
from big_trcm.models.factors import shrunk_variances
from big_trcm.models.likelihood.closed_form import with_floor
from big_trcm.models.likelihood.lines import Lines
from big_trcm.models.likelihood.spectrum import Spectrum

#: An axis up to this long is estimated from its dense sample covariance.
LONGEST_DENSE = 2048
#: The power of the entries of the precision in each penalty.
POWERS = {"l1": 1, "l2": 2}

_LONGEST_LAG = 24
_LEAST_RELATIVE_VARIANCE = 1e-14


@dataclass(frozen=True, eq=False)
class Structure:
    """``name`` is "identity", "spherical", "diagonal", "full", "l1", "l2", "autoregressive" or
    "factor". A ``rank`` or an ``order`` of None is chosen from the data."""

    name: str
    penalty: float = 0.0
    rank: int | None = None
    order: int | None = None
    runs: np.ndarray | None = None
    #: Whether a diagonal is pulled towards its typical entry, in place of the plain maximum.
    shrunk: bool = False
    #: Whether the lines of a matrix get a mean each. Those of an identity never do.
    has_means: bool = True

    def estimate(self, lines: Lines, previous: Covariance, rtol: float, seed: int) -> "Estimate":
        size, n_samples = lines.size, lines.n_samples
        match self.name:
            case "identity":
                return Estimate(Identity(size))
            case "spherical":
                return Estimate(Diagonal(np.full(size, lines.variances().mean())))
            case "diagonal" if self.shrunk:
                counts = np.full(size, n_samples)
                return Estimate(Diagonal(shrunk_variances(counts * lines.variances(), counts)))
            case "diagonal":
                variances = lines.variances()
                least = _LEAST_RELATIVE_VARIANCE * variances.mean()
                return Estimate(Diagonal(np.maximum(variances, least)))
            case "full":
                return Estimate(Dense(lines.moments()))
            case "autoregressive":
                return Estimate(self._autoregressive(lines))
            case "factor":
                return Estimate(self._factor(lines, previous))
            case "l2" if lines.correction is not None or not self.is_spectral(size, n_samples):
                return Estimate(l2_from_moments(lines.moments(), n_samples, self.penalty))
            case "l2":
                spectrum = Spectrum.of(lines.engine, lines.by_line(), self.rank, seed)
                levels = (spectrum.levels + lines.spread) / n_samples
                variances = lifted_variances(levels, n_samples, self.penalty)
                factor = with_floor(spectrum.u, variances, spectrum.n_discarded)
                return Estimate(factor, approximate=bool(spectrum.n_discarded or lines.spread))
        return self._l1(lines, previous, rtol / 10, seed)

    def is_spectral(self, size: int, n_samples: int) -> bool:
        """Whether, but for a dense correction, the estimate comes from the samples' SVD."""
        return self.name == "l2" and size > min(n_samples, LONGEST_DENSE)

    def cost(self, factor: Covariance) -> float:
        """What the penalty takes from the log likelihood."""
        if self.name not in POWERS:
            return 0.0
        match factor:
            case LowRankPlusDiagonal():
                inverse, shared = 1 / factor.noise, factor.precision_loadings
                inner = shared.T @ shared
                total = inverse @ (inverse - 2 * np.vecdot(shared, shared)) + np.vdot(inner, inner)
            case SparsePrecision() | InverseCholesky():
                total = np.abs(factor.precision.data).sum()
            case Dense():
                total = np.vdot(factor.precision, factor.precision)
            case _:
                total = (factor.precision_diagonal() ** POWERS[self.name]).sum()
        return self.penalty * float(total)

    def _l1(self, lines: Lines, previous: Covariance, rtol: float, seed: int) -> "Estimate":
        alpha = 2 * self.penalty / lines.n_samples
        if lines.size <= LONGEST_DENSE:
            moments = lines.moments()
            try:
                return Estimate(l1_from_moments(moments, alpha, previous, rtol=rtol))
            except ValueError as error:
                raise ValueError(
                    f"The penalty is too small to keep an 'l1' covariance of {lines.size:,} lines "
                    "invertible, as their sample covariance is singular. Raise it."
                ) from error
        # The columns of a matrix are read where they lie, which saves transposing it.
        across = lines.axis == 1 and len(lines.factors) == 2
        blocks = lines.blocks if across else lines.by_line()
        factor, thresholded = l1_from_blocks(
            lines.engine, blocks, alpha, transpose=across, seed=seed, rtol=rtol
        )
        return Estimate(factor, approximate=thresholded, final=thresholded)

    def _autoregressive(self, lines: Lines) -> Covariance:
        longest = self.order or _LONGEST_LAG
        if lines.correction is None:
            lags = lines.sum(lag_moments, longest, self.runs)
        else:
            lags = lag_moments_of(lines.moments(), lines.n_samples, longest, self.runs)
        return autoregressive_covariance(lags, self.order)

    def _factor(self, lines: Lines, previous: Covariance) -> Covariance:
        start = previous if isinstance(previous, LowRankPlusDiagonal) else None
        if lines.size <= LONGEST_DENSE:
            return factor_from_covariance(lines.moments(), lines.n_samples, self.rank, start)
        lines.engine.plan.concurrency(24 * lines.size * lines.n_samples, "a long factor structure")
        samples = take_rows(lines.engine, lines.by_line(), np.arange(lines.size))
        return factor_from_data(samples, self.rank, start)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A factor, and whether it only approximates the best one of its structure."""

    factor: Covariance
    approximate: bool = False
    #: Whether further sweeps over the same data would bring it no nearer to a maximum.
    final: bool = False

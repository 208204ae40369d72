"""From the flip-flop's axes and units back to the user's."""

from dataclasses import dataclass

import numpy as np

from big_trcm.data.inputs import Labelled
from big_trcm.linalg.operators import (
    Covariance,
    Dense,
    Diagonal,
    Identity,
    LowRankPlusDiagonal,
    times,
)
from big_trcm.models.array_normal.means import mapped, with_unseen_cells
from big_trcm.models.array_normal.model import ArrayPosterior
from big_trcm.models.array_normal.preparing import Prepared
from big_trcm.models.array_normal.request import Request
from big_trcm.models.likelihood.flipflop import Parameters
from big_trcm.models.likelihood.means import Terms
from big_trcm.models.likelihood.posterior import Posterior, average_variance, entries
from big_trcm.models.likelihood.structures import LONGEST_DENSE

_LINES_SAMPLED = 64


@dataclass(frozen=True, eq=False)
class Reporter:
    request: Request
    prepared: Prepared

    @property
    def back(self) -> np.ndarray:
        """Where each axis of the data is in the problem."""
        return np.argsort(self.request.order)

    def covariances(self, found: Parameters) -> tuple[tuple[Covariance, ...], float]:
        """Factors whose diagonals average 1, and the variance that goes with them."""
        covariances, variance = [], self.prepared.problem.unit**2
        for name, at in zip(self.request.names, self.back, strict=True):
            factor = found.factors[at]
            level = _level(factor)
            covariances.append(
                Identity(factor.size) if name == "identity" else times(factor, 1 / level)
            )
            variance *= level
        return tuple(covariances), float(variance)

    def mean(self, found: Parameters) -> Terms:
        return self._terms(self._predicted(found))

    def posterior(self, found: Posterior, x: Labelled) -> ArrayPosterior:
        unit, unseen, draws = self.prepared.problem.unit, self.prepared.unseen, found.draws
        hidden = 0 if unseen is None else np.where(unseen, np.nan, 0)
        means = [self._terms((draw.mean[0] + hidden, *draw.mean[1:])) for draw in draws]
        covariances = []
        for name, size, at in zip(self.request.names, x.shape, self.back, strict=True):
            drawn = np.array([entries(draw.factors[at]) for draw in draws])
            covariances.append(np.ones((len(draws), size)) if name == "identity" else drawn)
        filled = std = None
        if len(found.gaps):
            # Under its flat prior the mean of an unseen cell drifts, and the fills with it.
            shift = self._predicted(found.parameters)[0] - found.parameters.mean[0]
            fills = (self._scattered(found.gaps, found.fills) + shift).transpose(self.back)
            spread = (self._scattered(found.gaps, found.std) + hidden).transpose(self.back)
            values = np.asarray(x.values, x.dtype)
            fills = (self.prepared.problem.origin + unit * fills).astype(x.dtype)
            filled = x.wrap(np.where(np.isnan(values), fills, values))
            std = x.wrap((unit * spread).astype(x.dtype))
        return ArrayPosterior(
            np.array([unit**2 * draw.variance for draw in draws]),
            tuple(covariances),
            tuple(map(np.array, zip(*means, strict=True))),
            filled,
            std,
            found.r_hat,
            found.effective_draws,
        )

    def _scattered(self, gaps: np.ndarray, values: np.ndarray) -> np.ndarray:
        cells = np.zeros(self.prepared.problem.shape)
        cells.ravel()[gaps] = values
        return cells

    def _predicted(self, found: Parameters) -> Terms:
        if (unseen := self.prepared.unseen) is None:
            return found.mean
        axis = self.request.order.index(self.request.replicates)
        return (with_unseen_cells(found.mean[0], unseen, found.factors, axis),)

    def _terms(self, mean: Terms) -> Terms:
        problem, request = self.prepared.problem, self.request
        first, *others = (problem.unit * term.transpose(self.back) for term in mean)
        first += problem.origin
        if request.design and request.replicates is not None and request.covariates is not None:
            first = mapped(request.design.solver, first, request.replicates)
        return (first, *others)


def _level(factor: Covariance) -> float:
    """The average of the diagonal; of a long sparse precision, over some lines only."""
    if isinstance(factor, Dense | Diagonal | Identity):
        return average_variance(factor)
    if isinstance(factor, LowRankPlusDiagonal):
        return float(np.mean(factor.noise + np.vecdot(factor.loadings, factor.loadings)))
    count = factor.size if factor.size <= LONGEST_DENSE else _LINES_SAMPLED
    lines = np.arange(count) * factor.size // count
    probes = (np.arange(factor.size)[:, None] == lines).astype(float)
    return float(np.vdot(probes, factor.matmul(probes)) / count)

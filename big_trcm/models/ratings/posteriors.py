"""What is kept of the posteriors of one side's lines, and the predictions that follow."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from big_trcm.models.ratings.priors import Totals

_BLOCK = 2**15


@dataclass(frozen=True, eq=False)
class Posteriors:
    """Line ``i`` has ``(bias, loadings) ~ N(means[i], spreads[i] * covariance)``.

    One number stands for each covariance, and is exact against an average partner. The noise
    variance of a rating is the product of its two lines' ``noise``. If the last line is a
    newcomer, ``population`` is its covariance, which has another shape than the others'.
    """

    means: np.ndarray
    spreads: np.ndarray
    noise: np.ndarray
    covariance: np.ndarray
    population: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        means: np.ndarray,
        spreads: np.ndarray,
        noise: np.ndarray,
        totals: Totals,
        partner: np.ndarray,
    ) -> "Posteriors":
        """``spreads`` are the inner products of the true covariances with ``partner``."""
        shape = totals.covariances / np.vdot(totals.covariances, partner)
        return cls(means, spreads, noise, shape.astype(np.float32))

    def __getitem__(self, lines: Any) -> "Posteriors":
        return Posteriors(
            self.means[lines], self.spreads[lines], self.noise[lines], self.covariance
        )

    def with_newcomer(self, counts: np.ndarray) -> "Posteriors":
        """Append a line of which nothing is known. It resembles those with the fewest ratings."""
        shares = ((1 / counts) / (1 / counts).sum()).astype(np.float32)
        mean, spread = shares @ self.means, shares @ self.spreads
        return Posteriors(
            np.vstack([self.means, mean]),
            np.append(self.spreads, spread),
            np.append(self.noise, shares @ self.noise),
            self.covariance,
            scatter(self.means, mean, shares) + spread * self.covariance,
        )

    def newcomers(self, n: int) -> "Posteriors":
        assert self.population is not None
        return replace(self[np.full(n, -1)], spreads=np.ones(n), covariance=self.population)


def scatter(means: np.ndarray, center: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The weighted sum of outer products about ``center``, without a copy of ``means``."""
    total = np.zeros((len(center), len(center)))
    for start in range(0, len(means), _BLOCK):
        deviations = means[start : start + _BLOCK] - center
        total += (deviations.T * shares[start : start + _BLOCK]) @ deviations
    return total


def as_partner(means: np.ndarray) -> np.ndarray:
    """``(1, loadings)``, by which a line's ``(bias, loadings)`` is multiplied."""
    design = means.copy()
    design[..., 0] = 1
    return design


def expected(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The mean rating of each pair of lines, in standard units."""
    return first[:, 0] + second[:, 0] + np.einsum("ik,ik->i", first[:, 1:], second[:, 1:])


def variance(first: Posteriors, second: Posteriors) -> np.ndarray:
    """The variance of each pair's rating: its noise, and what is not known of the two lines."""
    both = np.vdot(first.covariance[1:, 1:], second.covariance[1:, 1:])
    total = first.noise * second.noise + both * first.spreads * second.spreads
    for own, other in [(first, second), (second, first)]:
        design = as_partner(other.means)
        total += own.spreads * np.einsum("ik,ik->i", design @ own.covariance, design)
    return total

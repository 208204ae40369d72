"""Each row's noise level at the frequencies of the contrast.

Its energy in a narrow band is unbiased but noisy. The rest of its spectrum is precise, but says
only so much about that band. How much is learned across rows, and the two are pooled accordingly.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import scipy.optimize
from scipy.special import polygamma

from big_trcm.inference.variances import VariancePrior

_MOST_OCTAVES = 5
_FEWEST_SUMS = 8
_STRIP_ROWS = 64  # so that the temporaries stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Spectrum:
    """A row has coordinates along the design's terms and then along the band.

    ``coordinates @ patterns`` is the part of the row that they account for. ``weights`` turn the
    squares of those along the band into an energy, which ``slopes`` predict from the remainder.
    """

    patterns: np.ndarray
    weights: np.ndarray
    band_df: float
    slopes: np.ndarray | None = None
    prior: VariancePrior = field(default_factory=VariancePrior)

    @classmethod
    def of(cls, patterns: np.ndarray, weights: np.ndarray) -> "Spectrum":
        return cls(patterns, weights, _equivalent_df(weights))

    @property
    def df(self) -> float:
        return self.band_df + self.prior.df

    def learned(self, rows: np.ndarray, coordinates: np.ndarray, most_df: float) -> "Spectrum":
        """With the prediction fitted to these rows, and trusted with at most ``most_df``."""
        totals, shapes = self._remainder(rows, coordinates)
        ratios = np.log(self._band(coordinates) / totals)
        inverse = np.linalg.pinv(shapes, 1e-9)
        slopes = inverse @ ratios
        # Each row is judged by the fit to the others.
        misses = (ratios - shapes @ slopes) / (1 - np.vecdot(shapes, inverse.T)).clip(0.01)
        prior = VariancePrior.of(np.exp(misses), np.full(len(rows), self.band_df))
        return replace(self, slopes=slopes, prior=replace(prior, df=min(prior.df, most_df)))

    def energy(self, rows: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """What the rows' whitened residuals would hold if all frequencies were like the band."""
        band = self._band(coordinates)
        if self.slopes is None:
            return band
        totals, shapes = self._remainder(rows, coordinates)
        expected = totals * np.exp(shapes @ self.slopes)
        pooled = self.prior.moderate(band / expected, np.full(len(band), self.band_df))
        return expected * pooled

    def _band(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates[:, -len(self.weights) :] ** 2 @ self.weights + 1e-200

    def _remainder(self, rows: np.ndarray, coordinates: np.ndarray) -> tuple[np.ndarray, ...]:
        """Its energy; and a constant with the log share of that in each octave of Haar wavelets.

        It leaves out the band, so that its errors are independent of the band's.
        """
        strips = (slice(top, top + _STRIP_ROWS) for top in range(0, len(rows), _STRIP_ROWS))
        energies = np.vstack([_octaves(rows[at], coordinates[at] @ self.patterns) for at in strips])
        totals = energies.sum(axis=1) + 1e-200
        shares = np.log(energies / totals[:, None] + 1e-12)
        return totals, np.column_stack([np.ones(len(rows)), shares])


def _octaves(rows: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """The energy of the difference in each octave, from the highest, and then in all below."""
    sums = np.subtract(rows, fitted, out=fitted)
    below = [np.vecdot(sums, sums)]
    while len(below) <= _MOST_OCTAVES and sums.shape[1] >= 2 * _FEWEST_SUMS:
        sums = sums[:, :-1:2] + sums[:, 1::2]
        below.append(np.vecdot(sums, sums) / 2 ** len(below))
    return -np.diff(np.column_stack(below), append=0).clip(max=0)


def _equivalent_df(weights: np.ndarray) -> float:
    """Those of the chi-squared whose logarithm varies as much as that of this weighted sum."""
    # The sum's Laplace transform at eᵘ is the chance that log(exponential / sum) exceeds u.
    edges = np.linspace(-30, 60, 1801)
    beyond = np.exp(-np.log1p(2 * np.outer(np.exp(edges), weights / weights.sum())).sum(axis=1) / 2)
    centers, masses = (edges[1:] + edges[:-1]) / 2, -np.diff(beyond)
    variance = masses @ (centers - masses @ centers) ** 2 - np.pi**2 / 6 - 0.05**2 / 12
    return 2 * scipy.optimize.brentq(lambda half: polygamma(1, half) - variance, 0.25, 1e4)

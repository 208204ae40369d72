"""A fitted model of ratings, addressed by position. It needs neither the data nor a cluster."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from big_trcm.linalg.operators import LowRankPlusDiagonal
from big_trcm.models.ratings.calibration import Calibration
from big_trcm.models.ratings.history import History
from big_trcm.models.ratings.kernels import PSEUDO_COUNT
from big_trcm.models.ratings.posteriors import Posteriors, as_partner, expected, scatter, variance
from big_trcm.models.ratings.tiles import Units

_BLOCK = 2**15


@dataclass(frozen=True, eq=False)
class RowPrior:
    """What is expected of a new row, given only which ``n`` columns it has rated.

    Its mean is ``(1, log n) @ weights + hints[columns].sum(axis=0) / √n``.
    """

    weights: np.ndarray
    hints: np.ndarray
    covariance: np.ndarray
    noise: float


@dataclass(frozen=True, eq=False)
class Predictor:
    """``rows`` and ``columns`` hold the lines that have ratings, and last a newcomer.

    Methods take positions among all the labels, in which -1 is an unknown one.
    """

    rows: Posteriors
    columns: Posteriors
    row_counts: np.ndarray
    column_counts: np.ndarray
    units: Units
    calibration: Calibration
    row_prior: RowPrior
    history: History

    @property
    def rank(self) -> int:
        return self.rows.means.shape[1] - 1

    @cached_property
    def row_lines(self) -> np.ndarray:
        return _lines(self.row_counts)

    @cached_property
    def column_lines(self) -> np.ndarray:
        return _lines(self.column_counts)

    def predict(self, rows: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
        rows, columns = self.row_lines[rows], self.column_lines[columns]
        prediction, std = np.empty((2, len(rows)))
        kinds = 2 * (rows < 0) + (columns < 0)
        for kind in range(4):
            pairs = np.flatnonzero(kinds == kind)
            for start in range(0, len(pairs), _BLOCK):
                at = pairs[start : start + _BLOCK]
                prediction[at], std[at] = self._rate(
                    self.rows.newcomers(len(at)) if kind & 2 else self.rows[rows[at]],
                    self.columns.newcomers(len(at)) if kind & 1 else self.columns[columns[at]],
                )
        return {"prediction": prediction, "std": std, "known": kinds == 0}

    def known_row(self, row: int) -> tuple[Posteriors, np.ndarray]:
        """A row's posterior, and the columns that it has rated."""
        line = self.row_lines[row]
        if line < 0:
            return self.rows.newcomers(1), np.empty(0, int)
        return self.rows[[line]], self.history.columns_of(row, self.row_counts, self.column_counts)

    def new_row(self, columns: np.ndarray, values: np.ndarray) -> Posteriors:
        """The posterior of a row that gave these ratings: its E step, with all else fixed."""
        lines, prior = self.column_lines[columns], self.row_prior
        lines, values, n = lines[lines >= 0], values[lines >= 0], np.count_nonzero(lines >= 0)
        if not n:
            return self.rows.newcomers(1)
        # The effect of the count is not carried beyond the counts that it was learned from.
        size = np.clip(n, *self._row_count_range)
        mean = [1, np.log(size)] @ prior.weights + prior.hints[lines].sum(axis=0) / np.sqrt(n)
        partners = self.columns[lines]
        # As in the fit, a residual is −ξ·(1, bias, loadings), with ξ = (bias − y, 1, loadings).
        means = partners.means.astype(float)
        design = np.column_stack([means[:, 0] - self.units.standardized(values), as_partner(means)])
        gram = (design.T / partners.noise) @ design
        unsure = np.delete(np.arange(len(gram)), 1)
        gram[np.ix_(unsure, unsure)] += (
            partners.spreads / partners.noise
        ).sum() * partners.covariance
        precision, noise = np.linalg.inv(prior.covariance), prior.noise
        for _ in range(3):
            covariance = np.linalg.inv(precision + gram[1:, 1:] / noise)
            vector = np.append(1, covariance @ (precision @ mean - gram[0, 1:] / noise))
            misfit = vector @ gram @ vector + np.vdot(covariance, gram[1:, 1:])
            noise = (PSEUDO_COUNT * prior.noise + misfit) / (PSEUDO_COUNT + n)
        return Posteriors(vector[None, 1:], np.ones(1), np.array([noise]), covariance)

    def best_columns(
        self, row: Posteriors, rated: np.ndarray, k: int
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The ``k`` columns that a row should rate highest, of those that others have rated."""
        scores = self.columns.means @ as_partner(row.means[0]).astype(np.float32)
        scores[self.column_lines[rated]] = scores[-1] = -np.inf
        lines = largest(scores, k)
        prediction, std = self._rate(row[np.zeros_like(lines)], self.columns[lines])
        return self._column_positions[lines], {"prediction": prediction, "std": std}

    def margins(self) -> tuple[np.ndarray, np.ndarray, LowRankPlusDiagonal, LowRankPlusDiagonal]:
        """The means and covariances of the rows and of the columns, as a TRCM has them.

        A row's mean is its rating of a newcomer. Its covariance with another row is that of their
        ratings, less the biases, over the columns.
        """
        scale = self.units.scale or 1.0
        sides = [(self.rows, self.columns), (self.columns, self.rows)]
        means, covariances = [], []
        for (own, other), lines in zip(sides, (self.row_lines, self.column_lines), strict=True):
            level = own.means @ as_partner(other.means[-1]) + other.means[-1, 0]
            mean = self.units.scale * level.astype(float)
            means.append(np.where(lines[:-1] >= 0, mean[lines[:-1]], np.nan))
            covariances.append(_covariance(own, other, lines[:-1]))
        # The product of the two covariances must hold the variance of a rating once.
        rows, columns = covariances
        typical = np.einsum("ik,ik->", columns.loadings, columns.loadings, dtype=float)
        typical = (typical + columns.noise.sum()) / columns.size
        rows = rows.scaled(np.full(rows.size, scale / np.sqrt(typical)))
        return means[0] + self.units.offset, means[1] - mean[-1], rows, columns

    @cached_property
    def _column_positions(self) -> np.ndarray:
        return np.flatnonzero(self.column_counts)

    @cached_property
    def _row_count_range(self) -> tuple[int, int]:
        return self.row_counts[self.row_counts > 0].min(), self.row_counts.max()

    def _rate(self, rows: Posteriors, columns: Posteriors) -> tuple[np.ndarray, np.ndarray]:
        raw, units = expected(rows.means, columns.means), self.units
        prediction = units.offset + units.scale * self.calibration.mean(raw)
        std = units.scale * np.sqrt(self.calibration.variance(raw, variance(rows, columns)))
        return prediction.clip(units.lowest, units.highest), std


#: The classes that a saved predictor is made of.
PREDICTOR_TYPES = (Calibration, History, Posteriors, Predictor, RowPrior, Units)


def largest(scores: np.ndarray, k: int) -> np.ndarray:
    """The positions of the ``k`` largest scores, best first. A score of -inf is never chosen."""
    k = min(k, len(scores))
    top = np.sort(np.argpartition(scores, -k)[-k:])
    top = top[np.argsort(-scores[top], kind="stable")]
    return top[scores[top] > -np.inf]


def _lines(counts: np.ndarray) -> np.ndarray:
    """The line of each position and then of -1. Without ratings it is -1, the newcomer."""
    return np.append(np.where(counts > 0, np.cumsum(counts > 0) - 1, -1), -1)


def _covariance(own: Posteriors, other: Posteriors, lines: np.ndarray) -> LowRankPlusDiagonal:
    partners = other.means[:-1]
    shares = np.full(len(partners), 1 / len(partners), np.float32)
    tastes = scatter(partners, shares @ partners, shares) + other.spreads.mean() * other.covariance
    values, vectors = np.linalg.eigh(tastes[1:, 1:])
    root = (vectors * np.sqrt(values.clip(0))).astype(np.float32)
    loadings = own.means[:, 1:] @ root
    loadings -= loadings[:-1].mean(axis=0, dtype=float).astype(np.float32)
    loadings[-1] = 0
    unknown = np.vdot(own.covariance[1:, 1:], tastes[1:, 1:]) * own.spreads
    noise = own.noise * other.noise.mean() + unknown
    return LowRankPlusDiagonal(loadings[lines], noise[lines].astype(float))

"""The scores of a piece of the data at many points of a path, as (points, predictors)."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from big_trcm.regression.columns import Columns, Convention, inverse_root

# Sums of squares between these are far from overflow and underflow in float32.
_SMALL, _LARGE = 1e-16, 1e30


@dataclass(frozen=True, eq=False)
class Probe:
    """What one path asks of a pass. Weights are (points, samples)."""

    samples: np.ndarray | slice
    convention: Convention
    gamma: np.ndarray
    score: np.ndarray
    information: np.ndarray
    #: The typical size of a useless predictor's score at each point, up to a constant.
    spread: np.ndarray
    #: The excess over γ that counts, for a predictor whose gain is 1.
    tolerance: float
    #: Predictors that the follower has watched, and so vouches for.
    watched: np.ndarray
    n_wanted: int


def dense_scores(piece: np.ndarray, probe: Probe) -> tuple[np.ndarray, ...]:
    """The scores, and for each predictor its gain and whether its values are finite."""
    columns = Columns.of(piece, probe.convention)
    scores = probe.score @ columns.unit.T
    scores *= columns.factors(probe.information)
    return scores, columns.gain, np.isfinite(columns.mean)


def sparse_scores(piece: Any, probe: Probe) -> tuple[np.ndarray, ...]:
    """The same with the centering multiplied out, so that the cost follows the stored entries."""
    convention, n = probe.convention, piece.shape[1]
    size = abs(piece).max(axis=1).toarray().ravel()
    piece = piece.copy()
    piece.data /= np.repeat(np.where(size > 0, size, 1), np.diff(piece.indptr))
    squares, mean = piece.power(2), piece.sum(axis=1) / n
    varying = squares.sum(axis=1) - n * mean**2
    scores = (piece @ probe.score.T).T - np.outer(probe.score.sum(axis=1), mean)
    scores *= varying > 1e-12
    if not convention.scale:
        return scores * size, size * np.sqrt(np.abs(varying)), np.isfinite(size)
    information = (squares @ probe.information.T).T
    if convention.center:
        totals = probe.information.sum(axis=1, keepdims=True)
        information += mean * (mean * totals - 2 * (piece @ probe.information.T).T)
    return scores * inverse_root(information), np.ones(len(size)), np.isfinite(size)


@dataclass(frozen=True, eq=False)
class Sieve:
    """A probe in float32, which clears nearly all predictors in a third of the time.

    It allows for its own rounding. Those that it cannot clear must be scored in full.
    """

    convention: Convention
    score: np.ndarray
    information: np.ndarray
    limit: np.ndarray
    rounding: float

    @classmethod
    def of(cls, probe: Probe) -> Self:
        # Scores come out in spreads, from weights near 1.
        level = probe.information.mean(axis=1, keepdims=True)
        score = probe.score / (probe.spread[:, None] * np.sqrt(level))
        score, information = (
            np.where(np.abs(each) < 1e-18, 0, each).astype(np.float32)  # Subnormals are slow.
            for each in (score, probe.information / level)
        )
        rounding = 8 * float(np.sqrt(score.shape[1]) * np.finfo(np.float32).eps)
        limit = (probe.gamma / probe.spread / (1 + 10 * rounding)).astype(np.float32)
        return cls(probe.convention, score, information, limit[:, None], rounding)

    def sift(self, piece: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each predictor's largest score in spreads, and whether all are surely below γ."""
        n = piece.shape[1]
        centered = np.empty_like(piece, np.float32)
        np.subtract(piece, piece[:, :1].copy(), out=centered)  # The offset goes before rounding.
        centered -= (centered @ np.full(n, 1 / n, np.float32))[:, None]
        scores = np.abs(self.score @ centered.T)
        energy = np.einsum("ij,ij->i", centered, centered)
        scores += self.rounding * np.sqrt(energy)
        sound = (energy > _SMALL) & (energy < _LARGE)
        if self.convention.scale:
            if self.convention.linear and self.convention.center:
                information = energy[None]
            else:
                source = centered if self.convention.center else piece
                squares = np.square(source, out=centered, dtype=np.float32)
                information = self.information @ squares.T
            sound &= information.max(axis=0) < _LARGE
            scores /= np.sqrt(information)
        return scores.max(axis=0), sound & (scores < self.limit).all(axis=0)

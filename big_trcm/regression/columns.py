"""Predictors in the form that the equations use, and their Rao scores.

Here and in the rest of the package a predictor is a row: arrays are (predictors, samples).
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

_TINY = 1e-300
_SAFE_NORMS = 1e-140, 1e140
_ROUNDING = 4 * np.finfo(float).eps


@dataclass(frozen=True)
class Convention:
    """What divides a predictor's score."""

    #: Whether the information is that of the centered predictor.
    center: bool
    #: Whether it divides at all. Only a linear path can do without.
    scale: bool
    linear: bool


@dataclass(frozen=True, eq=False)
class Columns:
    """Predictors as ``mean + norm * unit``. A constant one has ``unit`` zero, and never scores.

    The score weights sum to zero, so the centered ``unit`` serves under every convention, and a
    large offset costs no digits. The information is ``squares @ weights``; where the weights
    never change, ``gain`` is its inverse square root.
    """

    unit: np.ndarray
    mean: np.ndarray
    norm: np.ndarray
    gain: np.ndarray
    squares: np.ndarray | None

    @classmethod
    def of(cls, values: np.ndarray, convention: Convention) -> Self:
        """A predictor with a gap or an infinity gets a ``mean`` that is not finite."""
        n = values.shape[1]
        first = values[:, 0].astype(float)
        unit = values.astype(float)
        unit -= first[:, None]  # This leaves a constant exactly zero.
        rest = unit @ np.full(n, 1 / n)
        unit -= rest[:, None]
        mean, norm = first + rest, _norms(unit)
        constant = norm <= _ROUNDING * np.sqrt(n) * np.abs(mean)
        norm[constant] = 1
        inverse = np.where(constant, 0, 1 / norm)
        unit *= inverse[:, None]
        shift = np.zeros(len(mean)) if convention.center else mean * inverse
        gain = 1 / np.hypot(1, np.sqrt(n) * shift) if convention.scale else norm
        if convention.linear:
            return cls(unit, mean, norm, gain, None)
        squares = unit + shift[:, None]
        return cls(unit, mean, norm, gain, np.square(squares, out=squares))

    def with_intercept(self) -> Self:
        """The same after a first predictor that is constant, of unit length."""
        n = self.unit.shape[1]
        level = np.full((1, n), n**-0.5)
        return type(self)(
            np.vstack([level, self.unit]),
            np.append(0.0, self.mean),
            np.append(np.sqrt(n), self.norm),
            np.append(1.0, self.gain),
            None if self.squares is None else np.vstack([level**2, self.squares]),
        )

    def __getitem__(self, at: Any) -> Self:
        squares = None if self.squares is None else self.squares[at]
        return type(self)(self.unit[at], self.mean[at], self.norm[at], self.gain[at], squares)

    def factors(self, information: np.ndarray) -> np.ndarray:
        """What turns ``weights @ unit.T`` into scores, for one row of weights or for several."""
        return self.gain if self.squares is None else inverse_root(information @ self.squares.T)


def inverse_root(information: np.ndarray) -> np.ndarray:
    """Computed in place. No information comes only with a score of zero, which stays zero."""
    np.sqrt(np.maximum(information, _TINY, out=information), out=information)
    return np.reciprocal(information, out=information)


def _norms(rows: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    extreme = (norms < _SAFE_NORMS[0]) | (norms > _SAFE_NORMS[1])
    if extreme.any():
        largest = np.maximum(np.abs(rows[extreme]).max(axis=1), _TINY)
        norms[extreme] = largest * np.linalg.norm(rows[extreme] / largest[:, None], axis=1)
    return norms

"""The flip-flop's kernels: what one patch says about the model, and its gaps under it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from big_trcm.conditioning.gaps import rows_are_independent, solve_gaps
from big_trcm.covariance.autoregressive import LagMoments
from big_trcm.covariance.positions import position_covariance
from big_trcm.engine.handles import Kept, Shelf
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.operators import (
    Covariance,
    Dense,
    Diagonal,
    Identity,
    LowRankPlusDiagonal,
)
from big_trcm.models.factors import INDEPENDENT, LOW_RANK, Settings, factor_from_samples
from big_trcm.models.pieces import Local, Piece

# Among many patches an L2 factor keeps this rank, or the model would be as large as the data.
RANK_AMONG_PATCHES = 64
_SOLVER_STEPS = 2000
_SLAB_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class Sums:
    """What some patches say about the columns' covariance and mean."""

    patches: list[Local]
    #: A Gram matrix, its diagonal, or the `LagMoments` of ordered columns.
    squares: Any
    #: The gaps in each column, and the number of rows, both without empty time points.
    n_gaps: np.ndarray
    n_rows: int
    mean_shift: np.ndarray
    mean_weight: float

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(**{name: mine + vars(other)[name] for name, mine in vars(self).items()})


@dataclass(frozen=True, eq=False)
class Fills:
    """The gaps of some patches."""

    solutions: list[Solution[Kept]]
    uncertainty: np.ndarray | None

    def __add__(self, other: "Fills") -> "Fills":
        unknown = self.uncertainty is None or other.uncertainty is None
        total = None if unknown else self.uncertainty + other.uncertainty  # type: ignore[operator]
        return Fills(self.solutions + other.solutions, total)


def row_lags(piece: Piece, settings: Settings, has_empty_times: bool) -> LagMoments:
    """What a patch of ordered rows says about their autoregression."""
    lines, _ = _with_new_row_means(piece, settings)
    # A scattered gap is in doubt along the columns' weak directions, which whitening brings out.
    # An empty time point has the most to lose along the strong ones.
    if not has_empty_times:
        lines = _damped(piece.shared.factor, settings).whiten(lines.T).T
    return piece.sides[0].expected_lags(lines, piece.missing.sum(axis=1))


def estimate_patch(
    piece: Piece, positions: np.ndarray, settings: Settings, among_patches: bool
) -> Sums:
    """Estimate the patch's own parameters, then sum for the shared ones."""
    frame, missing, n_rows = piece.frame, piece.missing, len(piece.patch)
    residuals, row_means = _with_new_row_means(piece, settings)
    factor: Covariance
    if settings.by_position:
        factor = position_covariance(
            positions, anomalies(piece.patch, piece.shared.mean), frame.seed
        )
    elif settings.structures[0] in ("identity", "autoregressive"):
        factor = Identity(n_rows)
    else:
        samples = _damped(piece.shared.factor, settings).whiten(residuals.T).T
        max_rank = RANK_AMONG_PATCHES if among_patches else n_rows
        factor = factor_from_samples(samples, (~missing).sum(axis=1), settings, max_rank)
        del samples
    local = Local(factor, row_means)
    if frame.rows is not None:
        factor, missing = piece.row_factor, missing[~frame.rows.empty]

    white, n_gaps = factor.whiten(residuals), missing.sum(axis=0)
    if frame.columns is None:
        squares = _squares(white, settings.structures[1] in INDEPENDENT)
    else:
        squares = piece.sides[1].expected_lags(white.T, n_gaps)
    # The mean is by generalized least squares. A low-rank factor would absorb an error in it
    # rather than correct it, but there the plain mean is the same at the optimum.
    ones = np.ones(n_rows, np.float32)
    weights = ones if settings.structures[0] in LOW_RANK else factor.solve(ones)
    shift = (weights @ residuals).astype(float)
    return Sums([local], squares, n_gaps, len(missing), shift, float(weights.sum()))


def fill_patch(piece: Piece, rtol: float, with_uncertainty: bool, shelf: Shelf) -> Fills:
    """Solve for the gaps, starting from the values that they have."""
    gaps, row_means = np.flatnonzero(piece.missing), piece.local.row_means
    residuals, (rows, columns) = piece.residuals(row_means), piece.sides
    if isinstance(rows, Identity | Diagonal) and isinstance(columns, LowRankPlusDiagonal):
        columns = Dense(columns.to_dense())  # Each row is then solved exactly.
    exact = with_uncertainty and rows_are_independent([rows, columns])
    uncertainty = np.zeros((columns.size, columns.size)) if exact else None
    ordered = piece.frame.rows or piece.frame.columns
    scattered = gaps[~piece.in_empty_time().take(gaps)] if ordered else gaps
    solution = solve_gaps(
        residuals,
        scattered,
        [rows, columns],
        rtol=rtol,
        max_iter=_SOLVER_STEPS,
        uncertainty=uncertainty,
    )
    values = solution.value
    if ordered:
        residuals.ravel()[scattered] = values
        values = piece.centered(residuals, None).take(gaps)
    values = values + piece.shared.mean.astype(np.float32)[gaps % columns.size]
    if row_means is not None:
        values += piece.row_effects(row_means).take(gaps)
    return Fills([solution.with_value(shelf.put(values[piece.own]))], uncertainty)


def anomalies(patch: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """The patch less its column and row means, with its gaps."""
    centered = patch - mean.astype(np.float32)
    return centered - np.nanmean(centered, axis=1, keepdims=True)


def _with_new_row_means(piece: Piece, settings: Settings) -> tuple[np.ndarray, np.ndarray | None]:
    completed, level = piece.completed(), piece.frame.level
    row_means = completed @ (1 / level) / len(level) if settings.has_row_means else None
    return piece.centered(completed, row_means), row_means


def _damped(factor: Covariance, settings: Settings) -> Covariance:
    if settings.structures[0] in ("neighbors", "autoregressive") and isinstance(factor, Dense):
        return Dense(factor.matrix + settings.damping * np.eye(factor.size))
    return factor


def _squares(white: np.ndarray, diagonal_only: bool) -> np.ndarray:
    """The Gram matrix of the columns, in float64 a slab at a time."""
    size = white.shape[1]
    total = np.zeros(size if diagonal_only else (size, size))
    step = max(_SLAB_CELLS // size, 256)
    for start in range(0, len(white), step):
        lines = white[start : start + step].astype(float).T
        total += np.einsum("ij,ij->i", lines, lines) if diagonal_only else lines @ lines.T
    return total

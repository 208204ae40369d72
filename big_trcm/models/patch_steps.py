"""The flip-flop's two kernels: what one patch says about the model, and its gaps under it."""

from dataclasses import dataclass

import numpy as np

from big_trcm.conditioning.gaps import rows_are_independent, solve_gaps
from big_trcm.covariance.positions import position_covariance
from big_trcm.engine.handles import Kept, Shelf
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.kronecker import whiten_others
from big_trcm.linalg.operators import Covariance, Dense, Identity
from big_trcm.models.factors import INDEPENDENT, Settings, factor_from_samples

# Among many patches an L2 factor keeps this rank, or the model would be as large as the data.
_RANK_AMONG_PATCHES = 64
_SOLVER_STEPS = 2000
_SLAB_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class Shared:
    """What all patches have in common: the mean of a row, flat, and the other axes' factors."""

    mean: np.ndarray
    factors: tuple[Covariance, ...]


@dataclass(frozen=True, eq=False)
class Local:
    """One patch's factor and row means, and the values now in its gaps."""

    factor: Covariance
    row_means: np.ndarray | None = None
    values: Kept | None = None


@dataclass(frozen=True, eq=False)
class Sums:
    """What some patches say about one shared axis and about the mean."""

    patches: list[Local]
    squares: np.ndarray
    n_gaps: np.ndarray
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


def estimate_patch(
    patch: np.ndarray,
    values: np.ndarray | None,
    local: Local | None,
    positions: np.ndarray,
    shared: Shared,
    level: np.ndarray,
    settings: Settings,
    axis: int,
    among_patches: bool,
    seed: int,
) -> Sums:
    """Estimate the patch's own parameters unless ``local`` has them, then sum for ``axis``."""
    missing = np.isnan(patch)
    residuals = _completed(patch, np.flatnonzero(missing), values, shared.mean)
    shape = (len(patch), *(factor.size for factor in shared.factors))
    row_means = local.row_means if local else None
    if local is None and settings.has_row_means:
        row_means = residuals @ (1 / level) / len(level)
    if row_means is not None:
        residuals -= _row_effects(row_means, level)

    if local is not None:
        factor = local.factor
    elif settings.by_position:
        factor = position_covariance(positions, anomalies(patch, shared.mean), seed)
    elif settings.structures[0] == "identity":
        factor = Identity(len(patch))
    else:
        others = [_damped(factor, settings) for factor in shared.factors]
        samples = whiten_others([Identity(len(patch)), *others], residuals.reshape(shape), 0)
        max_rank = _RANK_AMONG_PATCHES if among_patches else len(patch)
        factor = factor_from_samples(samples, len(level) - missing.sum(axis=1), settings, max_rank)
        del samples

    white = factor.whiten(residuals)
    # The mean is by generalized least squares. An L2 factor would absorb an error in it rather
    # than correct it, but there the plain mean is the same at the optimum.
    ones = np.ones(len(patch), np.float32)
    weights = ones if settings.structures[0] == "l2" else factor.solve(ones)
    other_axes = tuple(other for other in range(len(shape)) if other != axis)
    return Sums(
        [Local(factor, row_means)],
        _squares(white.reshape(shape), shared, axis, settings.structures[axis] in INDEPENDENT),
        missing.reshape(shape).sum(axis=other_axes),
        (weights @ residuals).astype(float),
        float(weights.sum()),
    )


def fill_patch(
    patch: np.ndarray,
    values: np.ndarray | None,
    local: Local,
    shared: Shared,
    level: np.ndarray,
    rtol: float,
    with_uncertainty: bool,
    shelf: Shelf,
) -> Fills:
    """Solve for the gaps, starting from ``values``."""
    gaps = np.flatnonzero(np.isnan(patch))
    residuals = _completed(patch, gaps, values, shared.mean)
    if local.row_means is not None:
        residuals -= _row_effects(local.row_means, level)

    factors = [local.factor, *shared.factors]
    exact = with_uncertainty and rows_are_independent(factors)
    uncertainty = np.zeros((len(level), len(level))) if exact else None
    solution = solve_gaps(
        residuals.reshape([factor.size for factor in factors]),
        gaps,
        factors,
        rtol=rtol,
        max_iter=_SOLVER_STEPS,
        uncertainty=uncertainty,
    )
    values = solution.value + shared.mean.astype(np.float32)[gaps % len(level)]
    if local.row_means is not None:
        values += _row_effects(local.row_means, level).take(gaps)
    return Fills([solution.with_value(shelf.put(values))], uncertainty)


def anomalies(patch: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """The patch less its column and row means, with its gaps."""
    centered = patch - mean.astype(np.float32)
    return centered - np.nanmean(centered, axis=1, keepdims=True)


def _row_effects(row_means: np.ndarray, level: np.ndarray) -> np.ndarray:
    return np.outer(row_means.astype(np.float32), level.astype(np.float32))


def _damped(factor: Covariance, settings: Settings) -> Covariance:
    if settings.structures[0] == "neighbors" and isinstance(factor, Dense):
        return Dense(factor.matrix + settings.damping * np.eye(factor.size))
    return factor


def _completed(
    patch: np.ndarray, gaps: np.ndarray, values: np.ndarray | None, mean: np.ndarray
) -> np.ndarray:
    """The patch less the mean, with ``values`` in its gaps, or at first each row's mean."""
    residuals = np.array(patch, order="C")
    if values is not None:
        residuals.ravel()[gaps] = values
    residuals -= mean.astype(np.float32)
    if values is None:
        residuals.ravel()[gaps] = 0
        rows = gaps // len(mean)
        n_observed = len(mean) - np.bincount(rows, minlength=len(patch))
        residuals.ravel()[gaps] = (residuals.sum(axis=1) / n_observed * (n_observed > 1))[rows]
    return residuals


def _squares(white: np.ndarray, shared: Shared, axis: int, diagonal_only: bool) -> np.ndarray:
    """The Gram matrix along ``axis`` with all other axes white, in float64 a slab at a time."""
    size = white.shape[axis]
    total = np.zeros(size if diagonal_only else (size, size))
    step = max(_SLAB_CELLS // white[0].size, 256)
    for start in range(0, len(white), step):
        slab = white[start : start + step].astype(float)
        lines = whiten_others([Identity(len(slab)), *shared.factors], slab, axis)
        total += np.einsum("ij,ij->i", lines, lines) if diagonal_only else lines @ lines.T
    return total

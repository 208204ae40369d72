"""A covariance that falls with distance, for when the data are too sparse to reveal neighbors."""

import numpy as np
from scipy.spatial import KDTree

from big_trcm.covariance.neighbors import neighbor_covariance
from big_trcm.linalg.sparse_operators import InverseCholesky

_N_WAVES = 96
_N_NEIGHBORS = 12
_RIDGE = 0.2
_PROBE_CELLS = 2**17


def position_covariance(positions: np.ndarray, residuals: np.ndarray, seed: int) -> InverseCholesky:
    """A Matérn-like correlation between rows at ``positions``, of shape (rows, coordinates).

    Each coordinate is stretched to match how fast ``residuals``, with their gaps, change along
    it. Random waves with that correlation then stand in for data in the neighbor search.
    """
    stretched = (positions - positions.mean(axis=0)) * _stretches(positions, residuals)
    rng = np.random.default_rng(seed)
    frequencies = rng.normal(size=(positions.shape[1], _N_WAVES))
    phases = stretched @ (frequencies / np.sqrt(rng.exponential(size=_N_WAVES)))
    waves = np.hstack([np.cos(phases), np.sin(phases)])
    return neighbor_covariance(waves, np.ones(len(waves)), _N_NEIGHBORS, _RIDGE)


def adjacent_correlation(positions: np.ndarray, residuals: np.ndarray) -> float:
    """The correlation of adjacent rows, along the coordinate where it is highest."""
    _, contrasts, weights = _adjacent_pairs(positions, residuals)
    totals = weights.sum(axis=0)
    return float((1 - (contrasts @ weights)[totals > 0] / totals[totals > 0]).max(initial=0))


def _stretches(positions: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    distances, contrasts, weights = _adjacent_pairs(positions, residuals)
    return np.sqrt(
        np.maximum(contrasts @ weights, 1e-9) / np.maximum(distances @ weights, 1e-9) / 2
    )


def _adjacent_pairs(
    positions: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For some pairs of adjacent rows: their squared distance, one minus their correlation, and
    how much each says about each coordinate."""
    size, n_coordinates = positions.shape
    count = min(2 * n_coordinates, size - 1)
    probes = np.arange(0, size, max(1, residuals.size // _PROBE_CELLS))
    found = KDTree(positions).query(positions[probes], range(2, count + 2))[1] if count else probes
    first, second = np.repeat(probes, max(count, 1)), found.ravel()

    steps = np.square(positions[first] - positions[second])
    distances = steps.sum(axis=1)
    with np.errstate(invalid="ignore"):
        changes = np.nansum(np.square(residuals[first] - residuals[second]), axis=1)
        energies = np.nansum(np.square(residuals[first]) + np.square(residuals[second]), axis=1)
    weights = steps * (energies / np.where(distances > 0, distances, np.inf))[:, None]
    return distances, changes / np.maximum(energies, 1e-30), weights

"""Dividing many rows into groups of bounded size, so that correlated rows share a group.

Each row is tied to the few landmark rows most like it. Landmarks that share rows are adjacent,
and smoothing over that graph gives coordinates in which a curled-up field lies flat. Straight
cuts in those coordinates then part few neighbors.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from big_trcm.covariance.neighbors import keep_strongest
from big_trcm.linalg.conjugate_gradients import conjugate_gradients
from big_trcm.linalg.norms import unit_rows

N_TIES = 4

_RANK = 32
_N_COORDINATES = 12
_FILL_STEPS = 3
_LANDMARK_BATCH = 128
_EDGES_PER_LANDMARK = 20
# Smoothing reaches about one over the root of this many landmarks.
_SMOOTHING_DECAY = 1e-3
_SPLIT_SAMPLE = 2048
_SLAB_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class Ties:
    """Some rows' landmarks and weights, and each landmark's best match among those rows."""

    landmarks: np.ndarray
    weights: np.ndarray
    matches: np.ndarray
    strengths: np.ndarray


@dataclass(frozen=True, eq=False)
class Landmarks:
    """The rows numbered ``numbers`` as unit vectors, and their leading principal axes."""

    numbers: np.ndarray
    directions: np.ndarray
    basis: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, numbers: np.ndarray, seed: int) -> "Landmarks":
        """From float32 rows with gaps."""
        width = rows.shape[1]
        basis = np.random.default_rng(seed).normal(size=(width, min(_RANK, math.ceil(width / 4))))
        filled = _centered(rows)
        for _ in range(2 * _FILL_STEPS):
            basis = np.linalg.qr(filled.T @ (filled @ basis))[0].astype(np.float32)
            filled = np.where(np.isnan(rows), filled @ basis @ basis.T, filled)
        return cls(numbers, unit_rows(filled), basis)

    def tie(self, rows: np.ndarray, numbers: np.ndarray) -> Ties:
        """Compare rows, whose ``numbers`` ascend, with every landmark."""
        filled, gaps = _centered(rows), np.isnan(rows)
        for _ in range(_FILL_STEPS):
            np.copyto(filled, filled @ self.basis @ self.basis.T, where=gaps)
        directions = unit_rows(filled)

        nearest = np.zeros((len(rows), N_TIES + 1), np.int32)
        strengths = np.zeros(nearest.shape, np.float32)
        matches, match_strengths = [], []
        for first in range(0, len(self.numbers), _LANDMARK_BATCH):
            batch = slice(first, first + _LANDMARK_BATCH)
            correlations = self.directions[batch] @ directions.T
            keep_strongest(correlations, first, nearest, strengths, False)
            own = np.minimum(np.searchsorted(numbers, self.numbers[batch]), len(numbers) - 1)
            present = np.flatnonzero(numbers[own] == self.numbers[batch])
            correlations[present, own[present]] = -1
            matches.append(numbers[correlations.argmax(axis=1)])
            match_strengths.append(correlations.max(axis=1))
        # A weight reaches zero as its landmark is overtaken, so coordinates vary continuously.
        weights = strengths[:, :-1] - strengths[:, -1:] + np.float32(1e-6)
        weights /= weights.sum(axis=1, keepdims=True)
        return Ties(
            nearest[:, :-1].astype(np.int16),
            weights.astype(np.float16),
            np.concatenate(matches),
            np.concatenate(match_strengths),
        )

    def unroll(self, landmarks: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Coordinates for every row, from the ties of all rows."""
        count = len(self.numbers)

        def ties_from(start: int, sharpness: int) -> scipy.sparse.csr_array:
            tied = landmarks[start : start + _SLAB_ROWS]
            shares = weights[start : start + _SLAB_ROWS].astype(float) ** sharpness
            shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-30)
            parts = shares.ravel(), tied.ravel(), np.arange(len(tied) + 1) * N_TIES
            return scipy.sparse.csr_array(parts, shape=(len(tied), count))

        starts = range(0, len(landmarks), _SLAB_ROWS)
        graph = scipy.sparse.csr_array((count, count))
        for start in starts:
            ties = ties_from(start, 1)
            graph += scipy.sparse.triu(ties.T @ ties, 1)
        # Weak ties are often chance, and would be shortcuts across the field.
        graph = _strongest_edges(graph, _EDGES_PER_LANDMARK * count).power(2)
        anchors = _smoothed(self.directions @ self.basis[:, :_N_COORDINATES], graph + graph.T)
        points = np.empty((len(landmarks), anchors.shape[1]), np.float32)
        for start in starts:
            points[start : start + _SLAB_ROWS] = ties_from(start, 4) @ anchors
        return points


def bisect(points: np.ndarray, members: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """Cut ``points[members]`` across their widest direction, again and again, into equal groups."""
    if n_groups == 1:
        return [members]
    sample = points[members[:: max(1, len(members) // _SPLIT_SAMPLE)]].astype(float)
    sample -= sample.mean(axis=0)
    widest = np.linalg.eigh(sample.T @ sample)[1][:, -1]
    widest *= np.sign(widest[np.abs(widest).argmax()])
    slabs = np.array_split(members, math.ceil(len(members) / _SLAB_ROWS))
    offsets = np.concatenate([points[slab] @ widest for slab in slabs])
    ranked = members[np.argsort(offsets, kind="stable")]
    n_left = n_groups // 2
    cut = len(members) * n_left // n_groups
    return bisect(points, ranked[:cut], n_left) + bisect(points, ranked[cut:], n_groups - n_left)


def _strongest_edges(graph: scipy.sparse.csr_array, count: int) -> scipy.sparse.csr_array:
    return graph * (graph >= np.sort(graph.data)[-count]) if graph.nnz > count else graph


def _smoothed(values: np.ndarray, graph: scipy.sparse.csr_array) -> np.ndarray:
    """Apply the inverse of the graph's Laplacian, made definite, twice to each column."""
    degrees = graph.sum(axis=1)
    masses = (degrees + _SMOOTHING_DECAY * degrees.mean() + 1e-30)[:, None]
    system = scipy.sparse.diags_array(degrees + _SMOOTHING_DECAY * masses[:, 0]) - graph
    shape = values.shape
    for _ in range(2):
        values = conjugate_gradients(
            lambda flat: (system @ flat.reshape(shape)).ravel(),
            (masses * (values - np.average(values, 0, masses[:, 0]))).ravel(),
            lambda flat: (flat.reshape(shape) / masses).ravel(),
            rtol=1e-4,
            max_iter=500,
        ).value.reshape(shape)
    return values


def _centered(rows: np.ndarray) -> np.ndarray:
    gaps = np.isnan(rows)
    filled = np.where(gaps, np.float32(0), rows)
    filled -= (filled.sum(axis=1) / (~gaps).sum(axis=1)).astype(np.float32)[:, None]
    filled[gaps] = 0
    return filled

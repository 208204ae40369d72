"""Which rows form each patch. That depends on the data and the seed, never on chunks or memory."""

import math
from dataclasses import dataclass

import numpy as np

from big_trcm.covariance.partition import N_TIES, Landmarks, Ties, bisect
from big_trcm.engine.blocks import index_dtype
from big_trcm.engine.passes import Engine
from big_trcm.models.prepared import Prepared
from big_trcm.models.scaling import Scaling

_ROWS_PER_LANDMARK = 4
_N_CLUSTERS = 8


@dataclass(frozen=True, eq=False)
class Grouping:
    """The rows of each patch, and one patch's worth of clusters from all over the data."""

    patches: list[np.ndarray]
    clustered_sample: np.ndarray


def group_rows(engine: Engine, data: Prepared, seed: int) -> Grouping:
    """Group the rows by position or by likeness, in one pass.

    The grouping wins that keeps more landmarks together with their best match.
    """
    n_rows, size = data.blocks.shape[0], len(data.sample_rows)
    count = min(size, len(data.rows) // _ROWS_PER_LANDMARK)
    chosen = np.arange(count) * size // count
    standardized = data.scaling.standardize(data.sample[chosen])
    landmarks = Landmarks.of(standardized, data.sample_rows[chosen], seed)

    tied, weights = np.zeros((n_rows, N_TIES), np.int16), np.zeros((n_rows, N_TIES), np.float16)
    best, matches = np.full(count, -np.inf), landmarks.numbers.copy()
    tasks = [
        (handle, rows, data.scaling, landmarks)
        for handle, rows in zip(data.blocks.handles, data.blocks.rows, strict=True)
    ]
    peak_bytes = 28 * data.blocks.block_cells + 640 * size
    for rows, ties in zip(
        data.blocks.rows,
        engine.map(_tie_block, tasks, label="grouping rows", peak_bytes=peak_bytes),
        strict=True,
    ):
        tied[rows], weights[rows] = ties.landmarks, ties.weights
        better = ties.strengths > best
        best[better], matches[better] = ties.strengths[better], ties.matches[better]

    candidates = [data.positions[np.arange(n_rows)], landmarks.unroll(tied, weights)]
    groupings = [bisect(points, data.rows, len(data.blocks.rows)) for points in candidates]
    winner = np.argmax([_together(each, landmarks.numbers, matches, n_rows) for each in groupings])
    return Grouping(groupings[winner], _clusters(candidates[winner], groupings[winner], size))


def _tie_block(block: np.ndarray, rows: np.ndarray, scaling: Scaling, landmarks: Landmarks) -> Ties:
    return landmarks.tie(scaling.standardize(block), rows)


def _together(groups: list[np.ndarray], first: np.ndarray, second: np.ndarray, n_rows: int) -> int:
    group_of = np.zeros(n_rows, index_dtype(n_rows))
    for number, members in enumerate(groups):
        group_of[members] = number
    return int((group_of[first] == group_of[second]).sum())


def _clusters(points: np.ndarray, patches: list[np.ndarray], size: int) -> np.ndarray:
    """Evenly spaced pieces of the patches: as dense as the data, so that neighbors are typical."""
    n_pieces = math.ceil(len(patches[0]) * _N_CLUSTERS / size)
    marks = ((np.arange(_N_CLUSTERS) + 0.5) * len(patches) * n_pieces / _N_CLUSTERS).astype(int)
    pieces = [bisect(points, patches[at // n_pieces], n_pieces)[at % n_pieces] for at in marks]
    return np.sort(np.concatenate(pieces))

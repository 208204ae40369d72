"""Which rows form each patch. That depends on the data and the seed, never on chunks or memory."""

import math
from dataclasses import dataclass

import numpy as np

from big_trcm.covariance.partition import bisect, leading_directions, sketch
from big_trcm.data.matrix import Positions
from big_trcm.engine.blocks import RowBlocks, index_dtype
from big_trcm.engine.passes import Engine
from big_trcm.models.scaling import Scaling

_N_PROBES = 128
_N_CLUSTERS = 8


@dataclass(frozen=True, eq=False)
class Grouping:
    """The rows of each patch, and one patch's worth of clusters from all over the data."""

    patches: list[np.ndarray]
    clustered_sample: np.ndarray


def patch_rows(n_columns: int) -> int:
    """The most rows in a patch. The neighbor search costs this many products for each row."""
    return max(min(2**21 // n_columns, 8192), min(2**23 // n_columns, 2048), 128)


def group_rows(
    engine: Engine,
    blocks: RowBlocks,
    rows: np.ndarray,
    positions: Positions,
    scaling: Scaling,
    sample_rows: np.ndarray,
    sample: np.ndarray,
    seed: int,
    size: int,
) -> Grouping:
    """Group ``rows`` by position or by likeness, in one pass, given a standardized sample.

    A few rows are compared with all others, and the grouping wins that keeps more of them
    together with their best match.
    """
    basis = leading_directions(sample, seed)
    chosen = np.linspace(0, len(sample) - 1, _N_PROBES).astype(int)
    probe_rows, probes = sample_rows[chosen], sketch(sample[chosen], basis)[0]
    points = np.zeros((blocks.shape[0], basis.shape[1]), np.float16)
    best, matches = np.full(_N_PROBES, -1.0), probe_rows.copy()
    tasks = [
        (handle, at, probe_rows, probes, scaling, basis)
        for handle, at in zip(blocks.handles, blocks.rows, strict=True)
    ]
    for at, coordinates, strengths, found in engine.map(
        _sketch_block, tasks, label="grouping rows", peak_bytes=28 * blocks.block_cells
    ):
        points[at] = coordinates
        better = (strengths > best) | ((strengths == best) & (found < matches))
        best[better], matches[better] = strengths[better], found[better]

    n_patches = math.ceil(len(rows) / size)
    candidates = [positions[np.arange(blocks.shape[0])], points]
    groupings = [bisect(each, rows, n_patches) for each in candidates]
    winner = int(
        np.argmax([_together(each, probe_rows, matches, blocks.shape[0]) for each in groupings])
    )
    return Grouping(groupings[winner], _clusters(candidates[winner], groupings[winner], size))


def _sketch_block(
    block: np.ndarray,
    rows: np.ndarray,
    probe_rows: np.ndarray,
    probes: np.ndarray,
    scaling: Scaling,
    basis: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    has_data = np.flatnonzero(~np.isnan(block).all(axis=1))
    has_data = has_data[np.argsort(rows[has_data])]
    rows = rows[has_data]
    if not len(rows):
        return rows, basis[:0], np.full(len(probes), -1.0), probe_rows
    directions, coordinates = sketch(scaling.standardize(block[has_data]), basis)
    strengths = np.abs(probes @ directions.T)
    strengths[probe_rows[:, None] == rows] = -1
    return rows, coordinates, strengths.max(axis=1), rows[strengths.argmax(axis=1)]


def _together(groups: list[np.ndarray], first: np.ndarray, second: np.ndarray, n_rows: int) -> int:
    group_of = np.zeros(n_rows, index_dtype(n_rows))
    for number, members in enumerate(groups):
        group_of[members] = number
    return int((group_of[first] == group_of[second]).sum())


def _clusters(points: np.ndarray, patches: list[np.ndarray], size: int) -> np.ndarray:
    """Evenly spaced pieces of the patches: as dense as the data, so that neighbors are typical."""
    n_pieces = math.ceil(len(patches[0]) * _N_CLUSTERS / size)
    marks = ((np.arange(_N_CLUSTERS) + 0.5) * len(patches) * n_pieces / _N_CLUSTERS).astype(int)
    pieces = [
        bisect(points, patches[mark // n_pieces], n_pieces)[mark % n_pieces] for mark in marks
    ]
    return np.sort(np.concatenate(pieces))

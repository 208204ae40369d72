"""IFRAA's second stage: cluster the completed rows, and complete each cluster by itself."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from big_trcm.decomposition.fraa_completion import (
    SPARE_VECTORS,
    Fit,
    Settings,
    complete_each,
    totals_of,
)
from big_trcm.engine.blocks import RowBlocks, regroup, split_rows
from big_trcm.engine.passes import Engine

_ROWS_PER_COMPONENT = 4


@dataclass(frozen=True, eq=False)
class Clustered:
    """Each row's cluster, or -1 if it is empty; the fits that were used; and the filled rows."""

    labels: np.ndarray
    fits: list[Fit]
    filled: RowBlocks


def complete_clusters(
    engine: Engine,
    blocks: RowBlocks,
    sample: np.ndarray,
    overall: Fit,
    n_clusters: int,
    rank: int,
    settings: Settings,
) -> Clustered:
    """Centers come from ``sample``. A cluster with too little data keeps the ``overall`` fit."""
    centers = _centers(overall.scores(sample), n_clusters, settings.seed)
    labels = np.full(blocks.shape[0], -1, np.int32)
    for rows, nearest in blocks.map(
        engine, _nearest, overall, centers, label="clustering", cell_bytes=6 * blocks.dtype.itemsize
    ):
        labels[rows] = nearest
    members = [np.flatnonzero(labels == label) for label in np.unique(labels[labels >= 0])]
    height = engine.plan.block_bytes // (blocks.dtype.itemsize * blocks.shape[1])
    groups = [split_rows(rows, height) for rows in members]
    grouped = regroup(engine, blocks, [rows for group in groups for rows in group])

    ends = np.cumsum([len(group) for group in groups])
    parts = {
        k: replace(grouped, rows=group, handles=grouped.handles[end - len(group) : end])
        for k, (group, end) in enumerate(zip(groups, ends, strict=True))
    }
    fits = dict.fromkeys(parts, overall)
    for batch in _batches(engine, len(parts), blocks.shape[1], rank) if len(parts) > 1 else ():
        totals = totals_of(engine, {k: parts[k] for k in batch}, overall.unit)
        enough = {
            k: parts[k]
            for k, each in totals.items()
            if each.n_rows >= _ROWS_PER_COMPONENT * rank
            and each.counts[overall.live_columns].min() > rank
        }
        fits |= complete_each(engine, enough, totals, overall.unit, rank, settings)
    handles = [handle for k, part in parts.items() for handle in fits[k].filled(part).handles]
    return Clustered(labels, list(fits.values()), replace(grouped, handles=handles))


def _batches(engine: Engine, n_clusters: int, n_columns: int, rank: int) -> list[range]:
    """The clusters that share passes: as many as have no more vectors than fill a block."""
    room = engine.plan.block_bytes // (8 * n_columns * (rank + SPARE_VECTORS))
    size = engine.stages.fixed("clusters in a batch", max(1, room))
    return [range(n_clusters)[at : at + size] for at in range(0, n_clusters, size)]


def _centers(scores: np.ndarray, count: int, seed: int) -> np.ndarray:
    scores = scores[~np.isnan(scores[:, 0])]
    count = min(count, len(np.unique(scores, axis=0)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        return kmeans2(scores, count, iter=30, minit="++", seed=np.random.default_rng(seed))[0]


def _nearest(block: np.ndarray, fit: Fit, centers: np.ndarray) -> np.ndarray:
    scores = fit.scores(block)
    return np.where(np.isnan(scores[:, 0]), -1, vq(np.nan_to_num(scores), centers)[0])

"""Dividing many rows into groups of bounded size, so that correlated rows share a group."""

import math

import numpy as np

from big_trcm.linalg.norms import unit_rows

_RANK = 32
_FILL_STEPS = 4
_SPLIT_SAMPLE = 2048
_SLAB_ROWS = 2**16


def leading_directions(sample: np.ndarray, seed: int) -> np.ndarray:
    """An orthonormal basis, (columns, rank), near the leading principal axes of rows with gaps."""
    width = sample.shape[1]
    basis = np.random.default_rng(seed).normal(size=(width, min(_RANK, math.ceil(width / 2))))
    filled = _centered(sample)
    for _ in range(2 * _FILL_STEPS):
        basis = np.linalg.qr(filled.T @ (filled @ basis))[0].astype(np.float32)
        filled = _project_gaps(filled, np.isnan(sample), basis)
    return basis


def sketch(rows: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows with their gaps roughly filled, and their coordinates in the basis; all unit length."""
    filled, gaps = _centered(rows), np.isnan(rows)
    for _ in range(_FILL_STEPS):
        filled = _project_gaps(filled, gaps, basis)
    return unit_rows(filled), unit_rows(filled @ basis).astype(np.float16)


def bisect(points: np.ndarray, members: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """Cut ``points[members]`` across their widest direction, again and again, into equal groups."""
    if n_groups == 1:
        return [members]
    sample = points[members[:: max(1, len(members) // _SPLIT_SAMPLE)]].astype(float)
    sample -= sample.mean(axis=0)
    widest = np.linalg.eigh(sample.T @ sample)[1][:, -1]
    widest *= np.sign(widest[np.abs(widest).argmax()])
    slabs = np.array_split(members, math.ceil(len(members) / _SLAB_ROWS))
    ranked = members[
        np.argsort(np.concatenate([points[at] @ widest for at in slabs]), kind="stable")
    ]
    n_left = n_groups // 2
    cut = len(members) * n_left // n_groups
    return bisect(points, ranked[:cut], n_left) + bisect(points, ranked[cut:], n_groups - n_left)


def _centered(rows: np.ndarray) -> np.ndarray:
    gaps = np.isnan(rows)
    filled = np.where(gaps, np.float32(0), rows)
    filled -= (filled.sum(axis=1) / (~gaps).sum(axis=1)).astype(np.float32)[:, None]
    filled[gaps] = 0
    return filled


def _project_gaps(filled: np.ndarray, gaps: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return np.where(gaps, filled @ basis @ basis.T, filled)

"""The log-determinant of the precision among the gaps, for a matrix in blocks.

Which gaps are treated exactly, and the probes for the rest, follow from the factors and the
positions alone. The blocks change only where the work is done.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from big_trcm.conditioning.coupled import GapSystem
from big_trcm.conditioning.moments import MOST_EXACT, QUADRATURE_RTOL, count_probes, probe_gaps
from big_trcm.conditioning.routes import CELL_BYTES, Coupled, divide
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.handles import Kept, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.engine.vectors import BlockVector
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.noise import signs_at
from big_trcm.linalg.operators import Covariance
from big_trcm.linalg.parts import components
from big_trcm.linalg.quadrature import Estimate, combine_probes, probe_logarithm

_JOB = "measuring the gaps"


def scaled_log_determinant(
    engine: Engine,
    missing: RowBlocks,
    n_gaps: int,
    factors: Sequence[Covariance],
    *,
    seed: int,
    max_iter: int,
) -> Solution[Estimate]:
    """log|P_mm| once P is scaled to a unit diagonal. ``missing`` marks the gaps."""
    if not n_gaps:
        return Solution(Estimate(0.0), True, 0, 0.0)
    row_covariance, *others = factors
    division = divide(engine, missing, row_covariance, _JOB)
    blocks, probing = division.blocks, (seed, count_probes(n_gaps), MOST_EXACT, max_iter)
    tasks = [
        (handle, rows, [factor, *others], probing)
        for handle, rows, factor in zip(blocks.handles, blocks.rows, division.alone, strict=False)
    ]
    peak_bytes = _with_exact_group(engine, 2 * division.peak_bytes, n_gaps)
    found = list(engine.map(_probe_block, tasks, label=_JOB, peak_bytes=peak_bytes))
    for part in division.coupled:
        found += _probe_coupled(engine, part, others, probing)
    joined = Solution.joined(found)
    return joined.with_value(combine_probes(np.sum(joined.value, axis=0)))


def _probe_coupled(
    engine: Engine, part: Coupled, others: Sequence[Covariance], probing: tuple[int, int, int, int]
) -> Iterator[Solution[np.ndarray]]:
    """The rows are one component, so the gaps fall into groups by their columns alone."""
    seed, n_probes, most_exact, max_iter = probing
    blocks = part.blocks
    grid = np.ix_(*map(components, others))
    labels = np.ravel_multi_index(grid, [factor.size for factor in others]).ravel()
    counts = sum(n for _, n in blocks.map(engine, np.sum, 0, label=_JOB, cell_bytes=CELL_BYTES))
    exact = np.bincount(labels, counts)[labels] <= most_exact
    if (counts * exact).any():
        yield from _probe_exactly(engine, part, others, labels, exact, probing)
    if not (counts * ~exact).any():
        return
    marked = blocks.deferred(_mark, [~exact] * len(blocks.rows))
    system = GapSystem(engine, replace(part, blocks=marked), int(np.sum(counts * ~exact)), others)
    probes = []
    for index in range(n_probes):
        shelf = system.diagonal.fresh_shelf()
        tasks = [
            (gaps, diagonal, part.rows[rows], len(labels), (seed, index), shelf)
            for gaps, diagonal, rows in zip(
                system.gaps, system.diagonal.parts, blocks.rows, strict=True
            )
        ]
        signs = engine.map(_probe, tasks, label=_JOB, peak_bytes=CELL_BYTES * blocks.block_cells)
        probes.append(
            probe_logarithm(
                system.multiply,
                BlockVector(engine, shelf, list(signs)),
                system.precondition,
                rtol=QUADRATURE_RTOL,
                max_iter=max_iter,
            )
        )
    joined = Solution.joined(probes)
    yield joined.with_value(np.array(joined.value))


def _probe_exactly(
    engine: Engine,
    part: Coupled,
    others: Sequence[Covariance],
    labels: np.ndarray,
    exact: np.ndarray,
    probing: tuple[int, int, int, int],
) -> Iterator[Solution[np.ndarray]]:
    """Gather the small groups' gaps, at most a fixed number for each column, and share them out."""
    width = len(labels)
    found = part.blocks.map(engine, _find, exact, label=_JOB, cell_bytes=CELL_BYTES)
    gaps = np.concatenate([_positions(at, rows, width) for rows, at in found])
    gaps = gaps[np.argsort(labels[gaps % width], kind="stable")]
    starts = np.flatnonzero(np.diff(labels[gaps % width], prepend=-1))
    cuts = starts[np.flatnonzero(np.diff(starts // (8 * MOST_EXACT))) + 1]
    factors = [part.covariance, *others]
    tasks = [(share, factors, share, *probing) for share in np.split(gaps, cuts)]
    peak_bytes = _with_exact_group(engine, 0, len(gaps))
    return engine.map(probe_gaps, tasks, label=_JOB, peak_bytes=peak_bytes)


def _with_exact_group(engine: Engine, nbytes: int, n_gaps: int) -> int:
    """A bound on a task's memory. Most groups are far smaller, so it refuses no job."""
    return min(nbytes + 4 * 8 * min(n_gaps, MOST_EXACT) ** 2, engine.plan.budget)


def _positions(gaps: np.ndarray, rows: np.ndarray, width: int) -> np.ndarray:
    return rows.astype(np.int64)[gaps // width] * width + gaps % width


def _probe_block(
    missing: np.ndarray,
    rows: np.ndarray,
    factors: Sequence[Covariance],
    probing: tuple[int, int, int, int],
) -> Solution[np.ndarray]:
    gaps = np.flatnonzero(missing)
    return probe_gaps(gaps, factors, _positions(gaps, rows, missing.shape[1]), *probing)


def _probe(
    gaps: np.ndarray,
    diagonal: np.ndarray,
    rows: np.ndarray,
    width: int,
    key: tuple[int, int],
    shelf: Shelf,
) -> Kept:
    return shelf.put(signs_at(_positions(gaps, rows, width), *key) * np.sqrt(diagonal))


def _find(missing: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.flatnonzero(missing & columns)


def _mark(missing: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.where(missing & columns, np.float32(np.nan), np.float32(0))

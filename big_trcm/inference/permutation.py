"""The false discovery rate from relabelled samples, as in SAM."""

import operator

import numpy as np
from scipy.special import stdtrit

from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.inference.design import Design
from big_trcm.inference.estimator import Estimator, completed
from big_trcm.inference.fdr import null_share, step_up
from big_trcm.inference.testing import Tests

_EXACT_THRESHOLDS = 4096
PERMUTING_BYTES = 56


def permutation_q_values(
    engine: Engine, blocks: RowBlocks, tests: Tests, n_permutations: int, seed: int
) -> np.ndarray:
    """All rows get the same relabellings, and their statistics are pooled, in one pass."""
    p, design = tests.p_value, tests.model.design
    if not len(p):
        return p
    # The ordinary t statistics that have these p-values.
    sizes = -stdtrit(design.df, np.maximum(p, 1e-100) / 2)
    statistics = np.full(len(tests.reason), np.nan)
    statistics[tests.reason == 0] = np.copysign(sizes, tests.effect)
    ranked = np.sort(sizes)
    coarse = ranked[:: -(-len(ranked) // _EXACT_THRESHOLDS)]
    thresholds = np.union1d(coarse, ranked[-_EXACT_THRESHOLDS:])
    tasks = [
        (handle, statistics[rows], tests.model, thresholds, n_permutations, seed)
        for handle, rows in zip(blocks.handles, blocks.rows, strict=True)
    ]
    counts = engine.reduce(
        _count,
        tasks,
        operator.add,
        label="permuting",
        peak_bytes=PERMUTING_BYTES * blocks.block_cells,
    )
    beyond = np.cumsum(counts[::-1])[::-1][np.searchsorted(thresholds, sizes, "right")]
    # The observed labelling counts as one, so no rate is zero.
    expected = (beyond + 1) / (n_permutations + 1)
    if (tests.df != design.df).any():
        # With gaps or a learned model, a relabelled statistic only stands in for the real one. Its
        # longer tails are a warning, but shorter ones are no license.
        expected = np.maximum(expected, len(p) * p)
    # Among tied statistics, as of sparse counts, no p-value need be large though all rows are null.
    return np.maximum(step_up(-sizes, null_share(expected / len(p)) * expected), p)


def relabelled(columns: np.ndarray, design: Design, rng: np.random.Generator) -> np.ndarray:
    """With its samples permuted for a comparison, and else with their signs flipped at random."""
    if design.is_comparison:
        return rng.permutation(columns)
    return (columns.T * rng.choice([-1, 1], len(columns))).T


def _count(
    block: np.ndarray,
    statistics: np.ndarray,
    model: Estimator,
    thresholds: np.ndarray,
    n_permutations: int,
    seed: int,
) -> np.ndarray:
    """How many relabelled statistics reach exactly 0, 1, 2, ... of the thresholds."""
    design, tested = model.design, ~np.isnan(statistics)
    rows = design.residuals(completed(block[tested], model)[0])
    rows -= (rows @ model.vectors * model.shrinkage) @ model.vectors.T
    rows *= np.sqrt(design.df / np.vecdot(rows, rows))[:, None]
    rows += np.outer(statistics[tested], design.direction)
    total, rng = np.vecdot(rows, rows), np.random.default_rng(seed)
    counts = np.zeros(len(thresholds) + 1, np.int64)
    for _ in range(n_permutations):
        fitted = rows @ relabelled(design.basis, design, rng)
        left = np.maximum(total - np.vecdot(fitted, fitted), 1e-300)
        sizes = np.abs(fitted[:, -1]) * np.sqrt(design.df / left) * (1 + 1e-9)  # Ties count.
        counts += np.bincount(np.searchsorted(thresholds, sizes, "right"), minlength=len(counts))
    return counts

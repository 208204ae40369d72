"""What a fit by penalized likelihood keeps for new lines: the data's leading components.

The two factors of such a fit share each direction's variance between them, most of it going to
the long side. So neither alone describes a line that has no fitted neighbors.
"""

import operator
from dataclasses import replace

import numpy as np

from big_trcm.engine.blocks import RowBlocks, regroup
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Diagonal, Identity, times
from big_trcm.models.assembly import joined
from big_trcm.models.factors import INDEPENDENT
from big_trcm.models.marginals import Marginal, leading_contrasts, rank_kept
from big_trcm.models.penalized.estimates import Maximum, Sampled
from big_trcm.models.penalized.matrix import Matrix

# These tie cells in ways that a few components do not.
_LOCAL = ("diagonal", "l1", "autoregressive")
_CELL_BYTES = 40
_ANY_LEVEL = 1e12
# No variance is taken to be below this many standard errors of a typical one.
_FLOOR = 2
# In the fit's units, in which the data's variance is about 1.
_LEAST_NOISE = 1e-6


def marginals_of(
    engine: Engine, estimate: Maximum | Sampled
) -> tuple[Marginal | None, Marginal | None]:
    """For a new line of the long side, then of the short one. It takes two passes.

    None for a side whose lines are independent, as the model itself describes those.
    """
    matrix, names = estimate.matrix, [each.name for each in estimate.recipe.structures]
    if names[1] in INDEPENDENT and names[0] in INDEPENDENT:
        return None, None
    problem, (n_rows, width), found = matrix.problem, matrix.problem.shape, estimate.found
    blocks, rank = _completed(engine, estimate), rank_kept(n_rows, width)
    start = leading_contrasts(found.factors[1], rank).astype(float)
    effects = sum(term.ravel() for term in found.mean if term.shape[0] == 1)
    means, scores, directions, left = _components(engine, blocks, start, effects)

    variances = np.vecdot(scores.T, scores.T) / n_rows
    cut = left / (n_rows * max(width - 1 - rank, 1))
    typical = np.median(np.append(variances, np.full(width - 1 - rank, cut)))
    # Few rows, and cells that were filled, both make the weak directions look too weak.
    doubt = width / n_rows + problem.n_gaps / problem.n_cells
    floor = max(cut, _FLOOR * np.sqrt(doubt) * typical, _LEAST_NOISE)
    noises = floor, max(typical, _LEAST_NOISE)
    # The rest of each score is noise, which a new column does not share.
    signal = np.sqrt(np.maximum(1 - noises[1] / np.maximum(variances, _LEAST_NOISE), 0) / width)
    variances = (variances + np.hypot(variances, 2 * floor)) / 2 - floor
    tied, free = _level_loadings(means[0], scores)
    loadings = directions * np.sqrt(variances) + tied, scores * signal
    level_variances = free, means[1].var()

    def marginal(axis: int) -> Marginal | None:
        if names[axis] in INDEPENDENT:
            return None
        own, noise = found.factors[1 - axis], noises[axis]
        local = names[1 - axis] in _LOCAL
        own = times(own, np.median(own.precision_diagonal())) if local else Identity(own.size)
        spread = loadings[axis] / np.sqrt(noise)
        standard = Marginal(means[1 - axis], own, level_variances[axis], noise, spread)
        return _embedded(_in_data_units(standard, matrix, axis), matrix, 1 - axis)

    with np.errstate(all="ignore"):  # Squares of extreme units overflow, as in the model itself.
        return marginal(0), marginal(1)


def _in_data_units(standard: Marginal, matrix: Matrix, axis: int) -> Marginal:
    mean, noise, square = standard.mean, standard.variance, np.square(matrix.problem.unit)
    if matrix.units is None:
        return replace(
            standard,
            mean=matrix.origin + matrix.unit * mean,
            level_variance=square * standard.level_variance,
            variance=square * noise,
        )
    assert standard.loadings is not None
    # Each column has a unit of its own, so what was a level or a mean is one more pattern.
    if axis == 1:
        spread = np.column_stack([standard.loadings, (mean - mean.mean()) / np.sqrt(noise)])
        return Marginal(np.zeros(len(mean)), standard.covariance, _ANY_LEVEL, 1.0, spread)
    level, scales = np.sqrt(standard.level_variance / noise), matrix.unit * np.sqrt(noise)
    spread = np.column_stack([standard.loadings, np.full(len(mean), level)]) * scales[:, None]
    return Marginal(matrix.origin + matrix.unit * mean, Diagonal(scales**2), 0.0, 1.0, spread)


def _embedded(marginal: Marginal, matrix: Matrix, axis: int) -> Marginal:
    """With room for the lines of that axis that had no data."""
    size, kept = matrix.source.shape[axis], matrix.kept[axis]
    assert marginal.covariance is not None
    assert marginal.loadings is not None
    # A long side's loadings are many, and free of units.
    dtype = float if axis else np.float32
    mean, spread = np.full(size, np.nan), np.zeros((size, marginal.loadings.shape[1]), dtype)
    mean[kept], spread[kept] = marginal.mean, marginal.loadings
    covariance = joined(size, [kept], [marginal.covariance])
    return Marginal(
        mean, covariance, float(marginal.level_variance), float(marginal.variance), spread
    )


def _level_loadings(levels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, float]:
    """How the rows' levels follow each score, beyond chance; and the variance that is left."""
    centered, count = levels - levels.mean(), len(levels)
    basis = scores / np.maximum(np.linalg.norm(scores, axis=0), _LEAST_NOISE)
    slopes = centered @ basis
    chance = np.sum(np.square(centered - basis @ slopes)) / max(count - 1 - len(slopes), 1)
    slopes *= np.sqrt(np.clip(1 - chance / np.maximum(slopes**2, _LEAST_NOISE), 0, 1))
    return slopes / np.sqrt(count), max(float(centered @ centered - slopes @ slopes), 0) / count


def _completed(engine: Engine, estimate: Maximum | Sampled) -> RowBlocks:
    problem = estimate.matrix.problem
    if not problem.n_gaps:
        return problem.blocks
    fills = estimate.fills()
    if isinstance(estimate, Maximum):
        return fills
    fills = regroup(engine, fills, problem.blocks.rows)
    merged = problem.blocks.deferred(_merge, fills.handles)
    return replace(merged, shelves=merged.shelves + fills.shelves)


def _components(
    engine: Engine, blocks: RowBlocks, start: np.ndarray, effects: np.ndarray | float
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray, np.ndarray, float]:
    """The row and column means; the scores and directions of what they leave; the energy left then.

    ``start`` is near those directions, and ``effects`` near the column means but for a constant.
    """
    n_rows = blocks.shape[0]
    tasks = [(handle, effects, start) for handle in blocks.handles]
    label, peak_bytes = "summarizing rows", _CELL_BYTES * blocks.block_cells
    sums = engine.reduce(_moments, tasks, operator.add, label=label, peak_bytes=peak_bytes)
    shift = sums[:, 0] / n_rows
    product = sums[:, 1:] - n_rows * np.outer(shift, shift @ start)
    basis = np.linalg.qr(np.hstack([np.ones((len(shift), 1)), product]))[0][:, 1:]
    center = effects + shift

    levels, scores, left = np.empty(n_rows), np.empty((n_rows, basis.shape[1])), 0.0
    for rows, found in blocks.map(
        engine, _scores, center, basis, label=label, cell_bytes=_CELL_BYTES
    ):
        levels[rows], scores[rows], left = found[0], found[1], left + found[2]
    turn = np.linalg.eigh(scores.T @ scores)[1]
    return (levels + center.mean(), center + levels.mean()), scores @ turn, basis @ turn, left


def _merge(block: np.ndarray, fills: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(block), fills, block)


def _moments(block: np.ndarray, effects: np.ndarray | float, start: np.ndarray) -> np.ndarray:
    """The column sums of the centered rows, and beside them their Gram matrix times ``start``."""
    centered = block - effects
    centered -= centered.mean(axis=1, keepdims=True)
    return np.column_stack([centered.sum(axis=0), centered.T @ (centered @ start)])


def _scores(
    block: np.ndarray, center: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    centered = block - center
    levels = centered.mean(axis=1)
    centered -= levels[:, None]
    scores = centered @ basis
    return levels, scores, max(float(np.vdot(centered, centered) - np.vdot(scores, scores)), 0.0)

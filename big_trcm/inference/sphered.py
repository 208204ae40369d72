"""The procedure of Allen and Tibshirani: keep the signal, sphere the noise, match the centre."""

from dataclasses import replace

import numpy as np
import scipy.stats

from big_trcm.engine.blocks import RowBlocks, regroup, split_rows
from big_trcm.engine.passes import Engine
from big_trcm.inference.estimator import Estimator, completed, summarize
from big_trcm.inference.testing import FEWEST_ROWS, Tests
from big_trcm.linalg.checking import is_positive
from big_trcm.linalg.operators import Covariance
from big_trcm.models.likelihood.flipflop import flipflop
from big_trcm.models.likelihood.means import MainEffects
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.structures import LONGEST_DENSE, Structure

GROUP_ROWS = 500
_CENTRAL_SHARE = 0.8


def sphered_blocks(
    engine: Engine, blocks: RowBlocks, model: Estimator, penalty: float, seed: int
) -> RowBlocks:
    """Signal plus sphered noise. Each group of consecutive rows has its own covariances."""
    if not is_positive(penalty):
        raise ValueError(f"penalty={penalty!r} must be a positive number, such as 0.15.")
    if blocks.shape[1] > LONGEST_DENSE:
        raise ValueError(
            f"Sphering takes at most {LONGEST_DENSE} columns, but the data has {blocks.shape[1]}. "
            "Use the default method of row_tests."
        )
    groups = regroup(engine, blocks, split_rows(np.arange(blocks.shape[0]), GROUP_ROWS))
    shelf = engine.shelf(2 * groups.nbytes)
    means = np.zeros(blocks.shape[1])
    if model.design.is_comparison:
        # Over all rows, or an effect that one group's rows share would pass for a column mean.
        parts = groups.map(engine, _column_sums, model, label="centring", cell_bytes=48)
        sums = sum((part for _, part in parts), np.zeros(len(means) + 1))
        means = sums[:-1] / max(sums[-1], 1)
    local, read = (
        engine.on_driver(),
        groups.map(engine, np.asarray, label="sphering", cell_bytes=32),
    )
    kept = [shelf.put(_sphere(local, block, model, means, penalty, seed)) for _, block in read]
    return replace(groups, handles=kept, shelves=(shelf,))


def _column_sums(block: np.ndarray, model: Estimator) -> np.ndarray:
    """Over the rows that can be tested, and then their number."""
    rows = completed(block[summarize(block, model)["reason"] == 0], model)[0]
    return np.r_[rows.sum(axis=0), len(rows)]


def _sphere(
    engine: Engine,
    block: np.ndarray,
    model: Estimator,
    means: np.ndarray,
    penalty: float,
    seed: int,
) -> np.ndarray:
    """Rows that cannot be tested pass through, and gaps stay gaps."""
    design, tested = model.design, summarize(block, model)["reason"] == 0
    if tested.sum() < 3:
        return block
    rows, gaps = completed(block[tested], model)[0], np.isnan(block[tested])
    if design.is_comparison:
        rows -= means
        rows -= rows.mean(axis=1, keepdims=True)
    noise = design.residuals(rows)
    spread, seen = np.sqrt(np.mean(noise[~gaps] ** 2)), ~gaps.all(axis=0)
    if not spread:
        return block
    n_rows, n_columns = len(rows), int(seen.sum())
    # The same penalty on each factor's own sample covariance.
    structures = [Structure("l1", penalty * count / 2) for count in (n_columns, n_rows)]
    problem = Problem.in_memory(np.where(gaps, np.nan, noise / spread)[:, seen])
    effects = MainEffects((0, 1), weighted=False)
    fit = flipflop(engine, problem, structures, effects, rtol=1e-2, max_iter=15, seed=seed)
    left, right = map(_inverse_root, fit.factors)
    white = np.zeros_like(noise)
    white[:, seen] = left @ np.where(gaps, 0, noise)[:, seen] @ right
    # Sphering must not move the signal, and the noise goes back to the data's units.
    white = design.residuals(completed(np.where(gaps, np.nan, white * model.unit), model)[0])
    white *= spread / np.sqrt(np.mean(white[~gaps] ** 2))
    result = block.copy()
    result[tested] = np.where(gaps, np.nan, (rows - noise + white) * model.unit)
    return result


def _inverse_root(covariance: Covariance) -> np.ndarray:
    """The symmetric root, as a triangular one would depend on the order of the lines."""
    levels, axes = np.linalg.eigh(covariance.solve(np.eye(covariance.size)))
    return axes * np.sqrt(levels) @ axes.T


def centrally_matched(tests: Tests) -> Tests:
    """Scale the statistics until their central part spreads as that of the t distribution does."""
    statistics = tests.statistic
    if len(statistics) < FEWEST_ROWS:
        note = f"{len(statistics)} rows are too few to learn a null; the theoretical one was used."
        return replace(tests, notes=tests.notes | {"note": note})
    tail = (1 - _CENTRAL_SHARE) / 2
    levels = tail + _CENTRAL_SHARE * (np.arange(2000) + 0.5) / 2000
    wanted = scipy.stats.t.ppf(levels, np.median(tests.df)).std()
    scale = float(np.quantile(statistics, levels).std() / wanted)
    notes = {"null": "central matching", "null_scale": scale}
    return replace(tests, std_error=tests.std_error * scale, notes=notes)

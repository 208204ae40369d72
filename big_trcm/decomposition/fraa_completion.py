"""The FRAA iteration: fill each row by regression on a subspace, and update the subspace."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from big_trcm.data.survey import Survey
from big_trcm.decomposition.fraa_regression import fill_gaps, regress, solve_rows, zero_gaps
from big_trcm.decomposition.multilinear import energy
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.subspaces import leading_eigenpairs, orthonormalize
from big_trcm.linalg.sums import add_each

RTOL = 1e-5
SPARE_VECTORS = 5
START_PASSES = 3
STEP_COPIES = 6
_PANEL_CELLS = 2**17
# So little takes less time than sharing it out.
_ONE_TASK_BYTES = 2**21
# Data of exactly this rank is fitted until the residual is this share of its sum of squares.
_EXACT = 1e-18
# A component with less than this share of the energy is rounding error, and must fill nothing.
_ROUNDING = 1e-14


@dataclass(frozen=True)
class Settings:
    ridge: float
    rtol: float
    max_iter: int
    seed: int


@dataclass(frozen=True, eq=False)
class Fit:
    """An orthonormal ``basis`` (columns, rank) for the rows, divided by ``unit``."""

    basis: np.ndarray
    ridge: np.ndarray
    unit: float
    live_columns: np.ndarray
    converged: bool = False
    n_iter: int = 0
    change: float = 1.0

    def scores(self, block: np.ndarray) -> np.ndarray:
        return regress(_in_units(block, self.unit), self.basis, self.ridge)

    def fill(self, block: np.ndarray) -> np.ndarray:
        """Wholly missing rows and columns stay NaN."""
        fitted = self.scores(block) @ (self.unit * self.basis.T)
        return np.where(np.isnan(block) & self.live_columns, fitted.astype(block.dtype), block)

    def filled(self, blocks: RowBlocks) -> RowBlocks:
        return blocks.deferred(_fill, [self] * len(blocks.rows))


class Totals(NamedTuple):
    """The sum, in units, and the number of each column's observed cells; the rows that have any."""

    sums: np.ndarray
    counts: np.ndarray
    n_rows: int


def complete(
    engine: Engine, blocks: RowBlocks, found: Survey, rank: int, settings: Settings
) -> Fit:
    """One pass an iteration, until a step gains less than ``rtol`` of the squared residual."""
    unit = float(np.maximum(-found.lowest, found.highest)[found.column_counts > 0].max()) or 1.0
    totals = totals_of(engine, {0: blocks}, unit)
    return complete_each(engine, {0: blocks}, totals, unit, rank, settings)[0]


def totals_of(engine: Engine, parts: Mapping[int, RowBlocks], unit: float) -> dict[int, Totals]:
    """One pass over several matrices."""
    arguments = dict.fromkeys(parts, (unit,))
    found = engine.stages.once(
        "adding up columns", lambda: list(_sum_each(engine, parts, _totals, arguments).items())
    )
    return {number: Totals(*each) for number, each in found}


def complete_each(
    engine: Engine,
    parts: Mapping[int, RowBlocks],
    totals: Mapping[int, Totals],
    unit: float,
    rank: int,
    settings: Settings,
) -> dict[int, Fit]:
    """Complete each of several matrices by itself, all in the same passes."""

    def is_done(fit: Fit) -> bool:
        return fit.converged or fit.n_iter == settings.max_iter

    means = {k: totals[k].sums / np.maximum(totals[k].counts, 1) for k in parts}
    with engine.stages.stage("completing", [Fit]) as stage:
        states = dict(
            stage.restore() or [(k, _start(totals[k], unit, rank, settings)) for k in parts]
        )
        while arguments := {
            k: (fit, vectors, means[k] if fit.n_iter < 0 else None)
            for k, (fit, vectors) in states.items()
            if not is_done(fit)
        }:
            for k, (image, residual) in _sum_each(engine, parts, _step, arguments).items():
                fit, vectors = states[k]
                states[k] = _advance(fit, vectors, image, residual, totals[k], settings)
            stage.keep(list(states.items()), last=all(is_done(fit) for fit, _ in states.values()))
    return {k: fit for k, (fit, _) in states.items()}


def _start(totals: Totals, unit: float, rank: int, settings: Settings) -> tuple[Fit, np.ndarray]:
    """The first passes find the leading vectors of the data with column means in its gaps.

    The rank is capped one short of the shorter side, as a full rank says nothing about gaps.
    """
    live = totals.counts > 0
    n_columns, rng = int(live.sum()), np.random.default_rng(settings.seed)
    rank = max(1, min(rank, totals.n_rows - 1, n_columns - 1))
    vectors = np.zeros((len(live), min(rank + SPARE_VECTORS, n_columns)))
    vectors[live] = orthonormalize(rng.standard_normal((n_columns, vectors.shape[1])))
    return Fit(vectors[:, :rank], np.zeros(rank), unit, live, n_iter=-START_PASSES), vectors


def _advance(
    fit: Fit,
    vectors: np.ndarray,
    image: np.ndarray,
    residual: float,
    totals: Totals,
    settings: Settings,
) -> tuple[Fit, np.ndarray]:
    rank, live, n_iter = fit.basis.shape[1], fit.live_columns, fit.n_iter + 1
    projected = vectors.T @ image
    squares, mix = leading_eigenpairs(projected, len(projected))
    floor = _EXACT * squares[0] + 1e-300
    gradient = image[:, :rank] - fit.basis @ projected[:rank, :rank]
    gain = np.sum(gradient**2 / (np.abs(np.diag(projected)[:rank]) + 1e4 * floor))
    change = 0.0 if residual <= floor else float(gain / residual)

    vectors = np.zeros_like(vectors)
    vectors[live] = orthonormalize(image[live] @ mix)
    n_observed = int(totals.counts.sum())
    freedom = max(n_observed - rank * (totals.n_rows + int(live.sum()) - rank), n_observed / 10)
    # The noise variance over each coefficient's variance: it vanishes as the fit becomes exact.
    noise = settings.ridge * residual / freedom * totals.n_rows + _ROUNDING * squares[0]
    ridge = noise / (squares[:rank] + floor)
    converged = n_iter > 0 and change <= settings.rtol
    return Fit(vectors[:, :rank].copy(), ridge, fit.unit, live, converged, n_iter, change), vectors


def _sum_each(
    engine: Engine,
    parts: Mapping[int, RowBlocks],
    kernel: Callable[..., tuple],
    arguments: Mapping[int, tuple],
) -> dict[int, tuple]:
    """For each part that has arguments, the sum of ``kernel(block, *those)`` over its blocks."""
    keys = [k for k in arguments for _ in parts[k].handles]
    handles = [handle for k in arguments for handle in parts[k].handles]
    size = max(parts[k].block_cells * parts[k].dtype.itemsize for k in arguments)
    step = len(keys) if size * len(keys) <= min(_ONE_TASK_BYTES, engine.plan.block_bytes) else 1
    tasks = [
        (kernel, arguments, keys[at : at + step], *handles[at : at + step])
        for at in range(0, len(keys), step)
    ]
    peak_bytes = STEP_COPIES * step * size
    return engine.reduce(_keyed, tasks, _merge, label="completing", peak_bytes=peak_bytes)


def _keyed(
    kernel: Callable[..., tuple], arguments: Mapping[int, tuple], keys: list[int], *blocks: Any
) -> dict[int, tuple]:
    found = ({k: kernel(block, *arguments[k])} for k, block in zip(keys, blocks, strict=True))
    return reduce(_merge, found)


def _merge(left: dict[int, tuple], right: dict[int, tuple]) -> dict[int, tuple]:
    return left | {k: add_each(left[k], sums) if k in left else sums for k, sums in right.items()}


def _fill(block: np.ndarray, fit: Fit) -> np.ndarray:
    filled = np.empty(block.shape, block.dtype)
    for panel, target in zip(_panels(block), _panels(filled), strict=True):
        target[:] = fit.fill(panel)
    return filled


def _panels(block: np.ndarray) -> list[np.ndarray]:
    height = max(_PANEL_CELLS // block.shape[1], 32)
    return [block[start : start + height] for start in range(0, len(block), height)]


def _in_units(block: np.ndarray, unit: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A signalling NaN is a gap like any other.
        return np.divide(block, unit, dtype=float, order="C")


def _totals(block: np.ndarray, unit: float) -> tuple[np.ndarray, np.ndarray, int]:
    sums, counts, n_rows = np.zeros(block.shape[1]), np.full(block.shape[1], len(block)), len(block)
    for panel in _panels(block):
        gaps = zero_gaps(rows := _in_units(panel, unit))
        sums += rows.sum(axis=0)
        counts -= gaps.sum(axis=0, dtype=np.int32)
        n_rows -= int(gaps.all(axis=1).sum())
    return sums, counts, n_rows


def _step(
    block: np.ndarray, fit: Fit, vectors: np.ndarray, start: np.ndarray | None
) -> tuple[np.ndarray, float]:
    """``filled.T @ filled @ vectors``, and the squared residual of the observed cells."""
    image, residual = np.zeros(vectors.shape), 0.0
    basis = np.ascontiguousarray(fit.basis)
    for panel in _panels(block):
        rows = _in_units(panel, fit.unit)
        gaps = zero_gaps(rows)
        if start is None:
            scores = rows @ basis
            solve_rows(gaps, basis, fit.ridge, scores)
            residual += fill_gaps(rows, gaps, scores @ basis.T)
            product = rows @ vectors
        else:
            fill_gaps(rows, gaps, np.outer(~gaps.all(axis=1), start))
            product = rows @ vectors
            residual += max(energy(rows) - energy(product[:, : basis.shape[1]]), 0.0)
        image += (product.T @ rows).T
    return image, residual

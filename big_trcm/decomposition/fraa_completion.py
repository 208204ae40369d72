"""The FRAA iteration: fill each row by regression on a subspace, and update the subspace."""

from dataclasses import dataclass
from typing import Any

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


def complete(
    engine: Engine, blocks: RowBlocks, found: Survey, rank: int, settings: Settings
) -> Fit:
    """One pass an iteration, until a step gains less than ``rtol`` of the squared residual.

    The rank is capped one short of the shorter side, as a full rank says nothing about gaps.
    """
    live = found.column_counts > 0
    n_rows, n_columns = int(np.count_nonzero(found.row_counts)), int(live.sum())
    rank = max(1, min(rank, n_rows - 1, n_columns - 1))
    n_observed = int(found.column_counts.sum())
    freedom = max(n_observed - rank * (n_rows + n_columns - rank), n_observed / 10)
    unit = float(np.maximum(-found.lowest, found.highest)[live].max()) or 1.0

    def start() -> tuple[Fit, np.ndarray, np.ndarray]:
        """The first passes find the leading vectors of the data with column means in its gaps."""
        means = _sum(engine, blocks, _column_sums, unit)[0] / np.maximum(found.column_counts, 1)
        rng = np.random.default_rng(settings.seed)
        vectors = np.zeros((len(live), min(rank + SPARE_VECTORS, n_columns)))
        vectors[live] = orthonormalize(rng.standard_normal((n_columns, vectors.shape[1])))
        fit = Fit(vectors[:, :rank], np.zeros(rank), unit, live, n_iter=-START_PASSES)
        return fit, vectors, means

    def advance(fit: Fit, vectors: np.ndarray, means: np.ndarray) -> tuple[Fit, np.ndarray]:
        n_iter = fit.n_iter + 1
        image, residual = _sum(engine, blocks, _step, fit, vectors, means if n_iter < 1 else None)
        projected = vectors.T @ image
        squares, mix = leading_eigenpairs(projected, len(projected))
        floor = _EXACT * squares[0] + 1e-300
        gradient = image[:, :rank] - fit.basis @ projected[:rank, :rank]
        gain = np.sum(gradient**2 / (np.abs(np.diag(projected)[:rank]) + 1e4 * floor))
        change = 0.0 if residual <= floor else float(gain / residual)

        vectors = np.zeros_like(vectors)
        vectors[live] = orthonormalize(image[live] @ mix)
        # The noise variance over each coefficient's variance: it vanishes as the fit becomes exact.
        noise = settings.ridge * residual / freedom * n_rows + _ROUNDING * squares[0]
        ridge = noise / (squares[:rank] + floor)
        converged = n_iter > 0 and change <= settings.rtol
        return Fit(vectors[:, :rank].copy(), ridge, unit, live, converged, n_iter, change), vectors

    def is_done(fit: Fit) -> bool:
        return fit.converged or fit.n_iter == settings.max_iter

    with engine.stages.stage("completing", [Fit]) as stage:
        fit, vectors, means = stage.restore() or start()
        while not is_done(fit):
            fit, vectors = advance(fit, vectors, means)
            stage.keep((fit, vectors, means), last=is_done(fit))
    return fit


def _sum(engine: Engine, blocks: RowBlocks, kernel: Any, *shared: Any) -> tuple[Any, ...]:
    tasks = [(handle, *shared) for handle in blocks.handles]
    peak_bytes = STEP_COPIES * blocks.block_cells * blocks.dtype.itemsize
    return engine.reduce(kernel, tasks, add_each, label="completing", peak_bytes=peak_bytes)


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


def _column_sums(block: np.ndarray, unit: float) -> tuple[np.ndarray]:
    total = np.zeros(block.shape[1])
    for panel in _panels(block):
        zero_gaps(rows := _in_units(panel, unit))
        total += rows.sum(axis=0)
    return (total,)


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

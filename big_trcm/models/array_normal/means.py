"""The array normal's mean models, for the flip-flop and the Gibbs sampler."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from big_trcm.conditioning.gaps import solve_gaps
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.operators import Covariance, Identity
from big_trcm.models.array_normal.request import Request
from big_trcm.models.likelihood.means import MainEffects, MeanModel, Terms


def mean_model(request: Request, weighted: bool) -> MeanModel:
    """For the axes in the request's ``order``."""
    if request.mean == "zero":
        return Zero()
    if request.design is None:
        return MainEffects(tuple(map(request.order.index, request.mean_axes)), weighted)
    return CellRegression(request.order.index(request.replicates), request.design.span)


class Zero:
    def fit(self, engine: Engine, blocks: RowBlocks, factors: Sequence[Covariance]) -> Terms:
        return (np.zeros((1,) * len(factors)),)


@dataclass(frozen=True, eq=False)
class CellRegression:
    """Each cell's own regression along ``axis``, on the columns of ``design``.

    As all cells share the design, only that axis' covariance matters to the estimate.
    """

    axis: int
    design: np.ndarray

    def fit(self, engine: Engine, blocks: RowBlocks, factors: Sequence[Covariance]) -> Terms:
        pulls = factors[self.axis].solve(self.design)
        weights = np.linalg.solve(pulls.T @ self.design, pulls.T)
        shape = [factor.size for factor in factors]
        peak_bytes = 32 * max(blocks.block_cells, len(weights) * blocks.shape[1])
        if self.axis == 0:
            tasks = [
                (handle, weights[:, rows], 0, shape[1:])
                for handle, rows in zip(blocks.handles, blocks.rows, strict=True)
            ]
            found = engine.reduce(
                _weighted, tasks, operator.add, label="averaging", peak_bytes=peak_bytes
            )
        else:
            found = np.empty([*shape[: self.axis], len(weights), *shape[self.axis + 1 :]])
            shared = (weights, self.axis, shape[1:])
            for rows, part in blocks.map(
                engine, _weighted, *shared, label="averaging", cell_bytes=32
            ):
                found[rows] = part
        # The fitted values of an intercept alone are one array for all replicates.
        design = self.design if len(weights) > 1 else self.design[:1]
        return (mapped(design, found, self.axis),)


def mapped(matrix: np.ndarray, array: np.ndarray, axis: int) -> np.ndarray:
    """Multiply every line along ``axis`` by a matrix of any height."""
    return np.moveaxis(np.tensordot(matrix, array, (1, axis)), 0, axis)


def with_unseen_cells(
    coefficients: np.ndarray, unseen: np.ndarray, factors: Sequence[Covariance], axis: int
) -> np.ndarray:
    """Predict the coefficients of the cells that no replicate has, as if they were gaps.

    ``unseen`` has length 1 along ``axis``, where the coefficients run.
    """
    missing = np.broadcast_to(unseen, coefficients.shape)
    others = tuple(k for k in range(unseen.ndim) if k != axis)
    center = coefficients.mean(axis=others, where=~missing, keepdims=True)
    residuals = np.ascontiguousarray(np.where(missing, 0, coefficients - center))
    factors = [*factors[:axis], Identity(coefficients.shape[axis]), *factors[axis + 1 :]]
    gaps = np.flatnonzero(missing)
    residuals.ravel()[gaps] = solve_gaps(residuals, gaps, factors, rtol=1e-8, max_iter=10_000).value
    return np.where(missing, residuals + center, coefficients)


def _weighted(block: np.ndarray, weights: np.ndarray, axis: int, shape: list[int]) -> np.ndarray:
    return mapped(weights, block.reshape(-1, *shape), axis)

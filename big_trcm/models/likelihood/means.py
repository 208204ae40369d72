"""Means that the flip-flop fits by generalized least squares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.kronecker import flat_outer, unfold
from big_trcm.linalg.operators import Covariance

#: Arrays with the data's number of axes, which broadcast against it and add up to the mean.
Terms = tuple[np.ndarray, ...]


class MeanModel(Protocol):
    def fit(self, engine: Engine, blocks: RowBlocks, factors: Sequence[Covariance]) -> Terms:
        """The likeliest mean of complete data, whose first axis forms the blocks' rows."""


@dataclass(frozen=True)
class MainEffects:
    """A constant, and an effect for each position along these ``axes``.

    The terms are the constant, then the effects in the order of ``axes``. Unless ``weighted``,
    they are plain averages, whatever the covariances.
    """

    axes: tuple[int, ...]
    weighted: bool = True

    def fit(self, engine: Engine, blocks: RowBlocks, factors: Sequence[Covariance]) -> Terms:
        pulls = [np.ones(factor.size) for factor in factors]
        if self.weighted:
            pulls = [factor.solve(ones) for factor, ones in zip(factors, pulls, strict=True)]
        weights = [pull / pull.sum() for pull in pulls]
        shape = tuple(map(len, weights))
        tasks = [
            (handle, weights[0][rows], weights[1:])
            for handle, rows in zip(blocks.handles, blocks.rows, strict=True)
        ]
        margins = [np.zeros(size) for size in shape]
        found = engine.map(_margins, tasks, label="averaging", peak_bytes=24 * blocks.block_cells)
        for rows, (own, *shared) in zip(blocks.rows, found, strict=True):
            margins[0][rows] = own
            margins[1:] = map(np.add, margins[1:], shared)
        constant = weights[0] @ margins[0]
        effects = [
            np.expand_dims(margins[axis] - constant, [k for k in range(len(shape)) if k != axis])
            for axis in self.axes
        ]
        return (np.full((1,) * len(shape), constant), *effects)


def _margins(
    block: np.ndarray, row_weights: np.ndarray, weights: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """For each axis, the weighted sum over all the others."""
    block = np.asarray(block, float)
    cell_weights = flat_outer(weights)
    cells = (row_weights @ block).reshape([len(each) for each in weights])
    margins = [block @ cell_weights]
    for axis in range(cells.ndim):
        margins.append(unfold(cells, axis) @ flat_outer([*weights[:axis], *weights[axis + 1 :]]))
    return margins

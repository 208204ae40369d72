"""Dividing the rows into independent parts: those that one task can solve, and larger ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.engine.blocks import RowBlocks, regroup, split_rows
from big_trcm.engine.passes import Engine
from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.coupling import Coupling
from big_trcm.linalg.operators import Covariance, Diagonal, Identity
from big_trcm.linalg.parts import Part, all_groups, independent_parts

CELL_BYTES = 48
# Below this, passes over several blocks cost more than the second core gains.
_LARGEST_SINGLE_TASK = 2**22


@dataclass(frozen=True, eq=False)
class Coupled:
    """One component that spans blocks. ``blocks`` and ``coupling`` number its ``rows`` from 0."""

    rows: np.ndarray
    covariance: Covariance
    coupling: Coupling
    blocks: RowBlocks


@dataclass(frozen=True, eq=False)
class Division:
    """``blocks`` has a block for each covariance in ``alone``, then those of each of ``coupled``.

    An independent row is given unit variance, which changes neither its conditional mean nor its
    partial correlations.
    """

    blocks: RowBlocks
    alone: list[Covariance]
    coupled: list[Coupled]

    @property
    def peak_bytes(self) -> int:
        return CELL_BYTES * self.blocks.block_cells


def divide(engine: Engine, blocks: RowBlocks, covariance: Covariance, job: str) -> Division:
    """Regroup the rows, in one pass, unless the new blocks would be too large to solve."""
    width = blocks.shape[1]
    block_bytes, budget = engine.stages.fixed(
        "blocks", (engine.plan.block_bytes, engine.plan.budget)
    )
    height, fitting = max(1, block_bytes // (8 * width)), budget // (CELL_BYTES * width)
    single = max(1, min(_LARGEST_SINGLE_TASK // width, fitting // 2))
    most = max(fitting, 1) if isinstance(covariance, BlockDiagonal) else single
    alone: list[Part] = []
    large: list[Part] = []
    for rows, part in _parts(np.arange(covariance.size), covariance, height, most):
        (alone if len(rows) <= max(most, height) else large).append((rows, part))

    couplings = [Coupling.of(part) for _, part in large]
    cuts = [split_rows(coupling.banded_order(), height) for coupling in couplings]
    groups = [rows for rows, _ in alone]
    groups += [rows[at] for (rows, _), cut in zip(large, cuts, strict=True) for at in cut]
    engine.plan.concurrency(CELL_BYTES * max(map(len, groups)) * width, job)
    blocks = regroup(engine, blocks, groups)

    coupled, start = [], len(alone)
    for (rows, part), coupling, cut in zip(large, couplings, cuts, strict=True):
        handles = blocks.handles[start : start + len(cut)]
        own = replace(blocks, shape=(len(rows), width), rows=cut, handles=handles)
        coupled.append(Coupled(rows, part, coupling, own))
        start += len(cut)
    return Division(blocks, [part for _, part in alone], coupled)


def _parts(rows: np.ndarray, covariance: Covariance, height: int, most: int) -> Iterator[Part]:
    match covariance:
        case Identity() | Diagonal():
            yield from ((part, Identity(len(part))) for part in split_rows(rows, height))
        case BlockDiagonal():
            for members, block in all_groups(covariance):
                yield from _parts(rows[members], block, height, most)
        case _ if len(rows) <= most:
            yield rows, covariance
        case _:
            yield from ((rows[at], part) for at, part in independent_parts(covariance, height))

"""Whitening, coloring or any other linear map of a matrix in blocks, by its cheapest route.

The maps come from `big_trcm.linalg.roots`. Blocks hold no NaN, and float32 stays float32. A result
has the rows of its input in the same blocks, so the two can be read side by side.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from big_trcm.engine.blocks import RowBlocks, regroup, split_rows
from big_trcm.engine.handles import Kept, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.engine.strips import map_columns
from big_trcm.linalg.maps import Grouped, LowRankUpdate, Map, Scaling, apply_all, footprint
from big_trcm.linalg.operators import product, scale_rows

_JOB = "transforming"
_COPIES = 5


def apply_along_rows(engine: Engine, blocks: RowBlocks, act: Map) -> RowBlocks:
    """``act @ matrix``.

    A scaling is lazy. A low-rank update takes one pass, for a sum, and is then lazy. Independent
    groups are brought together, mapped, and sent back, and any other map meets strips of whole
    columns: two passes each.
    """
    return apply_along_axes(engine, blocks, [act])


def apply_along_axes(engine: Engine, blocks: RowBlocks, maps: Sequence[Map]) -> RowBlocks:
    """The first map acts along the rows, and the rest, if any, along the columns' axes."""
    act, *others = maps
    if not isinstance(act, Scaling | LowRankUpdate) and not _groups_fit(engine, blocks, act):
        on_rows, extra_bytes = partial(apply_all, maps=others), max(map(footprint, maps))
        return map_columns(engine, blocks, act, on_rows, label=_JOB, extra_bytes=extra_bytes)
    if isinstance(act, Grouped):
        members, acts = _packed(act, max(map(len, blocks.rows)))
        together = _mapped(engine, regroup(engine, blocks, members), acts, others)
        return regroup(engine, together, blocks.rows)
    if others:
        blocks = _mapped(engine, blocks, [None] * len(blocks.rows), others)
    if isinstance(act, Scaling):
        return blocks.deferred(_scale, [act.weights[rows] for rows in blocks.rows])
    assert isinstance(act, LowRankUpdate)
    return _low_rank(engine, blocks, act)


def _groups_fit(engine: Engine, blocks: RowBlocks, act: Map) -> bool:
    if not isinstance(act, Grouped) or sum(map(len, blocks.rows)) < act.size:
        return False
    cells = max(map(len, act.members), default=0) * blocks.shape[1]
    return len(blocks.rows) > 1 and cells * blocks.dtype.itemsize <= 2 * engine.plan.block_bytes


def _packed(act: Grouped, height: int) -> tuple[list[np.ndarray], list[Map | None]]:
    """Blocks of about this many rows that split no group, and the map of each."""
    sizes = np.array([len(members) for members in act.members], int)
    starts = np.cumsum(sizes) - sizes
    groups: list[np.ndarray] = []
    acts: list[Map | None] = []
    alone = np.ones(act.size, bool)
    for pack in np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(starts // height)) + 1):
        if len(pack):
            groups.append(np.concatenate([act.members[i] for i in pack]))
            local = [starts[i] - starts[pack[0]] + np.arange(sizes[i]) for i in pack]
            acts.append(Grouped(len(groups[-1]), local, [act.maps[i] for i in pack]))
            alone[groups[-1]] = False
    rest = split_rows(np.flatnonzero(alone), height) if alone.any() else []
    return groups + rest, acts + [None] * len(rest)


def _mapped(
    engine: Engine, blocks: RowBlocks, acts: Sequence[Map | None], others: Sequence[Map]
) -> RowBlocks:
    """A pass, as lazy blocks would each carry their own copy of the maps to the workers."""
    shelf = engine.shelf(blocks.nbytes)
    tasks = [(handle, act, others, shelf) for handle, act in zip(blocks.handles, acts, strict=True)]
    held = sum(map(footprint, others)) + max(footprint(act) if act else 0 for act in acts)
    peak_bytes = _COPIES * blocks.block_cells * blocks.dtype.itemsize + held
    handles = list(engine.map(_map_block, tasks, label=_JOB, peak_bytes=peak_bytes))
    return replace(blocks, handles=handles, shelves=(shelf,))


def _low_rank(engine: Engine, blocks: RowBlocks, act: LowRankUpdate) -> RowBlocks:
    tasks = [
        (act.right[at].T, block) for at, block in zip(blocks.rows, blocks.handles, strict=True)
    ]
    peak_bytes = _COPIES * blocks.block_cells * blocks.dtype.itemsize
    scores = engine.reduce(product, tasks, operator.add, label=_JOB, peak_bytes=peak_bytes)
    shelf = engine.shelf(scores.nbytes)
    updated = blocks.deferred(
        _update,
        [act.weights[rows] for rows in blocks.rows],
        [act.left[rows] for rows in blocks.rows],
        [shelf.put(scores)] * len(blocks.rows),
    )
    return replace(updated, shelves=(*blocks.shelves, shelf))


def _map_block(block: np.ndarray, act: Map | None, others: Sequence[Map], shelf: Shelf) -> Kept:
    block = apply_all(block, others)
    return shelf.put(block if act is None else act(block))


def _scale(block: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return scale_rows(weights, block)


def _update(
    block: np.ndarray, weights: np.ndarray, left: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    return scale_rows(weights, block) + product(left, scores)

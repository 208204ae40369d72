"""The kernel: the edges between two panels of lines.

A float32 product only rules pairs out, allowing for its worst rounding error. What remains is
computed and judged in float64, so the edges do not depend on how the lines fall into panels.
"""

from dataclasses import dataclass

import numpy as np

from big_trcm.covariance.components import connect, flattened
from big_trcm.covariance.pairwise import (
    Panel,
    Sums,
    exact_products,
    from_sums,
    rough_products,
    shared_sums,
)
from big_trcm.covariance.ranking import strength, strongest
from big_trcm.engine.pairs import Workspace
from big_trcm.linalg.compiled import compiled

Pairs = tuple[np.ndarray, np.ndarray]

# Above this share of a tile, a float64 matrix product is cheaper than one sum for each pair.
_DENSE = 1 / 8
# Correlations below this are zero but for rounding.
_NOISE = 1e-13
# Covers the rounding of the screen itself, and of `strength`.
_SLACK = 1e-5
_SMALLEST = 2.0**-40


@dataclass(frozen=True)
class Rule:
    """How the value of an edge is found, and which edges are kept.

    If only ``spanning`` ones are wanted, an edge may be dropped if others connect its ends.
    """

    n_observations: int
    correlation: bool
    min_periods: int
    threshold: float
    top_k: int | None
    spanning: bool = False


def edge_dtype(index: np.dtype) -> np.dtype:
    """The record of an edge, whose row is less than its column."""
    return np.dtype([("row", index), ("column", index), ("value", np.float64)])


def find_edges(left: Panel, right: Panel, workspace: Workspace, rule: Rule) -> np.ndarray:
    """The edges that join a line of one panel to a line of the other and reach either's floor."""
    if not (left.has_gaps or right.has_gaps):
        upper = left is right and not rule.top_k
        products, error = rough_products(left, right, workspace, upper=upper)
        freedom = rule.n_observations - 1
        pairs = _candidates(products, error, freedom, left, right, workspace, rule.top_k)
        if rule.spanning:
            least = (np.abs(products[pairs]) - error) * (1 - _SLACK) / freedom
            pairs = _connecting(pairs, least, left, right)
        if len(pairs[0]) <= _DENSE * products.size:
            return _judge(pairs, exact_products(left, right, pairs) / freedom, left, right, rule)
    sums = shared_sums(left, right, rule.correlation)
    return edges_from_sums(sums, left, right, workspace, rule)


def edges_from_sums(
    sums: Sums, left: Panel, right: Panel, workspace: Workspace, rule: Rule
) -> np.ndarray:
    """As `find_edges`, given the panels' `shared_sums`."""
    tile = from_sums(sums, rule.n_observations, rule.min_periods)
    pairs = _candidates(tile.astype(np.float32), 0.0, 1, left, right, workspace, rule.top_k)
    return _judge(pairs, tile[pairs], left, right, rule)


def _candidates(
    tile: np.ndarray,
    error: float,
    divisor: int,
    left: Panel,
    right: Panel,
    workspace: Workspace,
    top_k: int | None,
) -> Pairs:
    """The pairs that may be edges, if ``tile`` is ``divisor`` times the scores' covariances."""
    # In units of the largest scales, which float32 can hold whatever the data's units.
    row_unit, column_unit = left.scale.max() or 1.0, right.scale.max() or 1.0
    scales = [_narrow(left.scale / row_unit), _narrow(right.scale / column_unit)]
    with np.errstate(over="ignore"):
        floors = [side.floor / (row_unit * column_unit) * divisor for side in (left, right)]
        floors = [(floor * (1 - _SLACK)).astype(np.float32) for floor in floors]
    passing = workspace.empty("passing", tile.shape, bool)
    _screen(tile, np.float32(error), scales[0], scales[1], floors[0], floors[1], passing)
    if top_k and np.count_nonzero(passing) > 4 * top_k * sum(tile.shape):
        # The tile alone shows that most of these are not among the strongest.
        least = np.abs(tile) - np.float32(error)
        least *= (scales[0] * (scales[0] > _SMALLEST) * (1 - _SLACK))[:, None]
        least *= scales[1] * (scales[1] > _SMALLEST)
        floors[0] = np.maximum(floors[0], _exceeded(least, top_k))
        floors[1] = floors[0] if left is right else np.maximum(floors[1], _exceeded(least.T, top_k))
        _screen(tile, np.float32(error), scales[0], scales[1], floors[0], floors[1], passing)
    rows, columns = np.divmod(np.flatnonzero(passing), tile.shape[1])
    upper = rows < columns if left is right else slice(None)
    return rows[upper], columns[upper]


def _connecting(pairs: Pairs, least: np.ndarray, left: Panel, right: Panel) -> Pairs:
    """A forest of the pairs that are surely edges, and the others that might join its trees.

    ``least`` is a lower bound on the size of each pair's covariance of scores.
    """
    i, j = pairs
    sure = least * left.scale[i] * right.scale[j] > np.minimum(left.floor[i], right.floor[j])
    sure &= least > _NOISE
    others = j if left is right else j + len(left.scale)
    trees = np.arange(len(left.scale) + len(right.scale))
    kept = np.zeros(len(i), bool)
    kept[sure] = connect(trees, i[sure], others[sure])
    trees = flattened(trees)
    kept |= trees[i] != trees[others]
    return i[kept], j[kept]


def _narrow(scale: np.ndarray) -> np.ndarray:
    """Scales in float32. Raising those that might underflow only lets more pairs through."""
    return np.where(scale > 0, np.maximum(scale, _SMALLEST), 0).astype(np.float32)


def _exceeded(values: np.ndarray, k: int) -> np.ndarray | float:
    """For each row, a level that ``k`` entries reach besides the line's own variance."""
    return np.partition(values, -k - 1)[:, -k - 1] if values.shape[1] > k else 0.0


def _judge(pairs: Pairs, scores: np.ndarray, left: Panel, right: Panel, rule: Rule) -> np.ndarray:
    i, j = pairs
    if rule.correlation:
        scores = scores.clip(-1, 1)
    values = scores * (left.scale[i] * right.scale[j])
    kept = strength(values) >= np.minimum(left.floor[i], right.floor[j])
    kept &= np.abs(scores) > _NOISE
    i, j, values = i[kept], j[kept], values[kept]
    rows, columns = left.band.rows, right.band.rows
    offset = 0 if left is right else len(rows)
    if rule.top_k and len(values) > rule.top_k * (len(rows) + len(columns)):
        kept, _ = strongest(i, j + offset, values, np.concatenate([rows, columns]), rule.top_k)
        i, j, values = i[kept], j[kept], values[kept]
    if rule.spanning:
        kept = connect(np.arange(len(rows) + len(columns)), i, j + offset)
        i, j, values = i[kept], j[kept], values[kept]
    edges = np.empty(len(values), edge_dtype(rows.dtype))
    edges["row"], edges["column"] = np.minimum(rows[i], columns[j]), np.maximum(rows[i], columns[j])
    edges["value"] = values
    return edges


@compiled
def _screen(
    tile: np.ndarray,
    error: np.float32,
    row_scale: np.ndarray,
    column_scale: np.ndarray,
    row_floor: np.ndarray,
    column_floor: np.ndarray,
    passing: np.ndarray,
) -> None:
    for i in range(tile.shape[0]):
        scale, floor = row_scale[i], row_floor[i]
        for j in range(tile.shape[1]):
            most = (abs(tile[i, j]) + error) * scale * column_scale[j]
            passing[i, j] = most > min(floor, column_floor[j])

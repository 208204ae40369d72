"""The passes that find the edges: sizing tiles, estimating, and visiting every pair of panels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from big_trcm.covariance.components import connect, flattened
from big_trcm.covariance.pairwise import Panel, shared_sums
from big_trcm.covariance.ranking import strength, strongest
from big_trcm.covariance.thresholding import Rule, edge_dtype, edges_from_sums, find_edges
from big_trcm.data.labelled import Labelled
from big_trcm.engine.batches import as_one_pass, batch_size
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.handles import Kept, Shelf, load
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.memory import MemoryBudgetError, MemoryPlan
from big_trcm.engine.pairs import Band, Workspace, cut_into_bands, map_pairs, select_rows
from big_trcm.engine.passes import Engine
from big_trcm.engine.rebanding import fixed_bands
from big_trcm.linalg.sums import add_each

# A task's peak memory for each pair of lines, if all have gaps and all are edges, and for each
# cell of a tile of the data.
PAIR_BYTES = 120
_CELL_BYTES = 80
# The products of the tallest panels still fit in cache. At a power of two, transposing is slow.
_TALLEST, _SHORTEST = 1500, 16
# The driver's peak for each edge, while the CSR array is built.
EDGE_BYTES = 80
_SAMPLE_LINES = 512
# Below this share of all lines, comparing some with all is cheaper than finishing the triangle.
_FEW_LINES = 1 / 4
REMEDY = "Pass out= a store to stream them to, raise the threshold, pass top_k="


class Banded(NamedTuple):
    """Bands that suit the budget, the positions of their columns, and the peak bytes of a task."""

    bands: list[Band]
    columns: np.ndarray
    peak_bytes: int


def read_bands(engine: Engine, x: Labelled, layout: Layout) -> Banded:
    """The rows of the layout."""
    transpose = reads_columns(engine.plan, layout)
    blocks = row_blocks(engine, x.values, layout.transposed if transpose else layout, x.dtype)
    return as_bands(engine, blocks, transpose=transpose)


def reads_columns(plan: MemoryPlan, layout: Layout) -> bool:
    """Whether the lines are so long that they are better read across."""
    n_lines, length = layout.matrix_shape
    (_, width), _ = tile_plan(plan, n_lines, length)
    return length > max(n_lines, width)


def as_bands(engine: Engine, blocks: RowBlocks, *, transpose: bool) -> Banded:
    """The rows of the blocks, or their columns."""
    shape, peak_bytes = tile_plan(engine.plan, *blocks.shape[:: -1 if transpose else 1])
    engine.plan.concurrency(peak_bytes, "comparing lines")
    columns = np.concatenate(blocks.rows) if transpose else np.arange(blocks.shape[1])
    return Banded(cut_into_bands(engine, blocks, shape, transpose=transpose), columns, peak_bytes)


def tile_plan(plan: MemoryPlan, n_lines: int, length: int) -> tuple[tuple[int, int], int]:
    """The shape of a tile, and the peak bytes of a task."""
    # The other half of the budget is for tiles that are kept in memory.
    room = plan.budget // (2 * plan.threads)
    side = min(max(math.isqrt(room // (PAIR_BYTES + _CELL_BYTES)), _SHORTEST), _TALLEST)
    height = min(n_lines, side)
    width = min(length, side**2 // height)
    return (height, width), height * (height * PAIR_BYTES + width * _CELL_BYTES)


def too_many_edges(count: str, nbytes: int, budget: int, remedy: str) -> MemoryBudgetError:
    return MemoryBudgetError(
        f"The result has {count} edges, which need {nbytes / 1e6:,.1f} MB, but the budget is "
        f"{budget / 1e6:,.1f} MB. {remedy}, or raise memory=."
    )


@dataclass(frozen=True, eq=False)
class EdgeSearch:
    """The bands of a matrix, the `Panel` fields of all its lines, and the rule for edges."""

    engine: Engine
    bands: list[Band]
    moments: np.ndarray
    scale: np.ndarray
    rule: Rule
    peak_bytes: int

    @property
    def edge_dtype(self) -> np.dtype:
        return edge_dtype(self.bands[0].rows.dtype)

    def edges(self, seed: int, *, streaming: bool) -> Iterator[np.ndarray]:
        """The edges in pieces of bounded size.

        Unless they are for ``streaming``, refuses as soon as it is clear that all of them
        together will not fit in the budget.
        """
        n_usable, budget = int(np.count_nonzero(self.scale)), self.engine.plan.budget
        worst_bytes = math.comb(n_usable, 2) * self.edge_dtype.itemsize
        room = math.inf if streaming else budget // EDGE_BYTES
        fewest = 0
        if not self.rule.top_k and math.comb(n_usable, 2) * EDGE_BYTES > budget:
            estimate, fewest = self.estimate(seed)
            if fewest > room:
                raise too_many_edges(f"about {estimate:,}", estimate * EDGE_BYTES, budget, REMEDY)
        # An estimate may be wrong, so edges wait in scratch unless even the worst case fits.
        if self.engine.fits(worst_bytes):
            shelf = self.engine.shelf(worst_bytes)
        else:
            shelf = self.engine.scratch_shelf(fewest * self.edge_dtype.itemsize)
        if self.rule.top_k:
            yield self._in_fixed_bands()._strongest(shelf)
            return
        count = 0
        for piece in self._in_fixed_bands()._in_batches(shelf):
            count += piece.shape[0]
            if count > room:
                raise too_many_edges(f"at least {count:,}", count * EDGE_BYTES, budget, REMEDY)
            yield load(piece)

    def estimate(self, seed: int) -> tuple[int, int]:
        """The number of edges above the threshold, from a sample of lines, and a lower bound."""
        usable = np.flatnonzero(self.scale)
        size = min(_SAMPLE_LINES, len(usable) // 4)
        if size < 2:
            return 0, 0
        wanted = np.zeros(len(self.scale), bool)
        wanted[np.random.default_rng(seed).choice(usable, size, replace=False)] = True
        degrees = np.zeros(len(wanted))
        for edges in replace(self, bands=select_rows(self.bands, wanted))._above_threshold(Shelf()):
            np.add.at(degrees, np.concatenate([load(edges)["row"], load(edges)["column"]]), 1)
        shares = degrees[wanted] / (size - 1)
        n_pairs = math.comb(len(usable), 2)
        # Edges come in clusters, so the standard error is that of the lines' degrees.
        error = 2 * shares.std(ddof=1) / math.sqrt(size)
        return round(n_pairs * shares.mean()), round(n_pairs * max(shares.mean() - 3 * error, 0))

    def components(self) -> np.ndarray:
        """Label each line with the first of those that edges above the threshold connect it to.

        Edges are not kept. Once most lines are connected, pairs of those can add nothing, so a
        graph with a giant component takes far fewer than all pairs.
        """
        search = replace(self._in_fixed_bands(), rule=replace(self.rule, spanning=True))
        usable, n_bands = self.scale > 0, len(search.bands)

        def absorb(pieces: Iterator[Kept]) -> np.ndarray:
            for edges in map(load, pieces):
                connect(labels, edges["row"].astype(np.intp), edges["column"].astype(np.intp))
            return flattened(labels)

        rounds = search._rounds(first=2)
        with self.engine.stages.stage("finding components") as stage:
            labels, reached = stage.restore((np.arange(len(self.scale)), 0))
            for offsets in _from(reached, rounds):
                outside = usable & (labels != np.bincount(labels).argmax())
                if offsets.start and outside.sum() <= _FEW_LINES * usable.sum():
                    labels = absorb(search._touching(outside)) if outside.any() else labels
                    stage.keep((labels, n_bands), last=True)
                    break
                absorb(search._visit(offsets, self._floor(), Shelf()))
                stage.keep((labels, offsets.stop), last=offsets.stop == n_bands)
        return labels

    def _in_fixed_bands(self) -> "EdgeSearch":
        """Bands from a run with more memory are taller, and need more for each pair."""
        bands = fixed_bands(self.engine, self.bands)
        then, now = (max(len(band.rows) for band in each) for each in (bands, self.bands))
        return replace(self, bands=bands, peak_bytes=int(self.peak_bytes * max(then / now, 1) ** 2))

    def _panel(self, band: Band, floor: np.ndarray) -> Panel:
        moments, scale = self.moments[band.rows], self.scale[band.rows]
        has_gaps = bool(np.any(moments["count"][scale > 0] < self.rule.n_observations))
        return Panel(band, moments, scale, floor[band.rows], has_gaps)

    def _rounds(self, first: int) -> list[range]:
        """Distances between panels, in runs that each take about as long as all before, or with
        a checkpoint no longer than a batch."""
        rounds, start = [], 0
        while start < len(self.bands):
            stop = min(max(2 * start, first), self._batch(start).stop)
            rounds.append(range(start, stop))
            start = stop
        return rounds

    def _batch(self, start: int) -> range:
        """The distances from ``start`` on that are visited before progress is kept."""
        n_bands = len(self.bands)
        n_pairs = np.cumsum(np.arange(n_bands - start, 0, -1))
        size = batch_size(self.engine, math.comb(n_bands + 1, 2))
        # What is left over joins the last batch, as a few pairs could not occupy the threads.
        count = np.searchsorted(n_pairs, size) + 1 if n_pairs[-1] >= 2 * size else len(n_pairs)
        return range(start, start + count)

    def _touching(self, wanted: np.ndarray) -> Iterator[Kept]:
        """The edges with an end among the wanted lines, some of them twice or as loops."""
        scattered = select_rows(self.bands, wanted)
        shelf = self.engine.shelf(8 * int(wanted.sum()) * self.rule.n_observations)
        tasks = [(shelf, tile) for band in scattered for tile in band.tiles]
        kept = self.engine.map(Shelf.put, tasks, label="gathering", peak_bytes=self.peak_bytes)
        tiles = iter(list(kept))
        bands = [Band(band.rows, [next(tiles) for _ in band.tiles], shelf) for band in scattered]
        n_own = len(bands)
        pairs = [(i, n_own + j) for i in range(n_own) for j in range(len(self.bands))]
        return self._compare([*bands, *self.bands], pairs, self._floor(), Shelf())

    def _above_threshold(self, shelf: Shelf) -> Iterator[Kept]:
        return self._visit(range(len(self.bands)), self._floor(), shelf)

    def _in_batches(self, shelf: Shelf) -> Iterator[Kept]:
        """The same edges. With a checkpoint, each batch is a stage that keeps its own."""
        if not self.engine.stages.is_recording:
            yield from self._above_threshold(shelf)
            return

        def visit(offsets: range) -> tuple[int, list[Kept], Shelf]:
            return offsets.stop, list(self._visit(offsets, self._floor(), shelf)), shelf

        reached = 0
        with as_one_pass(self.engine):
            while reached < len(self.bands):
                work = partial(visit, self._batch(reached))
                reached, pieces, _holder = self.engine.stages.once("comparing lines", work)
                yield from pieces

    def _strongest(self, shelf: Shelf) -> np.ndarray:
        """The edges among the ``top_k`` of either end.

        Each round looks at as many pairs as all before it, and only for edges that beat what
        those found, so it turns up about ``top_k`` for each line.
        """
        rounds = self._rounds(first=1)
        with self.engine.stages.stage("ranking edges") as stage:
            best, floor, reached = stage.restore((np.empty(0, self.edge_dtype), self._floor(), 0))
            for offsets in _from(reached, rounds):
                pieces, size = [], 0
                for piece in self._visit(offsets, floor, shelf):
                    pieces.append(load(piece))
                    size += piece.shape[0]
                    if size > len(best) + len(floor):
                        best, _ = self._prune([best, *pieces])
                        pieces, size = [], 0
                best, weakest = self._prune([best, *pieces])
                floor = np.maximum(floor, weakest)
                stage.keep((best, floor, offsets.stop))
        return best

    def _floor(self) -> np.ndarray:
        return np.full(len(self.scale), np.nextafter(strength(self.rule.threshold), np.inf))

    def _prune(self, pieces: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        assert self.rule.top_k
        edges, positions = np.concatenate(pieces), np.arange(len(self.scale))
        ends = edges["row"], edges["column"]
        kept, weakest = strongest(*ends, edges["value"], positions, self.rule.top_k)
        return edges[kept], weakest

    def _visit(self, offsets: range, floor: np.ndarray, shelf: Shelf) -> Iterator[Kept]:
        """The edges of the pairs of panels that lie this far apart."""
        pairs = [(i, i + step) for step in offsets for i in range(len(self.bands) - step)]
        return self._compare(self.bands, pairs, floor, shelf)

    def _compare(
        self, bands: list[Band], pairs: list[tuple[int, int]], floor: np.ndarray, shelf: Shelf
    ) -> Iterator[Kept]:
        panels = [self._panel(band, floor) for band in bands]
        usable = [panel.scale.any() for panel in panels]
        pairs = [(i, j) for i, j in pairs if usable[i] and usable[j]]
        n_threads = self.engine.plan.threads * self.engine.plan.workers
        n_parts = min(n_threads, len(self.bands[0].tiles))
        if len(pairs) < n_parts:
            found = (self._in_parts(panels[i], panels[j], n_parts) for i, j in pairs)
            return (shelf.put(edges) for edges in found if len(edges))
        pieces = map_pairs(
            self.engine,
            _shelve_edges,
            panels,
            np.array(pairs),
            self.rule,
            shelf,
            label="comparing lines",
            peak_bytes=self.peak_bytes,
        )
        return (piece for piece in pieces if piece is not None)

    def _in_parts(self, left: Panel, right: Panel, n_parts: int) -> np.ndarray:
        """Share one pair's observations among the threads, when there are too few pairs."""
        tasks = []
        for start in range(n_parts):
            first = replace(left, band=left.band.part(start, n_parts))
            second = (
                first if left is right else replace(right, band=right.band.part(start, n_parts))
            )
            tasks.append((first, second, self.rule.correlation))
        sums = self.engine.reduce(
            shared_sums, tasks, add_each, label="comparing lines", peak_bytes=self.peak_bytes
        )
        return edges_from_sums(sums, left, right, Workspace(), self.rule)


def _from(start: int, rounds: list[range]) -> list[range]:
    return [range(max(each.start, start), each.stop) for each in rounds if each.stop > start]


def _shelve_edges(
    left: Panel, right: Panel, workspace: Workspace, rule: Rule, shelf: Shelf
) -> Kept | None:
    edges = find_edges(left, right, workspace, rule)
    return shelf.put(edges) if len(edges) else None

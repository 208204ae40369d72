"""The graphical lasso's view of observations in bands: their covariance, a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from big_trcm.covariance.components import batches
from big_trcm.covariance.edge_search import Banded, EdgeSearch
from big_trcm.covariance.glasso_exact import packed, solve_path
from big_trcm.covariance.glasso_fitting import solver_bytes
from big_trcm.covariance.glasso_solution import Solution, Stopping, joined, joined_paths
from big_trcm.covariance.maxdet import LocalFit, factor_rows
from big_trcm.covariance.maxdet_search import find_families
from big_trcm.covariance.pairwise import Panel, Sums, from_sums, shared_sums
from big_trcm.covariance.sparse import check_range, choose_min_periods
from big_trcm.covariance.standardizing import (
    about_zero,
    add_local_products,
    deviations,
    line_moments,
)
from big_trcm.covariance.thresholding import Rule
from big_trcm.engine.blocks import split_rows
from big_trcm.engine.handles import Deferred
from big_trcm.engine.pairs import Band, select_rows
from big_trcm.engine.passes import Engine
from big_trcm.linalg.sums import add_each

T = TypeVar("T")

# A task may gather this many bands' worth of lines, within the peak of a pair of panels.
_BANDS_PER_TASK = 8
# A batch's sums over shared observations, for each pair of lines with gaps.
GAPPY_BYTES = 120


@dataclass(frozen=True, eq=False)
class StreamedMoments:
    """The covariances of the lines of a ``search``, whose observations lie at ``columns``."""

    search: EdgeSearch
    columns: np.ndarray

    @classmethod
    def of_samples(cls, engine: Engine, banded: Banded, correlation: bool) -> Self:
        """What `sparse_covariance` would find. Empty and constant lines get variance zero."""
        moments = line_moments(engine, banded.bands, banded.peak_bytes)
        min_periods = choose_min_periods(None, int(moments["count"].max()))
        spread = np.where(moments["count"] < min_periods, 0, deviations(moments))
        scale = np.sign(spread) if correlation else check_range(spread)
        rule = Rule(len(banded.columns), correlation, min_periods, 0.0, None)
        search = EdgeSearch(engine, banded.bands, moments, scale, rule, banded.peak_bytes)
        return cls(search, banded.columns)

    @classmethod
    def of_centred(cls, engine: Engine, banded: Banded, size: int) -> Self:
        """The mean products of ``size`` lines. Those in no band are zero."""
        found = about_zero(line_moments(engine, banded.bands, banded.peak_bytes))
        moments = np.concatenate([found, np.zeros(size - len(found), found.dtype)])
        scale = moments["norm"] / np.sqrt(np.maximum(moments["count"], 1))
        rule = Rule(len(banded.columns), False, 2, 0.0, None)
        search = EdgeSearch(engine, banded.bands, moments, scale, rule, banded.peak_bytes)
        return cls(search, banded.columns)

    @property
    def engine(self) -> Engine:
        return self.search.engine

    @property
    def variances(self) -> np.ndarray:
        return self.search.scale**2

    @property
    def height(self) -> int:
        return max(len(band.rows) for band in self.search.bands)

    def components(self, alpha: float, active: np.ndarray) -> np.ndarray:
        search = self.search
        scale = search.scale * active
        if not self._has_gaps(np.flatnonzero(scale)):
            scale *= scale * scale.max() > alpha
        return replace(search, scale=scale, rule=replace(search.rule, threshold=alpha)).components()

    def solve(
        self, groups: list[np.ndarray], alphas: Sequence[float], stopping: Stopping
    ) -> Iterator[list[Solution]]:
        groups = packed(groups)
        runs = batches(groups, self.height // 2 + 1)
        tasks = [
            (self.panel(np.concatenate(run)), run, self.search.rule, alphas, stopping)
            for run in runs
        ]
        gappy = max((len(group) for group in groups if self._has_gaps(group)), default=0)
        peak_bytes = max(self.search.peak_bytes, solver_bytes(groups), GAPPY_BYTES * gappy**2)
        return self.engine.map(_solve, tasks, label="solving", peak_bytes=peak_bytes)

    def approximate(self, members: np.ndarray, fit: LocalFit, seed: int) -> Solution:
        if self._has_gaps(members):
            raise ValueError(
                f"At alpha={fit.alpha:g} a component has {len(members):,} variables, which is more "
                "than max_exact, and it has gaps, which the approximation does not allow. Fill "
                "them with big_trcm.impute, or raise alpha or max_exact."
            )
        groups = find_families(self.search, self.columns, members, fit.alpha, seed)
        # Neighbors tend to lie near each other, so runs of positions share most of theirs.
        parts = split_rows(groups[np.argsort(members)], self.height * 2)
        return joined(self.map_groups(_factor, parts, self.search.rule, fit, label="regressing"))

    def rows(self, chosen: np.ndarray) -> np.ndarray:
        search, few = self.search, self.panel(chosen)
        tasks = [(few, self._describe(band), search.rule) for band in search.bands]
        found = self.engine.map(_between, tasks, label="checking", peak_bytes=search.peak_bytes)
        rows = np.zeros((len(chosen), len(search.scale)))
        for band, block in zip(search.bands, found, strict=True):
            rows[:, band.rows] = block[places_in(few, chosen)]
        return rows

    def panel(self, lines: np.ndarray) -> Panel:
        """These lines in the order of the bands, to be gathered by the task that reads them."""
        wanted = np.zeros(len(self.search.scale), bool)
        wanted[lines] = True
        parts = select_rows(self.search.bands, wanted)
        stacks = zip(*(part.tiles for part in parts), strict=True)
        tiles = [Deferred(_stack, stack) for stack in stacks]
        rows = np.concatenate([part.rows for part in parts])
        return self._describe(Band(rows, tiles, parts[0].shelf))

    def map_groups(
        self, kernel: Callable[..., T], parts: list[np.ndarray], *shared: Any, label: str
    ) -> Iterator[T]:
        """Yield ``kernel(panel, groups, *shared)`` for runs of the rows of ``parts``, in order.

        A row lists lines, or −1. The panel has all those of its run, and no more than fit.
        """
        tasks, waiting = [], parts[::-1]
        while waiting:
            groups = waiting.pop()
            lines = np.unique(groups[groups >= 0])
            if len(lines) > _BANDS_PER_TASK * self.height and len(groups) > 1:
                waiting += np.array_split(groups, 2)[::-1]
            else:
                tasks.append((self.panel(lines), groups, *shared))
        return self.engine.map(kernel, tasks, label=label, peak_bytes=self.search.peak_bytes)

    def _describe(self, band: Band) -> Panel:
        moments, scale = self.search.moments[band.rows], self.search.scale[band.rows]
        return Panel(band, moments, scale, np.zeros(0), self._has_gaps(band.rows[scale > 0]))

    def _has_gaps(self, lines: np.ndarray) -> bool:
        return bool((self.search.moments["count"][lines] < len(self.columns)).any())


def places_in(panel: Panel, lines: np.ndarray) -> np.ndarray:
    """Where these lines are in the panel. −1 stays −1."""
    order = np.argsort(panel.band.rows)
    return np.where(lines < 0, -1, order[np.searchsorted(panel.band.rows, lines, sorter=order)])


def _stack(*tiles: np.ndarray) -> np.ndarray:
    return np.concatenate(tiles)


def _between(left: Panel, right: Panel, rule: Rule) -> np.ndarray:
    return _covariances(shared_sums(left, right, rule.correlation), left.scale, right.scale, rule)


def _covariances(
    sums: Sums, row_scale: np.ndarray, column_scale: np.ndarray, rule: Rule
) -> np.ndarray:
    return from_sums(sums, rule.n_observations, rule.min_periods) * np.outer(
        row_scale, column_scale
    )


def _solve(
    panel: Panel, batch: list[np.ndarray], rule: Rule, alphas: Sequence[float], stopping: Stopping
) -> list[Solution]:
    cuts = np.cumsum([len(group) for group in batch])[:-1]
    places = np.split(places_in(panel, np.concatenate(batch)), cuts)
    totals: dict[int, Sums] = {}
    for tile in panel.band:
        for k, within in enumerate(places):
            moments = panel.moments[within]
            band = replace(panel.band, rows=within, tiles=[tile[within]])
            has_gaps = bool((moments["count"] < rule.n_observations).any())
            part = Panel(band, moments, panel.scale[within], panel.floor, has_gaps)
            sums = shared_sums(part, part, rule.correlation)
            totals[k] = add_each(totals[k], sums) if k in totals else sums
    paths = []
    for k, within in enumerate(places):
        scale = panel.scale[within]
        matrix = _covariances(totals.pop(k), scale, scale, rule)
        np.fill_diagonal(matrix, scale**2)
        paths.append(solve_path(matrix, np.arange(len(matrix)), alphas, stopping))
    return joined_paths(paths, batch)


def _factor(panel: Panel, groups: np.ndarray, rule: Rule, fit: LocalFit) -> Solution:
    places = places_in(panel, groups)
    grams = np.zeros((*groups.shape, groups.shape[1]))
    for tile in panel.band:
        add_local_products(tile, panel.moments, places, grams)
    scale = panel.scale[places] / np.sqrt(rule.n_observations - 1)
    grams *= scale[:, :, None]
    grams *= scale[:, None, :]
    return factor_rows(groups, grams, fit)

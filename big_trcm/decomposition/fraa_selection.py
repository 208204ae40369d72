"""Choosing the rank and the number of clusters on held-out cells of a sample of rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from big_trcm.data.holdout import hold_out
from big_trcm.data.survey import Survey, survey
from big_trcm.decomposition.fraa_clusters import complete_clusters
from big_trcm.decomposition.fraa_completion import Fit, Settings, complete
from big_trcm.engine.blocks import RowBlocks, take_rows
from big_trcm.engine.handles import load
from big_trcm.engine.passes import Engine

#: The search may take this many times the sample's size.
SAMPLE_COPIES = 24
_SAMPLE_CELLS = 2**20
_FEWEST_ROWS = 256
_SEARCH_RTOL = 1e-3
_SEARCH_ITERATIONS = 100
_WORTHWHILE = 0.998
_PATIENCE = 3
_ROWS_PER_CLUSTER = 20


def sample_size(n_columns: int) -> int:
    return max(_SAMPLE_CELLS // n_columns, _FEWEST_ROWS)


def sample_rows(engine: Engine, blocks: RowBlocks, found: Survey, seed: int) -> np.ndarray:
    """Rows with data, chosen by position and seed alone."""
    rows = np.flatnonzero(found.row_counts)
    count = sample_size(blocks.shape[1])
    if count < len(rows):
        rows = np.sort(np.random.default_rng(seed).choice(rows, count, replace=False))
    return take_rows(engine, blocks, rows)


@dataclass(frozen=True, eq=False)
class Validation:
    """A sample with some cells hidden, and the errors that candidates make on them."""

    engine: Engine
    truth: np.ndarray
    held: np.ndarray
    blocks: RowBlocks
    found: Survey
    settings: Settings
    #: The error of each rank that was tried without clusters.
    by_rank: dict[int, float] = field(default_factory=dict)
    _fits: dict[int, Fit] = field(default_factory=dict)

    @classmethod
    def of(cls, engine: Engine, sample: np.ndarray, settings: Settings) -> "Validation":
        sample = np.ascontiguousarray(sample[:, ~np.isnan(sample).all(axis=0)])
        held = hold_out(np.isnan(sample), settings.seed)
        rest = np.where(held, np.nan, sample)
        blocks = RowBlocks(rest.shape, rest.dtype, [np.arange(len(rest))], [rest])
        # The sample is the same under any budget, and so may exceed a very small one.
        local = engine.on_driver()
        local.plan = replace(local.plan, budget=max(local.plan.budget, SAMPLE_COPIES * rest.nbytes))
        quick = replace(settings, rtol=_SEARCH_RTOL, max_iter=_SEARCH_ITERATIONS)
        return cls(local, sample, held, blocks, survey(local, blocks), quick)

    def error(self, rank: int, n_clusters: int = 1, cluster_rank: int = 0) -> float:
        """The root mean square error on the hidden cells; NaN if none could be spared."""
        if not self.held.any():
            return np.nan
        if rank not in self._fits:
            self._fits[rank] = complete(self.engine, self.blocks, self.found, rank, self.settings)
        fit, rest = self._fits[rank], load(self.blocks.handles[0])
        filled = fit.filled(self.blocks)
        if n_clusters > 1:
            filled = complete_clusters(
                self.engine, self.blocks, rest, fit, n_clusters, cluster_rank, self.settings
            ).filled
        total = 0.0
        for rows, block in zip(filled.rows, filled.handles, strict=True):
            held = self.held[rows]
            errors = load(block)[held] - self.truth[rows][held]
            total += np.sum((errors / fit.unit) ** 2, dtype=float)
        error = float(np.sqrt(total / self.held.sum()) * fit.unit)
        if n_clusters == 1:
            self.by_rank[rank] = error
        return error

    def best_rank(self) -> int:
        return _search(self.error, min(self.truth.shape) - 1, self._exact)

    def best_clusters(self, rank: int, n_clusters: int | None, ranks: list[int]) -> tuple[int, int]:
        """The best number of clusters, unless it is given, with the best of ``ranks`` in them."""
        error = functools.cache(functools.partial(self.error, rank))
        most, best = len(self.truth) // _ROWS_PER_CLUSTER, (n_clusters or 1, ranks[0])
        for inner in ranks:
            count = n_clusters
            if count is None:
                doublings = _search(
                    lambda step, inner=inner: error(2 ** (step - 1), inner),  # type: ignore[misc]
                    most.bit_length(),
                    self._exact,
                )
                count = 2 ** (doublings - 1)
            if error(count, inner) < _WORTHWHILE * error(*best):
                best = count, inner
        return best

    @property
    def _exact(self) -> float:
        """An error so small that the differences below it are rounding."""
        size = np.abs(self.truth[~np.isnan(self.truth)]).max()
        return float(size * max(np.finfo(self.truth.dtype).eps, 1e-8))


def _search(error: Callable[[int], float], most: int, exact: float) -> int:
    """Walk up from 1 in growing steps until the error stops falling, then look beside the best."""
    error = functools.cache(error)
    best, candidate, misses = 1, 2, 0
    while candidate <= most and misses < _PATIENCE and error(best) > exact:
        better = error(candidate) < _WORTHWHILE * error(best)
        best, misses = (candidate, 0) if better else (best, misses + 1)
        candidate += max(1, candidate // 4)
    step = best // 4
    while step > 1:
        step = (step + 1) // 2
        for candidate in (best - step, min(best + step, most)):
            if error(best) > exact and error(candidate) < _WORTHWHILE * error(best):
                best = candidate
        while error(best - 1) <= exact:
            best -= 1
    return best

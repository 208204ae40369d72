"""One pass: check every score at many points of the path, and bring back the next candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse

from big_trcm.engine.sweeps import Sweeper
from big_trcm.regression.scoring import Probe, Sieve, dense_scores, sparse_scores

_CACHED_CELLS = 2**17
_NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True, eq=False)
class Candidates:
    """The predictors that a path should watch next, with their values on every sample."""

    numbers: np.ndarray
    #: The logarithm of the largest score at any point, in spreads.
    promise: np.ndarray
    #: The first point at which the score passes γ.
    breach: np.ndarray
    values: np.ndarray

    def best(self, n_wanted: int, n_urgent: int) -> np.ndarray:
        """The positions of the most promising, and of the first to pass γ."""
        promising = np.lexsort((self.numbers, -self.promise))
        breaching = promising[self.breach[promising] < _NEVER]
        urgent = breaching[np.argsort(self.breach[breaching], kind="stable")]
        return np.union1d(promising[:n_wanted], urgent[:n_urgent])

    def merged(self, other: Self, n_wanted: int) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        both = type(self)(*map(np.concatenate, pairs))
        keep = both.best(n_wanted, n_wanted // 2)
        return type(self)(*(part[keep] for part in vars(both).values()))

    @property
    def first_breach(self) -> int | None:
        return None if (first := int(self.breach.min())) == _NEVER else first


@dataclass(frozen=True, eq=False)
class Findings:
    """The candidates of each probe. Adding keeps the best, so a pass's results stay small."""

    candidates: list[Candidates]
    n_wanted: list[int]
    #: The first predictor with a gap or an infinity.
    unusable: int | None

    def __add__(self, other: Self) -> Self:
        merged = map(Candidates.merged, self.candidates, other.candidates, self.n_wanted)
        found = [each.unusable for each in (self, other) if each.unusable is not None]
        return type(self)(list(merged), self.n_wanted, min(found, default=None))


def screen(source: Sweeper, probes: Sequence[Probe]) -> Findings:
    """Run the probes over a matrix of (predictors, samples), in one pass."""
    n_predictors, n_samples = source.tiles.shape
    cells = min(max(_CACHED_CELLS, 64 * n_samples), source.engine.plan.block_bytes // 16)
    weights = sum(probe.score.nbytes + probe.information.nbytes for probe in probes)
    rows = sum(min(2 * probe.n_wanted, n_predictors) for probe in probes)
    return source.sweep(
        _screen_band,
        source.tiles.rows,
        _Request(probes, [Sieve.of(probe) for probe in probes], n_predictors, cells),
        label="checking scores",
        extra_bytes=weights + 2 * rows * n_samples * source.tiles.dtype.itemsize,
    )[0]


@dataclass(frozen=True, eq=False)
class _Request:
    probes: Sequence[Probe]
    sieves: Sequence[Sieve]
    n_predictors: int
    piece_cells: int


def _screen_band(
    tiles: Sequence[Any], numbers: np.ndarray, request: _Request
) -> tuple[Findings, None]:
    found, usable = [], np.ones(len(numbers), bool)
    for probe, sieve in zip(request.probes, request.sieves, strict=True):
        promise = np.zeros(len(numbers), np.float32)
        breach = np.full(len(numbers), _NEVER, np.int32)
        with np.errstate(all="ignore"):
            for at, piece in _doubtful(tiles, probe, sieve, request.piece_cells, promise):
                scorer = sparse_scores if scipy.sparse.issparse(piece) else dense_scores
                scores, gain, finite = scorer(piece[:, probe.samples], probe)
                usable[at] &= finite
                promise[at], breach[at] = _judge(scores, gain, probe)
        breach[np.isin(numbers, probe.watched, kind="sort")] = _NEVER
        # A band sends a few times its share, and more only if they are known to be needed.
        share = min(probe.n_wanted, 32 + 3 * probe.n_wanted * len(numbers) // request.n_predictors)
        best = Candidates(numbers, promise, breach, np.empty(0)).best(share, probe.n_wanted // 2)
        found.append(Candidates(numbers[best], promise[best], breach[best], _rows(tiles, best)))
    unusable = None if usable.all() else int(numbers[~usable].min())
    return Findings(found, [probe.n_wanted for probe in request.probes], unusable), None


def _doubtful(
    tiles: Sequence[Any], probe: Probe, sieve: Sieve, cells: int, promise: np.ndarray
) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield the pieces that must be scored in full, and fill in the promise of the others."""
    n_points, n_samples = len(probe.gamma), sum(tile.shape[1] for tile in tiles)
    height = max(1, cells // max(n_points, n_samples))
    if scipy.sparse.issparse(tiles[0]):
        # A predictor that is mostly zero has no large offset, and so can stay sparse.
        cleared = np.diff(tiles[0].indptr) <= n_samples / 4
        for at in _groups(np.flatnonzero(cleared), max(1, cells // n_points)):
            yield at, tiles[0][at]
    else:
        cleared = np.empty(len(promise), bool)
        for start in range(0, len(promise), height):
            span = slice(start, start + height)
            largest, cleared[span] = sieve.sift(_rows(tiles, span)[:, probe.samples])
            promise[span] = np.log(largest)
    for at in _groups(np.flatnonzero(~cleared), height):
        yield at, _rows(tiles, at)


def _judge(scores: np.ndarray, gain: np.ndarray, probe: Probe) -> tuple[np.ndarray, np.ndarray]:
    """The promise and the first breach of each predictor, from scores of (points, predictors)."""
    np.abs(scores, out=scores)
    over = scores > probe.gamma[:, None] + probe.tolerance * gain
    scores /= probe.spread[:, None]
    return np.log(scores.max(axis=0)), np.where(over.any(axis=0), over.argmax(axis=0), _NEVER)


def _rows(tiles: Sequence[Any], at: np.ndarray | slice) -> np.ndarray:
    if scipy.sparse.issparse(tiles[0]):
        return tiles[0][at].toarray()
    return tiles[0][at] if len(tiles) == 1 else np.hstack([tile[at] for tile in tiles])


def _groups(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))

"""One pass: check every score at many points of the path, and bring back the next candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse

from big_trcm.engine.sweeps import Sweeper
from big_trcm.regression.columns import Columns, Convention, inverse_root

_CACHED_CELLS = 2**17
_NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True, eq=False)
class Probe:
    """What one path asks of a pass. Weights are (points, samples)."""

    samples: np.ndarray | slice
    convention: Convention
    gamma: np.ndarray
    score: np.ndarray
    information: np.ndarray
    #: The spread of a useless predictor's score at each point.
    spread: np.ndarray
    #: The excess over γ that counts, for a predictor whose gain is 1.
    tolerance: float
    #: Predictors that the follower has watched, and so vouches for.
    watched: np.ndarray
    n_wanted: int


@dataclass(frozen=True, eq=False)
class Candidates:
    """The predictors that a path should watch next, with their values on every sample."""

    numbers: np.ndarray
    #: The largest score at any point, in spreads.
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
        _Request(probes, n_predictors, cells),
        label="checking scores",
        extra_bytes=weights + 2 * rows * n_samples * source.tiles.dtype.itemsize,
    )[0]


@dataclass(frozen=True, eq=False)
class _Request:
    probes: Sequence[Probe]
    n_predictors: int
    piece_cells: int


def _screen_band(
    tiles: Sequence[Any], numbers: np.ndarray, request: _Request
) -> tuple[Findings, None]:
    probes, sparse = request.probes, scipy.sparse.issparse(tiles[0])
    promise = np.zeros((len(probes), len(numbers)), np.float32)  # Rounded, so that twins tie.
    breach = np.full(promise.shape, _NEVER, np.int32)
    usable = np.ones(len(numbers), bool)
    with np.errstate(all="ignore"):
        for at, piece in (_sparse_pieces if sparse else _dense_pieces)(tiles, request):
            for index, probe in enumerate(probes):
                scorer = _sparse_scores if scipy.sparse.issparse(piece) else _dense_scores
                scores, gain, finite = scorer(piece[:, probe.samples], probe)
                usable[at] &= finite
                promise[index, at], breach[index, at] = _judge(scores, gain, probe)
    found = []
    for probe, promising, breaching in zip(probes, promise, breach, strict=True):
        breaching[np.isin(numbers, probe.watched, kind="sort")] = _NEVER
        ranked = Candidates(numbers, promising, breaching, np.empty(0))
        # A band sends a few times its share, unless its predictors are known to be needed.
        share = min(probe.n_wanted, 32 + 3 * probe.n_wanted * len(numbers) // request.n_predictors)
        best = ranked.best(share, probe.n_wanted // 2)
        values = tiles[0][best].toarray() if sparse else np.hstack([tile[best] for tile in tiles])
        found.append(Candidates(numbers[best], promising[best], breaching[best], values))
    unusable = None if usable.all() else int(numbers[~usable].min())
    return Findings(found, [probe.n_wanted for probe in probes], unusable), None


def _judge(scores: np.ndarray, gain: np.ndarray, probe: Probe) -> tuple[np.ndarray, np.ndarray]:
    """The promise and the first breach of each predictor, from scores of (points, predictors)."""
    np.abs(scores, out=scores)
    breach = np.full(len(gain), _NEVER, np.int32)
    suspects = np.flatnonzero((scores > probe.gamma[:, None]).any(axis=0))
    over = scores[:, suspects] > probe.gamma[:, None] + probe.tolerance * gain[suspects]
    breach[suspects] = np.where(over.any(axis=0), over.argmax(axis=0), _NEVER)
    scores /= probe.spread[:, None]
    # The logarithm keeps predictors in extreme units within the range of float32.
    return np.log(scores.max(axis=0)), breach


def _dense_pieces(tiles: Sequence[np.ndarray], request: _Request) -> Iterator[tuple[Any, Any]]:
    width = max(sum(tile.shape[1] for tile in tiles), *(len(p.gamma) for p in request.probes))
    height = max(1, request.piece_cells // width)
    for start in range(0, len(tiles[0]), height):
        at = slice(start, start + height)
        yield at, tiles[0][at] if len(tiles) == 1 else np.hstack([tile[at] for tile in tiles])


def _sparse_pieces(tiles: Sequence[Any], request: _Request) -> Iterator[tuple[Any, Any]]:
    """Predictors that are mostly zero stay sparse. The others may have large offsets."""
    (band,) = tiles
    filled = np.diff(band.indptr) > band.shape[1] / 4
    n_points = max(len(probe.gamma) for probe in request.probes)
    for dense, width in (True, max(band.shape[1], n_points)), (False, n_points):
        rows, height = np.flatnonzero(filled == dense), max(1, request.piece_cells // width)
        for start in range(0, len(rows), height):
            at = rows[start : start + height]
            yield at, band[at].toarray() if dense else band[at]


def _dense_scores(piece: np.ndarray, probe: Probe) -> tuple[np.ndarray, ...]:
    columns = Columns.of(piece, probe.convention)
    scores = probe.score @ columns.unit.T
    scores *= columns.factors(probe.information)
    return scores, columns.gain, np.isfinite(columns.mean)


def _sparse_scores(piece: Any, probe: Probe) -> tuple[np.ndarray, ...]:
    """The same with the centering multiplied out, so that the cost follows the stored entries."""
    convention, n = probe.convention, piece.shape[1]
    size = abs(piece).max(axis=1).toarray().ravel()
    piece = piece.copy()
    piece.data /= np.repeat(np.where(size > 0, size, 1), np.diff(piece.indptr))
    squares, mean = piece.power(2), piece.sum(axis=1) / n
    energy = squares.sum(axis=1)
    varying = np.maximum(energy - n * mean**2, 0)
    scores = (piece @ probe.score.T).T - np.outer(probe.score.sum(axis=1), mean)
    scores *= varying > 0
    if not convention.scale:
        return scores * size, size * np.sqrt(varying), np.isfinite(size)
    information = (squares @ probe.information.T).T
    if convention.center:
        totals = probe.information.sum(axis=1, keepdims=True)
        information += mean * (mean * totals - 2 * (piece @ probe.information.T).T)
    return scores * inverse_root(information), np.ones(len(size)), np.isfinite(size)

"""One iteration of variational EM, which is one pass over the ratings.

Tasks solve the long lines, a tile at a time, and add their moments to the sums of the short lines.
The driver then solves those. A long line's covariance never outlives its tile.
"""

from dataclasses import dataclass, replace

import numpy as np

from big_trcm.engine.handles import load
from big_trcm.engine.passes import Engine
from big_trcm.linalg.sums import add_each
from big_trcm.models.ratings.kernels import (
    add_sums,
    moments_width,
    solve_lines,
    sums_width,
    writable,
)
from big_trcm.models.ratings.posteriors import Posteriors
from big_trcm.models.ratings.priors import Prior, Totals
from big_trcm.models.ratings.sketching import Sketch
from big_trcm.models.ratings.tiles import Tile, Tiling, span_of, within

# The start, in units of the ratings' variance. All are learned from the first iteration on.
_BIAS_VARIANCE, _TASTE_VARIANCE, _NOISE_VARIANCE, _DOUBT = 0.2, 0.6, 0.6, 0.06
# More loadings than this each start weaker, so the noise and doubt start lower with them: a loading
# that is drowned early shrinks to zero, and seldom comes back.
_FEW_LOADINGS = 16
# Less noise than this is beyond what sums in float32 resolve.
_LEAST_NOISE = 1e-4


@dataclass(frozen=True, eq=False)
class Step:
    """What solving a side's lines takes besides their sums. ``partner`` is an average xxᵀ."""

    prior: Prior
    noise: float
    partner: np.ndarray


@dataclass(frozen=True, eq=False)
class Solved:
    """Some lines after their E step. ``misfit`` is their weighted sum of squared residuals."""

    means: np.ndarray
    precisions: np.ndarray
    spreads: np.ndarray
    misfit: float
    totals: Totals

    @classmethod
    def joined(cls, parts: list["Solved"]) -> "Solved":
        return cls(
            np.concatenate([part.means for part in parts]),
            np.concatenate([part.precisions for part in parts]),
            np.concatenate([part.spreads for part in parts]),
            sum(part.misfit for part in parts),
            sum((part.totals for part in parts[1:]), parts[0].totals),
        )


@dataclass(frozen=True, eq=False)
class State:
    """All that one iteration leaves for the next. Pairs are (long side, short side)."""

    priors: tuple[Prior, Prior]
    precisions: tuple[np.ndarray, np.ndarray]
    noise: float
    short_moments: np.ndarray
    short_as_partner: np.ndarray

    @classmethod
    def first(cls, tiling: Tiling, sketch: Sketch) -> "State":
        n, rank = len(sketch.means), sketch.means.shape[1] - 1
        dilution = min(1, _FEW_LOADINGS / rank)
        vectors = np.column_stack([np.ones(n), sketch.means]).astype(np.float32)
        rows, columns = np.triu_indices(rank + 2)
        moments = np.zeros((n, moments_width(rank + 2)), np.float32)
        for r in range(rank + 2):
            at = np.flatnonzero(rows == r)[0]
            moments[:, at : at + rank + 2 - r] = vectors[:, r, None] * vectors[:, r:]
        moments[:, np.flatnonzero((rows == columns) & (rows > 1))] += _DOUBT * dilution
        # The sketch's loadings come weakest first. Equal shares would starve the strong ones.
        shares = 1 / np.arange(rank, 0, -1)
        long, short = (
            Prior.centered(sketch.features.shape[1], [_BIAS_VARIANCE, *variances])
            for variances in (_TASTE_VARIANCE * shares / shares.sum(), np.full(rank, 0.5))
        )
        precisions = np.ones(len(tiling.counts[0]), np.float32), np.ones(n, np.float32)
        return cls((long, short), precisions, _NOISE_VARIANCE * dilution, moments, np.eye(rank + 1))


def floats_per_line(rank: int) -> int:
    """A task holds moments and sums. Adding two tasks' sums takes about as much again."""
    return moments_width(rank + 2) + 2 * sums_width(rank + 2)


def iterate(
    engine: Engine,
    tiling: Tiling,
    sketch: Sketch,
    state: State,
    wanted: np.ndarray,
    with_probe: bool,
    peak_bytes: int,
) -> tuple[State, Posteriors, Posteriors]:
    """The next state, and the posteriors of the ``wanted`` long lines and of all short ones."""
    long_counts, short_counts = (
        counts.astype(np.float32) - (0 if with_probe else _tally(held, len(counts)))
        for counts, held in zip(tiling.counts, (tiling.probe.long, tiling.probe.short), strict=True)
    )
    step = Step(state.priors[0], state.noise, state.short_as_partner)
    shelf = engine.shelf(state.short_moments.nbytes)
    shared = (shelf.put(state.short_moments), step, with_probe)
    tasks = [
        (band, *(x[span_of(band)] for x in (long_counts, state.precisions[0], wanted)), *shared)
        for band in tiling.bands
    ]
    parts, sums = engine.reduce(
        _sweep, tasks, add_each, label="fitting ratings", peak_bytes=peak_bytes
    )
    long = Solved.joined(parts)

    short_step = Step(state.priors[1], state.noise, long.totals.as_partner)
    short, moments = solve(sums, short_counts, state.precisions[1], sketch.features, short_step)
    noise = max(short.misfit / float(short_counts.sum(dtype=float)), _LEAST_NOISE)
    following = State(
        (state.priors[0].updated(long.totals), state.priors[1].updated(short.totals)),
        (long.precisions, short.precisions),
        noise,
        moments,
        short.totals.as_partner,
    )
    # Each side takes the root of the common noise, so that the two are alike.
    root = np.float32(noise**0.5)
    return (
        following,
        Posteriors.of(
            long.means,
            long.spreads[wanted],
            root / long.precisions[wanted],
            long.totals,
            step.partner,
        ),
        Posteriors.of(
            short.means, short.spreads, root / short.precisions, short.totals, short_step.partner
        ),
    )


def solve(
    sums: np.ndarray, counts: np.ndarray, precisions: np.ndarray, features: np.ndarray, step: Step
) -> tuple[Solved, np.ndarray]:
    """The E step of some lines, and their moments."""
    precision = np.linalg.inv(step.prior.covariance)
    pulls = features @ (step.prior.weights @ precision).astype(np.float32)
    moments = np.empty((len(sums), moments_width(len(precision) + 1)), np.float32)
    means, updated, spreads, misfits, covariances = solve_lines(
        sums,
        writable(counts),
        writable(precisions),
        step.noise,
        precision.astype(np.float32),
        pulls,
        step.partner.astype(np.float32),
        moments,
    )
    misfit = float((updated * misfits).sum(dtype=float))
    return Solved(means, updated, spreads, misfit, Totals.of(features, means, covariances)), moments


def _tally(lines: np.ndarray, n_lines: int) -> np.ndarray:
    return np.bincount(lines, minlength=n_lines).astype(np.float32)


def _sweep(
    band: list[Tile],
    counts: np.ndarray,
    precisions: np.ndarray,
    wanted: np.ndarray,
    short_moments: np.ndarray,
    step: Step,
    with_probe: bool,
) -> tuple[list[Solved], np.ndarray]:
    """A band's lines, with the means of those ``wanted``, and its share of the short sums."""
    size, used = len(step.partner) + 1, slice(2 if with_probe else 1)
    short_sums = np.zeros((len(short_moments), sums_width(size)), np.float32)
    parts, short_moments = [], writable(short_moments)
    for tile, lines in within(band):
        sums = np.zeros((lines.stop - lines.start, sums_width(size)), np.float32)
        for sheet in tile.by_long[used]:
            add_sums(*sheet.load(), short_moments, size, sums)
        solved, moments = solve(sums, counts[lines], precisions[lines], load(tile.features), step)
        for sheet in tile.by_short[used]:
            add_sums(*sheet.load(), moments, size, short_sums)
        parts.append(replace(solved, means=solved.means[wanted[lines]]))
    return [Solved.joined(parts)], short_sums

"""Fitting ratings: tiles, a sketch, then iterations until the held-out predictions settle."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from big_trcm.data.ratings.store import Ratings
from big_trcm.engine.costs import admit
from big_trcm.engine.handles import load
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.checking import check_seed, is_count
from big_trcm.models.ratings.calibration import Calibration
from big_trcm.models.ratings.costs import ratings_costs
from big_trcm.models.ratings.history import History
from big_trcm.models.ratings.iteration import State, floats_per_line, iterate
from big_trcm.models.ratings.posteriors import Posteriors, expected, variance
from big_trcm.models.ratings.predictor import Predictor, RowPrior
from big_trcm.models.ratings.priors import Prior
from big_trcm.models.ratings.sketching import N_COUNT_FEATURES, Sketch, sketch
from big_trcm.models.ratings.tiles import Plan, Tiling, cut_tiles, long_first

_DEFAULT_RANK, _LARGEST_RANK = 32, 256
# Each footprint adds weights to learn, and needs some short lines to learn them from.
_LINES_PER_FOOTPRINT = 10
# The first steps are small where the start is poor, not because the fit has settled.
_LEAST_ITERATIONS = 3
_LEAST_PROBE = 10


def refuse_dense_options(rows: Any, columns: Any, **options: Any) -> None:
    """Raise if an option that only arrays have was given for ratings."""
    for name, structure in {"rows": rows, "columns": columns}.items():
        if not (isinstance(structure, str) and structure in ("auto", "factor")):
            raise ValueError(
                f"{name}={structure!r} is not available for ratings, which have the 'factor' "
                "structure on both sides. Leave it out, and set its size with rank=."
            )
    for name, value in options.items():
        if not (value is None or (isinstance(value, str) and value == "auto")):
            raise ValueError(f"{name}={value!r} applies to arrays, not to ratings. Leave it out.")


@dataclass(frozen=True, eq=False)
class RatingsFit:
    """``shortfall`` is the last relative change if the fit stopped short, else None."""

    predictor: Predictor
    validation_rmse: float
    n_iter: int
    shortfall: float | None
    #: The error on the probe after each iteration.
    errors: tuple[float, ...]


def fit_ratings(
    engine: Engine, ratings: Ratings, rank: int | str, seed: int, rtol: float, max_iter: int
) -> RatingsFit:
    """Iterate without the probe until its predictions move by less than ``rtol`` times their
    error, and then once with it."""
    check_seed(seed)
    if not ratings.n_ratings:
        raise ValueError(f"{ratings!r} has nothing to fit. Hold out a smaller share.")
    plan = Plan.of(ratings)
    n_lines = min(map(len, plan.counts))
    rank = _chosen_rank(rank, n_lines)
    n_footprints = min(3 * rank // 2, n_lines // _LINES_PER_FOOTPRINT)
    peak_bytes = plan.task_bytes(floats_per_line(rank) + 4 * n_footprints)
    admit(engine, ratings_costs, ratings, plan, rank, n_footprints, peak_bytes, max_iter)

    # The driver's products are small, and idle BLAS threads would spin while the tasks run.
    with serial_blas():
        tiling = cut_tiles(engine, ratings, plan, seed)
        tiling, start = sketch(engine, tiling, rank, n_footprints, seed, peak_bytes)
        probe, state = tiling.probe, State.first(tiling, start)
        wanted = np.bincount(probe.long, minlength=len(tiling.counts[0])) > 0
        among_wanted = (np.cumsum(wanted) - 1)[probe.long]
        with engine.stages.stage("fitting ratings", (State, Prior, Posteriors)) as stage:
            state, n_iter, change, errors, raw, pairs = stage.restore(
                (state, 1, math.inf, [], np.zeros(len(probe.values)), None)
            )
            while n_iter < max_iter and change > rtol:
                state, long, short = iterate(
                    engine, tiling, start, state, wanted, False, peak_bytes
                )
                pairs = long[among_wanted], short[probe.short]
                previous, raw = raw, expected(pairs[0].means, pairs[1].means)
                if n_iter >= _LEAST_ITERATIONS:
                    change = _rms(raw - previous) / max(_rms(raw - probe.values), state.noise**0.5)
                if len(raw) >= _LEAST_PROBE:
                    # Taken before calibration, which has seen these ratings.
                    errors.append(tiling.units.scale * _rms(raw - probe.values))
                n_iter += 1
                stage.keep((state, n_iter, change, errors, raw, pairs))
        calibration = Calibration.none()
        if errors:
            calibration = Calibration.learned(raw, variance(*pairs), probe.values)

        everything = np.ones_like(wanted)
        state, long, short = iterate(engine, tiling, start, state, everything, True, peak_bytes)
        long, short = long.with_newcomer(tiling.counts[0]), short.with_newcomer(tiling.counts[1])
        predictor = _predictor(ratings, tiling, start, state, (long, short), calibration)
    error = errors[-1] if errors else math.nan
    return RatingsFit(predictor, error, n_iter, change if change > rtol else None, tuple(errors))


def _chosen_rank(rank: Any, n_lines: int) -> int:
    if isinstance(rank, str) and rank == "auto":
        return min(_DEFAULT_RANK, max(1, n_lines // 2))
    if not is_count(rank, most := min(n_lines, _LARGEST_RANK)):
        raise ValueError(
            f"rank={rank!r} does not fit ratings whose shorter side has {n_lines:,} rated lines; "
            f"choose 'auto' or a whole number from 1 to {most}."
        )
    return int(rank)


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=float).sum() / max(len(values), 1))


def _predictor(
    ratings: Ratings,
    tiling: Tiling,
    start: Sketch,
    state: State,
    sides: tuple[Posteriors, Posteriors],
    calibration: Calibration,
) -> Predictor:
    rows, columns = long_first(ratings, *sides)
    prior = long_first(ratings, *state.priors)[0]
    weights = prior.weights[N_COUNT_FEATURES:]
    if ratings.by_rows:
        hints = start.footprints @ weights.astype(np.float32)
    else:
        weights = (start.to_long_footprint @ weights).astype(np.float32)
        features = (load(tile.features) for band in tiling.bands for tile in band)
        hints = np.concatenate([each[:, N_COUNT_FEATURES:] @ weights for each in features])
        hints *= np.sqrt(tiling.counts[0], dtype=np.float32)[:, None]
    return Predictor(
        rows,
        columns,
        ratings.row_counts,
        ratings.column_counts,
        tiling.units,
        calibration,
        RowPrior(prior.weights[:N_COUNT_FEATURES], hints, prior.covariance, state.noise**0.5),
        History(tiling.history, ratings.by_rows),
    )

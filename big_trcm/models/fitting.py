"""Fitting a matrix from end to end: survey it, choose a model on a sample, and fit every patch."""

from dataclasses import dataclass, replace

import numpy as np

from big_trcm.data.holdout import hold_out
from big_trcm.data.inputs import Labelled
from big_trcm.data.matrix import Positions, row_positions
from big_trcm.data.survey import Survey, survey
from big_trcm.engine.blocks import RowBlocks, index_dtype, regroup, split_rows, take_rows
from big_trcm.engine.handles import defer
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.models import flipflop
from big_trcm.models.factors import INDEPENDENT, Settings
from big_trcm.models.flipflop import Patches, State
from big_trcm.models.grouping import group_rows, patch_rows
from big_trcm.models.request import Request
from big_trcm.models.scaling import Scaling
from big_trcm.models.selection import ROUND_RTOL, Sample, Search, Trial


@dataclass(frozen=True, eq=False)
class Choice:
    """One way round of the matrix, and the model that won on its sample."""

    transposed: bool
    layout: Layout
    blocks: RowBlocks
    survey: Survey
    scaling: Scaling
    positions: Positions
    groups: list[np.ndarray]
    marginal: Trial
    winner: Trial
    validation_rmse: float
    #: The held-out cells of the random sample, and how many rows that has.
    held: np.ndarray
    #: Whether the user fixed the penalty, which is otherwise adapted to the number of rows.
    request: Request


@dataclass(frozen=True, eq=False)
class Fit:
    """The chosen model, fitted to all patches. ``choice.blocks`` are now the raw patches."""

    choice: Choice
    settings: Settings
    state: State
    n_iter: int
    #: The relative error at which the fit stopped.
    reached: float


def fit(
    engine: Engine, x: Labelled, layout: Layout, request: Request, rtol: float, max_iter: int
) -> Fit:
    # Threaded BLAS rounds differently on each machine, and a near tie between neighbors would
    # turn that into a different model.
    with serial_blas():
        choices: list[Choice] = []
        for transposed, narrowed in request.orientations(layout.matrix_shape):
            turned = layout.transposed if transposed else layout
            held = choices[0].held.T if choices else None
            choices.append(_choose(engine, x, transposed, turned, narrowed, held))
        choice = min(choices, key=lambda each: each.validation_rmse)
        choices.clear()
        choice = replace(choice, blocks=regroup(engine, choice.blocks, choice.groups))
        return _fit_patches(engine, choice, rtol, max_iter)


def _choose(
    engine: Engine,
    x: Labelled,
    transposed: bool,
    layout: Layout,
    request: Request,
    held: np.ndarray | None,
) -> Choice:
    n_rows, n_columns = layout.matrix_shape
    patch_shape = min(n_rows, patch_rows(n_columns)), n_columns
    engine.plan.concurrency(
        request.peak_bytes(*patch_shape),
        f"fitting {patch_shape[0]:,} lines of {n_columns:,} cells at a time",
    )
    engine.check_scratch(2 * n_rows * n_columns * x.dtype.itemsize)

    blocks = row_blocks(engine, x.values, layout, x.dtype)
    found = survey(engine, blocks)
    rows = np.flatnonzero(found.row_counts).astype(index_dtype(n_rows))
    rng = np.random.default_rng([request.seed, 0])
    sample_rows = np.sort(rng.choice(rows, min(len(rows), patch_shape[0]), replace=False))
    raw = take_rows(engine, blocks, sample_rows)
    scaling = Scaling.learn(raw, found)
    positions = row_positions(x, layout)

    def sample_of(raw: np.ndarray, at: np.ndarray, held: np.ndarray) -> Sample:
        return _sample(raw, held, positions[at], scaling, request.seed)

    if held is None:
        held = hold_out(np.isnan(raw[:, scaling.columns]), request.seed)
    driver = engine.on_driver()
    sample = sample_of(raw, sample_rows, held)
    marginal = winner = Search(driver, sample, request).marginal()
    rmse, groups = sample.rmse(marginal.state), split_rows(rows, patch_shape[0])
    if any(name not in INDEPENDENT for name in request.rows):
        if len(groups) > 1:
            grouping = group_rows(
                engine,
                blocks,
                rows,
                positions,
                scaling,
                sample_rows,
                scaling.standardize(raw),
                request.seed,
                patch_shape[0],
            )
            groups, at = grouping.patches, grouping.clustered_sample
            raw = take_rows(engine, blocks, at)
            sample = sample_of(raw, at, hold_out(np.isnan(raw[:, scaling.columns]), request.seed))
        if correlated := Search(driver, sample, request).correlated(marginal):
            winner, rmse = correlated, sample.rmse(correlated.state)
    return Choice(
        transposed,
        layout,
        blocks,
        found,
        scaling,
        positions,
        groups,
        marginal,
        winner,
        rmse,
        held,
        request,
    )


def _sample(
    raw: np.ndarray, held: np.ndarray, positions: np.ndarray, scaling: Scaling, seed: int
) -> Sample:
    rows, columns = np.nonzero(held)
    hidden = raw.copy()
    hidden[rows, scaling.columns[columns]] = np.nan
    patch = scaling.standardize(hidden)
    centered = raw[rows, scaling.columns[columns]] - scaling.center[columns]
    truth = (centered - scaling.row_offsets(hidden)[rows]) / scaling.scale[columns]
    missing = np.isnan(patch)
    patches = Patches(
        [patch], [positions], [len(patch)], patch.shape[1:], int(missing.sum()), scaling.level, seed
    )
    return Sample(patches, np.flatnonzero(held[missing]), truth, scaling.scale[columns])


def _fit_patches(engine: Engine, choice: Choice, rtol: float, max_iter: int) -> Fit:
    scaling, n_rows = choice.scaling, [len(rows) for rows in choice.groups]
    patches = Patches(
        [defer(scaling.standardize, handle) for handle in choice.blocks.handles],
        [choice.positions[rows] for rows in choice.groups],
        n_rows,
        (len(scaling.columns),),
        sum(n_rows) * len(scaling.columns) - int(choice.survey.column_counts.sum()),
        scaling.level,
        choice.request.seed,
    )
    settings, rounds = choice.winner.settings, choice.winner.rounds
    state = flipflop.begin(patches, choice.marginal.state.shared)
    state = flipflop.fill(engine, patches, state, settings, rtol, with_uncertainty=not rounds)
    # With gaps, more rounds of a model with correlated rows would overfit its own fill.
    if "neighbors" in settings.structures or (rounds and patches.n_gaps):
        if choice.request.penalty is None and settings.structures[0] == "neighbors":
            # Keep the floor on the eigenvalues, which guards against that more than against noise.
            growth = sum(n_rows) / choice.winner.state.patches[0].factor.size
            rounds = tuple(replace(each, penalty=each.penalty * growth) for each in rounds)
        rounds = (rounds or (settings,) * 3)[:max_iter]
        for turn, settings in enumerate(rounds, start=1):
            state = flipflop.estimate(engine, patches, state, settings)
            tolerance = rtol if turn == len(rounds) else max(rtol, ROUND_RTOL)
            state = flipflop.fill(engine, patches, state, settings, tolerance)
        reached = state.solver.relative_residual if state.solver else 0.0
        return Fit(choice, settings, state, len(rounds), reached)
    state, n_iter, change = flipflop.converge(engine, patches, state, settings, rtol, max_iter)
    return Fit(choice, settings, state, n_iter, change)

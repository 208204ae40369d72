"""Fitting a matrix from end to end: choose a model on a sample, then fit it to every patch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from big_trcm.data.holdout import validation_curve
from big_trcm.data.inputs import Labelled
from big_trcm.data.survey import Survey
from big_trcm.engine.blocks import take_rows
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.models import patchwise
from big_trcm.models.factors import FEW_PARAMETERS, Settings
from big_trcm.models.grouping import Grouping, group_rows
from big_trcm.models.patchwise import STATE_TYPES, Progress, State
from big_trcm.models.prepared import Prepared, patch_shape, prepare
from big_trcm.models.request import Request
from big_trcm.models.selection import ROUND_RTOL, USUAL_NEIGHBORS, Search, Trial
from big_trcm.models.validation import Validation

T = TypeVar("T")

# The short side has more samples to learn a dense covariance from, so it wins a near tie.
_TURNED_MUST_REACH = 0.99
# Patches are float32.
_FINEST_RTOL = 1e-5


@dataclass(frozen=True, eq=False)
class Choice:
    """One way round of the matrix, and the model that won on its sample."""

    data: Prepared
    request: Request
    #: The marginal model, from whose parameters every patch starts.
    marginal: Trial
    winner: Trial
    validation_rmse: float
    held: np.ndarray
    #: The steps on one patch that choosing it took.
    n_steps: int
    groups: list[np.ndarray] | None = None


@dataclass(frozen=True, eq=False)
class Fit:
    """The chosen model, fitted to all patches of ``data``."""

    choice: Choice
    settings: Settings
    state: State
    #: The stopping rule that it ran under.
    rtol: float
    max_iter: int
    n_iter: int
    #: The relative error that was left, if the fit stopped short of the tolerance.
    shortfall: float | None

    @property
    def data(self) -> Prepared:
        return self.choice.data

    @property
    def seed(self) -> int:
        return self.choice.request.seed

    @property
    def validation_rmse(self) -> float:
        return self.choice.validation_rmse

    @property
    def validation_curve(self) -> pd.DataFrame | None:
        """Round 0 is the marginal model's fill."""
        winner = self.choice.winner
        name, first = ("round", 0) if winner.rounds else ("iteration", 1)
        return validation_curve(name, enumerate(winner.curve, first))


def fit(
    engine: Engine,
    x: Labelled,
    layout: Layout,
    request: Request,
    rtol: float,
    max_iter: int,
    surveys: Mapping[Layout, Survey],
) -> Fit:
    """``surveys`` are those that have been made already."""
    # Threaded BLAS rounds differently for each thread count, and a near tie between neighbors
    # would turn that into a different model.
    with serial_blas():
        choice = _choose_orientation(engine, x, layout, request, surveys)
        if choice.groups:
            choice = replace(choice, data=choice.data.regrouped(engine, choice.groups))
        return fit_patches(engine, choice, rtol, max_iter)


def _choose_orientation(
    engine: Engine, x: Labelled, layout: Layout, request: Request, surveys: Mapping[Layout, Survey]
) -> Choice:
    choices: list[Choice] = []
    for transposed, narrowed in request.orientations(layout.matrix_shape):
        turned = layout.transposed if transposed else layout
        size, _ = patch_shape(turned)
        data = prepare(engine, x, turned, size, narrowed, surveys.get(turned))
        choices.append(_choose(engine, data, narrowed, choices[0].held.T if choices else None))
        if data.scaling.by_row or (data.scaling.level != 1).any():
            break  # The largest lines alone would decide between the two ways.
    usual, other = choices[0], choices[-1]
    best = other if other.validation_rmse < _TURNED_MUST_REACH * usual.validation_rmse else usual
    return replace(best, n_steps=sum(choice.n_steps for choice in choices))


def _choose(engine: Engine, data: Prepared, request: Request, held: np.ndarray | None) -> Choice:
    """Rows drawn at random suit the marginal model, but neighbors need whole clusters."""
    sample = Validation.of(data, data.sample_rows, data.sample, request.seed, held)
    marginal, n_steps = _search(engine, sample, request, Search.marginal)
    rmse = sample.rmse(marginal.state)
    choice = Choice(data, request, marginal, marginal, rmse, sample.held, n_steps)
    if all(name in FEW_PARAMETERS for name in request.rows):
        return choice
    groups = None
    if len(data.blocks.rows) > 1:
        # The driver holds every row's neighbors, so their number stays modest.
        request = replace(request, n_neighbors=request.n_neighbors or USUAL_NEIGHBORS)
        work = partial(group_rows, engine, data, request.seed)
        grouping = engine.stages.once("grouping rows", work, [Grouping])
        groups, rows = grouping.patches, grouping.clustered_sample
        sample = Validation.of(data, rows, take_rows(engine, data.blocks, rows), request.seed)
    winner, n_steps = _search(engine, sample, request, Search.correlated, marginal)
    choice = replace(choice, n_steps=choice.n_steps + n_steps)
    if winner is None:
        return choice
    return replace(choice, winner=winner, validation_rmse=sample.rmse(winner.state), groups=groups)


def _search(
    engine: Engine, sample: Validation, request: Request, method: Callable[..., T], *given: Any
) -> tuple[T, int]:
    """What a method of `Search` finds, and in how many steps."""

    def work() -> tuple[T, int]:
        search = Search(engine.on_driver(), sample, request)
        return method(search, *given), len(search.steps)

    return engine.stages.once("choosing a model", work, (Trial, Settings, *STATE_TYPES))


def fit_patches(engine: Engine, choice: Choice, rtol: float, max_iter: int) -> Fit:
    patches, settings = choice.data.patches(choice.request.seed), choice.winner.settings
    rounds, rtol = _rounds(choice), max(rtol, _FINEST_RTOL)
    with engine.stages.stage("fitting patches", STATE_TYPES) as stage:
        if (done := stage.restore()) is None:
            state = patchwise.begin(patches, choice.marginal.state.shared)
            state = patchwise.fill(
                engine, patches, state, settings, rtol, with_uncertainty=not rounds
            )
            stage.keep(done := Progress(state))
        if rounds:
            state, n_iter, allowed = done.state, done.n_iter, rounds[:max_iter]
            del done
            for settings in allowed[n_iter:]:
                n_iter += 1
                # Only the fills are carried over, so the driver need not hold two sets of factors.
                state = patchwise.without_factors(state)
                state = patchwise.estimate(engine, patches, state, settings)
                # The residual understates the error in the fill, so the last solve goes further.
                tolerance = rtol / 10 if n_iter == len(rounds) else ROUND_RTOL
                state = patchwise.fill(engine, patches, state, settings, tolerance)
                stage.keep(Progress(state, n_iter), last=n_iter == len(allowed))
            settings, error = allowed[-1], state.solver.relative_residual if state.solver else 0.0
            if n_iter < len(rounds):
                error = math.inf
        else:
            enough = _validated_iterations(choice)
            most = min(max_iter, enough or max_iter)
            done = patchwise.converge(engine, patches, done, settings, rtol, most, stage)
            state, n_iter = done.state, done.n_iter
            error = 0.0 if n_iter == enough else done.change
    shortfall = error if error > rtol else None
    return Fit(choice, settings, state, rtol, max_iter, n_iter, shortfall)


def _rounds(choice: Choice) -> tuple[Settings, ...]:
    """The rounds to repeat from the sample, for a model that would overfit if it converged."""
    settings, rounds = choice.winner.settings, choice.winner.rounds
    if "neighbors" not in settings.structures:
        return rounds if choice.data.n_gaps else ()
    if choice.request.penalty is None and settings.structures[0] == "neighbors":
        # Keep the floor on the eigenvalues: here it offsets the fill's bias, which more rows
        # don't reduce.
        growth = len(choice.data.rows) / choice.winner.state.patches[0].factor.size
        return tuple(replace(each, penalty=each.penalty * growth) for each in rounds)
    return rounds or (settings,) * 3


def _validated_iterations(choice: Choice) -> int | None:
    """A penalty that was chosen with early stopping is too weak without it, so continue only in
    proportion to the data that the search has not seen."""
    if choice.request.penalty is not None or not choice.data.n_gaps:
        return None
    unseen = 1 - len(choice.data.sample_rows) / len(choice.data.rows)
    return 2 + math.ceil(choice.winner.n_iter * max(unseen, 0.1))

"""Error bars for a fit over patches, calibrated by repeating it with some cells hidden.

The cells that chose the model flatter it, so a rehearsal hides fresh ones and starts anew.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from big_trcm.engine.batches import map_in_batches
from big_trcm.engine.handles import Kept, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.operators import Identity
from big_trcm.models import patchwise
from big_trcm.models.error_bars.calibration import FEWEST_ERRORS, Calibration, calibrate
from big_trcm.models.error_bars.evidence import Evidence, Filling, evidence, least_std
from big_trcm.models.factors import Settings
from big_trcm.models.fitting import Fit, fit_patches
from big_trcm.models.pieces import Piece
from big_trcm.models.prepared import Prepared
from big_trcm.models.scaling import Scaling
from big_trcm.models.selection import ROUND_RTOL
from big_trcm.models.validation import Hiding, hide

MOST_PATCHES = 6
_MOST_CELLS_PER_PATCH = 20_000
_ENOUGH_CELLS = 8_000
_MOST_REHEARSALS = 10
# Rounds soon forget the marginal model that they start from.
_STEPS_BEFORE_ROUNDS = 3
_STEPS_TO_SCORE = 2
_STEPS_TO_DRAW_ALL_CELLS = 30
_CELL_BYTES = 32
_GAP_BYTES = 200

#: A kind of gap: whether its row is an empty time point, plus twice whether its column is.
Kind = int
#: The evidence and the errors of a patch's hidden cells, and its level.
Scores = tuple[dict[Kind, tuple[Evidence, np.ndarray]], float]


@dataclass(frozen=True, eq=False)
class ErrorBars:
    """The standardized error of patch ``i``'s gaps is ``values[i] * multiples[i]``."""

    values: Sequence[Kept]
    multiples: Sequence[float]
    shelves: Sequence[Shelf]


@dataclass(frozen=True, eq=False)
class _Held:
    """Hidden cells of one patch, their places among its gaps, and the ones to score."""

    cells: np.ndarray
    n_gaps: int
    among_gaps: np.ndarray
    scored: np.ndarray
    truth: np.ndarray


def error_bars(engine: Engine, fit: Fit) -> ErrorBars:
    """A standard error for every gap: a few rehearsals on some patches, then one pass over all."""
    n_patches = len(fit.state.patches)
    count = min(n_patches, MOST_PATCHES)
    chosen = ((np.arange(count) + 0.5) * n_patches / count).astype(int)
    with serial_blas():
        rehearse = functools.partial(_calibrations, engine, fit, chosen)
        calibrations = engine.stages.once("rehearsing", rehearse, [Calibration])
        shelf = engine.shelf(4 * fit.data.n_gaps)
        pieces = fit.data.patches(fit.seed).overlapping(fit.state.shared, fit.state.patches)
        tasks = [(piece, calibrations) for piece in pieces]
        found, shelves = map_in_batches(
            engine, _std, tasks, shelf, label="sizing errors", peak_bytes=_peak_bytes(fit)
        )
    # A model's errors on its own data are too small, so only their ratios between patches count.
    levels = np.array([level for _, level in found])
    multiples = np.exp(levels - levels[chosen].mean()).tolist()
    return ErrorBars([values for values, _ in found], multiples, shelves)


def _calibrations(engine: Engine, fit: Fit, chosen: np.ndarray) -> dict[Kind, Calibration]:
    held = fit.choice.held
    n_cells = max(int(held.sum()), 1) * len(chosen)
    # The errors of one patch go together, and more so those of one cloud or one time point.
    n_touching = max((held[1:] & held[:-1]).sum(), (held[:, 1:] & held[:, :-1]).sum())
    least = math.ceil((6 if n_touching > held.sum() / 2 else 2) / len(chosen))
    count = min(max(math.ceil(_ENOUGH_CELLS / n_cells), least), _affordable(fit, len(chosen)))
    seeds = range(fit.seed + 1, fit.seed + 1 + count)
    rehearsals: Iterable[list[Scores]]
    if len(chosen) == 1:  # The threads would have nothing else to share.
        local, needed = engine.on_driver(), _peak_bytes(fit)
        rehearse = functools.partial(_rehearse, local, fit, chosen)
        rehearsals = local.map(
            rehearse, [(s,) for s in seeds], label="rehearsing", peak_bytes=needed
        )
    else:
        rehearsals = (_rehearse(engine, fit, chosen, seed) for seed in seeds)
    scored: dict[Kind, list[tuple[np.ndarray, ...]]] = {}
    for found in rehearsals:
        typical = np.mean([level for _, level in found])
        for kinds, level in found:
            for kind, (about, errors) in kinds.items():
                shifted = about.raw + (level - typical)
                scored.setdefault(kind, []).append((shifted, about.features, errors))
    calibrations = {}
    for kind, parts in scored.items():
        raw, features, errors = map(np.concatenate, zip(*parts, strict=True))
        calibrations[kind] = calibrate(raw, features, errors, _spread(fit.data, len(errors)))
    return calibrations


def _spread(data: Prepared, n_errors: int) -> float:
    """That of the standardized data. If it is too small to rehearse on, the means may have fitted
    it exactly, so they are left in."""
    if n_errors < FEWEST_ERRORS:
        return float(np.nanstd(data.sample / np.median(data.scaling.scale))) or 1.0
    return float(np.nanstd(data.scaling.standardize(data.sample), dtype=float)) or 1.0


def _affordable(fit: Fit, n_patches: int) -> int:
    """As many rehearsals as take about as long as the fit did, counted in steps on one patch."""
    spent = fit.choice.n_steps + len(fit.state.patches) * (1 + fit.n_iter)
    each = 1 + fit.n_iter + _STEPS_TO_SCORE
    if "neighbors" in fit.settings.structures:
        each += round(_STEPS_TO_DRAW_ALL_CELLS * fit.data.patches(fit.seed).share_missing)
    each = each * n_patches + sum(count for _, count in _legs(fit))
    return int(np.clip(round(spent / each), 1, _MOST_REHEARSALS))


def _legs(fit: Fit) -> list[tuple[Settings, int]]:
    """The search's own way to the marginal model. A weak penalty cannot be jumped to."""
    most = _STEPS_BEFORE_ROUNDS if fit.choice.winner.rounds else math.inf
    return [(settings, int(min(count, most))) for settings, count in fit.choice.marginal.legs]


def _rehearse(engine: Engine, fit: Fit, chosen: np.ndarray, seed: int) -> list[Scores]:
    """Repeat the fit on the chosen patches with some cells hidden, and score each patch."""
    hiding, whole = Hiding.of(fit.data, seed), fit.data.blocks
    rows, handles = [whole.rows[at] for at in chosen], [whole.handles[at] for at in chosen]
    tasks = [
        (handle, hiding.of_rows(numbers), fit.data.scaling)
        for handle, numbers in zip(handles, rows, strict=True)
    ]
    held = list(engine.map(_hold_out, tasks, label="hiding cells", peak_bytes=_peak_bytes(fit)))
    blocks = replace(whole, rows=rows, handles=handles)
    blocks = blocks.deferred(_without, [each.cells for each in held])

    def part(patches: slice) -> Prepared:
        return replace(
            hiding.applied_to(fit.data),
            blocks=replace(blocks, rows=rows[patches], handles=blocks.handles[patches]),
            rows=np.concatenate(rows[patches]),
            n_gaps=sum(each.n_gaps for each in held[patches]),
        )

    # As in the search, the marginal model comes from one patch.
    data, middle, marginal = part(slice(None)), len(chosen) // 2, fit.choice.marginal
    patches, sample = data.patches(fit.seed), part(slice(middle, middle + 1)).patches(fit.seed)
    start = patchwise.begin(sample)
    for settings, count in _legs(fit):
        start = patchwise.iterate(engine, sample, start, settings, ROUND_RTOL, count)
    choice = replace(fit.choice, data=data, marginal=replace(marginal, state=start))
    state = fit_patches(engine, choice, fit.rtol, fit.max_iter).state
    pieces = patches.overlapping(state.shared, state.patches)
    cases = list(zip(pieces, held, strict=True))
    return list(engine.map(_score, cases, label="scoring cells", peak_bytes=_peak_bytes(fit)))


def _hold_out(raw: np.ndarray, hiding: Hiding, scaling: Scaling) -> _Held:
    held = hiding.cells(raw)
    patch, truth, _ = hide(raw, held, scaling)
    missing, (rows, columns) = np.isnan(patch), np.nonzero(held)
    # Constant lines are filled by a rule, and would hide how the model does on the others.
    seen = ~np.isnan(raw)  # fmax and fmin would not skip a signalling NaN.
    varies = [
        raw.max(axis, where=seen, initial=-np.inf) != raw.min(axis, where=seen, initial=np.inf)
        for axis in (1, 0)
    ]
    fair = np.flatnonzero(varies[0][rows] & varies[1][scaling.columns[columns]])
    fair = fair if len(fair) > len(truth) / 8 else np.arange(len(truth))
    fair = fair[:: math.ceil(len(fair) / _MOST_CELLS_PER_PATCH) or 1]
    cells = np.ravel_multi_index((rows, scaling.columns[columns]), raw.shape)
    among_gaps = np.flatnonzero(held[missing])
    return _Held(cells, int(missing.sum()), among_gaps, among_gaps[fair], truth[fair])


def _without(raw: np.ndarray, cells: np.ndarray) -> np.ndarray:
    hidden = np.array(raw, order="C")
    hidden.ravel()[cells] = np.nan
    return hidden


def _score(piece: Piece, held: _Held) -> Scores:
    errors = np.asarray(piece.values)[piece.own][held.scored] - held.truth
    found = list(_by_kind(piece, held.scored, held.among_gaps))
    return {kind: (about, errors[at]) for kind, at, about in found}, found[0][2].level


def _std(piece: Piece, calibrations: dict[Kind, Calibration], shelf: Shelf) -> tuple[Kept, float]:
    own = piece.own
    std, found = np.empty(own.stop - own.start, np.float32), []
    for kind, at, about in _by_kind(piece, np.arange(len(std)), np.arange(0)):
        calibration = calibrations.get(kind, calibrations[0])
        std[at] = np.exp(calibration.log_std(about.raw, about.features))
        found.append(about.level)
    residuals = piece.residuals(piece.local.row_means)
    floor = least_std(Filling(residuals, piece.missing, piece.row_factor, piece.shared.factor))
    return shelf.put(np.maximum(std, floor[piece.missing][own], out=std)), found[0]


def _by_kind(
    piece: Piece, among: np.ndarray, hidden: np.ndarray
) -> Iterator[tuple[Kind, np.ndarray, Evidence]]:
    """Evidence on some of the piece's own gaps, with the ordinary kind first and always.

    The other side's covariance is no help in an empty time point, so it is left out there.
    """
    gaps = np.flatnonzero(piece.missing)[piece.own]
    cells, real = gaps[among], np.delete(gaps, hidden)
    kinds, frame = np.zeros(piece.patch.shape, np.int8), piece.frame
    if frame.rows:
        kinds[frame.rows.empty] += 1
    if frame.columns:
        kinds[:, frame.columns.empty] += 2
    typical = np.zeros(kinds.shape, bool)
    typical.ravel()[real] = kinds.take(real) == 0
    residuals, kinds = piece.residuals(piece.local.row_means), kinds.take(cells)
    for kind in np.union1d(kinds, [0]).tolist():
        rows = Identity(len(residuals)) if kind == 2 else piece.row_factor
        columns = Identity(residuals.shape[1]) if kind == 1 else piece.shared.factor
        wanted = np.zeros(residuals.shape, bool)
        wanted.ravel()[cells[kinds == kind]] = True
        filling = Filling(residuals, piece.missing, rows, columns)
        yield kind, kinds == kind, evidence(filling, wanted, typical & (kind == 0), frame.seed)


def _peak_bytes(fit: Fit) -> int:
    patches = fit.data.patches(fit.seed)
    shape, share = (max(patches.n_rows), patches.n_columns), patches.share_missing
    of_step = patchwise.peak_bytes(*shape, fit.settings.structures, share)
    return of_step + evidence_bytes(shape, share)


def evidence_bytes(shape: tuple[int, int], share_missing: float) -> int:
    """What sizing a patch's errors takes beyond a step of the fit."""
    return int(math.prod(shape) * (_CELL_BYTES + _GAP_BYTES * share_missing) / 2)

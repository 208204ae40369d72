"""Filling rows or columns that a model was not fitted to, each from its own observed cells."""

import os
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from big_trcm.conditioning.ace import ConditionalMean
from big_trcm.conditioning.gaps import solve_gaps
from big_trcm.data.access import checked_output
from big_trcm.data.delivery import deliver
from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.data.matrix import matrix_layout
from big_trcm.data.survey import survey
from big_trcm.engine.blocks import regroup, split_rows
from big_trcm.engine.handles import Kept, Shelf
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.given import as_covariance
from big_trcm.linalg.operators import Covariance, Diagonal, Identity
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.models.marginals import Marginal
from big_trcm.storage.locations import Location

if TYPE_CHECKING:
    from big_trcm.models.trcm import TRCM

_SIDES = ("rows", "columns")
_BLOCK_CELLS = 2**18
_CELL_BYTES = 160
# A level that the fitted lines would reach by chance only this seldom is taken at face value.
_STRAY_CHANCE = 1e-3


def new_side(model: "TRCM", given: Any, new: str | None, variable: Hashable | None) -> str | None:
    """Whether ``x`` has new "rows" or "columns"; None if it is to be taken for the fitted lines.

    Without ``new``, a side is new if its shape or its set of labels differs and the other's don't.
    """
    if new is not None and new not in _SIDES:
        raise ValueError(f"new={new!r} is unknown; choose 'rows', 'columns' or None.")
    x = as_labelled(given, variable=variable)
    if new is not None or len(x.shape) != len(model.shape) or is_turned(model, x):
        return new
    layout = matrix_layout(x, model.column_axes)
    rows, columns = (_places(model, x, layout, side) is not None for side in _SIDES)
    return None if rows == columns else "rows" if columns else "columns"


def impute_new(
    model: "TRCM",
    x: Any,
    new: str,
    *,
    variable: Hashable | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    rtol: float = 1e-6,
    max_iter: int = 10_000,
    progress: bool | None = None,
) -> ConditionalMean:
    """Fill ``x``, whose "rows" or "columns" are ``new`` and whose other side is the fitted one."""
    check_stopping(rtol, max_iter)
    data = as_labelled(x, variable=variable)
    output = checked_output(out, overwrite, data.sources)
    layout, places = _matched(model, data, new)
    marginal = _marginal(model, new)
    with Engine(memory, scratch, progress) as engine:
        blocks = row_blocks(engine, data.values, layout, data.dtype)
        n_gaps = survey(engine, blocks).n_missing
        # The lines of a block share a solver, so the blocks must not depend on chunks or memory.
        groups = split_rows(np.arange(blocks.shape[0]), _BLOCK_CELLS // blocks.shape[1])
        blocks, shelf = regroup(engine, blocks, groups), engine.shelf(8 * n_gaps)
        arguments = places, marginal, _precisions(marginal), rtol, max_iter, shelf
        found = blocks.map(engine, _fill, *arguments, label="filling", cell_bytes=_CELL_BYTES)
        solved = Solution.joined([solution for _, solution in found])
        blocks = replace(blocks.deferred(_insert, solved.value), shelves=(*blocks.shelves, shelf))
        filled = deliver(engine, data, blocks, layout, output)
    if not solved.converged:
        warn_unconverged("The solver", solved.n_iter, solved.relative_residual, rtol, 3)
    return ConditionalMean(
        filled, solved.converged, solved.n_iter, solved.relative_residual, engine.n_passes
    ).read_from(data.sources)


@dataclass(frozen=True, eq=False)
class _WithLoadings:
    """The precision of ``covariance + loadings @ loadings.T``, by Woodbury's identity."""

    covariance: Covariance
    #: The precision is that of ``covariance`` less ``pulled @ pulled.T``.
    pulled: np.ndarray

    @classmethod
    def of(cls, covariance: Covariance, loadings: np.ndarray) -> "_WithLoadings":
        pulled = covariance.solve(loadings)
        values, vectors = np.linalg.eigh(loadings.T @ pulled)
        return cls(covariance, pulled @ (vectors / np.sqrt(1 + values.clip(0))))

    @property
    def size(self) -> int:
        return self.covariance.size

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        return self.covariance.solve(rhs) - self.pulled @ (self.pulled.T @ rhs)

    def precision_diagonal(self) -> np.ndarray:
        return self._diagonal

    @cached_property
    def _diagonal(self) -> np.ndarray:
        return self.covariance.precision_diagonal() - np.square(self.pulled).sum(axis=1)


def _precisions(marginal: Marginal) -> list[Any]:
    """Those to choose between. Loadings may leave nothing for the ties between cells to explain
    but the noise of the fitted lines, so with them independent cells are a candidate too."""
    covariance = as_covariance(marginal.covariance, len(marginal.mean), "The model's covariance")
    if marginal.loadings is None:
        return [covariance]
    candidates, loadings = [covariance], marginal.loadings.astype(float)
    if not isinstance(covariance, Identity | Diagonal):
        candidates.append(Identity(covariance.size))
    return [_WithLoadings.of(each, loadings) for each in candidates]


def _marginal(model: "TRCM", new: str) -> Marginal:
    """The one that the fit kept, or else the model's law for a typical line of that side."""
    sides = (model.row_mean, model.row_covariance), (model.column_mean, model.column_covariance)
    (levels, across), (mean, along) = sides if new == "rows" else sides[::-1]
    if (kept := model.new_rows if new == "rows" else model.new_columns) is not None:
        return replace(kept, covariance=kept.covariance or along)
    variance = float(np.mean(1 / across.precision_diagonal()[~np.isnan(levels)]))
    return Marginal(mean + np.nanmean(levels), along, float(np.nanvar(levels)), variance)


def is_turned(model: "TRCM", x: Labelled) -> bool:
    """Whether the data has the fitted axes in another order."""
    dims = tuple(map(str, x.dims))
    return dims != model.dims and sorted(dims) == sorted(model.dims)


def _places(model: "TRCM", x: Labelled, layout: Layout, side: str) -> np.ndarray | None:
    """Where each of the model's lines of that side is in the data, if it has just those."""
    axes = layout.row_axes if side == "rows" else layout.column_axes
    fitted: pd.Index = model.row_labels if side == "rows" else model.column_labels
    if any(x.shape[axis] != model.shape[axis] for axis in axes):
        return None
    if x.kind == "array" or (labels := x.labels(axes)).equals(fitted):
        return np.arange(len(fitted))
    if not (labels.is_unique and fitted.is_unique and labels.nlevels == fitted.nlevels):
        return None
    places = labels.get_indexer(fitted)
    return places if (places >= 0).all() else None


def _matched(model: "TRCM", x: Labelled, new: str) -> tuple[Layout, np.ndarray]:
    """The layout in which the new lines are rows, and the places of the model's cells in them."""
    if len(x.shape) != len(model.shape) or is_turned(model, x):
        raise ValueError(
            f"The data has the axes {x.dims}; transpose or reshape it to {model.dims}, as fitted."
        )
    layout, kept = matrix_layout(x, model.column_axes), _SIDES[new == "rows"]
    if (places := _places(model, x, layout, kept)) is None:
        raise ValueError(
            f"New {new} need exactly the fitted {kept}, but the data, of shape {x.shape}, has "
            f"others. Reindex it to the model's `{kept[:-1]}_labels`, with NaN where it has none."
        )
    return layout if new == "rows" else layout.transposed, places


def _fill(
    block: np.ndarray,
    places: np.ndarray,
    marginal: Marginal,
    precisions: list[Any],
    rtol: float,
    max_iter: int,
    shelf: Shelf,
) -> Solution[Kept]:
    """Each line is filled under the precision that predicts its observed cells best."""
    with np.errstate(invalid="ignore"):  # A signalling NaN is a gap like any other.
        residuals = np.ascontiguousarray(block[:, places] - marginal.mean)
    level_variance = marginal.level_variance / marginal.variance
    tried = Solution.joined(
        [_complete(residuals, each, level_variance, rtol, max_iter) for each in precisions]
    )
    completed, misses = map(np.array, zip(*tried.value, strict=True))
    fills = np.empty(block.shape)
    fills[:, places] = marginal.mean + completed[misses.argmin(axis=0), np.arange(len(block))]
    return tried.with_value(shelf.put(fills[np.isnan(block)]))


def _complete(
    residuals: np.ndarray, precision: Any, level_variance: float, rtol: float, max_iter: int
) -> Solution[tuple[np.ndarray, np.ndarray]]:
    """The completed lines, and the sum of each one's absolute leave-one-out errors.

    Completing a line of ones with the same gaps tells how much its level matters.
    """
    missing = np.isnan(residuals)
    counts, gaps = (~missing).sum(axis=1), np.flatnonzero(missing)
    plain = np.nansum(residuals, axis=1) / np.maximum(counts, 1)
    lines = np.where(missing, 0, residuals - plain[:, None])
    # A line's unit does not change its fill, and in a common one the solver treats all alike.
    units = np.abs(lines).max(axis=1, keepdims=True)
    lines /= np.where(units > 0, units, 1)
    ones, solutions = (~missing).astype(float), []
    for each in lines, ones:
        factors = [Identity(len(each)), precision]
        solutions.append(solve_gaps(each, gaps, factors, rtol=rtol, max_iter=max_iter))
        each.ravel()[gaps] = solutions[-1].value
    lines *= units

    with np.errstate(divide="ignore", invalid="ignore"):  # Lines with no data stay NaN.
        levels = _levels(lines, ones, plain, counts, precision, level_variance)
    lines += (plain - levels)[:, None] * ones
    misses = np.abs(precision.solve(lines.T).T) @ (1 / precision.precision_diagonal())
    return Solution.joined(solutions).with_value((lines + levels[:, None], misses))


def _levels(
    lines: np.ndarray,
    ones: np.ndarray,
    plain: np.ndarray,
    counts: np.ndarray,
    precision: Any,
    level_variance: float,
) -> np.ndarray:
    """Each line's level by generalized least squares, shrunk as far as the fitted lines' levels
    warrant, or hardly at all if a t test finds that it is not one of their kind."""
    weights = precision.solve(ones.T).T
    information = np.vecdot(weights, ones)
    extra = np.vecdot(weights, lines) / information
    left, levels = lines - extra[:, None] * ones, plain + extra
    scale = np.vecdot(left, precision.solve(left.T).T) / (counts - 1)
    doubt = 1 / information
    bar = np.square(stdtrit(counts - 1, _STRAY_CHANCE / 2)) * scale * (doubt + level_variance)
    trust = np.fmax(1 - bar / levels**2, 0)
    return levels * np.maximum(trust, level_variance / (level_variance + doubt))


def _insert(block: np.ndarray, values: np.ndarray) -> np.ndarray:
    filled = block.copy()
    filled[np.isnan(block)] = values
    return filled

"""A matrix as a problem for the flip-flop, and the answer in the matrix's own terms."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from big_trcm.data.survey import Survey
from big_trcm.engine.blocks import RowBlocks, regroup
from big_trcm.engine.passes import Engine
from big_trcm.models.assembly import Side, joined
from big_trcm.models.likelihood.flipflop import Parameters
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.structures import Structure
from big_trcm.models.penalized.units import Units
from big_trcm.models.penalized.window import Window


@dataclass(frozen=True, eq=False)
class Matrix:
    """``problem`` has those rows and columns of ``source`` that have data, as ``kept`` lists.

    If the columns are in ``units`` of their own, it has them standardized.
    """

    problem: Problem
    source: RowBlocks
    kept: tuple[np.ndarray, np.ndarray]
    units: Units | None

    @classmethod
    def of(cls, engine: Engine, blocks: RowBlocks, found: Survey, may_rescale: bool) -> "Matrix":
        rows, columns = np.flatnonzero(found.row_counts), np.flatnonzero(found.column_counts)
        shape = len(rows), len(columns)
        if min(shape) < 2:
            raise ValueError(
                f"Only {shape[0]} × {shape[1]} rows and columns have data, which their means "
                "explain entirely. At least two of each are needed."
            )
        live = blocks if shape == blocks.shape else _without_empty_lines(blocks, rows, columns)
        trimmed = Survey(
            found.row_counts[rows],
            *(each[columns] for each in (found.column_counts, found.lowest, found.highest)),
        )
        units = Units.if_mixed(engine, live, trimmed) if may_rescale else None
        if units:
            live, trimmed = units.standardized(live, trimmed)
        problem = Problem.of(engine, live, shape, trimmed)
        return cls(problem, blocks, (rows, columns), units)

    @property
    def origin(self) -> float | np.ndarray:
        """What the problem's zero is in the source: for all kept columns, or for each."""
        units, origin = self.units, self.problem.origin
        return units.centers + units.scales * origin if units else origin

    @property
    def unit(self) -> float | np.ndarray:
        """Likewise for the problem's unit."""
        return self.problem.unit * (self.units.scales if self.units else 1)

    def rmse(self, window: Window, misses: np.ndarray) -> float:
        """Of errors on the window's held-out cells, in the source's units."""
        columns = window.lines[1][np.nonzero(window.held)[1]]
        errors = misses * np.broadcast_to(self.unit, self.problem.shape[1])[columns]
        return math.hypot(*errors) / math.sqrt(len(errors)) if len(errors) else math.nan

    def sides(self, found: Parameters, structures: tuple[Structure, ...]) -> tuple[Side, Side]:
        """The short side carries the units and the constant, unless it is the identity."""
        carrier = int(structures[1].name != "identity")
        sides = []
        for axis, (size, kept) in enumerate(zip(self.source.shape, self.kept, strict=True)):
            own = [term.ravel() for term in found.mean if term.shape[axis] > 1]
            values, factor = sum(own, np.zeros(len(kept))), found.factors[axis]
            if axis == carrier:
                constant = sum(term.item() for term in found.mean if term.size == 1)
                values = self.origin + self.unit * (values + constant)
                with np.errstate(over="ignore", under="ignore"):
                    factor = factor.scaled(np.full(len(kept), self.unit))
            else:
                values *= self.problem.unit
            mean = np.full(size, np.nan)
            mean[kept] = values
            sides.append(Side(structures[axis].name, mean, joined(size, [kept], [factor]), None))
        return sides[0], sides[1]

    def with_gaps_from(self, engine: Engine, values: RowBlocks, *, are_spreads: bool) -> RowBlocks:
        """The source with its gaps taken from blocks in the problem's units and numbering.

        Spreads have no origin, and are zero in the observed cells.
        """
        rows, columns = self.kept
        raw = regroup(engine, self.source, [rows[at] for at in values.rows])
        shared = columns, 0.0 if are_spreads else self.origin, self.unit, are_spreads
        merged = raw.deferred(_merge, values.handles, *([each] * len(raw.rows) for each in shared))
        return replace(merged, shelves=raw.shelves + values.shelves)


def _merge(
    raw: np.ndarray, values: np.ndarray, columns: np.ndarray, origin: Any, unit: Any, zero: bool
) -> np.ndarray:
    missing, merged = np.isnan(raw), np.full_like(raw, np.nan)
    merged[:, columns] = origin + unit * values
    return np.where(missing, merged, raw.dtype.type(0) if zero else raw)


def _without_empty_lines(blocks: RowBlocks, rows: np.ndarray, columns: np.ndarray) -> RowBlocks:
    numbers = np.full(blocks.shape[0], -1)
    numbers[rows] = np.arange(len(rows))
    within = [np.flatnonzero(numbers[at] >= 0) for at in blocks.rows]
    trimmed = blocks.deferred(_take, within, [columns] * len(within))
    groups = [numbers[at[part]] for at, part in zip(blocks.rows, within, strict=True)]
    return replace(trimmed, shape=(len(rows), len(columns)), rows=groups)


def _take(block: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return block[np.ix_(rows, columns)]

"""The passes behind `tucker`: an array in boxes, projected on bases for some of its axes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from big_trcm.decomposition.multilinear import Bases, project, project_all_but_one, safe_norm
from big_trcm.engine.boxes import Boxes, Cut
from big_trcm.engine.passes import Engine
from big_trcm.linalg.kronecker import unfold

Pieces = tuple[float, list[np.ndarray]]

PROJECTING_BYTES = 16


@dataclass(frozen=True, eq=False)
class Projections:
    """What one read tells about an array.

    ``lines[axis]`` is the array projected on the bases of the other axes; or, where the axis has
    a sketch, that unfolded and multiplied by the sketch. ``core`` is projected on all the bases.
    """

    norm: float
    core: np.ndarray
    lines: list[np.ndarray]


def read_projection(
    engine: Engine, boxes: Boxes, bases: Bases, measure: bool = False
) -> tuple[float, np.ndarray]:
    """One pass: the norm if asked for, and the projection. It stops if the norm is not finite."""
    axes = list(zip(bases, boxes.shape, boxes.box_shape, strict=True))
    # Contracting a box along an axis where it is thin would enlarge it, so that is done here.
    thick = [None if b is None or b.shape[1] > length else b for b, _, length in axes]
    norm, total = 0.0, np.zeros([length if b is None else b.shape[1] for b, length, _ in axes])
    results = boxes.map(
        engine,
        _project,
        measure,
        along=[thick],
        label="projecting",
        cell_bytes=PROJECTING_BYTES,
        result_bytes=piece_bytes(
            boxes.box_shape, [None if b is None else b.shape[1] for b in bases]
        ),
    )
    for position, (box_norm, piece) in results:
        norm = math.hypot(norm, box_norm)
        if not math.isfinite(norm):
            break
        spans = list(zip(bases, thick, boxes.cut(position), strict=True))
        thin = [None if b is None or done is not None else b[span] for b, done, span in spans]
        total[tuple(span if b is None else slice(None) for b, _, span in spans)] += project(
            piece, thin
        )
    return norm, total


def piece_bytes(box_shape: Sequence[int], widths: Sequence[int | None]) -> int:
    """The size of a box once its task has contracted the axes that have a basis of some width."""
    return 8 * math.prod(min(n, width or n) for n, width in zip(box_shape, widths, strict=True))


def reading_sizes(
    box_shape: Sequence[int], widths: Sequence[int], n_along: int
) -> tuple[float, int]:
    """The bytes that a task of `read_projections` needs for each cell, and those it returns."""
    shrinkage = min(1, *(width / n for width, n in zip(widths, box_shape, strict=True)))
    pieces = ([*widths[:axis], None, *widths[axis + 1 :]] for axis in range(len(widths)))
    return 8 * (1 + n_along + 3 * shrinkage), sum(piece_bytes(box_shape, each) for each in pieces)


def _project(box: np.ndarray, bases: Bases, measure: bool) -> tuple[float, np.ndarray]:
    with np.errstate(invalid="ignore"):  # Cells that are not finite show in the norm.
        box = box.astype(np.float64, copy=False)
        return safe_norm(box) if measure else 0.0, project(box, bases)


def project_box(box: np.ndarray, bases: Bases) -> Pieces:
    """The norm of a box and its projections; or only the norm, if that is not finite."""
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN is harmless.
        box = box.astype(np.float64, copy=False)
    norm = safe_norm(box)
    return norm, project_all_but_one(box, bases) if math.isfinite(norm) else []


def read_projections(
    engine: Engine,
    boxes: Boxes,
    bases: Sequence[np.ndarray],
    sketches: Bases,
    kernel: Callable[..., Pieces] = project_box,
    *shared: Any,
    along: Sequence[Bases] = (),
) -> Projections | None:
    """One pass of ``kernel(box, bases, *along, *shared)``. It stops at a cell that is not finite.

    Contracting an axis along which boxes are thinner than the basis is wide would enlarge them.
    So those axes are contracted here, once enough neighboring boxes have been stacked.
    """
    widths = [basis.shape[1] for basis in bases]
    depths = [width // length + 1 for width, length in zip(widths, boxes.box_shape, strict=True)]
    thick = [basis if depth == 1 else None for basis, depth in zip(bases, depths, strict=True)]

    def stack_of(position: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(at // depth for at, depth in zip(position, depths, strict=True))

    cell_bytes, result_bytes = reading_sizes(boxes.box_shape, widths, len(along))
    results = boxes.ordered(stack_of).map(
        engine,
        kernel,
        *shared,
        along=[thick, *along],
        label="projecting",
        cell_bytes=cell_bytes,
        result_bytes=result_bytes,
    )
    norm, lines = 0.0, list(map(np.zeros, _line_shapes(boxes.shape, widths, sketches)))
    for stack, members in itertools.groupby(results, lambda result: stack_of(result[0])):
        outer = tuple(
            slice(spans[at * depth].start, spans[at * depth :][:depth][-1].stop)
            for spans, at, depth in zip(boxes.spans, stack, depths, strict=True)
        )
        parts = [np.empty(_piece_shape(outer, widths, thick, axis)) for axis in range(len(lines))]
        for position, (box_norm, pieces) in members:
            if not pieces:
                return None
            norm = math.hypot(norm, box_norm)
            cut = boxes.cut(position)
            for axis, (part, piece) in enumerate(zip(parts, pieces, strict=True)):
                part[_place(cut, outer, thick, axis)] = piece
        thin = [
            b[span] if t is None else None for b, t, span in zip(bases, thick, outer, strict=True)
        ]
        for axis, (part, sketch) in enumerate(zip(parts, sketches, strict=True)):
            part = project(part, [None if other == axis else b for other, b in enumerate(thin)])
            if sketch is None:
                lines[axis][(slice(None),) * axis + (outer[axis],)] += part
            else:
                lines[axis][outer[axis]] += unfold(part, axis) @ sketch
    whole = next(axis for axis, sketch in enumerate(sketches) if sketch is None)
    core = project(lines[whole], [b if axis == whole else None for axis, b in enumerate(bases)])
    return Projections(norm, core, lines)


def _line_shapes(
    shape: Sequence[int], widths: Sequence[int], sketches: Bases
) -> list[tuple[int, ...]]:
    return [
        (*widths[:axis], length, *widths[axis + 1 :]) if each is None else (length, each.shape[1])
        for axis, (length, each) in enumerate(zip(shape, sketches, strict=True))
    ]


def _piece_shape(outer: Cut, widths: Sequence[int], thick: Bases, own: int) -> list[int]:
    return [
        span.stop - span.start if axis == own or thick[axis] is None else widths[axis]
        for axis, span in enumerate(outer)
    ]


def _place(cut: Cut, outer: Cut, thick: Bases, own: int) -> Cut:
    """Where a box's piece lies in its stack."""
    return tuple(
        slice(span.start - around.start, span.stop - around.start)
        if axis == own or thick[axis] is None
        else slice(None)
        for axis, (span, around) in enumerate(zip(cut, outer, strict=True))
    )

"""An array of any number of axes as a grid of boxes that follows its own chunking."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import dask.array as da
import numpy as np

from big_trcm.engine.handles import Deferred, Handle, Kept, Shelf
from big_trcm.engine.layout import check_chunks
from big_trcm.engine.memory import MemoryPlan
from big_trcm.engine.passes import Engine
from big_trcm.engine.reading import read_box, stored_source

T = TypeVar("T")
Cut: TypeAlias = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Boxes:
    """``handles[position]`` holds the cells ``cut(position)``, as they are stored.

    ``spans`` has the slices of each axis. ``shelf`` keeps the handles' scratch alive.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    spans: Sequence[Sequence[slice]]
    handles: dict[tuple[int, ...], Handle]
    shelf: Shelf | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def box_shape(self) -> tuple[int, ...]:
        """The shape of the largest box."""
        return tuple(max(span.stop - span.start for span in spans) for spans in self.spans)

    def cut(self, position: tuple[int, ...]) -> Cut:
        return tuple(spans[at] for spans, at in zip(self.spans, position, strict=True))

    def ordered(self, key: Callable[[tuple[int, ...]], Any]) -> "Boxes":
        """The same boxes, visited in the order that ``key`` gives their positions."""
        return replace(self, handles={at: self.handles[at] for at in sorted(self.handles, key=key)})

    def map(
        self,
        engine: Engine,
        kernel: Callable[..., T],
        *shared: Any,
        along: Sequence[Sequence[np.ndarray | None]] = (),
        label: str,
        cell_bytes: float,
        extra_bytes: int = 0,
        result_bytes: int = 0,
    ) -> Iterator[tuple[tuple[int, ...], T]]:
        """Yield each position with ``kernel(box, *along, *shared)``.

        Each entry of ``along`` has a matrix or None for each axis, and a task is sent only the
        rows that its box spans. The kernel needs ``cell_bytes`` for each cell besides the box, and
        ``extra_bytes`` once.
        """
        tasks = [
            (handle, *(_rows_of(matrices, self.cut(at)) for matrices in along), *shared)
            for at, handle in self.handles.items()
        ]
        peak_bytes = task_bytes(self.box_shape, self.dtype, cell_bytes) + extra_bytes
        results = engine.map(
            kernel, tasks, label=label, peak_bytes=peak_bytes, result_bytes=result_bytes
        )
        return zip(self.handles, results, strict=True)


def task_bytes(box_shape: Sequence[int], dtype: np.dtype, cell_bytes: float) -> int:
    """What a task needs for its box, and for a kernel that takes ``cell_bytes`` more a cell."""
    # Decoding a chunk holds a few copies of it, which are gone when the kernel starts.
    return int((dtype.itemsize + max(cell_bytes, 2 * dtype.itemsize)) * math.prod(box_shape))


def box_spans(plan: MemoryPlan, values: np.ndarray | da.Array) -> list[list[slice]]:
    """Where `boxes_of` cuts each axis."""
    cells = plan.block_bytes // 8
    if isinstance(values, np.ndarray):
        return _slabs(values, cells, plan.threads * plan.workers)
    check_chunks(plan, values, values.dtype)
    return _merged(values.chunks, cells)


def boxes_of(engine: Engine, values: np.ndarray | da.Array) -> Boxes:
    """The array in boxes that suit the memory plan, and are whole multiples of its chunks.

    A lazy array that fits in memory is read now, once. Any other is read by each pass.
    """
    spans = box_spans(engine.plan, values)
    if isinstance(values, np.ndarray):
        # Workers read a large array from scratch, so that it stays out of the scheduler.
        shelf = engine.shelf(values.nbytes) if engine.client else Shelf()
        slabs = [shelf.put(values[cut]) for cut in itertools.product(*spans)]
        return Boxes(values.shape, values.dtype, spans, _by_position(spans, slabs), shelf)
    if (source := stored_source(values)) is not None:
        pieces = [Deferred(read_box, (source, cut)) for cut in itertools.product(*spans)]
    else:
        chunks = tuple(tuple(span.stop - span.start for span in each) for each in spans)
        pieces = list(values.rechunk(chunks, method="tasks").to_delayed().ravel())
    boxes = Boxes(values.shape, values.dtype, spans, _by_position(spans, pieces))
    return cache(engine, boxes) if engine.fits(boxes.nbytes) else boxes


def cache(engine: Engine, boxes: Boxes) -> Boxes:
    """Decode the boxes once and keep them, in memory if they fit and else in scratch."""
    if boxes.shelf is not None:
        return boxes
    shelf = engine.shelf(boxes.nbytes)
    kept = boxes.map(engine, _keep, shelf, label="reading", cell_bytes=0)
    return replace(boxes, handles=dict(kept), shelf=shelf)


def _by_position(spans: Sequence[Sequence[slice]], pieces: Sequence[Handle]) -> dict[Any, Handle]:
    return dict(zip(np.ndindex(*map(len, spans)), pieces, strict=True))


def _keep(box: np.ndarray, shelf: Shelf) -> Kept:
    return shelf.put(box)


def _rows_of(matrices: Sequence[np.ndarray | None], cut: Cut) -> list[np.ndarray | None]:
    return [None if each is None else each[span] for each, span in zip(matrices, cut, strict=True)]


def _spans(edges: np.ndarray) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(np.unique(edges).tolist())))


def _slabs(values: np.ndarray, cells: int, n_threads: int) -> list[list[slice]]:
    """Cut the axes that vary slowest in memory, so that no box of a contiguous array is a copy."""
    counts, wanted = [1] * values.ndim, math.ceil(values.size / max(cells, 1))
    if wanted > 1:
        wanted += -wanted % n_threads
    for axis in np.argsort(-np.abs(values.strides), kind="stable"):
        counts[axis] = min(wanted, values.shape[axis])
        wanted = math.ceil(wanted / counts[axis])
    return [
        _spans(np.arange(n + 1) * size // n) for n, size in zip(counts, values.shape, strict=True)
    ]


def _merged(chunks: Sequence[Sequence[int]], cells: int) -> list[list[slice]]:
    """Join neighboring chunks up to ``cells``, the thinnest axis first: cubes shrink the most."""
    edges = [np.unique(np.cumsum([0, *sizes])) for sizes in chunks]
    while True:
        lengths = [int(np.diff(cuts).max()) for cuts in edges]
        divided = [axis for axis, cuts in enumerate(edges) if len(cuts) > 2]
        if not divided or 2 * math.prod(lengths) > cells:
            return [_spans(cuts) for cuts in edges]
        axis = min(divided, key=lengths.__getitem__)
        edges[axis] = np.append(edges[axis][:-1:2], edges[axis][-1])

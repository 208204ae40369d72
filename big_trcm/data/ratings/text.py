"""Text files of ratings, read in blocks that end where a record does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from big_trcm.data.ratings.batches import Batch, Source
from big_trcm.data.ratings.cells import Spelling
from big_trcm.data.ratings.columns import Columns
from big_trcm.data.ratings.dialect import Dialect, sniff
from big_trcm.data.ratings.files import File, describe, grouped
from big_trcm.data.ratings.parsing import Block, parse
from big_trcm.engine.handles import Deferred
from big_trcm.engine.memory import MemoryPlan
from big_trcm.storage.locations import resolve

#: How far a reader looks for the end of a record. A quoted cell must be shorter.
WINDOW = 2**17
LARGEST_BLOCK = 2**25
_SMALLEST_SHARE = 2**22

# Working bytes for each byte of a block, and planning figures for the size of a file.
_TASK_BYTES = 12
_BYTES_PER_RATING, _COMPRESSION = 12, 5


@dataclass(frozen=True)
class TextOptions:
    columns: Columns
    separator: str | None
    spelling: Spelling


@dataclass(frozen=True)
class _Span:
    """The records of a file from the first boundary after ``start`` to that after ``stop``."""

    file: File
    start: int = 0
    stop: int | None = None


def text_source(files: Sequence[File], options: TextOptions, plan: MemoryPlan) -> Source:
    """Small files share a task, and a large one is divided unless it must be read in order."""
    size = min(LARGEST_BLOCK, max(4 * WINDOW, plan.budget // (_TASK_BYTES * plan.threads)))
    # Every thread gets a share, unless that is too little to be worth a task.
    share = sum(file.size for file in files) // (plan.threads * plan.workers) + 1
    size = min(size, max(share, _SMALLEST_SHARE))
    first = next(filter(None, (_dialect(file, options) for file in files)), None)
    if first is None:
        raise ValueError(f"There are no ratings in {describe(files)}: it is empty.")
    spans, sizes = [], []
    for file in files:
        n_bytes = file.size * (_COMPRESSION if file.compression else 1)
        n_spans = -(-n_bytes // size) if n_bytes > size and file.is_plain else 1
        cuts = [k * n_bytes // n_spans for k in range(n_spans)]
        spans += [_Span(file, *ends) for ends in zip(cuts, [*cuts[1:], None], strict=True)]
        sizes += [n_bytes // n_spans] * n_spans
    return Source(
        [Deferred(_batches, (group, options, size)) for group in grouped(spans, sizes, size)],
        describe(files),
        sum(sizes) // _BYTES_PER_RATING,
        _TASK_BYTES * min(size, sum(sizes)),
        first.names,
        locations=tuple(resolve(file.location) for file in files),
        is_text=True,
    )


def _dialect(file: File, options: TextOptions) -> Dialect | None:
    with file.open_text() as stream:
        head = stream.read(WINDOW)
        while not head.strip() and (more := stream.read(WINDOW)):
            head += more
        if stream.read(1):
            head = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1 or None]
        return sniff(head + b"\n", options.columns, options.separator, file.shown)


def _batches(spans: list[_Span], options: TextOptions, size: int) -> Iterator[Batch]:
    """Parse together as many small blocks as make up a large one."""
    pending: list[Block] = []
    n_bytes = 0
    for span in spans:
        for block in _blocks(span, options, size):
            alike = pending and _kind(pending[0].dialect) == _kind(block.dialect)
            if pending and (not alike or n_bytes + len(block.data) > size):
                yield from parse(pending, options.spelling)
                pending, n_bytes = [], 0
            pending.append(block)
            n_bytes += len(block.data)
    if pending:
        yield from parse(pending, options.spelling)


def _kind(dialect: Dialect) -> tuple[str, set[str]]:
    return dialect.separator, set(dialect.positions)


def _blocks(span: _Span, options: TextOptions, size: int) -> Iterator[Block]:
    if not (dialect := _dialect(span.file, options)):
        return
    with span.file.open_text() as stream:
        if span.start or span.stop:
            start = _boundary_after(stream, span.start, dialect) if span.start else 0
            stop = _boundary_after(stream, span.stop, dialect) if span.stop else span.file.size
            stream.seek(start := max(start, dialect.start))
            if start < stop:
                yield Block(span.file, dialect, start, stream.read(stop - start))
            return
        offset, carried = len(stream.read(dialect.start)), b""
        while data := carried + stream.read(min(size, 8 * span.file.size)):
            rest, carried = _to_boundary(stream, dialect)
            yield Block(span.file, dialect, offset, data + rest)
            offset += len(data) + len(rest)


def _boundary_after(stream: IO[bytes], position: int, dialect: Dialect) -> int:
    stream.seek(position)
    return position + len(_to_boundary(stream, dialect)[0])


def _to_boundary(stream: IO[bytes], dialect: Dialect) -> tuple[bytes, bytes]:
    """Read on past a boundary, and return what came before it and what after."""
    window = b""
    while more := stream.read(max(WINDOW, len(window))):
        window += more
        if cut := dialect.boundary(window):
            return window[:cut], window[cut:]
    return window, b""

"""Text files of ratings, read in blocks that end where a record does."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from big_trcm.data.ratings.batches import Batch, Source
from big_trcm.data.ratings.cells import CellError, Cells, Spelling
from big_trcm.data.ratings.columns import NOUNS, Columns
from big_trcm.data.ratings.dialect import Dialect, records, single_byte, sniff
from big_trcm.data.ratings.files import File, describe, grouped
from big_trcm.engine.handles import Deferred
from big_trcm.engine.memory import MemoryPlan

#: How far a reader looks for the end of a record. A quoted cell must be shorter.
WINDOW = 2**17
LARGEST_BLOCK = 2**25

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


@dataclass(frozen=True, eq=False)
class _Block:
    """Whole records, which begin at byte ``offset`` of a file's text."""

    file: File
    dialect: Dialect
    offset: int
    data: bytes

    def error(self, line: int, problem: str) -> ValueError:
        """An error about a line of the block. Only now are the lines before it counted."""
        with self.file.open_text() as stream:
            ends = io.IncrementalNewlineDecoder(None, translate=True)
            for done in range(0, self.offset, LARGEST_BLOCK):
                before = stream.read(min(LARGEST_BLOCK, self.offset - done))
                line += ends.decode(before.decode("latin-1")).count("\n")
            # A carriage return that is still pending ends a line, unless the block has its rest.
            line += ends.decode("", True).count("\n") and not self.data.startswith(b"\n")
        return ValueError(f"{self.file.location}, line {line + 1}: {problem}.")


def text_source(files: Sequence[File], options: TextOptions, plan: MemoryPlan) -> Source:
    """Small files share a task, and a large one is divided unless it must be read in order."""
    size = min(LARGEST_BLOCK, max(4 * WINDOW, plan.budget // (_TASK_BYTES * plan.threads)))
    first = next(filter(None, (_dialect(file, options) for file in files)), None)
    if first is None:
        raise ValueError(f"There are no ratings in {describe(files)}: it is empty.")
    spans, sizes = [], []
    for file in files:
        n_bytes = file.size * (_COMPRESSION if file.compression else 1)
        n_spans = -(-n_bytes // size) if n_bytes > size and file.is_plain() else 1
        cuts = [k * n_bytes // n_spans for k in range(n_spans)]
        spans += [_Span(file, *ends) for ends in zip(cuts, [*cuts[1:], None], strict=True)]
        sizes += [n_bytes // n_spans] * n_spans
    return Source(
        [Deferred(_batches, (group, options, size)) for group in grouped(spans, sizes, size)],
        describe(files),
        sum(sizes) // _BYTES_PER_RATING,
        _TASK_BYTES * min(size, sum(sizes)),
        first.names,
        locations=tuple(file.location for file in files),
    )


def _dialect(file: File, options: TextOptions) -> Dialect | None:
    with file.open_text() as stream:
        head = stream.read(WINDOW)
        while not head.strip() and (more := stream.read(WINDOW)):
            head += more
        if stream.read(1):
            head = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1 or None]
        return sniff(head + b"\n", options.columns, options.separator, file.location)


def _batches(spans: list[_Span], options: TextOptions, size: int) -> Iterator[Batch]:
    """Parse each block, and convert together as many small ones as make up a large one."""
    pending: list[tuple[_Block, pa.Table]] = []
    n_bytes = 0
    for span in spans:
        for block in _blocks(span, options, size):
            alike = pending and _kind(pending[0][0].dialect) == _kind(block.dialect)
            if pending and (not alike or n_bytes + len(block.data) > size):
                yield from _convert(pending, options.spelling)
                pending, n_bytes = [], 0
            pending.append((block, _parse(block)))
            n_bytes += len(block.data)
    if pending:
        yield from _convert(pending, options.spelling)


def _kind(dialect: Dialect) -> tuple[str, set[str]]:
    return dialect.separator, set(dialect.positions)


def _blocks(span: _Span, options: TextOptions, size: int) -> Iterator[_Block]:
    if not (dialect := _dialect(span.file, options)):
        return
    with span.file.open_text() as stream:
        if span.start or span.stop:
            start = _boundary_after(stream, span.start, dialect) if span.start else 0
            stop = _boundary_after(stream, span.stop, dialect) if span.stop else span.file.size
            stream.seek(start := max(start, dialect.start))
            if start < stop:
                yield _Block(span.file, dialect, start, stream.read(stop - start))
            return
        offset, carried = len(stream.read(dialect.start)), b""
        while data := carried + stream.read(min(size, 8 * span.file.size)):
            rest, carried = _to_boundary(stream, dialect)
            yield _Block(span.file, dialect, offset, data + rest)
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


def _parse(block: _Block) -> pa.Table:
    """A column of strings for each role."""
    dialect = block.dialect
    data = single_byte(block.data, dialect.separator)
    if dialect.has_headings:
        for end in (b"\n", b"\r"):
            if end in data:
                data = data.replace(b":" + end, b":" + 2 * dialect.delimiter.encode() + end)
    with suppress(pa.ArrowInvalid):
        table = _read_even(data, dialect.delimiter, dialect.n_cells, dialect)
        if _is_regular(data, table, dialect):
            return table.select(list(dialect.positions))
    return _read_even(_evened(block), ",", dialect.width, dialect)


def _read_even(data: bytes, delimiter: str, n_cells: int, dialect: Dialect) -> pa.Table:
    """Parse lines of equally many cells. Keep those with a role, and any past the width."""
    roles = {k: role for role, k in dialect.positions.items()}
    names = [roles.get(k, str(k)) for k in range(n_cells)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(data or b"\n"),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=8 * WINDOW, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=b'"' in data),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[*dialect.positions, *names[dialect.width :]],
        ),
    )


def _is_regular(data: bytes, table: pa.Table, dialect: Dialect) -> bool:
    """Whether Arrow's reading stands. It takes a quote after padding for text and a run of
    spaces for empty cells, and it lets a stray quote swallow the lines that follow."""
    spare = table.columns[len(dialect.positions) :]
    if any(pc.any(pc.not_equal(column, "")).as_py() for column in spare):
        return False
    if dialect.delimiter == " " and (data.startswith(b" ") or re.search(rb"[\r\n ] ", data)):
        return False
    if b'"' not in data:
        return True
    n_lines = data.count(b"\n" if b"\n" in data else b"\r") + (data[-1] not in b"\r\n")
    return n_lines == table.num_rows and b' "' not in data


def _evened(block: _Block) -> bytes:
    """The block as plain CSV, with every line of the full width."""
    dialect, text = block.dialect, io.StringIO()
    writer = csv.writer(text)
    for line, cells in _records(block):
        if len(cells) > dialect.width:
            raise block.error(
                line,
                f"found {len(cells)} cells where {dialect.width} belong. A cell that holds the "
                f"separator {dialect.separator!r}, be it as a decimal comma, needs quotes",
            )
        if max(dialect.positions.values()) < len(cells) < dialect.least:
            raise block.error(line, f"found {len(cells)} cells where {dialect.width} belong")
        writer.writerow(cells + [""] * (dialect.width - len(cells)))
    return text.getvalue().encode()


def _records(block: _Block) -> Iterator[tuple[int, list[str]]]:
    try:
        yield from records(block.data, block.dialect.separator, strict=True)
    except csv.Error as error:
        problem = f"a quote is not closed where its cell ends ({error.args[0]})"
        raise block.error(error.args[1], problem) from None
    except UnicodeError:
        try:
            block.data.decode()
        except UnicodeDecodeError as error:
            line = len((block.data[: error.start] + b".").splitlines()) - 1
            problem = "the text is not utf-8. Pass its encoding, as in encoding='cp1252'"
            raise block.error(line, problem) from None


def _convert(parsed: list[tuple[_Block, pa.Table]], spelling: Spelling) -> Iterator[Batch]:
    dialect = parsed[0][0].dialect
    table = pa.concat_tables(part.select(list(dialect.positions)) for _, part in parsed)
    if not table.num_rows:
        return
    cells = {role: Cells.of(table[role]) for role in dialect.positions}
    filled = np.ones(table.num_rows, bool)
    if all(each.blank().any() for each in cells.values()):
        filled = ~np.logical_and.reduce([each.blank()[each.codes] for each in cells.values()])
    wanted = filled
    if dialect.has_headings:
        cells["column"], headings = _films(cells["row"], cells["value"])
        wanted = filled & ~headings
    if not wanted.all():
        cells = {role: each.select(wanted) for role, each in cells.items()}
    if not wanted.any():
        return
    spelling = replace(spelling, dots_may_group=dialect.separator == ";")
    try:
        for role in sorted(cells, key=list(NOUNS).index):
            advice = ". Pass time=False to leave the times out" if role == "time" else ""
            cells[role].refuse(cells[role].blank(), f"the {NOUNS[role]} is missing{advice}")
        values = cells["value"].numbers(spelling)
        times = cells["time"].times(spelling) if "time" in cells else None
        rows = cells["row"].ids()
        if dialect.has_headings and rows.distinct.dtype == object:
            cells["row"].refuse(cells["row"].matching(":"), "{} is neither a heading nor a user")
    except CellError as error:
        position, problem = error.args
        earlier = int(filled[: np.flatnonzero(wanted)[position]].sum())
        block, line = next(islice(_filled_lines([block for block, _ in parsed]), earlier, None))
        raise block.error(line, problem) from None
    yield Batch(rows, cells["column"].ids(), values, times)


def _films(firsts: Cells, values: Cells) -> tuple[Cells, np.ndarray]:
    """The film of each line in the Netflix layout, and which lines are headings."""
    is_heading = np.asarray(pc.ends_with(firsts.texts, ":"))[firsts.codes]
    starts = np.flatnonzero(is_heading)
    is_heading[starts] = values.blank()[values.codes[starts]]
    starts = np.flatnonzero(is_heading)
    films = Cells.of(pc.utf8_rtrim(firsts.texts.take(firsts.codes[starts]), ":"))
    lengths = np.diff([0, *starts[1:], len(is_heading)])
    return Cells(np.repeat(films.codes, lengths), films.texts), is_heading


def _filled_lines(blocks: list[_Block]) -> Iterator[tuple[_Block, int]]:
    for block in blocks:
        for line, cells in _records(block):
            if any(cells[k] for k in block.dialect.positions.values() if k < len(cells)):
                yield block, line

"""From blocks of text to batches, with errors that name the file and the line."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from big_trcm.data.delimited import Record, single_byte
from big_trcm.data.ratings import netflix, usual
from big_trcm.data.ratings.batches import Batch, Ids
from big_trcm.data.ratings.cells import CellError, Cells, Spelling, plain_integers
from big_trcm.data.ratings.columns import NOUNS
from big_trcm.data.ratings.dialect import Dialect, records
from big_trcm.data.ratings.files import File

#: Less text than this is parsed sooner than a kernel is loaded.
WORTH_COMPILING = 2**20

_STRIDE = 2**20


@dataclass(frozen=True, eq=False)
class Block:
    """Whole records, which begin at byte ``offset`` of a file's text."""

    file: File
    dialect: Dialect
    offset: int
    data: bytes

    def error(self, line: int, problem: str) -> ValueError:
        """An error about a line of the block. Only now are the lines before it counted."""
        with self.file.open_text() as stream:
            ends = io.IncrementalNewlineDecoder(None, translate=True)
            for done in range(0, self.offset, _STRIDE):
                before = stream.read(min(_STRIDE, self.offset - done))
                line += ends.decode(before.decode("latin-1")).count("\n")
            # A carriage return that is still pending ends a line, unless the block has its rest.
            line += ends.decode("", True).count("\n") and not self.data.startswith(b"\n")
        return ValueError(f"{self.file.shown}, line {line + 1}: {problem}.")


def parse(blocks: list[Block], spelling: Spelling) -> Iterator[Batch]:
    """Yield the ratings, if any, in blocks that have the same separator and roles."""
    dialect = blocks[0].dialect
    if sum(len(block.data) for block in blocks) > WORTH_COMPILING and (
        batch := _scanned(blocks, spelling)
    ):
        yield batch
        return
    table = pa.concat_tables(_table(block).select(list(dialect.positions)) for block in blocks)
    if not table.num_rows:
        return
    # A column of plain integers has no blank, and need not be hashed as text.
    plain = {
        role: integers
        for role in {*dialect.positions} - {"value", *(["time"] if spelling.time_format else [])}
        if not dialect.has_headings and (integers := plain_integers(table[role])) is not None
    }
    cells = {role: Cells.of(table[role]) for role in dialect.positions if role not in plain}
    filled = np.full(table.num_rows, bool(plain))
    for each in cells.values():
        filled |= ~each.blank()[each.codes] if each.blank().any() else True
    wanted = filled
    if dialect.has_headings:
        cells["column"], headings = netflix.films_of_lines(cells["row"], cells["value"])
        wanted = filled & ~headings
    if not wanted.all():
        cells = {role: each.select(wanted) for role, each in cells.items()}
    try:
        if wanted.any():
            yield _convert(plain, cells, dialect, spelling)
    except CellError as error:
        position, problem = error.args
        earlier = int(filled[: np.flatnonzero(wanted)[position]].sum())
        block, line = next(islice(_filled_lines(blocks), earlier, None))
        raise block.error(line, problem) from None


def _scanned(blocks: list[Block], spelling: Spelling) -> Batch | None:
    dialect = blocks[0].dialect
    data = b"\n".join([*(block.data for block in blocks), b""])
    if dialect.has_headings:
        return None if spelling.time_format else netflix.scan(data, "time" in dialect.positions)
    layouts = [(b.dialect.positions, b.dialect.width, b.dialect.n_cells) for b in blocks]
    is_uniform = layouts.count(layouts[0]) == len(layouts)
    return usual.scan(data, dialect, spelling) if is_uniform else None


def _convert(
    plain: dict[str, np.ndarray], cells: dict[str, Cells], dialect: Dialect, spelling: Spelling
) -> Batch:
    for role in sorted(cells, key=list(NOUNS).index):
        advice = ". Pass time=False to leave the times out" if role == "time" else ""
        cells[role].refuse(cells[role].blank(), f"the {NOUNS[role]} is missing{advice}")
    spelling = replace(spelling, dots_may_group=dialect.separator == ";")
    rows, columns = (
        Ids.of(plain[role]) if role in plain else cells[role].ids() for role in ("row", "column")
    )
    if dialect.has_headings and rows.distinct.dtype == object:
        cells["row"].refuse(cells["row"].matching(":"), "{} is neither a heading nor a customer")
    values = cells["value"].numbers(spelling)
    times = cells["time"].times(spelling) if "time" in cells else plain.get("time")
    return Batch(rows, columns, values, times)


def _table(block: Block) -> pa.Table:
    """A column of strings for each role."""
    dialect = block.dialect
    data = single_byte(block.data, dialect.separator)
    if dialect.has_headings:
        data = netflix.widen_headings(data, dialect.delimiter)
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
        pyarrow.csv.ReadOptions(use_threads=False, block_size=_STRIDE, column_names=names),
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


def _evened(block: Block) -> bytes:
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


def _records(block: Block) -> Iterator[Record]:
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


def _filled_lines(blocks: list[Block]) -> Iterator[tuple[Block, int]]:
    for block in blocks:
        for line, cells in _records(block):
            if any(cells[k] for k in block.dialect.positions.values() if k < len(cells)):
                yield block, line

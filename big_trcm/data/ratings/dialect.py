"""How a text file is laid out, judged from its first lines, and where its records end."""

import csv
import functools
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from big_trcm.data.ratings.columns import ColumnError, Columns

# Where several fit equally well, the earlier is less likely to be there by chance.
_SEPARATORS = ("\t", "::", ";", ",", "|", " ")
# Parsers take one byte, so any longer separator is first replaced by this.
_STAND_IN = "\x1f"
_SAMPLE = 100
_NUMERIC = re.compile(r"[+−-]?[.,]?\d[\d.,]*(e[+-]?\d+)?|[+-]?(nan?|inf)", re.IGNORECASE)
_TIMELIKE = re.compile(r"\d{9,}([.,]\d*)?|.*\d+[ ./-]+\w+[ ,./-]+\d\d.*")
_NETFLIX_START = re.compile(
    rb'(?:\xef\xbb\xbf)?\s*"?\d+:"?[,;\t ]*[\r\n]\s*(?:[^\r\n]*?([,;\t]))?', re.ASCII
)
_NETFLIX_HEADING = re.compile(rb'[\r\n](?=[ "]*\d+:"?[,;\t ]*[\r\n])')


@dataclass(frozen=True)
class Dialect:
    """The layout of a file.

    Attributes
    ----------
    start : int
        The byte at which its ratings begin.
    positions : dict
        The cell that has each role. In the Netflix layout, headings give the column.
    width, least : int
        The most and the fewest cells in a line, not counting empty ones at the end.
    n_cells : int
        The cells in the first line of ratings, counting those.
    names : pair
        What the header calls the row ids and the column ids.
    """

    separator: str
    start: int
    positions: dict[str, int]
    width: int
    least: int
    n_cells: int
    names: tuple[str | None, str | None] = (None, None)

    @property
    def has_headings(self) -> bool:
        return "column" not in self.positions

    @property
    def delimiter(self) -> str:
        return _delimiter(self.separator)

    def boundary(self, window: bytes) -> int | None:
        """Where a record, or a film, begins in bytes taken from anywhere in the file."""
        if self.has_headings:
            heading = _NETFLIX_HEADING.search(window)
            return heading and heading.end()
        closing, rest = _boundary_patterns(self.separator[-1].encode()[-1:])
        # After such a quote the text is outside quotes, whether or not it was before.
        closed = closing.search(window) if b'"' in window else None
        end = rest.match(window, closed.end()) if closed else re.search(rb"[\r\n]", window)
        return end and end.end()


def records(data: bytes, separator: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the line, from 0, and the unpadded cells of each record, less empty ones at its end.

    A `csv.Error` gets the line as its second argument.
    """
    text = io.TextIOWrapper(io.BytesIO(single_byte(data, separator)), "utf-8", newline="")
    delimiter = _delimiter(separator)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 0
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num
    except csv.Error as error:
        raise csv.Error(str(error), line) from None


def single_byte(data: bytes, separator: str) -> bytes:
    """The data with a separator that a parser can take, and no padding after a closing quote."""
    delimiter = _delimiter(separator).encode()
    if separator.encode() != delimiter:
        data = data.replace(separator.encode(), delimiter)
    if delimiter != b" " and b'"' in data:
        data = re.sub(rb'"(?<!"") +(?=[%s\r\n]|\Z)' % re.escape(delimiter), b'"', data)
    return data


def sniff(head: bytes, columns: Columns, separator: str | None, where: str) -> Dialect | None:
    """The layout of a file that begins with these whole lines. None if they are blank."""
    if netflix := _NETFLIX_START.match(head):
        return _netflix(head, separator or (netflix[1] or b",").decode(), columns, where)
    if b"\0" in head:
        raise UnicodeError("it has NUL bytes")
    start = len(head) - len(head.removeprefix(b"\xef\xbb\xbf"))
    if declared := re.match(rb'"?sep=([^\r\n])"?[^\w\r\n]*[\r\n]', head[start:], re.IGNORECASE):
        separator, start = separator or declared[1].decode(), start + declared.end()
    samples = {each: _sample(head[start:], each) for each in _candidates(separator, head)}
    if not all(samples.values()):
        return None
    lines = head[start:].splitlines(keepends=True)

    def dialect(separator: str, first: int, found: dict[str, int], header: list[str]) -> Dialect:
        sample = samples[separator]
        line, cells = sample[first] if first < len(sample) else (sample[-1][0] + 1, header)
        numeric = [k for k, cell in enumerate(cells) if _NUMERIC.fullmatch(cell)]
        width = len(header) or _usual_width(sample)[1]
        first_line = single_byte(b"".join(lines[line : line + 1]), separator).decode()
        n_cells = len(next(csv.reader([first_line], delimiter=_delimiter(separator))))
        return Dialect(
            separator,
            start + sum(map(len, lines[:line])),
            found,
            width,
            min(width, 1 + max(*found.values(), *numeric)),
            max(n_cells, width),
            (header[found["row"]], header[found["column"]]) if header else (None, None),
        )

    ranked = sorted(samples, key=lambda each: -_usual_width(samples[each])[0])
    if not all(isinstance(columns.given.get(role), int) for role in ("row", "column", "value")):
        for each in ranked:
            for k, (_, cells) in enumerate(samples[each]):
                with suppress(ColumnError):
                    return dialect(each, k + 1, _named(columns, cells, where), cells)

    sample = samples[ranked[0]]
    first = next((k for k, (_, cells) in enumerate(sample) if not _is_title(cells)), 0)
    cells, width = sample[first][1], _usual_width(sample)[1]
    if not any(map(_NUMERIC.fullmatch, cells)):
        return dialect(ranked[0], first + 1, columns.find(cells, where), cells)
    if width < 3:
        raise ValueError(
            f"{where}, line {sample[first][0] + 1}: found the cells {cells[:3]}, but a rating "
            "needs two ids and a value. If the separator is unusual, pass separator=."
        )
    typical = next(cells for _, cells in sample if len(cells) == width)
    timed = _TIMELIKE.fullmatch(typical[-1]) and not _TIMELIKE.fullmatch(typical[-2])
    return dialect(ranked[0], first, columns.find_unnamed(width, bool(timed), where), [])


def _netflix(head: bytes, separator: str, columns: Columns, where: str) -> Dialect:
    if columns.given.keys() - {"time"}:
        raise ColumnError(
            f"{where} has the Netflix Prize layout, in which customers are rows and movies are "
            "columns. Leave out row=, column= and value=."
        )
    positions = {"row": 0, "value": 1} | ({} if columns.time is False else {"time": 2})
    start = len(head) - len(head.removeprefix(b"\xef\xbb\xbf"))
    return Dialect(separator, start, positions, 3, 1, 3, ("user", "movie"))


def _named(columns: Columns, cells: list[str], where: str) -> dict[str, int]:
    found = columns.find(cells, where)
    if _NUMERIC.fullmatch(cells[found["value"]]) and columns.value != cells[found["value"]]:
        raise ColumnError
    return found


def _candidates(separator: str | None, head: bytes) -> list[str]:
    present = [each for each in _SEPARATORS if each.encode() in head]
    return [separator] if separator else present or [","]


def _sample(head: bytes, separator: str) -> list[tuple[int, list[str]]]:
    sample: list[tuple[int, list[str]]] = []
    with suppress(csv.Error):  # It is reported, with its line, when the ratings are read.
        sample.extend(islice(records(head, separator, strict=False), _SAMPLE))
    return sample


def _usual_width(sample: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """How many records have the commonest width that could hold a rating, and that width."""
    widths = Counter(len(cells) for _, cells in sample if len(cells) >= 3)
    return widths.most_common(1)[0][::-1] if widths else (0, 0)


def _is_title(cells: list[str]) -> bool:
    return (
        sum(map(bool, cells)) < 3
        and any(map(str.isalpha, cells[0]))
        and not any(map(_NUMERIC.fullmatch, cells))
    )


def _delimiter(separator: str) -> str:
    return separator if len(separator.encode()) == 1 else _STAND_IN


@functools.cache
def _boundary_patterns(delimiter: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """An odd run of quotes that cannot open a cell, and the rest of a record after one."""
    mark = re.escape(delimiter)
    closing = rb'(?<=[^"%s \r\n])(?:"")*+"(?=[^"])' % mark
    rest = rb'(?:%s *"(?:[^"]|"")*+"|(?!%s *")[^\r\n])*+[\r\n]' % (mark, mark)
    return re.compile(closing), re.compile(rest)

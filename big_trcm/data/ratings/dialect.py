"""How a text file is laid out, judged from its first lines, and where its records end."""

import codecs
import csv
import functools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from big_trcm.data import delimited
from big_trcm.data.delimited import SEPARATORS, Record, delimiter, single_byte
from big_trcm.data.ratings.columns import ColumnError, Columns

_SAMPLE = 100
_NUMERIC = re.compile(r"[+−-]?[.,]?\d[\d.,]*(e[+-]?\d+)?|[+-]?(nan?|inf)", re.IGNORECASE)
_TIMELIKE = re.compile(
    r"\d{9,}([.,]\d*)?|\d+(\D\d{3}){2,}|.*\d+[ ./-]+\w+[ ,./-]+\d\d.*|[a-zA-Z]+ \d\d?, \d{4}.*"
)
_DECLARATION = re.compile(rb'"?sep=([^\r\n])"?[^\w\r\n]*[\r\n]', re.IGNORECASE)
_NETFLIX_START = re.compile(
    rb'(?:\s*+"?+[^\d\s][^\r\n]*+){0,20}+\s*+(?P<heading>"?\d+:"?)[,;\t ]*[\r\n]'
    rb'(?:\s*+"?\d+:"?)*+\s*+(?:[^\r\n]*?(?P<separator>[,;\t]))?'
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
        return delimiter(self.separator)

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


def records(data: bytes, separator: str, *, strict: bool) -> Iterator[Record]:
    """Yield each record without the empty cells at its end."""
    for line, cells in delimited.records(data, separator, strict=strict):
        while not cells[-1]:
            cells.pop()
        yield line, cells


def sniff(head: bytes, columns: Columns, separator: str | None, where: str) -> Dialect | None:
    """The layout of a file that begins with these whole lines. None if they are blank."""
    if b"\0" in head:
        raise UnicodeError("it has NUL bytes")
    body = head.removeprefix(codecs.BOM_UTF8)
    if declared := _DECLARATION.match(body):
        separator, body = separator or declared[1].decode(), body[declared.end() :]
    start = len(head) - len(body)
    if netflix := _NETFLIX_START.match(body):
        separator = separator or (netflix["separator"] or b",").decode()
        return _netflix(separator, start + netflix.start("heading"), columns, where)

    present = [separator] if separator else [each for each in SEPARATORS if each.encode() in body]
    samples = {each: _sample(body, each) for each in present or [","]}
    if not all(samples.values()):
        return None
    separator, first, header, positions = _find_columns(samples, columns, where)
    sample, lines = samples[separator], body.splitlines(keepends=True)
    line, cells = sample[first] if first < len(sample) else (sample[-1][0] + 1, header)
    width = len(header) or _usual_width(sample)[1]
    numeric = [k for k, cell in enumerate(cells) if _NUMERIC.fullmatch(cell)]
    spare = single_byte(b"".join(lines[line : line + 1]), separator).rstrip(b"\r\n")
    n_spare = len(spare) - len(spare.rstrip(delimiter(separator).encode()))
    return Dialect(
        separator,
        start + sum(map(len, lines[:line])),
        positions,
        width,
        min(width, 1 + max(*positions.values(), *numeric)),
        max(width, len(cells) + n_spare),
        (header[positions["row"]], header[positions["column"]]) if header else (None, None),
    )


def _netflix(separator: str, start: int, columns: Columns, where: str) -> Dialect:
    if columns.given.keys() - {"time"}:
        raise ColumnError(
            f"{where} has the Netflix Prize layout, in which customers are rows and movies are "
            "columns. Leave out row=, column= and value=."
        )
    positions = {"row": 0, "value": 1} | ({} if columns.time is False else {"time": 2})
    return Dialect(separator, start, positions, 3, 1, 3, ("user", "movie"))


def _find_columns(
    samples: dict[str, list[Record]], columns: Columns, where: str
) -> tuple[str, int, list[str], dict[str, int]]:
    """The separator, the first record of ratings, the header and the position of each role."""
    usual = {each: _usual_width(sample) for each, sample in samples.items()}
    fits, widths = ({each: pair[k] for each, pair in usual.items()} for k in (0, 1))
    ranked = sorted(samples, key=lambda each: 2 * fits[each] <= max(fits.values()))
    for separator in ranked:
        for k, (_, cells) in enumerate(samples[separator]):
            if separator == " " and cells[0] == "#":  # As numpy writes a header.
                cells = cells[1:]
            with suppress(ColumnError):
                positions = columns.find(cells, where)
                # Nothing that could be a rating is passed over, as a title or as the header.
                above, below = samples[separator][: k + 1], samples[separator][k + 1 :]
                if any(
                    _rates(each, positions) and not _stands_out(each, below, positions)
                    for _, each in above
                ):
                    break
                # Positions fit any line, so there only words can tell a header from a bad line.
                wordy = separator == ranked[0] and not any(map(_NUMERIC.fullmatch, cells))
                if not isinstance(columns.value, int) or (
                    wordy and len(cells) == widths[separator]
                ):
                    return separator, k + 1, cells, positions

    sample = samples[ranked[0]]
    widest = next((cells for _, cells in sample if sum(map(bool, cells)) >= 3), sample[0][1])
    if not any(map(_NUMERIC.fullmatch, widest)):
        columns.find(widest, where)  # A header without the columns: this says what it has.
    if not (width := widths[ranked[0]]):
        raise ValueError(
            f"{where}, line {sample[0][0] + 1}: found the cells {widest}, but a rating needs two "
            "ids and a value. If the separator is unusual, pass separator=."
        )
    first = next((k for k, (_, cells) in enumerate(sample) if not _is_title(cells)), 0)
    *_, value, last = next(cells for _, cells in sample if len(cells) == width)
    timed = bool(_TIMELIKE.fullmatch(last) and not _TIMELIKE.fullmatch(value))
    positions = columns.find_unnamed(width, timed, where)
    (line, cells), *below = sample[first:]
    if not columns.given and _rates(cells, positions) and _stands_out(cells, below, positions):
        raise ValueError(
            f"{where}, line {line + 1}: {cells} could be a title or a rating. Remove a title, or "
            "pass row=0, column=1, value=2 to read it as a rating."
        )
    return ranked[0], first, [], positions


def _rates(cells: list[str], positions: dict[str, int]) -> bool:
    """Whether a record has two ids and a number where a rating would."""
    row, column, value = (positions[role] for role in ("row", "column", "value"))
    if len(cells) <= max(row, column, value):
        return False
    return bool(cells[row] and cells[column] and _NUMERIC.fullmatch(cells[value]))


def _stands_out(cells: list[str], below: list[Record], positions: dict[str, int]) -> bool:
    """Whether a record has words for both ids, and all those below it have digits."""
    ids = positions["row"], positions["column"]
    others = "".join(cell for _, each in below for k, cell in enumerate(each) if k in ids)
    return others.isdigit() and all(any(map(str.isalpha, cells[k])) for k in ids)


def _sample(head: bytes, separator: str) -> list[Record]:
    sample: list[Record] = []
    with suppress(csv.Error):  # It is reported, with its line, when the ratings are read.
        sample.extend(islice(records(head, separator, strict=False), _SAMPLE))
    return sample


def _usual_width(sample: list[Record]) -> tuple[int, int]:
    """How many records have the commonest width that could hold a rating, and that width."""
    widths = Counter(len(cells) for _, cells in sample if len(cells) >= 3)
    return widths.most_common(1)[0][::-1] if widths else (0, 0)


def _is_title(cells: list[str]) -> bool:
    """Whether a record above headerless ratings is words alone, a comment or a label."""
    alone = len(cells) == 1 and any(map(str.isalpha, cells[0]))
    return alone or (len(cells) < 3 and (cells[0].startswith("#") or cells[0].endswith(":")))


@functools.cache
def _boundary_patterns(delimiter: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """An odd run of quotes that cannot open a cell, and the rest of a record after one."""
    mark = re.escape(delimiter)
    closing = rb'(?<=[^"%s \r\n])(?:"")*+"(?=[^"])' % mark
    rest = rb'(?:%s *"(?:[^"]|"")*+"|(?!%s *")[^\r\n])*+[\r\n]' % (mark, mark)
    return re.compile(closing), re.compile(rest)

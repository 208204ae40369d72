"""The Netflix Prize layout: a heading ``MovieID:``, then ``CustomerID,Rating,YYYY-MM-DD`` lines."""

import numpy as np
import pyarrow.compute as pc

from big_trcm.data.ratings.batches import Batch, Ids
from big_trcm.data.ratings.cells import Cells
from big_trcm.linalg.compiled import compiled

_ZERO, _COMMA, _COLON, _DASH, _LF, _CR = b"0,:-\n\r"
_SHORTEST_LINE = len("1,1,2005-01-01\n")
# The first day of each month from the year 1900 to 2099, and of the next.
_MONTHS = np.arange("1900-01", "2100-02", dtype="M8[M]").astype("M8[D]").astype(np.int32)


def scan(data: bytes, with_times: bool) -> Batch | None:
    """Parse text that ends a line and is written just as the Prize's is, or else give None."""
    most = len(data) // _SHORTEST_LINE
    users, films = np.empty((2, most), np.int64)
    stars, days = np.empty(most, np.int8), np.empty(most, np.int32)
    n = _scan(np.frombuffer(data, np.uint8), _MONTHS, users, films, stars, days)
    if n <= 0:
        return None
    times = days[:n].astype("M8[D]") if with_times else None
    return Batch(Ids.of(users[:n]), Ids.of(films[:n]), stars[:n], times)


def widen_headings(data: bytes, delimiter: str) -> bytes:
    """Give headings as many cells as the other lines have."""
    for end in (b"\n", b"\r"):
        data = data.replace(b":" + end, b":" + 2 * delimiter.encode() + end)
    return data


def films_of_lines(firsts: Cells, values: Cells) -> tuple[Cells, np.ndarray]:
    """The film of each line, and which lines are headings, from their first two cells."""
    is_heading = np.asarray(pc.ends_with(firsts.texts, ":"))[firsts.codes]
    is_heading &= values.blank()[values.codes]
    starts = np.flatnonzero(is_heading)
    films = Cells.of(pc.utf8_rtrim(firsts.texts.take(firsts.codes[starts]), ":"))
    lengths = np.diff([0, *starts[1:], len(is_heading)])
    return Cells(np.repeat(films.codes, lengths), films.texts), is_heading


@compiled
def _scan(
    text: np.ndarray,
    months: np.ndarray,
    users: np.ndarray,
    films: np.ndarray,
    stars: np.ndarray,
    days: np.ndarray,
) -> int:
    """Fill the last four arrays and return the number of ratings, or -1 at anything unusual."""
    n, at, film = 0, 0, -1
    while at < len(text):
        if _ends_line(text[at]):
            at += 1
            continue
        start, number = at, 0
        while _ZERO <= text[at] <= _ZERO + 9:
            number = 10 * number + text[at] - _ZERO
            at += 1
        if not 0 < at - start < 19 or text[start] == _ZERO:
            return -1
        if text[at] == _COLON and _ends_line(text[at + 1]):
            film = number
            at += 2
            continue
        if film < 0 or at + 13 >= len(text) or not _ends_line(text[at + 13]):
            return -1
        if not (text[at] == text[at + 2] == _COMMA and text[at + 7] == text[at + 10] == _DASH):
            return -1
        star, year = _digits(text, at + 1, 1), _digits(text, at + 3, 4)
        month, day = _digits(text, at + 8, 2), _digits(text, at + 11, 2)
        if star < 0 or not (1900 <= year < 2100 and 1 <= month <= 12):
            return -1
        month += 12 * (year - 1900) - 1
        if not 1 <= day <= months[month + 1] - months[month]:
            return -1
        users[n], films[n], stars[n], days[n] = number, film, star, months[month] + day - 1
        n += 1
        at += 14
    return n


@compiled
def _ends_line(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@compiled
def _digits(text: np.ndarray, start: int, count: int) -> int:
    """The number that so many digits spell, or -1."""
    number = 0
    for at in range(start, start + count):
        if not _ZERO <= text[at] <= _ZERO + 9:
            return -1
        number = 10 * number + text[at] - _ZERO
    return number

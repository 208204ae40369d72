"""The commonest text, read in one compiled loop: integer ids and times, and decimal ratings."""

import numpy as np

from big_trcm.data.ratings.batches import Batch, Ids
from big_trcm.data.ratings.cells import Spelling
from big_trcm.data.ratings.dialect import Dialect
from big_trcm.linalg.compiled import compiled

_ZERO, _POINT, _QUOTE, _LF, _CR = b'0."\n\r'
_ROLES = ("row", "column", "time", "value")
_VALUE, _UNUSED = _ROLES.index("value"), -1
# With no more digits, a whole number over a power of ten is the nearest float to the decimal.
_MOST_DIGITS = 15


def scan(data: bytes, dialect: Dialect, spelling: Spelling) -> Batch | None:
    """Parse text that ends a line. None if anything in it needs the general parser's care."""
    is_usual = dialect.separator in (",", "\t") and dialect.n_cells == dialect.width
    if not is_usual or spelling.decimal == "," or spelling.time_format:
        return None
    roles = np.full(dialect.width, _UNUSED)
    for role, position in dialect.positions.items():
        roles[position] = _ROLES.index(role)
    text = np.frombuffer(data, np.uint8)
    most = np.count_nonzero(text == _LF)
    integers, values = np.empty((len(dialect.positions) - 1, most), np.int64), np.empty(most)
    n = _scan(text, ord(dialect.separator), roles, integers, values)
    if n <= 0:
        return None
    rows, columns, *times = integers[:, :n]
    return Batch(Ids.of(rows), Ids.of(columns), values[:n], *times)


@compiled
def _scan(
    text: np.ndarray, separator: int, roles: np.ndarray, integers: np.ndarray, values: np.ndarray
) -> int:
    """Fill the last two arrays and return the number of ratings, or -1 at anything unusual."""
    n, at, one = 0, np.uintp(0), np.uintp(1)
    while at < len(text):
        if text[at] == _LF or text[at] == _CR:
            at += one
            continue
        if n == len(values):
            return -1
        for cell, role in enumerate(roles):
            if role == _UNUSED:
                while text[at] not in (separator, _LF, _CR, _QUOTE):
                    at += one
            else:
                start, number, n_digits, divisor = at, 0, 0, 1.0
                while _ZERO <= text[at] <= _ZERO + 9:
                    number, n_digits, at = 10 * number + text[at] - _ZERO, n_digits + 1, at + one
                if n_digits == 0 or (n_digits > 1 and text[start] == _ZERO):
                    return -1
                if role == _VALUE and text[at] == _POINT:
                    at += one
                    while _ZERO <= text[at] <= _ZERO + 9:
                        number, n_digits = 10 * number + text[at] - _ZERO, n_digits + 1
                        divisor, at = 10 * divisor, at + one
                if n_digits > _MOST_DIGITS:
                    return -1
                if role == _VALUE:
                    values[n] = number / divisor
                else:
                    integers[role, n] = number
            is_last = cell == len(roles) - 1
            if not (text[at] in (_LF, _CR) if is_last else text[at] == separator):
                return -1
            at += one
        n += 1
    return n

"""Cutting delimited UTF-8 text into records, for the readers of ratings and of confounds."""

import csv
import io
import re
from collections.abc import Iterator
from typing import TypeAlias

#: The line on which a record begins, from 0, and its cells.
Record: TypeAlias = tuple[int, list[str]]

#: Where several fit equally well, the earlier is less likely to be there by chance.
SEPARATORS = ("\t", "::", ";", ",", "|", " ")

_STAND_IN = "\x1f"


def records(data: bytes, separator: str, *, strict: bool = False) -> Iterator[Record]:
    """Yield each record that is not blank, without the padding of its cells.

    A `csv.Error` gets the line as its second argument.
    """
    text = io.TextIOWrapper(io.BytesIO(single_byte(data, separator)), "utf-8", newline="")
    reader = csv.reader(text, delimiter=delimiter(separator), skipinitialspace=True, strict=strict)
    line = 0
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num
    except csv.Error as error:
        raise csv.Error(str(error), line) from None


def delimiter(separator: str) -> str:
    """Parsers take one byte, so a longer separator has a stand-in."""
    return separator if len(separator.encode()) == 1 else _STAND_IN


def single_byte(data: bytes, separator: str) -> bytes:
    """The data with its `delimiter` as the separator, and no padding after a closing quote."""
    mark = delimiter(separator).encode()
    if separator.encode() != mark:
        data = data.replace(separator.encode(), mark)
    if mark != b" " and b'"' in data:
        data = re.sub(rb'"(?<!"") +(?=[%s\r\n]|\Z)' % re.escape(mark), b'"', data)
    return data

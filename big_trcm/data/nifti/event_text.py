"""Text files of events: a header that names `onset` and `duration`, under an optional title."""

import re
from unicodedata import normalize

import pandas as pd

from big_trcm.data.delimited import SEPARATORS, Record
from big_trcm.data.nifti.text import cell_value, check_commas, read_lines, split_lines

_NUMBERS, _LABELS = ("onset", "duration", "modulation"), ("trial_type", "run")
_NAMES = {name.replace("_", ""): name for name in _NUMBERS + _LABELS}
# A unit is dropped from a name only if it is seconds.
_DECORATION = re.compile(r"[\s_(\[]+(s|secs?|seconds)[)\]]?$|[\s_.-]")


def read_events(path: str) -> pd.DataFrame:
    """The columns that a design needs, indexed by where each event is written.

    Labels stay text, and only BIDS's own mark is missing, as "None" may well name a condition.
    """
    header, body = _header_and_body(path)
    for number, cells in body:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise ValueError(
                f"{path}, line {number + 1}: found {len(cells)} cells, but the header has "
                f"{len(header)}. Correct or remove that line."
            )
    columns: dict[str, list[float | str | None]] = {}
    for name in filter(header.__contains__, _NAMES.values()):
        if header.count(name) > 1:
            raise ValueError(f"{path} has several columns named {name!r}. Keep one.")
        cells = [cells[header.index(name)] for _, cells in body]
        if name in _LABELS:
            columns[name] = [None if c in ("", "n/a") else normalize("NFC", c) for c in cells]
        else:
            columns[name] = [*map(cell_value, cells)]
    numeric = [k for k, name in enumerate(header) if name in _NUMBERS]
    check_commas([(number, [cells[k] for k in numeric]) for number, cells in body], path)
    return pd.DataFrame(columns, [f"{path}, line {number + 1}" for number, _ in body])


def check_spelling(tables: list[pd.DataFrame]) -> None:
    """A slip in typing would silently split a condition in two."""
    seen: dict[str, tuple[str, object]] = {}
    for table in tables:
        for place, name in table.get("trial_type", pd.Series()).dropna().items():
            key = normalize("NFKC", name).casefold().rstrip(".")
            first, where = seen.setdefault(key, (name, place))
            if name != first:
                raise ValueError(
                    f"The trial types {first!r} ({where}) and {name!r} ({place}) are nearly the "
                    "same. Spell them alike or, if they do differ, pass the events as DataFrames."
                )


def _header_and_body(path: str) -> tuple[list[str], list[Record]]:
    lines = read_lines(path)
    for separator in SEPARATORS:
        rows = split_lines(lines, separator, path)
        for k, (_, cells) in enumerate(rows):
            names = [_NAMES.get(_DECORATION.sub("", cell.casefold()), cell) for cell in cells]
            if {"onset", "duration"} <= set(names):
                while not names[-1]:
                    names.pop()
                return _past_row_names(names, [row for row in rows[k + 1 :] if row[1] != cells])
    raise ValueError(
        f"{path} has no header with the columns `onset` and `duration`, in seconds; it begins "
        f"{next(filter(None, lines), '')[:80]!r}. Name those columns."
    )


def _past_row_names(header: list[str], body: list[Record]) -> tuple[list[str], list[Record]]:
    """R numbers the rows in a column that its header leaves out."""
    firsts = [cells[0] for _, cells in body if any(cells[len(header) :])]
    numbered = body and firsts == [str(k + 1) for k in range(len(body))]
    return ["", *header] if numbered else header, body

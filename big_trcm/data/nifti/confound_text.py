"""Text files of confounds: numbers in columns, under an optional title and header."""

import csv
import re
from collections import Counter
from pathlib import Path

import pandas as pd

# Where several fit equally well, the earlier is less likely to be there by chance.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_MISSING = {"", "n/a", "na", "nan", "#n/a", "null", "none"}
_NUMBER = re.compile(r"[+−-]?(\d+[.,]?\d*|[.,]\d+)(e[+−-]?\d+)?", re.IGNORECASE)
_COULD_BE_THOUSANDS = re.compile(r"[+−-]?[1-9]\d{0,2},\d{3}")

#: A line's number, from 1, and its cells.
Record = tuple[int, list[str]]


def read_table(path: str) -> pd.DataFrame:
    """Numbers as floats and missing cells as NaN. Other text stays, in case it is not chosen."""
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    numbered = [(n, line) for n, line in enumerate(lines, 1) if not re.match(r"\s*#(?!N/A)", line)]
    try:
        readings = [_records(numbered, separator) for separator in _SEPARATORS]
    except csv.Error as error:
        raise ValueError(f"{path} is not a table of text ({error}).") from error
    records = max(readings, key=_fit)
    first = next((k for k, (_, cells) in enumerate(records) if _holds_values(cells)), None)
    if first is None:
        raise ValueError(
            f"{path} has no rows of numbers separated by tabs, commas, semicolons or spaces."
        )
    header, body = records[first - 1][1] if first else [], records[first:]
    width = _usual_width(body, path)
    _check_commas(body, path)
    table = pd.DataFrame([[_value(cell) for cell in cells[:width]] for _, cells in body])
    return _named(table, header, path)


def _records(lines: list[tuple[int, str]], separator: str) -> list[Record]:
    records = []
    for number, line in lines:
        text = " ".join(line.split()) if separator == " " else line
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        if any(cells := [cell.strip() for cell in cells]):
            records.append((number, cells))
    return records


def _is_value(cell: str) -> bool:
    return cell.casefold() in _MISSING or bool(_NUMBER.fullmatch(cell))


def _fit(records: list[Record]) -> tuple[int, int]:
    """The right separator leaves numbers in the most rows, and a header as wide as they are."""
    rows = [k for k, (_, cells) in enumerate(records) if _holds_values(cells)]
    if not rows:
        return 0, 0
    header, cells = records[max(rows[0] - 1, 0)][1], records[rows[0]][1]
    return len(rows), rows[0] > 0 and len(header) == len(cells)


def _holds_values(cells: list[str]) -> bool:
    return any(cell and _is_value(cell) for cell in cells)


def _usual_width(body: list[Record], path: str) -> int:
    width = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    for number, cells in body:
        if len(cells) < width or any(cells[width:]):
            raise ValueError(
                f"{path}, line {number}: found {len(cells)} cells, but most lines have {width}. "
                "Correct or remove that line."
            )
    return width


def _check_commas(body: list[Record], path: str) -> None:
    """A comma in a number is its decimal mark, provided that the file shows it to be."""
    numbers = [(n, cell) for n, cells in body for cell in cells if _NUMBER.fullmatch(cell)]
    commas = [(n, cell) for n, cell in numbers if "," in cell]
    if commas and (
        any("." in cell for _, cell in numbers)
        or all(_COULD_BE_THOUSANDS.fullmatch(cell) for _, cell in commas)
    ):
        raise ValueError(
            f"{path}, line {commas[0][0]}: the comma in {commas[0][1]!r} could mark decimals or "
            "thousands. Save the numbers with decimal points and no grouping."
        )


def _value(cell: str) -> float | str:
    if _NUMBER.fullmatch(cell):
        return float(cell.replace(",", ".").replace("−", "-"))
    return float("nan") if cell.casefold() in _MISSING else cell


def _named(table: pd.DataFrame, header: list[str], path: str) -> pd.DataFrame:
    """Name the columns, and drop those that spreadsheets, pandas and R add without a name."""
    used = table.notna().any().to_numpy()
    names = (header + [""] * table.shape[1])[: table.shape[1]]
    unnamed = [k for k, name in enumerate(names) if used[k] and not name]
    counts_rows = table[0].tolist() in ([*range(len(table))], [*range(1, len(table) + 1)])
    if header and counts_rows and unnamed == [len(header)]:  # R leaves out the first name
        return table.iloc[:, 1:].set_axis(names[:-1], axis=1)
    if not unnamed or (header and counts_rows and unnamed == [0]):
        return table.set_axis(names, axis=1).loc[:, list(map(bool, names))]
    if sum(map(bool, header)) <= 1:  # no header, or a title
        return table.loc[:, used]
    raise ValueError(
        f"{path} has no name for column {unnamed[0] + 1} in its header, which begins "
        f"{header[:6]}. Name every column, or begin a title with '#'."
    )

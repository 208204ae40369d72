"""The lines, cells and numbers of the small text files that come with images."""

import csv
import json
import re
from pathlib import Path

from big_trcm.data.delimited import Record, records

_MISSING = {"", "n/a", "na", "#n/a", "null", "none"}
# Blank lines and comments, but not a spreadsheet's error codes.
_SKIPPED = re.compile(r"\s*($|#(?!N/A|[A-Z/0]+[!?]))")
NUMBER = re.compile(r"[+−-]?((\d+[.,]?\d*|[.,]\d+)(e[+−-]?\d+)?|inf|nan)", re.IGNORECASE)
_COULD_BE_THOUSANDS = re.compile(r"[+−-]?[1-9]\d{0,2},\d{3}")


def read_lines(path: str) -> list[str]:
    """Comments become empty, so that lines keep their numbers."""
    data = Path(path).read_bytes()
    try:
        lines = data.decode(json.detect_encoding(data)).splitlines()
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    return ["" if _SKIPPED.match(line) else line for line in lines]


def split_lines(lines: list[str], separator: str, path: str) -> list[Record]:
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    try:
        return list(records("\n".join(lines).encode(), separator))
    except csv.Error as error:
        raise ValueError(f"{path} is not a table of text ({error.args[0]}).") from error


def is_value(cell: str) -> bool:
    return cell.casefold() in _MISSING or bool(NUMBER.fullmatch(cell))


def check_commas(body: list[Record], path: str) -> None:
    """A comma in a number is its decimal mark, provided that the file shows it to be."""
    numbers = [(n, cell) for n, cells in body for cell in cells if NUMBER.fullmatch(cell)]
    commas = [(n, cell) for n, cell in numbers if "," in cell]
    unclear = all(_COULD_BE_THOUSANDS.fullmatch(cell) for _, cell in commas)
    if commas and (unclear or any("." in cell for _, cell in numbers)):
        raise ValueError(
            f"{path}, line {commas[0][0] + 1}: the comma in {commas[0][1]!r} leaves it open which "
            "mark is for decimals. Save the numbers with decimal points and no grouping."
        )


def cell_value(cell: str) -> float | str:
    if NUMBER.fullmatch(cell):
        return float(cell.replace(",", ".").replace("−", "-"))
    return float("nan") if cell.casefold() in _MISSING else cell

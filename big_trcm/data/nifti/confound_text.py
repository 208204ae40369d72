"""Text files of confounds: numbers in columns, under an optional title and header."""

from collections import Counter

import pandas as pd

from big_trcm.data.delimited import SEPARATORS, Record
from big_trcm.data.nifti.text import (
    NUMBER,
    cell_value,
    check_commas,
    is_value,
    read_lines,
    split_lines,
)

_SAMPLE = 20


def read_table(path: str) -> pd.DataFrame:
    """Numbers as floats and missing cells as NaN. Other text stays, in case it is not chosen."""
    lines = read_lines(path)
    sample = [*filter(None, lines)][:_SAMPLE]
    separator = max(SEPARATORS, key=lambda each: _fit(split_lines(sample, each, path)))
    header, body = _split(split_lines(lines, separator, path))
    if not body:
        raise ValueError(
            f"{path} has no rows of numbers separated by tabs, commas, semicolons or spaces."
        )
    width = _usual_width(body, path)
    check_commas(body, path)
    could_be_one = all(NUMBER.fullmatch(",".join(cells)) for _, cells in body)
    if separator == "," and width == 2 and not header and could_be_one:
        raise ValueError(
            f"{path} could hold two columns, or one with decimal commas. Give it a header."
        )
    table = pd.DataFrame([list(map(cell_value, cells[:width])) for _, cells in body])
    return _named(table, header, path)


def _holds_values(cells: list[str]) -> bool:
    return any(cell and is_value(cell) for cell in cells)


def _split(rows: list[Record]) -> tuple[list[str], list[Record]]:
    """The header and the body, which begins where numbers stand as they do in a typical row."""
    candidates = [k for k, (_, cells) in enumerate(rows) if _holds_values(cells)]
    if not candidates:
        return [], []
    typical = rows[candidates[len(candidates) // 2]][1]
    numeric = [k for k, cell in enumerate(typical) if cell and is_value(cell)]

    def is_alike(cells: list[str]) -> bool:
        return 2 * sum(is_value(cells[k]) for k in numeric if k < len(cells)) > len(numeric)

    first = next(k for k in candidates if is_alike(rows[k][1]))
    return rows[first - 1][1] if first else [], rows[first:]


def _fit(rows: list[Record]) -> tuple[float, ...]:
    """The right separator leaves numbers in the most rows, under a header of their width."""
    header, body = _split(rows)
    if not body:
        return ()
    first = body[0][1]
    n_rows = sum(_holds_values(cells) for _, cells in body)
    return n_rows, len(header) == len(first), sum(map(is_value, first)) / len(first), len(first)


def _usual_width(body: list[Record], path: str) -> int:
    width = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    for number, cells in body:
        if len(cells) < width or any(cells[width:]):
            raise ValueError(
                f"{path}, line {number + 1}: found {len(cells)} cells, but most lines have "
                f"{width}. Correct or remove that line."
            )
    return width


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

"""Cells of text as ids, numbers and times. Nothing ambiguous is guessed."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from big_trcm.data.ratings.batches import Ids
from big_trcm.data.ratings.partition import narrowest

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_YEAR_LAST = (
    r"^(?P<a>\d\d?)(?P<mark>[./-]) ?(?P<b>\d\d?)[./-] ?(?P<year>\d{4}|\d\d)(?P<rest>\D.*|)$"
)
# Three parts, or the parser would take what is lacking from today's date.
_WHOLE_DATE = (
    r"^\d{4}[./-]\d\d?[./-]\d|(\d.*\pL{3}.*|\pL{3}.*\d[a-z]*[ ,/-]*)[ ,/-](\d\d){1,2}([^:\d]|$)"
)
_TIME_ADVICE = "Pass time_format= (as in '%d/%m/%Y'), or time=False to leave the times out"


class CellError(Exception):
    """The arguments are the position of a bad cell in its column, and what is wrong with it."""


def plain_integers(texts: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """The integers that the texts spell, or None unless each is written as Python writes it."""
    try:
        texts[:100].cast(pa.int64())  # Arrow goes on, slowly, after a failure.
        integers = texts.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    # Arrow also reads 007, -0 and 0x1f.
    unusual = texts.filter(pc.less(texts, "1"))
    return integers if unusual.cast(pa.int64()).cast(texts.type).equals(unusual) else None


@dataclass(frozen=True)
class Spelling:
    """How numbers and dates are written, as far as the user has said.

    ``dots_may_group`` is for files whose separator suggests that 1.234 could be 1234.
    """

    decimal: str | None = None
    time_format: str | None = None
    dots_may_group: bool = False


@dataclass(frozen=True, eq=False)
class Cells:
    """Cell ``k`` of a column is ``texts[codes[k]]``, so that each text is parsed only once."""

    codes: np.ndarray
    texts: pa.Array

    @classmethod
    def of(cls, column: pa.Array | pa.ChunkedArray) -> Self:
        """Encode a column of strings, without their padding."""
        encoded = pa.chunked_array(column).dictionary_encode().combine_chunks()
        codes = encoded.indices.to_numpy()
        # Files that were joined end to end keep their byte-order marks.
        texts = pc.utf8_trim_whitespace(pc.utf8_ltrim(encoded.dictionary, "\N{BYTE ORDER MARK}"))
        if texts.equals(encoded.dictionary):
            return cls(codes, texts)
        merged = texts.dictionary_encode()
        return cls(merged.indices.to_numpy()[codes], merged.dictionary)

    def select(self, wanted: np.ndarray) -> Self:
        codes = self.codes[wanted]
        used = np.zeros(len(self.texts), bool)
        used[codes] = True
        return type(self)((np.cumsum(used, dtype=np.int32) - 1)[codes], self.texts.filter(used))

    def blank(self) -> np.ndarray:
        """Which texts are empty."""
        return np.asarray(pc.equal(self.texts, ""))

    def matching(self, pattern: str) -> np.ndarray:
        """Which texts match a regular expression."""
        return np.asarray(pc.match_substring_regex(self.texts, pattern))

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raise for the first cell with a ``bad`` text, which replaces ``{}`` in the problem."""
        if bad.any():
            position = int(bad[self.codes].argmax())
            text = self.texts[self.codes[position]].as_py()
            raise CellError(position, problem.replace("{}", repr(text[:60])))

    def ids(self) -> Ids:
        """Integers if all are plain ones, and else the texts."""
        integers = plain_integers(self.texts)
        return Ids(self.codes, np.asarray(self.texts) if integers is None else integers)

    def numbers(self, spelling: Spelling, noun: str = "rating") -> np.ndarray:
        """Finite numbers, with a decimal point or comma and perhaps groups of thousands."""
        texts = pc.replace_substring(self.texts, "\N{MINUS SIGN}", "-")
        decimal = spelling.decimal or self._decimal_mark(spelling, noun)
        grouping = rf"[{',' if decimal == '.' else '.'}'’ \x{{a0}}\x{{202f}}]"
        grouped = rf"^[+-]?[1-9]\d?\d?({grouping}\d\d\d)+([{decimal}]\d*)?$"
        is_grouped = pc.match_substring_regex(texts, grouped)
        texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, grouping, ""), texts)
        if decimal == ",":
            stray = np.asarray(pc.match_substring(texts, "."))
            self.refuse(
                stray, f"the {noun} {{}} is not a number with a decimal comma like the rest"
            )
            texts = pc.replace_substring(texts, ",", ".")
        problem = f"the {noun} {{}} is not a finite number. Correct or remove it"
        self.refuse(~np.asarray(pc.match_substring_regex(texts, _NUMBER)), problem)
        numbers = texts.cast(pa.float64()).to_numpy()
        self.refuse(~np.isfinite(numbers), problem)
        return narrowest(numbers, ("int8", "float32", "float64")).take(self.codes)

    def times(self, spelling: Spelling) -> np.ndarray:
        """Numbers if the first cell is one, and else dates, in UTC if they name a zone."""
        if spelling.time_format:
            problem = f"the time {{}} does not have the time_format {spelling.time_format!r}"
            return self._dates(self.texts.to_pandas(), spelling.time_format, problem)
        if (integers := plain_integers(self.texts)) is not None:
            return integers[self.codes]
        first = Cells(self.codes[:0], self.texts[self.codes[0] : self.codes[0] + 1])
        if first.matching(r"^[+-]?\d+([,.' \x{a0}\x{202f}]\d{3})*([.,]\d*)?([eE][+-]?\d+)?$")[0]:
            return self.numbers(spelling, "time")
        problem = f"the time {{}} is not a date. {_TIME_ADVICE}"
        year_last = self.matching(_YEAR_LAST)
        self.refuse(~(year_last | self.matching(_WHOLE_DATE)), problem)
        texts = self._year_first(year_last) if year_last.any() else self.texts.to_pandas()
        # The parser would take GMT+2 as POSIX does, for two hours behind.
        texts = texts.str.replace(r"(?:GMT|UTC)([+-])", r"\1", regex=True)
        is_iso = texts.str.fullmatch(r"\d{4}-\d\d?-\d\d?([T ][\d:.]+(Z|[+-][\d:]+)?)?").all()
        return self._dates(texts, "ISO8601" if is_iso else "mixed", problem)

    def _dates(self, texts: pd.Series, time_format: str, problem: str) -> np.ndarray:
        dates = pd.to_datetime(texts, format=time_format, utc=True, errors="coerce")
        self.refuse(dates.isna().to_numpy(), problem)
        return dates.dt.tz_localize(None).to_numpy()[self.codes]

    def _decimal_mark(self, spelling: Spelling, noun: str) -> str:
        """The mark that some cell uses in a way that cannot be a group of thousands."""
        unsure = self.matching(r"^\D?[1-9]\d?\d?[.,]\d\d\d$")
        commas, dots = self.matching(r"^[^,]*,[^.,]*$"), self.matching(r"^[^.]*\.[^.,]*$")
        if (dots & ~unsure).any() or self.matching(",.*,").any():
            return "," if (commas & ~unsure).sum() > dots.sum() else "."
        if (commas & ~unsure).any() or self.matching(r"\..*\.").any():
            return ","
        self.refuse(
            unsure & (commas | spelling.dots_may_group),
            f"the {noun} {{}} could have a decimal mark or a thousands separator. Pass "
            "decimal=',' or decimal='.'",
        )
        return "."

    def _year_first(self, year_last: np.ndarray) -> pd.Series:
        """The texts, with dates such as 31/12/2005 and 12/31/05 written as 2005-12-31."""
        texts = self.texts.to_pandas()
        parts = texts[year_last].str.extract(_YEAR_LAST)
        a, b, year = (parts[name].astype(int) for name in ("a", "b", "year"))
        day_first = (a > 12).any() or (parts["mark"] == ".").all()
        month_first = (b > 12).any() and not day_first
        unsure = np.zeros(len(texts), bool)
        unsure[year_last] = (a != b) & (not day_first and not month_first)
        unsure[year_last] |= (year < 100) & (parts["mark"] == "-")  # The year may be first.
        self.refuse(unsure, f"the order of day and month in {{}} is ambiguous. {_TIME_ADVICE}")
        day, month = (a, b) if day_first else (b, a)
        unsure[year_last] = month > 12
        self.refuse(
            unsure, f"the time {{}} does not have the day first like others. {_TIME_ADVICE}"
        )
        year = year.where(year >= 100, 1969 + (year - 69) % 100)
        date = year.astype(str) + "-" + month.astype(str) + "-" + day.astype(str)
        texts[year_last] = date + parts["rest"]
        return texts

"""Which columns of a table hold the ids, the ratings and the times."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Integral

_USUAL_NAMES = {
    "row": r"(row|user|customer|cust|reviewer|member|rater)(id|name)?|uid",
    "column": r"(column|col|item|movie|film|product|book|song|artist|anime|business|joke)(id)?"
    r"|iid|isbn|asin",
    "value": r"(book)?ratings?|value|score|stars|overall",
    "time": r"time|timestamp|date|datetime|ts|ratedat|unixreviewtime",
}
#: What a message calls the cell of each role.
NOUNS = {"row": "row id", "column": "column id", "value": "rating", "time": "time"}


class ColumnError(ValueError):
    """The columns that were asked for, or the usual ones, are not in a table."""


@dataclass(frozen=True)
class Columns:
    """Each is a name, a position, or None for the usual name. ``time`` may be False for none."""

    row: Hashable = None
    column: Hashable = None
    value: Hashable = None
    time: Hashable = None

    @property
    def given(self) -> dict[str, Hashable]:
        return {role: key for role, key in vars(self).items() if not isinstance(key, bool | None)}

    def find(self, header: Sequence[Hashable], where: str) -> dict[str, int]:
        """The position of each role in a header. There may be no ``time`` among them."""
        found = {role: _position(role, key, header, where) for role, key in self.given.items()}
        if len(set(found.values())) < len(found):
            raise ColumnError(f"{self.given} names one column twice; each needs its own.")
        for role, usual in _USUAL_NAMES.items():
            free = [k for k in range(len(header)) if k not in found.values()]
            matches = [k for k in free if re.fullmatch(usual, _plain(header[k]))]
            if role not in found and len(matches) == 1:
                found[role] = matches[0]
        if self.time is False:
            found.pop("time", None)
        needed = ["row", "column", "value", *(["time"] if self.time is True else [])]
        if missing := [role for role in needed if role not in found]:
            raise ColumnError(
                f"Cannot tell which column of {where} holds the {NOUNS[missing[0]]}. Its columns "
                f"are {_listed(header)}. Pass {', '.join(f'{role}=' for role in missing)} to say."
            )
        return found

    def find_unnamed(self, width: int, ends_in_time: bool, where: str) -> dict[str, int]:
        """The same without a header. The order row, column, rating and time needs no telling."""
        if names := [key for key in self.given.values() if not isinstance(key, Integral)]:
            raise ColumnError(
                f"{where} has no header, so no column {names[0]!r}. Give positions from 0 to "
                f"{width - 1}, as in row=0, column=1, value=2."
            )
        usual = width == 3 or (width == 4 and ends_in_time)
        if not usual and not {"row", "column", "value"} <= self.given.keys():
            raise ColumnError(
                f"{where} has {width} columns and no header. Say which is which by position, as "
                "in row=0, column=1, value=2."
            )
        return self.find(list(NOUNS)[:width] if usual else range(width), where)


def _position(role: str, key: Hashable, header: Sequence[Hashable], where: str) -> int:
    matches = [k for k, name in enumerate(header) if name == key]
    if not matches and isinstance(key, int | Integral):
        matches = [k for k in range(len(header)) if k == key]
    elif not matches:
        matches = [k for k, name in enumerate(header) if _plain(name) == _plain(key) != ""]
    if len(matches) != 1:
        raise ColumnError(
            f"{role}={key!r} matches {len(matches) or 'no'} columns of {where}. Its columns are "
            f"{_listed(header)}. Give one of these, or a position from 0."
        )
    return matches[0]


def _plain(name: Hashable) -> str:
    return re.sub(r"[\s_.#-]", "", str(name)).casefold()


def _listed(header: Sequence[Hashable]) -> str:
    more = f" and {len(header) - 30} more" if len(header) > 30 else ""
    return ", ".join(repr(name)[:60] for name in header[:30]) + more

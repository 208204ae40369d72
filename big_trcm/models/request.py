"""What the user asked to fit, checked, and which way round to fit it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from big_trcm.covariance.autoregressive import run_depths
from big_trcm.data.labelled import Labelled
from big_trcm.data.ordering import checked_runs
from big_trcm.engine.layout import Layout
from big_trcm.linalg.checking import check_seed, is_count, is_positive
from big_trcm.models import patchwise
from big_trcm.models.factors import AUTOMATIC, INDEPENDENT, LOW_RANK, OWNERS, STRUCTURES, Settings

# "auto" gives no dense covariance to an axis longer than this, as its cost is cubic.
_LONGEST_DENSE = 2048
# The moments of an autoregression take the cube of its order.
_LONGEST_ORDER = 200
_NAMES = (*STRUCTURES, "l1")
_METHODS = ("marginal_em", "one_step", "ecm", "gibbs")


@dataclass(frozen=True, eq=False)
class Request:
    """The structures to choose among on each side, and the settings that are not to be chosen."""

    rows: tuple[str, ...]
    columns: tuple[str, ...]
    penalty: float | None
    ridge: float | None
    n_neighbors: int | None
    seed: int
    rank: int | None = None
    order: int | None = None
    runs: Any = None
    method: str = "auto"

    @classmethod
    def checked(
        cls,
        rows: str,
        columns: str,
        penalty: Any,
        ridge: Any,
        n_neighbors: Any,
        seed: int,
        method: str = "auto",
        *,
        rank: Any = "auto",
        order: Any = "auto",
        runs: Any = None,
    ) -> "Request":
        check_seed(seed)
        request = cls(
            _structures("rows", rows),
            _structures("columns", columns),
            _positive("penalty", penalty, float),
            _positive("ridge", ridge, float),
            _positive("n_neighbors", n_neighbors, int),
            int(seed),
            _positive("rank", rank, int),
            _positive("order", order, int),
            runs,
            _method(method),
        )
        for name, owner in (
            ("rank", "factor"),
            ("order", "autoregressive"),
            ("runs", "autoregressive"),
        ):
            truncates = name == "rank" and request.is_l2_on_both_sides
            if getattr(request, name) is not None and not (truncates or owner in (rows, columns)):
                raise ValueError(
                    f"{name}= is a setting of the {owner!r} structure, which 'auto' never picks. "
                    f"Pass rows={owner!r} or columns={owner!r} with it."
                    + (" Ratings go through `read_ratings` first." if name == "rank" else "")
                )
        return request

    def depths(self, x: Labelled, layout: Layout) -> list[np.ndarray | None]:
        """For the rows and the columns, if ordered: how many entries precede each in its run."""
        if self.runs is not None and self.rows == self.columns:
            raise ValueError(
                "runs= is ambiguous when both sides are 'autoregressive'. Give the axis that has "
                "runs a coordinate named 'run' instead."
            )
        found: list[np.ndarray | None] = [None, None]
        sides = (self.rows, layout.row_axes), (self.columns, layout.column_axes)
        for side, (structures, axes) in enumerate(sides):
            if structures == ("autoregressive",):
                found[side] = depths = run_depths(
                    x.shape[axes[0]], checked_runs(x, axes, self.runs)
                )
                if self.order is not None and self.order > min(depths.max(), _LONGEST_ORDER):
                    raise ValueError(
                        f"order={self.order} must be less than the length of the longest run, "
                        f"{depths.max() + 1}, and at most {_LONGEST_ORDER}. Lower it."
                    )
        return found

    def check_rank(self, shape: tuple[int, int]) -> None:
        if self.rank is not None and self.rank >= max(min(shape), 2):
            raise ValueError(
                f"rank={self.rank} leaves no noise in a matrix of shape {shape}. Choose 1 to "
                f"{max(min(shape) - 1, 1)}, or 'auto'."
            )

    @property
    def names(self) -> list[str]:
        """The structure that was asked for on each side, or "auto"."""
        return ["auto" if len(side) > 1 else side[0] for side in (self.rows, self.columns)]

    @property
    def needs_likelihood(self) -> bool:
        """Whether only the fit by penalized likelihood can serve."""
        truncated = self.is_l2_on_both_sides and self.rank is not None
        return self.method != "auto" or "l1" in self.names or truncated

    @property
    def is_l2_on_both_sides(self) -> bool:
        return self.names == ["l2", "l2"]

    @property
    def lets_row_variances_differ(self) -> bool:
        return "diagonal" in self.rows or "neighbors" in self.rows

    def orientations(self, shape: tuple[int, int]) -> list[tuple[bool, "Request"]]:
        """Whether to transpose, and the request then. Rows are the side that is cut into patches.

        That is the long side, unless the other way suits the structures better. A small or nearly
        square matrix is tried both ways.
        """
        wide = shape[1] > shape[0]
        short, long = sorted(shape)
        turned = replace(self, rows=self.columns, columns=self.rows)
        usual, other = (wide, turned if wide else self), (not wide, self if wide else turned)
        rows, columns = usual[1].rows, usual[1].columns
        both = long <= 256 or long <= min(2 * short, 1024)
        if long <= _LONGEST_DENSE and (
            (rows[0] in LOW_RANK and columns[-1] in INDEPENDENT)
            or (columns == ("neighbors",) and "neighbors" not in rows)
        ):
            return [(other[0], other[1].narrowed(long))]
        ways = [(usual[0], usual[1].narrowed(short))]
        if both and len(rows) > 1 and len(columns) > 1:
            ways.append((other[0], other[1].narrowed(long)))
        return ways

    def narrowed(self, n_columns: int) -> "Request":
        """Drop from "auto" what is too costly for this many columns, or adds nothing."""
        columns = self.columns
        if len(columns) > 1:
            columns = ("l2", "diagonal") if n_columns <= _LONGEST_DENSE else ("diagonal",)
        rows = self.rows
        if len(rows) > 1 and columns[0] not in (*INDEPENDENT, "neighbors"):
            rows = ("identity", "diagonal", "neighbors")
        return replace(self, rows=rows, columns=columns)

    def tunable(self, settings: Settings) -> list[str]:
        """The settings to choose for this model, the most important first."""
        names = [
            name
            for name, structure in OWNERS.items()
            if getattr(self, name) is None and structure in settings.structures
        ]
        return [*names, "damping"] if settings.structures == ("neighbors", "l2") else names

    def peak_bytes(self, n_rows: int, n_columns: int, share_missing: float = 0.0) -> int:
        """What the costliest candidate needs for a patch of this shape."""
        return max(
            patchwise.peak_bytes(n_rows, n_columns, [rows, columns], share_missing)
            for rows in self.rows
            for columns in self.columns
        )


def _structures(side: str, name: Any) -> tuple[str, ...]:
    if not isinstance(name, str) or name not in ("auto", *_NAMES):
        raise ValueError(f"{side}={name!r} is unknown; choose 'auto' or one of {_NAMES}.")
    return AUTOMATIC if name == "auto" else (name,)


def _method(name: Any) -> str:
    if not isinstance(name, str) or name not in ("auto", *_METHODS):
        raise ValueError(f"method={name!r} is unknown; choose 'auto' or one of {_METHODS}.")
    return name


def _positive(name: str, value: Any, convert: type) -> Any:
    if isinstance(value, str) and value == "auto":
        return None
    if not (is_count(value) if convert is int else is_positive(value)):
        number = "whole number" if convert is int else "number"
        raise ValueError(f"{name}={value!r} must be 'auto' or a positive {number}.")
    return convert(value)

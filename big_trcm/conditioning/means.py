"""A known mean as a sum of arrays that broadcast against the data, never formed in full."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from big_trcm.engine.handles import Deferred
from big_trcm.engine.layout import Layout


@dataclass(frozen=True, eq=False)
class Mean:
    """Each term has the data's axes, rows first, with length 1 where it does not vary."""

    layout: Layout
    terms: list[np.ndarray]

    @classmethod
    def of(cls, means: Sequence[Any], layout: Layout) -> "Mean":
        """From numbers and arrays."""
        terms = []
        for given in means:
            term = np.asarray(given)
            shape = (1,) * (len(layout.shape) - term.ndim) + term.shape
            if (
                term.dtype.kind not in "biuf"
                or len(shape) > len(layout.shape)
                or any(a not in (1, b) for a, b in zip(shape, layout.shape, strict=True))
            ):
                raise ValueError(
                    f"mean must be numbers that broadcast against the data's shape {layout.shape}, "
                    f"not an array of shape {term.shape} and dtype {term.dtype}. Give row means "
                    "as a column, with shape (n, 1)."
                )
            if np.isinf(term).any():
                raise ValueError("mean holds infinite values; give finite numbers.")
            terms.append(term.reshape(shape).transpose(layout.row_axes + layout.column_axes))
        return cls(layout, terms)

    def rows(self, rows: np.ndarray) -> Deferred:
        """A handle to these rows of the mean, which carries only its share of each term."""
        row_shape = self.layout.row_shape
        position = np.unravel_index(rows, row_shape)
        shares = [
            term[
                tuple(
                    at if size > 1 else [0] for at, size in zip(position, term.shape, strict=False)
                )
            ]
            for term in self.terms
        ]
        return Deferred(_add_up, (shares, (len(rows), *self.layout.column_shape)))


def _add_up(shares: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    total = np.zeros(shape)
    for share in shares:
        total += share
    return total.reshape(shape[0], -1)

"""A known mean as a sum of arrays that broadcast against the data, never formed in full."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from big_trcm.engine.blocks import RowBlocks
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

    def residuals(self, blocks: RowBlocks, dtype: DTypeLike = float) -> RowBlocks:
        """The blocks less the mean, lazily. A cell whose mean is NaN becomes a gap."""
        means = [self.rows(rows) for rows in blocks.rows]
        residuals = blocks.deferred(subtract, means, [np.dtype(dtype)] * len(means))
        return replace(residuals, dtype=np.dtype(dtype))


def gap_mask(residuals: RowBlocks) -> RowBlocks:
    return replace(residuals.deferred(np.isnan), dtype=np.dtype(bool))


def subtract(block: np.ndarray, mean: np.ndarray, dtype: DTypeLike = float) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A signalling NaN is a gap like any other.
        return np.subtract(block, mean, out=np.empty(block.shape, dtype))


def _add_up(shares: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    total = np.zeros(shape)
    for share in shares:
        total += share
    return total.reshape(shape[0], -1)

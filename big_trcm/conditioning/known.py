"""A mean and covariances as a user gives them, checked and arranged for blocks of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from big_trcm.conditioning.means import Mean
from big_trcm.data.alignment import aligned_square, aligned_term
from big_trcm.data.inputs import Labelled
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.engine.layout import Layout
from big_trcm.linalg.given import as_covariance, in_safe_units
from big_trcm.linalg.operators import Covariance


@dataclass(frozen=True, eq=False)
class Known:
    """The first factor describes the layout's rows, which are its longest side."""

    layout: Layout
    factors: list[Covariance]
    mean: Mean

    @classmethod
    def of(cls, x: Labelled, covariances: Sequence[Any], mean: Any, dim: Dim) -> "Known":
        """The arguments are those of `conditional_mean`."""
        layout, factors = _arrange(x, covariances, dim)
        terms = mean if isinstance(mean, tuple) else (mean,)
        return cls(layout, factors, Mean.of([aligned_term(t, x, "mean") for t in terms], layout))

    @cached_property
    def safe_factors(self) -> list[Covariance]:
        """For whatever does not depend on the factors' scale."""
        return [in_safe_units(factor) for factor in self.factors]


def _arrange(x: Labelled, given: Sequence[Any], dim: Dim) -> tuple[Layout, list[Covariance]]:
    def checked(value: Any, axes: tuple[int, ...], name: str) -> Covariance:
        size = math.prod(x.shape[axis] for axis in axes)
        return as_covariance(aligned_square(value, x, axes, name), size, name)

    if len(given) == 2:
        layout = matrix_layout(x, dim)
        n_rows, n_columns = layout.matrix_shape
        factors = [
            checked(given[0], layout.row_axes, "row_covariance"),
            checked(given[1], layout.column_axes, "column_covariance"),
        ]
        return (layout, factors) if n_rows >= n_columns else (layout.transposed, factors[::-1])
    if len(given) != len(x.shape) or dim is not None:
        raise ValueError(
            f"{len(given)} covariances were given for data of shape {x.shape}. Give one for each "
            "axis and no dim=, or two for the rows and the columns."
        )
    longest = int(np.argmax(x.shape))
    others = tuple(axis for axis in range(len(given)) if axis != longest)
    factors = [
        checked(given[axis], (axis,), f"The covariance of axis {axis}")
        for axis in (longest, *others)
    ]
    return Layout(x.shape, (longest,), others), factors

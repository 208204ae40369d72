"""The de-correlated data itself, and what column correlation does to a Z test."""

import os
from collections.abc import Hashable
from typing import Any

import numpy as np

from big_trcm.data.access import checked_output
from big_trcm.data.alignment import aligned_square
from big_trcm.data.delivery import deliver
from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.engine.costs import admit
from big_trcm.engine.layout import row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.inference.costs import decorrelate_costs
from big_trcm.inference.design import read_design
from big_trcm.inference.estimator import Estimator
from big_trcm.inference.row_tests import PENALTY, check_count
from big_trcm.inference.sphered import sphered_blocks
from big_trcm.inference.testing import Sample
from big_trcm.storage.locations import Location


def decorrelate(
    x: Any,
    groups: Any = None,
    *,
    design: Any = None,
    samples: Any = None,
    contrast: Any = None,
    penalty: float = PENALTY,
    dim: Dim = None,
    variable: Hashable | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Any:
    """Split the data into mean, signal and noise, and return ``S + Σ^(-1/2) N Δ^(-1/2)``.

    The signal S is each row's fit to the design, and Σ and Δ are an L1:L1 fit to the noise N.
    The arguments are those of `row_tests`; ``out`` is a Zarr store to write to.

    Returns
    -------
    array-like
        Of the kind, shape and labels of ``x``. The sphered noise has the size of N. Gaps stay gaps.

    Examples
    --------
    >>> decorrelate(np.random.default_rng(0).normal(size=(20, 8)), [0, 1] * 4).shape
    (20, 8)
    """
    check_count("seed", seed, 0)
    data = as_labelled(x, variable=variable)
    layout = matrix_layout(data, dim)
    plan = read_design(data, layout, groups, design, samples, contrast)
    output = checked_output(out, overwrite, data.sources)
    with Engine(memory, scratch, progress) as engine:
        admit(engine, decorrelate_costs, data, layout, output is not None)
        blocks = row_blocks(engine, data.values, layout, data.dtype)
        model = Estimator.ordinary(plan, Sample.of(engine, blocks, seed, small=True).unit)
        sphered = sphered_blocks(engine, blocks, model, penalty, seed)
        return deliver(engine, data, sphered, layout, output)


def eta(column_covariance: Any, groups: Any, *, contrast: Any = None) -> float:
    """η = wᵀΔw, where the weights w give the difference between the groups' means.

    The null variance of the two-sample Z statistic is ``η / (1/n₁ + 1/n₂)`` if Δ has a unit
    diagonal. Δ must come from outside: residuals within groups say nothing of it along w.

    Parameters
    ----------
    column_covariance : array-like, DataFrame or Covariance
    groups, contrast
        As in `row_tests`.

    Returns
    -------
    float

    Examples
    --------
    >>> round(eta(np.kron(np.eye(2), [[1, 0.5], [0.5, 1]]), ["a", "a", "b", "b"]), 6)
    1.5
    """
    is_operator = hasattr(column_covariance, "matmul")
    data = as_labelled(np.zeros((1, column_covariance.size)) if is_operator else column_covariance)
    if not is_operator and data.shape != (data.shape[0],) * 2:
        raise ValueError(f"column_covariance must be square, but has the shape {data.shape}.")
    plan = read_design(data, matrix_layout(data), groups, None, None, contrast)
    weights = (plan.size * plan.direction)[:, None]
    if is_operator:
        return float(np.vdot(weights, column_covariance.matmul(weights)))
    matrix = np.asarray(aligned_square(column_covariance, data, (1,), "column_covariance"), float)
    return float(np.vdot(weights, matrix @ weights))

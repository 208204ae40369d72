"""`sphere`: removing a known mean and known correlations from data."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from big_trcm.conditioning.blockwise import fill_residuals
from big_trcm.conditioning.known import Known
from big_trcm.conditioning.means import gap_mask
from big_trcm.conditioning.transforming import apply_along_axes
from big_trcm.data.access import checked_output
from big_trcm.data.delivery import deliver
from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import Dim
from big_trcm.data.survey import survey
from big_trcm.engine.blocks import regroup
from big_trcm.engine.layout import row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.roots import sphering
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.storage.locations import Location


def sphere(
    x: Any,
    covariances: Sequence[Any],
    *,
    mean: Any = 0.0,
    dim: Dim = None,
    variable: Hashable | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    rtol: float = 1e-8,
    max_iter: int = 10_000,
    progress: bool | None = None,
) -> Any:
    """Multiply ``x - mean`` along each axis by the inverse square root of its covariance.

    The root is the symmetric one, except for a large structured covariance, which uses its own
    ``whiten``. Gaps take their conditional mean for the product, and come back as NaN. The
    parameters are those of `conditional_mean`.

    Returns
    -------
    array
        Of the input's kind, shape and labels, without its attributes, as it has no units.

    Examples
    --------
    >>> sphere([[3.0, 0.0], [1.0, 2.0]], [np.eye(2), [[5.0, 4.0], [4.0, 5.0]]]).round(6) + 0
    array([[ 2., -1.],
           [ 0.,  1.]])
    """
    check_stopping(rtol, max_iter)
    data = as_labelled(x, variable=variable)
    output = checked_output(out, overwrite, data.sources)
    known = Known.of(data, covariances, mean, dim)
    with Engine(memory, scratch, progress) as engine:
        blocks = row_blocks(engine, data.values, known.layout, data.dtype)
        residuals = known.mean.residuals(blocks, data.dtype)
        n_gaps = survey(engine, residuals).n_missing
        filled = fill_residuals(
            engine, residuals, n_gaps, known.safe_factors, rtol=rtol, max_iter=max_iter
        )
        white = apply_along_axes(engine, filled.value, [*map(sphering, known.factors)])
        if n_gaps:
            mask = regroup(engine, gap_mask(residuals), white.rows)
            hidden = white.deferred(_hide, mask.handles)
            white = replace(hidden, shelves=(*white.shelves, *mask.shelves))
        sphered = deliver(engine, replace(data, attrs={}), white, known.layout, output)
    if not filled.converged:
        warn_unconverged("The solver", filled.n_iter, filled.relative_residual, rtol, 2)
    return sphered


def _hide(block: np.ndarray, missing: np.ndarray) -> np.ndarray:
    return np.where(missing, np.nan, block)

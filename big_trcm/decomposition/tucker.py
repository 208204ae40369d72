"""`tucker`: a small core and one factor for each axis, for arrays of any size."""

import functools
import math
import os
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.data.results import Result, shape_text
from big_trcm.data.resuming import resuming
from big_trcm.decomposition.hooi import SEARCH_TYPES, Fit, fit_complete
from big_trcm.decomposition.multilinear import expand
from big_trcm.decomposition.sequential import first_axis, fit_sequentially
from big_trcm.decomposition.svd_labels import label_factor
from big_trcm.decomposition.template import Template
from big_trcm.decomposition.tensor_completion import fit_gappy, residual, take_census
from big_trcm.decomposition.truncation import feasible, principal
from big_trcm.decomposition.tucker_costs import tucker_costs
from big_trcm.engine.boxes import Boxes, boxes_of, cache
from big_trcm.engine.costs import admit
from big_trcm.engine.generated import generated
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.checking import check_seed, is_count
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.linalg.subspaces import stable_signs
from big_trcm.storage.locations import Location

# A difference of sums of squares does not resolve a smaller relative error.
_SMALLEST_ERROR = 1e-6


@dataclass(frozen=True, eq=False)
class Tucker(Result):
    """The data as a core that is multiplied along each axis by a factor.

    Attributes
    ----------
    core : array of shape ``rank``
        Along each axis its slices are orthogonal, and descend in norm.
    factors : tuple of arrays of shape (length of the axis, its rank)
        Orthonormal columns, with the input's kind and labels. A row is NaN if its slice of the
        data is wholly missing.
    relative_error : float
        The norm of the residual over that of the data, both on the observed cells.
    converged, n_iter
        Whether ``rtol`` was reached, and in how many iterations.
    n_passes : int
        Passes over the data or its decoded copy.

    Examples
    --------
    >>> x = np.zeros((2, 3, 4))
    >>> x[0, 0, 0], x[1, 1, 1] = 4, 3
    >>> tucker(x, rank=1)
    Tucker(2 × 3 × 4, rank=(1, 1, 1), relative_error=0.6)
    """

    core: Any
    factors: tuple[Any, ...]
    rank: tuple[int, ...]
    relative_error: float
    converged: bool
    n_iter: int
    n_passes: int
    template: Template

    def __repr__(self) -> str:
        shape = shape_text(map(len, self.factors))
        return self._summary(
            shape, f"rank={self.rank}", f"relative_error={self.relative_error:.3g}"
        )

    def reconstruct(self, index: Any = (), *, lazy: bool | None = None) -> Any:
        """The model's values, gaps included, with the input's kind and labels.

        Parameters
        ----------
        index : tuple, optional
            A position, slice or list for each leading axis, as from ``numpy.s_``. Lists select
            independently, as in xarray. Only the selected cells are computed.
        lazy : bool, optional
            By default the result is lazy unless the input was a dense array in memory. A
            ``DataFrame`` never is.

        Examples
        --------
        >>> x = np.arange(24.0).reshape(2, 3, 4)
        >>> tucker(x, rank=2).reconstruct(np.s_[1, :, 2])
        array([14., 18., 22.])
        """
        core, keys = np.asarray(self.core), _keys(index, len(self.rank))
        chosen = [np.asarray(factor)[key] for factor, key in zip(self.factors, keys, strict=True)]
        factors = [np.atleast_2d(rows) for rows in chosen]
        box = functools.partial(_expand_box, core, factors)
        if self.template.lazy if lazy is None else lazy:
            values: Any = generated(box, tuple(map(len, factors)), core.dtype)
        else:
            values = box((slice(None),) * core.ndim)
        values = values[tuple(0 if rows.ndim == 1 else slice(None) for rows in chosen)]
        return self.template.wrap(values, keys)


def tucker(
    x: Any,
    rank: int | Sequence[int] | None = None,
    *,
    max_error: float | None = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    rtol: float = 1e-4,
    max_iter: int = 500,
    progress: bool | None = None,
) -> Tucker:
    """Compute a Tucker decomposition in bounded memory, of data with or without gaps.

    The model ``core ×₀ factors[0] ×₁ factors[1] ...`` is fitted to the observed cells by least
    squares. The data is read in its own chunks and is never unfolded.

    Parameters
    ----------
    x : array-like, path or URL
        Two or more axes. NaN marks a gap.
    rank : int or sequence of int, optional
        One for each axis; none may exceed the product of the others. A single number serves every
        axis, as far as the shape allows.
    max_error : float, optional
        Instead of ``rank``, for data without gaps: choose ranks that keep ``relative_error``
        within this, from 1e-6 to 1.
    rtol : float
        Stop when another iteration would remove less than this share of the error.
    max_iter : int
        Stopping here, short of ``rtol``, gives a `ConvergenceWarning`.
    variable, memory, scratch, checkpoint, seed, progress
        As in `impute`.

    Returns
    -------
    Tucker

    Notes
    -----
    Data with a clear low rank takes three or four passes. Data with gaps takes tens, over a decoded
    copy.

    Examples
    --------
    >>> x = np.einsum("i,j,k", [1.0, 2, 3], [1, 2], [1, 10, 100])
    >>> tucker(x, max_error=0.01).rank
    (1, 1, 1)
    >>> x[2, 1, 1] = np.nan
    >>> print(tucker(x, rank=1).reconstruct()[2, 1, 1].round(3))
    60.0
    """
    call = dict(locals())
    check_stopping(rtol, max_iter)
    check_seed(seed)
    _check_target(rank, max_error)
    data = as_labelled(x, variable=variable)
    ranks = None if rank is None else _checked_rank(rank, data.shape)
    # The driver's own matrices are small, and BLAS threads would only compete with the tasks.
    with (
        Engine(memory, scratch, progress) as engine,
        resuming(engine, "tucker", data, call),
        serial_blas(),
    ):
        admit(engine, tucker_costs, data, ranks, max_iter)
        boxes, counts = boxes_of(engine, data.values), None
        with engine.stages.stage("decomposing", SEARCH_TYPES) as stage:
            if ranks and (axis := first_axis(data.shape, ranks)) is not None:
                fit = fit_sequentially(engine, boxes, ranks, axis, seed, rtol, max_iter, stage)
            else:
                fit = fit_complete(engine, boxes, ranks, max_error, seed, rtol, max_iter, stage)
        if fit is None:
            census = take_census(engine, boxes)
            counts = census.counts
            ranks = _check_coverage(data, counts, ranks)
            boxes = cache(engine, boxes)
            with engine.stages.stage("completing", SEARCH_TYPES) as stage:
                fit = fit_gappy(engine, boxes, census, ranks, seed, rtol, max_iter, stage)
        fit = _with_exact_error(engine, boxes, fit)
        core, factors = _canonical(fit, counts, data.dtype)
    if fit.remaining > rtol:
        warn_unconverged("The Tucker decomposition", fit.n_iter, fit.remaining, rtol, 2)
    return Tucker(
        *_labelled(data, core, factors),
        rank=core.shape,
        relative_error=fit.error,
        converged=bool(fit.remaining <= rtol),
        n_iter=fit.n_iter,
        n_passes=engine.n_passes,
        template=Template.of(data),
    ).read_from(data.sources)


def _check_target(rank: Any, max_error: Any) -> None:
    if (rank is None) == (max_error is None):
        raise ValueError(
            f"Got rank={rank!r} and max_error={max_error!r}, but exactly one is needed: the size "
            "of the core, or the relative error to stay within."
        )
    if rank is None and not (
        isinstance(max_error, Real) and _SMALLEST_ERROR <= float(max_error) < 1
    ):
        raise ValueError(
            f"max_error={max_error!r} must be a relative error from {_SMALLEST_ERROR:g} up to 1, "
            "such as 0.01. For a closer fit, give rank=."
        )


def _checked_rank(rank: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if is_count(rank, max(shape)):
        return feasible([min(int(rank), length) for length in shape])
    listed = isinstance(rank, Sequence) or np.ndim(rank) == 1
    if not (listed and len(rank) == len(shape) and all(map(is_count, rank, shape))):
        raise ValueError(
            f"rank={rank!r} does not fit data of shape {shape}. Give a whole number for each "
            "axis, from 1 to its length, or one number for all."
        )
    ranks = tuple(map(int, rank))
    if feasible(ranks) != ranks:
        raise ValueError(
            f"rank={rank!r} is impossible, as no rank can exceed the product of the others. "
            f"rank={feasible(ranks)} describes the same arrays."
        )
    return ranks


def _check_coverage(
    x: Labelled, counts: Sequence[np.ndarray], rank: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Refuse a rank that the observed cells cannot determine, and name the doubtful slices."""
    n_observed, lengths = int(counts[0].sum()), tuple(int(np.count_nonzero(c)) for c in counts)
    if rank is None:
        raise ValueError(
            f"The data has {math.prod(x.shape) - n_observed} missing cells, and max_error= needs "
            "complete data. Give rank=, or fill the gaps first with `impute`."
        )
    n_free = math.prod(rank) + sum(r * (n - r) for r, n in zip(rank, lengths, strict=True))
    if n_free > n_observed or np.greater(rank, lengths).any():
        raise ValueError(
            f"rank={rank} is too high for {n_observed} observed cells in {lengths} slices that "
            "are not empty: the gaps could take any value. Lower the rank."
        )
    for dim, index, count, needed in zip(x.dims, x.indexes, counts, rank, strict=True):
        if len(thin := index[count < needed]):
            warnings.warn(
                f"Along {dim!r}, {len(thin)} slices have fewer observed cells than the rank, "
                f"{needed}; the first is {thin.tolist()[0]!r}. Those with none are NaN in the "
                "result, and the gaps in the others are not determined by the data.",
                stacklevel=3,
            )
    return rank


def _with_exact_error(engine: Engine, boxes: Boxes, fit: Fit) -> Fit:
    if fit.error >= _SMALLEST_ERROR:
        return fit
    return replace(fit, error=residual(engine, boxes, fit.model, fit.scale)[0])


def _canonical(
    fit: Fit, counts: Sequence[np.ndarray] | None, dtype: np.dtype
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Fix the rotation and the signs, which the model leaves free, and mask the empty slices."""
    model = principal(fit.model)
    signs = [stable_signs(factor) for factor in model.factors]
    core = fit.scale * expand(model.core, [np.diag(each) for each in signs])
    dtype = dtype if fit.scale < float(np.finfo(dtype).max) else core.dtype
    factors = [(f * each).astype(dtype) for f, each in zip(model.factors, signs, strict=True)]
    for factor, count in zip(factors, counts or (), strict=False):
        factor[count == 0] = np.nan
    return core.astype(dtype, order="C"), factors


def _labelled(
    x: Labelled, core: np.ndarray, factors: Sequence[np.ndarray]
) -> tuple[Any, tuple[Any, ...]]:
    labelled = tuple(label_factor(x, (axis,), factor) for axis, factor in enumerate(factors))
    if x.kind != "DataArray":
        return pd.DataFrame(core) if x.kind == "DataFrame" else core, labelled
    # Each axis has components of its own, so that `xarray.dot` pairs them with the core's.
    labelled = tuple(f.rename({f.dims[1]: f"{f.dims[0]}_{f.dims[1]}"}) for f in labelled)
    return xr.DataArray(core, [f[f.dims[1]] for f in labelled]), labelled


def _keys(index: Any, ndim: int) -> list[Any]:
    keys = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, key in enumerate(keys) if key is ...), len(keys))
    keys[at : at + 1] = [slice(None)] * (ndim - len(keys[:at] + keys[at + 1 :]))
    if len(keys) != ndim or any(key is None or np.ndim(key) > 1 for key in keys):
        raise IndexError(
            f"index={index!r} must be a position, slice or list for up to {ndim} axes."
        )
    return keys


def _expand_box(
    core: np.ndarray, factors: Sequence[np.ndarray], cut: tuple[slice, ...]
) -> np.ndarray:
    rows = [factor[span] for factor, span in zip(factors, cut, strict=True)]
    shape = tuple(map(len, rows))
    return expand(core, rows) if all(shape) else np.empty(shape, core.dtype)

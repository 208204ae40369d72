"""Removing drift and confounds within runs, and keeping a record of what was removed."""

import itertools
import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
import xarray as xr

from big_trcm.data.nifti.timeline import Run

_PREFIX = "removed_"
# A regressor that the others explain this closely adds nothing but its rounding.
_RANK_TOLERANCE = 1e-9
_STRIP_CELLS = 2**16


def run_basis(
    run: Run, drift: int | None, high_pass: float | None, confounds: np.ndarray | None
) -> np.ndarray:
    """An orthonormal basis, (kept volumes, rank), of a run's constant, drift and confounds."""
    if drift is not None and not _is_degree(drift):
        raise ValueError(
            f"drift={drift!r} must be the degree of a polynomial, such as 2. For cosines, pass "
            "high_pass= a frequency in Hz."
        )
    times = np.linspace(-1, 1, run.n_volumes)[run.kept]
    parts = [np.polynomial.legendre.legvander(times, min(drift or 0, len(times)))]
    if high_pass is not None:
        parts.append(_cosines(run, high_pass))
    if confounds is not None:
        parts.append(confounds - confounds[0])  # so that an offset hides no variation
    regressors = np.hstack(parts)
    sizes = np.abs(regressors).max(axis=0)
    basis = _orthonormal(regressors[:, sizes > 0] / sizes[sizes > 0])
    if basis.shape[1] >= len(run.kept):
        raise ValueError(
            f"Run {run.label!r} keeps {len(run.kept)} volumes, so removing {regressors.shape[1]} "
            "regressors would leave nothing of it. Choose fewer with confound_columns=, drift= "
            "or high_pass=, or censor the whole run."
        )
    return basis


def _is_degree(drift: Any) -> bool:
    return isinstance(drift, Integral) and not isinstance(drift, bool) and int(drift) >= 0


def _cosines(run: Run, cutoff: float) -> np.ndarray:
    """The terms of the discrete cosine transform with a frequency up to ``cutoff``."""
    if math.isnan(run.repetition_time):
        raise ValueError(
            f"high_pass= needs the time between volumes, which the header of run {run.label!r} "
            "does not state with a unit. Pass tr= in seconds."
        )
    nyquist = 0.5 / run.repetition_time
    if not (isinstance(cutoff, Real) and 0 < cutoff < nyquist):
        raise ValueError(
            f"high_pass={cutoff!r} must be a frequency between 0 and {nyquist:.3g} Hz, such as "
            f"1 / 128, for volumes {run.repetition_time:g} s apart. If they are not, pass tr=."
        )
    # The margin keeps a term that lies on the cutoff, however the header rounded the time.
    orders = np.arange(1, int(run.n_volumes * cutoff / nyquist * (1 + 1e-6)) + 1)
    return np.cos(np.pi / run.n_volumes * np.outer(run.kept + 0.5, orders))


def _orthonormal(regressors: np.ndarray) -> np.ndarray:
    return scipy.linalg.orth(regressors, rcond=_RANK_TOLERANCE)


def clean(block: np.ndarray, bases: Sequence[np.ndarray]) -> None:
    """Replace (voxel, time) values by their residuals on the bases of consecutive runs."""
    edges = np.cumsum([0, *map(len, bases)])
    for basis, (start, stop) in zip(bases, itertools.pairwise(edges), strict=True):
        height = max(1, _STRIP_CELLS // len(basis))
        for top in range(0, len(block), height):
            strip = block[top : top + height, start:stop]
            strip[...] = _residuals(strip.astype(np.float64), basis)


def _residuals(series: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """A series with gaps is fitted on its other volumes."""
    finite = np.isfinite(series)
    if finite.all():
        return _project_out(series, basis)
    alike: dict[bytes, list[int]] = {}
    for row in np.flatnonzero(finite.any(axis=1)).tolist():
        alike.setdefault(finite[row].tobytes(), []).append(row)
    for rows in alike.values():
        seen = np.flatnonzero(finite[rows[0]])
        cells, own = np.ix_(np.array(rows), seen), _orthonormal(basis[seen])
        series[cells] = _project_out(series[cells], own) if own.shape[1] < len(seen) else np.nan
    return series


def _project_out(series: np.ndarray, basis: np.ndarray) -> np.ndarray:
    # The basis spans the constant. This way a flat series becomes zero, and not rounding noise.
    series -= series[:, :1].copy()
    series -= (series @ basis) @ basis.T
    return series


def removed_coordinates(bases: Sequence[np.ndarray]) -> dict[str, xr.Variable]:
    """Coordinate ``removed_k`` holds column ``k`` of each run's basis, or zeros if it has none."""
    if not bases:
        return {}
    width = max(basis.shape[1] for basis in bases)
    padded = np.vstack([np.pad(basis, [(0, 0), (0, width - basis.shape[1])]) for basis in bases])
    return {f"{_PREFIX}{k}": xr.Variable("time", padded[:, k].copy()) for k in range(width)}


def removed_bases(coords: Mapping[Any, Any]) -> list[tuple[np.ndarray, np.ndarray]]:
    """What `read_nifti` removed from an array, as it applies to the volumes that remain in it.

    Parameters
    ----------
    coords : mapping
        The array's coordinates, after any selection or reordering along time.

    Returns
    -------
    list of (positions, basis)
        For each run, its positions along time and an orthonormal basis of shape
        (positions, rank). The ranks add up to the degrees of freedom removed. The list is
        empty if nothing was removed.

    Examples
    --------
    >>> coords = {"run": ["a", "a", "b"], "removed_0": [0.5, 0.5, 0.5]}
    >>> [(positions.tolist(), basis.shape) for positions, basis in removed_bases(coords)]
    [([0, 1], (2, 1)), ([2], (1, 1))]
    """
    names = [name for name in map(str, coords) if name.startswith(_PREFIX)]
    names = sorted(name for name in names if name.removeprefix(_PREFIX).isdigit())
    if not names:
        return []
    if "run" not in coords:
        raise ValueError(
            f"The data has the coordinate {names[0]}, but no longer `run`, which says where each "
            "removed regressor applies. Keep the `run` coordinate that read_nifti gave it."
        )
    stacked = np.column_stack([np.asarray(coords[name], np.float64) for name in names])
    codes, labels = pd.factorize(np.atleast_1d(coords["run"]))
    runs = (np.flatnonzero(codes == code) for code in range(len(labels)))
    return [(positions, _orthonormal(stacked[positions])) for positions in runs]

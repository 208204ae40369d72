"""`ridge_path`: ridge regression at every penalty, from one singular value decomposition."""

import os
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.linalg
import scipy.sparse

from big_trcm.data.matrix import Dim, tall_layout
from big_trcm.decomposition.svd import decompose
from big_trcm.decomposition.svd_matrix import Band, Matrix
from big_trcm.decomposition.svd_standardizing import Lines, Side, reciprocal
from big_trcm.engine.costs import admit
from big_trcm.engine.passes import Engine
from big_trcm.engine.sweeps import Sweeper
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.checking import check_seed, is_count
from big_trcm.linalg.stopping import check_stopping
from big_trcm.regression.costs import ridge_costs
from big_trcm.regression.families import family_named
from big_trcm.regression.problem import Problem
from big_trcm.regression.result import Path, criteria, validation_table

_N_PENALTIES = 100
# A singular value below this share of the largest is rounding error.
_NEGLIGIBLE = 1e-11
# Beyond this ratio of scales, one SVD of the raw predictors loses the digits of the small ones.
_WIDEST_RATIO = 1e6
# Sums of squares of values up to this, and down to its inverse, keep their digits.
_LARGEST = 1e140


@dataclass(frozen=True, eq=False, repr=False)
class RidgePath(Path):
    """Ridge regression along a grid of penalties. `coefficients` and `predict` take any penalty.

    Attributes
    ----------
    gamma, intercept : numpy.ndarray of shape (steps,)
    predictors : pandas.Index
    deviance, df, aic, bic : numpy.ndarray of shape (steps,)
        The deviance is the residual sum of squares, and ``df`` the trace of the hat matrix.
    cv : pandas.DataFrame
        ``gamma``, the leave-one-out mean squared error as ``deviance``, and its ``std_error``.

    Examples
    --------
    >>> ridge_path([[1, 1], [1, -1], [-1, 1], [-1, -1]], [9, 7, 3, 1], gamma=[1, 3])
    RidgePath(2 penalties from gamma=3 to 1, 2 predictors)
    """

    s: np.ndarray
    vt: Any
    #: The centered response along each left singular vector.
    projection: np.ndarray
    mean: np.ndarray
    inverse_norm: np.ndarray

    def __repr__(self) -> str:
        return (
            f"RidgePath({len(self.gamma)} penalties from gamma={self.gamma[0]:.4g} to "
            f"{self.gamma[-1]:.4g}, {len(self.predictors):,} predictors)"
        )

    @property
    def coef(self) -> np.ndarray:
        """The coefficients in the data's units, as (steps, predictors). Computed on each use."""
        return self._coefficients(self.gamma[:, None])

    def _coefficients(self, gamma: Any) -> np.ndarray:
        weights = self.projection / (self.s + gamma / self.s)
        return np.asarray(weights @ self.vt) * self.inverse_norm

    def _fit_at(self, gamma: float) -> tuple[float, np.ndarray, np.ndarray]:
        coefficients = self._coefficients(gamma)
        used = np.flatnonzero(coefficients)
        return self.y.mean() - self.mean @ coefficients, used, coefficients[used]


def ridge_path(
    x: Any,
    y: Any,
    gamma: Any = None,
    *,
    scale: bool = True,
    rank: int | None = None,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    seed: int = 0,
    rtol: float = 1e-8,
    max_iter: int = 300,
    progress: bool | None = None,
) -> RidgePath:
    """Compute ridge regression and its leave-one-out error at many penalties, from one SVD.

    With ``z`` the centered predictors of unit length, it minimizes ``‖y − b − zβ‖² + γ‖β‖²``. With
    ``scale=False``, γ is the ``alpha`` of scikit-learn's ``Ridge``.

    Parameters
    ----------
    x, y, scale, dim, variable
        As in `lars_path`.
    gamma : array-like, optional
        Positive penalties. By default 100, which span the squared singular values.
    rank : int, optional
        Use only this many leading components, where both sides of ``x`` are long.
    memory, scratch, seed, rtol, max_iter, progress
        As in `svd`.

    Returns
    -------
    RidgePath

    Examples
    --------
    >>> path = ridge_path([[1, 1], [1, -1], [-1, 1], [-1, -1]], [9, 7, 3, 1], gamma=[1, 3])
    >>> path.coef
    array([[0.75, 0.25],
           [1.5 , 0.5 ]])
    """
    penalties = _checked_penalties(gamma)
    problem = Problem.of(x, y, family_named("gaussian"), dim, variable)
    n, p = problem.layout.matrix_shape
    if rank is not None and not is_count(rank, min(n - 1, p)):
        raise ValueError(f"rank={rank!r} must be a whole number from 1 to {min(n - 1, p)}.")
    rank = rank or min(n - 1, p)
    check_stopping(rtol, max_iter)
    check_seed(seed)
    with Engine(memory, scratch, progress) as engine, serial_blas():
        n_penalties = _N_PENALTIES if penalties is None else len(penalties)
        admit(engine, ridge_costs, problem, rank, bool(scale), n_penalties, max_iter)
        layout, _ = tall_layout(problem.layout)
        # Small penalties need every digit.
        source = Sweeper.of(engine, problem.values, layout, np.dtype(float))
        ranges = _checked_ranges(Matrix(source), problem, axis=int(layout != problem.layout))
        graded = not scale and rank == min(n - 1, p) and _are_graded(ranges)
        if graded:
            engine.plan.concurrency(
                32 * p * rank, "a ridge path on predictors of such unlike scales"
            )
        sides = [Side(Lines()), Side(Lines(), center=True, scale=bool(scale or graded))]
        plain = replace(problem.data, kind="array")
        factors = decompose(source, plain, problem.layout, sides, rank, rtol, max_iter, seed)
    rank = int(np.sum(factors.s > _NEGLIGIBLE * factors.s[0]))
    if rank == 0:
        raise ValueError("Every predictor is constant, so there is nothing to regress on.")
    u, vt = factors.u[..., :rank].reshape(n, rank), factors.vt[:rank].reshape(rank, p)
    mean, spread = factors.columns.mean, factors.columns.scale
    assert mean is not None
    s = factors.s[:rank]
    if graded:
        assert spread is not None
        (u, s, vt), spread = _in_own_units(u, s, vt, spread), None
    s = s / (1 if spread is None else np.sqrt(n))
    inverse_norm = np.ones(p) if spread is None else reciprocal(np.sqrt(n) * spread)
    if penalties is None:
        penalties = np.geomspace(100 * s[0] ** 2, s[-1] ** 2 / 100, _N_PENALTIES)

    centered = problem.y - problem.y.mean()
    projection = np.asarray(centered @ u)
    kept = 1 / (1 + penalties / s[:, None] ** 2)
    residuals = centered[:, None] - np.asarray(u @ (kept * projection[:, None]))
    leverage = 1 / n + np.asarray(u**2 @ kept)
    offsets = np.asarray(vt @ (mean * inverse_norm)) * projection / s
    deviance, df = np.sum(residuals**2, axis=0), 1 + kept.sum(axis=0)
    with np.errstate(divide="ignore"):
        misfit = problem.family.misfit(problem.y, deviance)
    return RidgePath(
        gamma=penalties,
        intercept=problem.y.mean() - offsets @ kept,
        deviance=deviance,
        df=df,
        **criteria(misfit, df + 1, n),
        cv=validation_table(penalties, (residuals / (1 - leverage)) ** 2, np.ones(n)),
        predictors=problem.predictors,
        family="gaussian",
        link="identity",
        converged=factors.converged,
        n_iter=factors.n_iter,
        n_passes=factors.n_passes,
        predictor_dims=problem.predictor_dims,
        predictor_axes=problem.layout.column_axes,
        y=problem.y,
        s=s,
        vt=vt,
        projection=projection,
        mean=mean,
        inverse_norm=inverse_norm,
    ).read_from(problem.data.sources)


def _checked_penalties(gamma: Any) -> np.ndarray | None:
    if gamma is None:
        return None
    given = np.asarray(gamma)
    if not (given.dtype.kind in "iuf" and given.size and np.all(np.isfinite(given) & (given > 0))):
        raise ValueError(f"gamma={gamma!r} must be one or more positive numbers.")
    return np.unique(given)[::-1].astype(float)


def _are_graded(ranges: np.ndarray) -> bool:
    return bool(((ranges > 0) & (ranges < ranges.max() / _WIDEST_RATIO)).any())


def _in_own_units(u: Any, s: np.ndarray, vt: Any, spread: np.ndarray) -> tuple[Any, Any, Any]:
    """The SVD of ``u * s @ vt * spread``, in which small predictors keep their digits.

    That takes sorted rows, a pivoted QR factorization, and Jacobi's method on its triangle.
    """
    order = np.argsort(-spread, kind="stable")
    graded = (np.asarray(vt) * spread).T[order] * s
    basis, triangle, pivots = scipy.linalg.qr(graded, mode="economic", pivoting=True)
    values, left, right, scaling, _, failed = scipy.linalg.lapack.dgejsv(
        triangle.T, joba=0, jobr=0, jobp=0
    )
    if failed:
        raise np.linalg.LinAlgError("The SVD of the predictors did not converge. Pass scale=True.")
    values *= scaling[0] / scaling[1]
    return u @ left[np.argsort(pivots)], values, (basis @ right)[np.argsort(order)].T


def _checked_ranges(matrix: Matrix, problem: Problem, axis: int) -> np.ndarray:
    """`svd` would fill gaps and lose squares that overflow, and the coefficients would not say.

    The samples lie along ``axis`` of the matrix.
    """
    by_column, by_row = matrix.sweep(_extremes, axis, label="checking values")
    ends = matrix.in_row_order(by_row) if axis else by_column.ends
    sizes = np.abs(ends).max(axis=0)
    if (gaps := ~np.isfinite(sizes)).any():
        problem.refuse_gap(int(gaps.argmax()))
    if (extreme := (sizes > _LARGEST) | ((sizes > 0) & (sizes < 1 / _LARGEST))).any():
        label = problem.predictors[extreme].tolist()[0]
        raise ValueError(
            f"Predictor {label!r} reaches {sizes[extreme][0]:g}, but a ridge path needs that to be "
            f"between {1 / _LARGEST:g} and {_LARGEST:g}. Give it in other units."
        )
    return ends.sum(axis=0)


@dataclass(frozen=True, eq=False)
class _Extremes:
    """Minus the least value of each predictor, and its greatest; NaN if it has a gap."""

    ends: np.ndarray

    def __add__(self, other: Self) -> Self:
        return type(self)(np.maximum(self.ends, other.ends))


def _extremes(band: Band, axis: int) -> tuple[Any, np.ndarray | None]:
    ends = np.full((2, len(band) if axis else sum(map(len, band.places))), -np.inf)
    for place, tile in zip(band.places, band.tiles, strict=True):
        found = [-tile.min(axis=axis), tile.max(axis=axis)]
        if scipy.sparse.issparse(tile):
            found = [end.toarray().ravel() for end in found]
        lines = slice(None) if axis else place
        ends[:, lines] = np.maximum(ends[:, lines], found)
    return (0, ends) if axis else (_Extremes(ends), None)

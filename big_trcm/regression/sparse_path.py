"""The result of `lars_path` and `dglars_path`, and the job that computes it."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import scipy.sparse

from big_trcm.engine.passes import Engine
from big_trcm.linalg.stopping import ConvergenceWarning
from big_trcm.regression.curve import Curve
from big_trcm.regression.endings import Ending
from big_trcm.regression.families import family_named
from big_trcm.regression.following import Course
from big_trcm.regression.problem import Problem
from big_trcm.regression.result import Path, criteria, validation_table
from big_trcm.regression.tracing import Room, Trace, trace_paths

_GRID_POINTS = 50


@dataclass(frozen=True, eq=False, repr=False)
class SparsePath(Path):
    """A LAR, lasso, dgLARS or dgLASSO path: its start, each knot, and its end.

    `coefficients` and `predict` are exact between the knots too.

    Attributes
    ----------
    gamma : numpy.ndarray of shape (steps,)
        The absolute score that the active predictors share. It falls along the path.
    intercept : numpy.ndarray of shape (steps,)
    coef : scipy.sparse.csr_array of shape (steps, predictors)
        In the units of the data: the linear predictor is ``intercept[k] + x @ coef[k]``.
    predictors : pandas.Index
        The labels of the columns of ``coef``.
    deviance, df, aic, bic : numpy.ndarray of shape (steps,)
        ``df`` counts the intercept and the coefficients that are not zero.
    cv : pandas.DataFrame or None
        ``gamma``, the held-out ``deviance`` of a sample, and its ``std_error``.
    reason : str
        Why the path ends where it does.
    converged : bool
        Whether it reached ``gamma_min``.
    n_iter, n_passes : int
        The steps taken, and the passes over the data or its decoded copy.

    Examples
    --------
    >>> from big_trcm import lars_path
    >>> path = lars_path([[1, 1], [1, -1], [-1, 1], [-1, -1]], [9, 7, 3, 1])
    >>> path.coefficients(gamma=4).tolist()
    [1.0, 0.0]
    """

    coef: scipy.sparse.csr_array
    method: str
    reason: str
    curve: Curve

    def __repr__(self) -> str:
        return (
            f"SparsePath({self.method}, {self.family}: {self.n_iter} steps from gamma="
            f"{self.gamma[0]:.4g} to {self.gamma[-1]:.4g}, ending with {self.df[-1] - 1} of "
            f"{len(self.predictors):,} predictors; {self.reason})"
        )

    def to_frame(self) -> pd.DataFrame:
        """The coefficients at each knot of the predictors that are ever active, by first entry."""
        order = np.argsort((self.curve.signs[:, 1:] != 0).argmax(axis=0), kind="stable")
        numbers, index = self.curve.numbers[order], pd.Index(self.gamma, name="gamma")
        return pd.DataFrame(self.coef[:, numbers].toarray(), index, self.predictors[numbers])

    def without_samples(self) -> Self:
        curve = replace(self.curve, values=None)
        return replace(super().without_samples(), curve=curve).read_from(self._inputs)

    def _fit_at(self, gamma: float) -> tuple[float, np.ndarray, np.ndarray]:
        if gamma < self.gamma[-1] * (1 - 1e-12):
            raise ValueError(
                f"gamma={gamma:g} lies beyond the end of the path at {self.gamma[-1]:.17g} "
                f"({self.reason}). Give a larger gamma, or compute a longer path."
            )
        (beta,) = self.curve.solve(family_named(self.family, self.link), self.y, [gamma])
        intercept, coefficients = self.curve.in_data_units(beta)
        used = coefficients != 0
        return float(intercept), self.curve.numbers[used], coefficients[used]


def fit_sparse_path(
    engine: Engine,
    problem: Problem,
    course: Course,
    method: str,
    gamma_min: Callable[[float], float],
    held_out: list[np.ndarray],
) -> SparsePath:
    """Follow the path on all the samples, and beside it the path without each fold."""
    y, family, (n, p) = problem.y, problem.family, problem.layout.matrix_shape
    room = Room.within(engine.plan.budget, (p, n), 1 + len(held_out))
    unlimited = replace(course, max_iter=math.inf, max_variables=math.inf)
    main = Trace(course, y, slice(None), room)
    folds = [Trace(unlimited, y, np.flatnonzero(~mask), room) for mask in held_out]
    # A score grows with the root of the number of samples; an unscaled one, with that number.
    power = 0.5 if course.convention.scale else 1
    shrinkage = [(len(trace.y) / n) ** power for trace in (main, *folds)]
    trace_paths(problem.source(engine), [main, *folds], shrinkage, gamma_min, problem.refuse_gap)

    with np.errstate(all="ignore"):
        curve, cv = Curve.of(main), None
        deviance = family.deviances(y, _linear_predictor(curve, curve.beta, main.values_used()))
        deviance = np.maximum(deviance.sum(axis=1), 0)
        misfit = family.misfit(y, deviance)
        if folds:
            between = np.linspace(curve.gamma[0], curve.gamma[-1], _GRID_POINTS)
            grid = np.union1d(curve.gamma, between)[::-1]
            losses = [
                _held_out_loss(fold, y, mask, factor * grid)
                for fold, mask, factor in zip(folds, held_out, shrinkage[1:], strict=True)
            ]
            cv = validation_table(grid, np.array(losses), np.sum(held_out, axis=1))
        intercept, coef = curve.sparse(p)
    ending, df = main.ending, 1 + np.diff(coef.indptr)
    assert ending is not None
    if ending.is_premature:
        message = f"The path ends early, at gamma={curve.gamma[-1]:.4g}: {ending}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    elif any(fold.ending is Ending.MEMORY for fold in folds):
        message = f"Cross-validation ends early: {Ending.MEMORY}. Raise memory=."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return SparsePath(
        gamma=curve.gamma,
        intercept=intercept,
        coef=coef,
        deviance=deviance,
        df=df,
        **criteria(misfit, df + family.has_dispersion, n),
        cv=cv,
        predictors=problem.predictors,
        family=family.name,
        link=family.link,
        method=method,
        reason=ending.value,
        converged=ending.is_converged,
        n_iter=len(curve.gamma) - 1,
        n_passes=engine.n_passes,
        predictor_dims=problem.predictor_dims,
        predictor_axes=problem.layout.column_axes,
        y=y,
        curve=curve,
    ).read_from(problem.data.sources)


def _linear_predictor(curve: Curve, beta: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(fits, samples), from centered values, in which an offset cancels nothing."""
    coefficients = beta / curve.norm
    centered = values - curve.mean[1:, None]
    return curve.origin + coefficients[:, :1] + coefficients[:, 1:] @ centered


def _held_out_loss(fold: Trace, y: np.ndarray, mask: np.ndarray, grid: np.ndarray) -> np.ndarray:
    curve, family = Curve.of(fold), fold.course.family
    beta = np.array(list(curve.solve(family, fold.y, grid)))
    eta = _linear_predictor(curve, beta, fold.values_used()[:, mask])
    return family.deviances(y[mask], eta).mean(axis=1)

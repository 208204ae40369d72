"""`lars_path` and `dglars_path`: sparse regression paths on data of any width."""

import math
import os
from collections.abc import Hashable
from numbers import Real
from typing import Any, Literal

from big_trcm.data.matrix import Dim
from big_trcm.engine.costs import admit
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.checking import check_seed, is_count
from big_trcm.regression.columns import Convention
from big_trcm.regression.costs import sparse_path_costs
from big_trcm.regression.families import family_named
from big_trcm.regression.following import Course
from big_trcm.regression.problem import Problem
from big_trcm.regression.sparse_path import SparsePath, fit_sparse_path


def lars_path(
    x: Any,
    y: Any,
    *,
    method: Literal["lar", "lasso"] = "lar",
    scale: bool = True,
    gamma_min: float = 0.0,
    max_iter: int | None = None,
    max_variables: int | None = None,
    cv: Any = None,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> SparsePath:
    """Compute the exact path of least angle regression or the lasso, in bounded memory.

    With ``z`` the centered predictors of unit length, γ is the largest ``|zᵀ(y − fit)|``. The lasso
    at γ minimizes ``½‖y − b − zβ‖² + γ‖β‖₁``. So on such predictors scikit-learn's ``alphas`` are
    ``gamma / n_samples``. There is always an intercept, and coefficients are in the data's units.

    Parameters
    ----------
    x : path, URL or array-like of shape (samples, predictors)
        A Zarr store or NetCDF file; a zarr, Dask, numpy or sparse array; a ``DataArray`` or
        ``DataFrame``; in any chunking, and without gaps.
    y : array-like of shape (samples,)
        A ``Series`` or ``DataArray`` is joined to a labelled ``x`` by label.
    method : {"lar", "lasso"}
        The lasso drops a predictor when its coefficient reaches zero.
    scale : bool
        Whether to scale the centered predictors to unit length. If not, their units matter.
    gamma_min : float
        Where to end.
    max_iter, max_variables : int, optional
        End sooner: after this many steps, or before more predictors than this are active.
    cv : int or array-like of shape (samples,), optional
        Cross-validate, on this many random folds or on each sample's given fold. The folds share
        the passes over the data.
    dim : hashable or sequence of hashable, optional
        The axes of the predictors. By default those that a ``DataArray`` ``y`` lacks, or else the
        second of two.
    variable : hashable, optional
        The variable to take from a store or ``Dataset`` that holds several.
    memory : int or str, optional
        The working budget of each worker, and of the predictors that this process holds.
    scratch : path, optional
        Where decoded chunks are kept between passes, if they do not fit in memory.
    seed : int
        Draws the folds.
    progress : bool, optional
        Whether to show a bar. By default one appears on a terminal when a pass is slow.

    Returns
    -------
    SparsePath

    Examples
    --------
    >>> path = lars_path([[1, 1], [1, -1], [-1, 1], [-1, -1]], [9, 7, 3, 1])
    >>> path.gamma
    array([6., 2., 0.])
    >>> path.coef.toarray()
    array([[0., 0.],
           [2., 0.],
           [3., 1.]])
    >>> path.predict([[1, 0]], gamma=4)
    array([6.])
    """
    _check_options(method, ("lar", "lasso"), gamma_min, max_iter, max_variables, seed)
    problem = Problem.of(x, y, family_named("gaussian"), dim, variable)
    convention = Convention(center=True, scale=bool(scale), linear=True)
    course = _course(problem, convention, method == "lasso", max_iter, max_variables)
    folds = problem.folds(cv, seed)
    # The follower's matrices are too small to share out.
    with Engine(memory, scratch, progress) as engine, serial_blas():
        admit(engine, sparse_path_costs, problem, 1 + len(folds))
        return fit_sparse_path(engine, problem, course, method, lambda _: gamma_min or 0.0, folds)


def dglars_path(
    x: Any,
    y: Any,
    family: Literal["gaussian", "binomial", "poisson", "gamma"] = "gaussian",
    *,
    method: Literal["dglars", "dglasso"] = "dglasso",
    link: str | None = None,
    center: bool = False,
    gamma_min: float | None = None,
    max_iter: int | None = None,
    max_variables: int | None = None,
    cv: Any = None,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> SparsePath:
    """Compute the differential-geometric LARS path of a generalized linear model.

    Along the path, the Rao score statistic of each active predictor is ±γ, no other is larger, and
    the intercept's is zero. With a canonical link the statistic is ``xᵀ(y − μ) / √(Σ v x²)``, where
    ``v`` is the variance function at the fitted mean ``μ``.

    Parameters
    ----------
    x, y
        As in `lars_path`.
    family : {"gaussian", "binomial", "poisson", "gamma"}
        For ``y`` that is any number, 0 or 1, a count, or positive.
    method : {"dglasso", "dglars"}
        dgLASSO drops a predictor when its coefficient reaches zero.
    link : str, optional
        By default the canonical one: identity, logit, log or inverse. Gamma also takes ``"log"``.
    center : bool
        Whether to center each predictor in ``Σ v x²``. The published method does not, so that a
        predictor far from zero enters late. Its scale never matters.
    gamma_min : float, optional
        Where to end. By default 0; but for a family other than the Gaussian with at least
        ``n_samples - 1`` predictors, 0.05 or a fiftieth of the first γ, whichever is less.
    max_iter, max_variables, cv, dim, variable, memory, scratch, seed, progress
        As in `lars_path`. Random folds of a binomial response are stratified.

    Returns
    -------
    SparsePath

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(200, 1000))
    >>> y = 3 * x[:, 7] - 2 * x[:, 40] > rng.logistic(size=200)
    >>> path = dglars_path(x, y, "binomial", max_variables=10)
    >>> path.coefficients("bic").to_numpy().nonzero()[0].tolist()
    [7, 40]
    """
    _check_options(method, ("dglars", "dglasso"), gamma_min, max_iter, max_variables, seed)
    problem = Problem.of(x, y, family_named(family, link), dim, variable)
    linear, (n_samples, n_predictors) = problem.family.is_linear, problem.layout.matrix_shape
    convention = Convention(center=bool(center), scale=True, linear=linear)
    course = _course(problem, convention, method == "dglasso", max_iter, max_variables)
    folds = problem.folds(cv, seed)

    def last_gamma(first: float) -> float:
        if gamma_min is not None:
            return float(gamma_min)
        return 0.0 if linear or n_predictors < n_samples - 1 else min(0.05, first / 50)

    with Engine(memory, scratch, progress) as engine, serial_blas():
        admit(engine, sparse_path_costs, problem, 1 + len(folds))
        return fit_sparse_path(engine, problem, course, method, last_gamma, folds)


def _course(
    problem: Problem,
    convention: Convention,
    lasso: bool,
    max_iter: int | None,
    max_variables: int | None,
) -> Course:
    limits = max_iter or math.inf, max_variables or math.inf
    return Course(problem.family, convention, lasso, 0.0, *limits)


def _check_options(
    method: Any, methods: tuple[str, str], gamma_min: Any, max_iter: Any, most: Any, seed: Any
) -> None:
    check_seed(seed)
    if method not in methods:
        raise ValueError(f"method={method!r} must be {methods[0]!r} or {methods[1]!r}.")
    if gamma_min is not None and not (isinstance(gamma_min, Real) and float(gamma_min) >= 0):
        raise ValueError(f"gamma_min={gamma_min!r} must be a number, 0 or more.")
    for name, value in ("max_iter", max_iter), ("max_variables", most):
        if value is not None and not is_count(value):
            raise ValueError(f"{name}={value!r} must be a whole number, at least 1, or None.")

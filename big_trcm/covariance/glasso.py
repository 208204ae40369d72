"""The graphical lasso: a sparse precision matrix from a covariance, or from data of any size."""

import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from big_trcm.covariance.edge_search import read_bands
from big_trcm.covariance.glasso_costs import graphical_lasso_costs
from big_trcm.covariance.glasso_data import StreamedMoments
from big_trcm.covariance.glasso_fitting import (
    Fit,
    Moments,
    Settings,
    approximation_residual,
    fit_path,
)
from big_trcm.covariance.glasso_matrix import check_variances, read_matrix
from big_trcm.covariance.glasso_result import GraphicalLasso, GraphicalLassoPath
from big_trcm.covariance.glasso_selection import ebic_scores, held_out_scores, score_candidates
from big_trcm.covariance.glasso_solution import Stopping
from big_trcm.covariance.sparse import SparseCovariance, check_axis
from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.data.resuming import resuming
from big_trcm.engine.costs import admit
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.checking import check_seed, is_count
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.storage.locations import Location


def graphical_lasso(
    covariance: Any = None,
    alpha: float | Sequence[float] | np.ndarray | Literal["ebic", "cv"] | None = None,
    *,
    data: Any = None,
    axis: int = 0,
    correlation: bool = False,
    dim: Dim = None,
    variable: Hashable | None = None,
    candidates: Sequence[float] | np.ndarray | None = None,
    n_samples: int | None = None,
    gamma: float = 0.5,
    n_folds: int = 5,
    max_exact: int = 5000,
    rtol: float = 1e-6,
    max_iter: int = 1000,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> GraphicalLasso | GraphicalLassoPath:
    """Estimate a sparse precision matrix, and so a graph of conditional dependence.

    Maximizes log |Θ| − tr(SΘ) − α Σ|Θᵢⱼ|. The diagonal is penalized too, as in R's glasso.

    Parameters
    ----------
    covariance : path, URL or array-like, optional
        S, which must be symmetric and positive semidefinite. Give this or ``data``.
    alpha : float, sequence of float, "ebic" or "cv"
        The penalty, in the units of S; several, for a warm-started path; or how to choose it.
    data : path, URL or array-like, optional
        Observations, as for `sparse_covariance`. S is their ``np.cov``, and is never formed.
        NaN is missing: each pair of variables uses the samples that both have.
    axis : {0, 1}
        Whether the variables of ``data`` are its rows (0) or its columns (1).
    correlation : bool
        Whether S is the correlation matrix of ``data`` instead.
    dim : hashable or sequence of hashable, optional
        The axes that form the columns of ``data`` with more than two. By default, time.
    variable : hashable, optional
        The array to take from a store or ``Dataset`` that holds several.
    candidates : sequence of float, optional
        The penalties to choose among. By default, steps of 3/4 down until the score turns.
    n_samples : int, optional
        The number of samples behind ``covariance``, which "ebic" needs.
    gamma : float
        EBIC's extra price for an edge among many variables. Zero gives BIC.
    n_folds : int
        The number of folds for "cv", which needs ``data``.
    max_exact : int
        A connected component of more variables is approximated, and marked as such.
    rtol : float
        The optimality residual to reach, relative to the variances.
    max_iter : int
        The most sweeps over a component.
    memory : int or str, optional
        The working budget of each worker.
    scratch : path or URL, optional
        Where to keep a copy of ``data`` that does not fit in memory.
    checkpoint : path or URL, optional
        A directory for the job's progress. If the job is cut short, the same call resumes it.
    seed : int
        Chooses the folds, and the order and the sketch of an approximation.
    progress : bool, optional
        Whether to show a bar. By default one appears on a terminal when a pass is slow.

    Returns
    -------
    GraphicalLasso, or GraphicalLassoPath for a sequence of penalties

    Raises
    ------
    ValueError
        If S is not symmetric or not semidefinite, a variance is zero, α is negative, or α is zero
        and S is singular.
    MemoryBudgetError
        If a component of up to ``max_exact`` variables would not fit in ``memory``.

    Notes
    -----
    The components of the graph |S| > α are those of the solution, and are solved separately.
    Finding them from p variables of n samples takes up to p²n operations in float32, and one read
    of the input. Solving one of q variables takes 56 q² bytes.

    Examples
    --------
    >>> names = ["a", "b", "c"]
    >>> chain = pd.DataFrame([[1, 0.7, 0.3], [0.7, 1, 0.5], [0.3, 0.5, 1]], names, names)
    >>> graphical_lasso(chain, alpha=0.2).edges().round(3)
      source target  precision  partial_correlation  approximate
    0      a      b     -0.420                0.406        False
    1      b      c     -0.222                0.229        False
    """
    call = dict(locals()) | {"whether data= is given": data is not None}
    alphas = _check_penalties(alpha, candidates)
    _check_options(gamma, n_folds, max_exact, n_samples)
    check_stopping(rtol, max_iter)
    check_seed(seed)
    check_axis(axis)
    criterion = alpha if isinstance(alpha, str) else None
    about_data = {"axis": axis != 0, "correlation": correlation, "dim": dim is not None}
    _check_source(covariance, data, criterion, n_samples, about_data)
    given = (
        _as_matrix(covariance, variable) if data is None else as_labelled(data, variable=variable)
    )
    layout = None if data is None else matrix_layout(given, dim)
    layout = layout.transposed if layout and axis else layout
    settings = Settings(Stopping(rtol, max_iter), int(max_exact), int(seed))

    with (
        Engine(memory, scratch, progress) as engine,
        resuming(engine, "graphical_lasso", given, call),
        serial_blas(),  # numpy's threads and SciPy's would spin against each other.
    ):
        n_alphas = 0 if criterion else len(alphas or ())
        admit(engine, graphical_lasso_costs, given, layout, n_alphas, settings.max_exact)
        moments: Moments
        if layout is None:
            moments, labels = read_matrix(engine, given)
        else:
            moments, labels = _read_data(engine, given, layout, bool(correlation))
            n_samples = n_samples or len(moments.columns)
        descending = None if alphas is None else sorted(set(alphas), reverse=True)
        selection = None
        if criterion:
            if criterion == "cv" and isinstance(moments, StreamedMoments):
                scores = held_out_scores(moments, settings, n_folds)
            else:
                scores = ebic_scores(moments, settings, n_samples or 0, gamma)
            selection = score_candidates(scores, descending, moments.variances)
            alphas = descending = [float(selection["alpha"].iloc[selection["score"].argmin()])]
        assert descending
        results = {
            fit.alpha: _result(fit, moments, labels, settings, selection).read_from(given.sources)
            for fit in fit_path(moments, descending, settings)
        }
    assert alphas
    worst = max(results.values(), key=lambda result: result.residual)
    if not worst.converged:
        warn_unconverged("The graphical lasso", worst.n_iter, worst.residual, rtol, stacklevel=2)
    if criterion or np.asarray(alpha).ndim == 0:
        return results[alphas[0]]
    return GraphicalLassoPath(np.array(alphas), tuple(results[each] for each in alphas))


def _result(
    fit: Fit, moments: Moments, labels: pd.Index, settings: Settings, selection: pd.DataFrame | None
) -> GraphicalLasso:
    factor = fit.factor.matrix(len(labels))
    rough = approximation_residual(moments, fit, settings) if factor.nnz else None
    return GraphicalLasso(
        alpha=fit.alpha,
        labels=labels,
        exact_part=fit.exact.matrix(len(labels)),
        factor=factor,
        seed=settings.seed,
        residual=fit.exact.residual,
        converged=bool(fit.exact.residual <= settings.stopping.rtol),
        is_approximate=bool(factor.nnz),
        approximation_residual=rough,
        n_iter=fit.exact.n_iter,
        n_passes=moments.engine.n_passes,
        selection=selection,
    )


def _read_data(
    engine: Engine, data: Labelled, layout: Layout, correlation: bool
) -> tuple[StreamedMoments, pd.Index]:
    labels = data.labels(layout.row_axes)
    moments = StreamedMoments.of_samples(engine, read_bands(engine, data, layout), correlation)
    remedy = "They are constant, or have too few observations. Drop them, or check axis=."
    check_variances(moments.variances, labels, remedy)
    return moments, labels


def _as_matrix(covariance: Any, variable: Hashable | None) -> Labelled:
    if not isinstance(covariance, SparseCovariance):
        return as_labelled(covariance, variable=variable)
    dropped = covariance.n_edges < math.comb(len(covariance.labels), 2)
    if (dropped and (covariance.threshold or covariance.top_k)) or (
        covariance.soft and covariance.threshold
    ):
        raise ValueError(
            "This sparse_covariance has lost or shrunk entries, and the graphical lasso depends on "
            "all of those within a component, however small. Pass the observations as data=, "
            "which never forms the dense matrix either."
        )
    labels = covariance.labels
    return replace(
        as_labelled(covariance.matrix), indexes=(labels, labels), sources=covariance._inputs
    )


def _check_penalties(alpha: Any, candidates: Any) -> list[float] | None:
    """The penalties to fit or to choose among, if they are given."""
    name, given = "alpha", alpha
    if isinstance(alpha, str) and alpha in ("ebic", "cv"):
        if candidates is None:
            return None
        name, given = "candidates", candidates
    elif candidates is not None:
        raise ValueError(
            "candidates= are for alpha='ebic' or 'cv'. For a path, pass them as alpha."
        )
    values = np.atleast_1d(given)
    numeric = values.dtype.kind in "iuf" and values.ndim == 1 and len(values)
    if not (numeric and np.isfinite(values).all() and (values >= 0).all()):
        raise ValueError(
            f"{name}={given!r} must be a finite number, zero or more, or a sequence of them. To "
            "have the penalty chosen, pass alpha='ebic' or alpha='cv'."
        )
    return values.astype(float).tolist()


def _check_options(gamma: Any, n_folds: Any, max_exact: Any, n_samples: Any) -> None:
    if not (isinstance(gamma, Real) and 0 <= float(gamma) < math.inf):
        raise ValueError(f"gamma={gamma!r} must be a finite number, zero or more, such as 0.5.")
    counts = {"n_folds": n_folds, "max_exact": max_exact}
    for name, value in (counts | ({} if n_samples is None else {"n_samples": n_samples})).items():
        if not (is_count(value) and value >= 2):
            raise ValueError(f"{name}={value!r} must be a whole number, 2 or more.")


def _check_source(
    covariance: Any, data: Any, criterion: str | None, n_samples: Any, about_data: dict[str, bool]
) -> None:
    if (covariance is None) == (data is None):
        raise ValueError("Pass either a covariance matrix, or the observations as data=.")
    if data is not None:
        return
    for name, is_given in about_data.items():
        if is_given:
            raise ValueError(
                f"{name}= describes observations. Pass them as data=, or leave it out."
            )
    if criterion == "cv":
        raise ValueError("alpha='cv' holds samples out, so pass them as data=, or use 'ebic'.")
    if criterion == "ebic" and n_samples is None:
        raise ValueError("alpha='ebic' needs n_samples=, the number behind the covariance.")

"""`fit_array_normal`."""

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from big_trcm.data.inputs import as_labelled
from big_trcm.data.resuming import resuming
from big_trcm.engine.costs import admit
from big_trcm.engine.passes import Engine
from big_trcm.linalg.checking import check_seed, is_count, is_positive
from big_trcm.linalg.operators import Identity
from big_trcm.linalg.stopping import ConvergenceWarning, check_stopping, warn_unconverged
from big_trcm.models.array_normal.costs import array_normal_costs
from big_trcm.models.array_normal.existence import CURE, Maximum, Watched, checked_maximum
from big_trcm.models.array_normal.means import mean_model
from big_trcm.models.array_normal.model import ArrayNormal
from big_trcm.models.array_normal.preparing import Prepared, prepare
from big_trcm.models.array_normal.reporting import Reporter
from big_trcm.models.array_normal.request import Request
from big_trcm.models.likelihood.contrasts import Contrasts
from big_trcm.models.likelihood.flipflop import Parameters, flipflop
from big_trcm.models.likelihood.posterior import SETTLED, check_chain, sample_posterior
from big_trcm.models.likelihood.structures import Structure
from big_trcm.models.likelihood.wishart import Prior
from big_trcm.storage.locations import Location

T = TypeVar("T")
ByAxis: TypeAlias = T | Sequence[T] | Mapping[Any, T]

# A weak prior overfits an axis that has fewer samples than this for each of its lines.
_SAMPLES_FOR_WEAK_PRIOR = 10
_NUMBERS_KEPT = 2**23


def fit_array_normal(
    y: Any,
    structures: ByAxis[str] = "full",
    *,
    replicates: Hashable | None = None,
    mean: str = "auto",
    covariates: Any = None,
    penalty: ByAxis[float | None] = None,
    rank: ByAxis[int | None] = None,
    order: ByAxis[int | None] = None,
    method: str = "likelihood",
    prior: str | tuple[float, float] = "auto",
    n_draws: int = 500,
    burn_in: int = 200,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    rtol: float = 1e-4,
    max_iter: int = 200,
    progress: bool | None = None,
) -> ArrayNormal:
    """Fit a mean, and a covariance for each axis, to an array with or without gaps.

    Parameters
    ----------
    y : array-like, path or URL
        Of two or more axes. NaN marks a gap.
    structures : str, sequence or dict
        "full", "identity", "diagonal", "l2", "l1", "autoregressive" or "factor": one for all axes
        but the replicates, one for each axis, or a dict from the names or numbers of some axes.
    replicates : name or number, optional
        The axis that repeats the array. Its structure is "identity" unless it is given another.
    mean : {"auto", "zero", "constant", "additive", "cell", "regression"}
        "additive" has an effect for each position on each axis but the replicates. "auto" is
        "regression" with covariates, else "cell" with replicates, and else "constant".
    covariates : DataFrame or array, optional
        A row for each replicate, joined by label. Each cell gets an intercept and its own slopes.
    penalty : float, sequence or dict, optional
        The weight of "l1" and "l2", for data scaled to unit residual variance. By default 1.
    rank, order : int, sequence or dict, optional
        Of "factor" and of "autoregressive". By default they are chosen from the data.
    method : {"likelihood", "gibbs"}
        The maximum of the likelihood less any penalties, or the posterior mean.
    prior : "auto", "learned" or (strength, variance)
        For "gibbs": inverse-Wishart laws about independent cells with this multiple of the
        residual variance, with ``size + 1 + strength`` degrees of freedom. Hoff's is ``(1, 1)``.
        "auto" is that if every axis has ten samples for each line, and else "learned".
    n_draws, burn_in : int
        For "gibbs": the sweeps to average, and those to drop before them.
    rtol, max_iter
        For "likelihood": stop when a sweep changes the covariances by less than ``rtol``.
    variable, memory, scratch, checkpoint, seed, progress
        As in `impute`.

    Returns
    -------
    ArrayNormal

    Raises
    ------
    ValueError
        If the likelihood has no maximum. A maximum that is not unique gives a warning.

    Examples
    --------
    >>> import numpy as np
    >>> noise = np.random.default_rng(0).normal(size=(500, 4, 3))
    >>> model = fit_array_normal(noise.cumsum(axis=2), replicates=0)
    >>> model.correlation(2).round(1)
         0    1    2
    0  1.0  0.7  0.6
    1  0.7  1.0  0.8
    2  0.6  0.8  1.0
    """
    call = dict(locals())
    check_stopping(rtol, max_iter)
    check_seed(seed)
    _check_method(method, prior, n_draws, burn_in)
    x = as_labelled(y, variable=variable)
    request = Request.checked(
        x, structures, replicates, mean, covariates, penalty=penalty, rank=rank, order=order
    )
    sampling, call["covariates"] = method == "gibbs", request.covariates
    with Engine(memory, scratch, progress) as engine, resuming(engine, "fit_array_normal", x, call):
        if sampling:
            check_chain(x.shape, request.names)
        admit(engine, array_normal_costs, x, request, sampling)
        maximum = Maximum(True, True) if sampling else checked_maximum(request)
        prepared = prepare(engine, x, request, sampling)
        reporter, posterior = Reporter(request, prepared), None
        if sampling:
            chain = sample_posterior(
                engine,
                prepared.problem,
                _structures(request),
                mean_model(request, weighted=True),
                n_draws=n_draws,
                burn_in=burn_in,
                seed=seed,
                n_kept=min(n_draws, _room_for_draws(request, prepared)),
                prior=_prior(prior, request, prepared),
                start=prepared.mean,
            )
            found, posterior = chain.parameters, reporter.posterior(chain, x)
        else:
            found = _maximize(engine, request, prepared, maximum, rtol, max_iter, seed)
    covariances, variance = reporter.covariances(found)
    model = ArrayNormal(
        covariances=covariances,
        variance=variance,
        structures=request.names,
        mean_model=request.mean,
        mean_terms=reporter.mean(found),
        covariates=request.covariates,
        dims=tuple(map(str, x.dims)),
        labels=x.indexes,
        kind=x.kind,
        replicates=request.replicates,
        unique=maximum.unique,
        posterior=posterior,
        converged=posterior.r_hat <= SETTLED if posterior else found.shortfall is None,
        n_iter=found.n_iter,
        n_passes=engine.n_passes,
    )
    _warn(model, found, rtol)
    return model.read_from(x.sources)


def _maximize(
    engine: Engine,
    request: Request,
    prepared: Prepared,
    maximum: Maximum,
    rtol: float,
    max_iter: int,
    seed: int,
) -> Parameters:
    structures = [
        Watched("full", inner=each, dim=request.dims[axis]) if each.name == "full" else each
        for axis, each in zip(request.order, _structures(request), strict=True)
    ]
    return flipflop(
        engine,
        prepared.problem,
        structures,
        mean_model(request, weighted=not maximum.marginal),
        rtol=rtol,
        max_iter=max_iter,
        seed=seed,
        start=Parameters(prepared.mean, tuple(map(Identity, prepared.problem.shape))),
    )


def _structures(request: Request) -> list[Structure]:
    """In the request's ``order``."""
    structures, axis = list(request.structures), request.replicates
    if request.design and axis is not None and request.names[axis] == "full":
        structures[axis] = Contrasts("full", basis=request.design.contrasts())
    if set(request.names) == {"identity"}:
        structures[request.order[0]] = Structure("spherical")
    return [structures[axis] for axis in request.order]


def _prior(prior: str | tuple[float, float], request: Request, prepared: Prepared) -> Prior:
    if not isinstance(prior, str):
        n_factors = sum(name != "identity" for name in request.names)
        return Prior(prior[0], prior[1] ** (1 / max(n_factors, 1)))
    n_observed = prepared.problem.n_cells - prepared.problem.n_gaps
    scarce = n_observed < _SAMPLES_FOR_WEAK_PRIOR * max(_entries_by_axis(request))
    return Prior(learned=prior == "learned" or scarce)


def _entries_by_axis(request: Request) -> list[int]:
    axes = zip(request.shape, request.names, strict=True)
    return [{"full": size**2, "identity": 1}.get(name, size) for size, name in axes]


def _room_for_draws(request: Request, prepared: Prepared) -> int:
    numbers = sum(_entries_by_axis(request)) + sum(request.shape) + prepared.problem.n_gaps
    return max(1, _NUMBERS_KEPT // (numbers + sum(term.size for term in prepared.mean)))


def _check_method(method: str, prior: Any, n_draws: int, burn_in: int) -> None:
    if method not in ("likelihood", "gibbs"):
        raise ValueError(f"method={method!r} must be 'likelihood' or 'gibbs'.")
    pair = isinstance(prior, tuple | list) and len(prior) == 2 and all(map(is_positive, prior))
    if not (pair or (isinstance(prior, str) and prior in ("auto", "learned"))):
        raise ValueError(
            f"prior={prior!r} must be 'auto', 'learned', or two positive numbers: the strength and "
            "the variance."
        )
    if not (is_count(n_draws) and n_draws >= 4 and (burn_in == 0 or is_count(burn_in))):
        raise ValueError(
            f"n_draws={n_draws!r} and burn_in={burn_in!r} must be whole numbers, at least 4 and 0."
        )


def _warn(model: ArrayNormal, found: Parameters, rtol: float) -> None:
    if found.shortfall is not None:
        warn_unconverged("The fit", found.n_iter, found.shortfall, rtol, 3)
    if model.posterior and not model.converged:
        warnings.warn(
            f"The chain has not settled: R̂ is {model.posterior.r_hat:.2f}, above {SETTLED}. Raise "
            "n_draws and burn_in.",
            ConvergenceWarning,
            stacklevel=3,
        )
    if not model.unique:
        warnings.warn(
            f"The maximum of the likelihood is not unique for data of shape {model.shape}: very "
            f"different covariances fit it equally well. {CURE}.",
            stacklevel=3,
        )

"""Hoff's Gibbs sampler for the mean, the factors and the gaps, for any number of axes.

Each factor has an inverse-Wishart prior, and the mean a flat one. The chain runs in memory.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from big_trcm.conditioning.gibbs import gibbs_sweep
from big_trcm.engine.handles import load
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.kronecker import whiten_others
from big_trcm.linalg.maps import apply_all
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity, times
from big_trcm.linalg.roots import coloring
from big_trcm.models.likelihood.contrasts import Contrasts
from big_trcm.models.likelihood.expectation import gathered
from big_trcm.models.likelihood.flipflop import Parameters
from big_trcm.models.likelihood.means import MeanModel, Terms
from big_trcm.models.likelihood.problem import Problem
from big_trcm.models.likelihood.structures import LONGEST_DENSE, Structure
from big_trcm.models.likelihood.wishart import Prior, draw_factor

#: The structures that have a conjugate prior.
CONJUGATE = ("full", "diagonal", "spherical", "identity")
#: A chain whose `Posterior.r_hat` is above this has not settled.
SETTLED = 1.1
MOST_CELLS = 2**22

_CELL_BYTES = 96


@dataclass(frozen=True, eq=False)
class Draw:
    """The covariance is ``variance`` times the product of factors whose variances average 1."""

    mean: Terms
    variance: float
    factors: tuple[Covariance, ...]
    #: The values in the gaps, in C order.
    fills: np.ndarray


@dataclass(frozen=True, eq=False)
class Posterior:
    """Posterior means and a few draws, in the problem's units."""

    #: The first factor that is not an identity carries the variance.
    parameters: Parameters
    #: The flat positions of the gaps, and the posterior mean and standard deviation of each.
    gaps: np.ndarray
    fills: np.ndarray
    std: np.ndarray
    #: Evenly spaced along the chain.
    draws: tuple[Draw, ...]
    #: The worst split R̂, and the least effective sample size, of a few summaries of each draw.
    r_hat: float
    effective_draws: float


@dataclass(eq=False)
class _Chain:
    """Where the sampler stands after ``n_sweeps``, and what it has gathered since the burn-in."""

    completed: np.ndarray
    mean: Terms
    factors: list[Covariance]
    priors: list[Prior]
    rng: np.random.Generator
    n_sweeps: int = 0
    totals: list[np.ndarray] = field(default_factory=list)
    traces: list[np.ndarray] = field(default_factory=list)
    kept: list[Draw] = field(default_factory=list)

    @classmethod
    def first(cls, data: np.ndarray, mean: Terms, prior: Prior, seed: int) -> "_Chain":
        completed = np.ascontiguousarray(np.where(np.isnan(data), _center(mean, data), data))
        factors: list[Covariance] = [*map(Identity, data.shape)]
        return cls(completed, mean, factors, [prior] * data.ndim, np.random.default_rng(seed))

    def gather(self, draw: Draw, *, keep: bool) -> None:
        parts = [np.array(draw.variance), draw.fills, draw.fills**2]
        parts += [*map(entries, draw.factors), *draw.mean]
        self.totals = list(map(np.add, self.totals, parts)) if self.totals else parts
        self.traces.append(_summaries(draw))
        self.kept += [draw] if keep else []


def check_chain(shape: Sequence[int], names: Sequence[str]) -> None:
    """Refuse what `sample_posterior` cannot do, before any data is read."""
    for size, name in zip(shape, names, strict=True):
        if name not in CONJUGATE:
            raise ValueError(
                f"The Gibbs sampler has no prior for the structure {name!r}. Use 'full', "
                "'diagonal' or 'identity'; the prior takes the place of a penalty."
            )
        if name == "full" and size > LONGEST_DENSE:
            raise ValueError(
                f"The Gibbs sampler draws 'full' covariances of up to {LONGEST_DENSE:,} lines, but "
                f"an axis has {size:,}. Make that axis 'diagonal', or use another method."
            )
    if math.prod(shape) > MOST_CELLS:
        raise ValueError(
            f"The Gibbs sampler works in memory, on up to {MOST_CELLS:,} cells, but the data has "
            f"{math.prod(shape):,}. Use another method, or a part of the data."
        )


def sample_posterior(
    engine: Engine,
    problem: Problem,
    structures: Sequence[Structure],
    mean_model: MeanModel,
    *,
    n_draws: int,
    burn_in: int,
    seed: int,
    n_kept: int = 0,
    prior: Prior | None = None,
    start: Terms = (),
) -> Posterior:
    """Average ``n_draws`` sweeps, 4 or more, after ``burn_in``, and keep ``n_kept`` of them.

    Some structure must be other than "identity", and ``mean_model`` must weight by the factors.
    By default the prior is learned. ``start`` is a first guess of the mean.
    """
    check_chain(problem.shape, [each.name for each in structures])
    engine.plan.concurrency(_CELL_BYTES * problem.n_cells, "the Gibbs sampler")
    data = load(gathered(engine, problem).blocks.handles[0]).reshape(problem.shape)
    gaps = np.flatnonzero(np.isnan(data))
    chain = _Chain.first(data, start, prior or Prior(learned=True), seed)
    kept_at = set(n_draws - 1 - np.arange(n_kept) * n_draws // max(n_kept, 1))
    local = engine.on_driver()
    with (
        serial_blas(),
        engine.stages.stage("sampling", (_Chain, Draw, Prior)) as stage,
        engine.progress_bar("sampling", burn_in + n_draws) as bar,
    ):
        chain = stage.restore(chain)
        bar.update(chain.n_sweeps)
        for step in range(chain.n_sweeps - burn_in, n_draws):
            draw = _sweep(local, chain, gaps, structures, mean_model)
            if step >= 0:
                chain.gather(draw, keep=step in kept_at)
            stage.keep(chain, last=step == n_draws - 1)
            bar.update()
    variance, fills, squares, *averages = (total / n_draws for total in chain.totals)
    factors = [*map(_with_entries, chain.factors, averages)]
    first = next(axis for axis, each in enumerate(structures) if each.name != "identity")
    factors[first] = times(factors[first], float(variance))
    mean = tuple(averages[len(factors) :])
    return Posterior(
        Parameters(mean, tuple(factors), n_iter=burn_in + n_draws),
        gaps,
        fills,
        np.sqrt(np.maximum(squares - fills**2, 0) * n_draws / (n_draws - 1)),
        tuple(chain.kept),
        *diagnose(np.array(chain.traces)),
    )


def diagnose(traces: np.ndarray) -> tuple[float, float]:
    """The largest split R̂ and the least effective sample size of the columns."""
    traces = traces[:, traces.std(axis=0) > 1e-12]
    half = len(traces) // 2
    halves = np.array([traces[:half], traces[-half:]])
    within, between = halves.var(axis=1, ddof=1).mean(axis=0), halves.mean(axis=1).var(0, ddof=1)
    r_hat = np.sqrt((half - 1) / half + between / within)
    spectrum = np.abs(np.fft.rfft(traces - traces.mean(axis=0), 2 * len(traces), axis=0)) ** 2
    lagged = np.fft.irfft(spectrum, axis=0)[: 2 * half]
    # Geyer's rule: add up pairs of autocorrelations for as long as they are positive.
    pairs = (lagged[::2] + lagged[1::2]) / lagged[0]
    times_to_forget = 2 * (pairs * np.cumprod(pairs > 0, axis=0)).sum(axis=0) - 1
    return float(r_hat.max()), float(len(traces) / max(times_to_forget.max(), 1))


def _sweep(
    engine: Engine,
    chain: _Chain,
    gaps: np.ndarray,
    structures: Sequence[Structure],
    mean_model: MeanModel,
) -> Draw:
    """Move the chain on by one draw of everything."""
    completed, factors, priors, rng = chain.completed, chain.factors, chain.priors, chain.rng

    def redraw(axes: list[int]) -> None:
        for axis in axes:
            samples = whiten_others(factors, completed - _center(chain.mean, completed), axis)
            factors[axis], priors[axis] = draw_factor(structures[axis], samples, priors[axis], rng)

    free = [axis for axis, each in enumerate(structures) if each.name != "identity"]
    # These are drawn with the mean integrated out, so the mean must come next.
    collapsed = [axis for axis in free if isinstance(structures[axis], Contrasts)]
    redraw(collapsed)
    # Under a flat prior, the mean's posterior is the law of its estimate from noisier data.
    noise = apply_all(rng.standard_normal(completed.shape), [*map(coloring, factors)])
    chain.mean = mean_model.fit(engine, Problem.in_memory(completed + noise).blocks, factors)
    redraw([axis for axis in free if axis not in collapsed])
    if len(gaps):
        center = _center(chain.mean, completed)
        redrawn = gibbs_sweep(completed - center, gaps, factors, rng)
        completed.ravel()[gaps] = redrawn + center.flat[gaps]
    chain.n_sweeps += 1
    levels = [average_variance(factor) for factor in factors]
    normalized = tuple(
        _with_entries(factor, entries(factor) / level)
        for factor, level in zip(factors, levels, strict=True)
    )
    return Draw(chain.mean, math.prod(levels), normalized, completed.take(gaps))


def _center(mean: Terms, like: np.ndarray) -> np.ndarray:
    return np.broadcast_to(functools.reduce(np.add, mean, np.zeros(())), like.shape)


def _summaries(draw: Draw) -> np.ndarray:
    """The overall variance, and for each axis a measure of its weak and strong directions."""
    squares = [np.log(np.square(entries(factor)).sum()) for factor in draw.factors]
    determinants = [factor.log_determinant() for factor in draw.factors]
    return np.array([np.log(draw.variance), *determinants, *squares])


def average_variance(factor: Covariance) -> float:
    values = entries(factor)
    return float(np.mean(values.diagonal() if values.ndim == 2 else values))


def entries(factor: Covariance) -> np.ndarray:
    """The matrix of a dense factor, the variances of a diagonal one, and 1 for an identity."""
    match factor:
        case Dense(values) | Diagonal(values):
            return values
    return np.ones(())


def _with_entries(like: Covariance, values: np.ndarray) -> Covariance:
    return type(like)(values) if isinstance(like, Dense | Diagonal) else like

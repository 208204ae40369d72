"""`plan`: a call is made as far as its estimate, and stopped before its first read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from dask.utils import format_bytes

from big_trcm.data.results import Plottable
from big_trcm.engine.costs import Costs, Planned
from big_trcm.engine.memory import ASSUMED, Assumptions
from big_trcm.linalg.checking import is_count

# Those that call `admit`. Any other would run to its end.
PLANNED = (
    "impute",
    "fit_trcm",
    "svd",
    "tucker",
    "sparse_covariance",
    "row_tests",
    "decorrelate",
    "conditional_mean",
    "fit_array_normal",
    "graphical_lasso",
    "cur",
    "fraa",
    "ifraa",
    "lars_path",
    "dglars_path",
    "ridge_path",
)


@dataclass(frozen=True)
class Plan(Plottable):
    """What a job will cost. Sizes are upper bounds in bytes, beyond what an idle process takes.

    Attributes
    ----------
    job : str
        The name of the function.
    min_passes, max_passes : int
        The range of the result's ``n_passes``. ``max_passes`` is None if nothing limits it.
    driver_bytes : int
        The peak memory of the calling process. On threads that includes the tasks.
    worker_bytes : int
        The peak memory of each worker process; 0 on threads.
    scratch_bytes : int
        The peak size of the scratch directory.
    output_bytes : int
        The size of the result, uncompressed.
    memory, workers, threads : int
        The budget and the threads of each worker, and their number, which is 0 on threads.
    refusal : str or None
        The error that the job would raise before reading: why it cannot fit, and what to do.
    risk : str or None
        For a job that would start, what it would run short of if the data were at its worst.

    Examples
    --------
    >>> import numpy as np
    >>> from big_trcm import impute
    >>> found = plan(impute, np.ones((300, 300)), memory="1MB")
    >>> found.fits, "Raise memory=" in found.refusal
    (False, True)
    """

    job: str
    min_passes: int
    max_passes: int | None
    driver_bytes: int
    worker_bytes: int
    scratch_bytes: int
    output_bytes: int
    memory: int
    workers: int
    threads: int
    refusal: str | None
    risk: str | None

    @property
    def fits(self) -> bool:
        """Whether the job would start."""
        return self.refusal is None

    def __repr__(self) -> str:
        where = _counted(self.threads, "thread")
        if self.workers:
            where = f"{_counted(self.workers, 'worker')} of {where}"
        passes = f"{self.min_passes:,}"
        if self.max_passes != self.min_passes:
            passes += " or more" if self.max_passes is None else f" to {self.max_passes:,}"
        sizes = {"each worker": self.worker_bytes} if self.workers else {}
        sizes |= {"this process": self.driver_bytes, "scratch": self.scratch_bytes}
        lines = {name: format_bytes(size) for name, size in sizes.items()}
        lines = {"passes": passes, **lines, "output": format_bytes(self.output_bytes)}
        if self.refusal or self.risk:
            lines["at worst" if self.fits else "refused"] = self.refusal or self.risk or ""
        head = f"Plan for {self.job} on {where}, memory={format_bytes(self.memory)}: "
        head += "fits" if self.fits else "does not fit"
        return "\n".join([head, *(f"  {name:<13}{text}" for name, text in lines.items())])


def plan(
    function: Callable[..., Any],
    /,
    *args: Any,
    workers: int | None = None,
    threads: int | None = None,
    missing: float | None = None,
    edges: int | None = None,
    **options: Any,
) -> Plan:
    """Work out the passes, memory and scratch space of a call, without reading any of its data.

    Parameters
    ----------
    function : callable
        A job of this package, such as `impute` or `svd`.
    *args, **options
        The arguments of the call, which are checked as the call would check them. Only the shape,
        type and chunks of the data count, so a lazy placeholder will do.
    workers : int, optional
        Plan for a cluster of this many workers, whose budget is ``memory``, in place of the active
        client or this process's threads.
    threads : int, optional
        The threads of each worker; with ``workers``, 1 by default.
    missing : float, optional
        The share of the cells that are missing, if it is known. By default the plan holds for any.
    edges : int, optional
        For `sparse_covariance` and `graphical_lasso`, the most edges to expect. By default the
        plan holds for any number.

    Returns
    -------
    Plan

    Raises
    ------
    NotImplementedError
        If the function, or the method asked of it, has no estimate.

    Examples
    --------
    >>> import dask.array as da
    >>> from big_trcm import svd
    >>> x = da.empty((250_000_000, 1000), dtype="f4", chunks=(20_000, 1000))  # 1 TB
    >>> found = plan(svd, x, rank=20, memory="2GB", workers=100, threads=2, missing=0)
    >>> found.worker_bytes < 2e9, found.min_passes
    (True, 2)
    """
    name = _checked_name(function)
    _check_assumptions(workers, threads, missing, edges, options.get("memory"))
    if keeps_state := options.get("checkpoint") is not None:
        options["checkpoint"] = None  # Opening one writes to it, and may read the data.
    token = ASSUMED.set(Assumptions(workers, threads, missing, edges))
    try:
        function(*args, **options)
    except Planned as planned:
        found = _plan_of(name, planned.best, planned.worst)
        return replace(found, max_passes=None) if keeps_state else found
    finally:
        ASSUMED.reset(token)
    raise AssertionError(f"{name} ran without an estimate.")


def _plan_of(name: str, best: Costs, worst: Costs) -> Plan:
    if worst.unbounded:
        raise NotImplementedError(
            f"This call of {name} cannot be planned, as {worst.unbounded}. Each of its passes "
            "still refuses a task that exceeds memory=."
        )
    sizes = ("driver_bytes", "worker_bytes", "scratch_bytes", "output_bytes")
    return Plan(
        job=name,
        min_passes=int(best.passes),
        max_passes=None if math.isinf(worst.passes) else int(max(worst.passes, best.passes)),
        **{size: int(max(getattr(best, size), getattr(worst, size))) for size in sizes},
        memory=best.plan.budget,
        workers=best.plan.workers if best.plan.on_cluster else 0,
        threads=best.plan.threads,
        refusal=str(best.refusal) if best.refusal else None,
        risk=str(worst.refusal) if worst.refusal and not best.refusal else None,
    )


def _checked_name(function: Any) -> str:
    if not callable(function):
        raise TypeError(
            f"The first argument is a {type(function).__name__}, but must be the function to plan, "
            "followed by its arguments: `plan(svd, x, rank=20)`."
        )
    name = getattr(function, "__name__", type(function).__name__)
    ours = getattr(function, "__module__", "").startswith("big_trcm.")
    if not (ours and getattr(function, "__qualname__", None) in PLANNED):
        raise NotImplementedError(
            f"{name} cannot be planned. These functions can: {', '.join(sorted(PLANNED))}."
        )
    return name


def _check_assumptions(workers: Any, threads: Any, missing: Any, edges: Any, memory: Any) -> None:
    for name, count in ("workers", workers), ("threads", threads):
        if count is not None and not is_count(count):
            raise ValueError(f"{name}={count!r} must be a whole number, 1 or more.")
    for name, value, most, needed in (
        ("missing", missing, 1, "a share of the cells, from 0 to 1"),
        ("edges", edges, math.inf, "a number, 0 or more"),
    ):
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= most):
            raise ValueError(f"{name}={value!r} must be {needed}.")
    if workers and memory is None:
        raise ValueError(
            f"workers={workers} describes a cluster that cannot be asked for its memory. Pass "
            "memory= too: the budget of each worker, about 40% of its limit."
        )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

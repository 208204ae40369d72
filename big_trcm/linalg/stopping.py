"""The options that stop an iteration, and what is said when it stops short."""

import math
import warnings
from numbers import Real

from big_trcm.linalg.checking import is_count


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it reached ``rtol``.

    Examples
    --------
    >>> from big_trcm import fraa
    >>> with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
    ...     done = fraa([[1, 2, 3], [2, math.nan, 5], [3, 7, 9]], rank=1, max_iter=1)
    >>> done.converged
    False
    """


def check_stopping(rtol: float, max_iter: int) -> None:
    if not (isinstance(rtol, Real) and 0 < rtol < 1):
        raise ValueError(f"rtol={rtol!r} must be a number between 0 and 1, such as 1e-6.")
    if not is_count(max_iter):
        raise ValueError(f"max_iter={max_iter!r} must be a whole number, at least 1.")


def warn_unconverged(job: str, n_iter: int, reached: float, rtol: float, stacklevel: int) -> None:
    """``reached`` is infinite if the job had more steps to take, whatever its error."""
    short = f"at a relative error of {reached:.2g}, short of rtol={rtol:g}. Raise max_iter or rtol"
    warnings.warn(
        f"{job} stopped after {n_iter} iterations "
        f"{'with more to do. Raise max_iter' if reached == math.inf else short}.",
        ConvergenceWarning,
        stacklevel=stacklevel + 1,
    )

"""Checking a test's error rate on the user's own data, with labels that mean nothing."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.data.results import Result
from big_trcm.engine.costs import admit
from big_trcm.engine.layout import row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.inference.costs import row_tests_costs
from big_trcm.inference.design import Design, column_coordinates, read_design
from big_trcm.inference.fdr import RULES, q_values
from big_trcm.inference.permutation import relabelled
from big_trcm.inference.row_tests import (
    PENALTY,
    check_choice,
    check_count,
    observed_data,
    run_tests,
)
from big_trcm.inference.testing import Sample
from big_trcm.inference.timing import Timing, read_timing


@dataclass(frozen=True, eq=False)
class NullCheck(Result):
    """How a test behaved where every discovery is false.

    Attributes
    ----------
    level : float
        The nominal false discovery rate.
    error_rate, std_error : float
        The share of relabellings with any discovery, which is the realised rate, and its error.
    rejection_rate : float
        The share of all p-values at or below ``level``.
    n_discoveries : numpy.ndarray
        One count for each relabelling.
    n_passes : int

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(200, 12))
    >>> null_check(x, [0, 1] * 6, method="t", n_relabellings=10).n_discoveries.shape
    (10,)
    """

    level: float
    error_rate: float
    std_error: float
    rejection_rate: float
    n_discoveries: np.ndarray
    n_passes: int

    def __repr__(self) -> str:
        return self._summary(
            f"error_rate={self.error_rate:.2g} ± {self.std_error:.2g} at level={self.level:g}",
            f"{len(self.n_discoveries):,} relabellings",
        )


def null_check(
    x: Any,
    groups: Any = None,
    *,
    design: Any = None,
    samples: Any = None,
    contrast: Any = None,
    method: str = "gls",
    null: str = "empirical",
    fdr: str = "bh",
    runs: Any = None,
    level: float = 0.1,
    n_relabellings: int = 50,
    penalty: float = PENALTY,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> NullCheck:
    """Refit `row_tests` on made-up contrasts, and report how often it finds anything at ``level``.

    Each contrast is the real one with its samples permuted, its signs flipped for a one-sample
    test, or shifted and stretched in time for a series. The real design stays in the model, so true
    effects are not counted. The other arguments are those of `row_tests`.

    Returns
    -------
    NullCheck

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(200, 12))
    >>> null_check(x, [0, 1] * 6, n_relabellings=10).error_rate <= 0.3
    True
    """
    check_choice("method", method, ("gls", "t", "sphered"))
    check_choice("null", null, ("empirical", "theoretical"))
    check_choice("fdr", fdr, RULES)
    check_count("n_relabellings", n_relabellings, 2)
    check_count("seed", seed, 0)
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ValueError(f"level={level!r} must be a number between 0 and 1, such as 0.1.")
    data = observed_data(x, variable)
    layout = matrix_layout(data, dim)
    plan = read_design(data, layout, groups, design, samples, contrast)
    timing = read_timing(runs, data.labels(layout.column_axes), column_coordinates(data, layout))
    rng, counts, rates = np.random.default_rng(seed), [], []
    with Engine(memory, scratch, progress) as engine:
        admit(engine, row_tests_costs, data, layout, method, timing is not None, False)
        blocks = row_blocks(engine, data.values, layout, data.dtype)
        sample = Sample.of(engine, blocks, seed, small=method != "gls" or timing is not None)
        for _ in range(n_relabellings):
            fake = _made_up(plan, timing, rng)
            tests, _ = run_tests(engine, blocks, sample, fake, timing, method, null, penalty, seed)
            p = tests.p_value
            counts.append(np.count_nonzero(q_values(p, fdr) <= level))
            rates.append(np.count_nonzero(p <= level) / max(len(p), 1))
    found = np.array(counts)
    rate, error = np.mean(found > 0), np.std(found > 0, ddof=1) / np.sqrt(n_relabellings)
    numbers = map(float, (level, rate, error, np.mean(rates)))
    return NullCheck(*numbers, found, engine.n_passes).read_from(data.sources)


def _made_up(design: Design, timing: Timing | None, rng: np.random.Generator) -> Design:
    for _ in range(100):
        if timing is None:
            tested = relabelled(design.direction, design, rng)
        else:
            tested = _retimed(design.direction, timing, rng)
        if np.linalg.norm(design.residuals(tested)) > 0.1:
            return Design.of(design.basis, tested, "a relabelling")
    raise ValueError("Every relabelling repeats the design. The check needs more samples.")


def _retimed(direction: np.ndarray, timing: Timing, rng: np.random.Generator) -> np.ndarray:
    """Shifted and stretched alike in all runs. Mere shifts of regular blocks would all be the
    same one or two contrasts."""
    retimed, shift, speed = np.empty(len(direction)), rng.random(), 1.5 ** rng.uniform(-1, 1)
    for at in timing.members:
        moments = timing.moments[at]
        length = np.ptp(moments) + 1
        wanted = speed * moments + shift * length
        retimed[at] = np.interp(wanted, moments, direction[at], period=length)
    return retimed

"""Testing every row of a matrix whose rows and columns are correlated."""

import os
from collections.abc import Hashable
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.data.matrix import Dim, matrix_layout
from big_trcm.data.results import Filled
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.costs import admit
from big_trcm.engine.layout import row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.inference.costs import row_tests_costs
from big_trcm.inference.design import Design, column_coordinates, read_design
from big_trcm.inference.estimator import REASONS, Estimator
from big_trcm.inference.fdr import RULES, q_values
from big_trcm.inference.permutation import permutation_q_values
from big_trcm.inference.sphered import centrally_matched, sphered_blocks
from big_trcm.inference.table import RowTests
from big_trcm.inference.testing import Sample, Tests, gls_tests, ordinary_tests
from big_trcm.inference.timing import Timing, read_timing

PENALTY = 0.15


def row_tests(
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
    n_permutations: int = 200,
    penalty: float = PENALTY,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Test one contrast in every row, allowing for correlation between columns and between rows.

    Parameters
    ----------
    x : path, URL or array-like
        Features in rows and samples in columns. NaN is missing. Leave the gaps in: cells that
        were filled beforehand would count as observations.
    groups : array-like, Series, mapping or str, optional
        Each column's group, or the name of a coordinate or of a column of ``samples``. With two
        groups the effect is the second in sorted order less the first. With neither ``groups``
        nor ``design``, each row's mean is tested against zero.
    design : array-like, DataFrame or str, optional
        A matrix with a row for each column of ``x``, or a formula such as ``"~ dose + C(site)"``.
    samples : DataFrame, optional
        The table that a formula reads; by default the coordinates along the columns. Whatever
        has an index is joined to the columns by label.
    contrast : str, mapping or array-like, optional
        A group or a column of the design, a sum such as ``"face - house"``, or weights. Not
        needed where there is only one thing to test.
    method : {"gls", "t", "sphered"}
        Generalized least squares with moderated variances; the ordinary t test; or the t test on
        the data that `decorrelate` gives, with central matching.
    null : {"empirical", "theoretical"}
        Whether to learn the null from the rows. "theoretical" trusts that samples are independent.
        A time series takes its null from its own spectrum, whichever is asked.
    fdr : {"bh", "by", "storey", "permutation"}
        How q-values are found: see `q_values`. "permutation" relabels the samples, as SAM does.
    runs : bool or array-like, optional
        Each column's run if the columns are a time series, or True for a single run. By default
        the runs that `read_nifti` recorded; False ignores them.
    n_permutations : int
        The number of relabellings for ``fdr="permutation"``.
    penalty : float
        The graphical lasso's penalty for ``method="sphered"``.
    dim : hashable or sequence of hashable, optional
        The axes that form the columns. By default the second of two, or else time.
    variable : hashable, optional
        The variable to take from a store or ``Dataset`` that holds several.
    memory, scratch, progress : optional
        Each worker's budget, a directory for what exceeds it, and whether to show a bar.
    seed : int
        Chooses the rows that the model learns from, if there are many, and the relabellings.

    Returns
    -------
    pandas.DataFrame
        ``effect``, ``std_error``, ``statistic``, ``p_value``, ``q_value``, ``df`` and ``flag`` for
        each row. A row that cannot be tested has NaN, and the reason as its ``flag``. ``attrs``
        records what was done, and ``plot()`` shows the null histogram and the FDR curve.

    Notes
    -----
    The data is read twice; once more for permutations, and if most of many rows are constant.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(500, 20))
    >>> x[:3, 10:] += 4
    >>> table = row_tests(x, ["control"] * 10 + ["treated"] * 10)
    >>> table.index[table.q_value < 0.01].tolist()
    [0, 1, 2]
    """
    check_choice("method", method, ("gls", "t", "sphered"))
    check_choice("null", null, ("empirical", "theoretical"))
    check_choice("fdr", fdr, (*RULES, "permutation"))
    check_count("n_permutations", n_permutations, 1)
    check_count("seed", seed, 0)
    data = observed_data(x, variable)
    layout = matrix_layout(data, dim)
    plan = read_design(data, layout, groups, design, samples, contrast)
    timing = read_timing(runs, data.labels(layout.column_axes), column_coordinates(data, layout))
    if fdr == "permutation" and timing is not None:
        raise ValueError("Time points cannot be permuted, as they are correlated. Use fdr='bh'.")

    with Engine(memory, scratch, progress) as engine:
        admit(
            engine, row_tests_costs, data, layout, method, timing is not None, fdr == "permutation"
        )
        blocks = row_blocks(engine, data.values, layout, data.dtype)
        sample = Sample.of(engine, blocks, seed, small=method != "gls" or timing is not None)
        tests, blocks = run_tests(engine, blocks, sample, plan, timing, method, null, penalty, seed)
        p = tests.p_value
        if fdr == "permutation":
            q = permutation_q_values(engine, blocks, tests, n_permutations, seed)
        else:
            q = q_values(p, fdr)
    table = _table(tests, p, q, data.labels(layout.row_axes))
    table.attrs = {"method": method, "contrast": plan.name, "fdr": fdr, **tests.notes}
    table.attrs |= {"n_tests": len(p), "n_passes": engine.n_passes}
    return table


def observed_data(x: Any, variable: Hashable | None) -> Labelled:
    if isinstance(x, Filled):
        raise TypeError(
            f"The filled cells of this {type(x).__name__} would count as observations, "
            "and make the p-values too small. Pass the data with its gaps: each row "
            "is tested on the cells that it has."
        )
    return as_labelled(x, variable=variable)


def run_tests(
    engine: Engine,
    blocks: RowBlocks,
    sample: Sample,
    design: Design,
    timing: Timing | None,
    method: str,
    null: str,
    penalty: float,
    seed: int,
) -> tuple[Tests, RowBlocks]:
    """The tests, and the blocks that they were made on."""
    if method == "gls":
        return gls_tests(engine, blocks, sample, design, timing, null == "empirical", seed), blocks
    if method == "sphered":
        ordinary = Estimator.ordinary(design, sample.unit)
        blocks = sphered_blocks(engine, blocks, ordinary, penalty, seed)
    tests = ordinary_tests(engine, blocks, design, sample.unit)
    return centrally_matched(tests) if (method, null) == ("sphered", "empirical") else tests, blocks


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}.")


def check_count(name: str, value: Any, least: int) -> None:
    if not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name}={value!r} must be a whole number, {least} or more.")


def _table(tests: Tests, p: np.ndarray, q: np.ndarray, labels: pd.Index) -> pd.DataFrame:
    names = ["effect", "std_error", "statistic", "p_value", "q_value", "df"]
    values = np.full((len(names), len(labels)), np.nan)
    found = tests.effect, tests.std_error, tests.statistic, p, q, tests.df
    for column, tested in zip(values, found, strict=True):
        column[tests.reason == 0] = tested
    table = RowTests(values.T, labels, names, copy=False)
    table["flag"] = pd.Categorical.from_codes(tests.reason, REASONS)
    return table

"""The passes of a test: sample the rows, learn from them, summarize every row, fit the null."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtr

from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.passes import Engine
from big_trcm.inference.design import Design
from big_trcm.inference.estimator import SUMMARY, Estimator, summarize
from big_trcm.inference.learning import Learned, learn_columns
from big_trcm.inference.null import fit_null, reshaped_variances
from big_trcm.inference.series import learn_series
from big_trcm.inference.timing import Timing
from big_trcm.inference.variances import VariancePrior
from big_trcm.linalg.noise import normal_at

FEWEST_ROWS = 50
_NOTABLE_SCALE = 1.3
SAMPLING_COPIES, TESTING_BYTES = 4, 48
# The sample's size depends on the data's shape alone, so that `memory` changes no result.
_SAMPLE_ROWS, _SAMPLE_CELLS, _SERIES_CELLS = 20_000, 2**22, 2**19
# Blocks offer this many samples' worth of rows in all, as some rows will not vary.
_OFFERED = 3


@dataclass(frozen=True, eq=False)
class Tests:
    """The rows with a ``reason`` of zero were tested; the other vectors hold only those."""

    model: Estimator
    reason: np.ndarray
    effect: np.ndarray
    std_error: np.ndarray
    df: np.ndarray
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def statistic(self) -> np.ndarray:
        return self.effect / self.std_error

    @property
    def p_value(self) -> np.ndarray:
        return 2 * stdtr(self.df, -np.abs(self.statistic))


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows to learn from, their numbers, and a power of two near the size of their cells."""

    rows: np.ndarray
    values: np.ndarray
    unit: float

    @classmethod
    def of(cls, engine: Engine, blocks: RowBlocks, seed: int, *, small: bool = False) -> "Sample":
        """A random choice among the rows that vary, so that a mask does not use it up."""
        count = sample_size(blocks.shape, small)
        drawn = _drawn(engine, blocks, count, blocks.shape[0], seed)
        if len(drawn.rows) < min(count, drawn.n_varying):
            drawn = _drawn(engine, blocks, count, drawn.n_varying, seed)
        order, values = np.argsort(drawn.rows), drawn.values
        sizes = np.fmax.reduce(np.abs(values), axis=1)
        sizes = sizes[np.isfinite(sizes)]
        unit = 2.0 ** int(np.frexp(np.median(sizes))[1] - 1) if len(sizes) else 1.0
        return cls(drawn.rows[order], values[order], unit)


def sample_size(shape: tuple[int, int], small: bool) -> int:
    cells = _SERIES_CELLS if small else _SAMPLE_CELLS
    return min(_SAMPLE_ROWS, max(cells // shape[1], 2 * FEWEST_ROWS), shape[0])


@dataclass(frozen=True, eq=False)
class _Drawn:
    """Of ``n_varying`` rows, up to ``count`` with the lowest random keys."""

    rows: np.ndarray
    values: np.ndarray
    keys: np.ndarray
    count: int
    n_varying: int


def _drawn(engine: Engine, blocks: RowBlocks, count: int, n_varying: int, seed: int) -> _Drawn:
    """A row is sent on only if its key is low enough to stand a chance among ``n_varying``."""
    bound = ndtri(min(_OFFERED * count / n_varying, 1))
    tasks = [(*task, count, bound, seed) for task in zip(blocks.handles, blocks.rows, strict=True)]
    cells = blocks.block_cells + count * blocks.shape[1]
    peak_bytes = SAMPLING_COPIES * blocks.dtype.itemsize * cells
    return engine.reduce(_draw, tasks, _merge, label="sampling rows", peak_bytes=peak_bytes)


def _draw(block: np.ndarray, rows: np.ndarray, count: int, bound: float, seed: int) -> _Drawn:
    with np.errstate(invalid="ignore"):
        varies = block.min(axis=1) < block.max(axis=1)
        gappy = block[~varies] * 1  # Arithmetic quiets a signalling NaN.
        varies[~varies] = np.fmin.reduce(gappy, axis=1) < np.fmax.reduce(gappy, axis=1)
        keys = normal_at(rows, seed)
        at = np.flatnonzero(varies & (keys < bound))
        at = at[np.argsort(keys[at])[:count]]
        return _Drawn(rows[at], block[at] * 1, keys[at], count, int(varies.sum()))


def _merge(first: _Drawn, second: _Drawn) -> _Drawn:
    rows, keys = np.r_[first.rows, second.rows], np.r_[first.keys, second.keys]
    values, at = np.vstack([first.values, second.values]), np.argsort(keys)[: first.count]
    return _Drawn(rows[at], values[at], keys[at], first.count, first.n_varying + second.n_varying)


def summaries(engine: Engine, blocks: RowBlocks, model: Estimator) -> np.ndarray:
    found = np.empty(blocks.shape[0], SUMMARY)
    cell_bytes = TESTING_BYTES + 3 * model.maps.nbytes // blocks.block_cells
    for rows, part in blocks.map(engine, summarize, model, label="testing", cell_bytes=cell_bytes):
        found[rows] = part
    return found


def ordinary_tests(engine: Engine, blocks: RowBlocks, design: Design, unit: float) -> Tests:
    model = Estimator.ordinary(design, unit)
    found = summaries(engine, blocks, model)
    reason, found = found["reason"].copy(), found[found["reason"] == 0]
    errors, size = np.sqrt(found["variance"] * found["inflation"]), design.size * unit
    notes = {"null": "theoretical", "null_scale": 1.0}
    return Tests(model, reason, size * found["contrast"], size * errors, found["df"], notes)


def gls_tests(
    engine: Engine,
    blocks: RowBlocks,
    sample: Sample,
    design: Design,
    timing: Timing | None,
    empirical: bool,
    seed: int,
) -> Tests:
    ordinary = Estimator.ordinary(design, sample.unit)
    usable = summarize(sample.values, ordinary)["reason"] == 0
    values, notes = sample.values[usable], dict[str, Any]()
    # A series' own spectrum sets its null. Widening that would swallow a widespread response.
    empirical = empirical and timing is None
    if empirical and len(values) < FEWEST_ROWS:
        empirical = False
        notes["note"] = (
            f"{len(values)} testable rows are too few to learn a null, which takes {FEWEST_ROWS}, "
            "so the theoretical null was used."
        )
    if timing is not None and len(values):
        learned = learn_series(values, ordinary, timing)
    else:
        learned = learn_columns(values, ordinary, seed) if empirical else Learned(ordinary)
    model = learned.model
    found = summaries(engine, blocks, model)
    found["contrast"][sample.rows[usable]] += learned.shifts
    found["variance"][sample.rows[usable]] *= learned.factors
    found["variance"] *= learned.to_contrast
    reason, found = found["reason"].copy(), found[found["reason"] == 0]

    df = np.maximum(found["df"] * learned.efficiency, 1)
    # A time series has pooled its variances already.
    prior = VariancePrior.of(found["variance"], df) if timing is None else VariancePrior()
    moderated, df = prior.moderate(found["variance"], df), df + prior.df
    df = df / (1 + learned.tail * df)
    variances = theory = moderated * found["inflation"]
    if empirical:
        variances, doubt = _null_variances(found, moderated, float(np.median(df)), learned)
        df = df / (1 + 2 * doubt * df)
    scale = float(np.sqrt(np.median(variances / theory))) if empirical else 1.0
    if scale > _NOTABLE_SCALE:
        notes["note"] = (
            f"The statistics are {scale:.2f} times as wide as theory says, and rows were tested "
            "against that. Batches that line up with the contrast do this, and so do effects in a "
            "third of the rows or more. If the samples are independent, pass null='theoretical'."
        )
    notes |= {"null": "empirical" if empirical else "theoretical", "null_scale": scale}
    notes |= {"prior_df": float(prior.df), "time_series": timing is not None}
    size = model.design.size * sample.unit
    return Tests(model, reason, size * found["contrast"], size * np.sqrt(variances), df, notes)


def _null_variances(
    found: np.ndarray, moderated: np.ndarray, df: float, learned: Learned
) -> tuple[np.ndarray, float]:
    """The contrasts' null variances, and the posterior variance of their common log scale."""
    contrasts, base = found["contrast"], moderated * found["inflation"]
    belief, comparison = learned.belief, learned.model.design.is_comparison
    if belief.trusted and not comparison:
        return base, 0.0  # Noise that is common to all samples cannot be told from a mean.
    null = fit_null(contrasts / np.sqrt(base), df, belief)
    if null.scale > 1.2 and comparison:
        others = np.column_stack([moderated, np.ones(len(base)), found["shared"]])
        reshaped = reshaped_variances(contrasts, base, others, null, belief.redundancy)
        if reshaped is not None:
            base *= reshaped / base / np.median(reshaped / base)
            null = fit_null(contrasts / np.sqrt(base), df, replace(belief, trusted=False))
    return null.scale**2 * base, null.variance
